"""Consecutive skinny GEMMs in one launch. It is bound by the time that a result takes from one to the next.

Each GEMM is a stage with its own range of blocks, which load all their weights into registers at once and only
then wait for their input. So the loads of all stages overlap, as under dependent launch, which XLA's command
buffers do not honour. Results pass through a workspace that starts blank and is polled. A launch also gives
a blank workspace for the next.

A block waits only for blocks with lower numbers, which the GPU starts first. So, as in a scan with decoupled
look-back, the blocks need not all fit the GPU at once.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import target
from pallas_kernels.gemm.skinny import heuristics, register
from pallas_kernels.gemm.skinny.heuristics import SkinnyPlan
from pallas_kernels.gemm.skinny.problem import SkinnyGemm, SkinnyTile, Store
from pallas_kernels.gemm.skinny.reduce import SkinnyReduction
from pallas_kernels.gemm.skinny.register import SkinnyRefs
from pallas_kernels.primitives import mma_sync, polling, ptx, tma, wgmma
from jax.experimental.pallas import mosaic_gpu as plgpu
from pallas_kernels.primitives.indexing import divide
from pallas_kernels.primitives.layouts import Ref
from pallas_kernels.primitives.polling import Polled

import os
WARPGROUPS = int(os.environ.get("WG", 2))
WIDTH, ROWS = 16, 8
MAX_ROWS = int(os.environ.get("CHAIN_ROWS", 8))
MAX_REGISTERS = 104  # for operands, with which two blocks fit an SM
PREFETCH_BYTES = int(os.environ.get("PRE", 5)) << 20
LINE = 64  # the elements of a cache line, at which each part of the workspace starts
TERMS = 2  # of bfloat16, in which a float32 sum passes through the workspace


class ChainedGemm(NamedTuple):
    """A GEMM, the narrowest tile that its epilogue allows, and the arrays that later ones take for its result."""

    gemm: SkinnyGemm
    width: int
    result: Any

    @property
    def plan(self) -> SkinnyPlan:
        depth = pl.cdiv(self.gemm.shape.k, mma_sync.K_CHUNK * WARPGROUPS)
        return SkinnyPlan(ROWS, WIDTH, depth, WARPGROUPS, register_direct=True)

    @property
    def fits(self) -> bool:
        shape = self.gemm.shape
        registers = self.plan.depth * heuristics.chunk_registers(shape, WIDTH)
        return shape.rows <= MAX_ROWS and heuristics.is_small(shape) and registers <= MAX_REGISTERS

    @property
    def sums_columns(self) -> int:
        """Wider tiles would not fit the registers. Their sums go through the workspace to a further stage."""
        return (self.width > WIDTH) * self.gemm.shape.accumulators * TERMS * pl.cdiv(self.gemm.n, self.width) * self.width


def _parts(links: Sequence[ChainedGemm]) -> list[Any]:
    """The workspace's columns for each GEMM's sums and then its result. The last result needs none."""
    sizes = [size for link in links for size in (link.sums_columns, link.gemm.n)][:-1]
    starts = itertools.accumulate((pl.cdiv(size, LINE) * LINE for size in sizes), initial=0)
    return [pl.ds(start, size) for start, size in zip(starts, sizes, strict=False)]


def workspace_columns(links: Sequence[ChainedGemm]) -> int:
    last = _parts(links)[-1]
    return pl.cdiv(last.start + last.size, LINE) * LINE


@dataclasses.dataclass(frozen=True)
class _Stages:
    """One GEMM's part of the kernel. `outputs` are its output and, if it is awaited, its part of the workspace."""

    link: ChainedGemm
    refs: SkinnyRefs
    extras_gmem: Any
    sums_gmem: Ref | None
    outputs: Sequence[Any]
    reduction: SkinnyReduction

    def _begin_epilogue(self, tile: SkinnyTile) -> Store:
        store = self.link.gemm.begin_epilogue(tile, self.refs.scales, self.extras_gmem)
        return lambda *sums: [store(out_gmem, *sums) for out_gmem in self.outputs] and None

    def _pass_sums(self, tile: SkinnyTile, *sums: jax.Array) -> None:
        per_tile = self.link.width // WIDTH
        wide, within = divide(tile.n, per_tile)
        highs = [y.astype(jnp.bfloat16) for y in sums]
        terms = [*highs, *(y - high.astype(y.dtype) for y, high in zip(sums, highs, strict=True))]
        for i, term in enumerate(terms):
            tile.store(self.sums_gmem, (wide * len(terms) + i) * per_tile + within, term)

    def multiply(self, n: jax.Array, k_slice: jax.Array, then: Callable[[], None], stamp, via) -> None:
        gemm, plan = self.link.gemm, self.link.plan
        tile = SkinnyTile(plan, jnp.int32(0), n)
        step = register.Step.load_weights(gemm, self.refs, tile, k_slice) if via is None else _staged(gemm, self.refs, tile, k_slice, *via)
        finish = functools.partial(self._pass_sums, tile) if self.link.sums_columns else self._begin_epilogue(tile)
        x = step.load_input(self.refs.x)
        then()
        stamp(1)
        acc = register.row_sums(gemm, step.accumulate(gemm.zeros(plan), x))
        self.reduction.reduce(plan, k_slice, jnp.int32(0), acc, lambda *sums: (stamp(2), finish(*sums), stamp(3)) and None)

    def finish_wide(self, n: jax.Array, warpgroup: jax.Array) -> None:
        @pl.when(warpgroup == 0)
        def _() -> None:
            plan, count = dataclasses.replace(self.link.plan, width=self.link.width), self.link.gemm.shape.accumulators
            finish = self._begin_epilogue(SkinnyTile(plan, jnp.int32(0), n))
            both = polling.load(Polled(self.sums_gmem), (0, n), (ROWS, TERMS * count * plan.width), plan.layout)
            terms = [both[:, i : i + plan.width].astype(jnp.float32) for i in range(0, both.shape[1], plan.width)]
            finish(*map(jnp.add, terms[:count], terms[count:]))


