"""The skinny GEMM for more than 32 rows, on `wgmma`. It is bound by what an SM can load from the L2 cache.

Its tiles are small, so that a few hundred rows fill the GPU, and so a k step takes several subtiles. The
activations pass through registers, where a norm's weights scale them and their squares are summed.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import target
from pallas_kernels.gemm.protocols import Epilogue, EpilogueContext, Fill
from pallas_kernels.gemm.skinny import heuristics
from pallas_kernels.gemm.skinny.heuristics import SMEM_BUDGET, SkinnyShape
from pallas_kernels.gemm.skinny.problem import SkinnyGemm, SkinnyTile
from pallas_kernels.gemm.sm90 import k_loops
from pallas_kernels.gemm.sm90.heuristics import MAX_STAGES
from pallas_kernels.gemm.sm90.mainloop import MainLoop
from pallas_kernels.gemm.tile_config import Problem, TileConfig
from pallas_kernels.gemm.tile_scheduler import CLUSTER_AXIS, GRID_AXIS, TileScheduler, WorkTile
from pallas_kernels.primitives import barriers, dsmem, ldmatrix, mma_sync, tma, wgmma
from pallas_kernels.primitives.dsmem import DsmemBuffer
from pallas_kernels.primitives.indexing import broadcast_along, padded
from pallas_kernels.primitives.layouts import SWIZZLE_COLUMNS, WGMMA, WGMMA_M, Ref
from pallas_kernels.primitives.wgmma import Tile

SQUARES = 16  # the columns of `mma_sync.add_gram`


@dataclasses.dataclass(frozen=True)
class TiledPlan:
    """A block has `consumers` tiles of `rows` by `width`, one above another. A step has `depth` subtiles."""

    width: int
    depth: int = 2
    consumers: int = 1
    k_splits: int = 1

    rows = WGMMA_M
    layout = WGMMA

    def columns(self, shape: SkinnyShape) -> int:
        """Of a consumer's accumulators together."""
        return shape.matrices * self.width + shape.normed * SQUARES

    def steps(self, shape: SkinnyShape) -> int:
        """Those of one block, for one tile."""
        return pl.cdiv(shape.k, SWIZZLE_COLUMNS * self.depth * self.k_splits)

    def blocks(self, shape: SkinnyShape) -> int:
        return pl.cdiv(shape.rows, self.rows * self.consumers) * pl.cdiv(shape.n, self.width) * self.k_splits

    def stage_bytes(self, shape: SkinnyShape) -> int:
        lines = self.rows * self.consumers + shape.matrices * self.width + shape.normed
        return lines * self.depth * wgmma.SWIZZLE_BYTES

    def dsmem_bytes(self, shape: SkinnyShape) -> int:
        return 4 * (self.k_splits - 1) * self.consumers * self.rows * self.columns(shape)

    def stages(self, shape: SkinnyShape, num_sms: int) -> int:
        used = self.steps(shape) * pl.cdiv(self.blocks(shape), num_sms)
        return min((SMEM_BUDGET - self.dsmem_bytes(shape)) // self.stage_bytes(shape), used, MAX_STAGES)


def plans(shape: SkinnyShape, num_sms: int, widths: tuple[int, ...]) -> Iterator[TiledPlan]:
    for sizes in itertools.product(widths, (2, 4), (1, 2), (1, 2)):
        plan = TiledPlan(*sizes)
        if (
            (shape.k_minor or plan.width in heuristics.WIDTHS)
            and plan.columns(shape) <= 192 + SQUARES
            and (plan.k_splits == 1 or (plan.blocks(shape) <= num_sms and plan.consumers == 1))
            and plan.stages(shape, num_sms) >= min(3, plan.steps(shape))
        ):
            yield plan


def _cycles(shape: SkinnyShape, plan: TiledPlan, num_sms: int) -> float:
    step = max(plan.stage_bytes(shape) / 50, 400)
    tile = plan.steps(shape) * step + 8 * plan.columns(shape)
    return (
        pl.cdiv(plan.blocks(shape), num_sms) * tile
        + step
        + (plan.k_splits > 1) * 800
        + plan.dsmem_bytes(shape) / 10
    )


@functools.lru_cache(maxsize=256)
def choose(shape: SkinnyShape, num_sms: int, widths: tuple[int, ...]) -> TiledPlan:
    return min(plans(shape, num_sms, widths), key=lambda plan: _cycles(shape, plan, num_sms))


class _StageLoader(NamedTuple):
    """Fills a whole stage: the activations, the norm's weights if there are any, and each matrix."""

    arrays: Any
    gemm: SkinnyGemm
    plan: TiledPlan

    @staticmethod
    def of(gemm: SkinnyGemm, plan: TiledPlan) -> "_StageLoader":
        norms = [] if gemm.norm is None else [padded(gemm.norm.astype(gemm.x.dtype), SWIZZLE_COLUMNS)]
        matrices = [tma.cut(w.array) if w.k_minor else padded(w.array, 8) for w in gemm.matrices]
        return _StageLoader((tma.cut(gemm.x), norms, matrices), gemm, plan)

    def stage_type(self, config: TileConfig) -> Any:
        depth, width, k = self.plan.depth, self.plan.width, SWIZZLE_COLUMNS

        def swizzled(*shape: int) -> Any:
            return plgpu.SMEM(
                (config.stages, *shape), self.gemm.x.dtype, transforms=wgmma.swizzled(2 * shape[-1])
            )

        norms = [plgpu.SMEM((config.stages, depth * k), norm.dtype) for norm in self.arrays[1]]
        matrices = [
            swizzled(depth, width, k) if w.k_minor else swizzled(1, depth * k, width)
            for w in self.gemm.matrices
        ]
        return [swizzled(depth, config.m, k), norms, matrices]

    def arrivals(self, config: TileConfig) -> int:
        cut = tma.arrivals(self.plan.depth)
        return cut + len(self.arrays[1]) + sum(cut if w.k_minor else 1 for w in self.gemm.matrices)

    def fetch(self, gmem: Any, config: TileConfig, work: WorkTile, step: jax.Array) -> Fill:
        (x_gmem, norms_gmem, matrices_gmem), plan = gmem, self.plan
        first, extent = step * plan.depth, plan.depth * SWIZZLE_COLUMNS
        ks, tiles = pl.ds(step * extent, extent), self.gemm.tiles_of(SkinnyTile(plan, work.batch, work.n))
        if config.cluster_split_k:  # The producer never enters the epilogue.
            pl.when(step == work.first)(dsmem.skip_init)

        def fill(stage: Any, barrier: Ref) -> None:
            (x_smem, norms_smem, matrices_smem), copies = stage, []
            for w, w_gmem, n, w_smem in zip(
                self.gemm.matrices, matrices_gmem, tiles, matrices_smem, strict=True
            ):
                ns = pl.ds(n * plan.width, plan.width)
                copies += (
                    tma.copies(w_gmem, [ns], first, w_smem)
                    if w.k_minor
                    else [(w_gmem.at[ks, ns], w_smem.at[0])]
                )
            copies += tma.copies(x_gmem, [pl.ds(work.m * config.m, config.m)], first, x_smem)
            copies += [(ref.at[ks], smem) for ref, smem in zip(norms_gmem, norms_smem, strict=True)]
            for source, destination in copies:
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
        return self.gemm.epilogue(
            SkinnyTile(self.plan, ctx.work.batch, ctx.work.n, ctx.row_block), ctx.gmem[0]
        )

    def store(self, ctx: EpilogueContext, i: int, fragment: Any) -> None:
        (acc, store), width, count = fragment, self.plan.width, len(self.gemm.matrices)
        if self.scheduler.max_tiles == self.scheduler.clusters:
            size = ctx.config.cluster_size
            block = lax.axis_index(GRID_AXIS) * size + lax.axis_index(CLUSTER_AXIS)
            tma.prefetch_weights(ctx.gmem[1], block, self.scheduler.clusters * size)

        def finish(total: jax.Array) -> None:
            sums = [total[:, i * width : (i + 1) * width] for i in range(count)]
            if self.gemm.norm is not None:
                sums.append(
                    broadcast_along(
                        mma_sync.gram_diagonal(total[:, count * width :]), sums[0].shape, 0, WGMMA
                    )
                )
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
                for w, smem in zip(gemm.matrices, matrices_smem, strict=True)
            )
            sums = [wgmma.multiply(y, (scaled, tile)) for y, tile in zip(sums, tiles, strict=True)]
        wgmma.wait_group(0)
        barriers.fence_proxy_async()  # TMA must not overtake the plain loads when it refills the stage.
        return sums, squares

    def k_loop(*args: Any) -> k_loops.Accumulated:
        sums = [wgmma.zeros((WGMMA_M, plan.width)) for _ in gemm.matrices]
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
