"""Online softmax with conditional rescaling, a block of scores at a time, in a warpgroup's registers.

The unnormalised probabilities are `2^(factor · score − row_max)`. `row_max` need not be the maximum, only
near enough that nothing overflows. So it is computed for the first block, and again only when a warp's
probabilities come out too large, which is seldom. Other blocks need no maximum, and rescale nothing.

A score function may give huge scores, such as a bias of −1e9 that stands for a mask. With no `factor`, the
probabilities are `exp(score − row_max)`, which takes one more instruction but subtracts exactly.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.primitives.indexing import broadcast_rows
from pallas_kernels.primitives.layouts import WGMMA
from pallas_kernels.primitives.warp import any_in_warp

# More would fit. But a probability that dwarfs the rest should be 1, which rounding leaves exact.
RESCALE_THRESHOLD = 2.0**5
LOG2_E = math.log2(math.e)
MIN_SCALE = 2.0**-64  # A smaller scale of the scores counts as 0.


class SoftmaxState(NamedTuple):
    """Of the blocks so far. `row_sum` is still spread over eight columns, which saves shuffles."""

    row_max: jax.Array
    row_sum: jax.Array


def scale_rows(x: jax.Array, rows: jax.Array) -> jax.Array:
    """`x` with each row multiplied by its entry of `rows`."""
    return x * broadcast_rows(rows, x)


def _exponentiate(
    scores: jax.Array, factor: float | None, dtype: DTypeLike, row_max: jax.Array
) -> tuple[jax.Array, jax.Array]:
    row_max = broadcast_rows(row_max, scores)
    p = jnp.exp2((scores - row_max) * LOG2_E if factor is None else scores * factor - row_max)
    row_sum = functools.reduce(jnp.add, (p[:, i : i + 8] for i in range(0, p.shape[1], 8)))
    # Rounded here and now, or the compiler would hold them in float32 beside the scores.
    return lax.optimization_barrier(p.astype(dtype)), row_sum


def start(scores: jax.Array, factor: float | None, dtype: DTypeLike) -> tuple[jax.Array, SoftmaxState]:
    """The probabilities of the first block, where `factor` is positive and masked scores are −∞."""
    # The finite floor gives a fully masked row probabilities of 0, not NaN.
    row_max = jnp.maximum(scores.max(1) * (factor or 1), float(jnp.finfo(jnp.float32).min))
    p, row_sum = _exponentiate(scores, factor, dtype, row_max)
    return p, SoftmaxState(row_max, row_sum)


def empty(rows: int) -> SoftmaxState:
    """The state before any block, for a kernel that has no `start`. The first scores in sight rescale it."""
    row_max = jnp.full(rows, jnp.finfo(jnp.float32).min, jnp.float32)
    row_sum = plgpu.layout_cast(jnp.zeros((rows, 8), jnp.float32), WGMMA)
    return SoftmaxState(plgpu.layout_cast(row_max, WGMMA.reduce(1)), row_sum)


def update(
    scores: jax.Array, factor: float | None, dtype: DTypeLike, acc: jax.Array, state: SoftmaxState
) -> tuple[jax.Array, jax.Array, SoftmaxState]:
    """The probabilities of a further block, and `acc`, rescaled if `row_max` has risen."""

    def rescale() -> tuple[jax.Array, jax.Array, SoftmaxState]:
        row_max = jnp.maximum(scores.max(1) * (factor or 1), state.row_max)
        p, row_sum = _exponentiate(scores, factor, dtype, row_max)
        shrink = jnp.exp2((state.row_max - row_max) * (1 if factor else LOG2_E))
        return p, scale_rows(acc, shrink), SoftmaxState(row_max, scale_rows(state.row_sum, shrink) + row_sum)

    p, row_sum = _exponentiate(scores, factor, dtype, state.row_max)
    too_large = any_in_warp(row_sum > RESCALE_THRESHOLD, WGMMA)
    return lax.cond(too_large, rescale, lambda: (p, acc, state._replace(row_sum=state.row_sum + row_sum)))


def finalize(state: SoftmaxState, factor: float | None, sink: jax.Array | None) -> tuple[jax.Array, ...]:
    """Each row's normalising factor, and its log-sum-exp as two terms. The second is −∞ if it sees nothing.

    Beside a huge first term, the sum of the two would lose the second. A `sink` is one more score.
    """
    row_sum, row_max, shrink = state.row_sum.sum(1), state.row_max * (math.log(2) if factor else 1), 1
    if sink is not None:
        shrink = jnp.exp(jnp.minimum(row_max - sink, 0))
        row_max = jnp.maximum(row_max, sink)
        row_sum = row_sum * shrink + jnp.exp(sink - row_max)
    return shrink / jnp.where(row_sum == 0, 1, row_sum), row_max, jnp.log(row_sum)


def recompute(scores: jax.Array, row_max: jax.Array, log2_sum: jax.Array) -> jax.Array:
    """The probabilities, from the terms of the log-sum-exp."""
    return jnp.exp2((scores - row_max) * LOG2_E - log2_sum)
