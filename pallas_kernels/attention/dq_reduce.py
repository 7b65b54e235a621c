"""Sums a tile of dQ over the key blocks in a fixed order, though different blocks of the GPU make the terms.

The float32 sum lives in global memory, and in practice in L2, beside a flag that names the key block whose
turn it is. The first writes its term there and the next ones add theirs with TMA. The last reads the sum
back, adds its own and rounds, so no pass zeroes or converts dQ. Only the sum's users see its layout, which
is that of their registers.

Consumers leave a term in shared memory and go on. Two courier warps take the steps in turn, because waiting
for the flag, for the addition and for the flag's release takes about as long as a step.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith

from pallas_kernels import target
from pallas_kernels.attention import tiles
from pallas_kernels.attention.tiles import LAYOUT, SIDE
from pallas_kernels.primitives import barriers, ptx
from pallas_kernels.primitives.barriers import ONE_LANE, NamedBarrier
from pallas_kernels.primitives.layouts import WARPGROUP_SIZE, Ref
from pallas_kernels.primitives.ptx import inline

COURIERS = 2
PIECE = (SIDE, SIDE)
FLOATS = SIDE * SIDE // WARPGROUP_SIZE  # of a piece in each thread, which moves them four at a time
AWAIT_FLAG = (
    ".reg .pred early; .reg .b32 turn;"
    "AGAIN: ld.acquire.gpu.global.b32 turn, [$0]; setp.ne.b32 early, turn, $1; @early bra.uni AGAIN;"
)
SET_FLAG = f"{ONE_LANE} cp.async.bulk.wait_group 0; @one st.release.gpu.global.b32 [$0], $1;"


class Leg(NamedTuple):
    """One key block's part in the sum of one tile."""

    tile: jax.Array
    block: jax.Array
    is_first: jax.Array
    is_last: jax.Array
    courier: jax.Array


def _own_floats(memref: ir.Value) -> ir.Value:
    first = arith.muli(tiles.thread(), ptx.int32(4))
    return mgpu.utils.getelementptr(mgpu.utils.memref_ptr(memref), [first], ir.F32Type.get())


def _write(smem: Ref, piece: jax.Array) -> None:
    if target.current().interpreted:
        smem[...] = piece
        return

    @inline(arg_types=(plgpu.RefType(), LAYOUT))
    def write(_: Any, memref: ir.Value, piece: mgpu.FragmentedArray) -> None:
        stores = (
            f"st.shared.v4.f32 [$0+{4 * WARPGROUP_SIZE * i}], {tiles.listed(1 + i, 4)};"
            for i in range(0, FLOATS, 4)
        )
        ptx.statement("".join(stores), "r" + ",f" * FLOATS, _own_floats(memref), *tiles.words(piece))

    write(smem, piece)


def _read(gmem: Ref) -> jax.Array:
    if target.current().interpreted:
        return gmem[...]

    @inline(arg_types=(ptx.read_only(),), return_type=plgpu.ShapeDtypeStruct(PIECE, gmem.dtype, LAYOUT))
    def read(_: Any, memref: ir.Value) -> mgpu.FragmentedArray:
        loads = (
            f"ld.relaxed.gpu.global.v4.f32 {tiles.listed(i, 4)}, [${FLOATS}+{4 * WARPGROUP_SIZE * i}];"
            for i in range(0, FLOATS, 4)
        )
        return tiles.from_words(tiles.floats_of("".join(loads), FLOATS, "l", _own_floats(memref)), PIECE)

    return read(gmem)


def _send(smem: Ref, gmem: Ref, is_first: jax.Array) -> None:
    """Starts writing or adding `smem` to `gmem`, and returns when `smem` has been read."""
    if target.current().interpreted:
        gmem[...] = jnp.where(is_first, 0, gmem[...]) + smem[...]
        return
    operands = f"[$0], [at], {4 * math.prod(smem.shape)};"
    barriers.run(
        f"{ONE_LANE} .reg .pred first, later; .reg .b32 at; cvt.u32.u64 at, $1;"
        "setp.ne.and.b32 first|later, $2, 0, one;"
        f"@first cp.async.bulk.global.shared::cta.bulk_group {operands}"
        f"@later cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 {operands}"
        "cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;",
        gmem,
        smem,
        is_first.astype(jnp.int32),
    )


@dataclasses.dataclass(frozen=True)
class Relay:
    """`sums` is `[tiles, pieces, 64, 64]`, `term` one such tile in shared memory, and `flags` starts as 0.

    Every step, each consumer waits once for `term` to be `vacant` and then hands over, and the step's courier
    makes it vacant again. If the step is the last of its sum, the courier also tells them of their `turn`.
    """

    sums: Ref
    flags: Ref
    term: Ref
    vacant: Ref
    turn: Ref
    stand_ins: Ref

    @staticmethod
    def scratch_type(pieces: int, consumers: int) -> Sequence[Any]:
        return (
            plgpu.SMEM((pieces, *PIECE), jnp.float32),
            plgpu.Barrier(),
            plgpu.Barrier(num_barriers=COURIERS),
            plgpu.Barrier(num_arrivals=consumers, num_barriers=COURIERS),
        )

    @property
    def _handover(self) -> NamedBarrier:
        return NamedBarrier(barriers.HANDOVER, 2 * WARPGROUP_SIZE + 32, self.stand_ins)

    def open(self) -> None:
        """For one courier, before its first step."""
        plgpu.barrier_arrive(self.vacant)

    def close(self) -> None:
        """For each consumer, after its last step."""
        plgpu.barrier_wait(self.vacant)

    def so_far(self, leg: Leg, piece: jax.Array, is_first_piece: bool) -> jax.Array:
        """For a consumer: what its product starts from. That is the others' sum if it is the last, else 0."""

        def if_last() -> jax.Array:
            if is_first_piece:
                plgpu.barrier_wait(self.vacant)
                plgpu.barrier_wait(self.turn.at[leg.courier])
            return lax.cond(leg.is_first, zeros, lambda: _read(self.sums.at[leg.tile, piece]))

        zeros = functools.partial(tiles.zeros, *PIECE)
        return lax.cond(leg.is_last, if_last, zeros)

    def leave(self, piece: jax.Array, is_first_piece: bool, term: jax.Array) -> None:
        """For a consumer that is not the last."""
        if is_first_piece:
            plgpu.barrier_wait(self.vacant)
        _write(self.term.at[piece], term)

    def hand_over(self, leg: Leg) -> None:
        """For a consumer, to end every step."""
        barriers.fence_proxy_async()
        self._handover.arrive(leg.courier)

    def carry(self, leg: Leg) -> None:
        """For a courier, at each of its steps. The interpreter's single block needs no flags."""
        flag, has_flags = self.flags.at[pl.ds(leg.tile, 1)], not target.current().interpreted
        if has_flags:
            pl.when(~leg.is_first)(lambda: barriers.run(AWAIT_FLAG, flag, leg.block))
        pl.when(leg.is_last)(lambda: plgpu.barrier_arrive(self.turn.at[leg.courier]))
        self._handover.wait(leg.courier)
        pl.when(~leg.is_last)(lambda: _send(self.term.at[:], self.sums.at[leg.tile], leg.is_first))
        plgpu.barrier_arrive(self.vacant)
        if has_flags:  # The term must have landed before the next one may start.
            pl.when(~leg.is_last)(lambda: barriers.run(SET_FLAG, flag, leg.block + 1))
