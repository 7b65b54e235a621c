"""Rows of one head as a stack of swizzled panels: how they are loaded, multiplied and stored.

A head is cut into panels of 64 columns. TMA reads zeros past the end of a head or a sequence and drops what
is written there, so neither needs to fill its last panel.

A step of attention is several short products, each over many panels and most into a fresh accumulator. So
where `tensor_core.multiply` adds one panel to an accumulator, `product` issues a whole one in one piece.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.typing import DTypeLike
from jaxlib.mlir.dialects import arith, llvm, vector

from pallas_kernels import target
from pallas_kernels.formulas import split_float
from pallas_kernels.primitives import masked, ptx, smem_tiles
from pallas_kernels.primitives.indexing import divide, spread
from pallas_kernels.primitives.layouts import WARPGROUP_SIZE, Ref, row_layout
from pallas_kernels.primitives.ptx import inline
from pallas_kernels.primitives.wgmma import PANEL_BYTES, SWIZZLED, Tile

SIDE = 64  # the columns of a panel, and the rows that one warpgroup multiplies
WIDTHS = (64, 128, 256)
DEPTH = 16  # how much of the reduction one instruction takes
PARTS = 4  # the room for one offset's bfloat16 parts
TWO_HALVES = 0x3F003F00  # in bfloat16
LAYOUT = plgpu.Layout.WGMMA
ROWS, COLUMNS = LAYOUT.reduce(1), LAYOUT.reduce(0)  # of vectors with an entry for each

type Place = tuple[jax.Array, jax.Array, jax.Array]  # a batch, a first row and a head


def width_for(q: jax.Array, v: jax.Array) -> int:
    """The columns at which heads like theirs are computed."""
    return pl.next_power_of_2(max(q.shape[-1], v.shape[-1], min(WIDTHS)))


def buffers(count: Sequence[int], rows: int, columns: int, dtype: DTypeLike) -> Any:
    """Shared memory for `count` tiles."""
    return plgpu.SMEM((*count, columns // SIDE, rows, SIDE), dtype, transforms=SWIZZLED)


def zeros(*shape: int) -> jax.Array:
    return plgpu.layout_cast(jnp.zeros(shape, jnp.float32), LAYOUT if len(shape) == 2 else ROWS)


def _window(gmem: Ref, place: Place, rows: int, panel: jax.Array | int) -> Ref:
    batch, row, head = place
    column = row * 0 + panel * SIDE  # Pallas lets a slice overhang only if its start is traced.
    return gmem.at[batch, pl.ds(row, rows), head, pl.ds(column, SIDE)]


def load(gmem: Ref, place: Place, smem: Ref, barrier: Ref) -> None:
    """Starts copying a tile of `[batch, seq, heads, dim]`, which arrives on `barrier` once for each panel."""
    count, rows, _ = smem.shape
    for i in range(count):
        plgpu.copy_gmem_to_smem(_window(gmem, place, rows, i), smem.at[i], barrier)


def prefetch(gmem: Ref, place: Place, like: Ref) -> None:
    """Starts bringing a tile into L2."""
    if not target.current().interpreted:
        for i in range(like.shape[0]):
            plgpu.async_prefetch(_window(gmem, place, like.shape[1], i))


def store(value: jax.Array, staging: Ref, gmem: Ref, place: Place, first_panel: jax.Array | int = 0) -> None:
    """Starts storing a warpgroup's rows, through as many panels at a time as `staging` has."""
    count, room = value.shape[1] // SIDE, staging.shape[0]
    if gmem.dtype == jnp.float32:  # Partial sums, which are few, go straight from the registers.
        (batch, row, head), column = place, divide(jnp.int32(first_panel), count)[0]
        return masked.store(gmem.at[batch, :, head], (divide(row, SIDE)[0], column), value, LAYOUT)
    for start in range(0, count, room):
        group = range(start, min(start + room, count))
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # The last contents must have left.
        for i in group:
            smem_tiles.write(staging.at[i - start], value[:, i * SIDE : (i + 1) * SIDE].astype(gmem.dtype))
        plgpu.commit_smem()  # TMA reads them next.
        for i in group:
            plgpu.copy_smem_to_gmem(staging.at[i - start], _window(gmem, place, SIDE, first_panel + i))


