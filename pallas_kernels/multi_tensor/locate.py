"""Finds, loads and stores the block of a many-leaved kernel that a grid position stands for.

The leaves' blocks are numbered end to end. A binary search over those numbers ends in the leaf's base
addresses, so a kernel's body is emitted once however many leaves it has. Accesses are predicated, and
addresses 64 bits wide. The interpreter has no addresses, so there each access switches between the refs.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, scf

from pallas_kernels import target
from pallas_kernels.primitives import masked, ptx
from pallas_kernels.primitives.indexing import divide, repeat
from pallas_kernels.primitives.layouts import WARPGROUP_SIZE, Layout, Ref


class Tiling(NamedTuple):
    """Blocks of `size` elements, `vector` adjacent ones to a thread. `vector` divides every leaf's size."""

    size: int
    vector: int

    @property
    def layout(self) -> Layout:
        return plgpu.Layout.WG_STRIDED((self.size,), vec_size=self.vector)

    def starts(self, sizes: Sequence[int]) -> list[int]:
        """The number of each leaf's first block, and then the number of blocks in all."""
        return [0, *itertools.accumulate(pl.cdiv(size, self.size) for size in sizes)]


class Block(NamedTuple):
    """Block `number` of leaf `leaf`. `load` and `store` take the position of one of the leaf's arrays.

    Past the end of the leaf, a load gives zeros and a store does nothing.
    """

    leaf: jax.Array
    number: jax.Array
    load: Callable[[int], jax.Array]
    store: Callable[[int, jax.Array], None]


def find(leaves: Sequence[Sequence[Ref]], index: jax.Array, tiling: Tiling, *, written: int) -> Block:
    """Block `index` among all the leaves'. Of a leaf's flat arrays, the first `written` may be stored to."""
    starts = tiling.starts([refs[0].shape[0] for refs in leaves])[:-1]
    if target.current().interpreted:
        return _by_switch(leaves, starts, index, tiling)
    return _by_address(leaves, starts, index, tiling, written)


@dataclasses.dataclass(frozen=True)
class _InRows:
    """A flat ref as a matrix, for the interpreter, which cannot reshape one."""

    ref: Ref
    shape: tuple[int, ...]

    @property
    def dtype(self) -> jnp.dtype:
        return self.ref.dtype

    def _row(self, window: Sequence[Any], i: jax.Array) -> Any:
        return pl.ds((window[0].start + i) * self.shape[1] + window[1].start, window[1].size)

    def __getitem__(self, window: Sequence[Any]) -> jax.Array:
        blank = jnp.zeros([side.size for side in window], self.dtype)
        return repeat(0, window[0].size, lambda i, x: x.at[i].set(self.ref[self._row(window, i)]), blank)

    def __setitem__(self, window: Sequence[Any], block: jax.Array) -> None:
        repeat(0, window[0].size, lambda i, _: self.ref.__setitem__(self._row(window, i), block[i]), None)


def on_leaf[T](
    body: Callable[[jax.Array, jax.Array, Sequence[Ref]], T],
    leaves: Sequence[Sequence[Ref]],
    shapes: Sequence[tuple[int, ...]],
    index: jax.Array,
    each: int,
    *,
    written: int,
) -> T:
    """`body(leaf, number, refs)` for position `index`, where `each` belong to each of some like leaves.

    The refs are the leaf's arrays in these `shapes`, for `blocks.load` and `blocks.store` alone.
    """
    if target.current().interpreted:
        views = [
            [r if r.shape == s else _InRows(r, s) for r, s in zip(refs, shapes, strict=True)]
            for refs in leaves
        ]
        leaf, number = divide(index, each)
        return lax.switch(leaf, [functools.partial(body, leaf, number, refs) for refs in views])
    leaf, number, _, *addresses = _located(leaves, range(0, len(leaves) * each, each), index, 0, written)
    return body(leaf, number, [*map(masked.Located, addresses, shapes, (ref.dtype for ref in leaves[0]))])


def _by_switch(leaves: Sequence[Sequence[Ref]], starts: list[int], index: jax.Array, tiling: Tiling) -> Block:
    leaf, start = jnp.int32(0), jnp.int32(0)
    for i, first in enumerate(starts):
        leaf, start = jnp.where(index >= first, i, leaf), jnp.where(index >= first, first, start)

    def switch(access: Callable[..., Any], column: int, what: Any) -> Any:
        where = (index - start,)
        return lax.switch(leaf, [functools.partial(access, r[column], where, what, None) for r in leaves])

    return Block(
        leaf,
        index - start,
        lambda column: switch(masked.load, column, (tiling.size,)),
        lambda column, value: switch(masked.store, column, value),
    )


