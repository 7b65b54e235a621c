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
from typing import Any, NamedTuple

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
from pallas_kernels.primitives.layouts import Layout, Ref
from pallas_kernels.primitives.ptx import inline

type Index = Sequence[jax.Array | int]
type Offsets = tuple[int, ...]


class Located(NamedTuple):
    """Stands for a whole array's ref in `load` and `store`. A kernel can choose its `address` as it runs."""

    address: jax.Array
    shape: tuple[int, ...]
    dtype: jnp.dtype


def _operand(ref: Ref, kind: plgpu.RefType) -> tuple[Any, Any]:
    """The type under which inline code takes `ref`, and what it is given."""
    return (ptx.SCALAR, ref.address) if isinstance(ref, Located) else (kind, ref)


def _memref(ref: Ref, given: Any) -> ir.Value:
    if not isinstance(ref, Located):
        return given
    kind = ir.MemRefType.get(ref.shape, mgpu.utils.dtype_to_ir_type(ref.dtype))
    return mgpu.utils.ptr_as_memref(llvm.inttoptr(llvm.PointerType.get(), given.registers.item()), kind)


def load(
    ref: Ref, index: Index, shape: tuple[int, ...], layout: Layout, *, broadcast: bool = False
) -> jax.Array:
    """Block number `index` of `ref`, cut into blocks of `shape`, with zeros beyond the edge.

    With `broadcast`, an axis of `ref` of size 1 repeats without end, and is still read only once.
    """
    repeated = [broadcast and size == 1 for size in ref.shape]
    index = [0 if repeats else i for i, repeats in zip(index, repeated, strict=True)]
    if target.current().interpreted:
        distinct = tuple(1 if repeats else extent for extent, repeats in zip(shape, repeated, strict=True))
        block = jnp.zeros(distinct, ref.dtype)
        for applies, window, inside in _windows(ref.shape, index, distinct):
            padding = [(0, whole - part) for whole, part in zip(distinct, inside, strict=True)]
            block = jax.lax.cond(applies, lambda w=window, p=padding: jnp.pad(ref[w], p), lambda b=block: b)
        return jnp.broadcast_to(block, shape)

    kind, operand = _operand(ref, ptx.read_only())

    @inline(arg_types=(kind, *_scalars(index)), return_type=plgpu.ShapeDtypeStruct(shape, ref.dtype, layout))
    def read(_: Any, given: Any, *index: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        memref = _memref(ref, given)
        tiled, element = layout.to_mgpu(), ir.MemRefType(memref.type).element_type
        width, locate = _addressing(ref, memref, index, shape, tiled, repeated)
        fetch = functools.cache(lambda at: ptx.load(ir.VectorType.get((width,), element), *locate(at)))
        registers = np.empty(tiled.registers_shape(shape), object)
        for register, pieces in _pieces(shape, tiled, width):
            sources = (tuple(np.where(repeated, 0, at).tolist()) for at in pieces)
            registers[register] = mgpu.utils.vector_concat(list(map(fetch, sources)))
        return mgpu.FragmentedArray(
            _registers=registers, _layout=tiled, _is_signed=mgpu.utils.is_signed(ref.dtype)
        )

    return read(operand, *map(jnp.int32, index))


def store(ref: Ref, index: Index, block: jax.Array, layout: Layout) -> None:
    """Writes `block` as block number `index` of `ref`, dropping what falls beyond the edge."""
    if target.current().interpreted:
        for applies, window, inside in _windows(ref.shape, index, block.shape):
            pl.when(applies)(_assignment(ref, window, block[tuple(map(slice, inside))]))
        return

    kind, operand = _operand(ref, plgpu.RefType())

    @inline(arg_types=(kind, layout, *_scalars(index)))
    def write(_: Any, given: Any, value: mgpu.FragmentedArray, *index: mgpu.FragmentedArray) -> None:
        memref = _memref(ref, given)
        width, locate = _addressing(ref, memref, index, value.shape, layout.to_mgpu(), [False] * len(index))
        for register, pieces in _pieces(value.shape, layout.to_mgpu(), width):
            for i, at in enumerate(pieces):
                piece = mgpu.utils.vector_slice(value.registers[register], slice(i * width, (i + 1) * width))
                ptx.store(piece, *locate(at))

    write(operand, plgpu.layout_cast(block, layout), *map(jnp.int32, index))


def vectors(
    ref: Ref, memref: ir.Value, index: Sequence[mgpu.FragmentedArray], shape: Sequence[int], layout: Layout
) -> list[tuple[ir.Value, ir.Value]]:
    """For inline code: the address of each of a thread's vectors in a block, and whether it is inside."""
    tiled = layout.to_mgpu()
    _, locate = _addressing(ref, memref, index, shape, tiled, [False] * len(index))
    return [locate(at) for _, (at,) in _pieces(shape, tiled, tiled.vector_length)]


def _scalars(index: Index) -> list[Layout]:
    return [ptx.SCALAR] * len(index)


def _assignment(ref: Ref, window: Any, value: jax.Array) -> Callable[[], None]:
    return lambda: ref.__setitem__(window, value)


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


def _pieces(
    shape: Sequence[int], layout: mgpu.TiledLayout, width: int
) -> Iterator[tuple[Offsets, list[Offsets]]]:
    """Each register, and how far each `width` of its elements lie from the thread's first element."""
    for register in np.ndindex(layout.registers_shape(tuple(shape))):
        *rows, column = layout.tiling.untile_indices(register)
        yield register, [(*rows, column + c) for c in range(0, layout.vector_length, width)]


def _alignment(ref: Ref) -> int:
    """A number that divides the start and the length of every row. A traced start is the caller's care."""
    if not hasattr(ref, "transforms"):
        return ref.shape[-1]
    columns = [transform.indices[-1] for transform in ref.transforms if hasattr(transform, "indices")]
    starts = [c.start for c in columns if isinstance(c, pl.Slice) and isinstance(c.start, int)]
    return math.gcd(_alignment(ref.ref), ref.shape[-1], *starts)


def _addressing(
    ref: Ref,
    memref: ir.Value,
    index: Sequence[mgpu.FragmentedArray],
    shape: Sequence[int],
    layout: mgpu.TiledLayout,
    repeated: Sequence[bool],
) -> tuple[int, Callable[[Offsets], tuple[ir.Value, ir.Value]]]:
    """How many elements can move as one aligned piece, and a function for a piece's address and predicate."""
    kind = ir.MemRefType(memref.type)
    strides, _ = kind.get_strides_and_offset()
    widest = 128 // mgpu.bitwidth(kind.element_type)
    width = math.gcd(layout.vector_length, widest, _alignment(ref))
    i32, i64 = ir.IntegerType.get_signless(32), ir.IntegerType.get_signless(64)

    unit = ir.IntegerType.get_signless(mgpu.bitwidth(kind.element_type))  # LLVM has no 8-bit floats.

    # Everything is relative to this thread's first element, so that each piece adds only a constant.
    first, room = mgpu.utils.memref_ptr(memref), {}
    for axis, own in enumerate(next(iter(layout.thread_idxs(tuple(shape))))):
        if repeated[axis]:
            continue
        size, extent, stride = kind.shape[axis], mgpu.c(shape[axis], i64), mgpu.c(strides[axis], i64)
        start = arith.muli(arith.extsi(i64, index[axis].registers.item()), extent)
        start = arith.addi(start, arith.index_castui(i64, own))
        first = mgpu.utils.getelementptr(first, [arith.muli(start, stride)], unit)
        left = arith.subi(mgpu.c(size, i64), start)
        room[axis] = arith.trunci(i32, left if size < 2**31 else arith.minsi(left, extent))

    def locate(offsets: Offsets) -> tuple[ir.Value, ir.Value]:
        inside = mgpu.c(1, ir.IntegerType.get_signless(1))
        for axis, left in room.items():
            inside = arith.andi(inside, arith.cmpi(arith.CmpIPredicate.slt, mgpu.c(offsets[axis], i32), left))
        distance = mgpu.c(int(np.dot(offsets, strides)), i64)
        return mgpu.utils.getelementptr(first, [distance], unit), inside

    return width, locate
