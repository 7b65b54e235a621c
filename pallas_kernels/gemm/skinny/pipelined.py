"""The kernel for large weights, on the main loop, which is bound by their bytes.

A `wgmma` takes as long for 8 rows as for 48, which is slower than int4 weights arrive, so warps multiply by
themselves.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import target
from pallas_kernels.gemm.protocols import Epilogue
from pallas_kernels.gemm.skinny import loaders as skinny_loaders
from pallas_kernels.gemm.skinny.heuristics import SkinnyPlan
from pallas_kernels.gemm.skinny.problem import Site, SkinnyGemm
from pallas_kernels.gemm.skinny.reduce import Totals
from pallas_kernels.gemm.sm90.mainloop import MainLoop
from pallas_kernels.gemm.tile_config import Problem, TileConfig
from pallas_kernels.gemm.tile_scheduler import CLUSTER_AXIS
from pallas_kernels.primitives import barriers, l2_prefetch, ptx
from pallas_kernels.primitives.indexing import divide
from pallas_kernels.primitives.layouts import Ref
from pallas_kernels.primitives.mma_sync import IN_ORDER


class _Work(NamedTuple):
    """`block` counts the tiles of all teams together, and `number` those of all jobs."""

    number: jax.Array
    job: jax.Array
    matrix: jax.Array
    block: jax.Array
    split: jax.Array
    first: jax.Array
    steps: jax.Array

    def site(self, plan: SkinnyPlan, team: jax.Array | int) -> Site:
        return Site(plan, self.job, self.block * plan.teams + team)


@dataclasses.dataclass(frozen=True)
class _Schedule:
    """`arrays` are the product's `jobs`, which pick from so many `matrices`."""

    arrays: Any
    matrices: int
    plan: SkinnyPlan
    across: int
    steps: int

    @property
    def most(self) -> int:
        return self.across * (1 if self.arrays is None else len(self.arrays) - 1)

    @property
    def clusters(self) -> int:
        return min(self.most, target.current().num_sms // self.plan.splits)

    def count(self, gmem: Any) -> Any:
        return self.most if gmem is None else gmem[gmem.shape[0] - 1] * self.across

    def work(self, gmem: Any, job: jax.Array) -> _Work:
        number, zero, steps = job, jnp.int32(0), jnp.int32(self.steps)
        split = lax.axis_index(CLUSTER_AXIS) if self.plan.splits > 1 else zero
        if gmem is None:
            return _Work(number, zero, zero, number, split, split * steps, steps)
        job, block = divide(number, self.across)
        matrix = gmem[job]
        matrix, taken = (jnp.where(matrix < self.matrices, each, zero) for each in (matrix, steps))
        return _Work(number, job, matrix, block, split, split * steps, taken)


@dataclasses.dataclass(frozen=True)
class _Loader:
    """Copies `count` tiles of an operand. `place(work, i)` gives the matrix and the tile of each."""

    arrays: Any
    plan: SkinnyPlan
    count: int
    place: Callable[[_Work, int], tuple[Any, Any]]

    def stage_type(self, tiling: TileConfig) -> Any:
        return [
            plgpu.SMEM((tiling.stages, self.count, *part.shape), part.dtype, transforms=part.transforms)
            for part in self.arrays.parts(self.plan)
        ]

    def arrivals(self, tiling: TileConfig) -> int:
        return self.count * sum(part.copies for part in self.arrays.parts(self.plan))

    def fetch(self, gmem: Any, tiling: TileConfig, work: Any, step: jax.Array) -> Callable[[Any, Ref], None]:
        def fill(stage: Any, barrier: Ref) -> None:
            for i in range(self.count):
                (matrix, tile), own = self.place(work, i), [part.at[i] for part in stage]
                for source, destination in gmem.copies(self.plan, own, matrix, tile, step):
                    plgpu.copy_gmem_to_smem(source, destination, barrier)

        return fill


class _JoinedLoader(_Loader):
    """The cluster's inboxes count as open only when every warp has arrived, producers too."""

    def fetch(self, gmem: Any, tiling: TileConfig, work: Any, step: jax.Array) -> Callable[[Any, Ref], None]:
        arrive = ptx.inline()(lambda _: ptx.statement("barrier.cluster.arrive.relaxed.aligned;"))
        pl.when(step == work.first)(arrive)
        return super().fetch(gmem, tiling, work, step)


@dataclasses.dataclass(frozen=True)
class _Finish(Epilogue):
    """`arrays` are the matrices' scales, and the product's `extras` and `ahead`."""

    arrays: Any
    product: SkinnyGemm
    schedule: _Schedule

    def out_type(self, problem: Problem) -> Any:
        return self.product.out_type

    def scratch_type(self) -> Totals:
        s = self.schedule
        return Totals.scratch_type(s.plan, self.product.shape.sums, reused=s.most > s.clusters)

    def enter(self, smem: Totals) -> None:
        if smem.inbox:
            smem.inbox.open()

    def begin(self, gmem: Any, work: Any, member: jax.Array) -> Any:
        (scales_gmem, extras_gmem, _), plan = gmem, self.schedule.plan
        scales = [None if ref is None else ref.at[work.matrix] for ref in scales_gmem]
        return self.product.begin(work.site(plan, divide(member, plan.ways)[0]), scales, extras_gmem)

    def pieces(self, begun: Any, acc: Any, work: Any, member: jax.Array) -> Any:
        return [(begun, acc)]

    def store(
        self, gmem: Any, out_gmem: Any, smem: Any, work: Any, member: jax.Array, i: int, piece: Any
    ) -> None:
        (store, sums), s = piece, self.schedule
        if jax.tree.leaves(gmem[2]):  # Any sooner than the last tiles' end, it would delay their own weights.
            last = work.number - (s.most - s.clusters)
            share = last * s.plan.splits + work.split, s.clusters * s.plan.splits
            pl.when(last >= 0)(lambda: l2_prefetch.start(gmem[2], *share))
        smem.add_up(s.plan, member, work.split, sums, lambda *totals: store(out_gmem, *totals))


def _loaders(product: SkinnyGemm, plan: SkinnyPlan) -> list[_Loader]:
    """For each matrix, then the activations, and then the norm's weights if there are any."""
    x, stacks = product.x, product.matrices
    if product.jobs is None:
        x, stacks = jax.tree.map(lambda array: array[None], (x, stacks))

    def of_matrix(i: int) -> _Loader:
        def place(work: _Work, team: int) -> tuple[Any, Any]:
            return work.matrix, product.tiles_at(work.site(plan, team))[i]

        return _Loader(skinny_loaders.of_weights(stacks[i], plan), plan, plan.teams, place)

    kind = _JoinedLoader if plan.splits > 1 else _Loader
    rows = [
        kind(
            skinny_loaders.of_rows(x, plan), plan, 1, lambda work, _: (work.job * (len(x) > 1), jnp.int32(0))
        )
    ]
    if product.norm is not None:
        norm = product.norm.astype(x.dtype)  # `ldmatrix` reads only 16-bit elements.
        rows.append(_Loader(skinny_loaders.Row.of(norm[None, None]), plan, 1, lambda *_: (0, 0)))
    return [*map(of_matrix, range(len(stacks))), *rows]


def run(name: str, product: SkinnyGemm, plan: SkinnyPlan) -> Any:
    loaders, count, shape = _loaders(product, plan), len(product.matrices), product.shape

    def multiply(acc: Any, stages: Sequence[Any], member: jax.Array) -> Any:
        team, way = divide(member, plan.ways)
        own = [
            (loader.arrays, [part.at[team if loader.count > 1 else 0] for part in stage])
            for loader, stage in zip(loaders, stages, strict=True)
        ]
        for slab in (way * plan.depth + i for i in range(plan.depth)):
            x, *norm = (each.rows(plan, stage, slab) for each, stage in own[count:])
            operands = [w.operand(x.dtype, plan, stage, slab) for w, stage in own[:count]]
            acc = product.add(acc, x, norm[0] if norm else None, operands, IN_ORDER)
        barriers.fence_proxy_async()  # TMA must not overtake these plain loads when it refills.
        return acc

    columns, stacked = plan.width * plan.teams, len(loaders[0].arrays.array)
    schedule = _Schedule(product.jobs, stacked, plan, pl.cdiv(product.n, columns), plan.steps(shape.k))
    scales = [getattr(loader.arrays, "scales", None) for loader in loaders[:count]]
    slots, consumers = plan.stages(shape, target.current().num_sms), plan.teams * plan.ways
    return MainLoop(
        name,
        Problem(1, product.n, shape.rows, schedule.steps),
        TileConfig(columns, plan.rows, slots, consumers, splits=plan.splits, joined=plan.splits > 1),
        loaders,
        multiply,
        _Finish((scales, product.extras, product.ahead), product, schedule),
        synchronous=True,
        schedule=schedule,
        approx_math=True,
        zeros=lambda: product.zeros(plan),
    ).run()