def thread() -> ir.Value:
    """For inline code: the thread's number in its warpgroup."""
    return arith.remui(mgpu.thread_idx(), ptx.int32(WARPGROUP_SIZE))


def words(array: mgpu.FragmentedArray) -> list[ir.Value]:
    """For inline code: a thread's 32-bit registers, in the order that matrix instructions take them."""
    if mgpu.bitwidth(array.mlir_dtype) == 32:
        return [vector.extract(pair, [], [i]) for pair in array.registers.flat for i in range(2)]
    return [llvm.bitcast(ir.IntegerType.get_signless(32), pair) for pair in array.registers.flat]


def from_words(floats: Sequence[ir.Value], shape: tuple[int, ...]) -> mgpu.FragmentedArray:
    """For inline code: the inverse of `words`, for float32."""
    pair = ir.VectorType.get((2,), ir.F32Type.get())
    registers = np.empty(mgpu.WGMMA_LAYOUT.registers_shape(shape), object)
    for i, two in enumerate(itertools.batched(floats, 2)):
        registers.flat[i] = vector.from_elements(pair, two)
    return mgpu.FragmentedArray(_registers=registers, _layout=mgpu.WGMMA_LAYOUT, _is_signed=None)


def floats_of(text: str, count: int, constraints: Sequence[str], *operands: ir.Value) -> list[ir.Value]:
    """For inline code: instructions that stay where they are put, and give `count` floats as `$0` onwards."""
    f32 = ir.F32Type.get()
    results = llvm.inline_asm(
        llvm.StructType.get_literal([f32] * count),
        operands,
        text,
        ",".join(["=f"] * count + list(constraints)),
        has_side_effects=True,
    )
    return [llvm.extractvalue(f32, results, [i]) for i in range(count)]


def listed(first: int, count: int) -> str:
    """Adjacent operands of inline code, as a vector."""
    return "{" + ", ".join(f"${i}" for i in range(first, first + count)) + "}"


def _extents(tile: Tile) -> tuple[int, int]:
    """Its size across the reduction, and along it."""
    count, rows, _ = tile.panels.shape
    return (rows, count * SIDE) if tile.k_minor else (count * SIDE, rows)


def _read(tile: Tile) -> jax.Array:
    whole = jnp.concatenate(tile.panels[...], axis=1)
    return whole if tile.k_minor else whole.T


def _describe(name: str, operand: int, memref: ir.Value, k_minor: bool, k: int) -> str:
    """Instructions that make the matrix descriptor `name`, from the tile's address in units of 16 bytes."""
    panel = ir.MemRefType(memref.type).get_strides_and_offset()[0][0] * 2
    offset = k // SIDE * panel + k % SIDE * 2 if k_minor else k * PANEL_BYTES
    low = offset // 16 + (0 if k_minor else panel // 16 << 16)
    high = 8 * PANEL_BYTES // 16 | 1 << 30  # the stride of eight rows, and the 128-byte swizzle
    return f"add.u32 low, ${operand}, {low}; mov.b64 {name}, {{low, {high}}};"


def in_registers(tile: Tile) -> jax.Array:
    """64 rows as a left operand that spares shared memory, which the tensor cores otherwise fill."""
    return jnp.concatenate([smem_tiles.read(tile.panels.at[i]) for i in range(tile.panels.shape[0])], axis=1)


class Offsets(NamedTuple):
    """Number `which` of the two vectors that `pack_offsets` made, in shared memory."""

    packed: Ref
    which: int

    def read(self) -> jax.Array:
        return self.packed[...].astype(jnp.float32).reshape(1, -1, 2, PARTS)[:, :, self.which].sum(-1)


def pack_offsets(*pair: jax.Array) -> jax.Array:
    """Two float32 vectors as rows of bfloat16, each half of which sums to one vector's entry."""
    shape, layout = (len(pair[0]), 2 * PARTS), row_layout(4, 2)
    column = plgpu.broadcasted_iota(jnp.int32, shape, 1, layout=layout)
    both = (spread(x, shape, 0, layout) for x in pair)
    rows = jnp.zeros(shape, jnp.bfloat16)
    for i, part in enumerate(split_float.bfloat16_parts(jnp.where(column < PARTS, *both), 3)):
        rows = jnp.where(column & (PARTS - 1) == i, part, rows)
    return rows


