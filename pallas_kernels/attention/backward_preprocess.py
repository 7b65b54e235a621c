"""Computes `delta = Σ out·dout` for the backward kernel. It is bound by reading those two arrays."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import target
from pallas_kernels.attention.output_low_bits import DIGITS, restore
from pallas_kernels.attention.softmax import MIN_SCALE
from pallas_kernels.primitives import layouts, masked, wgmma
from pallas_kernels.primitives.indexing import divide, padded
from pallas_kernels.primitives.layouts import Ref

LSE, DELTA = range(2)


def invertible(scale: float) -> float:
    """`scale`, or if that is about 0, one that gives the same uniform softmax and can be divided by."""
    return scale if abs(scale) > MIN_SCALE else MIN_SCALE


def preprocess(
    out: jax.Array, lse: jax.Array, low_bits: jax.Array, dout: jax.Array, scale: float, size: int
) -> tuple[jax.Array, jax.Array]:
    """The statistics of each block of `size` queries, and zeros for dQ's semaphores and the tile counter.

    The first is `[batch · heads · query blocks, ...]` of packed biases: `−lse / scale` for the scores,
    and `−delta` for dP.
    """
    batch, queries, heads, _ = out.shape
    count = pl.cdiv(queries, size)
    total, shape = batch * heads * count, (size, low_bits.shape[-1])
    layout = layouts.row_layout(4, min(8, shape[1] // 4))

    def body(inputs: Sequence[Ref], stats_gmem: Ref, semaphores_gmem: Ref) -> None:
        out_gmem, dout_gmem, lse_gmem, low_bits_gmem = inputs
        # Backwards, so that what the next kernel reads first is still in L2.
        outer, head = divide(total - 1 - lax.axis_index("tile"), heads)
        row, block = divide(outer, count)
        tile, window = (row * heads + head) * count + block, pl.ds(block * size, size)
        low_bits = masked.load(low_bits_gmem.at[row, head], (block, 0), shape, layout)
        quarters = [
            [masked.load(x.at[row, :, head], (block, i), shape, layout) for x in (out_gmem, dout_gmem)]
            for i in range(DIGITS)
        ]
        lse = plgpu.load(lse_gmem.at[row, head, window], layout=layout.reduce(1), optimized=False)
        terms = (restore(a, low_bits, i) * b.astype(jnp.float32) for i, (a, b) in enumerate(quarters))
        delta = functools.reduce(jnp.add, terms).sum(1)
        stats_gmem[tile] = wgmma.pack_biases(lse * (-1 / invertible(scale)), -delta)
        semaphores_gmem[tile] = jnp.int32(0)

        @pl.when(tile == 0)
        def _() -> None:
            semaphores_gmem[total] = jnp.int32(0)  # the tile counter

    stats, semaphores = target.launch(
        body,
        name="attention_backward_preprocess",
        auto_barriers=False,
        out_type=(
            jax.ShapeDtypeStruct((total, size, 2 * wgmma.BIAS_TERMS), jnp.bfloat16),
            jax.ShapeDtypeStruct((total + 1,), jnp.int32),
        ),
        grid=(total,),
        grid_names=("tile",),
    )((out, dout, padded(lse, size), low_bits))
    return stats.reshape(total, -1, 256), semaphores  # TMA is slow over short rows.
