"""The fp8 GEMM and its quantisation passes."""
