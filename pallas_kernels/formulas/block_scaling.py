"""Block-scaled 8-bit floats, in which an optimizer keeps its moments.

A block of 64 values shares a scale, a power of two that is stored as its float32 exponent field. So a value
that has not changed is stored again exactly, whatever its neighbours do to the scale within its range.

A code has three mantissa bits. It has a sign and four exponent bits, or no sign and five: squares need twice
the range. There are subnormals, but no infinity or NaN, which saturate. Codes are made by integer arithmetic,
because the GPU's conversions cannot round stochastically.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

BLOCK_SIZE = 64
_DROPPED = 20  # of float32's 23 mantissa bits
_ONE = np.uint32(0x3F800000)
_LARGEST = np.uint32(0x7EF00000)  # 1.875 · 2^126
_MIN_EXPONENT = 4  # The smallest code is then a normal float32, which no device flushes to zero.


def _bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.uint32)


def _float(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def _magnitude(x: jax.Array, *, signed: bool) -> jax.Array:
    return _float(jnp.minimum(_bits(x) & np.uint32(0x7FFFFFFF) if signed else _bits(x), _LARGEST))


def exponents_for(x: jax.Array, block_max: Callable[[jax.Array], jax.Array], *, signed: bool) -> jax.Array:
    """For each element, the least exponent under which its whole block has codes, even if rounded up."""
    span = 14 if signed else 30  # The largest code is 1.875 · 2^span.
    top = (_bits(block_max(_magnitude(x, signed=signed))) + (2**_DROPPED - 1)) >> 23
    return jnp.maximum(top, span + _MIN_EXPONENT) - span


def encode(x: jax.Array, exponents: jax.Array, noise: jax.Array, *, signed: bool) -> jax.Array:
    """The uint8 code above or below the float32 `x`, the nearer the likelier, by the high bits of `noise`.

    Without a sign only zero becomes zero, since AdamW divides by these values.
    """
    # A new state's exponents are 0, and twice their factor would be infinite.
    magnitude, factor = _magnitude(x, signed=signed), _float((254 - jnp.maximum(exponents, 1)) << 23)
    # Subnormal codes lie in [0, 1). This moves them to [1, 2), and the others up by one binade.
    lifted = jnp.maximum(magnitude * (factor + factor), magnitude * factor + 1)
    codes = (_bits(lifted) - _ONE + (noise >> (32 - _DROPPED))) >> _DROPPED
    if signed:
        return (codes | (_bits(x) >> 24) & 0x80).astype(jnp.uint8)
    return jnp.maximum(codes, jnp.minimum(_bits(magnitude), 1)).astype(jnp.uint8)


def decode(codes: jax.Array, exponents: jax.Array, *, signed: bool) -> jax.Array:
    """The float32 values of `codes`, given an exponent for each."""
    codes, scale = codes.astype(jnp.uint32), exponents.astype(jnp.uint32) << 23
    if signed:
        codes, scale = codes & 0x7F, scale | (codes & 0x80) << 24
    lifted = _float((codes << _DROPPED) + _ONE)
    return jnp.minimum(lifted * 0.5, lifted - 1) * _float(scale)
