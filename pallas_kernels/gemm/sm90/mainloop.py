"""The persistent, warp-specialised main loop of every tensor-core product.

One block sits on each multiprocessor and takes output tiles in turn. Its producer warpgroups run ahead,
across tile boundaries too, filling a ring of shared-memory stages with one k step each. Its consumer
warpgroups multiply each stage into float32 registers, and hand the finished tile to an epilogue. Where
registers allow, the tile is stored piece by piece during the next tile's steps, so that the tensor cores
do not wait for it.

A product is what it plugs in: `Loader`s that fill a stage, a `Multiply` that consumes one, an `Epilogue`, and
a `Schedule` of its tiles. The loop is bound by the tensor cores, or by memory when one side is thin.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import target
from pallas_kernels.gemm.protocols import Epilogue, Loader, Multiply
from pallas_kernels.gemm.tile_config import Problem, TileConfig
from pallas_kernels.gemm.tile_scheduler import CLUSTER_AXIS, SwizzledScheduler, TileScheduler, WorkTile
from pallas_kernels.primitives import wgmma
from pallas_kernels.primitives.indexing import divide, repeat
from pallas_kernels.primitives.layouts import WARPGROUP_SIZE, Ref
from pallas_kernels.primitives.pipeline import Pipeline

REGISTERS = 65536  # of one multiprocessor
PRODUCER_REGISTERS = 40

type Meanwhile = Callable[[jax.Array, jax.Array], None]  # is given a step, and how many it will be given


@dataclasses.dataclass(frozen=True)
class _Ring(Pipeline):
    """With each loader's stages."""

    smem: Sequence[Ref]


