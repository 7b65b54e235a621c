"""Attention's backward pass on `mma.sync`. It is bound by shared memory's bandwidth.

A persistent block has two warpgroups. Each computes Pᵀ and dSᵀ for half of a step's queries, and
they exchange those through shared memory. Then the first adds to dV, the second to dK, and each computes dQ
for its own queries. So a warp's share of every GEMM is at least 32 × 32 where the tile allows.

The threads add their terms of dQ straight to a float32 sum in L2, when a semaphore says that it is this key
block's turn. The first stores its term, and the last reads the sum back, adds its own and rounds.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import target
from pallas_kernels.attention import persistent
from pallas_kernels.attention.backward import (
    BackwardConfig,
    BackwardInputs,
    BackwardKernel,
    BackwardOptions,
    QueryBlock,
    in_columns,
    statistic,
)
from pallas_kernels.attention.backward_preprocess import Statistics
from pallas_kernels.attention.masks import RowMask
from pallas_kernels.attention.mods import Mods
from pallas_kernels.attention.persistent import WorkInfo
from pallas_kernels.attention.sm80 import tiles
from pallas_kernels.attention.softmax import LOG2_E
from pallas_kernels.attention.tiles import width_for
from pallas_kernels.primitives import cp_async, gmem_accumulator, mma_tiles, semaphores
from pallas_kernels.primitives.barriers import emulation_scratch, sync_threads
from pallas_kernels.primitives.indexing import fori_loop
from pallas_kernels.primitives.layouts import SWIZZLE_COLUMNS, Ref
from pallas_kernels.primitives.mma_tiles import MmaTile, WarpGrid
from pallas_kernels.primitives.semaphores import BlockSemaphores

WARPGROUPS = 2
OF_DV, OF_DK = range(WARPGROUPS)  # a warpgroup, and the place of its operands in each pair of buffers
# By head size, for an SM with an A100's shared memory, and for one with less.
CONFIGS = {64: BackwardConfig(128, 128, 1), 128: BackwardConfig(64, 128, 2), 256: BackwardConfig(64, 64, 1)}
SMALL_CONFIGS = {64: BackwardConfig(64, 128, 2), 128: BackwardConfig(64, 64, 1)}


def _configs(gpu: target.Target) -> dict[int, BackwardConfig]:
    return CONFIGS if gpu.smem_bytes >= target.A100.smem_bytes else SMALL_CONFIGS


def widest_head(gpu: target.Target) -> int:
    """The largest head size whose tiles fit that GPU's shared memory."""
    return max(_configs(gpu))


class _BackwardBuffers(NamedTuple):
    keys: Ref  # V and K
    queries: Ref  # for each stage, dO and Q
    scores: Ref  # Pᵀ and dSᵀ
    stats: Ref
    ids: Ref  # for each stage, and then a row that starts with the block's ticket


