"""The pipelined skinny GEMM, for large weights. It runs on the main loop, and is bound by the weights' bytes.

A `wgmma` takes as long for 8 rows as for 48, which is slower than int4 weights arrive, so each warp issues
its own `mma.sync`. With few tiles, the two blocks of a cluster share each one (cluster split-K).
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import target
from pallas_kernels.gemm.protocols import Epilogue, EpilogueContext
from pallas_kernels.gemm.skinny.heuristics import SkinnyPlan
from pallas_kernels.gemm.skinny.loaders import for_rows, for_weights
from pallas_kernels.gemm.skinny.problem import SkinnyGemm, SkinnyTile
from pallas_kernels.gemm.skinny.reduce import SkinnyReduction
from pallas_kernels.gemm.sm90 import k_loops
from pallas_kernels.gemm.sm90.mainloop import MainLoop
from pallas_kernels.gemm.tile_config import Problem, TileConfig
from pallas_kernels.gemm.tile_scheduler import CLUSTER_AXIS
from pallas_kernels.primitives import barriers, dsmem, tma
from pallas_kernels.primitives.indexing import divide
from pallas_kernels.primitives.layouts import Ref
from pallas_kernels.primitives.mma_sync import IN_ORDER


class _SkinnyWork(NamedTuple):
    """A block's tiles: `n` counts them within one GEMM, and `index` across the batch."""

    index: jax.Array
    batch: jax.Array
    matrix: jax.Array
    n: jax.Array
    split: jax.Array
    first: jax.Array
    steps: jax.Array

    def tile(self, plan: SkinnyPlan, n_index: jax.Array | int) -> SkinnyTile:
        return SkinnyTile(plan, self.batch, self.n * plan.warpgroups_n + n_index)


