"""Reads operands of `warp_core.multiply` from shared memory, each warp its own 64 inputs of a slab.

`ldmatrix` gives a thread two adjacent inputs of every eight, so these are in `warp_core.IN_ORDER`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.typing import DTypeLike
from jaxlib.mlir.dialects import arith, llvm

from pallas_kernels import target
from pallas_kernels.formulas import int_packing
from pallas_kernels.formulas.int_packing import QUANT_BLOCK
from pallas_kernels.primitives import dequantize, layouts, mma_sync, ptx, registers, wgmma
from pallas_kernels.primitives.layouts import WARPS, Ref
from pallas_kernels.primitives.mma_sync import IN_ORDER, K_CHUNK, SUMS
from pallas_kernels.primitives.wgmma import PANEL_BYTES

type Field = tuple[int, int, int]


def _offset(*fields: Field) -> ir.Value:
    """The sum over fields of the thread's number, each given by its lowest bit, its bits and its worth."""
    thread, total = mgpu.utils.thread_idx(), ptx.int32(0)
    for low, bits, worth in fields:
        field = arith.andi(arith.shrui(thread, ptx.int32(low)), ptx.int32(2**bits - 1))
        total = arith.addi(total, arith.muli(field, ptx.int32(worth)))
    return total


def _swizzled(offset: ir.Value, span: int) -> ir.Value:
    """Where TMA put a byte of an array whose rows are `span` bytes."""
    return arith.xori(offset, arith.andi(arith.shrui(offset, ptx.int32(3)), ptx.int32(span - 16)))


def _matrices(memref: ir.Value, own: ir.Value, further: int = 0, transposed: bool = False) -> list[ir.Value]:
    start = ptx.shared_address(memref)
    return ptx.load_matrices(arith.addi(arith.addi(start, own), ptx.int32(further)), transposed=transposed)


def _operand(
    refs: Sequence[Ref], transforms: tuple[Any, ...], rows: int, dtype: DTypeLike, words: Callable[..., Any]
) -> jax.Array:
    """`[rows, SLAB]`, where `words(*memrefs)` is a function from a row and a column to a 32-bit word."""
    kind = plgpu.ShapeDtypeStruct((rows, K_CHUNK), jnp.dtype(dtype), IN_ORDER)

    @ptx.inline(arg_types=(ptx.read_only(transforms),) * len(refs), return_type=kind)
    def read(_: Any, *memrefs: ir.Value) -> mgpu.FragmentedArray:
        word = words(*memrefs)
        return registers.assemble(kind.shape, IN_ORDER, lambda *at: registers.from_words([word(*at)], dtype))

    return read(*refs)


