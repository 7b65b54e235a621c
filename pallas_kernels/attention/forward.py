"""Attention's forward pass, with an online softmax: the scores never leave the registers.

It is bound by the tensor cores, and for narrow heads by the exponentials, so the two must overlap. Each step
issues this block's `Q·Kᵀ` together with the previous block's `P·V`, across work tiles too. The consumer
warpgroups ping-pong: each computes its softmax during the others' GEMMs.

A consumer holds 64 queries of one head. A work tile packs adjacent such row tiles of the heads that share a
key head, heads first, so that its consumers need nearly the same keys. It visits those from the last back.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.attention import masks, output_low_bits, persistent, softmax, tiles, work_order
from pallas_kernels.attention.block_mask import BlockMask
from pallas_kernels.attention.masks import CausalWindow
from pallas_kernels.attention.mods import BlockMods, Mods, first_of, for_kernel, queries_down
from pallas_kernels.attention.persistent import DynamicScheduler, WorkInfo
from pallas_kernels.attention.softmax import LOG2_E, MIN_SCALE
from pallas_kernels.primitives import masked
from pallas_kernels.primitives.barriers import NamedBarrier, Pipeline, emulation_scratch
from pallas_kernels.primitives.block_map import Index
from pallas_kernels.primitives.indexing import divide, fori_loop
from pallas_kernels.primitives.layouts import SWIZZLE_COLUMNS, WARPGROUP_SIZE, WGMMA, WGMMA_M, Ref
from pallas_kernels.primitives.wgmma import Tile, multiply_unrolled, wait_unrolled


class ForwardConfig(NamedTuple):
    consumers: int
    keys: int  # of one step
    stages: int
    query_stages: int
    q_in_registers: bool = False


# By head size.
CONFIGS = {
    64: ForwardConfig(3, 128, 4, 2),
    128: ForwardConfig(2, 128, 2, 2, q_in_registers=True),
    256: ForwardConfig(2, 64, 2, 1),
}


class _ForwardInputs(NamedTuple):
    q: Ref
    k: Ref
    v: Ref
    ids: Ref | None = None  # In shared memory they are in the scheduler's `spare` rows.
    sinks: Ref | None = None
    operands: Sequence[Ref] = ()


class _ForwardOutputs(NamedTuple):
    out: Ref
    stats: Ref
    low_bits: Ref | None


class _PendingTile(NamedTuple):
    """A work tile that still lacks its last `P·V`. If `is_due`, it is stored at `coords`, times `factors`."""

    acc: jax.Array
    p: jax.Array
    factors: jax.Array
    coords: tiles.Coords
    is_due: jax.Array


@dataclasses.dataclass(frozen=True)
class _ForwardKernel:
    """What the warps of one thread block share."""

    mask: CausalWindow
    config: ForwardConfig
    scale: float
    mods: Mods
    masks_later_steps: bool
    lists: Ref | None
    gmem: _ForwardInputs
    outputs: _ForwardOutputs
    smem: _ForwardInputs
    staging: Ref
    q_pipe: Pipeline
    k_pipe: Pipeline
    v_pipe: Pipeline
    scheduler: DynamicScheduler
    pingpong: NamedBarrier  # Consumer `i` waits at barrier `i` before it issues its GEMMs.

    def _coords(self, work: WorkInfo, consumer: jax.Array | int) -> tuple[tiles.Coords, jax.Array]:
        """Where a consumer's queries lie, and whether to store them: past the end, it repeats the last."""
        group = self.gmem.q.shape[2] // self.gmem.k.shape[2]
        row_tile = work.block * self.config.consumers + consumer
        row_tiles = pl.cdiv(self.mask.queries, WGMMA_M) * group
        tile, head = divide(jnp.minimum(row_tile, row_tiles - 1), group)
        return (work.batch, tile * WGMMA_M, work.head * group + head), work.is_valid & (row_tile < row_tiles)

    def load(self) -> None:
        """The producer warp. V trails K by a step, so the very first V is arbitrary, and its GEMM unused."""
        config, gmem, smem = self.config, self.gmem, self.smem

        def load_step(work: WorkInfo, i: jax.Array, carry: Any) -> Any:
            q_slot, slot, previous = carry

            @pl.when(i == 0)
            def _() -> None:
                barrier = self.q_pipe.acquire(q_slot)
                for consumer in range(config.consumers):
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

    @property
    def _scales_late(self) -> bool:
        """Only a scale that is positive, in float32 too, can wait until after the mask and the maximum."""
        return self.scale > MIN_SCALE and self.mods.score is None

    def _zeros(self) -> jax.Array:
        return tiles.zeros(WGMMA_M, self.smem.v.shape[1] * SWIZZLE_COLUMNS)

    def consume(self, consumer: jax.Array) -> None:
        """A consumer warpgroup. The invalid work tile that follows the last serves to finish that one."""
        for pipe in (self.q_pipe, self.k_pipe, self.v_pipe):
            pipe.open()
        pl.when(consumer == self.config.consumers - 1)(self.pingpong.arrive)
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
        self.pingpong.arrive(divide(consumer + 1, self.config.consumers)[1])
        scores, acc = wait_unrolled(scores, acc)
        self.v_pipe.release(slot)
        return scores if self._scales_late else scores * self.scale, acc

    def _store(self, consumer: jax.Array, acc: jax.Array, tile: _PendingTile) -> None:
        out, coords = softmax.scale_rows(acc, tile.factors), tile.coords
        if self.outputs.low_bits is not None:
            (batch, row, head), words = coords, output_low_bits.pack(out, self.outputs.out.dtype)
            words_gmem = self.outputs.low_bits.at[batch, head]
            masked.store(words_gmem, (divide(row, WGMMA_M)[0], 0), words, WGMMA)
        tiles.store(out, self.staging.at[consumer], self.outputs.out, coords)

    def _mods_at(self, coords: tiles.Coords, key: jax.Array) -> BlockMods:
        (batch, queries, heads, _), keys, step = self.gmem.q.shape, self.mask.keys, self.config.keys
        firsts = first_of(coords[1], queries, WGMMA_M, WGMMA_M), first_of(key, keys, step, step)
        indices = Index(coords[0], batch), Index(coords[2], heads), *firsts
        return BlockMods(self.mods, self.gmem.operands, queries, keys, queries_down, indices)

    def _run(self, consumer: jax.Array, work: WorkInfo, carry: Any) -> Any:
        """One work tile. Its first step also finishes the `last`, a `_PendingTile`."""
        config, (q_slot, slot, last), (coords, is_own) = self.config, carry, self._coords(work, consumer)
        factor, dtype = LOG2_E * self.scale if self._scales_late else None, self.smem.v.dtype
        mask = masks.RowMask.at(self.mask.keys_of, work.length, self.gmem.ids, self.scheduler.spare, coords)
        self.q_pipe.wait(q_slot)
        q_smem = self.smem.q.at[q_slot, consumer]
        q = tiles.in_registers(q_smem) if config.q_in_registers else Tile(q_smem, True)

        def scores_of(i: Any, slot: jax.Array, p: jax.Array, acc: jax.Array, is_first: bool) -> Any:
            visit = work.visit(self.lists, i)
            here = self._mods_at(coords, visit.block * config.keys)
            scores, acc = self._multiply(consumer, q, slot, p, acc)

            def apply_mask(scores: jax.Array) -> jax.Array:
                return mask.apply(visit.block * config.keys, slot, -jnp.inf, here.masked(-jnp.inf, scores))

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
        sink = None if self.gmem.sinks is None else self.gmem.sinks[coords[0], coords[2]]
        factors, *stats = softmax.finalize(state, factor, sink)

        @pl.when(is_own)
        def _() -> None:
            for i, term in enumerate(stats):
                self.outputs.stats[coords[0], coords[2], i, pl.ds(coords[1], WGMMA_M)] = term

        factors *= 1 / (1 - self.mods.dropout)
        return self.q_pipe.after(q_slot), slot, _PendingTile(acc, p, factors, coords, is_own)


