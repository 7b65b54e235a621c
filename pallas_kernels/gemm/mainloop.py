"""The persistent, warp-specialised main loop of every tensor-core product.

One block sits on each multiprocessor and takes output tiles in turn. Its producer warpgroups run ahead,
across tile boundaries too, filling a ring of shared-memory stages with one k step each. Its consumer
warpgroups multiply each stage into float32 registers, and hand the finished tile to an epilogue.

A product is what it plugs in: `Loader`s that fill a stage, a `Multiply` that consumes one, and an
`Epilogue`. The loop is bound by the tensor cores, or by memory when one side is thin.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import target
from pallas_kernels.blocks import THREADS, Ref
from pallas_kernels.gemm import tensor_core
from pallas_kernels.gemm.tiling import Problem, Tiling

CLUSTER_AXIS = "pair"
REGISTERS = 65536  # of one multiprocessor
PRODUCER_REGISTERS = 40


class Work(NamedTuple):
    """One output tile's share of the reduction. `m` and `n` count tiles, the others k steps."""

    batch: jax.Array
    split: jax.Array
    m: jax.Array
    n: jax.Array
    first: jax.Array
    steps: jax.Array


class Loader(Protocol):
    """Brings one k step of an operand into a stage."""

    @property
    def arrays(self) -> Any:
        """A pytree of kernel inputs. `fetch` is given the same tree of refs."""

    def stage_type(self, tiling: Tiling) -> Any:
        """Its shared memory, with the stages along the first axis."""

    def arrivals(self, tiling: Tiling) -> int:
        """How many times filling a stage arrives on the barrier."""
        ...

    def fetch(self, gmem: Any, tiling: Tiling, work: Work, step: jax.Array) -> Callable[[Ref, Ref], None]:
        """Does what it can before the stage is free. What it returns does the rest, given stage and barrier."""
        ...


class Epilogue(Protocol):
    """Turns one consumer's finished accumulator into output."""

    @property
    def arrays(self) -> Any:
        """A pytree of kernel inputs. `store` is given the same tree of refs."""

    def out_type(self, problem: Problem, tiling: Tiling) -> Any: ...

    def scratch_type(self, tiling: Tiling) -> Any:
        """Its shared memory, with the consumers along the first axis."""

    def store(self, gmem: Any, out_gmem: Any, smem: Ref, acc: jax.Array, work: Work, row: jax.Array) -> None:
        """`row` counts accumulators, not tiles, from the top of the output."""


class Multiply(Protocol):
    def __call__(self, acc: jax.Array, stages: Sequence[Ref], member: jax.Array) -> jax.Array:
        """Starts adding one stage of each loader to `acc`, the rows of the team's `member`."""
        ...


@dataclasses.dataclass(frozen=True)
class _Ring:
    """The stages, and the barriers by which producers and consumers pass them round."""

    smem: Sequence[Ref]
    filled: Ref  # One set a team, since a warpgroup must see every phase of a barrier that it waits on.
    drained: Ref