@dataclasses.dataclass(frozen=True)
class MainLoop:
    """A kernel, ready to `run`.

    With `promote`, each k step starts from zero and is added to the total in ordinary float32. Tensor
    cores truncate as they accumulate, which only results of float32 accuracy can see.

    With `synchronous`, `multiply` returns only when its products are done, and may read the stage with plain
    loads. Each thread then releases the stage at once, within its own block, so no loader may multicast.
    """

    name: str
    problem: Problem
    tiling: TileConfig
    loaders: Sequence[Loader]
    multiply: Multiply
    epilogue: Epilogue
    promote: bool = False
    synchronous: bool = False
    schedule: TileScheduler | None = None  # by default, `Bands`
    approx_math: bool = False
    zeros: Callable[[], Any] | None = None  # the sums of a `synchronous` product that does not use `wgmma`

    def run(self) -> Any:
        t = self.tiling
        arrivals = sum(loader.arrivals(t) for loader in self.loaders)
        drained = (
            plgpu.Barrier
            if self.synchronous
            else partial(plgpu.ClusterBarrier, collective_axes=(CLUSTER_AXIS,))
        )
        kernel = target.launch(
            self._body,
            name=self.name,
            auto_barriers=False,
            approx_math=self.approx_math,
            out_type=[self.epilogue.out_type(self.problem)],
            scratch_types=(
                [loader.stage_type(t) for loader in self.loaders],
                self.epilogue.scratch_type(),
                plgpu.Barrier(num_arrivals=arrivals, num_barriers=t.stages),
                drained(num_arrivals=t.consumers, num_barriers=t.stages),
            ),
            grid=(self._clusters,),
            grid_names=("cluster",),
            cluster=(t.cluster_size,),
            cluster_names=(CLUSTER_AXIS,),
            num_threads=t.consumers + t.producers + self.epilogue.finishers,
            thread_name="warpgroup",
        )
        operands = [loader.arrays for loader in self.loaders]
        return kernel(self._schedule.arrays, operands, self.epilogue.arrays)[0]

    @property
    def _schedule(self) -> TileScheduler:
        return self.schedule or SwizzledScheduler(self.problem, self.tiling)

    @property
    def _clusters(self) -> int:
        return min(self._schedule.most, target.current().num_sms // self.tiling.cluster_size)

    def _each_work[T](self, jobs_gmem: Any, visit: Callable[[WorkTile, T], T], carry: T) -> T:
        """Folds `visit` over this block's tiles."""
        first, work = lax.axis_index("cluster"), partial(self._schedule.work, jobs_gmem)
        turns = divide(self._schedule.count(jobs_gmem) - first + self._clusters - 1, self._clusters)[0]
        return repeat(0, turns, lambda i, carry: visit(work(first + i * self._clusters), carry), carry)

    def _body(
        self, jobs_gmem: Any, operands_gmem: Any, extras_gmem: Any, out_gmem: Any, *scratch: Any
    ) -> None:
        t, warpgroup = self.tiling, lax.axis_index("warpgroup")
        stages_smem, out_smem, *barriers = scratch
        ring = _Ring(*barriers, smem=stages_smem)
        # A lone producer only issues copies, and gives its registers to the finisher or else the consumers.
        rebalance, finishers = t.producers == 1 and t.consumers > 1, self.epilogue.finishers

        def take_registers(takers: int) -> None:
            at_launch = REGISTERS // WARPGROUP_SIZE // (t.consumers + 1 + finishers) // 8 * 8
            gained = (at_launch - PRODUCER_REGISTERS) // takers // 8 * 8
            plgpu.set_max_registers(at_launch + gained, action="increase")

        def producer() -> None:
            if rebalance:
                plgpu.set_max_registers(PRODUCER_REGISTERS, action="decrease")
            produce = partial(self._produce, ring, jobs_gmem, operands_gmem)
            if t.producers == 1:  # One warp is enough for TMA, and arrives on barriers a quarter as often.
                plgpu.warp_map(lambda warp: pl.when(warp < t.producer_warps)(lambda: produce(warp)))
            else:
                produce(warpgroup - t.consumers)

        def consumer() -> None:
            if rebalance and not finishers:
                take_registers(t.consumers)
            self._consume(ring, jobs_gmem, extras_gmem, out_gmem, out_smem, warpgroup)

        def finisher() -> None:
            take_registers(1)
            self.epilogue.finish_tiles(extras_gmem, out_gmem, out_smem, partial(self._each_work, jobs_gmem))

        others = partial(lax.cond, warpgroup > t.consumers, finisher, producer) if finishers else producer
        lax.cond(warpgroup >= t.consumers, others, consumer)

    def _produce(self, ring: _Ring, jobs_gmem: Any, operands_gmem: Any, producer: jax.Array | int) -> None:
        """Fills the stages in order. Several producers share them out, each keeping to its own."""
        t, producers = self.tiling, self.tiling.producers * self.tiling.producer_warps

        def fill_stage(work: WorkTile, step: jax.Array, slot: jax.Array) -> jax.Array:
            @pl.when(producers == 1 or divide(slot, producers)[1] == producer)
            def _() -> None:
                pairs = zip(self.loaders, operands_gmem, strict=True)
                fills = [loader.fetch(gmem, t, work, work.first + step) for loader, gmem in pairs]
                # A multicast writes to the whole cluster, so this waits for all of its consumers.
                filled = ring.claim(slot)
                for fill, smem in zip(fills, ring.smem, strict=True):
                    fill(_at(smem, slot), filled)

            return ring.after(slot)

        self._each_work(
            jobs_gmem, lambda work, slot: repeat(0, work.steps, partial(fill_stage, work), slot), jnp.int32(0)
        )
        # The block may not exit while its neighbour has yet to arrive on these barriers.
        for slot in range(0, t.stages, producers):
            plgpu.barrier_wait(ring.drained.at[slot + producer])

    def _consume(
        self, ring: _Ring, jobs_gmem: Any, extras_gmem: Any, out_gmem: Any, out_smem: Ref, member: jax.Array
    ) -> None:
        t, epilogue = self.tiling, self.epilogue
        ring.open()
        epilogue.enter(out_smem)

        def fetch(work: WorkTile, i: int) -> None:
            epilogue.fetch(extras_gmem, out_smem, work, member, i)

        def store(work: WorkTile, i: int, piece: Any) -> None:
            epilogue.store(extras_gmem, out_gmem, out_smem, work, member, i, piece)

        def store_all(work: WorkTile, pieces: Sequence[Any]) -> None:
            for i, piece in enumerate(pieces):
                fetch(work, i)
                store(work, i, piece)

        def tile(work: WorkTile, slot: jax.Array, meanwhile: Meanwhile) -> tuple[jax.Array, Any]:
            begun = epilogue.begin(extras_gmem, work, member)
            acc, slot = self._accumulate(ring, work, slot, member, meanwhile)
            return slot, epilogue.pieces(begun, acc, work, member)

        def at_once(work: WorkTile, slot: jax.Array) -> jax.Array:
            slot, pieces = tile(work, slot, lambda *_: None)
            store_all(work, pieces)
            return slot

        def deferred(work: WorkTile, carry: tuple[jax.Array, WorkTile, Sequence[Any]]) -> Any:
            slot, last, pieces = carry

            def store_last(step: jax.Array, steps: jax.Array) -> None:
                """Spreads the pieces over the steps. Consumers take turns, so one is always multiplying."""
                gap = jnp.maximum(divide(steps, len(pieces))[0], 1)
                first = divide(gap * member, t.consumers)[0]

                def at(moment: jax.Array) -> Callable[[Callable[[], None]], None]:
                    return pl.when((step == jnp.minimum(moment, steps - 1)) & (last.steps > 0))

                for i, piece in enumerate(pieces):
                    if epilogue.fetches:
                        at(first + i * gap)(partial(fetch, last, i))
                    at(first + i * gap + epilogue.fetches * (gap - 1))(partial(store, last, i, piece))

            slot, fresh = tile(work, slot, store_last)
            return slot, work, fresh

        if t.deferred:
            nothing = jax.tree.map(jnp.zeros_like, self._schedule.work(jobs_gmem, jnp.int32(0)))
            blank = epilogue.pieces(
                epilogue.begin(extras_gmem, nothing, member), self._zeros(), nothing, member
            )
            _, last, pieces = self._each_work(jobs_gmem, deferred, (jnp.int32(0), nothing, blank))
            pl.when(last.steps > 0)(lambda: store_all(last, pieces))
        else:
            self._each_work(jobs_gmem, at_once, jnp.int32(0))
        plgpu.wait_smem_to_gmem(0)  # Shared memory must outlive the copies that read it.

    def _zeros(self) -> jax.Array:
        return plgpu.layout_cast(jnp.zeros(self.tiling.accumulator, jnp.float32), plgpu.Layout.WGMMA)

    def _accumulate(
        self,
        ring: _Ring,
        work: WorkTile,
        slot: jax.Array,
        member: jax.Array,
        meanwhile: Meanwhile,
        onto: jax.Array | None = None,
    ) -> tuple[jax.Array, jax.Array]:
        """The tile's sum, added `onto` an accumulator if one is given, and the next slot.

        `meanwhile` runs while each step's products do.
        """
        shape = self.tiling.accumulator

        def start(slot: jax.Array, acc: jax.Array) -> jax.Array:
            ring.wait(slot)
            return self.multiply(acc, _at(ring.smem, slot), member)

        def finish(slot: jax.Array, acc: jax.Array) -> jax.Array:
            acc = wgmma.settle(acc)
            plgpu.barrier_arrive(ring.drained.at[slot])
            return acc

        def promoted(step: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            total, slot = carry
            acc = start(slot, wgmma.zeros(shape))
            meanwhile(step, work.steps)
            return total + finish(slot, acc), ring.after(slot)

        def overlapped(step: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            acc, previous, slot = carry
            acc = start(slot, acc)
            wgmma.wait(1)  # This step's product keeps the tensor cores busy as the last is released.
            pl.when(step > 0)(lambda: plgpu.barrier_arrive(ring.drained.at[previous]))
            meanwhile(step, work.steps)
            return acc, slot, ring.after(slot)

        def in_turn(step: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            acc, slot = carry
            acc = start(slot, acc)
            plgpu.barrier_arrive(ring.drained.at[slot])
            meanwhile(step, work.steps)
            return acc, ring.after(slot)

        if self.promote:
            return repeat(0, work.steps, promoted, (self._zeros(), slot))
        if self.zeros:
            return repeat(0, work.steps, in_turn, (self.zeros(), slot))
        acc = wgmma.zeros(shape) if onto is None else onto
        if self.synchronous:
            acc, slot = repeat(0, work.steps, in_turn, (acc, slot))
            return wgmma.settle(acc), slot
        acc, last, slot = repeat(0, work.steps, overlapped, (acc, slot, slot))
        return finish(last, acc), slot


def _at(stages: Any, slot: jax.Array) -> Any:
    return [_at(each, slot) for each in stages] if isinstance(stages, list | tuple) else stages.at[slot]
