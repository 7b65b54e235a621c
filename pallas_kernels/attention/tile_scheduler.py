"""The dynamic tile scheduler of the persistent kernels, which hands work tiles to all of a block's warps.

A work tile is one block of rows of one key head. Blocks take tickets from an atomic counter, so tiles start
in order, and one that waits only for earlier tiles cannot deadlock, however few blocks the GPU runs at once.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.primitives import semaphores
from pallas_kernels.primitives.indexing import divide, fori_loop
from pallas_kernels.primitives.layouts import Ref

LOOKAHEAD = 3  # how many steps before the producer runs out of work its next tile is fetched


class WorkInfo(NamedTuple):
    """`block` counts blocks of rows, and the `BlockRanges` those of columns. `length` keys are valid.

    The last two fields, the neighbouring row blocks' ends, are set only in the backward pass.
    """

    is_valid: jax.Array
    batch: jax.Array
    head: jax.Array
    block: jax.Array
    length: jax.Array
    start: jax.Array
    stop: jax.Array
    full_start: jax.Array
    full_stop: jax.Array
    previous_stop: jax.Array
    next_start: jax.Array

    def needs_mask(self, column: jax.Array) -> jax.Array:
        return (column < self.full_start) | (column >= self.full_stop)


@dataclasses.dataclass(frozen=True)
class DynamicScheduler:
    """Two slots in shared memory, through which one warp passes each work tile to the others."""

    slots: Ref
    full: Ref
    empty: Ref

    @staticmethod
    def scratch_type(readers: int, spare: tuple[int, int]) -> Sequence[Any]:
        """For `readers` besides the producer. A buffer takes 1 KiB or more, so `spare` rows share it."""
        return (
            plgpu.SMEM((2 + spare[0], spare[1]), jnp.int32),
            plgpu.Barrier(num_barriers=2),
            plgpu.Barrier(num_arrivals=readers + 1, num_barriers=2),
        )

    @property
    def spare(self) -> Ref:
        return self.slots.at[2:]

    def schedule(self, counter: Ref, order: Ref, table: Ref, heads: int, reverse: bool = False) -> None:
        """For the scheduler warp: posts each tile that it draws, then an invalid one of one column block.

        With `reverse`, the `order` counts a head's blocks from the last.
        """
        (count,), (batches, blocks, fields) = order.shape, table.shape

        def post(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            slot = state[1]
            plgpu.barrier_wait(self.empty.at[slot])
            ticket = semaphores.fetch_and_increment(counter)
            is_valid = ticket < count
            outer, block = divide(order[jnp.minimum(ticket, count - 1)], blocks)
            batch, head = divide(outer, heads)
            block = blocks - 1 - block if reverse else block
            length, start, stop, *rest = (table[batch if batches > 1 else 0, block, i] for i in range(fields))
            stop = jnp.where(is_valid, stop, start + 1)
            work = (is_valid.astype(jnp.int32), batch, head, block, length, start, stop, *rest)
            for i, field in enumerate(work):
                self.slots[slot, i] = field
            plgpu.barrier_arrive(self.full.at[slot])
            return is_valid, 1 - slot

        _, slot = lax.while_loop(lambda state: state[0], post, (jnp.bool(True), jnp.int32(0)))
        plgpu.barrier_wait(self.empty.at[slot])  # No barrier is left halfway through a phase.

    def each_tile[T](self, visit: Callable[[WorkInfo, T], T], carry: T) -> T:
        """Folds `visit` over the block's work tiles, the last of which is invalid."""
        for slot in range(2):
            plgpu.barrier_arrive(self.empty.at[slot])

        def read(work: WorkInfo, slot: jax.Array, carry: T) -> T:
            pl.when(work.is_valid)(lambda: plgpu.barrier_arrive(self.empty.at[slot]))
            return visit(work, carry)

        return self._fold(read, carry)

    def each_step[T](
        self, steps: Callable[[WorkInfo], jax.Array], visit: Callable[[WorkInfo, jax.Array, T], T], carry: T
    ) -> T:
        """For the producer: folds over each tile's steps. It fetches a tile late, for an even load."""
        plgpu.barrier_arrive(self.empty.at[0])

        def run_steps(work: WorkInfo, slot: jax.Array, carry: T) -> T:
            def step(i: jax.Array, carry: T) -> T:
                is_time = i == jnp.maximum(steps(work) - LOOKAHEAD, 0)
                pl.when(is_time)(lambda: plgpu.barrier_arrive(self.empty.at[1 - slot]))
                return visit(work, i, carry)

            pl.when(steps(work) == 0)(lambda: plgpu.barrier_arrive(self.empty.at[1 - slot]))
            return fori_loop(0, steps(work), step, carry)

        return self._fold(run_steps, carry)

    def _fold[T](self, visit: Callable[[WorkInfo, jax.Array, T], T], carry: T) -> T:
        def iterate(state: tuple[jax.Array, jax.Array, T]) -> tuple[jax.Array, jax.Array, T]:
            _, slot, carry = state
            plgpu.barrier_wait(self.full.at[slot])
            is_valid, *rest = (self.slots[slot, i] for i in range(len(WorkInfo._fields)))
            return is_valid > 0, 1 - slot, visit(WorkInfo(is_valid > 0, *rest), slot, carry)

        return lax.while_loop(lambda state: state[0], iterate, (jnp.bool(True), jnp.int32(0), carry))[2]
