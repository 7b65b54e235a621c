"""The epilogue of a GEMM that is computed transposed, with optional sliced-K and cluster split-K.

The K slices of a block are reduced through its shared memory, and the splits of a cluster through the first
block's. Both happen in a fixed order. The total is then stored with its axes swapped.

The splits travel by Pallas's own DSMEM store. A `dsmem.DsmemBuffer` has no tiling, so an accumulator would
meet bank conflicts there, and it would add a cluster barrier to the one that starts the main loop.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gemm.epilogues import store
from pallas_kernels.gemm.protocols import Epilogue, EpilogueContext
from pallas_kernels.gemm.tile_config import Problem, TileConfig
from pallas_kernels.gemm.tile_scheduler import CLUSTER_AXIS
from pallas_kernels.primitives import masked, warp, wgmma
from pallas_kernels.primitives.barriers import arrive_and_wait
from pallas_kernels.primitives.indexing import divide
from pallas_kernels.primitives.layouts import SWIZZLE_COLUMNS, WGMMA_M, Ref

_SUM_TILES = (plgpu.TilingTransform((8, 8)), plgpu.SwizzleTransform(32))  # pyright: ignore[reportAbstractUsage]


def _add(total: jax.Array, sums_smem: Ref, first: jax.Array, count: int) -> jax.Array:
    for i in range(count):
        total += plgpu.load(sums_smem.at[first + i], layout=plgpu.Layout.WGMMA, optimized=False)
    return total


class _TransposedScratch(NamedTuple):
    out: Any  # the slots of subtiles on their way to TMA, or None to store from registers
    slices: Any  # the other K slices' sums, and the barriers for when those are written and read
    splits: Any  # the other blocks' sums, and the barrier for their arrival


@dataclasses.dataclass(frozen=True)
class TransposedStore(Epilogue):
    """Writes `[1, rows, outputs]`, or for a grouped GEMM `[rows, outputs]`, up to each group's `end`.

    Each `k_slices` consecutive consumers share their outputs. The splits of a tile must be the blocks of one
    cluster, which takes only that tile.
    """

    out: jax.ShapeDtypeStruct
    k_slices: int
    arrays: None = None

    def out_type(self, problem: Problem, config: TileConfig) -> jax.ShapeDtypeStruct:
        return self.out

    def scratch_type(self, config: TileConfig) -> _TransposedScratch:
        def sums(count: int, **barrier: Any) -> Any:
            smem = plgpu.SMEM((count, *config.accumulator), jnp.float32, transforms=_SUM_TILES)
            return (smem, plgpu.Barrier(**barrier)) if count else None

        across = config.consumers // self.k_slices
        slots, senders = (across, config.out_slots, WGMMA_M, SWIZZLE_COLUMNS), (config.k_splits - 1) * across
        # Narrow tiles are not worth TMA, and a warp's float32 results fill whole sectors as they are.
        uses_tma = config.n >= WGMMA_M and self.out.dtype.itemsize == 2
        return _TransposedScratch(
            plgpu.SMEM(slots, self.out.dtype, transforms=wgmma.SWIZZLED) if uses_tma else None,
            sums(config.consumers - across, num_arrivals=config.consumers, num_barriers=2),
            sums(senders, num_arrivals=senders),
        )

    def store(self, ctx: EpilogueContext, i: int, fragment: Any) -> None:
        (acc, _), others = fragment, self.k_slices - 1
        n_index, k_slice = divide(ctx.consumer_index, self.k_slices)
        if not others:
            return self._reduce_splits(ctx, n_index, acc)
        (sums_smem, barriers), first = ctx.smem.slices, n_index * others
        pl.when(k_slice > 0)(lambda: sums_smem.__setitem__(first + k_slice - 1, acc))
        arrive_and_wait(barriers.at[0])  # The first slice reads what the others wrote.
        pl.when(k_slice == 0)(lambda: self._reduce_splits(ctx, n_index, _add(acc, sums_smem, first, others)))
        return arrive_and_wait(barriers.at[1])  # The next tile's sums must wait until these are read.

    def _reduce_splits(self, ctx: EpilogueContext, n_index: jax.Array, total: Any) -> None:
        if not (others := ctx.config.k_splits - 1):
            return self._write(ctx, n_index, total)
        (sums_smem, arrived), first = ctx.smem.splits, n_index * others

        def send() -> None:
            slot, leader = sums_smem.at[first + ctx.work.split - 1], jnp.int32(0)
            plgpu.async_store_smem(
                total, slot, arrived, cluster_idx=leader, cluster_dim=CLUSTER_AXIS, optimized=False
            )

        def receive() -> None:
            plgpu.barrier_wait(arrived)
            self._write(ctx, n_index, _add(total, sums_smem, first, others))

        return lax.cond(ctx.work.split > 0, send, receive)

    def _write(self, ctx: EpilogueContext, n_index: jax.Array, total: jax.Array) -> None:
        work, dtype = ctx.work, self.out.dtype
        column = work.m * (ctx.config.consumers // self.k_slices) + n_index
        if ctx.smem.out is None:
            total = plgpu.layout_cast(total, wgmma.IN_FLIGHT)
            block = warp.transpose(total, wgmma.IN_FLIGHT, wgmma.TRANSPOSED).astype(dtype)
            masked.store(ctx.out_gmem.at[0], (work.n, column), block, wgmma.TRANSPOSED)
            return
        for i in range(ctx.config.n // WGMMA_M):
            subtile = total[:, i * WGMMA_M : (i + 1) * WGMMA_M].astype(dtype)
            subtile_smem = store.stage_subtile(ctx.smem.out.at[n_index], i, subtile, transposed=True)
            if work.row is None:
                store.send_subtile(subtile_smem, ctx.out_gmem, jnp.int32(0), (ctx.column_block(i), column))
            else:
                store.send_rows(subtile_smem, ctx.out_gmem, work.row + i * WGMMA_M, work.end, column)
