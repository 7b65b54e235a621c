"""`position · frequency` modulo 2π, to float32's precision however large the position.

A float32 product is off by 0.008 radians at position 131072. So a frequency is split into a whole number
of ticks, 2²⁴ to the turn, and a remainder. Ticks are multiplied as integers, whose overflow drops whole
turns exactly, and the remainder is too small for its rounding to show.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

TICKS = 2**24
TICK = 2 * math.pi / TICKS


def split_constant(frequencies: np.ndarray) -> np.ndarray:
    """The three rows that `angle` takes, from float64 frequencies in radians per position."""
    ticks = np.round(frequencies / TICK)
    return np.stack([frequencies, ticks % TICKS, frequencies - ticks * TICK])


def split(frequencies: jax.Array) -> jax.Array:
    """`split_constant` for a traced array. In place of float64, pieces of 12 bits multiply exactly."""
    high = lax.reduce_precision(frequencies, jnp.finfo(frequencies.dtype).nexp, 11)
    first = round(1 / TICK / 2**10) * 2.0**10
    second = round((1 / TICK - first) * 4) / 4
    terms = jnp.stack(
        [f * c for f in (high, frequencies - high) for c in (first, second, 1 / TICK - first - second)]
    )
    ticks = jnp.round(terms)
    whole = (ticks % TICKS).astype(jnp.int32).sum(0) % TICKS
    return jnp.stack([frequencies, whole.astype(frequencies.dtype), (terms - ticks).sum(0) * TICK])


def angle(position: jax.Array, frequency: jax.Array, ticks: jax.Array, remainder: jax.Array) -> jax.Array:
    """The angle at `position`, which may be fractional. It stays within a few turns of 0 up to 2²⁴."""
    whole = position.astype(jnp.int32)
    phase = whole * ticks.astype(jnp.int32) * (2**32 // TICKS)
    result = phase.astype(frequency.dtype) * (2 * math.pi / 2**32) + whole.astype(frequency.dtype) * remainder
    if jnp.issubdtype(position.dtype, jnp.floating):
        result += (position - whole.astype(position.dtype)).astype(frequency.dtype) * frequency
    return result
