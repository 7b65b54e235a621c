"""A small GEMM of 64 rows, issued as one block of wgmmas that is unrolled over all of its k.

`wgmma.multiply` adds one subtile to a long-lived accumulator. A step of attention is instead several short
GEMMs, each over many subtiles and most into a fresh accumulator, whose results stay in `Layout.WGMMA`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

from pallas_kernels import target
from pallas_kernels.formulas import split_float
from pallas_kernels.primitives import ptx
from pallas_kernels.primitives.indexing import broadcast_along
from pallas_kernels.primitives.layouts import SWIZZLE_COLUMNS, WGMMA_K, WGMMA_M, Ref, row_layout
from pallas_kernels.primitives.ptx import listed, warpgroup_thread
from pallas_kernels.primitives.registers import elements, float_block
from pallas_kernels.primitives.wgmma import SWIZZLE_BYTES, SWIZZLED, Tile

BIAS_TERMS = 4  # the room for the bfloat16 terms of one bias
TWO_HALVES = 0x3F003F00  # in bfloat16
LAYOUT = plgpu.Layout.WGMMA


def _words(array: mgpu.FragmentedArray) -> list[ir.Value]:
    """A thread's 32-bit registers, in the order that wgmma takes them."""
    if mgpu.bitwidth(array.mlir_dtype) == 32:
        return [x for pair in array.registers.flat for x in elements(pair)]
    return [llvm.bitcast(ir.IntegerType.get_signless(32), pair) for pair in array.registers.flat]


def _read(tile: Tile) -> jax.Array:
    whole = jnp.concatenate(tile.subtiles[...], axis=1)
    return whole if tile.k_minor else whole.T


def _describe(name: str, operand: int, memref: ir.Value, k_minor: bool, k: int) -> str:
    """Instructions that make the matrix descriptor `name`, from the tile's address in units of 16 bytes."""
    subtile = ir.MemRefType(memref.type).get_strides_and_offset()[0][0] * 2
    offset = k // SWIZZLE_COLUMNS * subtile + k % SWIZZLE_COLUMNS * 2 if k_minor else k * SWIZZLE_BYTES
    low = offset // 16 + (0 if k_minor else subtile // 16 << 16)
    high = 8 * SWIZZLE_BYTES // 16 | 1 << 30  # the stride of eight rows, and the 128-byte swizzle
    return f"add.u32 low, ${operand}, {low}; mov.b64 {name}, {{low, {high}}};"


class ColumnBias(NamedTuple):
    """Number `which` of the two vectors that `pack_biases` made, in shared memory."""

    packed: Ref
    which: int

    def read(self) -> jax.Array:
        return self.packed[...].astype(jnp.float32).reshape(1, -1, 2, BIAS_TERMS)[:, :, self.which].sum(-1)


def pack_biases(*pair: jax.Array) -> jax.Array:
    """Two float32 vectors as rows of bfloat16, each half of which sums to one vector's entry."""
    shape, layout = (len(pair[0]), 2 * BIAS_TERMS), row_layout(4, 2)
    column = plgpu.broadcasted_iota(jnp.int32, shape, 1, layout=layout)
    both = (broadcast_along(x, shape, 0, layout) for x in pair)
    rows = jnp.zeros(shape, jnp.bfloat16)
    for i, term in enumerate(split_float.bfloat16_terms(jnp.where(column < BIAS_TERMS, *both), 3)):
        rows = jnp.where(column & (BIAS_TERMS - 1) == i, term, rows)
    return rows


def _selector(which: int) -> ir.Value:
    """A thread's word of a left operand that sums one bias's terms in a packed row.

    The row is read twice to make up `WGMMA_K`, so the entries are 0.5.
    """
    half = arith.andi(warpgroup_thread(), ptx.int32(2))
    is_mine = arith.cmpi(arith.CmpIPredicate.eq, half, ptx.int32(2 * which))
    return arith.select(is_mine, ptx.int32(TWO_HALVES), ptx.int32(0))


