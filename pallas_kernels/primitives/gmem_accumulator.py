"""Float32 accumulators in global memory, in an order that lets each thread move 16 bytes at a time.

`load` and `store` keep a matrix in two bfloat16 arrays of its shape, its `halves`. A thread's floats lie
where it would store its bfloat16 results. In the interpreter, each half has 16 bits of every float.

`reduce_add` is a bulk TMA reduction, which Pallas lacks. Its blocks of 64 × 64 are in fragment order, that of
a warpgroup's registers, which has no bank conflicts. The interpreter's are row-major, and added at once.
`add_from_registers` does the same with scalar reductions, which every GPU has.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith

from pallas_kernels import target
from pallas_kernels.primitives import masked, ptx
from pallas_kernels.primitives.layouts import WARPGROUP_SIZE, WGMMA, WGMMA_M, Layout, Ref
from pallas_kernels.primitives.masked import Index
from pallas_kernels.primitives.ptx import READ, SCALAR, WRITE, Block, inline

ALIGNMENT = 32  # It must divide the number of columns, since floats are permuted within that many.
WIDE = plgpu.Layout.WGMMA_UPCAST_4X  # A thread has its rows of `WGMMA`, but 8 adjacent columns and not 2.
BLOCK = (WGMMA_M, WGMMA_M)
_FLOATS = math.prod(BLOCK) // WARPGROUP_SIZE  # of a block in each thread


def _accesses(
    halves: Sequence[Ref], memrefs: Sequence[ir.Value], at: Any, registers: np.ndarray, shape: tuple[int, ...]
) -> Iterator[tuple[np.ndarray, ir.Value, ir.Value]]:
    """A view of each two `registers` that move together, their address, and whether it is in the array."""
    groups = registers.reshape(-1, len(halves), 2, 2)  # 32 columns, half, register, row
    for half, (ref, memref) in enumerate(zip(halves, memrefs, strict=True)):
        for i, (address, inside) in enumerate(masked.vectors(ref, memref, at, shape, WIDE)):
            yield groups[i // 2, half, :, i % 2], address, inside


def load(halves: Sequence[Ref], at: Index, shape: tuple[int, ...]) -> jax.Array:
    """Block number `at`, in `Layout.WGMMA`."""
    if target.current().interpreted:
        bits = jnp.stack([masked.load(half, at, shape, WGMMA) for half in halves], -1)
        return lax.bitcast_convert_type(bits, jnp.float32)

    @inline(READ, SCALAR, returns=ptx.array(shape, jnp.float32, WGMMA))
    def read(memrefs: Any, at: Any) -> Any:
        registers = np.empty(mgpu.WGMMA_LAYOUT.registers_shape(shape), object)
        for pair, address, inside in _accesses(halves, memrefs, at, registers, shape):
            floats = ptx.load(ptx.vector_type(4, jnp.float32), address, inside)
            pair[0], pair[1] = (mgpu.utils.vector_slice(floats, slice(i, i + 2)) for i in (0, 2))
        return registers.flat

    return read(halves, at)


def store(halves: Sequence[Ref], at: Index, block: jax.Array, *, add: bool) -> None:
    """Sets block number `at`, or adds to it. Each float has one writer, so the order of addition is fixed."""
    if target.current().interpreted:
        bits = lax.bitcast_convert_type(block + load(halves, at, block.shape) if add else block, jnp.bfloat16)
        for i, half in enumerate(halves):
            masked.store(half, at, bits[..., i], WGMMA)
        return

    @inline(WRITE, SCALAR, WGMMA)
    def write(memrefs: Any, at: Any, value: Block) -> None:
        instruction = f"@$1 {'red.global.add' if add else 'st.global'}.v4.f32 [$0], {{$2, $3, $4, $5}};"
        for pair, *place in _accesses(halves, memrefs, at, value.registers, block.shape):
            ptx.asm(instruction, "l,b,f,f,f,f", *place, *ptx.elements(*pair))

    write(halves, at, block)


def _own_floats(memref: ir.Value) -> ir.Value:
    return ptx.pointer(memref, arith.muli(ptx.warpgroup_thread(), ptx.int32(4)))


def store_fragments(smem: Ref, block: jax.Array) -> None:
    """For a warpgroup: stores a block to shared memory."""
    if target.current().interpreted:
        smem[...] = block
        return

    @inline(WRITE, WGMMA)
    def write(memref: ir.Value, block: Block) -> None:
        text = "".join(
            f"st.shared.v4.f32 [$0+{4 * WARPGROUP_SIZE * i}], {ptx.listed(1 + i, 4)};"
            for i in range(0, _FLOATS, 4)
        )
        ptx.asm(text, "r" + ",f" * _FLOATS, _own_floats(memref), *ptx.elements(*block.registers.flat))

    write(smem, block)


def load_fragments(gmem: Ref) -> jax.Array:
    """For a warpgroup: loads a block from global memory, past L1, where it may be stale."""
    if target.current().interpreted:
        return gmem[...]

    @inline(READ, returns=ptx.array(BLOCK, gmem.dtype, WGMMA))
    def read(memref: ir.Value) -> list[ir.Value]:
        text = "".join(
            f"ld.relaxed.gpu.global.v4.f32 {ptx.listed(i, 4)}, [${_FLOATS}+{4 * WARPGROUP_SIZE * i}];"
            for i in range(0, _FLOATS, 4)
        )
        return ptx.vectors(ptx.asm(text, "=f," * _FLOATS + "l", _own_floats(memref)), 2)

    return read(gmem)


def _each_float(text: str, count: int) -> str:
    """`text` for each of a thread's floats, given its operand and its offset. A warp's are adjacent."""
    return "".join(text.format(i, 4 * WARPGROUP_SIZE * i) for i in range(count))


def add_from_registers(gmem: Ref, block: jax.Array, layout: Layout, *, is_first: bool) -> None:
    """For a warpgroup: adds `block` to `gmem`, which has its shape, or if `is_first` stores it."""
    if target.current().interpreted:
        gmem[...] = block if is_first else gmem[...] + block
        return

    @inline(WRITE, layout)
    def write(memref: ir.Value, block: Block) -> None:
        floats = ptx.elements(*block.registers.flat)
        instruction = "st.relaxed.gpu.global.f32" if is_first else "red.relaxed.gpu.global.add.f32"
        text = _each_float(f"{instruction} [${len(floats)}+{{1}}], ${{0}};", len(floats))
        ptx.asm(text, "f," * len(floats) + "l", *floats, ptx.pointer(memref, ptx.warpgroup_thread()))

    write(gmem, block)


def load_sums(gmem: Ref, layout: Layout) -> jax.Array:
    """For a warpgroup: what `add_from_registers` has summed."""
    if target.current().interpreted:
        return gmem[...]

    @inline(READ, returns=ptx.array(gmem.shape, gmem.dtype, layout))
    def read(memref: ir.Value) -> list[ir.Value]:
        count = math.prod(gmem.shape) // WARPGROUP_SIZE
        text = _each_float(f"ld.relaxed.gpu.global.f32 ${{0}}, [${count}+{{1}}];", count)
        return ptx.vectors(ptx.asm(text, "=f," * count + "l", ptx.pointer(memref, ptx.warpgroup_thread())), 2)

    return read(gmem)


def reduce_add(smem: Ref, gmem: Ref, is_first: jax.Array) -> None:
    """For a warp: starts adding `smem` to `gmem`, or if `is_first` copying it, and waits until it is read."""
    if target.current().interpreted:
        gmem[...] = jnp.where(is_first, 0, gmem[...]) + smem[...]
        return
    operands = f"[$0], [at], {4 * math.prod(smem.shape)};"
    text = (
        f"{ptx.ELECT_ONE} .reg .pred first, later; .reg .b32 at; cvt.u32.u64 at, $1;"
        "setp.ne.and.b32 first|later, $2, 0, one;"
        f"@first cp.async.bulk.global.shared::cta.bulk_group {operands}"
        f"@later cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 {operands}"
        "cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;"
    )
    ptx.on_scalars(text, gmem, smem, is_first.astype(jnp.int32))
