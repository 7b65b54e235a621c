"""Attention's backward pass: dQ, dK and dV from one kernel and five products, the same to the bit every run.

A job holds one block of keys and values, with dK and dV in registers. It walks the queries that see it, from
the last to the first, and the heads that share it. Each step remakes the weights, transposed, from the
log-sum-exp. Its term of dQ needs every key's dS, which the two consumers share through shared memory, and
goes to `relay`. Neighbouring key blocks walk one behind the other, so the terms come in order and the queries
are in L2. It is bound by the bandwidth of shared memory, and almost as much by the tensor cores.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention import dq_reduce, masks, tiles, work_order
from pallas_kernels.attention.backward_preprocess import DELTA, LOG2_E, LSE, invertible, prepare
from pallas_kernels.attention.dq_reduce import Leg, Relay
from pallas_kernels.attention.masks import CausalWindow
from pallas_kernels.attention.tile_scheduler import Job, Queue
from pallas_kernels.attention.tiles import SIDE, Offsets
from pallas_kernels.primitives import barriers, smem_tiles
from pallas_kernels.primitives.barriers import NamedBarrier, fence_proxy_async
from pallas_kernels.primitives.indexing import divide, repeat
from pallas_kernels.primitives.layouts import WARPGROUP_SIZE, Ref
from pallas_kernels.primitives.pipeline import Pipeline
from pallas_kernels.primitives.wgmma import Tile

CONSUMERS = 2


class Tiling(NamedTuple):
    """The consumers split the keys. Where there are only 64, both make dS, and they split the head."""

    queries: int  # of one step
    keys: int
    stages: int


TILINGS = {64: Tiling(128, 128, 2), 128: Tiling(64, 128, 2), 256: Tiling(64, 64, 1)}  # by head size


class _Arrays(NamedTuple):
    q: Ref
    k: Ref
    v: Ref
    dout: Ref
    stats: Ref
    ids: Ref | None


class _Step(NamedTuple):
    """A block of queries, where it lies, and its number among those of all heads."""

    block: jax.Array
    place: tiles.Place
    tile: jax.Array


@dataclasses.dataclass(frozen=True)
class _Block:
    """What the roles of one block share."""

    band: CausalWindow
    tiling: Tiling
    scale: float
    gmem: _Arrays
    gradients: Any
    smem: _Arrays
    ds_smem: Ref
    staging: Ref
    key_ring: Pipeline
    ring: Pipeline
    exchange: NamedBarrier
    queue: Queue
    relay: Relay

    @property
    def _group(self) -> int:
        return self.gmem.q.shape[2] // self.gmem.k.shape[2]

    def _steps(self, job: Job) -> jax.Array:
        return jnp.where(job.is_real, (job.stop - job.start) * self._group, 0)

    def _step(self, job: Job, i: jax.Array) -> _Step:
        back, member = divide(i, self._group)
        block, head = job.stop - 1 - back, job.head * self._group + member
        blocks = pl.cdiv(self.band.queries, self.tiling.queries)
        tile = (job.batch * self.gmem.q.shape[2] + head) * blocks + block
        return _Step(block, (job.batch, block * self.tiling.queries, head), tile)

    def _leg(self, job: Job, step: _Step, courier: jax.Array) -> Leg:
        return Leg(
            step.tile, job.block, step.block >= job.previous_stop, step.block < job.next_start, courier
        )

    def load(self) -> None:
        t, gmem, smem = self.tiling, self.gmem, self.smem

        def load_step(job: Job, i: jax.Array, slot: jax.Array) -> jax.Array:
            step, key_place = self._step(job, i), (job.batch, job.block * t.keys, job.head)

            @pl.when(i == 0)
            def _() -> None:  # Their place is not free until the last job ends.
                tiles.prefetch(gmem.k, key_place, smem.k)
                tiles.prefetch(gmem.v, key_place, smem.v)

            barrier = self.ring.claim(slot)
            tiles.load(gmem.q, step.place, smem.q.at[slot], barrier)
            tiles.load(gmem.dout, step.place, smem.dout.at[slot], barrier)
            plgpu.copy_gmem_to_smem(gmem.stats.at[step.tile], smem.stats.at[slot], barrier)
            masks.load_ids(gmem.ids, step.place, smem.ids, slot, barrier)

            @pl.when(i == 0)
            def _() -> None:
                barrier = self.key_ring.claim(0)
                tiles.load(gmem.k, key_place, smem.k, barrier)
                tiles.load(gmem.v, key_place, smem.v, barrier)

            return self.ring.after(slot)

        self.queue.each_step(self._steps, load_step, jnp.int32(0))
        self.key_ring.close()
        self.ring.close()

    def carry(self, courier: int) -> None:
        """Takes every other step, counting through all jobs."""

        def visit(job: Job, first: jax.Array) -> jax.Array:
            def carry_step(i: jax.Array) -> jax.Array:
                self.relay.carry(self._leg(job, self._step(job, i), jnp.int32(courier)))
                return i + dq_reduce.COURIERS

            return lax.while_loop(lambda i: i < self._steps(job), carry_step, first) - self._steps(job)

        if courier == 0:
            self.relay.open()
        self.queue.each(visit, jnp.int32(courier))

    def consume(self, member: jax.Array) -> None:
        def visit(job: Job, slots: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            return lax.cond(job.is_real, lambda: self._run(job, member, *slots), lambda: slots)

        self.key_ring.open()
        self.ring.open()
        self.queue.each(visit, (jnp.int32(0), jnp.int32(0)))
        self.relay.close()

    def _share(self, member: jax.Array) -> tuple[Any, Any]:
        """A consumer's rows and panels of dK and dV."""
        count = self.smem.k.shape[0]
        if self.tiling.keys > SIDE:
            return pl.ds(member * SIDE, SIDE), pl.ds(0, count)
        return pl.ds(0, SIDE), pl.ds(member * (count // CONSUMERS), count // CONSUMERS)

    def _run(self, job: Job, member: jax.Array, slot: jax.Array, parity: jax.Array) -> Any:
        """One job. `parity` picks a step's place for dS, and its courier."""
        (rows, columns), smem = self._share(member), self.smem
        place = (job.batch, job.block * self.tiling.keys + rows.start, job.head)
        mask = masks.Rows.at(self.band.queries_of, job.length, self.gmem.ids, place)

        def run_step(i: jax.Array, carry: Any) -> Any:
            slot, parity, dk, dv = carry
            step = self._step(job, i)
            leg = self._leg(job, step, parity)
            weights, ds = self._weights(job, step, mask, member, slot)

            @pl.when(self.tiling.keys > SIDE or member == 0)
            def _() -> None:
                for j in range(ds.shape[1] // SIDE):
                    smem_tiles.write(self.ds_smem.at[parity, j, rows], ds[:, j * SIDE : (j + 1) * SIDE])

            dv = tiles.product(weights, Tile(smem.dout.at[slot, columns], False), dv)
            fence_proxy_async()
            self.exchange.arrive(2 * parity + member)
            dq = self._start_dq(leg, member, 0)
            dk = tiles.product(ds, Tile(smem.q.at[slot, columns], False), dk)
            self._finish_dq(leg, step, member, 0, *tiles.settle(dq, pending=1))  # while dK's product runs
            dk, dv = tiles.settle(dk, dv)
            self.ring.release(slot)
            for j in range(1, self._pieces):
                self._finish_dq(leg, step, member, j, *tiles.settle(self._start_dq(leg, member, j)))
            self.relay.hand_over(leg)
            return self.ring.after(slot), 1 - parity, dk, dv

        self.key_ring.wait(0)
        zeros = tiles.zeros(SIDE, columns.size * SIDE)
        slot, parity, dk, dv = repeat(0, self._steps(job), run_step, (slot, parity, zeros, zeros))
        self.key_ring.release(0)
        for gradient, gmem in zip((dk * self.scale, dv), self.gradients[1:], strict=True):
            tiles.store(gradient, self.staging.at[member], gmem, place, columns.start)
        return slot, parity

    def _weights(
        self, job: Job, step: _Step, mask: masks.Rows, member: jax.Array, slot: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """A step's weights and dS, as `[keys, queries]`. dS still lacks the scale."""
        smem, factor = self.smem, invertible(self.scale) * LOG2_E
        k, v = (Tile(x.at[:, self._share(member)[0]], True) for x in (smem.k, smem.v))
        # The second consumer starts behind the first, so that its products cover the other's arithmetic.
        stagger = NamedBarrier(barriers.STAGGER, CONSUMERS * WARPGROUP_SIZE)
        self.ring.wait(slot)
        pl.when(member == 1)(stagger.wait)
        scores = tiles.product(k, Tile(smem.q.at[slot], True), offsets=Offsets(smem.stats.at[slot], LSE))
        dp = tiles.product(v, Tile(smem.dout.at[slot], True), offsets=Offsets(smem.stats.at[slot], DELTA))
        pl.when(member == 0)(stagger.arrive)

        (scores,) = tiles.settle(scores, pending=1)
        hide = functools.partial(mask.hide, step.place[1], smem.ids, slot, -jnp.inf * factor)
        weights = jnp.exp2(lax.cond(job.needs_mask(step.block), hide, lambda x: x, scores) * factor)
        (dp,) = tiles.settle(dp)
        return weights.astype(smem.q.dtype), (weights * dp).astype(smem.q.dtype)

    @property
    def _pieces(self) -> int:
        """How many 64 × 64 pieces of a step's dQ each consumer makes."""
        return self.relay.term.shape[0] // CONSUMERS

    def _start_dq(self, leg: Leg, member: jax.Array, j: int) -> jax.Array:
        piece = member * self._pieces + j
        down, across = divide(piece, self.smem.k.shape[0])
        dq = self.relay.so_far(leg, piece, j == 0)
        if j == 0:  # It also shows that the other consumer is done with the dS that the next step replaces.
            self.exchange.wait(2 * leg.courier + 1 - member)
        ds = Tile(self.ds_smem.at[leg.courier, pl.ds(down, 1)], False)
        return tiles.product(ds, Tile(self.smem.k.at[pl.ds(across, 1)], False), dq)

    def _finish_dq(self, leg: Leg, step: _Step, member: jax.Array, j: int, dq: jax.Array) -> None:
        piece, (batch, row, head) = member * self._pieces + j, step.place
        down, across = divide(piece, self.smem.k.shape[0])
        place = (batch, row + down * SIDE, head)
        lax.cond(
            leg.is_last,
            lambda: tiles.store(dq * self.scale, self.staging.at[member], self.gradients[0], place, across),
            lambda: self.relay.leave(piece, j == 0, dq),
        )


def backward(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    out: jax.Array,
    lse: jax.Array,
    remainders: jax.Array,
    dout: jax.Array,
    segment_ids: jax.Array | None = None,
    kv_lengths: jax.Array | None = None,
    *,
    scale: float,
    is_causal: bool,
    window: int | None = None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The gradients of `q`, `k` and `v`, from `forward`'s arguments and results. All must be finite."""
    width = tiles.width_for(q, v)
    t, band = TILINGS[width], CausalWindow.of(q, k, kv_lengths, is_causal, window)
    copies = work_order.key_copies(band, t.queries, t.keys, q.shape[0], q.shape[2], k.shape[2])
    summed = jnp.float32 if copies > 1 else k.dtype
    k, v = (jnp.repeat(x, copies, 2) if copies > 1 else x for x in (k, v))
    ids = None if segment_ids is None else masks.padded_ids(segment_ids, max(t.queries, t.keys))
    plan = work_order.for_backward(
        band, t.queries, t.keys, q.shape[0], q.shape[2], k.shape[2], kv_lengths, ids
    )
    stats, flags = prepare(out, lse, remainders, dout, scale, t.queries)
    pieces = t.queries * width // SIDE**2

    def body(gmem: _Arrays, plan: Any, flags: Ref, gradients: Any, sums: Ref, *scratch: Any) -> None:
        smem, ds_smem, staging, key_ring, ring, stand_ins, queue, for_relay = scratch
        queue = Queue(*queue)
        block = _Block(
            band,
            t,
            scale,
            gmem,
            gradients,
            smem._replace(ids=None if ids is None else queue.spare),
            ds_smem,
            staging,
            Pipeline(*key_ring),
            Pipeline(*ring),
            NamedBarrier(barriers.EXCHANGE, CONSUMERS * WARPGROUP_SIZE, stand_ins),
            queue,
            Relay(sums, flags, *for_relay),
        )
        barriers.specialise(
            CONSUMERS,
            block.consume,
            block.load,
            lambda: queue.serve(flags.at[pl.ds(len(stats), 1)], *plan, heads=k.shape[2]),
            *(functools.partial(block.carry, i) for i in range(dq_reduce.COURIERS)),
        )

    queries_smem = tiles.buffers((t.stages,), t.queries, width, q.dtype)
    keys_smem = tiles.buffers((), t.keys, width, q.dtype)
    stats_smem = plgpu.SMEM((t.stages, *stats.shape[1:]), stats.dtype)
    kernel = barriers.launch(
        body,
        CONSUMERS,
        len(plan.order),
        name="attention_backward",
        out_type=[
            [jax.ShapeDtypeStruct(x.shape, dtype) for x, dtype in ((q, q.dtype), (k, summed), (v, summed))],
            jax.ShapeDtypeStruct((len(stats), pieces, *dq_reduce.PIECE), jnp.float32),
        ],
        scratch_types=(
            _Arrays(queries_smem, keys_smem, keys_smem, queries_smem, stats_smem, None),
            tiles.buffers((2,), t.keys, t.queries, q.dtype),
            tiles.buffers((CONSUMERS,), SIDE, SIDE, q.dtype),
            Pipeline.scratch_type(1, 2 * width // SIDE, CONSUMERS),
            Pipeline.scratch_type(t.stages, 2 * width // SIDE + 1 + (ids is not None), CONSUMERS),
            plgpu.Barrier(num_barriers=2 * CONSUMERS),
            Queue.scratch_type(CONSUMERS + dq_reduce.COURIERS, spare=(t.stages, t.queries)),
            Relay.scratch_type(pieces, CONSUMERS),
        ),
    )
    (dq, dk, dv), _ = kernel(_Arrays(q, k, v, dout, stats, ids), plan.arrays(), jax.new_ref(flags))
    if copies > 1:
        dk, dv = (x.reshape(*x.shape[:2], -1, copies, x.shape[3]).sum(3).astype(q.dtype) for x in (dk, dv))
    return dq, dk, dv
