"""Attention's backward pass: dQ, dK and dV from one kernel and five GEMMs, the same to the bit every run.

A work tile is one block of keys and values, with dK and dV in registers. It visits the queries that see it,
from the last to the first, and the heads that share it. Each step recomputes Pᵀ from the log-sum-exp. Its
term of dQ needs every key's dS, which the two consumers exchange through shared memory, and goes to
`dq_reduce`. Neighbouring key blocks trail one another, so the terms come in order and the queries are in L2.
It is bound by the bandwidth of shared memory, and almost as much by the tensor cores.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention import dq_reduce, masks, persistent, softmax, tiles, work_order
from pallas_kernels.attention.backward_preprocess import DELTA, LSE, Statistics, invertible
from pallas_kernels.attention.block_mask import BlockMask
from pallas_kernels.attention.dq_reduce import DqContribution, DqReducer
from pallas_kernels.attention.masks import CausalWindow
from pallas_kernels.attention.mods import BlockMods, Mods, first_of, for_kernel, keys_down
from pallas_kernels.attention.persistent import DynamicScheduler, Visit, WorkInfo
from pallas_kernels.attention.softmax import LOG2_E
from pallas_kernels.primitives import barriers, smem_tiles
from pallas_kernels.primitives.barriers import NamedBarrier, Pipeline, fence_proxy_async
from pallas_kernels.primitives.block_map import Index
from pallas_kernels.primitives.gmem_accumulator import BLOCK
from pallas_kernels.primitives.indexing import divide, fori_loop
from pallas_kernels.primitives.layouts import SWIZZLE_COLUMNS, WARPGROUP_SIZE, WGMMA_M, Ref
from pallas_kernels.primitives.semaphores import Semaphores
from pallas_kernels.primitives.wgmma import ColumnBias, Tile, multiply_unrolled, wait_unrolled

CONSUMERS = 2


class BackwardConfig(NamedTuple):
    """The consumers split the keys. Where there are only 64, both compute dS, and they split the head."""

    queries: int  # of one step
    keys: int
    stages: int


# By head size.
CONFIGS = {64: BackwardConfig(128, 128, 2), 128: BackwardConfig(64, 128, 2), 256: BackwardConfig(64, 64, 1)}


class _BackwardInputs(NamedTuple):
    q: Ref
    k: Ref
    v: Ref
    dout: Ref
    stats: Ref
    ids: Ref | None = None  # In shared memory they are in the scheduler's `spare` rows.
    operands: Sequence[Ref] = ()


class _QueryBlock(NamedTuple):
    """A block of queries, where it lies, and its number among those of all heads."""

    visit: Visit
    coords: tiles.Coords
    tile: jax.Array


@dataclasses.dataclass(frozen=True)
class _BackwardKernel:
    """What the warps of one thread block share."""

    mask: CausalWindow
    config: BackwardConfig
    scale: float
    mods: Mods
    lists: Ref | None
    gmem: _BackwardInputs
    gradients: Any
    reducer: DqReducer
    smem: _BackwardInputs
    ds_smem: Ref
    staging: Ref
    kv_pipe: Pipeline
    q_pipe: Pipeline
    ds_full: NamedBarrier  # for each of dS's two buffers and each consumer: its rows are written
    stagger: NamedBarrier
    scheduler: DynamicScheduler

    @property
    def _group(self) -> int:
        return self.gmem.q.shape[2] // self.gmem.k.shape[2]

    def _steps(self, work: WorkInfo) -> jax.Array:
        return jnp.where(work.is_valid, (work.stop - work.start) * self._group, 0)

    def _step(self, work: WorkInfo, i: jax.Array) -> _QueryBlock:
        back, in_group = divide(i, self._group)
        visit, head = work.visit(self.lists, back), work.head * self._group + in_group
        blocks = pl.cdiv(self.mask.queries, self.config.queries)
        tile = (work.batch * self.gmem.q.shape[2] + head) * blocks + visit.block
        return _QueryBlock(visit, (work.batch, visit.block * self.config.queries, head), tile)

    def _dq_term(self, step: _QueryBlock, writer: jax.Array) -> DqContribution:
        return DqContribution(step.tile, step.visit.rank, step.visit.is_first, step.visit.is_last, writer)

    def load(self) -> None:
        """The producer warp."""
        config, gmem, smem = self.config, self.gmem, self.smem

        def load_step(work: WorkInfo, i: jax.Array, slot: jax.Array) -> jax.Array:
            step, key_coords = self._step(work, i), (work.batch, work.block * config.keys, work.head)

            @pl.when(i == 0)
            def _() -> None:  # Their buffers are not free until the previous work tile ends.
                tiles.prefetch(gmem.k, key_coords, smem.k)
                tiles.prefetch(gmem.v, key_coords, smem.v)

            barrier = self.q_pipe.acquire(slot)
            tiles.load(gmem.q, step.coords, smem.q.at[slot], barrier)
            tiles.load(gmem.dout, step.coords, smem.dout.at[slot], barrier)
            rows = work.batch, step.coords[2], slice(3), pl.ds(step.coords[1], config.queries)
            plgpu.copy_gmem_to_smem(
                gmem.stats.at[step.tile if self.mods.is_linear else rows], smem.stats.at[slot], barrier
            )
            masks.load_ids(gmem.ids, step.coords, self.scheduler.spare, slot, barrier)

            @pl.when(i == 0)
            def _() -> None:
                barrier = self.kv_pipe.acquire(0)
                tiles.load(gmem.k, key_coords, smem.k, barrier)
                tiles.load(gmem.v, key_coords, smem.v, barrier)

            return self.q_pipe.after(slot)

        self.scheduler.each_step(self._steps, load_step, jnp.int32(0))
        self.kv_pipe.close()
        self.q_pipe.close()

    def write_dq(self, writer: int) -> None:
        """A dQ writer warp. It takes every other step, counting through all work tiles."""

        def visit(work: WorkInfo, first: jax.Array) -> jax.Array:
            def write_step(i: jax.Array) -> jax.Array:
                self.reducer.write(self._dq_term(self._step(work, i), jnp.int32(writer)))
                return i + dq_reduce.WRITERS

            return lax.while_loop(lambda i: i < self._steps(work), write_step, first) - self._steps(work)

        if writer == 0:
            self.reducer.open()
        self.reducer.semaphores.close(writer, self.scheduler.each_tile(visit, jnp.int32(writer)))

    def consume(self, consumer: jax.Array) -> None:
        """A consumer warpgroup."""

        def visit(work: WorkInfo, slots: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            return lax.cond(work.is_valid, lambda: self._run(work, consumer, *slots), lambda: slots)

        self.kv_pipe.open()
        self.q_pipe.open()
        self.scheduler.each_tile(visit, (jnp.int32(0), jnp.int32(0)))
        self.reducer.close()

    def _share(self, consumer: jax.Array) -> tuple[Any, Any]:
        """A consumer's rows and subtiles of dK and dV."""
        count = self.smem.k.shape[0]
        if self.config.keys > WGMMA_M:
            return pl.ds(consumer * WGMMA_M, WGMMA_M), pl.ds(0, count)
        return pl.ds(0, WGMMA_M), pl.ds(consumer * (count // CONSUMERS), count // CONSUMERS)

    def _run(self, work: WorkInfo, consumer: jax.Array, slot: jax.Array, parity: jax.Array) -> Any:
        """One work tile. `parity` selects a step's buffer for dS, and its dQ writer."""
        (rows, columns), smem = self._share(consumer), self.smem
        coords = (work.batch, work.block * self.config.keys + rows.start, work.head)
        mask = masks.RowMask.at(
            self.mask.queries_of, work.length, self.gmem.ids, self.scheduler.spare, coords
        )

        def run_step(i: jax.Array, carry: Any) -> Any:
            slot, parity, dk, dv = carry
            step = self._step(work, i)
            term = self._dq_term(step, parity)
            p, ds = self._p_and_ds(step, mask, consumer, slot)

            @pl.when(self.config.keys > WGMMA_M or consumer == 0)
            def _() -> None:
                for j, at in enumerate(range(0, ds.shape[1], SWIZZLE_COLUMNS)):
                    smem_tiles.write(self.ds_smem.at[parity, j, rows], ds[:, at : at + SWIZZLE_COLUMNS])

            dv = multiply_unrolled(p, Tile(smem.dout.at[slot, columns], False), dv)
            fence_proxy_async()  # Both consumers' wgmmas read dS next.
            self.ds_full.arrive(2 * parity + consumer)
            dq = self._start_dq(term, consumer, 0)
            dk = multiply_unrolled(ds, Tile(smem.q.at[slot, columns], False), dk)
            self._finish_dq(term, step, consumer, 0, *wait_unrolled(dq, pending=1))  # during dK's GEMM
            dk, dv = wait_unrolled(dk, dv)
            self.q_pipe.release(slot)
            for j in range(1, self._dq_subtiles):
                self._finish_dq(term, step, consumer, j, *wait_unrolled(self._start_dq(term, consumer, j)))
            self.reducer.commit(term)
            return self.q_pipe.after(slot), 1 - parity, dk, dv

        self.kv_pipe.wait(0)
        zeros = tiles.zeros(WGMMA_M, columns.size * SWIZZLE_COLUMNS)
        slot, parity, dk, dv = fori_loop(0, self._steps(work), run_step, (slot, parity, zeros, zeros))
        self.kv_pipe.release(0)
        for gradient, gmem in zip((dk * self.scale, dv * self._survivors), self.gradients[1:], strict=True):
            tiles.store(gradient, self.staging.at[consumer], gmem, coords, columns.start)
        return slot, parity

    @property
    def _survivors(self) -> float:
        """The factor by which dropout scales what it keeps."""
        return 1 / (1 - self.mods.dropout)

    def _mods_at(self, coords: tiles.Coords, key: jax.Array) -> BlockMods:
        (batch, queries, heads, _), keys, step = self.gmem.q.shape, self.mask.keys, self.config.queries
        firsts = first_of(coords[1], queries, step, step), first_of(key, keys, self.config.keys, WGMMA_M)
        indices = Index(coords[0], batch), Index(coords[2], heads), *firsts
        return BlockMods(self.mods, self.gmem.operands, queries, keys, keys_down, indices)

    def _p_and_ds(
        self, step: _QueryBlock, mask: masks.RowMask, consumer: jax.Array, slot: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """A step's P and dS, as `[keys, queries]`. dS still lacks the scale."""
        smem, is_linear, here = self.smem, self.mods.is_linear, self._mods_at(step.coords, mask.first)
        k, v = (Tile(x.at[:, self._share(consumer)[0]], True) for x in (smem.k, smem.v))
        self.q_pipe.wait(slot)
        # The second consumer starts behind the first, so that its GEMMs overlap the other's arithmetic.
        pl.when(consumer == 1)(self.stagger.wait)
        lse, delta = (ColumnBias(smem.stats.at[slot], which) if is_linear else None for which in (LSE, DELTA))
        scores = multiply_unrolled(k, Tile(smem.q.at[slot], True), bias=lse)
        dp = multiply_unrolled(v, Tile(smem.dout.at[slot], True), bias=delta)
        pl.when(consumer == 0)(self.stagger.arrive)
        (scores,) = wait_unrolled(scores, pending=1)

        def masked(fill: float, scores: jax.Array) -> jax.Array:
            # Past the last query, q and dout are 0. That is harmless, unless a score function gives NaN.
            edges = not is_linear and self.mask.queries % self.config.queries > 0
            overhangs = edges and step.coords[1] + self.config.queries > self.mask.queries

            def apply_mask(scores: jax.Array) -> jax.Array:
                return mask.apply(step.coords[1], slot, fill, here.masked(fill, scores, edges=edges))

            return lax.cond(step.visit.needs_mask | overhangs, apply_mask, lambda x: x, scores)

        def statistic(i: int) -> jax.Array:
            row = plgpu.load(smem.stats.at[slot, i], layout=tiles.COLUMNS, optimized=False)
            return lax.broadcast_in_dim(row, scores.shape, (1,))

        if is_linear:
            factor = invertible(self.scale) * LOG2_E
            p = jnp.exp2(masked(-jnp.inf * factor, scores) * factor)
            ds = p * wait_unrolled(dp)[0]
        else:
            scores *= self.scale
            p = softmax.recompute(masked(-jnp.inf, here.modified(scores)), statistic(0), statistic(1))
            ds = p * (here.dropped(*wait_unrolled(dp)) * self._survivors - statistic(2))
            p, ds = here.dropped(p), here.pulled_back(scores, p, ds)
        return p.astype(smem.q.dtype), ds.astype(smem.q.dtype)

    @property
    def _dq_subtiles(self) -> int:
        """How many 64 × 64 subtiles of a step's dQ each consumer computes."""
        return self.reducer.dq_smem.shape[0] // CONSUMERS

    def _start_dq(self, term: DqContribution, consumer: jax.Array, j: int) -> jax.Array:
        subtile = consumer * self._dq_subtiles + j
        down, across = divide(subtile, self.smem.k.shape[0])
        dq = self.reducer.initial(term, subtile, j == 0)
        if j == 0:  # The other consumer's dS is written, and it is done with the buffer of the next step.
            self.ds_full.wait(2 * term.writer + 1 - consumer)
        ds = Tile(self.ds_smem.at[term.writer, pl.ds(down, 1)], False)
        return multiply_unrolled(ds, Tile(self.smem.k.at[pl.ds(across, 1)], False), dq)

    def _finish_dq(
        self, term: DqContribution, step: _QueryBlock, consumer: jax.Array, j: int, dq: jax.Array
    ) -> None:
        subtile, (batch, row, head) = consumer * self._dq_subtiles + j, step.coords
        down, across = divide(subtile, self.smem.k.shape[0])
        coords, staging = (batch, row + down * WGMMA_M, head), self.staging.at[consumer]
        lax.cond(
            term.is_last,
            lambda: tiles.store(dq * self.scale, staging, self.gradients[0], coords, across),
            lambda: self.reducer.stage(subtile, j == 0, dq),
        )


def backward(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    dout: jax.Array,
    statistics: Statistics,
    segment_ids: jax.Array | None = None,
    kv_lengths: jax.Array | None = None,
    *,
    scale: float,
    is_causal: bool,
    window: int | None = None,
    mods: Mods = Mods(),
    operands: Sequence[jax.Array] = (),
    blocks: BlockMask | None = None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The gradients of `q`, `k` and `v`, from `forward`'s arguments and `preprocess`. All must be finite."""
    (batch, _, heads, _), width = q.shape, tiles.width_for(q, v)
    config, mask = CONFIGS[width], CausalWindow.of(q, k, kv_lengths, is_causal, window)
    queries, keys, stages = config
    # Where few key heads would leave SMs idle, each copy of one serves a part of its query heads.
    copies = work_order.key_copies(mask, queries, keys, batch, heads, k.shape[2])
    dkv_dtype = jnp.float32 if copies > 1 else k.dtype
    k, v = (jnp.repeat(x, copies, 2) if copies > 1 else x for x in (k, v))
    ids = None if segment_ids is None else masks.padded_ids(segment_ids, max(queries, keys))
    work_list = work_order.for_backward(
        mask, queries, keys, batch, heads, k.shape[2], kv_lengths, ids, blocks
    )
    stats, query_blocks = statistics.packed if mods.is_linear else statistics.rows, len(statistics.packed)
    subtiles, arrivals = queries * width // math.prod(BLOCK), 2 * width // SWIZZLE_COLUMNS

    def body(gmem: _BackwardInputs, table: Any, semaphores: Ref, gradients: Any, *refs: Any) -> None:
        dq_acc, *scratch, (*dq_scratch, lock) = refs
        reducer = DqReducer(dq_acc, Semaphores(semaphores, lock), *dq_scratch)
        *table, lists = table
        block = _BackwardKernel(mask, config, scale, mods, lists, gmem, gradients, reducer, *scratch)
        counter = semaphores.at[pl.ds(query_blocks, 1)]
        schedule = functools.partial(block.scheduler.schedule, counter, *table, k.shape[2])
        writers = (functools.partial(block.write_dq, i) for i in range(dq_reduce.WRITERS))
        persistent.run(CONSUMERS, block.consume, block.load, schedule, *writers)

    queries_smem = tiles.buffers((stages,), queries, width, q.dtype)
    keys_smem = tiles.buffers((), keys, width, q.dtype)
    stats_smem = plgpu.SMEM((stages, *(stats.shape[1:] if mods.is_linear else (3, queries))), stats.dtype)
    scratch = (
        _BackwardInputs(queries_smem, keys_smem, keys_smem, queries_smem, stats_smem),
        tiles.buffers((2,), keys, queries, q.dtype),
        tiles.buffers((CONSUMERS,), WGMMA_M, SWIZZLE_COLUMNS, q.dtype),
        Pipeline.scratch_type(1, arrivals, CONSUMERS),
        Pipeline.scratch_type(stages, arrivals + 1 + (ids is not None), CONSUMERS),
        NamedBarrier(persistent.DS_FULL, CONSUMERS * WARPGROUP_SIZE, plgpu.Barrier(num_barriers=4)),
        NamedBarrier(persistent.STAGGER, CONSUMERS * WARPGROUP_SIZE, barriers.emulation_scratch(1)),
        DynamicScheduler.scratch_type(CONSUMERS + dq_reduce.WRITERS, spare=(stages, queries)),
        DqReducer.scratch_type(subtiles, CONSUMERS),
    )
    gradients = [*map(jax.ShapeDtypeStruct, (q.shape, k.shape, v.shape), (q.dtype, dkv_dtype, dkv_dtype))]
    outputs = gradients, jax.ShapeDtypeStruct((query_blocks, subtiles, *BLOCK), jnp.float32)
    kernel = persistent.launch(body, CONSUMERS, len(work_list.order), outputs, scratch, "attention_backward")
    inputs = _BackwardInputs(q, k, v, dout, stats, ids, for_kernel(operands))
    (dq, dk, dv), _ = kernel(inputs, work_list.arrays(), jax.new_ref(statistics.semaphores))
    if copies > 1:
        dk, dv = (x.reshape(*x.shape[:2], -1, copies, x.shape[3]).sum(3).astype(q.dtype) for x in (dk, dv))
    return dq, dk, dv