def repeated_row(row_smem: Ref, rows: int) -> jax.Array:
    """From `[WARPS, 64]`."""
    if target.current().interpreted:
        return jnp.broadcast_to(row_smem[...].reshape(1, K_CHUNK), (rows, K_CHUNK))

    def words(memref: ir.Value) -> Any:
        halves = [_matrices(memref, _offset((3, 2, 16), (5, 2, PANEL_BYTES)), 64 * i) for i in (0, 1)]
        return lambda _, k: halves[k // 32][k // 8 % 4]

    return _operand([row_smem], (), rows, row_smem.dtype, words)


def along_k(panels_smem: Ref, *, weights: bool) -> jax.Array:
    """From swizzled panels `[WARPS, rows, 64]`. An instruction loads words that a product takes together."""
    rows = panels_smem.shape[1]
    if target.current().interpreted:
        return jnp.concatenate(panels_smem[...], axis=1)
    high, deep = (16, 16) if weights else (8, 32)
    lanes = [(0, 4, PANEL_BYTES), (4, 1, 16)] if weights else [(0, 3, PANEL_BYTES), (3, 2, 16)]

    def words(memref: ir.Value) -> Any:
        own = _swizzled(_offset(*lanes, (5, 2, rows * PANEL_BYTES)), PANEL_BYTES)
        load = functools.cache(
            lambda i, j: _matrices(memref, arith.xori(own, ptx.int32(2 * deep * j)), i * high * PANEL_BYTES)
        )
        return lambda row, k: load(row // high, k // deep)[(k % deep * high // 8 + row % high) // 8]

    return _operand([panels_smem], wgmma.SWIZZLED, rows, panels_smem.dtype, words)


def along_n(w_smem: Ref, swizzle: tuple[Any, ...]) -> jax.Array:
    """The transpose of `[SLAB, outputs]`, swizzled over the length of its rows."""
    if target.current().interpreted:
        return w_smem[...].T
    span = 2 * w_smem.shape[1]

    def words(memref: ir.Value) -> Any:
        own = _swizzled(_offset((0, 3, span), (3, 1, 16), (4, 1, 8 * span), (5, 2, QUANT_BLOCK * span)), span)
        load = functools.cache(
            lambda i, j: _matrices(memref, arith.xori(own, ptx.int32(32 * i)), 16 * j * span, transposed=True)
        )
        return lambda n, k: load(n // 16, k // 16)[k // 8 % 2 * 2 + n // 8 % 2]

    return _operand([w_smem], swizzle, w_smem.shape[1], w_smem.dtype, words)


def integers(planes_smem: Sequence[Ref], dtype: DTypeLike) -> jax.Array:
    """From each plane `[WARPS, 1, squares, 256]` of stored codes, as `codes.to_floats` gives them."""
    if target.current().interpreted:
        return int_packing.unpack_planes([plane[...] for plane in planes_smem]).T.astype(
            dtype
        ) * int_packing.unit(dtype)
    squares = planes_smem[0].shape[2]

    def words(*planes: ir.Value) -> Any:
        own = _offset((0, 5, 16), (5, 2, squares * 512))
        loaded = [[_matrices(plane, own, 512 * i) for plane in planes] for i in range(squares)]
        floats = [[dequantize.to_floats(w, dtype) for w in zip(*square, strict=True)] for square in loaded]
        return lambda n, k: registers.words(floats[n // 16][k // 16][k // 8 % 2 * 2 + n // 8 % 2])[0]

    return _operand(planes_smem, (), 16 * squares, dtype, words)


def scales(lines_smem: Ref, rows: int, group: int) -> list[jax.Array]:
    """For each group in a warp's inputs, the factors of its sums."""
    shape, count = (WARPS, rows, lines_smem.shape[1]), max(QUANT_BLOCK // group, 1)
    if target.current().interpreted:
        lines = lines_smem[...][jnp.arange(WARPS)[None] * QUANT_BLOCK // group + jnp.arange(count)[:, None]]
        return [jnp.broadcast_to(each[:, None], shape) for each in lines]
    kind, shared = (
        plgpu.ShapeDtypeStruct(shape, jnp.dtype("float32"), SUMS),
        (group // QUANT_BLOCK // 2).bit_length(),
    )

    @ptx.inline(arg_types=(ptx.read_only(),), return_type=[kind] * count)
    def read(_: Any, memref: ir.Value) -> list[mgpu.FragmentedArray]:
        f32, own = ir.F32Type.get(), _offset((2, 3, 1), (5 + shared, 2 - shared, count * shape[2]))
        address = mgpu.utils.getelementptr(mgpu.utils.memref_ptr(memref), [own], f32)
        load = functools.cache(
            lambda at: llvm.load(ir.VectorType.get((1,), f32), mgpu.utils.getelementptr(address, [at], f32))
        )
        return [
            registers.assemble(shape, SUMS, lambda *at, i=i: load(i * shape[2] + at[2])) for i in range(count)
        ]

    return read(lines_smem)


_LINES = layouts.tiled_layout(((WARPS, QUANT_BLOCK), (2,)), (-3,), (-2,))


def line_for_each_warp(lines_smem: Ref) -> jax.Array:
    """Float32 `[WARPS, 64]` from 1, 2 or 4 lines, which neighbouring warps share. It is not interpreted."""
    bits, kind = (
        (lines_smem.shape[0] // 2).bit_length(),
        plgpu.ShapeDtypeStruct((WARPS, QUANT_BLOCK), lines_smem.dtype, _LINES),
    )

    @ptx.inline(arg_types=(ptx.read_only(),), return_type=kind)
    def read(_: Any, memref: ir.Value) -> mgpu.FragmentedArray:
        f32, (stride, _), _ = ir.F32Type.get(), *ir.MemRefType(memref.type).get_strides_and_offset()
        own = _offset((0, 5, 2), (7 - bits, bits, stride))
        address = mgpu.utils.getelementptr(mgpu.utils.memref_ptr(memref), [own], f32)
        return registers.assemble(
            kind.shape, _LINES, lambda *_: llvm.load(ir.VectorType.get((2,), f32), address)
        )

    return read(lines_smem)


def down_the_rows(lines: jax.Array) -> jax.Array:
    """Each warp's 16-bit line, repeated for its rows of `[64, 64]` in `Layout.WGMMA`."""
    kind = plgpu.ShapeDtypeStruct((QUANT_BLOCK, QUANT_BLOCK), lines.dtype, plgpu.Layout.WGMMA)

    @ptx.inline(arg_types=(_LINES,), return_type=kind)
    def spread(_: Any, value: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        (word,) = registers.words(value.registers.item())

        @functools.cache
        def pair(column: int) -> ir.Value:
            lane = arith.addi(_offset((0, 2, 1)), ptx.int32(column // 2))
            return registers.from_words([mma_sync.shuffle(word, lane)], lines.dtype)

        return registers.assemble(kind.shape, plgpu.Layout.WGMMA, lambda _, column: pair(column))

    return spread(lines)
