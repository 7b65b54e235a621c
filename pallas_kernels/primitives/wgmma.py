"""Hopper's asynchronous warpgroup MMA, on operand tiles in shared memory.

A tile is a stack of subtiles, each 128 bytes wide and swizzled. TMA fills a subtile from a plain 2-D box,
which it clips to any array. `plgpu.wgmma` accepts only tiles cut into 8×64 blocks, and TMA can fill those
only from arrays that divide likewise, so the instruction is issued from inline Mosaic instead. In the
interpreter it is a plain matmul of the same subtiles, whose reads the race detector sees.

`multiply` adds one subtile to a long-lived accumulator, as a GEMM's main loop does. A step of attention is
instead several short GEMMs of 64 rows, each over many subtiles and most into a fresh accumulator.
`multiply_unrolled` issues one of those as a single block of PTX, whose result stays in `Layout.WGMMA`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.typing import DTypeLike
from jaxlib.mlir.dialects import arith, llvm

from pallas_kernels import target
from pallas_kernels.formulas import split_float
from pallas_kernels.primitives import ptx
from pallas_kernels.primitives.indexing import broadcast_along, iota
from pallas_kernels.primitives.layouts import SWIZZLE_COLUMNS, WGMMA, WGMMA_K, WGMMA_M, Ref, row_layout
from pallas_kernels.primitives.ptx import READ, Block, inline


def swizzled(row_bytes: int) -> tuple[Any, ...]:
    """The transforms of an array in shared memory whose rows have 32, 64 or 128 bytes."""
    return (plgpu.SwizzleTransform(row_bytes),)  # pyright: ignore[reportAbstractUsage]


SWIZZLE_BYTES = 128
SWIZZLED = swizzled(SWIZZLE_BYTES)

# The accumulator's layout while wgmmas are in flight: `Layout.WGMMA`, one float to a register.
IN_FLIGHT = plgpu.Layout.TILED(plgpu.Tiling(((64, 8), (16, 8), (8, 8), (2,), (1,))), (-8,), (-4, -3), -1)
# Where the same registers are once the two axes have swapped.
TRANSPOSED = plgpu.Layout.TILED(plgpu.Tiling(((8, 64), (8, 16), (2, 8), (1,))), (-6,), (-2, -5), -1)

BIAS_TERMS = 4  # the room for the bfloat16 terms of one bias
_BF16_HALVES = 0x3F003F00  # 0.5 twice
# A copy whose value ptxas cannot know, though it knows that a warp's lanes agree.
_OPAQUE = """{ .reg .b32 t; mov.u32 t, %tid.x; shr.u32 t, t, 31; add.u32 t, t, $1;
shfl.sync.idx.b32 $0, t, 0, 31, -1; }"""


def subtile_width(dtype: DTypeLike) -> int:
    return SWIZZLE_BYTES // jnp.dtype(dtype).itemsize


class Tile(NamedTuple):
    """Subtiles `[count, rows, width]`, side by side `[extent, k]` if `k_minor` and else `[k, extent]`."""

    subtiles: Ref
    k_minor: bool
    element: DTypeLike | None = (
        None  # the 16-bit dtype whose bytes fp8 subtiles hold, for `multiply_unrolled`
    )

    @property
    def dtype(self) -> Any:
        return self.subtiles.dtype if self.element is None else jnp.dtype(self.element)

    def read(self) -> jax.Array:
        """The tile as `[extent, k]`, for the interpreter."""
        subtiles = self.subtiles[...]
        if subtiles.dtype != self.dtype:
            pairs = lax.bitcast_convert_type(subtiles, jnp.uint8).reshape(*subtiles.shape[:-1], -1, 2)
            subtiles = lax.bitcast_convert_type(pairs, self.dtype)
        whole = jnp.concatenate(subtiles, axis=1)
        return whole if self.k_minor else whole.T


def _matmul(a: Tile | jax.Array, b: Tile) -> jax.Array:
    """`a·bᵀ`, for the interpreter."""
    left = a.read() if isinstance(a, Tile) else a
    return jnp.matmul(left.astype(jnp.float32), b.read().T.astype(jnp.float32), precision="highest")


def _atoms(subtiles: ir.Value, k_minor: bool) -> ir.Value:
    """Subtiles as the `[extent, k]` grid of 8-row atoms that Mosaic's `wgmma` describes to the hardware."""
    atoms = mgpu.memref_unfold(subtiles, 1, (None, 8))
    return mgpu.memref_transpose(atoms, (1, 0, 2, 3) if k_minor else (0, 1, 3, 2))