@dataclasses.dataclass(frozen=True)
class _SkinnyScheduler:
    """`arrays` are the GEMM's `matrix_ids`, which pick from so many `matrices`."""

    arrays: Any
    matrices: int
    plan: SkinnyPlan
    tiles_n: int
    steps: int

    @property
    def max_tiles(self) -> int:
        return self.tiles_n * (1 if self.arrays is None else len(self.arrays) - 1)

    @property
    def clusters(self) -> int:
        return min(self.max_tiles, target.current().num_sms // self.plan.k_splits)

    def count(self, gmem: Any) -> Any:
        return self.max_tiles if gmem is None else gmem[gmem.shape[0] - 1] * self.tiles_n

    def work(self, gmem: Any, index: jax.Array) -> _SkinnyWork:
        zero, steps = jnp.int32(0), jnp.int32(self.steps)
        split = lax.axis_index(CLUSTER_AXIS) if self.plan.k_splits > 1 else zero
        if gmem is None:
            return _SkinnyWork(index, zero, zero, index, split, split * steps, steps)
        batch, n = divide(index, self.tiles_n)
        matrix = gmem[batch]
        matrix, taken = (jnp.where(matrix < self.matrices, each, zero) for each in (matrix, steps))
        return _SkinnyWork(index, batch, matrix, n, split, split * steps, taken)


@dataclasses.dataclass(frozen=True)
class _SkinnyLoader:
    """Copies `count` tiles of an operand. `locate(work, i)` gives the matrix and the tile number of each.

    The producer never enters the epilogue, so with cluster split-K one loader `skips_dsmem_init` for it.
    """

    arrays: Any
    count: int
    locate: Callable[[_SkinnyWork, int], tuple[Any, Any]]
    skips_dsmem_init: bool = False

    def stage_type(self, tiling: TileConfig) -> Any:
        return [
            plgpu.SMEM((tiling.stages, self.count, *each.shape), each.dtype, transforms=each.transforms)
            for each in self.arrays.buffers()
        ]

    def arrivals(self, tiling: TileConfig) -> int:
        return self.count * sum(each.copies for each in self.arrays.buffers())

    def fetch(self, gmem: Any, tiling: TileConfig, work: Any, step: jax.Array) -> Callable[[Any, Ref], None]:
        if self.skips_dsmem_init:
            pl.when(step == work.first)(dsmem.skip_init)

        def fill(stage: Any, barrier: Ref) -> None:
            for i in range(self.count):
                (matrix, n), own = self.locate(work, i), [smem.at[i] for smem in stage]
                for source, destination in gmem.copies(own, matrix, n, step):
                    plgpu.copy_gmem_to_smem(source, destination, barrier)

        return fill


@dataclasses.dataclass(frozen=True)
class _SkinnyEpilogue(Epilogue):
    """`arrays` are the matrices' scales, and the GEMM's `extras` and `prefetch`."""

    arrays: Any
    gemm: SkinnyGemm
    scheduler: _SkinnyScheduler

    def out_type(self, problem: Problem) -> Any:
        return self.gemm.out_type

    def scratch_type(self) -> SkinnyReduction:
        s = self.scheduler
        return SkinnyReduction.scratch_type(
            s.plan, self.gemm.shape.accumulators, reused=s.max_tiles > s.clusters
        )

    def enter(self, smem: SkinnyReduction) -> None:
        if smem.dsmem:
            smem.dsmem.init()

    def preload(self, ctx: EpilogueContext) -> Any:
        (scales_gmem, extras_gmem, _), plan = ctx.gmem, self.scheduler.plan
        scales = [None if ref is None else ref.at[ctx.work.matrix] for ref in scales_gmem]
        tile = ctx.work.tile(plan, divide(ctx.consumer_index, plan.k_slices)[0])
        return self.gemm.begin_epilogue(tile, scales, extras_gmem)

    def fragments(self, ctx: EpilogueContext, acc: Any, preloaded: Any) -> Any:
        return [(preloaded, acc)]

    def store(self, ctx: EpilogueContext, i: int, fragment: Any) -> None:
        (store, acc), s, work, next_gmem = fragment, self.scheduler, ctx.work, ctx.gmem[2]
        if jax.tree.leaves(next_gmem):  # A prefetch before the last wave ends would delay its weights.
            in_last_wave = work.index - (s.max_tiles - s.clusters)
            part = in_last_wave * s.plan.k_splits + work.split, s.clusters * s.plan.k_splits
            pl.when(in_last_wave >= 0)(lambda: tma.prefetch_weights(next_gmem, *part))
        ctx.smem.reduce(s.plan, ctx.consumer_index, work.split, acc, functools.partial(store, ctx.out_gmem))


def _loaders(gemm: SkinnyGemm, plan: SkinnyPlan) -> list[_SkinnyLoader]:
    """One for each matrix, then for the activations, and then for the norm's weights if there are any."""
    x, stacks = gemm.x, gemm.matrices
    if gemm.matrix_ids is None:
        x, stacks = jax.tree.map(lambda array: array[None], (x, stacks))

    def of_matrix(i: int) -> _SkinnyLoader:
        def locate(work: _SkinnyWork, n_index: int) -> tuple[Any, Any]:
            return work.matrix, gemm.tiles_of(work.tile(plan, n_index))[i]

        return _SkinnyLoader(for_weights(stacks[i], plan, x.dtype), plan.warpgroups_n, locate)

    def locate_x(work: _SkinnyWork, _: int) -> tuple[Any, Any]:
        return work.batch * (len(x) > 1), jnp.int32(0)

    rows = [_SkinnyLoader(for_rows(x, plan), 1, locate_x, skips_dsmem_init=plan.k_splits > 1)]
    if gemm.norm is not None:
        norm = gemm.norm.astype(x.dtype)  # `ldmatrix` reads only 16-bit elements.
        rows.append(_SkinnyLoader(for_rows(norm[None, None], plan), 1, lambda *_: (0, 0)))
    return [*map(of_matrix, range(len(stacks))), *rows]


def run(name: str, gemm: SkinnyGemm, plan: SkinnyPlan) -> Any:
    loaders, count, shape = _loaders(gemm, plan), len(gemm.matrices), gemm.shape

    def multiply(acc: Any, stages: Sequence[Any], consumer_index: jax.Array) -> Any:
        n_index, k_slice = divide(consumer_index, plan.k_slices)
        own = [
            (loader.arrays, [smem.at[n_index if loader.count > 1 else 0] for smem in stage])
            for loader, stage in zip(loaders, stages, strict=True)
        ]
        for chunk in (k_slice * plan.depth + i for i in range(plan.depth)):
            x, *norm = (rows.read(stage, chunk) for rows, stage in own[count:])
            weights = [w.read(stage, chunk) for w, stage in own[:count]]
            acc = gemm.accumulate(acc, x, norm[0] if norm else None, weights, IN_ORDER)
        barriers.fence_proxy_async()  # TMA must not overtake these plain loads when it refills the stage.
        return acc

    columns, stacked = plan.width * plan.warpgroups_n, len(loaders[0].arrays.array)
    scheduler = _SkinnyScheduler(
        gemm.matrix_ids, stacked, plan, pl.cdiv(gemm.n, columns), plan.steps(shape.k)
    )
    scales = [getattr(loader.arrays, "scales", None) for loader in loaders[:count]]
    stages = plan.stages(shape, target.current().num_sms)
    tiling = TileConfig(columns, plan.rows, stages, plan.warpgroups, k_splits=plan.k_splits)
    return MainLoop(
        name,
        Problem(1, gemm.n, shape.rows, scheduler.steps),
        dataclasses.replace(tiling, cluster_split_k=plan.k_splits > 1),
        loaders,
        multiply,
        _SkinnyEpilogue((scales, gemm.extras, gemm.prefetch), gemm, scheduler),
        scheduler=scheduler,
        approx_math=True,
        k_loop=lambda *args: k_loops.blocking(*args, acc=gemm.zeros(plan)),
        multicast=False,
    ).run()
