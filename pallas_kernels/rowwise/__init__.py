"""The row tiler, and the memory-bound kernels on it."""
