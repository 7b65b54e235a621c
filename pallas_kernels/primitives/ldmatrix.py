"""Reads a K chunk of an `mma_sync.multiply` operand from shared memory, and quantisation scales likewise.

`ldmatrix` gives a thread two adjacent elements of every eight, so operands are in `mma_sync.IN_ORDER`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.extend.mlir import ir
from jax.typing import DTypeLike
from jaxlib.mlir.dialects import arith, llvm

from pallas_kernels import target
from pallas_kernels.primitives import layouts, ptx, warp, wgmma
from pallas_kernels.primitives.layouts import WARPS, WGMMA, WGMMA_M, Ref
from pallas_kernels.primitives.mma_sync import IN_ORDER, K_CHUNK, SUMS, WARP_K
from pallas_kernels.primitives.ptx import READ, Block, inline
from pallas_kernels.primitives.warp import thread_offset
from pallas_kernels.primitives.wgmma import SWIZZLE_BYTES

_WARP_ROWS = layouts.tiled_layout(((WARPS, 64), (2,)), (-3,), (-2,))


def swizzled(offset: ir.Value, row_bytes: int) -> ir.Value:
    """Where TMA put a byte of an array that is swizzled over the length of its rows."""
    return arith.xori(offset, arith.andi(arith.shrui(offset, ptx.int32(3)), ptx.int32(row_bytes - 16)))


def load_x4(memref: ir.Value, own: ir.Value, start: int, transposed: bool = False) -> list[ir.Value]:
    """For inline code: `ldmatrix.x4`, with each lane's row at `start + own` bytes into `memref`."""
    address = arith.addi(arith.addi(ptx.shared_address(memref), own), ptx.int32(start))
    return ptx.load_matrices(address, transposed=transposed)


def operand(
    refs: Sequence[Ref], transforms: tuple[Any, ...], rows: int, dtype: DTypeLike, words: Callable[..., Any]
) -> jax.Array:
    """`[rows, K_CHUNK]`, where the inline code `words(*memrefs)` maps a row and a column to a 32-bit word."""

    @inline(ptx.read_only(transforms), returns=ptx.array((rows, K_CHUNK), dtype, IN_ORDER))
    def read(memrefs: Sequence[ir.Value]) -> Callable[..., ir.Value]:
        word = words(*memrefs)
        return lambda *at: ptx.from_words([word(*at)], dtype)

    return read(refs)


