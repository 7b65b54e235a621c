"""Attention on the other GPUs from sm_80: `cp.async`, `ldmatrix` and `mma.sync`."""
