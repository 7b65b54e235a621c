"""Counters and semaphores in global memory, through which thread blocks coordinate."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir

from pallas_kernels import target
from pallas_kernels.primitives import ptx
from pallas_kernels.primitives.layouts import Ref
from pallas_kernels.primitives.ptx import SCALAR, WRITE, inline

_ACQUIRE = (
    ".reg .pred early; .reg .b32 turn;"
    "AGAIN: ld.acquire.gpu.global.b32 turn, [$0]; setp.ne.b32 early, turn, $1; @early bra.uni AGAIN;"
)
_RELEASE = f"{ptx.ELECT_ONE} cp.async.bulk.wait_group 0; @one st.release.gpu.global.b32 [$0], $1;"
_FIRST_THREAD = ".reg .pred one; .reg .b32 t; mov.u32 t, %tid.x; setp.eq.u32 one, t, 0;"
# Warp 5 has another scheduler than warp 0, so that the two can stall at once and idle neither.
_SIXTH_WARP = ".reg .pred other; .reg .b32 t; mov.u32 t, %tid.x; shr.u32 t, t, 5; setp.ne.u32 other, t, 5;"


def max_blocks() -> int:
    """The blocks that may share a counter: one for each SM, or one in all if interpreted, without atomics."""
    return 1 if target.current().interpreted else target.current().num_sms


def fetch_and_increment(counter: Ref) -> jax.Array:
    """For one warp of a block: atomically adds 1 to `counter[0]`, and gives what it was."""
    if target.current().interpreted:
        ticket = counter[0]
        counter[0] = ticket + 1
        return ticket

    @inline(WRITE, returns=ptx.array((), counter.dtype, SCALAR))
    def add(memref: ir.Value) -> ir.Value:
        text = (
            "{ .reg .pred one; .reg .b32 lane, ticket; elect.sync lane|one, -1;"
            "@one atom.relaxed.gpu.global.add.u32 ticket, [$1], 1;"
            "shfl.sync.idx.b32 $0, ticket, lane, 31, -1; }"
        )
        return ptx.asm(text, "=r,l", ptx.pointer(memref))[0]

    return add(counter)


def draw_ticket(counter: Ref, ticket_smem: Ref, warpgroup: jax.Array) -> None:
    """For a whole block, on any GPU: one thread increments `counter[0]`, and stores what it was."""
    if target.current().interpreted:
        return pl.when(warpgroup == 0)(lambda: ticket_smem.__setitem__(0, fetch_and_increment(counter)))
    text = "@one atom.relaxed.gpu.global.add.u32 t, [$0], 1; @one st.shared.b32 [$1], t;"
    return ptx.on_scalars(_FIRST_THREAD + text, counter, ticket_smem)


def _raise_on_deadlock(values: np.ndarray) -> None:
    if (value := values.min()) < 0:
        raise RuntimeError(f"Deadlock: a warp waits in vain for semaphore {values.argmin()} to be {-value}.")


@dataclasses.dataclass(frozen=True)
class Semaphores:
    """Int32 `values`, at first 0, that each admit warps in a fixed order, as in CUTLASS's serial split-K.

    A block's warps must call `hold` in rotation. The interpreter has no acquire or release, so there they
    pass round a `lock`, a `barriers.emulation_scratch` with an mbarrier for each. It has one block, so all
    earlier holders have then finished, and a wait that is not satisfied at once is a deadlock.
    """

    values: Ref
    lock: Ref

    def open(self) -> None:
        """For warp 0 of the rotation, before its first `hold`."""
        if target.current().interpreted:
            plgpu.barrier_arrive(self.lock.at[0])

    def close(self, warp: int, ahead: jax.Array) -> None:
        """For each warp, at its end. `ahead` counts the warps that would come before it in the rotation."""
        if target.current().interpreted:

            @pl.when(ahead == 0)
            def _() -> None:
                plgpu.barrier_wait(self.lock.at[warp])
                jax.debug.callback(_raise_on_deadlock, self.values[...])

    @contextlib.contextmanager
    def hold(
        self, warp: jax.Array, index: jax.Array, position: jax.Array, is_first: jax.Array, is_last: jax.Array
    ) -> Iterator[None]:
        """Waits until semaphore `index` is `position`, and afterwards sets it to `position + 1`.

        The first holder does not wait, nor does the last release. A release first waits for the warp's bulk
        copies to complete, so that the next holder sees them.
        """
        value = self.values.at[pl.ds(index, 1)]
        if not target.current().interpreted:
            pl.when(~is_first)(lambda: ptx.on_scalars(_ACQUIRE, value, position))
            yield
            pl.when(~is_last)(lambda: ptx.on_scalars(_RELEASE, value, position + 1))
            return
        plgpu.barrier_wait(self.lock.at[warp])
        found = value[0]
        yield
        # An error raised now would leave the other warps waiting, so a negative value keeps it for `close`.
        released = jnp.where(is_last, found, position + 1)
        released = jnp.where(is_first | (found == position), released, -position)
        value[0] = jnp.where(found < 0, found, released)
        plgpu.barrier_arrive(self.lock.at[(warp + 1) % self.lock.shape[0]])


class BlockSemaphores(NamedTuple):
    """The same `values` for a block of two warpgroups with no warp to spare, on any GPU. All threads call.

    The block's barrier must follow `acquire` and precede `release`, since one warp acts for all. The
    interpreter has one block, so there a wait that is not satisfied at once is a deadlock.
    """

    values: Ref
    warpgroup: jax.Array

    def acquire(self, index: jax.Array, position: jax.Array) -> None:
        """Waits until semaphore `index` is `position`."""
        value = self.values.at[pl.ds(index, 1)]
        if not target.current().interpreted:
            return ptx.on_scalars(f"{_SIXTH_WARP} @other bra.uni DONE; {_ACQUIRE} DONE:", value, position)
        return self._update(value, lambda found: jnp.where(found == position, found, -position))

    def release(self, index: jax.Array, position: jax.Array) -> None:
        """Sets it to `position`."""
        value = self.values.at[pl.ds(index, 1)]
        if not target.current().interpreted:
            return ptx.on_scalars(_FIRST_THREAD + "@one st.release.gpu.global.b32 [$0], $1;", value, position)
        return self._update(value, lambda _: position)

    def _update(self, value: Ref, function: Callable[[jax.Array], jax.Array]) -> None:
        @pl.when(self.warpgroup == 0)
        def _() -> None:
            found = value[0]
            value[0] = jnp.where(found < 0, found, function(found))  # A negative one is kept for `close`.

    def close(self) -> None:
        """After the block's last barrier."""
        if target.current().interpreted:
            pl.when(self.warpgroup == 0)(lambda: jax.debug.callback(_raise_on_deadlock, self.values[...]))