def broadcast_row(row_smem: Ref, rows: int) -> jax.Array:
    """One row, held as `[WARPS, 64]`, repeated `rows` times."""
    if target.current().interpreted:
        return jnp.broadcast_to(row_smem[...].reshape(1, K_CHUNK), (rows, K_CHUNK))

    def words(memref: ir.Value) -> Any:
        halves = [load_x4(memref, thread_offset((3, 2, 16), (5, 2, SWIZZLE_BYTES)), 64 * i) for i in (0, 1)]
        return lambda _, k: halves[k // 32][k // 8 % 4]

    return operand([row_smem], (), rows, row_smem.dtype, words)


def k_minor(tiles_smem: Ref, *, weights: bool) -> jax.Array:
    """From swizzled tiles `[WARPS, rows, 64]`. Each instruction loads words that one `mma` takes together."""
    if target.current().interpreted:
        return jnp.concatenate(tiles_smem[...], axis=1)
    rows, (height, depth) = tiles_smem.shape[1], (16, 16) if weights else (8, 32)
    lanes = [(0, 4, SWIZZLE_BYTES), (4, 1, 16)] if weights else [(0, 3, SWIZZLE_BYTES), (3, 2, 16)]

    def words(memref: ir.Value) -> Any:
        own = swizzled(thread_offset(*lanes, (5, 2, rows * SWIZZLE_BYTES)), SWIZZLE_BYTES)

        @functools.cache
        def load(i: int, j: int) -> list[ir.Value]:
            return load_x4(memref, arith.xori(own, ptx.int32(2 * depth * j)), i * height * SWIZZLE_BYTES)

        return lambda row, k: load(row // height, k // depth)[(k % depth * height // 8 + row % height) // 8]

    return operand([tiles_smem], wgmma.SWIZZLED, rows, tiles_smem.dtype, words)


def wgmma_operand(subtile_smem: Ref) -> jax.Array:
    """A swizzled subtile `[64, 64]`, as `wgmma.multiply` takes its left operand from registers."""
    if target.current().interpreted:
        return subtile_smem[...]

    @inline(ptx.read_only(wgmma.SWIZZLED), returns=ptx.array(subtile_smem.shape, subtile_smem.dtype, WGMMA))
    def read(memref: ir.Value) -> Callable[..., ir.Value]:
        lanes = (0, 4, SWIZZLE_BYTES), (4, 1, 16), (5, 2, 16 * SWIZZLE_BYTES)
        own = swizzled(thread_offset(*lanes), SWIZZLE_BYTES)
        words = [load_x4(memref, arith.xori(own, ptx.int32(32 * j)), 0) for j in range(4)]
        return lambda row, k: ptx.from_words([words[k // 16][k % 16 // 4 + row // 8]], subtile_smem.dtype)

    return read(subtile_smem)


def n_minor(w_smem: Ref, swizzle: tuple[Any, ...]) -> jax.Array:
    """The transpose of `[K_CHUNK, n]`, which is swizzled over the length of its rows."""
    if target.current().interpreted:
        return w_smem[...].T
    row = 2 * w_smem.shape[1]  # in bytes

    def words(memref: ir.Value) -> Any:
        own = swizzled(thread_offset((0, 3, row), (3, 1, 16), (4, 1, 8 * row), (5, 2, WARP_K * row)), row)
        load = functools.cache(
            lambda i, j: load_x4(memref, arith.xori(own, ptx.int32(32 * i)), 16 * j * row, transposed=True)
        )
        return lambda n, k: load(n // 16, k // 16)[k // 8 % 2 * 2 + n // 8 % 2]

    return operand([w_smem], swizzle, w_smem.shape[1], w_smem.dtype, words)


def mma_scales(scales_smem: Ref, rows: int, group: int) -> list[jax.Array]:
    """From a K chunk's `[groups, n]`, the `scales` that `mma_sync.multiply` takes."""
    shape, count = (WARPS, rows, scales_smem.shape[1]), max(WARP_K // group, 1)
    if target.current().interpreted:
        own = scales_smem[...][jnp.arange(WARPS)[None] * WARP_K // group + jnp.arange(count)[:, None]]
        return [jnp.broadcast_to(each[:, None], shape) for each in own]
    shared = (group // WARP_K // 2).bit_length()  # log2 of the warps that share a group

    @inline(READ, returns=[ptx.array(shape, jnp.float32, SUMS)] * count)
    def read(memref: ir.Value) -> list[Callable[..., ir.Value]]:
        first = ptx.pointer(memref, thread_offset((2, 3, 1), (5 + shared, 2 - shared, count * shape[2])))
        one = ptx.vector_type(1, jnp.float32)
        load = functools.cache(
            lambda at: llvm.load(one, mgpu.utils.getelementptr(first, [at], one.element_type))
        )
        return [lambda *at, i=i: load(i * shape[2] + at[2]) for i in range(count)]

    return read(scales_smem)


def row_per_warp(rows_smem: Ref) -> jax.Array:
    """Float32 `[WARPS, 64]` from 1, 2 or 4 rows, which neighbouring warps share."""
    count = rows_smem.shape[0]
    if target.current().interpreted:
        return jnp.repeat(rows_smem[...], WARPS // count, axis=0)

    @inline(READ, returns=ptx.array((WARPS, 64), rows_smem.dtype, _WARP_ROWS))
    def read(memref: ir.Value) -> list[ir.Value]:
        (stride, _), _ = ir.MemRefType(memref.type).get_strides_and_offset()
        bits = (count // 2).bit_length()
        address = ptx.pointer(memref, thread_offset((0, 5, 2), (7 - bits, bits, stride)))
        return [llvm.load(ptx.vector_type(2, jnp.float32), address)]

    return read(rows_smem)


def broadcast_warp_rows(rows: jax.Array) -> jax.Array:
    """Each warp's 16-bit row of `row_per_warp`, repeated for its 16 rows of `[64, 64]` in `Layout.WGMMA`."""
    if target.current().interpreted:
        return jnp.repeat(rows, WGMMA_M // WARPS, axis=0)

    @inline(_WARP_ROWS, returns=ptx.array((WGMMA_M, 64), rows.dtype, WGMMA))
    def broadcast(value: Block) -> Callable[..., ir.Value]:
        (word,) = ptx.words(value.registers.item())

        @functools.cache
        def pair(column: int) -> ir.Value:
            lane = arith.addi(thread_offset((0, 2, 1)), ptx.int32(column // 2))
            return ptx.from_words([warp.shuffle(word, lane)], rows.dtype)

        return lambda _, column: pair(column)

    return broadcast(rows)
