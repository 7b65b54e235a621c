"""A softmax that takes its scores a block at a time, in a warpgroup's registers.

Weights are `2^(factor · score − peak)`. The peak need not be the largest score, only near enough that nothing
overflows. So it is found for the first block, and again only when a warp's weights come out too large, which
is seldom. Other blocks need no maximum, and the sums before them no rescaling.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.extend.mlir import ir
from jax.typing import DTypeLike
from jaxlib.mlir.dialects import llvm

from pallas_kernels import target
from pallas_kernels.attention import tiles
from pallas_kernels.primitives import barriers
from pallas_kernels.primitives.indexing import by_row
from pallas_kernels.primitives.ptx import inline

# More would fit. But a weight that dwarfs the rest should be 1, which rounding leaves exact.
LARGEST_WEIGHT = 2.0**5


class Sums(NamedTuple):
    """Of the blocks so far. `total` is still spread over eight columns, so that no thread needs another."""

    peak: jax.Array
    total: jax.Array


def times(x: jax.Array, rows: jax.Array) -> jax.Array:
    """`x` with each row multiplied by its entry of `rows`."""
    return x * by_row(rows, x)


def _weigh(
    scores: jax.Array, factor: float, dtype: DTypeLike, peak: jax.Array
) -> tuple[jax.Array, jax.Array]:
    weights = jnp.exp2(scores * factor - by_row(peak, scores))
    total = functools.reduce(jnp.add, (weights[:, i : i + 8] for i in range(0, weights.shape[1], 8)))
    # Rounded here and now, or the compiler would hold them in float32 beside the scores.
    return lax.optimization_barrier(weights.astype(dtype)), total


def _exceeds(total: jax.Array, limit: float) -> jax.Array:
    """Whether any entry in this warp's rows does."""
    if target.current().interpreted:
        return (total > limit).any()

    @inline(arg_types=(tiles.LAYOUT,), return_type=barriers.INTEGER)
    def vote(_: Any, total: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        text = (
            "{ .reg .f32 a, b; .reg .pred over; max.f32 a, $1, $2; max.f32 b, $3, $4; max.f32 a, a, b;"
            f"setp.gt.f32 over, a, {limit}; vote.sync.any.pred over, over, -1; selp.b32 $0, 1, 0, over; }}"
        )
        i32 = ir.IntegerType.get_signless(32)
        result = llvm.inline_asm(i32, tiles.words(total), text, "=r,f,f,f,f", has_side_effects=True)
        return mgpu.FragmentedArray.splat(result, (), is_signed=True)

    return vote(total) > 0


def start(scores: jax.Array, factor: float, dtype: DTypeLike) -> tuple[jax.Array, Sums]:
    """The weights of the first block, where `factor` is positive and hidden scores are −∞."""
    # The finite floor gives a row that has seen nothing weights of 0, not NaN.
    peak = jnp.maximum(scores.max(1) * factor, float(jnp.finfo(jnp.float32).min))
    weights, total = _weigh(scores, factor, dtype, peak)
    return weights, Sums(peak, total)


def advance(
    scores: jax.Array, factor: float, dtype: DTypeLike, acc: jax.Array, sums: Sums
) -> tuple[jax.Array, jax.Array, Sums]:
    """The weights of a further block, and `acc`, a sum under the earlier weights, on the same footing."""

    def raise_peak() -> tuple[jax.Array, jax.Array, Sums]:
        peak = jnp.maximum(scores.max(1) * factor, sums.peak)
        (weights, total), shrink = _weigh(scores, factor, dtype, peak), jnp.exp2(sums.peak - peak)
        return weights, times(acc, shrink), Sums(peak, times(sums.total, shrink) + total)

    weights, total = _weigh(scores, factor, dtype, sums.peak)
    is_too_large = _exceeds(total, LARGEST_WEIGHT)
    return lax.cond(is_too_large, raise_peak, lambda: (weights, acc, Sums(sums.peak, sums.total + total)))


def conclude(sums: Sums) -> tuple[jax.Array, jax.Array]:
    """What makes each row's weights sum to 1, and its log-sum-exp: 0 for a row that saw nothing."""
    total = sums.total.sum(1)
    is_blind = total == 0
    total = jnp.where(is_blind, 1, total)
    return 1 / total, jnp.where(is_blind, 0, sums.peak * math.log(2) + jnp.log(total))
