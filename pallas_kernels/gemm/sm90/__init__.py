"""Hopper's GEMM main loop, its loaders and its cost model."""
