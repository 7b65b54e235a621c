"""Mosaic GPU kernels. Arrays in, arrays out: no derivatives, routing or models."""
