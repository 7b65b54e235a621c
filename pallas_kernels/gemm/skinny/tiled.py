"""The skinny GEMM for more than 32 rows, on `wgmma`. It is bound by what an SM can load from the L2 cache.

Its tiles are small, so that a few hundred rows fill the GPU, and so a k step takes several subtiles. The
activations pass through registers, where a norm's weights scale them and their squares are summed.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import target
from pallas_kernels.gemm.dense.matmul import Operand
from pallas_kernels.gemm.protocols import Epilogue, EpilogueContext, Fill
from pallas_kernels.gemm.skinny.problem import SkinnyGemm, SkinnyTile
from pallas_kernels.gemm.skinny.tiled_heuristics import SQUARES, TiledPlan
from pallas_kernels.gemm.sm90 import k_loops
from pallas_kernels.gemm.sm90.mainloop import MainLoop
from pallas_kernels.gemm.tile_config import Problem, TileConfig
from pallas_kernels.gemm.tile_scheduler import CLUSTER_AXIS, GRID_AXIS, TileScheduler, WorkTile
from pallas_kernels.primitives import barriers, dsmem, ldmatrix, mma_sync, tma, wgmma
from pallas_kernels.primitives.dsmem import DsmemBuffer
from pallas_kernels.primitives.indexing import broadcast_along, padded
from pallas_kernels.primitives.layouts import SWIZZLE_COLUMNS, WGMMA, WGMMA_M, Ref
from pallas_kernels.primitives.wgmma import Tile


def _dense(gemm: SkinnyGemm) -> Sequence[Operand]:
    return cast(Sequence[Operand], gemm.matrices)


class _StageLoader(NamedTuple):
    """Fills a whole stage: the activations, the norm's weights if there are any, and each matrix."""

    arrays: Any
    gemm: SkinnyGemm
    plan: TiledPlan

    @staticmethod
    def of(gemm: SkinnyGemm, plan: TiledPlan) -> "_StageLoader":
        norms = [] if gemm.norm is None else [padded(gemm.norm.astype(gemm.x.dtype), SWIZZLE_COLUMNS)]
        matrices = [tma.cut(w.array) if w.k_minor else padded(w.array, 8) for w in _dense(gemm)]
        return _StageLoader((tma.cut(gemm.x), norms, matrices), gemm, plan)

    def stage_type(self, config: TileConfig) -> Any:
        depth, width, k = self.plan.depth, self.plan.width, SWIZZLE_COLUMNS

        def swizzled(*shape: int) -> Any:
            transforms = wgmma.swizzled(2 * shape[-1])
            return plgpu.SMEM((config.stages, *shape), self.gemm.x.dtype, transforms=transforms)

        norms = [plgpu.SMEM((config.stages, depth * k), norm.dtype) for norm in self.arrays[1]]
        matrices = [
            swizzled(depth, width, k) if w.k_minor else swizzled(1, depth * k, width)
            for w in _dense(self.gemm)
        ]
        return [swizzled(depth, config.m, k), norms, matrices]

    def arrivals(self, config: TileConfig) -> int:
        cut = tma.arrivals(self.plan.depth)
        return cut + len(self.arrays[1]) + sum(cut if w.k_minor else 1 for w in _dense(self.gemm))

    def fetch(self, gmem: Any, config: TileConfig, work: WorkTile, step: jax.Array) -> Fill:
        (x_gmem, norms_gmem, matrices_gmem), plan = gmem, self.plan
        first, extent = step * plan.depth, plan.depth * SWIZZLE_COLUMNS
        ks, tiles = pl.ds(step * extent, extent), self.gemm.tiles_of(SkinnyTile(plan, work.batch, work.n))
        if config.cluster_split_k:  # The producer never enters the epilogue.
            pl.when(step == work.first)(dsmem.skip_init)

        def weights(w: Any, w_gmem: Ref, n: jax.Array, w_smem: Ref) -> tma.Copies:
            ns = pl.ds(n * plan.width, plan.width)
            return (
                tma.copies(w_gmem, [ns], first, w_smem) if w.k_minor else [(w_gmem.at[ks, ns], w_smem.at[0])]
            )

        def fill(stage: Any, barrier: Ref) -> None:
            x_smem, norms_smem, matrices_smem = stage
            for source, destination in itertools.chain(
                *map(weights, _dense(self.gemm), matrices_gmem, tiles, matrices_smem),
                tma.copies(x_gmem, [pl.ds(work.m * config.m, config.m)], first, x_smem),
                zip((ref.at[ks] for ref in norms_gmem), norms_smem, strict=True),
            ):
                plgpu.copy_gmem_to_smem(source, destination, barrier)

        return fill