def multiply(
    a: Tile | jax.Array, b: Tile, acc: jax.Array | None = None, bias: ColumnBias | None = None
) -> jax.Array:
    """Starts `acc + a·bᵀ` for 64 rows, as one group. Only `wgmma_wait` may read the result.

    `bias` adds a number to each column. The tensor cores do that too, as one more k step, because loading
    the numbers into every thread takes far more of shared memory's bandwidth.
    """
    if target.current().interpreted:
        left = _read(a) if isinstance(a, Tile) else a
        result = jnp.matmul(left.astype(jnp.float32), _read(b).T.astype(jnp.float32), precision="highest")
        if bias is not None:
            result += bias.read()
        return result if acc is None else acc + result

    (subtiles, rows, width), shared = b.subtiles.shape, ptx.read_only(SWIZZLED)
    n, depth = (rows, subtiles * width) if b.k_minor else (subtiles * width, rows)
    kind = "bf16" if b.subtiles.dtype == jnp.bfloat16 else "f16"
    count, sums, extras = n // 2, [] if acc is None else [acc], [] if bias is None else [bias.packed]

    def mma(kind: str, left: str, adds: bool, *k_minor: bool) -> str:
        transposes = ", ".join(str(int(not x)) for x in k_minor)
        return (
            f"wgmma.mma_async.sync.aligned.m64n{n}k16.f32.{kind}.{kind} "
            f"{listed(0, count)}, {left}, b, {int(adds)}, 1, 1, {transposes};"
        )

    @ptx.inline(
        arg_types=(
            shared if isinstance(a, Tile) else LAYOUT,
            shared,
            [LAYOUT] * len(sums),
            [ptx.read_only()] * len(extras),
        ),
        return_type=plgpu.ShapeDtypeStruct((WGMMA_M, n), jnp.dtype("float32"), LAYOUT),
    )
    def issue(_: Any, left: Any, right: ir.Value, sums: Any, extras: Any) -> mgpu.FragmentedArray:
        def units(memref: ir.Value) -> ir.Value:
            return arith.shrui(arith.andi(ptx.shared_address(memref), ptx.int32(0x3FFFF)), ptx.int32(4))

        operands = [units(right), *([units(left)] if isinstance(a, Tile) else _words(left))]
        text = ["{ .reg .b32 low; .reg .b64 a, b;", "wgmma.fence.sync.aligned;"]
        for k in range(0, depth, WGMMA_K):
            text.append(_describe("b", count, right, b.k_minor, k))
            if isinstance(a, Tile):
                text.append(_describe("a", count + 1, left, a.k_minor, k))
                text.append(mma(kind, "a", k > 0 or bool(sums), a.k_minor, b.k_minor))
            else:
                text.append(mma(kind, listed(count + 1 + k // 4, 4), k > 0 or bool(sums), b.k_minor))
        if bias is not None:  # Unswizzled, with 128 bytes to every eight rows.
            text.append(f"mov.b64 b, {{${count + len(operands)}, 8}};")
            text.append(mma("bf16", listed(count + len(operands) + 1, 4), True, True))
            operands += [units(extras[0]), *[_selector(bias.which)] * 4]
        text.append("wgmma.commit_group.sync.aligned; }")
        tied = [word for array in sums for word in _words(array)]
        constraints = ["r"] * len(operands) + [str(i) for i in range(len(tied))]
        return float_block((WGMMA_M, n), "\n".join(text), constraints, *operands, *tied)

    return issue(a.subtiles if isinstance(a, Tile) else a, b.subtiles, sums, extras)


def wgmma_wait(*results: jax.Array, pending: int = 0) -> Sequence[jax.Array]:
    """Waits for all but the last `pending` GEMMs, and gives their `results`, which are now safe to read."""
    if target.current().interpreted:
        return results
    plgpu.wgmma_wait(pending)
    # To the compiler the registers were ready all along: the barrier keeps their readers below the wait.
    return lax.optimization_barrier(results)
