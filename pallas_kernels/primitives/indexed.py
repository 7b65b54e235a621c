"""Gathers and scatters at indices that are held in registers. An index out of range touches no memory.

The interpreter cannot run inline Mosaic, so there rows move one at a time, and it sees any race on them.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, vector

from pallas_kernels import target
from pallas_kernels.primitives import layouts, masked, ptx, registers
from pallas_kernels.primitives.indexing import broadcast_along, divide
from pallas_kernels.primitives.layouts import Layout, Ref
from pallas_kernels.primitives.ptx import inline

OUT_OF_RANGE = -1  # an index that is always out of range


def normalize_indices(rows: jax.Array, size: int) -> jax.Array:
    """`rows` with the negative ones counted from the end, and `size` for each that is out of range."""
    unsigned = jnp.dtype(f"u{rows.dtype.name}")  # in which a negative row is larger than any other
    bits, end = rows.astype(unsigned), unsigned.type(size)
    return jnp.minimum(jnp.minimum(bits, bits + end), end).astype(rows.dtype)


def take(ref: Ref, index: jax.Array, layout: Layout, fill: int | None) -> jax.Array:
    """`ref[index]` of a 1-D ref of integers, and `fill` outside it. `layout` has no vectors.

    With no `fill`, every index must be inside.
    """
    if target.current().interpreted:
        return ref[...].at[index].get(mode="fill", fill_value=fill, wrap_negative_indices=False)
    result = plgpu.ShapeDtypeStruct(index.shape, ref.dtype, layout)

    @inline(arg_types=(ptx.read_only(), layout), return_type=result)
    def read(_: Any, memref: ir.Value, index: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        kind = ir.VectorType.get((1,), ir.MemRefType(memref.type).element_type)
        loaded = [
            ptx.load(kind, address, mgpu.c(1, inside.type))
            if fill is None
            else arith.select(inside, ptx.load(kind, address, inside), mgpu.c(fill, kind))
            for address, inside in _row_addresses(memref, index)
        ]
        return registers.fragments(loaded, index.shape, layout, ref.dtype)

    return read(ref, index)


def put(ref: Ref, index: jax.Array, values: jax.Array, layout: Layout) -> None:
    """`ref[index] = values` of a 1-D ref. `layout` has no vectors."""
    if target.current().interpreted:
        _each_row(ref, index, values, lambda row, value: masked.store(ref, (row,), value[None], layout))
        return

    @inline(arg_types=(plgpu.RefType(), layout, layout))
    def write(_: Any, memref: ir.Value, index: mgpu.FragmentedArray, values: mgpu.FragmentedArray) -> None:
        for value, place in zip(values.registers.flat, _row_addresses(memref, index), strict=True):
            ptx.store(value, *place)

    write(ref, index, values)


@dataclasses.dataclass(frozen=True)
class Strips:
    """Cuts rows of `width` into strips, of which `threads` threads hold `vector` elements each.

    Narrow strips leave room for several groups of threads in a warpgroup. Row `r` of a block then belongs
    to group `r % groups`.
    """

    width: int
    threads: int
    vector: int

    @classmethod
    def fit(cls, width: int, dtype: Any, max_threads: int = layouts.WARPGROUP_SIZE) -> Self:
        """The widest aligned vectors of `dtype`, and the widest strips that leave the fewest threads idle."""
        length = layouts.vector_length([jax.ShapeDtypeStruct((), dtype)], width)
        vectors = width // length
        fitting = (threads for threads in (128, 64, 32) if threads <= max_threads)
        threads = min(fitting, key=lambda threads: -vectors % threads)
        return cls(width, min(threads, pl.next_power_of_2(vectors)), length)

    @property
    def columns(self) -> int:
        return self.threads * self.vector

    @property
    def count(self) -> int:
        return pl.cdiv(self.width, self.columns)

    @property
    def groups(self) -> int:
        return layouts.WARPGROUP_SIZE // self.threads

    @property
    def layout(self) -> Layout:
        return layouts.row_layout(self.threads, self.vector)

    @property
    def per_row(self) -> Layout:
        """The layout of one number for each row of a block."""
        return self.layout.reduce(1)

    def launch(self, body: Callable[..., None], blocks_of_rows: int, **options: Any) -> Any:
        """A program for each strip of each block. The grid is flat, as only its first axis may be long."""
        return target.launch(body, grid=(blocks_of_rows * self.count,), grid_names=("tile",), **options)

    def locate(self) -> tuple[jax.Array, jax.Array]:
        """The block and the strip of this program."""
        return divide(lax.axis_index("tile"), self.count)

    def iota(self, rows: int) -> jax.Array:
        return plgpu.broadcasted_iota(jnp.int32, (rows,), 0, layout=self.per_row)

    def spread(self, per_row: jax.Array) -> jax.Array:
        """A block that has each row's number in every column."""
        return broadcast_along(per_row, (len(per_row), self.columns), 0, self.layout)

    def load(self, ref: Ref, rows: jax.Array, strip: jax.Array, *, evict_first: bool = False) -> jax.Array:
        """Strip number `strip` of `ref[rows]`, with zeros outside `ref`."""
        if target.current().interpreted:
            one, layout = (1, self.columns), self.layout
            return _each_row(ref, rows, None, lambda row, _: masked.load(ref, (row, strip), one, layout)[0])
        shape, hint = (len(rows), self.columns), ptx.EVICT_FIRST * evict_first
        result = plgpu.ShapeDtypeStruct(shape, ref.dtype, self.layout)

        @inline(arg_types=(ptx.read_only(), self.per_row, ptx.SCALAR), return_type=result)
        def read(_: Any, memref: ir.Value, *index: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
            kind = ir.VectorType.get((self._access_length(ref),), ir.MemRefType(memref.type).element_type)
            loaded = [
                mgpu.utils.vector_concat([ptx.load(kind, *place, hint) for place in places])
                for places in self._addresses(ref, memref, *index)
            ]
            return registers.fragments(loaded, shape, self.layout, ref.dtype)

        return read(ref, rows, strip)

    def store(
        self, ref: Ref, rows: jax.Array, strip: jax.Array, block: jax.Array, *, evict_first: bool = False
    ) -> None:
        """Writes `block` as strip number `strip` of `ref[rows]`."""
        if target.current().interpreted:
            _each_row(ref, rows, block, lambda row, x: masked.store(ref, (row, strip), x[None], self.layout))
            return

        @inline(arg_types=(plgpu.RefType(), self.layout, self.per_row, ptx.SCALAR))
        def write(_: Any, memref: ir.Value, block: mgpu.FragmentedArray, *index: Any) -> None:
            n, hint = self._access_length(ref), ptx.EVICT_FIRST * evict_first
            for value, places in zip(block.registers.flat, self._addresses(ref, memref, *index), strict=True):
                for i, place in enumerate(places):
                    ptx.store(mgpu.utils.vector_slice(value, slice(i * n, (i + 1) * n)), *place, hint)

        write(ref, block, rows, strip)

    def _access_length(self, ref: Ref) -> int:
        """How many elements of a vector one instruction moves."""
        return layouts.vector_length([ref], self.vector)

    def _addresses(
        self, ref: Ref, memref: ir.Value, rows: mgpu.FragmentedArray, strip: mgpu.FragmentedArray
    ) -> Iterator[list[tuple[ir.Value, ir.Value]]]:
        """Where the pieces of this thread's vector lie in each of its rows, and whether they are inside."""
        i64, element = ir.IntegerType.get_signless(64), ir.MemRefType(memref.type).element_type
        _, own = next(self.layout.to_mgpu().thread_idxs((self.groups, self.columns)))
        start = arith.muli(arith.extui(i64, strip.registers.item()), mgpu.c(self.columns, i64))
        column = arith.addi(start, arith.index_castui(i64, own))
        within_width = arith.cmpi(arith.CmpIPredicate.ult, column, mgpu.c(self.width, i64))
        for address, exists in _row_addresses(memref, rows, column):
            inside = arith.andi(exists, within_width)
            offsets = range(0, self.vector, self._access_length(ref))
            yield [(mgpu.utils.getelementptr(address, [offset], element), inside) for offset in offsets]


def _each_row(ref: Ref, rows: jax.Array, values: jax.Array | None, access: Callable[..., Any]) -> Any:
    """Maps `access(row, value)` over the rows, with the negative ones moved beyond the edge."""
    return lax.map(lambda pair: access(*pair), (jnp.where(rows < 0, ref.shape[0], rows), values))


def _row_addresses(
    memref: ir.Value, rows: mgpu.FragmentedArray, column: ir.Value | None = None
) -> Iterator[tuple[ir.Value, ir.Value]]:
    """The address of `column` in each of this thread's `rows`, and whether that row exists."""
    kind, i64 = ir.MemRefType(memref.type), ir.IntegerType.get_signless(64)
    first = mgpu.utils.memref_ptr(memref)
    if column is not None:
        first = mgpu.utils.getelementptr(first, [column], kind.element_type)
    for register in rows.registers.flat:
        row = vector.extract(register, [], [0])
        offset = arith.muli(arith.extui(i64, row), mgpu.c(math.prod(kind.shape[1:]), i64))
        exists = arith.cmpi(arith.CmpIPredicate.ult, row, mgpu.c(kind.shape[0], row.type))
        yield mgpu.utils.getelementptr(first, [offset], kind.element_type), exists


def gather(
    ref: Ref,
    shape: tuple[int, ...],
    layout: Layout,
    index_map: Callable[..., Any],
    *scalars: jax.Array,
    broadcast_axis: int | None = None,
) -> jax.Array:
    """`ref[index_map(*index, *scalars)]` for each index of `shape`, with zeros beyond the matrix's edges.

    A thread's vector must map to adjacent elements, in whole vectors of a row. If `index_map` ignores
    `broadcast_axis`, a thread loads only once along it. Offsets are 32 bits wide, so `ref` must be small.
    """
    if target.current().interpreted:
        return ref[...].at[index_map(*jnp.indices(shape), *scalars)].get(mode="fill", fill_value=0)
    (rows, columns), kind = ref.shape, plgpu.ShapeDtypeStruct(shape, ref.dtype, layout)

    @ptx.inline(arg_types=(ptx.read_only(), *[ptx.SCALAR] * len(scalars)), return_type=kind)
    def read(_: Any, memref: ir.Value, *scalars: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        element, tiled = ir.MemRefType(memref.type).element_type, layout.to_mgpu()
        thread = next(iter(tiled.thread_idxs(shape)))
        own = [arith.index_castui(ir.IntegerType.get_signless(32), i) for i in thread]
        piece = ir.VectorType.get((min(tiled.vector_length, 16 // ref.dtype.itemsize),), element)

        def unsigned(value: Any) -> mgpu.FragmentedArray:
            return registers.scalar(value, jnp.uint32)

        @functools.cache
        def load(*offsets: int) -> ir.Value:
            index = (unsigned(i) + offset for i, offset in zip(own, offsets, strict=True))
            row, column = index_map(*index, *(unsigned(each.registers.item()) for each in scalars))
            inside, at = ((row < rows) & (column < columns)).registers.item(), row * columns + column
            first = mgpu.utils.getelementptr(mgpu.utils.memref_ptr(memref), [at.registers.item()], element)
            starts = range(0, tiled.vector_length, piece.shape[0])
            return mgpu.utils.vector_concat(
                [ptx.load(piece, mgpu.utils.getelementptr(first, [i], element), inside) for i in starts]
            )

        return registers.assemble(
            shape, layout, lambda *at: load(*(i * (axis != broadcast_axis) for axis, i in enumerate(at)))
        )

    return read(ref, *scalars)