@dataclasses.dataclass(frozen=True)
class Sm80Backward(BackwardKernel):
    dq_acc: Ref
    semaphores: BlockSemaphores
    smem: _BackwardBuffers
    barrier: Ref | None

    @staticmethod
    def config_for(width: int, mods: Mods) -> BackwardConfig:
        """The large tiles leave no registers for a score function, a mask function or dropout."""
        return (_configs(target.current()) | ({} if mods == Mods() else SMALL_CONFIGS))[width]

    @classmethod
    def launch(
        cls,
        options: BackwardOptions,
        inputs: BackwardInputs,
        statistics: Statistics,
        work: Any,
        out_types: Any,
    ) -> Sequence[jax.Array]:
        (queries, keys, stages), (q, k, v, *_) = options.config, inputs
        width, query_blocks = width_for(q, v), len(statistics.packed)

        def body(
            gmem: BackwardInputs, work: Any, values: Ref, gradients: Any, dq_acc: Ref, *scratch: Any
        ) -> None:
            (order, table, lists), turns = work, BlockSemaphores(values, lax.axis_index("warpgroup"))
            block = cls(*options, lists, gmem, gradients, dq_acc, turns, *scratch)
            lax.while_loop(
                lambda ticket: ticket < order.shape[0],
                lambda ticket: block.run(persistent.work_of(ticket, order, table, k.shape[2])),
                block.next_ticket(),
            )
            turns.close()

        smem = _BackwardBuffers(
            mma_tiles.buffers((WARPGROUPS,), keys, width, q.dtype),
            mma_tiles.buffers((stages, WARPGROUPS), queries, width, q.dtype),
            mma_tiles.buffers((WARPGROUPS,), keys, queries, q.dtype),
            plgpu.SMEM((stages, 3, queries), jnp.float32),
            plgpu.SMEM((stages + 1, queries), jnp.int32),
        )
        dq_acc = jax.ShapeDtypeStruct((query_blocks, WARPGROUPS, queries // WARPGROUPS, width), jnp.float32)
        scratch = smem, emulation_scratch(arrivals=WARPGROUPS)
        blocks, outputs = min(len(work[0]), semaphores.max_blocks()), (out_types, dq_acc)
        kernel = persistent.launch_blocks(body, WARPGROUPS, blocks, outputs, scratch, "attention_backward")
        return kernel(inputs, work, jax.new_ref(statistics.semaphores))[0]

    @property
    def _warpgroup(self) -> jax.Array:
        return self.semaphores.warpgroup

    @property
    def _own_queries(self) -> Any:
        """This warpgroup's among those of a step."""
        count = self.config.queries // WARPGROUPS
        return pl.ds(self._warpgroup * count, count)

    def _by_role(self, of_dv: Any, of_dk: Any) -> None:
        lax.cond(self._warpgroup == OF_DV, of_dv, of_dk)

    def _load_queries(self, step: QueryBlock, slot: jax.Array) -> None:
        gmem, smem, (batch, row, head) = self.gmem, self.smem, step.coords

        def of_dv() -> None:
            tiles.load(gmem.dout, step.coords, smem.queries.at[slot, OF_DV])
            stats_gmem = gmem.stats.at[batch, head, :3, pl.ds(row, self.config.queries)]
            cp_async.copy_rows(stats_gmem, smem.stats.at[slot])

        def of_dk() -> None:
            tiles.load(gmem.q, step.coords, smem.queries.at[slot, OF_DK])
            tiles.load_ids(gmem.ids, step.coords, smem.ids.at[slot])

        self._by_role(of_dv, of_dk)

    def next_ticket(self) -> jax.Array:
        """It is also a barrier. Tiles start in their tickets' order, so no wait can deadlock."""
        ticket_smem, counter = self.smem.ids.at[self.config.stages], pl.ds(self.dq_acc.shape[0], 1)
        semaphores.draw_ticket(self.semaphores.values.at[counter], ticket_smem, self._warpgroup)
        sync_threads(self.barrier)
        return ticket_smem[0]

    def run(self, work: WorkInfo) -> jax.Array:
        """One work tile. Gives the ticket of the next."""
        gmem, smem, (_, keys, stages), steps = self.gmem, self.smem, self.config, self._steps(work)
        coords, width = (work.batch, work.block * keys, work.head), smem.keys.shape[1] * SWIZZLE_COLUMNS
        self._by_role(
            lambda: tiles.load(gmem.v, coords, smem.keys.at[OF_DV]),
            lambda: tiles.load(gmem.k, coords, smem.keys.at[OF_DK]),
        )
        self._load_queries(self._step(work, zero := jnp.int32(0)), zero)
        ids_smem, grid = smem.ids.at[:, self._own_queries], WarpGrid.for_shape(keys, width)
        mask = RowMask.at(self.mask.queries_of, work.length, gmem.ids, ids_smem, coords, keys)
        mask = mask._replace(hoists=False)

        def release(tile: jax.Array, position: jax.Array) -> None:
            pl.when(position > 0)(lambda: self.semaphores.release(tile, position))

        def run_step(i: jax.Array, carry: Any) -> Any:
            """`due` is the release of the last step's semaphore."""
            (acc, due), step, slot = carry, self._step(work, i), i & stages - 1

            def load_next() -> None:
                self._load_queries(self._step(work, i + 1), i + 1 & stages - 1)

            # Every warp has then also ended the last step, and added to its dQ.
            tiles.wait_for_loads(self.barrier)
            release(*due)
            pl.when(~step.visit.is_first)(lambda: self.semaphores.acquire(step.tile, step.visit.rank))
            if stages > 1:
                pl.when(i + 1 < steps)(load_next)
            for role, x in enumerate(self._p_and_ds(step, mask, slot)):
                mma_tiles.write(smem.scores.at[role], x.astype(smem.scores.dtype), self._warpgroup)
            sync_threads(self.barrier)  # Both halves are written, and the semaphore is held.
            scores, queries = smem.scores.at[self._warpgroup], smem.queries.at[slot, self._warpgroup]
            acc = mma_tiles.multiply(MmaTile(scores, True), MmaTile(queries, False), acc, grid)
            if stages == 1:  # The only stage is refilled during dQ's GEMM.
                sync_threads(self.barrier)
                pl.when(i + 1 < steps)(load_next)
            self._add_dq(step)
            return acc, (step.tile, jnp.where(step.visit.is_last, 0, step.visit.rank + 1))

        acc, due = fori_loop(0, steps, run_step, (grid.zeros(keys, width), (zero, zero)))
        ticket = self.next_ticket()
        release(*due)
        self._by_role(
            lambda: tiles.store(acc * self._dropout_scale, self.gradients[2], coords, grid.layout),
            lambda: tiles.store(acc * self.scale, self.gradients[1], coords, grid.layout),
        )
        return ticket

    def _own(self, step: QueryBlock) -> QueryBlock:
        batch, row, head = step.coords
        return step._replace(coords=(batch, row + self._own_queries.start, head))

    def _p_and_ds(self, step: QueryBlock, mask: RowMask, slot: jax.Array) -> tuple[jax.Array, jax.Array]:
        """For this warpgroup's queries, as `[keys, queries]`. dS still lacks the scale."""
        smem, own, step = self.smem, self._own_queries, self._own(step)
        here = self._mods_at(step.coords, mask.first, (self.config.keys, own.size))
        masked, stats = functools.partial(self._masked, step, here, mask, slot), smem.stats.at[slot, :, own]

        def multiply(role: int) -> jax.Array:
            queries = smem.queries.at[slot, role, :, own]
            return mma_tiles.multiply(MmaTile(smem.keys.at[role], True), MmaTile(queries, True))

        scores = multiply(OF_DK)
        if not self.mods.is_linear:
            return self._through_mods(here, masked, stats, scores, lambda: multiply(OF_DV))
        lse = in_columns(statistic(stats, 0) * LOG2_E + statistic(stats, 1), scores)
        p = jnp.exp2(masked(-jnp.inf, scores * (self.scale * LOG2_E) - lse))
        return p, p * (multiply(OF_DV) - in_columns(statistic(stats, 2), scores))

    def _add_dq(self, step: QueryBlock) -> None:
        acc_gmem, visit = self.dq_acc.at[step.tile, self._warpgroup], step.visit
        ds = MmaTile(self.smem.scores.at[OF_DK], False, self._warpgroup, WARPGROUPS)
        grid = WarpGrid.for_shape(*acc_gmem.shape)
        dq = mma_tiles.multiply(ds, MmaTile(self.smem.keys.at[OF_DK], False), grid=grid)
        add = functools.partial(gmem_accumulator.add_from_registers, acc_gmem, dq, grid.layout)

        def finish() -> None:
            total = lax.cond(
                visit.is_first, lambda: dq, lambda: dq + gmem_accumulator.load_sums(acc_gmem, grid.layout)
            )
            tiles.store(total * self.scale, self.gradients[0], self._own(step).coords, grid.layout)

        lax.cond(
            visit.is_last,
            finish,
            lambda: lax.cond(visit.is_first, lambda: add(is_first=True), lambda: add(is_first=False)),
        )
