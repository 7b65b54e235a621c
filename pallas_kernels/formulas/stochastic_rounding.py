"""Unbiased stochastic rounding to 16 bits, with counter-based random bits."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike


def noise(*counters: jax.Array) -> jax.Array:
    """32 bits that look random, from uint32 counters. Put an array last: each is mixed into the next."""
    bits = jnp.uint32(0x9E3779B9)
    for counter in counters:
        bits = bits + counter
        for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):  # MurmurHash3's finaliser
            bits = (bits ^ (bits >> shift)) * np.uint32(multiplier)
        bits = bits ^ (bits >> 16)
    return bits


def round_stochastically(x: jax.Array, dtype: DTypeLike, bits: jax.Array) -> jax.Array:
    """One of the two values of `dtype` around the float32 `x`, the nearer the likelier, still as float32.

    A value that `dtype` holds exactly stays as it is. The derivative is 1, as for a cast.
    """
    info = jnp.finfo(dtype)
    dropped = np.uint32((1 << (23 - info.nmant)) - 1)
    lifted = x
    if info.minexp > jnp.finfo(jnp.float32).minexp:
        # Subnormals are spaced like the smallest normal numbers, so they are rounded among those.
        tiny = np.float32(info.tiny)
        lifted = jnp.where(jnp.abs(x) < tiny, jnp.where(x < 0, x - tiny, x + tiny), x)
    exact = lax.bitcast_convert_type(lifted, jnp.uint32)
    rounded = (exact + (bits & dropped)) & ~dropped
    change = lax.bitcast_convert_type(rounded, jnp.float32) - lax.bitcast_convert_type(exact, jnp.float32)
    return jnp.where(jnp.abs(x) < jnp.inf, x + change, x)
