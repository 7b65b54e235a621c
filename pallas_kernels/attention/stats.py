"""The one pass in front of the backward kernel. It reads the output and its cotangent, and is bound by memory."""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import blocks, target
from pallas_kernels.attention.jobs import divide
from pallas_kernels.blocks import Ref

LSE, DELTA, IDS = range(3)
LOG2_E = math.log2(math.e)


def prepare(
    out: jax.Array, lse: jax.Array, dout: jax.Array, ids: jax.Array | None, size: int
) -> tuple[jax.Array, jax.Array]:
    """What a step needs to know of its `size` queries, and zeros for `relay`'s flags and the ticket counter.

    The first is `[batch · heads · query blocks, 2 or 3, size]`: the log-sum-exp in units of log 2,
    `Σ out·dout`, and the bits of the `ids`, if there are any. Those must be padded to whole blocks.
    """
    batch, queries, heads, dim = out.shape
    count = pl.cdiv(queries, size)
    tiles, shape, layout = batch * heads * count, (size, pl.cdiv(dim, 64) * 64), blocks.row_layout(4, 8)

    def body(
        out_gmem: Ref, dout_gmem: Ref, lse_gmem: Ref, ids_gmem: Ref, stats_gmem: Ref, flags_gmem: Ref
    ) -> None:
        # Backwards, so that what the next kernel reads first is still in L2.
        outer, head = divide(tiles - 1 - lax.axis_index("tile"), heads)
        row, block = divide(outer, count)
        tile, window = (row * heads + head) * count + block, pl.ds(block * size, size)
        a, b = (blocks.load(x.at[row, :, head], (block, 0), shape, layout) for x in (out_gmem, dout_gmem))
        lse = plgpu.load(lse_gmem.at[row, head, window], layout=layout.reduce(1), optimized=False)
        stats_gmem[tile, DELTA] = (a.astype(jnp.float32) * b.astype(jnp.float32)).sum(1)
        stats_gmem[tile, LSE] = lse * LOG2_E
        if ids_gmem is not None:
            ids = plgpu.load(ids_gmem.at[row, window], layout=layout.reduce(1), optimized=False)
            stats_gmem[tile, IDS] = lax.bitcast_convert_type(ids, jnp.float32)
        flags_gmem[tile] = jnp.int32(0)
        pl.when(tile == 0)(lambda: flags_gmem.__setitem__(tiles, jnp.int32(0)))

    kernel = target.launch(
        body,
        name="attention_stats",
        auto_barriers=False,
        out_type=(
            jax.ShapeDtypeStruct((tiles, 2 + (ids is not None), size), jnp.float32),
            jax.ShapeDtypeStruct((tiles + 1,), jnp.int32),
        ),
        grid=(tiles,),
        grid_names=("tile",),
    )
    return kernel(out, dout, jnp.pad(lse, ((0, 0), (0, 0), (0, -queries % size))), ids)
