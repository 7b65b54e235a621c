"""Gated DeltaNet's kernels."""