def forward(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    segment_ids: jax.Array | None = None,
    kv_lengths: jax.Array | None = None,
    *,
    scale: float,
    is_causal: bool,
    window: int | None = None,
    sinks: jax.Array | None = None,
    mods: Mods = Mods(),
    operands: Sequence[jax.Array] = (),
    blocks: BlockMask | None = None,
    residuals: bool = False,
) -> tuple[jax.Array, ...]:
    """The output, and the two terms of each query's log-sum-exp, as `[batch, heads, 2, queries]`.

    With `residuals`, the `output_low_bits` follow, as `[batch, heads, queries, words]`.

    The arrays are `[batch, seq, heads, dim]`, not empty, of one 16-bit dtype. Head sizes are multiples of 8
    up to 256. `kv_lengths` is int32 from 0 to the number of keys. Values that no query sees must be finite.
    `sinks` is `[batch, heads]`. A mask in `mods` must be the only one, and `blocks` its summary.
    """
    (batch, queries, heads, _), width = q.shape, tiles.width_for(q, v)
    config, mask = CONFIGS[width], CausalWindow.of(q, k, kv_lengths, is_causal, window)
    consumers, keys, stages, query_stages, _ = config
    ids = None if segment_ids is None else masks.padded_ids(segment_ids, keys)
    work_list = work_order.for_forward(
        mask, consumers, keys, batch, heads, k.shape[2], kv_lengths, ids, blocks
    )

    def body(gmem: _ForwardInputs, table: Any, counter: Ref, outputs: _ForwardOutputs, *scratch: Any) -> None:
        *table, lists = table
        options = mask, config, scale, mods, work_list.masks_later_steps
        block = _ForwardKernel(*options, lists, gmem, outputs, *scratch)
        schedule = functools.partial(block.scheduler.schedule, counter, *table, k.shape[2], reverse=True)
        persistent.run(consumers, block.consume, block.load, schedule)

    q_smem = tiles.buffers((query_stages, consumers), WGMMA_M, width, q.dtype)
    keys_smem, copies = tiles.buffers((stages,), keys, width, q.dtype), width // SWIZZLE_COLUMNS
    words = (batch, heads, queries, width // output_low_bits.DIGITS)
    out_types = _ForwardOutputs(
        jax.ShapeDtypeStruct((batch, queries, heads, v.shape[-1]), v.dtype),
        jax.ShapeDtypeStruct((batch, heads, 2, queries + -queries % WGMMA_M), jnp.float32),
        jax.ShapeDtypeStruct(words, output_low_bits.DTYPE) if residuals else None,
    )
    scratch = (
        _ForwardInputs(q_smem, keys_smem, keys_smem),
        tiles.buffers((consumers,), WGMMA_M, min(width, 2 * SWIZZLE_COLUMNS), q.dtype),
        Pipeline.scratch_type(query_stages, consumers * copies, consumers),
        Pipeline.scratch_type(stages, copies + (ids is not None), consumers),
        Pipeline.scratch_type(stages, copies, consumers),
        DynamicScheduler.scratch_type(consumers, spare=(stages, keys)),
        NamedBarrier(persistent.PINGPONG, 2 * WARPGROUP_SIZE, emulation_scratch(consumers)),
    )
    kernel = persistent.launch(body, consumers, len(work_list.order), [out_types], scratch, "attention")
    table, counter = work_list.arrays(), jax.new_ref(jnp.zeros(1, jnp.int32))
    [(out, stats, low_bits)] = kernel(
        _ForwardInputs(q, k, v, ids, sinks, for_kernel(operands)), table, counter
    )
    return (out, stats[..., :queries], low_bits)[: 2 + residuals]
