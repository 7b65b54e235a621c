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
from jax.typing import DTypeLike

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
    out: Any  # swizzled tiles on their way to TMA
    slices: Any  # the other K slices' sums, and the barriers for when those are written and read
    splits: Any  # the other blocks' sums, and the barrier for their arrival


@dataclasses.dataclass(frozen=True)
class TransposedStore(Epilogue):
    """Writes `[1, *shape]` in `dtype`. Each `k_slices` consecutive consumers share their outputs.

    The splits of `tiling` must be the blocks of one cluster, which takes only one tile.
    """

    shape: tuple[int, int]
    dtype: DTypeLike
    tiling: TileConfig
    k_slices: int
    arrays: None = None

    @property
    def _warpgroups_n(self) -> int:
        return self.tiling.consumers // self.k_slices

    @property
    def _uses_tma(self) -> bool:
        """Narrow tiles are not worth it, and a warp's float32 results fill whole sectors as they are."""
        return self.tiling.n >= WGMMA_M and jnp.dtype(self.dtype).itemsize == 2

    def out_type(self, problem: Problem) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((1, *self.shape), self.dtype)

    def scratch_type(self) -> _TransposedScratch:
        t, across = self.tiling, self._warpgroups_n

        def sums(count: int, **barrier: int) -> Any:
            smem = plgpu.SMEM((count, *t.accumulator), jnp.float32, transforms=_SUM_TILES)
            return smem, plgpu.Barrier(**barrier)  # pyright: ignore[reportArgumentType]

        out, senders = (across, t.out_slots, WGMMA_M, SWIZZLE_COLUMNS), (t.k_splits - 1) * across
        return _TransposedScratch(
            plgpu.SMEM(out, self.dtype, transforms=wgmma.SWIZZLED) if self._uses_tma else None,
            sums(t.consumers - across, num_arrivals=t.consumers, num_barriers=2)
            if self.k_slices > 1
            else None,
            sums(senders, num_arrivals=senders) if senders else None,
        )

    def fragments(self, ctx: EpilogueContext, acc: jax.Array, preloaded: None) -> list[jax.Array]:
        return [acc]

    def store(self, ctx: EpilogueContext, i: int, fragment: jax.Array) -> None:
        (n_index, k_slice), others = divide(ctx.consumer_index, self.k_slices), self.k_slices - 1
        if not others:
            return self._reduce_splits(ctx, n_index, fragment)
        (sums_smem, barriers), first = ctx.smem.slices, n_index * others
        pl.when(k_slice > 0)(lambda: sums_smem.__setitem__(first + k_slice - 1, fragment))
        arrive_and_wait(barriers.at[0])  # The first slice reads what the others wrote.
        pl.when(k_slice == 0)(
            lambda: self._reduce_splits(ctx, n_index, _add(fragment, sums_smem, first, others))
        )
        return arrive_and_wait(
            barriers.at[1]
        )  # The next tile's sums must not overwrite these before they are read.

    def _reduce_splits(self, ctx: EpilogueContext, n_index: jax.Array, total: Any) -> None:
        if not (others := self.tiling.k_splits - 1):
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
        column = ctx.work.m * self._warpgroups_n + n_index
        if not self._uses_tma:
            block = warp.transpose(
                plgpu.layout_cast(total, wgmma.IN_FLIGHT), wgmma.IN_FLIGHT, wgmma.TRANSPOSED
            )
            masked.store(ctx.out_gmem.at[0], (ctx.work.n, column), block.astype(self.dtype), wgmma.TRANSPOSED)
            return
        for i in range(self.tiling.n // WGMMA_M):
            tile = total[:, i * WGMMA_M : (i + 1) * WGMMA_M].astype(self.dtype)
            self.store_tile(ctx.out_gmem, ctx.smem.out.at[n_index], ctx.work, column, i, tile)

    def store_tile(self, out_gmem: Ref, slots_smem: Ref, work: Any, column: Any, i: int, tile: Any) -> None:
        """Stores the transpose of a consumer's 64×64 tile number `i`, by TMA."""
        at = (work.n * (self.tiling.n // WGMMA_M) + i, column)
        store.store_subtile(out_gmem, slots_smem, jnp.int32(0), at, i, tile, transposed=True)
