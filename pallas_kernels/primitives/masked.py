"""Loads and stores of one block of an array of any shape, between global memory and registers.

Pallas's own accesses cannot be masked, so a block that hangs over the array's edge, or a row that is not
aligned, is beyond them. These are predicated, element by element if need be: outside the array a load
gives zeros and a store does nothing. They compile for sm_80 and later, and offsets are 64 bits wide.

The interpreter cannot run inline Mosaic, so there each access is a plain slice of what lies inside.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

from pallas_kernels import target
from pallas_kernels.primitives import ptx
from pallas_kernels.primitives.dynamic_refs import DynamicRef
from pallas_kernels.primitives.layouts import WARPGROUP_SIZE, Layout, Ref, vector_length
from pallas_kernels.primitives.ptx import READ, SCALAR, WRITE, Block, inline

type Index = Sequence[jax.Array | int]
type Offsets = tuple[int, ...]


def load(
    ref: Ref,
    index: Index,
    shape: tuple[int, ...],
    layout: Layout,
    *,
    broadcast: bool = False,
    rows: jax.Array | None = None,
    evict_first: bool = False,
) -> jax.Array:
    """Block number `index` of `ref`, cut into blocks of `shape`, with zeros beyond the edge.

    With `broadcast`, an axis of `ref` of size 1 repeats without end, and is still read only once.
    With `rows`, only so many of a matrix block's first rows are read, and the rest are zeros too.
    """
    repeated = [broadcast and size == 1 for size in ref.shape]
    index = [0 if repeats else i for i, repeats in zip(index, repeated, strict=True)]
    if target.current().interpreted:
        if isinstance(ref, DynamicRef):
            return ref.switch(lambda chosen: load(chosen, index, shape, layout, broadcast=broadcast))
        distinct = tuple(1 if repeats else extent for extent, repeats in zip(shape, repeated, strict=True))
        block = jnp.zeros(distinct, ref.dtype)
        for applies, window, inside in _windows(ref.shape, index, distinct):
            padding = [(0, whole - part) for whole, part in zip(distinct, inside, strict=True)]
            block = jax.lax.cond(applies, lambda w=window, p=padding: jnp.pad(ref[w], p), lambda b=block: b)
        block = jnp.broadcast_to(block, shape)
        return block if rows is None else jnp.where(jnp.indices(shape)[0] < rows, block, 0)

    kind, operand = (SCALAR, ref.pointer) if isinstance(ref, DynamicRef) else (READ, ref)

    @inline(kind, SCALAR, SCALAR, returns=ptx.array(shape, ref.dtype, layout))
    def read(given: Any, index: Sequence[ir.Value], rows: ir.Value | None) -> Iterator[ir.Value]:
        width, locate = addressing(ref, given, index, shape, layout, repeated, rows)
        kind, hint = ptx.vector_type(width, ref.dtype), ptx.EVICT_FIRST * evict_first
        fetch = functools.cache(lambda at: ptx.load(kind, *locate(at), hint))
        for pieces in pieces_of(shape, layout, width):
            distinct = (tuple(np.where(repeated, 0, at).tolist()) for at in pieces)
            yield mgpu.utils.vector_concat(list(map(fetch, distinct)))

    return read(operand, [*map(jnp.int32, index)], rows)


def store(ref: Ref, index: Index, block: jax.Array, layout: Layout) -> None:
    """Writes `block` as block number `index` of `ref`, dropping what falls beyond the edge."""
    if target.current().interpreted:
        if isinstance(ref, DynamicRef):
            return ref.switch(lambda chosen: store(chosen, index, block, layout))
        for applies, window, inside in _windows(ref.shape, index, block.shape):
            pl.when(applies)(lambda w=window, n=inside: ref.__setitem__(w, block[tuple(map(slice, n))]))
        return None

    kind, operand = (SCALAR, ref.pointer) if isinstance(ref, DynamicRef) else (WRITE, ref)

    @inline(kind, layout, SCALAR)
    def write(given: Any, value: Block, index: Sequence[ir.Value]) -> None:
        width, locate = addressing(ref, given, index, value.shape, layout)
        for register, pieces in zip(value.registers.flat, pieces_of(value.shape, layout, width), strict=True):
            for i, at in enumerate(pieces):
                if at[-1] < ref.shape[-1]:
                    piece = mgpu.utils.vector_slice(register, slice(i * width, (i + 1) * width))
                    ptx.store(piece, *locate(at))

    return write(operand, plgpu.layout_cast(block, layout), [*map(jnp.int32, index)])


def prefetch(ref: Ref, index: Index, shape: tuple[int, ...], layout: Layout) -> None:
    """Prefetches into the L2 cache what `load` would read. Each thread issues its own vectors."""
    if target.current().interpreted:
        return

    @inline(READ, SCALAR)
    def start(memref: ir.Value, index: Any) -> None:
        for address, inside in vectors(ref, memref, index, shape, layout):
            ptx.asm("@$1 prefetch.global.L2 [$0];", "l,b", address, inside)

    start(ref, list(index))


def vectors(
    ref: Ref, memref: ir.Value, index: Sequence[ir.Value], shape: Sequence[int], layout: Layout
) -> list[tuple[ir.Value, ir.Value]]:
    """For inline code: the address of each of a thread's vectors in a block, and whether it is inside."""
    _, locate = addressing(ref, memref, index, shape, layout)
    return [locate(at) for (at,) in pieces_of(shape, layout, _vector_length(layout))]


