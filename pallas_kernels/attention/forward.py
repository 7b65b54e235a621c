"""Attention's forward pass, with an online softmax: the scores never leave the registers.

It is bound by the tensor cores, and for narrow heads by the exponentials, so the two must overlap. Each step
starts this block's scores together with the last block's `p·v`, and takes the softmax while that runs. The
consumer warpgroups take turns to start their products. The overlap carries on from one job into the next.

A consumer holds a unit: 64 queries of one head. A job is adjacent units of the heads that share a key head,
heads first, so that its consumers need nearly the same keys. It walks those from the last to the first.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention import jobs, masks, signals, tiles
from pallas_kernels.attention.jobs import Job, Queue
from pallas_kernels.attention.masks import Band, Integers
from pallas_kernels.attention.signals import Meeting, Ring
from pallas_kernels.attention.stats import LOG2_E
from pallas_kernels.attention.tiles import SIDE
from pallas_kernels.blocks import THREADS, Ref
from pallas_kernels.gemm.tensor_core import Tile


class Tiling(NamedTuple):
    consumers: int
    keys: int  # of one step
    stages: int
    query_stages: int
    turns: bool = True
    q_registers: bool = False


TILINGS = {64: Tiling(3, 128, 4, 2), 128: Tiling(2, 128, 2, 2), 256: Tiling(2, 64, 2, 1)}  # by head size


class _Arrays(NamedTuple):
    q: Ref
    k: Ref
    v: Ref
    ids: Ref | None


class _Softmax(NamedTuple):
    """Of the blocks so far. `peak` is in units of log 2, and `total` still spread over eight columns."""

    peak: jax.Array
    total: jax.Array


def _across(rows: jax.Array, like: jax.Array) -> jax.Array:
    return lax.broadcast_in_dim(rows, like.shape, (0,))


def _advance(last: _Softmax | None, scores: jax.Array, factor: float) -> tuple[_Softmax, jax.Array, Any]:
    """Takes in a block of scores. Gives its weights too, and what the earlier ones must be multiplied by."""
    # The finite floor gives a row that has seen nothing weights of 0, not NaN.
    peak = jnp.maximum(scores.max(1) * factor, last.peak if last else float(jnp.finfo(jnp.float32).min))
    weights = jnp.exp2(scores * factor - _across(peak, scores))
    total = functools.reduce(jnp.add, (weights[:, i : i + 8] for i in range(0, weights.shape[1], 8)))
    if last is None:
        return _Softmax(peak, total), weights, None
    shrink = jnp.exp2(last.peak - peak)
    return _Softmax(peak, last.total * _across(shrink, total) + total), weights, shrink


def _conclude(softmax: _Softmax, lse_gmem: Ref, place: tiles.Place, is_own: jax.Array) -> jax.Array:
    """Stores the log-sum-exp, and gives what the output must be multiplied by."""
    (batch, row, head), total = place, softmax.total.sum(1)
    is_blind = total == 0
    total = jnp.where(is_blind, 1, total)

    @pl.when(is_own)
    def _() -> None:
        lse_gmem[batch, head, pl.ds(row, SIDE)] = jnp.where(
            is_blind, 0, softmax.peak * math.log(2) + jnp.log(total)
        )

    return 1 / total


@dataclasses.dataclass(frozen=True)
class _Kernel:
    band: Band
    tiling: Tiling
    scale: float
    kv_heads: int
    group: int
    masks_later_steps: bool

    @property
    def _units(self) -> int:
        return pl.cdiv(self.band.queries, SIDE) * self.group

    def _place(self, job: Job, member: jax.Array | int) -> tuple[tiles.Place, jax.Array]:
        """Where a consumer's queries lie, and whether they are its to store: past the end it repeats some."""
        unit = job.block * self.tiling.consumers + member
        tile, head = jobs.divide(jnp.minimum(unit, self._units - 1), self.group)
        return (job.batch, tile * SIDE, job.head * self.group + head), unit < self._units

    def __call__(
        self, gmem: _Arrays, plan: Any, counter: Ref, out: Any, smem: _Arrays, *scratch: Any
    ) -> None:
        staging, rings, queue = scratch[0], [Ring(*ring) for ring in scratch[1]], Queue(*scratch[2])
        signals.specialise(
            self.tiling.consumers,
            lambda member: self._consume(gmem, smem, rings, queue, out, staging.at[member], member),
            lambda: self._load(gmem, smem, rings, queue),
            lambda: queue.serve(counter, *plan, self.kv_heads, mirrored=True),
        )

    def _load(self, gmem: _Arrays, smem: _Arrays, rings: list[Ring], queue: Queue) -> None:
        t, (q_ring, k_ring, v_ring) = self.tiling, rings

        def step(job: Job, i: jax.Array, carry: Any) -> Any:
            q_slot, slot, previous = carry

            @pl.when(i == 0)
            def _() -> None:
                barrier = q_ring.claim(q_slot)
                for member in range(t.consumers):
                    tiles.load(gmem.q, self._place(job, member)[0], smem.q.at[q_slot, member], barrier)

            place = (job.batch, (job.stop - 1 - i) * t.keys, job.head)
            barrier = k_ring.claim(slot)
            tiles.load(gmem.k, place, smem.k.at[slot], barrier)
            if gmem.ids is not None:
                plgpu.copy_gmem_to_smem(
                    gmem.ids.at[job.batch, pl.ds(place[1], t.keys)], smem.ids.at[slot], barrier
                )
            tiles.load(gmem.v, previous, smem.v.at[slot], v_ring.claim(slot))
            return jnp.where(i == 0, q_ring.after(q_slot), q_slot), k_ring.after(slot), place

        zero = jnp.int32(0)
        queue.each_step(lambda job: job.stop - job.start, step, (zero, zero, (zero, zero, zero)))
        for ring in rings:
            ring.close()

    def _consume(
        self,
        gmem: _Arrays,
        smem: _Arrays,
        rings: list[Ring],
        queue: Queue,
        out: Any,
        staging: Ref,
        member: jax.Array,
    ) -> None:
        t, (q_ring, k_ring, v_ring) = self.tiling, rings
        width, dtype = smem.v.shape[1] * SIDE, smem.v.dtype
        factor = self.scale * LOG2_E if self.scale > 0 else LOG2_E
        turns, neighbour = Meeting(signals.FREE_BARRIER, 2 * THREADS), jobs.divide(member + 1, t.consumers)[1]
        for ring in rings:
            ring.open()
        if t.turns:
            pl.when(neighbour == 0)(lambda: turns.arrive(neighbour))

        def attend(job: Job, carry: Any) -> Any:
            q_slot, slot, acc, weights, (last_place, is_due, inverse) = carry
            place, is_own = self._place(job, member)
            row_ids = (
                None
                if gmem.ids is None
                else plgpu.load(
                    gmem.ids.at[job.batch, pl.ds(place[1], SIDE)], layout=tiles.ROWS, optimized=False
                )
            )
            q_ring.wait(q_slot)
            q = Tile(smem.q.at[q_slot, member], True)
            if t.q_registers:
                q = jnp.concatenate([tiles.panels.read(q.panels.at[i]) for i in range(width // SIDE)], 1)

            def hide(block: jax.Array, slot: jax.Array, scores: jax.Array) -> jax.Array:
                bounds = self.band.keys_of(masks.positions(place[1]), job.length)
                ids = (
                    None
                    if smem.ids is None
                    else (row_ids, plgpu.load(smem.ids.at[slot], layout=tiles.COLUMNS, optimized=False))
                )
                return jnp.where(masks.visible(t.keys, block * t.keys, bounds, ids), scores, -jnp.inf)

            def step(block: jax.Array, slot: jax.Array, acc: jax.Array, weights: jax.Array, last: Any) -> Any:
                k_ring.wait(slot)
                if t.turns:
                    turns.wait(member)
                scores = tiles.product(q, Tile(smem.k.at[slot], True))
                v_ring.wait(slot)
                acc = tiles.product(weights, Tile(smem.v.at[slot], False), acc)
                if t.turns:
                    turns.arrive(neighbour)
                (scores,) = tiles.settle(scores, pending=1)
                if self.scale <= 0:  # Only a positive factor can wait until after the maximum.
                    scores *= self.scale
                if last is None:
                    scores = hide(block, slot, scores)
                elif self.masks_later_steps:
                    scores = lax.cond(
                        job.needs_mask(block), functools.partial(hide, block, slot), lambda x: x, scores
                    )
                k_ring.release(slot)
                softmax, weights, shrink = _advance(last, scores, factor)
                (acc,) = tiles.settle(acc)
                v_ring.release(slot)
                return acc, lax.optimization_barrier(weights).astype(dtype), softmax, shrink

            def later_step(i: jax.Array, carry: Any) -> Any:
                acc, weights, softmax, shrink = step(job.stop - 1 - i, *carry)
                return k_ring.after(carry[0]), acc * _across(shrink, acc), weights, softmax

            acc, weights, fresh, _ = step(job.stop - 1, slot, acc, weights, None)
            pl.when(is_due)(lambda: tiles.store(acc * _across(inverse, acc), staging, out[0], last_place))
            start = (k_ring.after(slot), tiles.filled((SIDE, width), 0), weights, fresh)
            slot, acc, weights, softmax = jobs.repeat(1, job.stop - job.start, later_step, start)
            q_ring.release(q_slot)
            inverse = _conclude(softmax, out[1], place, is_own & job.is_real)
            return q_ring.after(q_slot), slot, acc, weights, (place, is_own, inverse)

        zero = jnp.int32(0)
        acc, weights = tiles.filled((SIDE, width), 0), tiles.filled((SIDE, t.keys), 0).astype(dtype)
        queue.each(
            attend,
            (zero, zero, acc, weights, ((zero, zero, zero), jnp.bool(False), tiles.filled((SIDE,), 0))),
        )
        if t.turns:
            pl.when(member == 0)(lambda: turns.wait(member))


def _spans(band: Band, query_tiles: np.ndarray, size: int, length: Integers, ids: Any) -> masks.Spans:
    """The key blocks of each job, whose consumers hold `query_tiles`. Every job has at least one."""
    top, bottom = (
        query_tiles[None, :, 0] * SIDE,
        np.minimum(query_tiles[None, :, -1] * SIDE + SIDE, band.queries) - 1,
    )
    spans = masks.spans(band.keys_of(top, length), band.keys_of(bottom, length), size, band.keys)
    if ids is not None:
        rows = ids.reshape(len(ids), -1, SIDE)[:, query_tiles].reshape(len(ids), len(query_tiles), -1)
        spans = masks.within_segments(spans, rows, ids.reshape(len(ids), -1, size))
    xp = masks.namespace(*spans)
    stop = xp.maximum(spans.stop, 1)
    return spans._replace(start=xp.minimum(spans.start, stop - 1), stop=stop)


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
    tiling: Tiling | None = None,
) -> tuple[jax.Array, jax.Array]:
    """The output, and the log-sum-exp of the scores as `[batch, heads, queries]`: 0 where there are none.

    The arrays are `[batch, seq, heads, dim]`, not empty, of one 16-bit dtype. Head sizes are multiples of 8
    up to 256. `kv_lengths` is int32 from 0 to the number of keys. Values that no query sees must be finite.
    """
    (batch, queries, heads, _), (_, keys, kv_heads, _) = q.shape, k.shape
    width = min(size for size in TILINGS if size >= max(q.shape[-1], v.shape[-1]))
    t, band, group = tiling or TILINGS[width], Band(queries, keys, is_causal, window), heads // kv_heads
    units = pl.cdiv(queries, SIDE) * group
    query_tiles = (
        np.minimum(np.arange(units + -units % t.consumers), units - 1).reshape(-1, t.consumers) // group
    )

    ids = None if segment_ids is None else masks.padded_ids(segment_ids, t.keys)
    length = keys if kv_lengths is None else kv_lengths[:, None]
    spans, widest = (_spans(band, query_tiles, t.keys, *given) for given in ((length, ids), (keys, None)))
    order = jobs.in_order((widest.stop - widest.start)[0, ::-1] + 0.5, batch * kv_heads, abreast=1)
    is_clear = (widest.clear_start <= widest.start) & (widest.clear_stop >= widest.stop - 1)
    masks_later_steps = ids is not None or kv_lengths is not None or not is_clear.all()

    kernel = signals.launch(
        _Kernel(band, t, scale, kv_heads, group, masks_later_steps).__call__,
        t.consumers,
        len(order),
        name="attention",
        out_type=[
            [
                jax.ShapeDtypeStruct((batch, queries, heads, v.shape[-1]), v.dtype),
                jax.ShapeDtypeStruct((batch, heads, units // group * SIDE), jnp.float32),
            ]
        ],
        scratch_types=(
            _Arrays(
                tiles.buffers((t.query_stages, t.consumers), SIDE, width, q.dtype),
                *[tiles.buffers((t.stages,), t.keys, width, q.dtype)] * 2,
                None if ids is None else plgpu.SMEM((t.stages, t.keys), jnp.int32),
            ),
            tiles.buffers((t.consumers,), SIDE, min(width, 128), q.dtype),
            [
                Ring.scratch_type(t.query_stages, t.consumers * width // SIDE, t.consumers),
                Ring.scratch_type(t.stages, width // SIDE + (ids is not None), t.consumers),
                Ring.scratch_type(t.stages, width // SIDE, t.consumers),
            ],
            Queue.scratch_type(t.consumers),
        ),
    )
    plan = jnp.asarray(order), jnp.asarray(jobs.table(length, *spans))
    ((out, lse),) = kernel(_Arrays(q, k, v, ids), plan, jax.new_ref(jnp.zeros(1, jnp.int32)))
    return out, lse[..., :queries]