def _selector(which: int) -> ir.Value:
    """A thread's word of a left operand that sums one half of a packed row.

    The row is read twice, to make up an instruction's depth, so the entries are halves.
    """
    is_mine = arith.cmpi(arith.CmpIPredicate.eq, arith.andi(thread(), ptx.int32(2)), ptx.int32(2 * which))
    return arith.select(is_mine, ptx.int32(TWO_HALVES), ptx.int32(0))


def product(
    a: Tile | jax.Array, b: Tile, acc: jax.Array | None = None, offsets: Offsets | None = None
) -> jax.Array:
    """Starts `acc + a·bᵀ` for 64 rows, as one group. Only `settle` may read the result.

    `offsets`, in shared memory, adds a number to each column. The tensor cores do that too, as one more
    step of the reduction: loading the numbers into every thread takes far more of shared memory's time.
    """
    if target.current().interpreted:
        left = _read(a) if isinstance(a, Tile) else a
        result = jnp.matmul(left.astype(jnp.float32), _read(b).T.astype(jnp.float32), precision="highest")
        if offsets is not None:
            result += offsets.read()
        return result if acc is None else acc + result

    (n, depth), shared = _extents(b), ptx.read_only(SWIZZLED)
    kind = "bf16" if b.panels.dtype == jnp.bfloat16 else "f16"
    count, sums, extras = n // 2, [] if acc is None else [acc], [] if offsets is None else [offsets.packed]

    def multiply(kind: str, left: str, adds: bool, *k_minor: bool) -> str:
        flips = ", ".join(str(int(not x)) for x in k_minor)
        return (
            f"wgmma.mma_async.sync.aligned.m64n{n}k16.f32.{kind}.{kind} "
            f"{listed(0, count)}, {left}, b, {int(adds)}, 1, 1, {flips};"
        )

    @inline(
        arg_types=(
            shared if isinstance(a, Tile) else LAYOUT,
            shared,
            [LAYOUT] * len(sums),
            [ptx.read_only()] * len(extras),
        ),
        return_type=plgpu.ShapeDtypeStruct((SIDE, n), jnp.dtype("float32"), LAYOUT),
    )
    def issue(_: Any, left: Any, right: ir.Value, sums: Any, extras: Any) -> mgpu.FragmentedArray:
        def units(memref: ir.Value) -> ir.Value:
            return arith.shrui(arith.andi(ptx.shared_address(memref), ptx.int32(0x3FFFF)), ptx.int32(4))

        operands = [units(right), *([units(left)] if isinstance(a, Tile) else words(left))]
        text = ["{ .reg .b32 low; .reg .b64 a, b;", "wgmma.fence.sync.aligned;"]
        for k in range(0, depth, DEPTH):
            text.append(_describe("b", count, right, b.k_minor, k))
            if isinstance(a, Tile):
                text.append(_describe("a", count + 1, left, a.k_minor, k))
                text.append(multiply(kind, "a", k > 0 or bool(sums), a.k_minor, b.k_minor))
            else:
                text.append(multiply(kind, listed(count + 1 + k // 4, 4), k > 0 or bool(sums), b.k_minor))
        if offsets is not None:  # Unswizzled, with 128 bytes to every eight rows.
            text.append(f"mov.b64 b, {{${count + len(operands)}, 8}};")
            text.append(multiply("bf16", listed(count + len(operands) + 1, 4), True, True))
            operands += [units(extras[0]), *[_selector(offsets.which)] * 4]
        text.append("wgmma.commit_group.sync.aligned; }")
        tied = [word for array in sums for word in words(array)]
        constraints = ["r"] * len(operands) + [str(i) for i in range(len(tied))]
        return from_words(floats_of("\n".join(text), count, constraints, *operands, *tied), (SIDE, n))

    return issue(a.panels if isinstance(a, Tile) else a, b.panels, sums, extras)


def settle(*results: jax.Array, pending: int = 0) -> Sequence[jax.Array]:
    """Waits for all but the last `pending` products, and gives their `results`, now safe to read."""
    if target.current().interpreted:
        return results
    plgpu.wgmma_wait(pending)
    # To the compiler the registers were ready all along: the barrier keeps their readers below the wait.
    return lax.optimization_barrier(results)
