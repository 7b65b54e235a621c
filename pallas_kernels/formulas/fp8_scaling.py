"""What an fp8 operand is, and the formulas for its scales, which the kernels and the plain-JAX form share.

A scale comes from the largest magnitude under it, so nothing saturates, and is NaN if that is not finite.
It is a power of two, so that applying or exchanging one rounds nothing that stays in the format's range.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

E4M3, E5M2 = jnp.float8_e4m3fn, jnp.float8_e5m2
MIN_AMAX = 2.0**-110  # keeps every scale a normal float32
TRANSPOSED_MULTIPLE = 128  # of the length of a transposed matrix's rows, which end in zeros

_EXPONENT = 0x7F800000
_ABOVE_LARGEST = 0x001FFFFF  # carries into the exponent past 1.75, the significand of both formats' largest


class Fp8Rows(NamedTuple):
    """The matrix `codes · scales[:, None]`."""

    codes: jax.Array
    scales: jax.Array

    @classmethod
    def of(cls, x: jax.Array) -> "Fp8Rows":
        """`x` in e4m3, with a scale for each row."""
        x = x.astype(jnp.float32)
        scales = scale_for(amax(x, 1))
        return cls((x / scales[:, None]).astype(E4M3), scales)


class Fp8Matrix(NamedTuple):
    """A matrix's one scale, and its codes as `[outputs, inputs]` and as `[inputs, outputs]`."""

    scale: jax.Array
    transposed: jax.Array
    row_major: jax.Array

    @classmethod
    def of(cls, w: jax.Array) -> "Fp8Matrix":
        w = w.astype(jnp.float32)
        scale = scale_for(amax(w))
        codes = (w / scale).astype(E4M3)
        return cls(scale[None], jnp.pad(codes.T, [(0, 0), (0, -len(codes) % TRANSPOSED_MULTIPLE)]), codes)


def amax(x: jax.Array, axis: int | None = None) -> jax.Array:
    """The largest magnitude, or 0. A NaN counts as infinite, since on a CPU JAX 0.11's `max` can drop it."""
    return jnp.where(jnp.isnan(x), jnp.inf, abs(x)).max(axis, initial=0)


def scale_for(largest: jax.Array, dtype: DTypeLike = E4M3) -> jax.Array:
    """The least power of two that brings `largest` within the range of `dtype`."""
    largest = largest.astype(jnp.float32)
    bits = lax.bitcast_convert_type(jnp.maximum(largest, jnp.float32(MIN_AMAX)), jnp.int32)
    power = lax.bitcast_convert_type((bits + _ABOVE_LARGEST) & _EXPONENT, jnp.float32)
    return power * (1.75 / float(jnp.finfo(dtype).max)) + largest * 0


def anchored_scales(amaxes: jax.Array, anchors: jax.Array) -> jax.Array:
    """Scales for rows in e5m2, under which each row's anchor, unless it is 0, is a power of two and exact."""
    units = jnp.where(anchors == 0, 1, abs(anchors))
    return units * scale_for(jnp.maximum(amaxes, MIN_AMAX) / units, E5M2)


def weighted_scale(largest_weight: jax.Array) -> jax.Array:
    """The one scale of an operand of `aᵀ·b`, each of whose rows weighs `a.scales · b.scales`.

    A GEMM cannot scale the terms of its sum, so one operand's codes are multiplied by the weights, and
    rounded again.
    """
    return scale_for(largest_weight * float(jnp.finfo(E4M3).max))


def takes_weights(x: Fp8Rows, dy: Fp8Rows) -> bool:
    """Whether it is `x` whose codes take the tokens' weights. That costs a pass, so it is the narrower."""
    return x.codes.shape[1] < dy.codes.shape[1]
