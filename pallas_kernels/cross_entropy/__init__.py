"""A language model's head, fused with its cross-entropy."""
