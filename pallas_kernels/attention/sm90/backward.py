"""Attention's backward pass on Hopper. It is bound by shared memory, and almost as much by the tensor cores.

Two consumers split the keys. Where there are only 64, both compute dS, and they split the head. A step's term
of dQ needs every key's dS, which they exchange through shared memory, and goes to `dq_reduce`.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention import masks, persistent, tiles
from pallas_kernels.attention.backward import (
    BackwardConfig,
    BackwardInputs,
    BackwardKernel,
    BackwardOptions,
    QueryBlock,
)
from pallas_kernels.attention.backward_preprocess import DELTA, LSE, Statistics, invertible
from pallas_kernels.attention.mods import Mods
from pallas_kernels.attention.persistent import DynamicScheduler, WorkInfo
from pallas_kernels.attention.sm90 import dq_reduce
from pallas_kernels.attention.sm90.dq_reduce import DqContribution, DqReducer
from pallas_kernels.attention.softmax import LOG2_E
from pallas_kernels.primitives import barriers, smem_tiles
from pallas_kernels.primitives.barriers import NamedBarrier, Pipeline, fence_proxy_async
from pallas_kernels.primitives.gmem_accumulator import BLOCK
from pallas_kernels.primitives.indexing import divide, fori_loop
from pallas_kernels.primitives.layouts import SWIZZLE_COLUMNS, WARPGROUP_SIZE, WGMMA_M, Ref
from pallas_kernels.primitives.semaphores import Semaphores
from pallas_kernels.primitives.wgmma import ColumnBias, Tile, multiply_unrolled, wait_unrolled

CONSUMERS = 2
# By head size.
CONFIGS = {64: BackwardConfig(128, 128, 2), 128: BackwardConfig(64, 128, 2), 256: BackwardConfig(64, 64, 1)}


@dataclasses.dataclass(frozen=True)
class Sm90Backward(BackwardKernel):
    """The queries' segment ids are in the scheduler's `spare` rows."""

    reducer: DqReducer
    smem: BackwardInputs
    ds_smem: Ref
    staging: Ref
    kv_pipe: Pipeline
    q_pipe: Pipeline
    ds_full: NamedBarrier  # for each of dS's two buffers and each consumer: its rows are written
    stagger: NamedBarrier
    scheduler: DynamicScheduler

    @staticmethod
    def config_for(width: int, mods: Mods) -> BackwardConfig:
        return CONFIGS[width]

    @classmethod
    def launch(
        cls,
        options: BackwardOptions,
        inputs: BackwardInputs,
        statistics: Statistics,
        work: Any,
        out_types: Any,
    ) -> Sequence[jax.Array]:
        (queries, keys, stages), (q, k, v, _, _, ids, _) = options.config, inputs
        width, is_linear, query_blocks = tiles.width_for(q, v), options.mods.is_linear, len(statistics.packed)
        stats = statistics.packed if is_linear else statistics.rows
        subtiles, arrivals = queries * width // math.prod(BLOCK), 2 * width // SWIZZLE_COLUMNS

        def body(gmem: BackwardInputs, work: Any, semaphores: Ref, gradients: Any, *refs: Any) -> None:
            dq_acc, *scratch, (*dq_scratch, lock) = refs
            reducer = DqReducer(dq_acc, Semaphores(semaphores, lock), *dq_scratch)
            *table, lists = work
            block = cls(*options, lists, gmem, gradients, reducer, *scratch)
            counter = semaphores.at[pl.ds(query_blocks, 1)]
            schedule = functools.partial(block.scheduler.schedule, counter, *table, k.shape[2])
            writers = (functools.partial(block.write_dq, i) for i in range(dq_reduce.WRITERS))
            persistent.run(CONSUMERS, block.consume, block.load, schedule, *writers)

        queries_smem = tiles.buffers((stages,), queries, width, q.dtype)
        keys_smem = tiles.buffers((), keys, width, q.dtype)
        stats_smem = plgpu.SMEM((stages, *(stats.shape[1:] if is_linear else (3, queries))), stats.dtype)
        scratch = (
            BackwardInputs(queries_smem, keys_smem, keys_smem, queries_smem, stats_smem),
            tiles.buffers((2,), keys, queries, q.dtype),
            tiles.buffers((CONSUMERS,), WGMMA_M, SWIZZLE_COLUMNS, q.dtype),
            Pipeline.scratch_type(1, arrivals, CONSUMERS),
            Pipeline.scratch_type(stages, arrivals + 1 + (ids is not None), CONSUMERS),
            NamedBarrier(persistent.DS_FULL, CONSUMERS * WARPGROUP_SIZE, plgpu.Barrier(num_barriers=4)),
            NamedBarrier(persistent.STAGGER, CONSUMERS * WARPGROUP_SIZE, barriers.emulation_scratch(1)),
            DynamicScheduler.scratch_type(CONSUMERS + dq_reduce.WRITERS, spare=(stages, queries)),
            DqReducer.scratch_type(subtiles, CONSUMERS),
        )
        outputs = out_types, jax.ShapeDtypeStruct((query_blocks, subtiles, *BLOCK), jnp.float32)
        kernel = persistent.launch(body, CONSUMERS, len(work[0]), outputs, scratch, "attention_backward")
        return kernel(inputs._replace(stats=stats), work, jax.new_ref(statistics.semaphores))[0]

    def _dq_term(self, step: QueryBlock, writer: jax.Array) -> DqContribution:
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
        for gradient, gmem in zip(
            (dk * self.scale, dv * self._dropout_scale), self.gradients[1:], strict=True
        ):
            tiles.store(gradient, self.staging.at[consumer], gmem, coords, columns.start)
        return slot, parity

    def _p_and_ds(
        self, step: QueryBlock, mask: masks.RowMask, consumer: jax.Array, slot: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """A step's P and dS, as `[keys, queries]`. dS still lacks the scale."""
        smem, is_linear = self.smem, self.mods.is_linear
        here = self._mods_at(step.coords, mask.first, (WGMMA_M, self.config.queries))
        k, v = (Tile(x.at[:, self._share(consumer)[0]], True) for x in (smem.k, smem.v))
        self.q_pipe.wait(slot)
        # The second consumer starts behind the first, so that its GEMMs overlap the other's arithmetic.
        pl.when(consumer == 1)(self.stagger.wait)
        lse, delta = (ColumnBias(smem.stats.at[slot], which) if is_linear else None for which in (LSE, DELTA))
        scores = multiply_unrolled(k, Tile(smem.q.at[slot], True), bias=lse)
        dp = multiply_unrolled(v, Tile(smem.dout.at[slot], True), bias=delta)
        pl.when(consumer == 0)(self.stagger.arrive)
        (scores,) = wait_unrolled(scores, pending=1)
        masked = functools.partial(self._masked, step, here, mask, slot)
        if is_linear:
            factor = invertible(self.scale) * LOG2_E
            p = jnp.exp2(masked(-jnp.inf * factor, scores) * factor)
            ds = p * wait_unrolled(dp)[0]
        else:
            p, ds = self._through_mods(
                here, masked, smem.stats.at[slot], scores, lambda: wait_unrolled(dp)[0]
            )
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
        self, term: DqContribution, step: QueryBlock, consumer: jax.Array, j: int, dq: jax.Array
    ) -> None:
        subtile, (batch, row, head) = consumer * self._dq_subtiles + j, step.coords
        down, across = divide(subtile, self.smem.k.shape[0])
        coords, staging = (batch, row + down * WGMMA_M, head), self.staging.at[consumer]
        lax.cond(
            term.is_last,
            lambda: tiles.store(dq * self.scale, staging, self.gradients[0], coords, across),
            lambda: self.reducer.stage(subtile, j == 0, dq),
        )