@dataclasses.dataclass(frozen=True)
class MainLoop:
    """A kernel, ready to `run`.

    With `promote`, each k step starts from zero and is added to the total in ordinary float32. Tensor
    cores truncate as they accumulate, which only results of float32 accuracy can see.
    """

    name: str
    problem: Problem
    tiling: Tiling
    loaders: Sequence[Loader]
    multiply: Multiply
    epilogue: Epilogue
    promote: bool = False

    def run(self) -> Any:
        t = self.tiling
        arrivals = sum(loader.arrivals(t) for loader in self.loaders)
        kernel = target.launch(
            self._body,
            name=self.name,
            auto_barriers=False,
            out_type=self.epilogue.out_type(self.problem, t),
            scratch_types=(
                [loader.stage_type(t) for loader in self.loaders],
                self.epilogue.scratch_type(t),
                plgpu.Barrier(num_arrivals=arrivals, num_barriers=t.teams * t.stages),
                plgpu.ClusterBarrier(
                    collective_axes=(CLUSTER_AXIS,), num_arrivals=t.members, num_barriers=t.stages
                ),
            ),
            grid=(self._clusters,),
            grid_names=("cluster",),
            cluster=(t.cluster_size,),
            cluster_names=(CLUSTER_AXIS,),
            num_threads=t.consumers + t.producers,
            thread_name="warpgroup",
        )
        return kernel([loader.arrays for loader in self.loaders], self.epilogue.arrays)

    @property
    def _jobs(self) -> int:
        return math.prod(self.tiling.grid(self.problem))

    @property
    def _clusters(self) -> int:
        return min(self._jobs, target.current().cores // self.tiling.cluster_size)

    def _work(self, job: jax.Array) -> Work:
        """Tiles are taken in bands, so that those in flight together share their operands in L2."""
        t = self.tiling
        _, splits, rows, columns = t.grid(self.problem)
        outer, tile = _divmod(job, rows * columns)
        batch, split = _divmod(outer, splits)
        m, n = plgpu.planar_snake(tile, (rows, columns), minor_dim=1, tile_width=t.band)
        m, n = (
            i * size + (size > 1) * lax.axis_index(CLUSTER_AXIS)
            for i, size in zip((m, n), t.cluster, strict=True)
        )
        share = t.steps_per_split(self.problem)
        return Work(batch, split, m, n, split * share, jnp.minimum(share, self.problem.steps - split * share))

    def _each_work(self, visit: Callable[[Work, jax.Array, jax.Array], None]) -> None:
        """Calls `visit(work, team, position)` for this block's tiles. `position` counts the steps before."""
        first = lax.axis_index("cluster")

        def turn(i: jax.Array, position: jax.Array) -> jax.Array:
            work = self._work(first + i * self._clusters)
            visit(work, _divmod(i, self.tiling.teams)[1], position)
            return position + work.steps

        turns = _divmod(self._jobs - first + self._clusters - 1, self._clusters)[0]
        lax.fori_loop(jnp.int32(0), turns, turn, jnp.int32(0))

    def _body(self, operands_gmem: Any, extras_gmem: Any, out_gmem: Any, *scratch: Any) -> None:
        t, warpgroup = self.tiling, lax.axis_index("warpgroup")
        stages_smem, out_smem, *barriers = scratch
        ring = _Ring(stages_smem, *barriers)
        # A lone producer only issues copies, and can give its registers to the accumulators.
        rebalance = t.producers == 1 and t.consumers > 1

        def producer() -> None:
            if rebalance:
                plgpu.set_max_registers(PRODUCER_REGISTERS, action="decrease")
            self._produce(ring, operands_gmem, warpgroup - t.consumers)

        def consumer() -> None:
            if rebalance:
                at_launch = REGISTERS // THREADS // (t.consumers + 1) // 8 * 8
                gained = (at_launch - PRODUCER_REGISTERS) // t.consumers // 8 * 8
                plgpu.set_max_registers(at_launch + gained, action="increase")
            team, member = _divmod(warpgroup, t.members)

            @pl.when(team == 0)
            def _all_stages_start_free() -> None:
                for slot in range(t.stages):
                    plgpu.barrier_arrive(ring.drained.at[slot])

            def visit(work: Work, owner: jax.Array, position: jax.Array) -> None:
                @pl.when(owner == team)
                def _() -> None:
                    acc = self._accumulate(ring, work, position, team, member)
                    row = work.m * t.members + member
                    self.epilogue.store(extras_gmem, out_gmem, out_smem.at[warpgroup], acc, work, row)

            self._each_work(visit)
            plgpu.wait_smem_to_gmem(0)  # Shared memory must outlive the copies that read it.

        lax.cond(warpgroup >= t.consumers, producer, consumer)

    def _produce(self, ring: _Ring, operands_gmem: Any, producer: jax.Array) -> None:
        """Fills the stages in order. Several producers share them out, each keeping to its own."""
        t = self.tiling

        def visit(work: Work, team: jax.Array, position: jax.Array) -> None:
            @pl.loop(jnp.int32(0), work.steps)
            def _(step: jax.Array) -> None:
                slot = _divmod(position + step, t.stages)[1]

                @pl.when(_divmod(slot, t.producers)[1] == producer)
                def _() -> None:
                    pairs = zip(self.loaders, operands_gmem, strict=True)
                    fills = [loader.fetch(gmem, t, work, work.first + step) for loader, gmem in pairs]
                    # A multicast writes to the whole cluster, so this waits for all of its consumers.
                    plgpu.barrier_wait(ring.drained.at[slot])
                    for fill, smem in zip(fills, ring.smem, strict=True):
                        fill(smem.at[slot], ring.filled.at[team * t.stages + slot])

        self._each_work(visit)
        # The block may not exit while its neighbour has yet to arrive on these barriers.
        for slot in range(0, t.stages, t.producers):
            plgpu.barrier_wait(ring.drained.at[slot + producer])

    def _accumulate(
        self, ring: _Ring, work: Work, position: jax.Array, team: jax.Array, member: jax.Array
    ) -> jax.Array:
        t = self.tiling
        shape = (t.m // t.members, t.n)

        def slot(step: jax.Array) -> jax.Array:
            return _divmod(position + step, t.stages)[1]

        def start(step: jax.Array, acc: jax.Array) -> jax.Array:
            plgpu.barrier_wait(ring.filled.at[team * t.stages + slot(step)])
            return self.multiply(acc, [smem.at[slot(step)] for smem in ring.smem], member)

        def finish(step: jax.Array, acc: jax.Array) -> jax.Array:
            acc = tensor_core.settle(acc)
            plgpu.barrier_arrive(ring.drained.at[slot(step)])
            return acc

        def promoted(step: jax.Array, total: jax.Array) -> jax.Array:
            return total + finish(step, start(step, tensor_core.zeros(shape)))

        def overlapped(step: jax.Array, acc: jax.Array) -> jax.Array:
            acc = start(step, acc)
            tensor_core.wait(1)  # This step's product keeps the tensor cores busy as the last is released.
            pl.when(step > 0)(lambda: plgpu.barrier_arrive(ring.drained.at[slot(step - 1)]))
            return acc

        if self.promote:
            total = plgpu.layout_cast(jnp.zeros(shape, jnp.float32), plgpu.Layout.WGMMA)
            return lax.fori_loop(jnp.int32(0), work.steps, promoted, total)
        return finish(
            work.steps - 1, lax.fori_loop(jnp.int32(0), work.steps, overlapped, tensor_core.zeros(shape))
        )


def _divmod(x: jax.Array, divisor: int) -> tuple[jax.Array, jax.Array]:
    """Of a scalar that is not negative, which spares the sign corrections of `//` and `%`."""
    return lax.div(x, jnp.int32(divisor)), lax.rem(x, jnp.int32(divisor))
