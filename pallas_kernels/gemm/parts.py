"""Floats as sums of narrower ones, which tensor cores can multiply, and when the cheapest sum is safe.

Three bfloat16 parts hold all 24 bits of any float32, and their product takes six terms. Two float16 parts
hold 23 bits and take three terms, but only over float16's narrow range: each row is scaled into it, and
`float16_is_safe` bounds what the entries that still underflow can cost.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

_MANTISSA = 23
_BIAS = 127

# A scaled row's largest entry is in [2^14, 2^15), and float16 rounds at 2^-25 or finer, so underflow costs
# a product of rows a and b at most 2^-38·k·max|a|·max|b|. That is within 2^-22·Σ|a||b| if the mean of
# |a||b| is within this many bits of max|a|·max|b|.
_TOP = 14
_SAFE_DEPTH = 16
# Rows are scaled by at most 2^±this, so that undoing two scales neither overflows nor underflows.
_SAFE_EXPONENT = 40


def _bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.int32)


def _shortened(x: jax.Array, mantissa: int, *, rounded: bool) -> jax.Array:
    """float32 `x` with fewer mantissa bits. XLA would fold a round trip through a narrow dtype away."""
    dropped = _MANTISSA - mantissa
    bits = _bits(x) + (1 << dropped - 1) if rounded else _bits(x)
    return lax.bitcast_convert_type(bits & -(1 << dropped), jnp.float32)


def bfloat16_parts(x: jax.Array, count: int) -> list[jax.Array]:
    """`x` as a sum of `count` parts, the largest first. It is cut, not rounded, so that it cannot overflow."""
    parts = []
    for i in range(count - 1):
        x = x.astype(jnp.float32)
        parts.append(_shortened(x, 7, rounded=i > 0))
        x = x - parts[-1]
    return [part.astype(jnp.bfloat16) for part in (*parts, x)]


def tensorfloat32(x: jax.Array) -> jax.Array:
    """Rounds to the 11 bits that tensor cores read of a float32; left to themselves they would truncate."""
    return lax.reduce_precision(x, exponent_bits=8, mantissa_bits=10)


class Rows(NamedTuple):
    """Of each row along the summed axis: its largest entry's exponent, and how far below that the rest lie.

    `zeros` is the share of its entries that are zero. `depth` bounds from above the sum of
    `log2(largest / |entry|)` over the others, divided by the row's length.
    """

    exponent: jax.Array
    zeros: jax.Array
    depth: jax.Array

    @property
    def scale(self) -> jax.Array:
        """What the row is divided by to fit float16."""
        return _power_of_two(self.exponent - _TOP)


def _power_of_two(exponent: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type((exponent + _BIAS) << _MANTISSA, jnp.float32)


def survey(x: jax.Array, axis: int) -> Rows:
    """One pass over float32 `x`. A float's bits, read as an integer, are its log2 less at most 0.09."""
    magnitude, length = _bits(x) & 0x7FFFFFFF, x.shape[axis]
    largest = magnitude.max(axis)
    filled = jnp.sum(magnitude > 0, axis, jnp.int32) / jnp.float32(length)
    logs = jnp.sum(magnitude.astype(jnp.float32), axis) / length
    depth = (filled * largest - logs) / 2**_MANTISSA + 0.1
    # A row of zeros gives exact zeros, whatever it is scaled by.
    rows = Rows((largest >> _MANTISSA) - _BIAS, 1 - filled, depth)
    return Rows(*(jnp.where(largest > 0, statistic, 0) for statistic in rows))


def float16_is_safe(a: Rows, b: Rows) -> jax.Array:
    """Whether float16 parts keep float32's accuracy for every pair of rows. False if any is not finite.

    At least a share `overlap` of any pair's terms is not zero, and their mean is at least their geometric
    mean, which the depths bound.
    """
    overlap = jnp.maximum(1 - a.zeros.max() - b.zeros.max(), 0)
    depth = (a.depth.max() + b.depth.max()) / overlap - jnp.log2(overlap)
    exponent = jnp.maximum(abs(a.exponent).max(), abs(b.exponent).max())
    return (depth <= _SAFE_DEPTH) & (exponent <= _SAFE_EXPONENT)


def float16_parts(x: jax.Array, rows: Rows, axis: int) -> list[jax.Array]:
    """`x / rows.scale` as a sum of two parts."""
    x = x * jnp.expand_dims(_power_of_two(_TOP - rows.exponent), axis)
    high = _shortened(x, 10, rounded=True)
    return [high.astype(jnp.float16), (x - high).astype(jnp.float16)]
