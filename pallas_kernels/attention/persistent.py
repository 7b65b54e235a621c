"""What the two persistent kernels share: their launch, their warp roles and the dynamic tile scheduler.

A block has consumer warpgroups, and one more warpgroup whose warps each have a role. One of those is the
scheduler, which hands work tiles to all the others.

A work tile is one block of rows of one key head. Blocks take tickets from an atomic counter, so tiles start
in order, and one that waits only for earlier tiles cannot deadlock, however few blocks the GPU runs at once.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import target
from pallas_kernels.primitives import semaphores
from pallas_kernels.primitives.indexing import divide, fori_loop
from pallas_kernels.primitives.layouts import Ref

LOOKAHEAD = 3  # how many steps before the producer runs out of work its next tile is fetched
# The first named barrier of each use. Mosaic has 0 for the block, and the next for each warpgroup.
PINGPONG = 5  # The forward kernel has one for each consumer.
DS_FULL, DQ_FULL, STAGGER = 5, 9, 11  # The backward kernel has four, two and one.


# With a mask function, each work tile has a list of the column blocks to visit. An entry's bits are these.
VISIT_BLOCK, VISIT_RANK, VISIT_IS_LAST, VISIT_NEEDS_MASK = 16, 2, 1, 0
MAX_BLOCKS = 2 ** (VISIT_BLOCK - VISIT_RANK)


class Visit(NamedTuple):
    """A work tile's step to a column block. In the backward pass, `rank` orders the tiles that visit it."""

    block: jax.Array
    needs_mask: jax.Array
    rank: jax.Array
    is_first: jax.Array
    is_last: jax.Array


def _of_head(table: Ref, batch: jax.Array, head: jax.Array, *index: Any) -> jax.Array:
    return table[batch if table.shape[0] > 1 else 0, head if table.shape[1] > 1 else 0, *index]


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

    def visit(self, lists: Ref | None, i: jax.Array) -> Visit:
        """Number `i` from the last, in the range of blocks or, if there are `lists`, in this tile's list."""
        at = self.stop - 1 - i
        if lists is None:
            needs_mask = (at < self.full_start) | (at >= self.full_stop)
            return Visit(at, needs_mask, self.block, at >= self.previous_stop, at < self.next_start)
        entry = _of_head(lists, self.batch, self.head, self.block, at)
        rank = entry >> VISIT_RANK & MAX_BLOCKS - 1
        needs_mask, is_last = (entry & 1 << bit != 0 for bit in (VISIT_NEEDS_MASK, VISIT_IS_LAST))
        return Visit(entry >> VISIT_BLOCK, needs_mask, rank, rank == 0, is_last)


def look_up(ticket: jax.Array, order: Ref, table: Ref, heads: int, reverse: bool) -> list[jax.Array]:
    """A `WorkInfo`'s fields from `batch` on, as far as the `table` has them, for a place in the `order`.

    With `reverse`, the `order` counts a head's blocks from the last.
    """
    *_, blocks, fields = table.shape
    outer, block = divide(order[ticket], blocks)
    batch, head = divide(outer, heads)
    block = blocks - 1 - block if reverse else block
    return [batch, head, block, *(_of_head(table, batch, head, block, i) for i in range(fields))]


def work_of(ticket: jax.Array, order: Ref, table: Ref, heads: int, reverse: bool = False) -> WorkInfo:
    """For a block that takes a single work tile."""
    fields = jnp.bool(True), *look_up(ticket, order, table, heads, reverse)
    return WorkInfo(*fields, *[jnp.int32(0)] * (len(WorkInfo._fields) - len(fields)))


class DynamicScheduler(NamedTuple):
    """Two slots in shared memory, through which one warp passes each work tile to the others."""

    slots: Ref
    full: Ref
    empty: Ref

    @staticmethod
    def scratch_type(readers: int, spare: tuple[int, int]) -> "DynamicScheduler":
        """For `readers` besides the producer. A buffer takes 1 KiB or more, so `spare` rows share it."""
        return DynamicScheduler(
            plgpu.SMEM((2 + spare[0], spare[1]), jnp.int32),
            plgpu.Barrier(num_barriers=2),
            plgpu.Barrier(num_arrivals=readers + 1, num_barriers=2),
        )

    @property
    def spare(self) -> Ref:
        return self.slots.at[2:]

    def schedule(self, counter: Ref, order: Ref, table: Ref, heads: int, reverse: bool = False) -> None:
        """For the scheduler warp: posts each tile that it draws, then an invalid one of one column block."""
        (count,) = order.shape

        def post(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            slot = state[1]
            plgpu.barrier_wait(self.empty.at[slot])
            ticket = semaphores.fetch_and_increment(counter)
            is_valid = ticket < count
            fields = look_up(jnp.minimum(ticket, count - 1), order, table, heads, reverse)
            batch, head, block, length, start, stop, *rest = fields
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


def run(consumers: int, consume: Callable[[jax.Array], None], *warps: Callable[[], None]) -> None:
    """Runs `consume` on the first warpgroups, with nearly all registers, and `warps` on the last one's."""
    warpgroup = lax.axis_index("warpgroup")
    many, few = {1: (0, 0), 2: (240, 24), 3: (160, 32)}[consumers]  # Two warpgroups have enough as it is.

    @pl.when(warpgroup < consumers)
    def _() -> None:
        if many:
            plgpu.set_max_registers(many, action="increase")
        consume(warpgroup)
        plgpu.wait_smem_to_gmem(0)  # Shared memory must outlive the copies that read it.

    @pl.when(warpgroup == consumers)
    def _() -> None:
        if few:
            plgpu.set_max_registers(few, action="decrease")

        @plgpu.warp_map
        def _(warp: jax.Array) -> None:
            for i, role in enumerate(warps):
                pl.when(warp == i)(role)


def launch(
    body: Callable[..., None], consumers: int, tiles: int, outputs: Any, scratch: Any, name: str
) -> Any:
    """A persistent kernel for `run` over so many work `tiles`, with at most one block on each SM."""
    return launch_blocks(body, consumers + 1, min(tiles, semaphores.max_blocks()), outputs, scratch, name)


def launch_blocks(
    body: Callable[..., None], warpgroups: int, blocks: int, outputs: Any, scratch: Any, name: str
) -> Any:
    """A kernel that does its own synchronising, on the axes "block" and "warpgroup"."""
    return target.launch(
        body,
        name=name,
        out_type=outputs,
        scratch_types=scratch,
        auto_barriers=False,
        approx_math=True,
        reduction_scratch_bytes=0,
        grid=(blocks,),
        grid_names=("block",),
        num_threads=warpgroups,
        thread_name="warpgroup",
    )
