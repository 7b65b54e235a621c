"""The low bits of attention's output: its rounding error, in four bits an element for the backward pass.

The scores' gradient is `p · (dp − Σ out·dout)`. Where one key has nearly all the probability, that is a small
difference of large terms, and the rounded output alone would make most of its error.

The error counts eighths of the output's ULP, from −4 to 4. A word holds one from each quarter of a
head, as a signed hexadecimal digit, so that a thread packs only its own and a word of 0 changes nothing.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

DIGITS, DTYPE = 4, jnp.int16


def _bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x.astype(jnp.float32), jnp.int32)


def _shift(dtype: DTypeLike) -> int:
    """The bit of a float32 that is an eighth of `dtype`'s ULP."""
    return jnp.finfo(jnp.float32).nmant - jnp.finfo(dtype).nmant - 3


def pack(out: jax.Array, dtype: DTypeLike) -> jax.Array:
    """The words for float32 rows that are about to be rounded to `dtype`."""
    digits = (_bits(out) - _bits(out.astype(dtype)) + (1 << _shift(dtype) - 1)) >> _shift(dtype)
    if dtype == jnp.float16:  # Its subnormals have fewer bits.
        digits = jnp.clip(digits, -4, 4)
    part = out.shape[1] // DIGITS
    higher = (digits[:, i * part : (i + 1) * part] << 4 * i for i in range(1, DIGITS))
    return sum(higher, digits[:, :part]).astype(DTYPE)


def restore(rounded: jax.Array, words: jax.Array, quarter: int) -> jax.Array:
    """One quarter of the rows, in float32."""
    digits = ((words.astype(jnp.int32) + 0x8888) >> 4 * quarter & 15) - 8
    return lax.bitcast_convert_type(_bits(rounded) + (digits << _shift(rounded.dtype)), jnp.float32)
