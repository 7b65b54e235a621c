"""Attention's backward pass: dQ, dK and dV from one kernel and five products, the same to the bit every run.

A job holds one block of keys and values, with dK and dV in registers, and walks over the queries that see it,
from the last to the first, and over the heads that share it. Each step remakes the weights, transposed, from
the log-sum-exp. Its term of dQ needs every key's dS, which the two consumers share through shared memory, and
goes to `relay`. Neighbouring key blocks walk the same way one behind the other, so the terms come in order
and the queries are in L2. It is bound by the tensor cores and, almost as much, by shared memory.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import target
from pallas_kernels.attention import jobs, masks, relay, signals, tiles
from pallas_kernels.attention.jobs import Job, Queue
from pallas_kernels.attention.masks import Band, Integers
from pallas_kernels.attention.relay import Leg, Relay
from pallas_kernels.attention.signals import Meeting, Ring
from pallas_kernels.attention.stats import DELTA, IDS, LOG2_E, LSE, prepare
from pallas_kernels.attention.tiles import SIDE
from pallas_kernels.blocks import THREADS, Ref
from pallas_kernels.gemm import panels as gemm_panels
from pallas_kernels.gemm.tensor_core import Tile

CONSUMERS = 2


class Tiling(NamedTuple):
    """The consumers split the keys. Where there are only 64, both make dS, and they split the head instead."""

    queries: int  # of one step
    keys: int
    stages: int
    key_stages: int
    staging: int  # panels for each consumer's stores
    turns: str = ""
    order: str = "vkq"
    early: bool = False
    lag: float = 2
    probe: str = ""


TILINGS = {
    64: Tiling(128, 128, 2, 1, 1),
    128: Tiling(64, 128, 2, 1, 2),
    256: Tiling(64, 64, 1, 1, 1),
}  # by head size


class _Arrays(NamedTuple):
    """`stats` has a row for each step: the log-sum-exp in units of log 2, `Σ out·dout`, and any segment ids."""

    q: Ref
    k: Ref
    v: Ref
    dout: Ref
    stats: Ref


class _Refs(NamedTuple):
    gmem: _Arrays
    ids_gmem: Ref | None
    gradients: Any
    smem: _Arrays
    ds_smem: Ref
    staging: Ref
    key_ring: Ring
    ring: Ring
    exchange: Meeting
    queue: Queue
    relay: Relay


def _down(columns: jax.Array, like: jax.Array) -> jax.Array:
    return lax.broadcast_in_dim(columns, like.shape, (1,))


@dataclasses.dataclass(frozen=True)
class _Kernel:
    band: Band
    tiling: Tiling
    scale: float
    kv_heads: int
    group: int

    def _steps(self, job: Job) -> jax.Array:
        return jnp.where(job.is_real, (job.stop - job.start) * self.group, 0)

    def _step(self, job: Job, i: jax.Array) -> tuple[jax.Array, tiles.Place, jax.Array]:
        """A step's block of queries, where they lie, and their number among those of all heads."""
        back, member = jobs.divide(i, self.group)
        block, head = job.stop - 1 - back, job.head * self.group + member
        blocks = pl.cdiv(self.band.queries, self.tiling.queries)
        tile = (job.batch * self.kv_heads * self.group + head) * blocks + block
        return block, (job.batch, block * self.tiling.queries, head), tile

    def _leg(self, job: Job, i: jax.Array, courier: jax.Array) -> Leg:
        block, _, tile = self._step(job, i)
        return Leg(tile, job.block, block >= job.previous_stop, block < job.next_start, courier)

    def __call__(
        self, gmem: _Arrays, ids: Ref, plan: Any, flags: Ref, gradients: Any, sums: Ref, *scratch: Any
    ) -> None:
        smem, ds_smem, staging, key_ring, ring, stand_ins, queue, relay_smem = scratch
        exchange = Meeting(signals.FREE_BARRIER, CONSUMERS * THREADS, stand_ins)
        refs = _Refs(
            gmem,
            ids,
            gradients,
            smem,
            ds_smem,
            staging,
            Ring(*key_ring),
            Ring(*ring),
            exchange,
            Queue(*queue),
            Relay(sums, flags, *relay_smem, self.tiling.probe),
        )
        signals.specialise(
            CONSUMERS,
            lambda member: self._consume(refs, member),
            lambda: self._load(refs),
            lambda: refs.queue.serve(flags.at[pl.ds(flags.shape[0] - 1, 1)], *plan, self.kv_heads),
            *(lambda i=i: self._carry(refs, i) for i in range(relay.COURIERS)),
        )

    def _load(self, refs: _Refs) -> None:
        gmem, smem = refs.gmem, refs.smem

        def step(job: Job, i: jax.Array, slots: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            (key_slot, slot), (_, place, tile) = slots, self._step(job, i)
            key_place = (job.batch, job.block * self.tiling.keys, job.head)
            if self.tiling.key_stages == 1:

                @pl.when(i == 0)
                def _() -> None:
                    tiles.prefetch(gmem.k, key_place, smem.k.at[0])
                    tiles.prefetch(gmem.v, key_place, smem.v.at[0])

            barrier = refs.ring.claim(slot)
            tiles.load(gmem.q, place, smem.q.at[slot], barrier)
            tiles.load(gmem.dout, place, smem.dout.at[slot], barrier)
            plgpu.copy_gmem_to_smem(gmem.stats.at[tile], smem.stats.at[slot], barrier)

            @pl.when(i == 0)
            def _() -> None:
                barrier = refs.key_ring.claim(key_slot)
                tiles.load(gmem.k, key_place, smem.k.at[key_slot], barrier)
                tiles.load(gmem.v, key_place, smem.v.at[key_slot], barrier)

            return jnp.where(i == 0, refs.key_ring.after(key_slot), key_slot), refs.ring.after(slot)

        refs.queue.each_step(self._steps, step, (jnp.int32(0), jnp.int32(0)))
        refs.key_ring.close()
        refs.ring.close()

    def _carry(self, refs: _Refs, courier: int) -> None:
        def visit(job: Job, first: jax.Array) -> jax.Array:
            def step(i: jax.Array) -> jax.Array:
                refs.relay.carry(self._leg(job, i, jnp.int32(courier)))
                return i + relay.COURIERS

            return lax.while_loop(lambda i: i < self._steps(job), step, first) - self._steps(job)

        if courier == 0:
            refs.relay.open()
        refs.queue.each(visit, jnp.int32(courier))

    def _consume(self, refs: _Refs, member: jax.Array) -> None:
        t, smem, (dq_gmem, dk_gmem, dv_gmem) = self.tiling, refs.smem, refs.gradients
        panels, dtype, staging = smem.q.shape[1], smem.q.dtype, refs.staging.at[member]
        splits_keys = t.keys > SIDE
        first_row, first_panel = (member * SIDE, 0) if splits_keys else (0, member * (panels // CONSUMERS))
        own_rows, own_panels = (
            pl.ds(first_row, SIDE),
            pl.ds(first_panel, panels * t.keys // (CONSUMERS * SIDE)),
        )
        pieces = t.queries // SIDE * panels // CONSUMERS
        refs.key_ring.open()
        refs.ring.open()
        turns = Meeting(11, 2 * THREADS)
        if t.turns in ("ab", "aa"):
            pl.when(member == 1)(lambda: turns.arrive(member * 0))

        def visit(job: Job, key_slot: jax.Array, slot: jax.Array, parity: jax.Array) -> Any:
            key = job.block * t.keys + first_row

            def stat(slot: jax.Array, which: int) -> jax.Array:
                return plgpu.load(smem.stats.at[slot, which], layout=tiles.COLUMNS, optimized=False)

            def hide(start: jax.Array, slot: jax.Array, weights: jax.Array) -> jax.Array:
                ids = None
                if refs.ids_gmem is not None:
                    ids = row_ids, lax.bitcast_convert_type(stat(slot, IDS), jnp.int32)
                bounds = self.band.queries_of(masks.positions(key), job.length)
                return jnp.where(masks.visible(t.queries, start, bounds, ids), weights, 0)

            def step(i: jax.Array, carry: Any) -> Any:
                slot, parity, dk, dv = carry
                refs.ring.wait(slot)
                if t.turns in ("a", "s"):
                    pl.when(member == 1)(lambda: turns.wait(member * 0))
                elif t.turns:
                    turns.wait(member)
                scores = tiles.product(
                    Tile(smem.k.at[key_slot, :, own_rows], True), Tile(smem.q.at[slot], True)
                )
                if t.turns == "s":
                    pl.when(member == 0)(lambda: turns.arrive(member))
                dp = tiles.product(
                    Tile(smem.v.at[key_slot, :, own_rows], True), Tile(smem.dout.at[slot], True)
                )
                if t.turns == "a":
                    pl.when(member == 0)(lambda: turns.arrive(member))
                elif t.turns in ("ab", "aa"):
                    turns.arrive(1 - member)
                (block, (batch, row, head), _), leg = self._step(job, i), self._leg(job, i, parity)
                lse = stat(slot, LSE)
                (scores,) = tiles.settle(scores, pending=1)
                weights = jnp.exp2(scores * (self.scale * LOG2_E) - _down(lse, scores))
                weights = lax.cond(job.needs_mask(block), lambda x: hide(row, slot, x), lambda x: x, weights)
                add_dv = lambda: tiles.product(
                    weights.astype(dtype), Tile(smem.dout.at[slot, own_panels], False), dv
                )
                if t.early:
                    dv = add_dv()
                delta = stat(slot, DELTA)
                (dp,) = tiles.settle(dp, pending=int(t.early))
                ds = (weights * (dp - _down(delta, dp))).astype(dtype)

                @pl.when(splits_keys or member == 0)
                def _() -> None:
                    for j in range(t.queries // SIDE):
                        gemm_panels.write(
                            refs.ds_smem.at[parity, j, own_rows], ds[:, j * SIDE : (j + 1) * SIDE]
                        )

                if t.turns == "ab":
                    turns.wait(member)
                if not t.early:
                    dv = add_dv()
                signals.publish()
                refs.exchange.arrive(2 * parity + member)
                add_dk = lambda: tiles.product(ds, Tile(smem.q.at[slot, own_panels], False), dk)
                if t.order == "vkq":
                    dk = add_dk()

                for j in range(pieces):
                    piece = member * pieces + j
                    down, across = jobs.divide(piece, panels)
                    dq = refs.relay.so_far(leg, piece, j == 0)
                    if j == 0:
                        refs.exchange.wait(2 * parity + 1 - member)
                    ds_tile = Tile(refs.ds_smem.at[parity, pl.ds(down, 1)], False)
                    dq = tiles.product(ds_tile, Tile(smem.k.at[key_slot, pl.ds(across, 1)], False), dq)
                    if t.turns == "ab" and t.order == "vkq":
                        turns.arrive(1 - member)
                    if j == 0 and t.order == "vkq":
                        dk, dv = tiles.settle(dk, dv, pending=1)
                        refs.ring.release(slot)
                    if t.order == "vqk":
                        dk = add_dk()
                        if t.turns == "ab":
                            turns.arrive(1 - member)
                    (dq,) = tiles.settle(dq, pending=int(t.order == "vqk"))
                    lax.cond(
                        leg.is_last,
                        lambda: tiles.store(
                            dq * self.scale, staging, dq_gmem, (batch, row + down * SIDE, head), across
                        ),
                        lambda: refs.relay.leave(piece, j == 0, dq),
                    )
                refs.relay.hand_over(leg)
                if t.order == "vqk":
                    dk, dv = tiles.settle(dk, dv)
                    refs.ring.release(slot)
                return refs.ring.after(slot), 1 - parity, dk, dv

            if refs.ids_gmem is not None:
                row_ids = plgpu.load(
                    refs.ids_gmem.at[job.batch, pl.ds(key, SIDE)], layout=tiles.ROWS, optimized=False
                )
            refs.key_ring.wait(key_slot)
            zeros = tiles.filled((SIDE, own_panels.size * SIDE), 0)
            slot, parity, dk, dv = jobs.repeat(0, self._steps(job), step, (slot, parity, zeros, zeros))
            refs.key_ring.release(key_slot)
            tiles.store(dv, staging, dv_gmem, (job.batch, key, job.head), first_panel)
            tiles.store(dk * self.scale, staging, dk_gmem, (job.batch, key, job.head), first_panel)
            return refs.key_ring.after(key_slot), slot, parity

        refs.queue.each(
            lambda job, slots: lax.cond(job.is_real, lambda: visit(job, *slots), lambda: slots),
            (jnp.int32(0),) * 3,
        )
        refs.relay.close()
        if t.turns in ("ab", "aa"):
            pl.when(member == 0)(lambda: turns.wait(member))


def _running_max(x: Integers) -> Integers:
    return lax.cummax(x, axis=1) if isinstance(x, jax.Array) else np.maximum.accumulate(x, axis=1)


def _spans(band: Band, t: Tiling, length: Integers, ids: Any) -> tuple[masks.Spans, Integers, Integers]:
    """The query blocks of each key block, with the previous one's stop and the next one's start.

    The spans are widened until they cover every query block and neither end ever moves back. The key blocks
    that visit a query block are then adjacent, and the ends of the neighbours tell the first and the last.
    """
    top, count = np.arange(0, band.keys, t.keys)[None], pl.cdiv(band.queries, t.queries)
    spans = masks.spans(
        band.queries_of(top, length), band.queries_of(top + t.keys - 1, length), t.queries, band.queries
    )
    spans = spans._replace(clear_stop=spans.clear_stop * (top + t.keys <= length))
    if ids is not None:
        blocks = (
            ids.reshape(len(ids), -1, size)[:, :n] for size, n in ((t.keys, top.size), (t.queries, count))
        )
        spans = masks.within_segments(spans, *blocks)
    xp = masks.namespace(*spans)
    start = -_running_max(-xp.minimum(spans.start, count - 1)[:, ::-1])[:, ::-1] * (top > 0)
    next_start = xp.pad(start[:, 1:], ((0, 0), (0, 1)), constant_values=count)
    stop = _running_max(xp.maximum(spans.stop, xp.maximum(next_start, start + 1)))
    return spans._replace(start=start, stop=stop), xp.pad(stop[:, :-1], ((0, 0), (1, 0))), next_start


def backward(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    out: jax.Array,
    lse: jax.Array,
    dout: jax.Array,
    segment_ids: jax.Array | None = None,
    kv_lengths: jax.Array | None = None,
    *,
    scale: float,
    is_causal: bool,
    window: int | None = None,
    tiling: Tiling | None = None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The gradients of `q`, `k` and `v`, from `forward`'s arguments and results. All must be finite."""
    (batch, queries, heads, _), (_, keys, kv_heads, _) = q.shape, k.shape
    width = min(size for size in TILINGS if size >= max(q.shape[-1], v.shape[-1]))
    t, band, group = tiling or TILINGS[width], Band(queries, keys, is_causal, window), heads // kv_heads
    ids = None if segment_ids is None else masks.padded_ids(segment_ids, max(t.queries, t.keys))
    length = keys if kv_lengths is None else kv_lengths[:, None]
    (spans, *neighbours), (widest, *_) = (_spans(band, t, *given) for given in ((length, ids), (keys, None)))
    costs = (widest.stop - widest.start)[0] * group + 1.0
    typical = costs.mean() if ids is None else min(costs.mean(), 512 / t.queries * group)
    order = jobs.in_order(
        costs, batch * kv_heads, abreast=max(round(t.lag * target.current().cores / typical), 1)
    )
    (stats, flags), pieces = prepare(out, lse, dout, ids, t.queries), t.queries * width // SIDE**2

    query_stages = tiles.buffers((t.stages,), t.queries, width, q.dtype)
    key_stages = tiles.buffers((t.key_stages,), t.keys, width, q.dtype)
    kernel = signals.launch(
        _Kernel(band, t, scale, kv_heads, group).__call__,
        CONSUMERS,
        len(order),
        name="attention_backward",
        out_type=[
            [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (q, k, v)],
            jax.ShapeDtypeStruct((len(stats), pieces, *relay.PIECE), jnp.float32),
        ],
        scratch_types=(
            _Arrays(
                query_stages,
                key_stages,
                key_stages,
                query_stages,
                plgpu.SMEM((t.stages, *stats.shape[1:]), jnp.float32),
            ),
            tiles.buffers((2,), t.keys, t.queries, q.dtype),
            tiles.buffers((CONSUMERS,), SIDE, (t.staging if ids is None else 1) * SIDE, q.dtype),
            Ring.scratch_type(t.key_stages, 2 * width // SIDE, CONSUMERS),
            Ring.scratch_type(t.stages, 2 * width // SIDE + 1, CONSUMERS),
            plgpu.Barrier(num_barriers=2 * CONSUMERS),
            Queue.scratch_type(CONSUMERS + relay.COURIERS),
            Relay.scratch_type(pieces, CONSUMERS),
        ),
    )
    plan = jnp.asarray(order), jnp.asarray(jobs.table(length, *spans, *neighbours))
    return tuple(kernel(_Arrays(q, k, v, dout, stats), ids, plan, jax.new_ref(flags))[0])
