"""Multi-tensor apply: one launch over many leaves of a pytree."""
