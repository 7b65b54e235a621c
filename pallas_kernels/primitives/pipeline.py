"""The full and empty mbarriers of a multi-stage pipeline in shared memory."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import target
from pallas_kernels.primitives.layouts import Ref


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """For each stage, a barrier that its copies arrive on, and one that its consumers do."""

    full: Ref
    empty: Ref
    arrive: Callable[[Ref], None] = plgpu.barrier_arrive  # how a consumer arrives on `empty`

    @staticmethod
    def scratch_type(stages: int, copies: int, consumers: int) -> Sequence[Any]:
        return (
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
