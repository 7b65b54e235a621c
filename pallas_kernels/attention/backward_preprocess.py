"""Computes `delta = Σ out·dout` for the backward kernel. It is bound by reading those two arrays."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import target
from pallas_kernels.attention.output_low_bits import DIGITS, restore
from pallas_kernels.attention.softmax import LOG2_E, MIN_SCALE
from pallas_kernels.primitives import layouts, masked, wgmma
from pallas_kernels.primitives.indexing import divide, padded
from pallas_kernels.primitives.layouts import Ref

LSE, DELTA = range(2)


def invertible(scale: float) -> float:
    """`scale`, or if that is about 0, one that gives the same uniform softmax and can be divided by."""
    return scale if abs(scale) > MIN_SCALE else MIN_SCALE


class Statistics(NamedTuple):
    """What the backward kernels need to know of each query, padded to whole blocks.

    `rows` is `[batch, heads, 4, queries]`: the two terms of the log-sum-exp, the second in base 2, and delta
    with and without the log-sum-exp's cotangent. `packed` is `[batch · heads · query blocks, ...]` of biases:
    `−lse / scale` for the scores, and `−delta` for dP.
    """

    rows: jax.Array
    packed: jax.Array
    semaphores: jax.Array  # zeros, for dQ's semaphores and then the tile counter


def preprocess(
    out: jax.Array,
    stats: jax.Array,
    low_bits: jax.Array,
    dout: jax.Array,
    dlse: jax.Array | None,
    scale: float,
    size: int,
) -> Statistics:
    """For blocks of `size` queries. The log-sum-exp's cotangent, `[batch, heads, queries]`, lessens delta."""
    batch, queries, heads, _ = out.shape
    count = pl.cdiv(queries, size)
    total, shape = batch * heads * count, (size, low_bits.shape[-1])
    layout = layouts.row_layout(4, min(8, shape[1] // 4))

    def body(inputs: Sequence[Ref], rows_gmem: Ref, packed_gmem: Ref, semaphores_gmem: Ref) -> None:
        out_gmem, dout_gmem, stats_gmem, low_bits_gmem = inputs
        # Backwards, so that what the next kernel reads first is still in L2.
        outer, head = divide(total - 1 - lax.axis_index("tile"), heads)
        row, block = divide(outer, count)
        tile, window = (row * heads + head) * count + block, pl.ds(block * size, size)
        low_bits = masked.load(low_bits_gmem.at[row, head], (block, 0), shape, layout)
        quarters = [
            [masked.load(x.at[row, :, head], (block, i), shape, layout) for x in (out_gmem, dout_gmem)]
            for i in range(DIGITS)
        ]
        windows = (stats_gmem.at[row, head, i, window] for i in range(stats.shape[2]))
        row_max, log_sum, *dlse = (plgpu.load(x, layout=layout.reduce(1), optimized=False) for x in windows)
        terms = (restore(a, low_bits, i) * b.astype(jnp.float32) for i, (a, b) in enumerate(quarters))
        own = functools.reduce(jnp.add, terms).sum(1)
        sums = row_max, log_sum, functools.reduce(jnp.subtract, dlse, own), own
        row_max, log_sum, delta, own = (jnp.where(log_sum == -jnp.inf, 0, x) for x in sums)
        for i, x in enumerate((row_max, log_sum * LOG2_E, delta, own)):
            masked.store_vector(rows_gmem.at[row, head, i, window], x, layout.reduce(1))
        packed_gmem[tile] = wgmma.pack_biases((row_max + log_sum) * (-1 / invertible(scale)), -delta)
        semaphores_gmem[tile] = jnp.int32(0)

        @pl.when(tile == 0)
        def _() -> None:
            semaphores_gmem[total] = jnp.int32(0)  # the tile counter

    stats = stats if dlse is None else jnp.concatenate([stats, dlse[:, :, None]], 2)
    rows, packed, semaphores = target.launch(
        body,
        name="attention_backward_preprocess",
        auto_barriers=False,
        out_type=(
            jax.ShapeDtypeStruct((batch, heads, 4, count * size), jnp.float32),
            jax.ShapeDtypeStruct((total, size, 2 * wgmma.BIAS_TERMS), jnp.bfloat16),
            jax.ShapeDtypeStruct((total + 1,), jnp.int32),
        ),
        grid=(total,),
        grid_names=("tile",),
    )((out, dout, padded(stats, size), low_bits))
    return Statistics(rows, packed.reshape(total, -1, 256), semaphores)  # TMA is slow over short rows.
