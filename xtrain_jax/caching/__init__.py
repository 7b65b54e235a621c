"""Keeps lowered kernels and compiled programs on disk, between runs."""
