"""The one pass in front of the backward kernel. It is bound by reading the output and its cotangent."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import target
from pallas_kernels.attention import output_low_bits, tiles
from pallas_kernels.primitives import layouts, masked
from pallas_kernels.primitives.indexing import divide
from pallas_kernels.primitives.layouts import Ref

LSE, DELTA = range(2)
LOG2_E = math.log2(math.e)
LEAST_SCALE = 2.0**-64


def invertible(scale: float) -> float:
    """`scale`, or if that is about 0, one that leaves the weights as even and can be divided by."""
    return scale if abs(scale) > LEAST_SCALE else LEAST_SCALE


def prepare(
    out: jax.Array, lse: jax.Array, words: jax.Array, dout: jax.Array, scale: float, size: int
) -> tuple[jax.Array, jax.Array]:
    """What a step needs to know of its `size` queries, and zeros for `relay`'s flags and the ticket counter.

    The first is `[batch · heads · query blocks, ...]` of packed offsets, `−lse / scale` for the scores
    and `−Σ out·dout` for the weights' gradient.
    """
    batch, queries, heads, _ = out.shape
    count = pl.cdiv(queries, size)
    total, shape = batch * heads * count, (size, words.shape[-1])
    layout = layouts.row_layout(4, min(8, shape[1] // 4))

    def body(
        out_gmem: Ref, dout_gmem: Ref, lse_gmem: Ref, words_gmem: Ref, stats_gmem: Ref, flags_gmem: Ref
    ) -> None:
        # Backwards, so that what the next kernel reads first is still in L2.
        outer, head = divide(total - 1 - lax.axis_index("tile"), heads)
        row, block = divide(outer, count)
        tile, window = (row * heads + head) * count + block, pl.ds(block * size, size)
        words = masked.load(words_gmem.at[row, head], (block, 0), shape, layout)
        quarters = [
            [masked.load(x.at[row, :, head], (block, i), shape, layout) for x in (out_gmem, dout_gmem)]
            for i in range(output_low_bits.DIGITS)
        ]
        lse = plgpu.load(lse_gmem.at[row, head, window], layout=layout.reduce(1), optimized=False)
        terms = (
            output_low_bits.restore(a, words, i) * b.astype(jnp.float32) for i, (a, b) in enumerate(quarters)
        )
        delta = functools.reduce(jnp.add, terms).sum(1)
        stats_gmem[tile] = tiles.pack_offsets(lse * (-1 / invertible(scale)), -delta)
        flags_gmem[tile] = jnp.int32(0)

        @pl.when(tile == 0)
        def _() -> None:
            flags_gmem[total] = jnp.int32(0)  # the ticket counter

    stats, flags = target.launch(
        body,
        name="attention_stats",
        auto_barriers=False,
        out_type=(
            jax.ShapeDtypeStruct((total, size, 2 * tiles.PARTS), jnp.bfloat16),
            jax.ShapeDtypeStruct((total + 1,), jnp.int32),
        ),
        grid=(total,),
        grid_names=("tile",),
    )(out, dout, jnp.pad(lse, ((0, 0), (0, 0), (0, -queries % size))), words)
    return stats.reshape(total, -1, 256), flags  # TMA is slow over short rows.
