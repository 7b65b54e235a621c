"""A large matrix times a narrow one on each side, from one read of it: LoRA's two GEMMs on `dy`.

A block takes a few hundred rows through a range of columns, a subtile at a time. One warpgroup sums along the
rows, and the other sums each step down its columns. Both leave partial sums, which XLA adds in a fixed order.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import target
from pallas_kernels.primitives import masked, wgmma
from pallas_kernels.primitives.barriers import Pipeline
from pallas_kernels.primitives.indexing import fori_loop
from pallas_kernels.primitives.layouts import WGMMA, Ref
from pallas_kernels.primitives.layouts import WGMMA_M as SUBTILE
from pallas_kernels.primitives.wgmma import Tile

STAGES = 3
MAX_RANK = 32
MIN_BYTES = 40 * 2**20  # Less is read the second time from L2, which costs no more than the partial sums.


def repays(large: jax.Array, rank: int) -> bool:
    return rank <= MAX_RANK and large.size * large.dtype.itemsize >= MIN_BYTES


def _share(blocks: int, steps: int) -> int:
    """The steps of a block, such that the waves take least time. A block's start costs about two."""

    def cost(share: int) -> int:
        return pl.cdiv(blocks * pl.cdiv(steps, share), target.current().num_sms) * (share + 2)

    return min((pl.cdiv(steps, splits) for splits in range(1, 33)), key=cost)


@functools.partial(jax.jit, static_argnames="scale")
def matmul(
    left: jax.Array, large: jax.Array, right: jax.Array, *, scale: float
) -> tuple[jax.Array, jax.Array]:
    """`left @ large` and `scale · large @ right.T`. The operands are as for `narrow.matmul`."""
    (m, n), rank = large.shape, len(left)
    height = 8 if rank <= 16 else 4  # in subtiles
    blocks, steps = pl.cdiv(m, height * SUBTILE), pl.cdiv(n, SUBTILE)
    share = _share(blocks, steps)

    def body(left_gmem: Ref, large_gmem: Ref, right_gmem: Ref, *refs: Any) -> None:
        columns_gmem, rows_gmem, left_smem, large_smem, right_smem, arrived, pipeline = refs
        block, first = lax.axis_index("block"), lax.axis_index("split") * share
        count = jnp.minimum(share, steps - first)
        rows = [pl.ds((block * height + i) * SUBTILE, SUBTILE) for i in range(height)]

        def tile(smem: Ref, i: int, k_minor: bool) -> Tile:
            return Tile(smem.at[pl.ds(i, 1)], k_minor)

        def fill(step: jax.Array, slot: jax.Array) -> jax.Array:
            columns, barrier = pl.ds((first + step) * SUBTILE, SUBTILE), pipeline.acquire(slot)
            plgpu.copy_gmem_to_smem(right_gmem.at[pl.ds(0, rank), columns], right_smem.at[slot, 0], barrier)
            for i, own in enumerate(rows):
                plgpu.copy_gmem_to_smem(large_gmem.at[own, columns], large_smem.at[slot, i], barrier)
            return pipeline.after(slot)

        def produce() -> None:
            for i, own in enumerate(rows):
                plgpu.copy_gmem_to_smem(left_gmem.at[pl.ds(0, rank), own], left_smem.at[i], arrived)
            fori_loop(0, count, fill, jnp.int32(0))
            pipeline.close()

        def along_rows(step: jax.Array, carry: Any) -> Any:
            sums, slot = carry
            pipeline.wait(slot)
            factor = tile(right_smem.at[slot], 0, True)
            sums = [
                wgmma.multiply(x, (tile(large_smem.at[slot], i, True), factor)) for i, x in enumerate(sums)
            ]
            wgmma.wait_group(0)
            pipeline.release(slot)
            return sums, pipeline.after(slot)

        def down_columns(step: jax.Array, slot: jax.Array) -> jax.Array:
            pipeline.wait(slot)
            pairs = ((tile(large_smem.at[slot], i, False), tile(left_smem, i, True)) for i in range(height))
            sums = wgmma.wait(wgmma.multiply(wgmma.zeros((SUBTILE, rank)), *pairs))
            pipeline.release(slot)
            masked.store(columns_gmem.at[block], (first + step, 0), sums, WGMMA)
            return pipeline.after(slot)

        def sum_rows() -> None:
            pipeline.open()
            zeros = [wgmma.zeros((SUBTILE, rank)) for _ in rows]
            for i, sums in enumerate(fori_loop(0, count, along_rows, (zeros, jnp.int32(0)))[0]):
                at = block * height + i, 0
                masked.store(rows_gmem.at[lax.axis_index("split")], at, wgmma.wait(sums), WGMMA)

        def sum_columns() -> None:
            pipeline.open()
            plgpu.barrier_wait(arrived)
            fori_loop(0, count, down_columns, jnp.int32(0))

        lax.switch(lax.axis_index("warpgroup"), [sum_rows, sum_columns, produce])

    def subtiles(*shape: int) -> Any:
        return plgpu.SMEM((*shape, SUBTILE), large.dtype, transforms=wgmma.SWIZZLED)

    splits = pl.cdiv(steps, share)
    columns, rows = target.launch(
        body,
        name="gemm_two_sided",
        auto_barriers=False,
        out_type=[jax.ShapeDtypeStruct((*shape, rank), jnp.float32) for shape in ((blocks, n), (splits, m))],
        scratch_types=(
            subtiles(height, rank),
            subtiles(STAGES, height, SUBTILE),
            subtiles(STAGES, 1, rank),
            plgpu.Barrier(num_arrivals=height),
            Pipeline.scratch_type(STAGES, copies=height + 1, consumers=2),
        ),
        grid=(blocks, splits),
        grid_names=("block", "split"),
        num_threads=3,
        thread_name="warpgroup",
    )(left, large, right)
    return columns.sum(0).T.astype(large.dtype), (rows.sum(0) * scale).astype(large.dtype)