@dataclasses.dataclass(frozen=True)
class _TiledEpilogue(Epilogue):
    """`arrays` are the GEMM's `extras` and `prefetch`."""

    arrays: Any
    gemm: SkinnyGemm
    plan: TiledPlan
    scheduler: TileScheduler

    def out_type(self, problem: Problem, config: TileConfig) -> Any:
        return self.gemm.out_type

    def scratch_type(self, config: TileConfig) -> DsmemBuffer | None:
        return DsmemBuffer.scratch_type(config.k_splits - 1, (WGMMA_M, self.plan.columns(self.gemm.shape)))

    def enter(self, smem: DsmemBuffer | None) -> None:
        if smem:
            smem.init()

    def preload(self, ctx: EpilogueContext) -> Any:
        tile = SkinnyTile(self.plan, ctx.work.batch, ctx.work.n, ctx.row_block)
        return self.gemm.epilogue(tile, ctx.gmem[0])

    def store(self, ctx: EpilogueContext, i: int, fragment: Any) -> None:
        (acc, store), width, count = fragment, self.plan.width, len(_dense(self.gemm))
        if self.scheduler.max_tiles == self.scheduler.clusters:  # Otherwise later tiles would be delayed.
            size = ctx.config.cluster_size
            block = lax.axis_index(GRID_AXIS) * size + lax.axis_index(CLUSTER_AXIS)
            tma.prefetch_weights(ctx.gmem[1], block, self.scheduler.clusters * size)

        def finish(total: Any) -> None:
            sums = [total[:, i * width : (i + 1) * width] for i in range(count)]
            if self.gemm.norm is not None:
                squares = mma_sync.gram_diagonal(total[:, count * width :])
                sums.append(broadcast_along(squares, sums[0].shape, 0, WGMMA))
            store(ctx.out_gmem, *sums)

        if not ctx.smem:
            return finish(acc)
        ctx.smem.wait_for_init()
        send = functools.partial(ctx.smem.send, acc, WGMMA, slot=ctx.work.split - 1, axis=CLUSTER_AXIS)
        return lax.cond(ctx.work.split > 0, send, lambda: finish(sum(ctx.smem.receive(WGMMA), acc)))


def run(name: str, gemm: SkinnyGemm, plan: TiledPlan) -> Any:
    """The matrices must be dense."""
    shape, k = gemm.shape, SWIZZLE_COLUMNS

    def multiply(acc: Any, stages: Sequence[Any], consumer_index: jax.Array) -> Any:
        ((x_smem, norms_smem, matrices_smem),), (sums, squares) = stages, acc
        for i in range(plan.depth):
            x = ldmatrix.wgmma_operand(x_smem.at[i, pl.ds(consumer_index * WGMMA_M, WGMMA_M)])
            scaled, squares = x, [mma_sync.add_gram(y, x) for y in squares]
            for norm_smem in norms_smem:
                norm = plgpu.load(norm_smem.at[pl.ds(i * k, k)], layout=WGMMA.reduce(0), optimized=False)
                scaled = x * broadcast_along(norm, x.shape, 1, WGMMA)
            tiles = (
                Tile(smem.at[pl.ds(i, 1)] if w.k_minor else smem.at[:, pl.ds(i * k, k)], w.k_minor)
                for w, smem in zip(_dense(gemm), matrices_smem, strict=True)
            )
            sums = [wgmma.multiply(y, (scaled, tile)) for y, tile in zip(sums, tiles, strict=True)]
        wgmma.wait_group(0)
        barriers.fence_proxy_async()  # TMA must not overtake the plain loads when it refills the stage.
        return sums, squares

    def k_loop(*args: Any) -> k_loops.Accumulated:
        sums = [wgmma.zeros((WGMMA_M, plan.width)) for _ in _dense(gemm)]
        squares = [plgpu.layout_cast(jnp.zeros((WGMMA_M, SQUARES), jnp.float32), WGMMA)] * shape.normed
        (sums, squares), slot = k_loops.blocking(*args, acc=(sums, squares))
        return jnp.concatenate([*map(wgmma.wait, sums), *squares], 1), slot

    problem = Problem(1, shape.rows, gemm.n, plan.steps(shape) * plan.k_splits)
    tile, stages = (plan.rows * plan.consumers, plan.width), plan.stages(shape, target.current().num_sms)
    splits = plan.k_splits
    config = TileConfig(*tile, stages, plan.consumers, k_splits=splits, cluster_split_k=splits > 1)
    scheduler = TileScheduler(problem, config)
    epilogue = _TiledEpilogue((gemm.extras, gemm.prefetch), gemm, plan, scheduler)
    parts = scheduler, [_StageLoader.of(gemm, plan)], multiply, epilogue
    return MainLoop(name, *parts, approx_math=True, k_loop=k_loop, multicast=False).run()
