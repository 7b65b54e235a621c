"""The pipelined skinny GEMM, for large weights. It runs on the main loop, and is bound by the weights' bytes.

A `wgmma` takes as long for 8 rows as for 48, which is slower than int4 weights arrive, so each warp issues
its own `mma.sync`. With few tiles, the two blocks of a cluster share each one (cluster split-K).
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import target
from pallas_kernels.gemm.protocols import Epilogue, EpilogueContext
from pallas_kernels.gemm.skinny.heuristics import SkinnyPlan
from pallas_kernels.gemm.skinny.loaders import SkinnyLoader, for_rows, for_weights
from pallas_kernels.gemm.skinny.problem import SkinnyGemm, SkinnyTile
from pallas_kernels.gemm.skinny.reduce import SkinnyReduction
from pallas_kernels.gemm.sm90 import k_loops
from pallas_kernels.gemm.sm90.mainloop import MainLoop
from pallas_kernels.gemm.tile_config import Problem, TileConfig
from pallas_kernels.gemm.tile_scheduler import CLUSTER_AXIS, TileScheduler
from pallas_kernels.primitives import barriers, tma
from pallas_kernels.primitives.indexing import divide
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


@dataclasses.dataclass(frozen=True, kw_only=True)
class _SkinnyScheduler(TileScheduler):
    """`arrays` are the GEMM's `matrix_ids`, which pick from so many `matrices`."""

    matrices: int

    @property
    def tiles_n(self) -> int:
        return self.max_tiles // self.problem.batch

    def count(self, gmem: Any) -> Any:
        return self.max_tiles if gmem is None else gmem[gmem.shape[0] - 1] * self.tiles_n

    def queue(self) -> None:
        """Always static: clearing a queue takes a launch, which is much of the time of so short a kernel."""

    def work(self, gmem: Any, index: jax.Array) -> _SkinnyWork:
        zero, steps = jnp.int32(0), jnp.int32(self.config.steps_per_split(self.problem))
        split = lax.axis_index(CLUSTER_AXIS) if self.config.cluster_split_k else zero
        if gmem is None:
            return _SkinnyWork(index, zero, zero, index, split, split * steps, steps)
        batch, n = divide(index, self.tiles_n)
        matrix = gmem[batch]
        matrix, taken = (jnp.where(matrix < self.matrices, each, zero) for each in (matrix, steps))
        return _SkinnyWork(index, batch, matrix, n, split, split * steps, taken)


@dataclasses.dataclass(frozen=True)
class _ReducingEpilogue(Epilogue):
    """`arrays` are the matrices' scales, and the GEMM's `extras` and `prefetch`."""

    arrays: Any
    gemm: SkinnyGemm
    plan: SkinnyPlan
    scheduler: _SkinnyScheduler

    def out_type(self, problem: Problem, config: TileConfig) -> Any:
        return self.gemm.out_type

    def scratch_type(self, config: TileConfig) -> SkinnyReduction:
        reused = self.scheduler.max_tiles > self.scheduler.clusters
        return SkinnyReduction.scratch_type(self.plan, self.gemm.shape.accumulators, reused=reused)

    def enter(self, smem: SkinnyReduction) -> None:
        if smem.dsmem:
            smem.dsmem.init()

    def preload(self, ctx: EpilogueContext) -> Any:
        (scales_gmem, extras_gmem, _), plan = ctx.gmem, self.plan
        scales = [None if ref is None else ref.at[ctx.work.matrix] for ref in scales_gmem]
        tile = ctx.work.tile(plan, divide(ctx.consumer_index, plan.k_slices)[0])
        return self.gemm.begin_epilogue(tile, scales, extras_gmem)

    def store(self, ctx: EpilogueContext, i: int, fragment: Any) -> None:
        (acc, store), plan, work, next_gmem = fragment, self.plan, ctx.work, ctx.gmem[2]
        if jax.tree.leaves(next_gmem):  # A prefetch before the last wave ends would delay its weights.
            in_last_wave = work.index - (self.scheduler.max_tiles - self.scheduler.clusters)
            part = in_last_wave * plan.k_splits + work.split, self.scheduler.clusters * plan.k_splits
            pl.when(in_last_wave >= 0)(lambda: tma.prefetch_weights(next_gmem, *part))
        ctx.smem.reduce(plan, ctx.consumer_index, work.split, acc, functools.partial(store, ctx.out_gmem))


def _loaders(gemm: SkinnyGemm, plan: SkinnyPlan) -> list[SkinnyLoader]:
    """One for each matrix, then for the activations, and then for the norm's weights if there are any."""
    x, stacks = gemm.x, gemm.matrices
    if gemm.matrix_ids is None:
        x, stacks = jax.tree.map(lambda array: array[None], (x, stacks))

    def locate_w(i: int, work: _SkinnyWork, n_index: int) -> tuple[Any, Any]:
        return work.matrix, gemm.tiles_of(work.tile(plan, n_index))[i]

    rows = for_rows(x, plan, lambda work, _: (work.batch * (len(x) > 1), jnp.int32(0)))
    loaders = [dataclasses.replace(rows, skips_dsmem_init=plan.k_splits > 1)]
    if gemm.norm is not None:
        norm = gemm.norm.astype(x.dtype)  # `ldmatrix` reads only 16-bit elements.
        loaders.append(for_rows(norm[None, None], plan, lambda *_: (0, 0)))
    weights = (for_weights(w, plan, functools.partial(locate_w, i), x.dtype) for i, w in enumerate(stacks))
    return [*weights, *loaders]


def run(name: str, gemm: SkinnyGemm, plan: SkinnyPlan) -> Any:
    loaders, count, shape = _loaders(gemm, plan), len(gemm.matrices), gemm.shape

    def multiply(acc: Any, stages: Sequence[Any], consumer_index: jax.Array) -> Any:
        n_index, k_slice = divide(consumer_index, plan.k_slices)
        own = [
            (loader, [smem.at[n_index if loader.count > 1 else 0] for smem in stage])
            for loader, stage in zip(loaders, stages, strict=True)
        ]
        for chunk in (k_slice * plan.depth + i for i in range(plan.depth)):
            x, *norm = (rows.read(stage, chunk) for rows, stage in own[count:])
            weights = [w.read(stage, chunk) for w, stage in own[:count]]
            acc = gemm.accumulate(acc, x, norm[0] if norm else None, weights, IN_ORDER)
        barriers.fence_proxy_async()  # TMA must not overtake these plain loads when it refills the stage.
        return acc

    problem = Problem(max(shape.batch, 1), gemm.n, shape.rows, plan.steps(shape.k) * plan.k_splits)
    tile, stages = (plan.width * plan.warpgroups_n, plan.rows), plan.stages(shape, target.current().num_sms)
    splits = plan.k_splits
    config = TileConfig(*tile, stages, plan.warpgroups, k_splits=splits, cluster_split_k=splits > 1)
    stacked = len(jax.tree.leaves(loaders[0].arrays)[0])
    scheduler = _SkinnyScheduler(problem, config, gemm.matrix_ids, matrices=stacked)
    scales = [getattr(loader.arrays, "scales", None) for loader in loaders[:count]]
    epilogue = _ReducingEpilogue((scales, gemm.extras, gemm.prefetch), gemm, plan, scheduler)

    def k_loop(*args: Any) -> k_loops.Accumulated:
        return k_loops.blocking(*args, acc=gemm.zeros(plan))

    parts = scheduler, loaders, multiply, epilogue
    return MainLoop(name, *parts, approx_math=True, k_loop=k_loop, multicast=False).run()
