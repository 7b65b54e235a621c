"""How persistent blocks share out the work: the queue that hands each job to all their roles.

A job is one block of rows of one key head. Blocks draw tickets from a counter, so jobs start in order, and
one that waits only for earlier jobs cannot deadlock, however few blocks the GPU runs at once.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.primitives import barriers
from pallas_kernels.primitives.indexing import divide, repeat
from pallas_kernels.primitives.layouts import Ref

NOTICE = 3  # how many steps before the loader runs out of work its next job is drawn


class Job(NamedTuple):
    """`block` counts blocks of rows, and the spans blocks of columns. `length` keys are valid.

    The last two fields, the neighbouring row blocks' ends, are set only in the backward pass.
    """

    is_real: jax.Array
    batch: jax.Array
    head: jax.Array
    block: jax.Array
    length: jax.Array
    start: jax.Array
    stop: jax.Array
    clear_start: jax.Array
    clear_stop: jax.Array
    previous_stop: jax.Array
    next_start: jax.Array

    def needs_mask(self, column: jax.Array) -> jax.Array:
        return (column < self.clear_start) | (column >= self.clear_stop)


@dataclasses.dataclass(frozen=True)
class Queue:
    """Two slots in shared memory, through which one warp tells the block's other roles of each job."""

    slots: Ref
    posted: Ref
    wanted: Ref

    @staticmethod
    def scratch_type(readers: int, spare: tuple[int, int]) -> Sequence[Any]:
        """For so many `readers` besides the loader. A buffer takes 1 KiB, so `spare` rows share it."""
        return (
            plgpu.SMEM((2 + spare[0], spare[1]), jnp.int32),
            plgpu.Barrier(num_barriers=2),
            plgpu.Barrier(num_arrivals=readers + 1, num_barriers=2),
        )

    @property
    def spare(self) -> Ref:
        return self.slots.at[2:]

    def serve(self, counter: Ref, order: Ref, table: Ref, heads: int, mirrored: bool = False) -> None:
        """Posts jobs until none is left, and then one that is not real, with a single column block.

        If `mirrored`, the `order` counts a head's blocks from the last.
        """
        (count,), (batches, blocks, fields) = order.shape, table.shape

        def post(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            slot = state[1]
            plgpu.barrier_wait(self.wanted.at[slot])
            ticket = barriers.draw(counter)
            is_real = ticket < count
            outer, block = divide(order[jnp.minimum(ticket, count - 1)], blocks)
            batch, head = divide(outer, heads)
            block = blocks - 1 - block if mirrored else block
            length, start, stop, *rest = (table[batch if batches > 1 else 0, block, i] for i in range(fields))
            stop = jnp.where(is_real, stop, start + 1)
            job = (is_real.astype(jnp.int32), batch, head, block, length, start, stop, *rest)
            for i, field in enumerate(job):
                self.slots[slot, i] = field
            plgpu.barrier_arrive(self.posted.at[slot])
            return is_real, 1 - slot

        _, slot = lax.while_loop(lambda state: state[0], post, (jnp.bool(True), jnp.int32(0)))
        plgpu.barrier_wait(self.wanted.at[slot])  # No barrier is left halfway through a phase.

    def each[T](self, visit: Callable[[Job, T], T], carry: T) -> T:
        """Folds `visit` over the block's jobs, the last of which is not real."""
        for slot in range(2):
            plgpu.barrier_arrive(self.wanted.at[slot])

        def read(job: Job, slot: jax.Array, carry: T) -> T:
            pl.when(job.is_real)(lambda: plgpu.barrier_arrive(self.wanted.at[slot]))
            return visit(job, carry)

        return self._fold(read, carry)

    def each_step[T](
        self, steps: Callable[[Job], jax.Array], visit: Callable[[Job, jax.Array, T], T], carry: T
    ) -> T:
        """For the loader: likewise over each job's steps. It asks for a job late, to start it soon after."""
        plgpu.barrier_arrive(self.wanted.at[0])

        def walk(job: Job, slot: jax.Array, carry: T) -> T:
            def step(i: jax.Array, carry: T) -> T:
                is_time = i == jnp.maximum(steps(job) - NOTICE, 0)
                pl.when(is_time)(lambda: plgpu.barrier_arrive(self.wanted.at[1 - slot]))
                return visit(job, i, carry)

            pl.when(steps(job) == 0)(lambda: plgpu.barrier_arrive(self.wanted.at[1 - slot]))
            return repeat(0, steps(job), step, carry)

        return self._fold(walk, carry)

    def _fold[T](self, visit: Callable[[Job, jax.Array, T], T], carry: T) -> T:
        def turn(state: tuple[jax.Array, jax.Array, T]) -> tuple[jax.Array, jax.Array, T]:
            _, slot, carry = state
            plgpu.barrier_wait(self.posted.at[slot])
            is_real, *rest = (self.slots[slot, i] for i in range(len(Job._fields)))
            return is_real > 0, 1 - slot, visit(Job(is_real > 0, *rest), slot, carry)

        return lax.while_loop(lambda state: state[0], turn, (jnp.bool(True), jnp.int32(0), carry))[2]
