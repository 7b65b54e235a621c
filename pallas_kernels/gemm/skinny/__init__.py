"""Skinny GEMMs (M ≤ 32) and the GEMV, for decoding."""
