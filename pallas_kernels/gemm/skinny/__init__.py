"""Skinny GEMMs (M ≤ 256), the GEMV, and chains of them in one launch, for decoding."""
