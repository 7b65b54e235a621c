"""Adds the sums of the warps that share a tile, and then of a cluster's blocks, in a fixed order."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gemm.skinny.heuristics import SkinnyPlan
from pallas_kernels.primitives.dsmem import DsmemBuffer
from pallas_kernels.primitives.indexing import divide
from pallas_kernels.primitives.layouts import WARPS, Ref


class Totals(NamedTuple):
    """Shared memory and barriers, of which those for `read` are needed only by a block with several tiles."""

    sums: Any
    written: Any
    read: Any
    inbox: DsmemBuffer | None

    @staticmethod
    def scratch_type(plan: SkinnyPlan, count: int, *, reused: bool = False) -> "Totals":
        met = plgpu.Barrier(num_arrivals=plan.ways, num_barriers=plan.teams)
        inbox = (
            DsmemBuffer.scratch_type((plan.splits - 1) * count, (plan.rows, plan.width))
            if plan.splits > 1
            else None
        )
        return Totals(plgpu.SMEM(plan.sums_shape(count), jnp.float32), met, met if reused else None, inbox)

    def add_up(
        self,
        plan: SkinnyPlan,
        member: jax.Array,
        split: jax.Array,
        sums: Sequence[jax.Array],
        then: Callable[..., None],
    ) -> None:
        """Calls `then(*totals)` in one of the tile's warpgroups."""
        team, way = divide(member, plan.ways)

        def slots(matrix: int, warps: Any) -> Ref:
            return self.sums.at[team, matrix, warps, :, : plan.width]

        def add(matrix: int, first: int, count: int) -> jax.Array:
            if count == 1:
                return plgpu.load(slots(matrix, first), layout=plan.layout, optimized=False)
            return add(matrix, first, count // 2) + add(matrix, first + count // 2, count - count // 2)

        for i, each in enumerate(sums):
            slots(i, pl.ds(way * WARPS, WARPS))[...] = each
        plgpu.barrier_arrive(self.written.at[team])
        if self.inbox:
            self.inbox.meet()
        if self.read is not None:
            plgpu.barrier_wait(self.written.at[team])

        @pl.when(way == 0)
        def _() -> None:
            if self.read is None:
                plgpu.barrier_wait(self.written.at[team])
            totals = [add(i, 0, plan.ways * WARPS) for i in range(len(sums))]
            return _join(self.inbox, plan, split, totals, then) if self.inbox else then(*totals)

        if self.read is not None:  # The next tile's sums may not overwrite these before they are read.
            plgpu.barrier_arrive(self.read.at[team])
            plgpu.barrier_wait(self.read.at[team])


def _join(
    inbox: DsmemBuffer, plan: SkinnyPlan, split: jax.Array, own: list[jax.Array], then: Callable[..., None]
) -> None:
    def send() -> None:
        for i, total in enumerate(own):
            inbox.send(total, plan.layout, slot=(split - 1) * len(own) + i, block=0)

    def receive() -> None:
        others = inbox.receive(plan.layout)
        then(*(sum(others[i :: len(own)], total) for i, total in enumerate(own)))

    lax.cond(split > 0, send, receive)
