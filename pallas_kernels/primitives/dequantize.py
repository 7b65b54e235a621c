"""Unpacks int4 and int8 codes into tensor-core operands, whose values are multiples of `int_packing.unit`."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.extend.mlir import ir
from jax.typing import DTypeLike
from jaxlib.mlir.dialects import arith

from pallas_kernels import target
from pallas_kernels.formulas.int_packing import QUANT_BLOCK, planes, unit, unpack, unpack_planes
from pallas_kernels.primitives import layouts, ldmatrix, mma_sync, ptx, warp
from pallas_kernels.primitives.layouts import WARPS, WGMMA, Ref
from pallas_kernels.primitives.mma_sync import ADJACENT, K_CHUNK
from pallas_kernels.primitives.ptx import READ, Block, inline

# For a plane of a K chunk, `[WARPS, 1, 16×16 tiles along n, 256]`, with a block of K to each warp. In
# `STORED` a lane holds a row of a tile's 8×8 matrix, and in `COALESCED` adjacent lanes hold adjacent bytes.
STORED = layouts.tiled_layout(((WARPS, 1, 1, 256), (64,), (8,)), (-6,), (-2, -3))
COALESCED = layouts.tiled_layout(((WARPS, 1, 1, 256), (64,), (8,)), (-6,), (-3, -2))

_MATRIX_BYTES = 128
_PLANE_BYTES = 16 * _MATRIX_BYTES


def _to_floats(words: Sequence[ir.Value], dtype: DTypeLike, *, mixed: bool = False) -> list[ir.Value]:
    """From one 32-bit word of each plane, a pair of floats for each of the four nibbles.

    A byte with zeros above it is a float: that many of the smallest subnormal. So one multiply-add scales it
    and takes off the codes' offset, exactly. Integer instructions run at half the rate, and are kept few:
    if int4 is `mixed`, a byte's high nibble comes with a sixteenth of the low one's integer still in it.
    """
    kind = "bf16x2" if dtype == jnp.bfloat16 else "f16x2"
    pair = ptx.vector_type(2, dtype)

    def instruction(text: str, *operands: ir.Value) -> ir.Value:
        return ptx.asm(text, "=r" + ",r" * len(operands), *operands, pure=True)[0]

    def floats(code: ir.Value, zero: int, step: int = 1) -> ir.Value:
        constants = np.repeat([2.0 ** (jnp.finfo(dtype).maxexp - 1), -zero * unit(dtype)], 2) / step
        factor, offset = (ptx.int32(int(both)) for both in constants.astype(dtype).view(np.int32))
        return mgpu.utils.bitcast(instruction(f"fma.rn.{kind} $0, $1, $2, $3;", code, factor, offset), pair)

    def byte(word: ir.Value, i: int) -> ir.Value:
        return instruction(f"prmt.b32 $0, $1, 0, {0x4240 + 0x101 * i};", word)

    def nibble(word: ir.Value, step: int) -> ir.Value:
        return floats(arith.andi(word, ptx.int32(0xF000F * step)), 8 * step, step)

    if len(words) == 2:
        (low, high), four = words, ptx.int32(4)
        nibbles = (low, arith.shli(high, four)), (arith.shrui(low, four), high)
        # The table 0xe4 takes the first operand's bits where the mask is set, and else the second's.
        whole = [instruction("lop3.b32 $0, $1, $2, 0x0f0f0f0f, 0xe4;", *both) for both in nibbles]
        return [floats(byte(word, i), 128) for i in (0, 1) for word in whole]
    if mixed:
        both = byte(words[0], 0), byte(words[0], 1)
        return [x for b in both for x in (nibble(b, 1), floats(b, 0x88, 16))]
    return [nibble(half, step) for half in (words[0], byte(words[0], 1)) for step in (1, 16)]


def _nibble(k: int, n: int) -> int:
    """Which of `_to_floats`'s results holds an element of a 16×16 tile."""
    return k // 8 % 2 * 2 + n // 8 % 2


