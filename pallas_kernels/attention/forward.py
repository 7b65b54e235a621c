"""Attention's forward pass, with an online softmax: the scores never leave the registers.

It is bound by the tensor cores, and for narrow heads by the exponentials, so the two must overlap. Each step
starts this block's scores together with the last block's `p·v`, from one job into the next too. The consumer
warpgroups take turns at that, and do their arithmetic during the others' products.

A consumer holds a unit: 64 queries of one head. A job is adjacent units of the heads that share a key head,
heads first, so that its consumers need nearly the same keys. It walks those from the last to the first.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.attention import masks, output_low_bits, softmax, tiles, work_order
from pallas_kernels.attention.backward_preprocess import LEAST_SCALE, LOG2_E
from pallas_kernels.attention.masks import CausalWindow
from pallas_kernels.attention.tile_scheduler import Job, Queue
from pallas_kernels.attention.tiles import SIDE
from pallas_kernels.primitives import barriers, masked
from pallas_kernels.primitives.barriers import NamedBarrier
from pallas_kernels.primitives.indexing import divide, repeat
from pallas_kernels.primitives.layouts import WARPGROUP_SIZE, Ref
from pallas_kernels.primitives.pipeline import Pipeline
from pallas_kernels.primitives.wgmma import Tile


class Tiling(NamedTuple):
    consumers: int
    keys: int  # of one step
    stages: int
    query_stages: int
    holds_queries: bool = False  # in registers


# By head size.
TILINGS = {64: Tiling(3, 128, 4, 2), 128: Tiling(2, 128, 2, 2, holds_queries=True), 256: Tiling(2, 64, 2, 1)}


class _Arrays(NamedTuple):
    q: Ref
    k: Ref
    v: Ref
    ids: Ref | None


class _Results(NamedTuple):
    out: Ref
    lse: Ref
    remainders: Ref | None


class _Unfinished(NamedTuple):
    """A job that still lacks the product of its last `weights`. Times `factors`, it goes to `place`."""

    acc: jax.Array
    weights: jax.Array
    factors: jax.Array
    place: tiles.Place
    is_due: jax.Array


@dataclasses.dataclass(frozen=True)
class _Block:
    """What the roles of one block share."""

    band: CausalWindow
    tiling: Tiling
    scale: float
    masks_later_steps: bool
    gmem: _Arrays
    results: _Results
    smem: _Arrays
    staging: Ref
    q_ring: Pipeline
    k_ring: Pipeline
    v_ring: Pipeline
    queue: Queue

    def _place(self, job: Job, member: jax.Array | int) -> tuple[tiles.Place, jax.Array]:
        """Where a consumer's queries lie, and whether they are its to store: past the end it repeats some."""
        group = self.gmem.q.shape[2] // self.gmem.k.shape[2]
        unit, units = job.block * self.tiling.consumers + member, pl.cdiv(self.band.queries, SIDE) * group
        tile, head = divide(jnp.minimum(unit, units - 1), group)
        return (job.batch, tile * SIDE, job.head * group + head), job.is_real & (unit < units)

    def load(self) -> None:
        """Values come a step behind their keys. The very first are arbitrary, and their product unused."""
        t, gmem, smem = self.tiling, self.gmem, self.smem

        def load_step(job: Job, i: jax.Array, carry: Any) -> Any:
            q_slot, slot, previous = carry

            @pl.when(i == 0)
            def _() -> None:
                barrier = self.q_ring.claim(q_slot)
                for member in range(t.consumers):
                    tiles.load(gmem.q, self._place(job, member)[0], smem.q.at[q_slot, member], barrier)

            place, barrier = (job.batch, (job.stop - 1 - i) * t.keys, job.head), self.k_ring.claim(slot)
            tiles.load(gmem.k, place, smem.k.at[slot], barrier)
            masks.load_ids(gmem.ids, place, smem.ids, slot, barrier)
            tiles.load(gmem.v, previous, smem.v.at[slot], self.v_ring.claim(slot))
            return jnp.where(i == 0, self.q_ring.after(q_slot), q_slot), self.k_ring.after(slot), place

        zero = jnp.int32(0)
        self.queue.each_step(lambda job: job.stop - job.start, load_step, (zero, zero, (zero, zero, zero)))
        for ring in (self.q_ring, self.k_ring, self.v_ring):
            ring.close()

    @property
    def _turns(self) -> NamedBarrier:
        return NamedBarrier(barriers.TURNS, 2 * WARPGROUP_SIZE)

    @property
    def _scales_late(self) -> bool:
        """Only a scale that is positive, in float32 too, can wait until after the mask and the maximum."""
        return self.scale > LEAST_SCALE

    def _zeros(self) -> jax.Array:
        return tiles.zeros(SIDE, self.smem.v.shape[1] * SIDE)

    def consume(self, member: jax.Array) -> None:
        """The job after the last, which is not real, serves to finish that one."""
        for ring in (self.q_ring, self.k_ring, self.v_ring):
            ring.open()
        pl.when(member == self.tiling.consumers - 1)(self._turns.arrive)
        zero, weights = jnp.int32(0), tiles.zeros(SIDE, self.tiling.keys).astype(self.smem.v.dtype)
        nothing = _Unfinished(self._zeros(), weights, tiles.zeros(SIDE), (zero, zero, zero), jnp.bool(False))
        self.queue.each(functools.partial(self._run, member), (zero, zero, nothing))
        pl.when(member == 0)(self._turns.wait)

    def _multiply(
        self, member: jax.Array, q: Any, slot: jax.Array, weights: jax.Array, acc: jax.Array
    ) -> Any:
        """A stage's scores, and `acc` with the product of the `weights` before."""
        self.k_ring.wait(slot)
        self._turns.wait(member)
        scores = tiles.product(q, Tile(self.smem.k.at[slot], True))
        self.v_ring.wait(slot)
        acc = tiles.product(weights, Tile(self.smem.v.at[slot], False), acc)
        self._turns.arrive(divide(member + 1, self.tiling.consumers)[1])
        scores, acc = tiles.settle(scores, acc)
        self.v_ring.release(slot)
        return scores if self._scales_late else scores * self.scale, acc

    def _store(self, member: jax.Array, out: jax.Array, place: tiles.Place) -> None:
        if self.results.remainders is not None:
            (batch, row, head), words = place, output_low_bits.pack(out, self.results.out.dtype)
            masked.store(
                self.results.remainders.at[batch, head], (divide(row, SIDE)[0], 0), words, tiles.LAYOUT
            )
        tiles.store(out, self.staging.at[member], self.results.out, place)

    def _run(self, member: jax.Array, job: Job, carry: tuple[jax.Array, jax.Array, _Unfinished]) -> Any:
        t, (q_slot, slot, last), (place, is_own) = self.tiling, carry, self._place(job, member)
        factor, dtype = LOG2_E * (self.scale if self._scales_late else 1), self.smem.v.dtype
        mask = masks.Rows.at(self.band.keys_of, job.length, self.gmem.ids, place)
        self.q_ring.wait(q_slot)
        q = Tile(self.smem.q.at[q_slot, member], True)
        q = tiles.in_registers(q) if t.holds_queries else q

        def hide(block: jax.Array, slot: jax.Array) -> Any:
            return functools.partial(mask.hide, block * t.keys, self.smem.ids, slot, -jnp.inf)

        def later_step(i: jax.Array, carry: Any) -> Any:
            (slot, weights, acc, sums), block = carry, job.stop - 1 - i
            scores, acc = self._multiply(member, q, slot, weights, acc)
            if self.masks_later_steps:
                scores = lax.cond(job.needs_mask(block), hide(block, slot), lambda x: x, scores)
            self.k_ring.release(slot)
            return self.k_ring.after(slot), *softmax.advance(scores, factor, dtype, acc, sums)

        scores, acc = self._multiply(member, q, slot, last.weights, last.acc)
        scores = hide(job.stop - 1, slot)(scores)
        self.k_ring.release(slot)
        pl.when(last.is_due)(lambda: self._store(member, softmax.times(acc, last.factors), last.place))

        weights, sums = softmax.start(scores, factor, dtype)
        start = (self.k_ring.after(slot), weights, self._zeros(), sums)
        slot, weights, acc, sums = repeat(1, job.stop - job.start, later_step, start)
        self.q_ring.release(q_slot)
        factors, lse = softmax.conclude(sums)

        @pl.when(is_own)
        def _() -> None:
            self.results.lse[place[0], place[2], pl.ds(place[1], SIDE)] = lse

        return self.q_ring.after(q_slot), slot, _Unfinished(acc, weights, factors, place, is_own)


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
    keeps: bool = False,
) -> tuple[jax.Array, ...]:
    """The output, and the log-sum-exp of the scores as `[batch, heads, queries]`: 0 where there are none.

    With `keeps`, the output's `remainders` follow, as `[batch, heads, queries, words]`.

    The arrays are `[batch, seq, heads, dim]`, not empty, of one 16-bit dtype. Head sizes are multiples of 8
    up to 256. `kv_lengths` is int32 from 0 to the number of keys. Values that no query sees must be finite.
    """
    (batch, queries, heads, _), width = q.shape, tiles.width_for(q, v)
    t, band = TILINGS[width], CausalWindow.of(q, k, kv_lengths, is_causal, window)
    ids = None if segment_ids is None else masks.padded_ids(segment_ids, t.keys)
    plan = work_order.for_forward(band, t.consumers, t.keys, batch, heads, k.shape[2], kv_lengths, ids)

    def body(gmem: _Arrays, plan_gmem: Any, counter: Ref, results: _Results, *scratch: Any) -> None:
        smem, staging, rings, queue = scratch
        queue, rings = Queue(*queue), (Pipeline(*ring) for ring in rings)
        smem = smem._replace(ids=None if ids is None else queue.spare)
        block = _Block(
            band, t, scale, plan.masks_later_steps, gmem, results, smem, staging, *rings, queue=queue
        )
        serve = functools.partial(queue.serve, counter, *plan_gmem, k.shape[2], mirrored=True)
        barriers.specialise(t.consumers, block.consume, block.load, serve)

    keys_smem, copies = tiles.buffers((t.stages,), t.keys, width, q.dtype), width // SIDE
    words = jax.ShapeDtypeStruct(
        (batch, heads, queries, width // output_low_bits.DIGITS), output_low_bits.DTYPE
    )
    kernel = barriers.launch(
        body,
        t.consumers,
        len(plan.order),
        name="attention",
        out_type=[
            _Results(
                jax.ShapeDtypeStruct((batch, queries, heads, v.shape[-1]), v.dtype),
                jax.ShapeDtypeStruct((batch, heads, queries + -queries % SIDE), jnp.float32),
                words if keeps else None,
            )
        ],
        scratch_types=(
            _Arrays(
                tiles.buffers((t.query_stages, t.consumers), SIDE, width, q.dtype), keys_smem, keys_smem, None
            ),
            tiles.buffers((t.consumers,), SIDE, min(width, 2 * SIDE), q.dtype),
            [
                Pipeline.scratch_type(t.query_stages, t.consumers * copies, t.consumers),
                Pipeline.scratch_type(t.stages, copies + (ids is not None), t.consumers),
                Pipeline.scratch_type(t.stages, copies, t.consumers),
            ],
            Queue.scratch_type(t.consumers, spare=(t.stages, t.keys)),
        ),
    )
    [(out, lse, kept)] = kernel(_Arrays(q, k, v, ids), plan.arrays(), jax.new_ref(jnp.zeros(1, jnp.int32)))
    return (out, lse[..., :queries], kept)[: 2 + keeps]