def _windows(
    sizes: Sequence[int], index: Index, shape: Sequence[int]
) -> Iterator[tuple[Any, Any, tuple[int, ...]]]:
    """Each static shape that the inside of a block can have: when it does, the slice, and that shape."""
    cases = []
    for size, i, extent in zip(sizes, index, shape, strict=True):
        whole, rest = divmod(size, extent)
        options = [(i < whole, extent)] * (whole > 0) + [(i == whole, rest)] * (rest > 0)
        cases.append([option for option in options if option[0] is not False])  # `i` may be static.
    for case in itertools.product(*cases):
        conditions, inside = zip(*case, strict=True)
        window = tuple(pl.ds(i * extent, part) for i, extent, part in zip(index, shape, inside, strict=True))
        yield functools.reduce(jnp.logical_and, conditions), window, inside


def _vector_length(layout: Layout) -> int:
    known = layout.to_mgpu()
    return known.vector_length if isinstance(known, mgpu.TiledLayout) else known.vec_size


def pieces_of(shape: Sequence[int], layout: Layout, width: int) -> Iterator[list[Offsets]]:
    """For each register, how far each `width` of its elements lie from the thread's first element."""
    known, length = layout.to_mgpu(), _vector_length(layout)
    for register in np.ndindex(known.registers_shape(tuple(shape))):
        if isinstance(known, mgpu.TiledLayout):
            *rows, column = known.tiling.untile_indices(register)
        else:  # `WG_STRIDED`, of a flat block
            rows, column = [], register[0] * WARPGROUP_SIZE * length
        yield [(*rows, column + c) for c in range(0, length, width)]


def _alignment(ref: Ref) -> int:
    """A number that divides the start and the length of every row. The caller must align a traced start."""
    if not hasattr(ref, "transforms"):
        return ref.shape[-1]
    columns = [transform.indices[-1] for transform in ref.transforms if hasattr(transform, "indices")]
    starts = [c.start for c in columns if isinstance(c, pl.Slice) and isinstance(c.start, int)]
    return math.gcd(_alignment(ref.ref), ref.shape[-1], *starts)


def addressing(
    ref: Ref,
    given: Any,
    index: Sequence[ir.Value],
    shape: Sequence[int],
    layout: Layout,
    repeated: Sequence[bool] = (),
    rows: ir.Value | None = None,
) -> tuple[int, Callable[[Offsets], tuple[ir.Value, ir.Value]]]:
    """How many elements can move as one aligned piece, and a function for a piece's address and predicate.

    `given` is the memref of `ref`, or the `pointer` of a `DynamicRef`.
    """
    i32, i64 = ptx.integer(32), ptx.integer(64)
    if isinstance(ref, DynamicRef):
        address, *lengths = given
        first, strides = llvm.inttoptr(llvm.PointerType.get(), address), pl.strides_from_shape(ref.shape)
    else:
        first, lengths = ptx.pointer(given), []
        strides, _ = ir.MemRefType(given.type).get_strides_and_offset()
    width = vector_length([ref], _vector_length(layout), _alignment(ref))
    unit = ptx.integer(8 * ref.dtype.itemsize)  # LLVM has no 8-bit floats.

    # Everything is relative to this thread's first element, so that each piece adds only a constant.
    room = {}
    for axis, own in enumerate(next(iter(layout.to_mgpu().thread_idxs(tuple(shape))))):
        if repeated and repeated[axis]:
            continue
        size, extent, stride = ref.shape[axis], mgpu.c(shape[axis], i64), mgpu.c(strides[axis], i64)
        start = arith.muli(arith.extsi(i64, index[axis]), extent)
        start = arith.addi(start, arith.index_castui(i64, own))
        first = mgpu.utils.getelementptr(first, [arith.muli(start, stride)], unit)
        left = arith.subi(lengths[axis] if lengths else mgpu.c(size, i64), start)
        room[axis] = arith.trunci(i32, left if size < 2**31 else arith.minsi(left, extent))
        if rows is not None and not axis:
            room[0] = arith.minsi(room[0], arith.subi(rows, arith.index_castui(i32, own)))

    def locate(offsets: Offsets) -> tuple[ir.Value, ir.Value]:
        inside = mgpu.c(1, ptx.integer(1))
        for axis, left in room.items():
            inside = arith.andi(inside, arith.cmpi(arith.CmpIPredicate.slt, mgpu.c(offsets[axis], i32), left))
        return mgpu.utils.getelementptr(first, [ptx.int64(int(np.dot(offsets, strides)))], unit), inside

    return width, locate


def store_vector(window_gmem: Ref, values: jax.Array, layout: Layout) -> None:
    """`window_gmem[...] = values`, which Pallas refuses from JAX 0.12 on if a warp fills no whole sector."""
    if target.current().interpreted:
        window_gmem[...] = values
        return

    @inline(WRITE, layout)
    def write(window: ir.Value, values: Block) -> None:
        values.store_untiled(window, optimized=False)

    write(window_gmem, values)
