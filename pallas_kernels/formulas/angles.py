"""RoPE's rotation, and its angle `position · frequency` modulo 2π, to float32's precision at any position.

A float32 multiplication is off by 0.008 radians at position 131072. So a frequency is split into a
fixed-point part, in ticks of 2π / 2²⁴, and a remainder. Ticks are multiplied as integers, whose overflow
drops multiples of 2π exactly, and the remainder is too small for its rounding to show.
"""

import dataclasses
import math
from collections.abc import Sequence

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
    """`split_constant` for a traced array. In place of float64, terms of 12 bits multiply exactly."""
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
    """The angle at `position`, which may be fractional. It stays within a few times 2π up to 2²⁴."""
    whole = position.astype(jnp.int32)
    phase = whole * ticks.astype(jnp.int32) * (2**32 // TICKS)
    result = phase.astype(frequency.dtype) * (2 * math.pi / 2**32) + whole.astype(frequency.dtype) * remainder
    if jnp.issubdtype(position.dtype, jnp.floating):
        result += (position - whole.astype(position.dtype)).astype(frequency.dtype) * frequency
    return result


@dataclasses.dataclass(frozen=True)
class Rotation:
    """Where the pairs lie, and which way they rotate.

    Attributes:
      offset: the first column that is rotated.
      reads_adjacent, writes_adjacent: whether pair j is at `(2j, 2j + 1)`, and not `(j, pairs + j)`.
    """

    offset: int
    reads_adjacent: bool
    writes_adjacent: bool
    backwards: bool = False

    def inverse(self) -> "Rotation":
        return Rotation(self.offset, self.writes_adjacent, self.reads_adjacent, not self.backwards)

    def cos_sin(self, positions: jax.Array, table: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
        radians = angle(positions, *table)
        return jnp.cos(radians), jnp.sin(-radians if self.backwards else radians)


def rotate(a: jax.Array, b: jax.Array, cos: jax.Array, sin: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The pair `(a, b)` rotated anticlockwise, in the precision of `cos` and rounded once."""
    x, y = a.astype(cos.dtype), b.astype(cos.dtype)
    return (x * cos - y * sin).astype(a.dtype), (y * cos + x * sin).astype(a.dtype)
