"""Barriers and fences that Pallas lacks."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import target
from pallas_kernels.primitives import ptx
from pallas_kernels.primitives.layouts import WARPGROUP_SIZE, Ref
from pallas_kernels.primitives.ptx import inline, on_scalars


@dataclasses.dataclass(frozen=True)
class NamedBarrier:
    """Hardware barriers, numbered from `first`, at each of which `threads` either `arrive` or `wait`.

    They cost no shared-memory traffic. The interpreter has none, and uses `mbarriers`, one for each.
    """

    first: int
    threads: int
    mbarriers: Ref

    def arrive(self, which: jax.Array | int = 0) -> None:
        if target.current().interpreted:
            return plgpu.barrier_arrive(self.mbarriers.at[which])
        return on_scalars(f"bar.arrive $0, {self.threads};", jnp.int32(self.first + which))

    def wait(self, which: jax.Array | int = 0) -> None:
        if target.current().interpreted:
            return plgpu.barrier_wait(self.mbarriers.at[which])
        return on_scalars(f"bar.sync $0, {self.threads};", jnp.int32(self.first + which))


def emulation_scratch(count: int = 1, arrivals: int = 1) -> Any:
    """The mbarriers with which the interpreter emulates `count` barriers or locks. A GPU gets none."""
    return plgpu.Barrier(num_arrivals=arrivals, num_barriers=count) if target.current().interpreted else None


def arrive_across_cluster(cluster_barrier: Ref) -> None:
    """Arrives for a whole warpgroup. Only some of its threads signal, so they first wait for the others."""
    if jax.__version_info__ < (0, 12, 2) and not target.current().interpreted:  # Later ones wait unasked.

        @inline()
        def sync_warpgroup(_: Any) -> None:
            ptx.statement(
                f"bar.sync $0, {WARPGROUP_SIZE};", "r", mgpu.utils.warpgroup_barrier_idx(sync=False)
            )

        sync_warpgroup()
    plgpu.barrier_arrive(cluster_barrier)


def arrive_and_wait(mbarrier: Ref) -> None:
    plgpu.barrier_arrive(mbarrier)
    plgpu.barrier_wait(mbarrier)


def sync_threads(scratch: Ref | None = None) -> None:
    """`__syncthreads`. A block of several warpgroups passes an `emulation_scratch` with an arrival for each.

    One warpgroup needs none, since the interpreter runs it as a single thread.
    """
    if not target.current().interpreted:
        inline()(lambda _: ptx.statement("bar.sync 0;", "~{memory}"))()
    elif scratch is not None:
        arrive_and_wait(scratch)


def fence_proxy_async() -> None:
    """Orders a thread's accesses to shared memory before the copies and wgmmas of whoever it signals next.

    It is `plgpu.commit_smem` without the warpgroup's barrier.
    """
    if target.current().interpreted:
        return plgpu.commit_smem()
    return inline()(lambda _: ptx.statement("fence.proxy.async.shared::cta;"))()
