"""Inputs and tolerances for the tests of the row-wise ops."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

# On `|got − want|` over the larger of `|want|` and the array's root mean square. A 16-bit result is
# computed in float32 and rounded once, so it gets little more than half a unit in its last place.
TOLERANCES = {jnp.bfloat16: 4.1e-3, jnp.float16: 5.2e-4, jnp.float32: 1e-5, jnp.float64: 1e-12}
DTYPES = list(TOLERANCES)


def on_gpu(*values, **options):
    """A case that is left to the GPU, since the interpreter is slow and other cases take the same path."""
    return pytest.param(*values, marks=pytest.mark.gpu, **options)


def precision(dtype):
    return jax.enable_x64(dtype == jnp.float64)


def random(seed, shape, dtype=jnp.float32, mean=0.0):
    return np.random.default_rng(seed).normal(mean, 1, shape).astype(dtype)


def value_and_vjp(function, args, cotangent):
    def both(args, cotangent):
        y, pull = jax.vjp(function, *args)
        return y, pull(cotangent)

    return jax.jit(both)(args, cotangent)


def assert_close(results, wanted, dtype, tolerance=None):
    for i, (got, want) in enumerate(zip(results, wanted, strict=True)):
        assert (got.dtype, got.shape) == (dtype, want.shape), f"result {i}"
        scale = np.maximum(np.abs(want), np.sqrt(np.mean(want**2)) or 1)
        error = np.max(np.abs(np.asarray(got, np.float64) - want) / scale)
        assert error <= (tolerance or TOLERANCES[dtype]), f"result {i}"
