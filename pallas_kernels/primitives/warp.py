"""Moves values across the elements of a block that is in a `blocks.row_layout`.

Pallas has no strided slice of registers, and its own sums share one scratch buffer among all warpgroups,
so neither serves. As in `blocks`, the interpreter gets an equivalent in `jax.numpy`.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, memref

from pallas_kernels import target
from pallas_kernels.primitives import ptx
from pallas_kernels.primitives.layouts import WARP_SIZE, WARPGROUP_SIZE, Ref, row_layout
from pallas_kernels.primitives.ptx import inline
from pallas_kernels.primitives.registers import alternate, elements, fragments, from_elements

_FIRST_FREE_BARRIER = 9  # Mosaic takes the first of the 16, and one for each of up to 8 warpgroups.


def unzip(block: jax.Array, threads: int, length: int) -> tuple[jax.Array, jax.Array]:
    """The even and the odd columns, from vectors of `2 * length` to vectors of `length`."""
    if target.current().interpreted:
        return block[:, ::2], block[:, 1::2]
    half = plgpu.ShapeDtypeStruct(
        (block.shape[0], block.shape[1] // 2), block.dtype, row_layout(threads, length)
    )

    @inline(arg_types=(row_layout(threads, 2 * length),), return_type=(half, half))
    def separate(_: Any, value: mgpu.FragmentedArray) -> tuple[mgpu.FragmentedArray, ...]:
        halves = ([from_elements(elements(r)[first::2]) for r in value.registers.flat] for first in (0, 1))
        return tuple(fragments(registers, half.shape, half.layout) for registers in halves)

    return separate(block)


def interleave(even: jax.Array, odd: jax.Array, threads: int, length: int) -> jax.Array:
    """The inverse of `unzip`."""
    shape = (even.shape[0], 2 * even.shape[1])
    if target.current().interpreted:
        return jnp.stack([even, odd], -1).reshape(shape)
    whole = plgpu.ShapeDtypeStruct(shape, even.dtype, row_layout(threads, 2 * length))

    @inline(arg_types=(row_layout(threads, length),) * 2, return_type=whole)
    def merge(_: Any, even: mgpu.FragmentedArray, odd: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        pairs = zip(even.registers.flat, odd.registers.flat, strict=True)
        return fragments([alternate(a, b) for a, b in pairs], shape, whole.layout)

    return merge(even, odd)


def sum_scratch(tiles: int, dtype: jnp.dtype, warpgroups: int) -> Any:
    """What `row_sums` needs, for three blocks that give each thread a share of `tiles` rows."""
    return plgpu.SMEM((3 * tiles, warpgroups * WARPGROUP_SIZE // WARP_SIZE), dtype)


def row_sums(
    blocks: Sequence[jax.Array], threads: int, length: int, team: int, scratch: Ref
) -> Sequence[jax.Array]:
    """Of each block, each row's sum in every one of its columns. The order of addition is fixed.

    A `team` of adjacent warpgroups holds blocks that lie side by side, and each gets the sum over them all.
    """
    shape, layout = blocks[0].shape, row_layout(threads, length)
    if target.current().interpreted:
        return [jnp.broadcast_to(block.sum(1, keepdims=True), shape) for block in blocks]
    kind, tiles = plgpu.ShapeDtypeStruct(shape, blocks[0].dtype, layout), shape[0] * threads // WARPGROUP_SIZE

    @inline(arg_types=([layout] * len(blocks), plgpu.RefType()), return_type=[kind] * len(blocks))
    def add_up(
        _: Any, values: list[mgpu.FragmentedArray], slots_smem: ir.Value
    ) -> list[mgpu.FragmentedArray]:
        rows = np.concatenate([value.registers.reshape(tiles, -1) for value in values])
        # A chain within each vector, so that products fuse into it.
        fused = functools.partial(arith.addf, fastmath=arith.FastMathFlags.contract)
        sums = [_add([functools.reduce(fused, elements(register)) for register in row]) for row in rows]
        sums = _across_lanes(sums, min(threads, WARP_SIZE))
        if threads > WARP_SIZE:
            sums = _exchange(sums, threads * team // WARP_SIZE, slots_smem)
        spread = [from_elements([total] * length) for total in sums for _ in range(rows.shape[1])]
        size = len(spread) // len(values)
        return [fragments(spread[i : i + size], shape, layout) for i in range(0, len(spread), size)]

    return add_up(list(blocks), scratch)


def _add(values: Sequence[ir.Value]) -> ir.Value:
    half = len(values) // 2
    return arith.addf(_add(values[:half]), _add(values[half:])) if half else values[0]


def _swap(value: ir.Value, distance: int) -> ir.Value:
    """The `value` of the lane `distance` away. Mosaic shuffles 64 bits only as a vector."""
    return elements(mgpu.utils.shfl_bfly(from_elements([value]), distance))[0]


def _across_lanes(sums: Sequence[ir.Value], count: int) -> Sequence[ir.Value]:
    """Adds each of `sums` over a run of `count` adjacent lanes, a power of two."""
    for step in range(count.bit_length() - 1):
        sums = [arith.addf(own, _swap(own, 1 << step)) for own in sums]
    return sums


def _exchange(sums: Sequence[ir.Value], warps: int, slots_smem: ir.Value) -> Sequence[ir.Value]:
    """Adds each of `sums` over a run of `warps` adjacent warps, which wait for no others."""
    i32, index = ir.IntegerType.get_signless(32), ir.IndexType.get()
    warp = mgpu.warp_idx(sync=False)
    run = arith.divui(warp, mgpu.c(warps, i32))
    first = arith.muli(run, mgpu.c(warps, i32))
    waiting = max(warps, WARPGROUP_SIZE // WARP_SIZE)  # Whole warpgroups, or there would be too few barriers.
    if waiting < ir.MemRefType(slots_smem.type).shape[1]:
        barrier = arith.addi(mgpu.c(_FIRST_FREE_BARRIER, i32), arith.divui(warp, mgpu.c(waiting, i32)))
    else:  # A program is charged for every barrier up to the last it might name, which limits occupancy.
        barrier = mgpu.c(0, i32)

    def wait() -> None:
        ptx.statement(f"bar.sync $0, {waiting * WARP_SIZE};", "r,~{memory}", barrier)

    def slot(row: int, warp: ir.Value) -> list[ir.Value]:
        return [mgpu.c(row, index), arith.index_castui(index, warp)]

    wait()  # until the last exchange has been read
    for row, own in enumerate(sums):
        memref.store(own, slots_smem, slot(row, warp))
    wait()  # until this one has been written

    # A lane reads only one warpgroup's slots, since all of a large team's would take too many registers.
    each, groups = min(warps, WARPGROUP_SIZE // WARP_SIZE), pl.cdiv(warps, WARPGROUP_SIZE // WARP_SIZE)
    group = arith.remui(mgpu.thread_idx(), mgpu.c(pl.next_power_of_2(groups), i32))
    start = arith.addi(first, arith.muli(arith.minui(group, mgpu.c(groups - 1, i32)), mgpu.c(each, i32)))
    exists, zero = arith.cmpi(arith.CmpIPredicate.ult, group, mgpu.c(groups, i32)), mgpu.c(0, sums[0].type)
    peers = [arith.addi(start, mgpu.c(i, i32)) for i in range(each)]
    parts = (_add([memref.load(slots_smem, slot(row, peer)) for peer in peers]) for row in range(len(sums)))
    return _across_lanes([arith.select(exists, part, zero) for part in parts], pl.next_power_of_2(groups))