SMEM = int(os.environ.get("SMEM", 0))


def _staged(gemm, refs, tile, k_slice, cuts, smem, barrier):
    from pallas_kernels.primitives import ldmatrix, masked
    from pallas_kernels.gemm.skinny.problem import WeightChunk
    plan = tile.plan
    count = plan.depth * 4
    own = lambda m, first, size: smem.at[k_slice, pl.ds(m * count + first, size)]
    tiles = list(gemm.tiles_of(tile))
    for m, n in enumerate(tiles):
        for source, destination in tma.copies(cuts[m], [pl.ds(n * 16, 16)], k_slice * count, own(m, 0, count)):
            plgpu.copy_gmem_to_smem(source, destination, barrier.at[k_slice])
    window = (1, 256), mma_sync.ROW_IN_ORDER
    norms = [None if refs.norm is None else masked.load(refs.norm, (0, k_slice * plan.depth + i), *window, broadcast=True) for i in range(plan.depth)]
    plgpu.barrier_wait(barrier.at[k_slice])
    weights = [[functools.partial(WeightChunk, ldmatrix.k_minor(own(m, 4 * i, 4), weights=True)) for m in range(len(tiles))] for i in range(plan.depth)]
    return register.Step(gemm, plan, k_slice, weights, norms, mma_sync.IN_ORDER)


def _run_stage(block: jax.Array, stages: Sequence[tuple[int, Callable[[jax.Array], None]]]) -> None:
    """Each stage has so many blocks, and is given a block's number among those."""
    (count, stage), *later = stages
    if not later:
        return stage(block)
    return lax.cond(block < count, lambda: stage(block), lambda: _run_stage(block - count, later))


