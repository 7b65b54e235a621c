"""Attention's forward pass on Hopper.

It is bound by the tensor cores, and for narrow heads by the exponentials, so the two must overlap. Each step
issues this block's `Q·Kᵀ` together with the previous block's `P·V`, across work tiles too. The consumer
warpgroups ping-pong: each computes its softmax during the others' GEMMs.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.attention import masks, persistent, softmax, tiles
from pallas_kernels.attention.forward import (
    ForwardConfig,
    ForwardInputs,
    ForwardKernel,
    ForwardOptions,
    ForwardOutputs,
)
from pallas_kernels.attention.mods import Mods
from pallas_kernels.attention.persistent import DynamicScheduler, WorkInfo
from pallas_kernels.primitives.barriers import NamedBarrier, Pipeline, emulation_scratch
from pallas_kernels.primitives.indexing import divide, fori_loop
from pallas_kernels.primitives.layouts import SWIZZLE_COLUMNS, WARPGROUP_SIZE, WGMMA_M, Ref
from pallas_kernels.primitives.wgmma import Tile, multiply_unrolled, wait_unrolled

# By head size.
CONFIGS = {
    64: ForwardConfig(3, 128, 4, 2),
    128: ForwardConfig(2, 128, 2, 2, q_in_registers=True),
    256: ForwardConfig(2, 64, 2, 1),
}


class _PendingTile(NamedTuple):
    """A work tile that still lacks its last `P·V`. If `is_due`, it is stored at `coords`, times `factors`."""

    acc: jax.Array
    p: jax.Array
    factors: jax.Array
    coords: tiles.Coords
    is_due: jax.Array


@dataclasses.dataclass(frozen=True)
class Sm90Forward(ForwardKernel):
    """A consumer holds one row tile. The keys' segment ids are in the scheduler's `spare` rows."""

    staging: Ref
    q_pipe: Pipeline
    k_pipe: Pipeline
    v_pipe: Pipeline
    scheduler: DynamicScheduler
    pingpong: NamedBarrier  # Consumer `i` waits at barrier `i` before it issues its GEMMs.

    @staticmethod
    def config_for(width: int, mods: Mods) -> ForwardConfig:
        return CONFIGS[width]

    @classmethod
    def launch(cls, options: ForwardOptions, inputs: ForwardInputs, work: Any, out_types: Any) -> Any:
        (consumers, keys, stages, query_stages, _), (q, k, v, ids, *_) = options.config, inputs
        width = tiles.width_for(q, v)

        def body(
            gmem: ForwardInputs, work: Any, counter: Ref, outputs: ForwardOutputs, *scratch: Any
        ) -> None:
            *table, lists = work
            block = cls(*options, lists, gmem, outputs, *scratch)
            schedule = functools.partial(block.scheduler.schedule, counter, *table, k.shape[2], reverse=True)
            persistent.run(consumers, block.consume, block.load, schedule)

        q_smem = tiles.buffers((query_stages, consumers), WGMMA_M, width, q.dtype)
        keys_smem, copies = tiles.buffers((stages,), keys, width, q.dtype), width // SWIZZLE_COLUMNS
        scratch = (
            ForwardInputs(q_smem, keys_smem, keys_smem),
            tiles.buffers((consumers,), WGMMA_M, min(width, 2 * SWIZZLE_COLUMNS), q.dtype),
            Pipeline.scratch_type(query_stages, consumers * copies, consumers),
            Pipeline.scratch_type(stages, copies + (ids is not None), consumers),
            Pipeline.scratch_type(stages, copies, consumers),
            DynamicScheduler.scratch_type(consumers, spare=(stages, keys)),
            NamedBarrier(persistent.PINGPONG, 2 * WARPGROUP_SIZE, emulation_scratch(consumers)),
        )
        kernel = persistent.launch(body, consumers, len(work[0]), [out_types], scratch, "attention")
        return kernel(inputs, work, jax.new_ref(jnp.zeros(1, jnp.int32)))[0]

    def load(self) -> None:
        """The producer warp. V trails K by a step, so the very first V is arbitrary, and its GEMM unused."""
        config, gmem, smem = self.config, self.gmem, self.smem

        def load_step(work: WorkInfo, i: jax.Array, carry: Any) -> Any:
            q_slot, slot, previous = carry

            @pl.when(i == 0)
            def _() -> None:
                barrier = self.q_pipe.acquire(q_slot)
                for consumer in range(config.row_tiles):
                    tiles.load(gmem.q, self._coords(work, consumer)[0], smem.q.at[q_slot, consumer], barrier)

            coords = work.batch, work.visit(self.lists, i).block * config.keys, work.head
            barrier = self.k_pipe.acquire(slot)
            tiles.load(gmem.k, coords, smem.k.at[slot], barrier)
            masks.load_ids(gmem.ids, coords, self.scheduler.spare, slot, barrier)
            tiles.load(gmem.v, previous, smem.v.at[slot], self.v_pipe.acquire(slot))
            return jnp.where(i == 0, self.q_pipe.after(q_slot), q_slot), self.k_pipe.after(slot), coords

        zero = jnp.int32(0)
        self.scheduler.each_step(lambda work: work.stop - work.start, load_step, (zero, zero, (zero,) * 3))
        for pipe in (self.q_pipe, self.k_pipe, self.v_pipe):
            pipe.close()

    def _zeros(self) -> jax.Array:
        return tiles.zeros(WGMMA_M, self.smem.v.shape[1] * SWIZZLE_COLUMNS)

    def consume(self, consumer: jax.Array) -> None:
        """A consumer warpgroup. The invalid work tile that follows the last serves to finish that one."""
        for pipe in (self.q_pipe, self.k_pipe, self.v_pipe):
            pipe.open()
        pl.when(consumer == self.config.row_tiles - 1)(self.pingpong.arrive)
        zero, p = jnp.int32(0), tiles.zeros(WGMMA_M, self.config.keys).astype(self.smem.v.dtype)
        no_tile = _PendingTile(self._zeros(), p, tiles.zeros(WGMMA_M), (zero, zero, zero), jnp.bool(False))
        self.scheduler.each_tile(functools.partial(self._run, consumer), (zero, zero, no_tile))
        pl.when(consumer == 0)(self.pingpong.wait)  # for the last consumer's final arrival

    def _multiply(self, consumer: jax.Array, q: Any, slot: jax.Array, p: jax.Array, acc: jax.Array) -> Any:
        """A stage's scores, and `acc` plus the previous step's `P·V`."""
        self.k_pipe.wait(slot)
        self.pingpong.wait(consumer)
        scores = multiply_unrolled(q, Tile(self.smem.k.at[slot], True))
        self.v_pipe.wait(slot)
        acc = multiply_unrolled(p, Tile(self.smem.v.at[slot], False), acc)
        self.pingpong.arrive(divide(consumer + 1, self.config.row_tiles)[1])
        scores, acc = wait_unrolled(scores, acc)
        self.v_pipe.release(slot)
        return self._scaled(scores), acc

    def _store(self, consumer: jax.Array, acc: jax.Array, tile: _PendingTile) -> None:
        out = self._output(acc, tile.factors, tile.coords)
        tiles.store(out, self.staging.at[consumer], self.outputs.out, tile.coords)

    def _run(self, consumer: jax.Array, work: WorkInfo, carry: Any) -> Any:
        """One work tile. Its first step also finishes the `last`, a `_PendingTile`."""
        config, (q_slot, slot, last), (coords, is_own) = self.config, carry, self._coords(work, consumer)
        factor, dtype = self._factor, self.smem.v.dtype
        mask = masks.RowMask.at(self.mask.keys_of, work.length, self.gmem.ids, self.scheduler.spare, coords)
        self.q_pipe.wait(q_slot)
        q_smem = self.smem.q.at[q_slot, consumer]
        q = tiles.in_registers(q_smem) if config.q_in_registers else Tile(q_smem, True)

        def scores_of(i: Any, slot: jax.Array, p: jax.Array, acc: jax.Array, is_first: bool) -> Any:
            visit = work.visit(self.lists, i)
            here = self._mods_at(coords, visit)
            scores, acc = self._multiply(consumer, q, slot, p, acc)
            apply_mask = functools.partial(self._masked, visit, here, mask, slot)
            scores = here.modified(scores)
            if is_first and self.lists is None:
                scores = apply_mask(scores)
            elif self.masks_later_steps:
                scores = lax.cond(visit.needs_mask, apply_mask, lambda x: x, scores)
            self.k_pipe.release(slot)  # only now, because the stage has the keys' segment ids too
            return scores, acc, here

        def later_step(i: jax.Array, carry: Any) -> Any:
            slot, p, acc, state = carry
            scores, acc, here = scores_of(i, slot, p, acc, is_first=False)
            p, acc, state = softmax.update(scores, factor, dtype, acc, state)
            return self.k_pipe.after(slot), here.dropped(p), acc, state

        scores, acc, here = scores_of(0, slot, last.p, last.acc, is_first=True)
        pl.when(last.is_due)(lambda: self._store(consumer, acc, last))

        p, state = softmax.start(scores, factor, dtype)
        start = (self.k_pipe.after(slot), here.dropped(p), self._zeros(), state)
        slot, p, acc, state = fori_loop(1, work.stop - work.start, later_step, start)
        self.q_pipe.release(q_slot)
        factors = self._finalize(state, coords, is_own)
        return self.q_pipe.after(q_slot), slot, _PendingTile(acc, p, factors, coords, is_own)