def _located(
    leaves: Sequence[Sequence[Ref]], starts: Sequence[int], index: jax.Array, size: int, written: int
) -> Sequence[jax.Array]:
    """What `_locate` finds."""
    scalars = [np.dtype(np.int32)] * 3 + [np.dtype(np.int64)] * len(leaves[0])
    ref_types = [plgpu.RefType()] * written + [ptx.read_only()] * (len(leaves[0]) - written)

    @ptx.inline(
        arg_types=(ptx.SCALAR, [ref_types] * len(leaves)),
        return_type=[plgpu.ShapeDtypeStruct((), dtype, ptx.SCALAR) for dtype in scalars],
    )
    def locate(_: Any, index: mgpu.FragmentedArray, memrefs: Sequence[Sequence[ir.Value]]) -> Any:
        found = _locate(memrefs, starts, index.registers.item(), size)
        return [mgpu.FragmentedArray.splat(value, (), is_signed=True) for value in found]

    return locate(index, [list(refs) for refs in leaves])


def _by_address(
    leaves: Sequence[Sequence[Ref]], starts: list[int], index: jax.Array, tiling: Tiling, written: int
) -> Block:
    dtypes, layout = [ref.dtype for ref in leaves[0]], tiling.layout
    leaf, number, room, *addresses = _located(leaves, starts, index, tiling.size, written)

    def load(column: int) -> jax.Array:
        dtype = dtypes[column]

        @ptx.inline(
            arg_types=(ptx.SCALAR, ptx.SCALAR),
            return_type=plgpu.ShapeDtypeStruct((tiling.size,), dtype, layout),
        )
        def read(_: Any, *where: Any) -> mgpu.FragmentedArray:
            kind = ir.VectorType.get((tiling.vector,), mgpu.utils.dtype_to_ir_type(dtype))
            registers = np.empty(tiling.size // (WARPGROUP_SIZE * tiling.vector), object)
            registers[:] = [ptx.load(kind, *access) for access in _accesses(kind, tiling, *where)]
            return mgpu.FragmentedArray(_registers=registers, _layout=layout.to_mgpu(), _is_signed=None)

        return read(addresses[column], room)

    def store(column: int, value: jax.Array) -> None:
        @ptx.inline(arg_types=(layout, ptx.SCALAR, ptx.SCALAR))
        def write(_: Any, value: mgpu.FragmentedArray, *where: Any) -> None:
            accesses = _accesses(value.registers[0].type, tiling, *where)
            for register, access in zip(value.registers, accesses, strict=True):
                ptx.store(register, *access)

        write(value, addresses[column], room)

    return Block(leaf, number, load, store)


def _locate(leaves: Sequence[Sequence[ir.Value]], starts: Sequence[int], index: ir.Value, size: int) -> Any:
    """Block `index`'s leaf, its number there, how many elements it has, and its address in each array."""
    i32, i64 = ir.IntegerType.get_signless(32), ir.IntegerType.get_signless(64)
    kinds = [ir.MemRefType(memref.type) for memref in leaves[0]]

    def search(low: int, high: int) -> Sequence[ir.Value]:
        if high - low == 1:
            # Without a statement of its own in each branch, LLVM reads all the addresses and selects one.
            ptx.statement(f"// leaf {low}")
            length = math.prod(ir.MemRefType(leaves[low][0].type).shape)
            bases = [llvm.ptrtoint(i64, mgpu.utils.memref_ptr(memref)) for memref in leaves[low]]
            return [mgpu.c(low, i32), mgpu.c(starts[low], i32), mgpu.c(length, i64), *bases]
        middle = (low + high) // 2
        before = arith.cmpi(arith.CmpIPredicate.slt, index, mgpu.c(starts[middle], i32))
        branch = scf.IfOp(before, [i32, i32, i64] + [i64] * len(kinds), has_else=True)
        for side, bounds in zip(branch.regions, [(low, middle), (middle, high)], strict=True):
            with ir.InsertionPoint(side.blocks[0]):
                scf.yield_(search(*bounds))
        return list(branch.results)

    leaf, start, length, *bases = search(0, len(leaves))
    number = arith.subi(index, start)
    offset = arith.muli(arith.extui(i64, number), mgpu.c(size, i64))
    room = arith.trunci(i32, arith.minsi(arith.subi(length, offset), mgpu.c(size, i64)))
    widths = [mgpu.c(mgpu.bytewidth(kind.element_type), i64) for kind in kinds]
    addresses = [
        arith.addi(base, arith.muli(offset, width)) for base, width in zip(bases, widths, strict=True)
    ]
    return leaf, number, room, *addresses


def _accesses(
    kind: ir.VectorType, tiling: Tiling, address: mgpu.FragmentedArray, room: mgpu.FragmentedArray
) -> Iterator[tuple[ir.Value, ir.Value]]:
    """The address of each of this thread's vectors, and whether it lies inside the leaf."""
    i32 = ir.IntegerType.get_signless(32)
    own = arith.muli(mgpu.thread_idx(), mgpu.c(tiling.vector, i32))
    base = llvm.inttoptr(llvm.PointerType.get(), address.registers.item())
    first = mgpu.utils.getelementptr(base, [own], kind.element_type)
    left = arith.subi(room.registers.item(), own)
    for offset in range(0, tiling.size, WARPGROUP_SIZE * tiling.vector):
        inside = arith.cmpi(arith.CmpIPredicate.slt, mgpu.c(offset, i32), left)
        yield mgpu.utils.getelementptr(first, [offset], kind.element_type), inside
