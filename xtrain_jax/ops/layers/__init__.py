"""The fused layers."""