def zeros(shape: tuple[int, int]) -> jax.Array:
    """A fresh float32 accumulator."""
    if target.current().interpreted:
        return jnp.zeros(shape, jnp.float32)

    @inline(returns=ptx.array(shape, jnp.float32, IN_FLIGHT))
    def allocate() -> Block:
        return mgpu.WGMMAAccumulator.zero(*shape)._value

    return allocate()


def multiply(acc: jax.Array, *pairs: tuple[Tile | jax.Array, Tile]) -> jax.Array:
    """Starts `acc + Σ a·bᵀ` over the pairs, as one group of wgmmas. Only `wait` may read the result.

    An `a` may also be one subtile's width of registers, in `Layout.WGMMA` or for 8 bits `Layout.WGMMA_8BIT`.
    A `b` that is not `k_minor` may then have narrower subtiles, `swizzled` over the length of their rows.
    """
    if target.current().interpreted:
        for a, b in pairs:
            acc += _matmul(a, b)
        plgpu.commit_smem()  # These were plain loads, which TMA must not overtake when it refills the tiles.
        return acc

    swizzle = pairs[0][1].subtiles.shape[-1] * pairs[0][1].subtiles.dtype.itemsize
    subtiles = ptx.read_only(swizzled(swizzle))
    refs = [(a.subtiles if isinstance(a, Tile) else a, b.subtiles) for a, b in pairs]
    held = plgpu.Layout.WGMMA_8BIT if pairs[0][1].subtiles.dtype.itemsize == 1 else WGMMA
    ref_types = [(subtiles if isinstance(a, Tile) else held, subtiles) for a, _ in pairs]

    @inline(IN_FLIGHT, ref_types, returns=ptx.array(acc.shape, acc.dtype, IN_FLIGHT))
    def issue(registers: Block, memrefs: Any) -> Block:
        total = mgpu.WGMMAAccumulator.from_registers(registers, sync=False)
        ptx.asm("wgmma.fence.sync.aligned;")
        for (a, b), (a_memref, b_memref) in zip(pairs, memrefs, strict=True):
            b_atoms = mgpu.memref_transpose(_atoms(b_memref, b.k_minor), (1, 0, 3, 2))
            left = _atoms(a_memref, a.k_minor) if isinstance(a, Tile) else a_memref
            total = mgpu.wgmma(total, left, b_atoms, swizzle=swizzle)
        ptx.asm("wgmma.commit_group.sync.aligned;")
        return total.value

    return issue(acc, refs)


def wait_group(pending: int) -> None:
    """Waits until at most `pending` groups of wgmmas still read their tiles."""
    if not target.current().interpreted:
        plgpu.wgmma_wait(pending)


def wait(acc: jax.Array, pending: int = 0) -> jax.Array:
    """Waits for all but the last `pending` groups of wgmmas, and gives `acc` in `Layout.WGMMA`."""
    if target.current().interpreted:
        return acc

    @inline(IN_FLIGHT, returns=ptx.array(acc.shape, acc.dtype, WGMMA))
    def read(registers: Block) -> Block:
        ptx.asm(f"wgmma.wait_group.sync.aligned {pending};")
        # To the compiler the registers were ready all along: the barrier keeps their readers below the wait.
        return mgpu.optimization_barrier(registers).to_layout(mgpu.WGMMA_LAYOUT)

    return read(acc)


def resumed(sums: jax.Array) -> jax.Array:
    """An accumulator that starts from `sums`."""
    if target.current().interpreted:
        return sums

    @inline(WGMMA, returns=ptx.array(sums.shape, sums.dtype, IN_FLIGHT))
    def resume(registers: Block) -> Block:
        return mgpu.WGMMAAccumulator.from_registers(registers)._value

    return resume(sums)


def _words(array: Block) -> list[ir.Value]:
    """A thread's 32-bit registers, in the order that wgmma takes them."""
    if mgpu.bitwidth(array.mlir_dtype) == 32:
        return ptx.elements(*array.registers.flat)
    return [llvm.bitcast(ptx.integer(32), pair) for pair in array.registers.flat]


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
    column = iota(shape, 1, layout)
    both = (broadcast_along(x, shape, 0, layout) for x in pair)
    rows = jnp.zeros(shape, jnp.bfloat16)
    for i, term in enumerate(split_float.bfloat16_terms(jnp.where(column < BIAS_TERMS, *both), 3)):
        rows = jnp.where(column & (BIAS_TERMS - 1) == i, term, rows)
    return rows


def _selector(which: int) -> ir.Value:
    """A thread's word of a left operand that sums one bias's terms in a packed row.

    The row is read twice to make up `WGMMA_K`, so the entries are 0.5.
    """
    half = arith.andi(ptx.warpgroup_thread(), ptx.int32(2))
    is_mine = arith.cmpi(arith.CmpIPredicate.eq, half, ptx.int32(2 * which))
    return arith.select(is_mine, ptx.int32(_BF16_HALVES), ptx.int32(0))


