"""Attention on Hopper: persistent, warp-specialised kernels on TMA and wgmma."""
