"""`jax.numpy` formulas that the kernels and the reference forms share."""
