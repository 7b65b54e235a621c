"""Reduces a tile across warps and K slices in shared memory, then across a cluster, in a fixed order."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gemm.skinny.heuristics import SkinnyPlan
from pallas_kernels.gemm.skinny.problem import Store
from pallas_kernels.gemm.tile_scheduler import CLUSTER_AXIS
from pallas_kernels.primitives import barriers
from pallas_kernels.primitives.barriers import arrive_and_wait
from pallas_kernels.primitives.dsmem import DsmemBuffer
from pallas_kernels.primitives.indexing import divide
from pallas_kernels.primitives.layouts import WARPS, Ref


class SkinnyReduction(NamedTuple):
    """Each warp's sums, and barriers for when they are `written` and, if the memory is reused, `read`."""

    sums: Any
    written: Any
    read: Any
    dsmem: DsmemBuffer | None

    @staticmethod
    def scratch_type(plan: SkinnyPlan, count: int, *, reused: bool = False) -> "SkinnyReduction":
        """For `count` accumulators. A cluster takes only one tile, so its buffer is never `reused`."""
        barrier = plgpu.Barrier(num_arrivals=plan.k_slices, num_barriers=plan.warpgroups_n)
        barrier = barriers.emulation_scratch(arrivals=plan.warpgroups) if plan.register_direct else barrier
        dsmem = DsmemBuffer.scratch_type((plan.k_splits - 1) * count, (plan.rows, plan.width))
        sums = plgpu.SMEM(plan.sums_shape(count), jnp.float32)
        return SkinnyReduction(sums, barrier, barrier if reused else None, dsmem)

    def reduce(
        self, plan: SkinnyPlan, warpgroup: Array, split: Array, acc: Sequence[Array], then: Store
    ) -> None:
        """Calls `then(*totals)` in the warpgroup that has the tile's first K slice of its first split."""
        n_index, k_slice = divide(warpgroup, plan.k_slices)

        def slots(i: int, warps: Any) -> Ref:
            return self.sums.at[n_index, i, warps, :, : plan.width]

        def tree_sum(i: int, first: int, count: int) -> Array:
            if count == 1:
                return plgpu.load(slots(i, first), layout=plan.layout, optimized=False)
            return tree_sum(i, first, count // 2) + tree_sum(i, first + count // 2, count - count // 2)

        def totals() -> list[Array]:
            return [tree_sum(i, 0, plan.k_slices * WARPS) for i in range(len(acc))]

        def across_cluster(dsmem: DsmemBuffer, totals: list[Array]) -> None:
            def send() -> None:
                for i, total in enumerate(totals):
                    dsmem.send(total, plan.layout, slot=(split - 1) * len(acc) + i, axis=CLUSTER_AXIS)

            def receive() -> None:
                others = dsmem.receive(plan.layout)
                then(*(sum(others[i :: len(acc)], total) for i, total in enumerate(totals)))

            lax.cond(split > 0, send, receive)

        for i, each in enumerate(acc):
            slots(i, pl.ds(k_slice * WARPS, WARPS))[...] = each
        if plan.register_direct:  # Every warpgroup of the block comes here, so the quickest barrier will do.
            barriers.sync_threads(self.written)
            return pl.when(k_slice == 0)(lambda: then(*totals()))
        plgpu.barrier_arrive(self.written.at[n_index])
        if self.dsmem:
            self.dsmem.wait_for_init()
        if self.read is not None:  # A barrier that is reused needs every warpgroup to see every phase.
            plgpu.barrier_wait(self.written.at[n_index])

        @pl.when(k_slice == 0)
        def _() -> None:
            if self.read is None:  # The other warpgroups are done, and need not wait.
                plgpu.barrier_wait(self.written.at[n_index])
            return across_cluster(self.dsmem, totals()) if self.dsmem else then(*totals())

        if self.read is not None:  # The next tile's sums must not overwrite these before they are read.
            arrive_and_wait(self.read.at[n_index])
