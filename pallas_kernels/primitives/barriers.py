"""The mbarriers of a multi-stage pipeline in shared memory, and the barriers and fences that Pallas lacks."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import target
from pallas_kernels.primitives import ptx
from pallas_kernels.primitives.layouts import WARPGROUP_SIZE, Ref
from pallas_kernels.primitives.ptx import inline

# ptxas moves no load past a barrier, and no arithmetic above a loop, which it cannot know to be idle.
_IDLE_LOOP = """{ .reg .pred rarely; .reg .u32 now;
again: bar.warp.sync -1; mov.u32 now, %clock; setp.eq.u32 rarely, now, 0; @rarely bra again; }"""
END_BASIC_BLOCK = _IDLE_LOOP, "~{memory}"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pipeline:
    """For each stage, a barrier that its copies arrive on, and one that its consumers do."""

    full: Ref
    empty: Ref
    arrive: Callable[[Ref], None] = jax.tree.static(default=plgpu.barrier_arrive)  # on `empty`, by a consumer

    @staticmethod
    def scratch_type(stages: int, copies: int, consumers: int) -> "Pipeline":
        return Pipeline(
            plgpu.Barrier(num_arrivals=copies, num_barriers=stages),
            plgpu.Barrier(num_arrivals=consumers, num_barriers=stages),
        )

    def after(self, slot: jax.Array) -> jax.Array:
        return jnp.where(slot == self.full.shape[0] - 1, jnp.int32(0), slot + 1)

    def open(self) -> None:
        """For each consumer: all stages start free."""
        for slot in range(self.full.shape[0]):
            self.arrive(self.empty.at[slot])

    def close(self) -> None:
        """For a producer, at its end: leaves no barrier halfway through a phase."""
        for slot in range(self.full.shape[0]):
            plgpu.barrier_wait(self.empty.at[slot])

    def acquire(self, slot: jax.Array | int) -> Ref:
        """For a producer: waits until the stage is free, and gives the barrier for its copies."""
        plgpu.barrier_wait(self.empty.at[slot])
        return self.full.at[slot]

    def wait(self, slot: jax.Array | int) -> None:
        plgpu.barrier_wait(self.full.at[slot])

    def release(self, slot: jax.Array | int) -> None:
        """For attention's consumers. The main loop arrives on `empty` itself, with no fence."""
        if target.current().interpreted:
            plgpu.commit_smem()  # Its wgmmas are plain loads, which TMA must not overtake.
        self.arrive(self.empty.at[slot])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class NamedBarrier:
    """Hardware barriers, numbered from `first`, at each of which `threads` either `arrive` or `wait`.

    They cost no shared-memory traffic. The interpreter has none, and uses `mbarriers`, one for each.
    """

    first: int = jax.tree.static()
    threads: int = jax.tree.static()
    mbarriers: Ref

    def arrive(self, which: jax.Array | int = 0) -> None:
        if target.current().interpreted:
            return plgpu.barrier_arrive(self.mbarriers.at[which])
        return ptx.on_scalars(f"bar.arrive $0, {self.threads};", jnp.int32(self.first + which))

    def wait(self, which: jax.Array | int = 0) -> None:
        if target.current().interpreted:
            return plgpu.barrier_wait(self.mbarriers.at[which])
        return ptx.on_scalars(f"bar.sync $0, {self.threads};", jnp.int32(self.first + which))


def emulation_scratch(count: int = 1, arrivals: int = 1) -> Any:
    """The mbarriers with which the interpreter emulates `count` barriers or locks. A GPU gets none."""
    return plgpu.Barrier(num_arrivals=arrivals, num_barriers=count) if target.current().interpreted else None


def arrive_across_cluster(cluster_barrier: Ref) -> None:
    """Arrives for a whole warpgroup. Only some of its threads signal, so they first wait for the others."""

    @inline()
    def sync_warpgroup() -> None:
        ptx.asm(f"bar.sync $0, {WARPGROUP_SIZE};", "r", mgpu.utils.warpgroup_barrier_idx(sync=False))

    if jax.__version_info__ < (0, 12, 2) and not target.current().interpreted:  # Later ones wait unasked.
        sync_warpgroup()
    plgpu.barrier_arrive(cluster_barrier)


def arrive_and_wait(mbarrier: Ref) -> None:
    plgpu.barrier_arrive(mbarrier)
    plgpu.barrier_wait(mbarrier)


def sync_threads(scratch: Ref | None = None) -> None:
    """`__syncthreads`. A block of several warpgroups passes an `emulation_scratch` with an arrival for each.

    One warpgroup needs none, since the interpreter runs it as a single thread.
    """
    ptx.execute("bar.sync 0;", "~{memory}")
    if scratch is not None:
        arrive_and_wait(scratch)


def fence_proxy_async() -> None:
    """Orders a thread's accesses to shared memory before the copies and wgmmas of whoever it signals next.

    It is `plgpu.commit_smem` without the warpgroup's barrier.
    """
    if target.current().interpreted:
        return plgpu.commit_smem()
    return ptx.execute("fence.proxy.async.shared::cta;")


def end_basic_block() -> None:
    """Keeps the loads so far above this point. To save registers, ptxas would put each next to its use."""
    ptx.execute(*END_BASIC_BLOCK)


def spin(cycles: int) -> None:
    """Waits for so many cycles. `nanosleep` may take twice as long as it is asked to, or no time."""
    elapsed = "mov.u32 now, %clock; sub.u32 now, now, start;"
    ptx.execute(
        "{ .reg .pred early; .reg .u32 start, now; mov.u32 start, %clock;"
        f"again: {elapsed} setp.lt.u32 early, now, {cycles}; @early bra again; }}"
    )


def compute_now[T](values: T) -> T:
    """Has `values` computed here. LLVM and ptxas would defer that, and keep its operands in registers."""
    values = jax.lax.optimization_barrier(values)
    end_basic_block()
    return values