def run(links: Sequence[ChainedGemm], workspace: jax.Array, following: Sequence[jax.Array]) -> tuple[Any, jax.Array]:
    """Each GEMM's result, and a blank workspace in place of the one that it fills.

    The last stage prefetches the first of the arrays `following`.
    """
    gemms, parts, workspace_gmem = [link.gemm for link in links], _parts(links), target.ref_to(workspace)
    operands, tree = jax.tree.flatten([(SkinnyRefs.of(gemm)._replace(prefetch=None), gemm.extras) for gemm in gemms])
    awaited = {id(link.result): part for link, part in zip(links, parts[1::2], strict=False)}
    counts = [(pl.cdiv(link.gemm.n, link.width) * link.width // WIDTH, bool(link.sums_columns) * pl.cdiv(link.gemm.n, link.width)) for link in links]

    def body(given: Any, following_gmem: Any, outputs: Any, blank_gmem: Ref, reductions: Any, smem, bars) -> None:
        given, cuts = given
        knobs = None
        if following_gmem and following_gmem[-1].dtype == jnp.int32:
            *following_gmem, knobs = following_gmem
        block, warpgroup = register.axis_index("block"), register.axis_index("warpgroup")
        refs = tree.unflatten(Polled(workspace_gmem.at[:, awaited[id(x)]]) if ref is None else ref for x, ref in zip(operands, given, strict=True))
        stages = []
        def stamp(slot):
            if knobs is not None and following_gmem:
                ptx.on_scalars(".reg .b32 t; .reg .pred p; mov.u32 t, %tid.x; setp.eq.u32 p, t, 0; mov.u32 t, %globaltimer_lo; @p st.global.b32 [$0], t;", knobs.at[pl.ds(64 + block * 4 + slot, 1)])
        stamp(0)
        for i, (link, (narrow, wide)) in enumerate(zip(links, counts, strict=True)):
            sums_gmem, *result_gmem = (workspace_gmem.at[:, part] if part.size else None for part in parts[2 * i : 2 * i + 2])
            own = _Stages(link, *refs[i], sums_gmem, [*result_gmem, outputs[i]], reductions[i])

            def multiply(n: jax.Array, own: _Stages = own, i: int = i, narrow: int = narrow) -> None:
                def then() -> None:
                    if i == 0:
                        mma_sync.hold_loads()
                    if knobs is None and i == len(links) - 1:
                        tma.prefetch_in_order(following_gmem, n, narrow, PREFETCH_BYTES)
                    if knobs is not None and i:
                        for bit, ref in enumerate([*following_gmem, *(r[0].matrices[0].array for r in refs[2:])]):
                            pl.when(mask >> bit & 1 == 1)(lambda: tma.prefetch_in_order([ref], n, narrow, 1 << 30))

                polling.SLEEP = 0
                if knobs is not None and i:
                    ptx.on_scalars(".reg .b32 a, b, c; .reg .pred p; mov.u32 a, %clock; ld.global.b32 c, [$0]; setp.lt.s32 p, $1, 264; selp.b32 c, c, 0, p; L: mov.u32 b, %clock; sub.u32 b, b, a; setp.lt.u32 p, b, c; @p bra.uni L;", knobs.at[pl.ds(i, 1)], block)
                    mask, polling.SLEEP = knobs[4 + i], knobs[0]
                elif i:
                    before = sum(gemm.shape.bytes for gemm in gemms[:i]) / 3000
                    pl.when(block < 264)(lambda: ptx.execute("{ .reg .b32 a, b; .reg .pred p; mov.u32 a, %clock; L: mov.u32 b, %clock; sub.u32 b, b, a; setp.lt.u32 p, b, " + str(int(before)) + "; @p bra.uni L; }"))
                own.multiply(n, warpgroup, then, stamp, (cuts[i], smem, bars[i]) if SMEM else None)
                polling.SLEEP = 0
                if i == 0:
                    polling.clear(blank_gmem, n * WARPGROUPS + warpgroup, narrow * WARPGROUPS)

            stages += [(narrow, multiply), (wide, functools.partial(own.finish_wide, warpgroup=warpgroup))]
        _run_stage(block, [stage for stage in stages if stage[0]])

    kernel = target.launch(
        body,
        name="skinny_chain",
        auto_barriers=False,
        approx_math=True,
        out_type=[[gemm.out_type for gemm in gemms], jax.ShapeDtypeStruct(workspace.shape, workspace.dtype)],
        scratch_types=[[SkinnyReduction.scratch_type(link.plan, link.gemm.shape.accumulators) for link in links], plgpu.SMEM((WARPGROUPS, max(l.plan.depth * 4 * len(l.gemm.matrices) for l in links), 16, 64), jnp.bfloat16, transforms=wgmma.SWIZZLED) if SMEM else None, [plgpu.Barrier(num_arrivals=len(g.matrices), num_barriers=WARPGROUPS) for g in gemms] if SMEM else None],
        grid=(sum(map(sum, counts)),),
        grid_names=("block",),
        num_threads=WARPGROUPS,
        thread_name="warpgroup",
    )
    return kernel(([None if id(x) in awaited else x for x in operands], [[tma.cut(w.array) for w in g.matrices] for g in gemms] if SMEM else None), list(following))
