"""Split floats: a float as a sum of narrower terms, which tensor cores can multiply.

Three bfloat16 terms hold all 24 bits of any float32, and multiplying two such takes six MMAs (6×BF16). Two
float16 terms hold 23 bits and take three MMAs (3×FP16), but only over float16's narrow range: see
`gemm/dense/range_check.py`.
"""

import jax
import jax.numpy as jnp
from jax import lax

MANTISSA = 23
LIFT = 2.0**6  # the largest `lift` at which no partial sum exceeds the whole result, and so overflows
BF16_TERMS = {"bfloat16": 1, "float16": 2, "float32": 3}  # the bfloat16 terms that hold all of a value


def term_pairs(left: int, right: int) -> list[tuple[int, int]]:
    """The pairs of terms that matter, the smallest first so that the large do not swamp them."""
    pairs = [(i, j) for i in range(left) for j in range(right)]
    return sorted((pair for pair in pairs if sum(pair) < max(left, right)), key=sum, reverse=True)


def _with_mantissa(x: jax.Array, mantissa: int, *, rounded: bool) -> jax.Array:
    """float32 `x` with fewer mantissa bits. XLA would fold a round trip through a narrow dtype away."""
    dropped = MANTISSA - mantissa
    bits = lax.bitcast_convert_type(x, jnp.int32)
    if rounded:
        bits += 1 << dropped - 1
    return lax.bitcast_convert_type(bits & -(1 << dropped), jnp.float32)


def bfloat16_terms(x: jax.Array, count: int, lift: float = 1) -> list[jax.Array]:
    """`x` as a sum of `count` terms. The first and largest is truncated, not rounded, so it cannot overflow.

    Term `i` is returned multiplied by `lift**i`, which keeps the low terms of a tiny value from underflowing.
    """
    high = []
    for i in range(count - 1):
        x = x.astype(jnp.float32)
        high.append(_with_mantissa(x, 7, rounded=i > 0))
        x = x - high[-1] if lift == 1 else (x - high[-1]) * lift
    return [term.astype(jnp.bfloat16) for term in (*high, x)]


def tensorfloat32(x: jax.Array) -> jax.Array:
    """Rounds to the 11 bits that tensor cores read of a float32; left to themselves they would truncate."""
    return lax.reduce_precision(x, exponent_bits=8, mantissa_bits=10)


def float16_terms(x: jax.Array) -> list[jax.Array]:
    """`x`, which must lie within float16's range, as a sum of two terms."""
    high = _with_mantissa(x, 10, rounded=True)
    return [high.astype(jnp.float16), (x - high).astype(jnp.float16)]
