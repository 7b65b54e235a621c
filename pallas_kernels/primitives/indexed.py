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
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith

from pallas_kernels import target
from pallas_kernels.primitives import layouts, masked, ptx
from pallas_kernels.primitives.indexing import broadcast_along, divide, iota
from pallas_kernels.primitives.layouts import Layout, Ref
from pallas_kernels.primitives.ptx import READ, SCALAR, WRITE, Block, inline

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

    @inline(READ, layout, returns=ptx.array(index.shape, ref.dtype, layout))
    def read(memref: ir.Value, index: Block) -> Iterator[ir.Value]:
        kind = ptx.vector_type(1, ref.dtype)
        for address, inside in _row_addresses(memref, index):
            if fill is None:
                yield ptx.load(kind, address, mgpu.c(1, inside.type))
            else:
                yield arith.select(inside, ptx.load(kind, address, inside), mgpu.c(fill, kind))

    return read(ref, index)


def put(ref: Ref, index: jax.Array, values: jax.Array, layout: Layout) -> None:
    """`ref[index] = values` of a 1-D ref. `layout` has no vectors."""
    if target.current().interpreted:
        _each_row(ref, index, values, lambda row, value: masked.store(ref, (row,), value[None], layout))
        return

    @inline(WRITE, layout, layout)
    def write(memref: ir.Value, index: Block, values: Block) -> None:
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
        return iota((rows,), 0, self.per_row)

    def spread(self, per_row: jax.Array) -> jax.Array:
        """A block that has each row's number in every column."""
        return broadcast_along(per_row, (len(per_row), self.columns), 0, self.layout)

    def load(self, ref: Ref, rows: jax.Array, strip: jax.Array, *, evict_first: bool = False) -> jax.Array:
        """Strip number `strip` of `ref[rows]`, with zeros outside `ref`."""
        if target.current().interpreted:
            one, layout = (1, self.columns), self.layout
            return _each_row(ref, rows, None, lambda row, _: masked.load(ref, (row, strip), one, layout)[0])

        @inline(
            READ, self.per_row, SCALAR, returns=ptx.array((len(rows), self.columns), ref.dtype, self.layout)
        )
        def read(memref: ir.Value, rows: Block, strip: ir.Value) -> Iterator[ir.Value]:
            for place in self._addresses(memref, rows, strip):
                yield _load_vector(self.vector, ref.dtype, *place, ptx.EVICT_FIRST * evict_first)

        return read(ref, rows, strip)

    def store(
        self, ref: Ref, rows: jax.Array, strip: jax.Array, block: jax.Array, *, evict_first: bool = False
    ) -> None:
        """Writes `block` as strip number `strip` of `ref[rows]`."""
        if target.current().interpreted:
            _each_row(ref, rows, block, lambda row, x: masked.store(ref, (row, strip), x[None], self.layout))
            return

        @inline(WRITE, self.layout, self.per_row, SCALAR)
        def write(memref: ir.Value, block: Block, rows: Block, strip: ir.Value) -> None:
            for value, place in zip(block.registers.flat, self._addresses(memref, rows, strip), strict=True):
                _store_vector(value, *place, ptx.EVICT_FIRST * evict_first)

        write(ref, block, rows, strip)

    def _addresses(
        self, memref: ir.Value, rows: Block, strip: ir.Value
    ) -> Iterator[tuple[ir.Value, ir.Value]]:
        """Where this thread's vector lies in each of its rows, and whether it is inside."""
        _, own = next(self.layout.to_mgpu().thread_idxs((self.groups, self.columns)))
        start = arith.muli(arith.extui(ptx.integer(64), strip), ptx.int64(self.columns))
        column = arith.addi(start, arith.index_castui(start.type, own))
        within_width = arith.cmpi(arith.CmpIPredicate.ult, column, ptx.int64(self.width))
        for address, exists in _row_addresses(memref, rows, column):
            yield address, arith.andi(exists, within_width)


def _load_vector(length: int, dtype: Any, address: ir.Value, inside: ir.Value, hint: str = "") -> ir.Value:
    """`ptx.load` of a vector of any length, 16 bytes at a time."""
    step = min(length, 16 // dtype.itemsize)
    piece = ptx.vector_type(step, dtype)
    starts = (mgpu.utils.getelementptr(address, [i], piece.element_type) for i in range(0, length, step))
    return mgpu.utils.vector_concat([ptx.load(piece, start, inside, hint) for start in starts])


def _store_vector(value: ir.Value, address: ir.Value, inside: ir.Value, hint: str) -> None:
    kind = ir.VectorType(value.type)
    step = 16 // mgpu.bytewidth(kind.element_type)
    for i in range(0, kind.shape[0], step):
        start = mgpu.utils.getelementptr(address, [i], kind.element_type)
        ptx.store(mgpu.utils.vector_slice(value, slice(i, i + step)), start, inside, hint)


def _each_row(ref: Ref, rows: jax.Array, values: jax.Array | None, access: Callable[..., Any]) -> Any:
    """Maps `access(row, value)` over the rows, with the negative ones moved beyond the edge."""
    return lax.map(lambda pair: access(*pair), (jnp.where(rows < 0, ref.shape[0], rows), values))


def _row_addresses(
    memref: ir.Value, rows: Block, column: ir.Value | None = None
) -> Iterator[tuple[ir.Value, ir.Value]]:
    """The address of `column` in each of this thread's `rows`, and whether that row exists."""
    kind, first = ir.MemRefType(memref.type), ptx.pointer(memref, column)
    for row in ptx.elements(*rows.registers.flat):
        offset = arith.muli(arith.extui(ptx.integer(64), row), ptx.int64(math.prod(kind.shape[1:])))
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
    rows, columns = ref.shape

    @inline(READ, SCALAR, returns=ptx.array(shape, ref.dtype, layout))
    def read(memref: ir.Value, scalars: tuple[ir.Value, ...]) -> Callable[..., ir.Value]:
        tiled = layout.to_mgpu()
        unsigned = functools.partial(mgpu.FragmentedArray.splat, shape=(), is_signed=False)
        own = [arith.index_castui(ptx.integer(32), i) for i in next(iter(tiled.thread_idxs(shape)))]

        @functools.cache
        def load(*offsets: int) -> ir.Value:
            index = (unsigned(i) + offset for i, offset in zip(own, offsets, strict=True))
            row, column = index_map(*index, *map(unsigned, scalars))
            inside = ((row < rows) & (column < columns)).registers.item()
            first = ptx.pointer(memref, (row * columns + column).registers.item())
            return _load_vector(tiled.vector_length, ref.dtype, first, inside)

        return lambda *at: load(*(i * (axis != broadcast_axis) for axis, i in enumerate(at)))

    return read(ref, scalars)