def wgmma_operand(block_smem: Ref, dtype: DTypeLike, *, transposed: bool) -> jax.Array:
    """One 64×64 block as `[n, k]`, or if `transposed` as `[k, n]`, in `Layout.WGMMA`."""
    if target.current().interpreted:
        integers = unpack(block_smem[...][None, None]).astype(dtype) * unit(dtype)
        return integers if transposed else integers.T

    @inline(READ, returns=ptx.array((QUANT_BLOCK, QUANT_BLOCK), dtype, WGMMA))
    def read(memref: ir.Value) -> Callable[..., ir.Value]:
        # Each warp takes a row of the operand's 16×16 tiles, and each lane points to one row of one matrix.
        by_tile, by_warp = (4, 1) if transposed else (1, 4)
        own = (0, 3, 16), (3, 2, by_tile * _MATRIX_BYTES), (5, 2, by_warp * _MATRIX_BYTES)
        address = warp.thread_offset(*own, base=ptx.shared_address(memref))
        starts = (arith.addi(address, ptx.int32(i * _PLANE_BYTES)) for i in range(planes(block_smem)))
        loaded = [ptx.load_matrices(start, transposed=transposed) for start in starts]
        tiles = [_to_floats(words, dtype) for words in zip(*loaded, strict=True)]
        return lambda i, j: tiles[j // 16][_nibble(i, j) if transposed else _nibble(j, i)]

    return read(block_smem)


def _unpacked(planes: Sequence[Any], dtype: DTypeLike) -> jax.Array:
    return unpack_planes([plane[...] for plane in planes]).T.astype(dtype) * unit(dtype)


def mma_operand_from_smem(planes_smem: Sequence[Ref], dtype: DTypeLike) -> jax.Array:
    """`[n, K_CHUNK]` in `mma_sync.IN_ORDER`, from each plane of a K chunk."""
    if target.current().interpreted:
        return _unpacked(planes_smem, dtype)
    tiles = planes_smem[0].shape[2]

    def words(*planes: ir.Value) -> Any:
        own = warp.thread_offset((0, 5, 16), (5, 2, tiles * 512))
        loaded = [[ldmatrix.load_x4(plane, own, 512 * i) for plane in planes] for i in range(tiles)]
        floats = [[_to_floats(w, dtype) for w in zip(*tile, strict=True)] for tile in loaded]
        return lambda n, k: ptx.words(floats[n // 16][k // 16][_nibble(k, n)])[0]

    return ldmatrix.operand(planes_smem, (), 16 * tiles, dtype, words)


def mma_operand(planes: Sequence[jax.Array], dtype: Any, *, mixed: bool = False) -> jax.Array:
    """`[n, K_CHUNK]` in `mma_sync.ADJACENT`, from each plane of a K chunk in `STORED`.

    int4 may be left `mixed`, which takes fewer instructions. `mma_sync.unmix` must then correct the sums.
    """
    if target.current().interpreted:
        halves = _unpacked(planes, dtype).reshape(-1, 2, 8, K_CHUNK)
        return (halves.at[:, 1].add(halves[:, 0] / 16) if mixed else halves).reshape(-1, K_CHUNK)

    @inline(STORED, returns=ptx.array((16 * planes[0].shape[2], K_CHUNK), dtype, ADJACENT))
    def convert(values: Sequence[Block]) -> Callable[..., ir.Value]:
        tiles = zip(*(map(ptx.words, value.registers.flat) for value in values), strict=True)
        floats = [[_to_floats(w, dtype, mixed=mixed) for w in zip(*tile, strict=True)] for tile in tiles]

        def row(n: int, _: int) -> ir.Value:
            pairs = [nibbles[_nibble(k, n)] for k in (0, 8) for nibbles in floats[n // 16]]
            return ptx.from_words([ptx.words(pair)[0] for pair in pairs], dtype)

        return row

    return convert(planes)


def to_stored_layout(plane: jax.Array) -> jax.Array:
    """Shuffles a plane from `COALESCED` to `STORED`."""
    if target.current().interpreted:
        return plane

    @inline(COALESCED, returns=ptx.array(plane.shape, plane.dtype, STORED))
    def shuffle(value: Block) -> Iterator[ir.Value]:
        for register in value.registers.flat:
            yield ptx.from_words([*map(mma_sync.transpose_lanes, ptx.words(register))], plane.dtype)

    return shuffle(plane)