def multiply_unrolled(
    a: Tile | jax.Array,
    b: Tile,
    acc: jax.Array | None = None,
    bias: ColumnBias | None = None,
    *,
    hoist: bool = True,
    depth: int | None = None,
) -> jax.Array:
    """Starts `acc + a·bᵀ` for 64 rows, as one group. Only `wait_unrolled` may read the result.

    `bias` adds a number to each column. The tensor cores do that too, as one more k step, because loading
    the numbers into every thread takes far more of shared memory's bandwidth.

    ptxas computes equal descriptors once, before any loop, and spills them if they are many. Without `hoist`
    it cannot tell that they are equal. Given a `depth`, the tiles must be zeros beyond so much of k.
    """
    if target.current().interpreted:
        result = _matmul(a, b) if bias is None else _matmul(a, b) + bias.read()
        return result if acc is None else acc + result

    (subtiles, rows, width), shared = b.subtiles.shape, ptx.read_only(SWIZZLED)
    n, whole = (rows, subtiles * width) if b.k_minor else (subtiles * width, rows)
    kind = "bf16" if b.dtype == jnp.bfloat16 else "f16"
    count, adds = n // 2, acc is not None  # a thread's floats, and whether the first step adds to them

    def mma(kind: str, left: str, adds: bool, *k_minor: bool) -> str:
        transposes = ", ".join(str(int(not x)) for x in k_minor)
        return (
            f"wgmma.mma_async.sync.aligned.m64n{n}k16.f32.{kind}.{kind} "
            f"{ptx.listed(0, count)}, {left}, b, {int(adds)}, 1, 1, {transposes};"
        )

    left_type, left = (shared, a.subtiles) if isinstance(a, Tile) else (WGMMA, a)

    @inline(left_type, shared, WGMMA, READ, returns=ptx.array((WGMMA_M, n), jnp.float32, WGMMA))
    def issue(left: Any, right: ir.Value, sums: Block | None, packed: Any) -> list[ir.Value]:
        def units(memref: ir.Value) -> ir.Value:
            start = arith.shrui(arith.andi(ptx.shared_address(memref), ptx.int32(0x3FFFF)), ptx.int32(4))
            return start if hoist else ptx.asm(_OPAQUE, "=r,r", start)[0]

        operands = [units(right), *([units(left)] if isinstance(a, Tile) else _words(left))]
        text = ["{ .reg .b32 low; .reg .b64 a, b;", "wgmma.fence.sync.aligned;"]
        for k in range(0, depth or whole, WGMMA_K):
            text.append(_describe("b", count, right, b.k_minor, k))
            if isinstance(a, Tile):
                text.append(_describe("a", count + 1, left, a.k_minor, k))
                text.append(mma(kind, "a", k > 0 or adds, a.k_minor, b.k_minor))
            else:
                text.append(mma(kind, ptx.listed(count + 1 + k // 4, 4), k > 0 or adds, b.k_minor))
        if bias is not None:  # Unswizzled, with 128 bytes to every eight rows.
            text.append(f"mov.b64 b, {{${count + len(operands)}, 8}};")
            text.append(mma("bf16", ptx.listed(count + len(operands) + 1, 4), True, True))
            operands += [units(packed), *[_selector(bias.which)] * 4]
        text.append("wgmma.commit_group.sync.aligned; }")
        tied = [] if sums is None else _words(sums)
        constraints = ",".join(["=f"] * count + ["r"] * len(operands) + [str(i) for i in range(len(tied))])
        return ptx.vectors(ptx.asm("\n".join(text), constraints, *operands, *tied), 2)

    return issue(left, b.subtiles, acc, bias and bias.packed)


def wait_unrolled(*results: jax.Array, pending: int = 0) -> Sequence[jax.Array]:
    """Waits for all but the last `pending` GEMMs, and gives their `results`, which are now safe to read."""
    if target.current().interpreted:
        return results
    plgpu.wgmma_wait(pending)
    # To the compiler the registers were ready all along: the barrier keeps their readers below the wait.
    return lax.optimization_barrier(results)


def multiply_leading(acc: jax.Array, a: Tile, b: Tile, dtype: DTypeLike, depth: int) -> jax.Array:
    """`acc + a·bᵀ`, once it is done, for tiles whose bytes are of `dtype`, and zeros beyond `depth`."""
    a, b = a._replace(element=dtype), b._replace(element=dtype)
    (acc,) = wait_unrolled(multiply_unrolled(a, b, acc, depth=depth))
    if target.current().interpreted:
        plgpu.commit_smem()  # as in `multiply`
    return acc
