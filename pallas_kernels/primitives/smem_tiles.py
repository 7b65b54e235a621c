"""Moves registers in `Layout.WGMMA` to and from a 128-byte swizzled subtile of shared memory.

Indexing the ref does the same, but plans each transfer anew, and on a store loads the old value too. That
takes over half of the time to lower a GEMM.
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

from pallas_kernels import target
from pallas_kernels.primitives import ptx
from pallas_kernels.primitives.layouts import WGMMA, Ref
from pallas_kernels.primitives.ptx import Block, inline
from pallas_kernels.primitives.wgmma import SWIZZLE_BYTES, SWIZZLED

# A thread's first address. Of 16-bit rows, each lane names one of a warp's 16 to `stmatrix`. Of 32-bit rows,
# four lanes share one. A row's 16-byte chunks are swizzled by its number modulo 8.
_FIRST = {
    2: "and.b32 row, t, 15; bfe.u32 at, t, 4, 1; shl.b32 at, at, 4;",
    4: "bfe.u32 row, t, 2, 3; and.b32 at, t, 3; shl.b32 at, at, 3;",
}
_ADDRESS = """{{ .reg .b32 t, row, at, x; mov.u32 t, %tid.x; {}
and.b32 x, row, 7; shl.b32 x, x, 4; xor.b32 at, at, x;
bfe.u32 x, t, 5, 2; mad.lo.u32 row, x, 16, row; mad.lo.u32 $0, row, 128, at; }}"""
# Transposed, a warp has two chunks of every row, and each eight lanes name eight rows of one of them.
_TRANSPOSED_ADDRESS = """{ .reg .b32 t, row, at, x; mov.u32 t, %tid.x; and.b32 row, t, 7;
bfe.u32 at, t, 3, 1; bfe.u32 x, t, 5, 2; mad.lo.u32 at, x, 2, at; xor.b32 at, at, row; shl.b32 at, at, 4;
bfe.u32 x, t, 4, 1; mad.lo.u32 row, x, 8, row; mad.lo.u32 $0, row, 128, at; }"""


def _accesses(subtile: ir.Value, values: np.ndarray, itemsize: int) -> Iterator[tuple[ir.Value, int, Any]]:
    """For each instruction, its address, a further offset, and a view of its share of the registers."""
    (own,) = ptx.asm(_ADDRESS.format(_FIRST[itemsize]), "=r", pure=True)
    base = ptx.shared_address(subtile)
    groups = values.reshape(len(values), 4, 8 // itemsize)  # 64 rows, 32 bytes, registers
    for across in range(4):
        address = arith.addi(base, arith.xori(own, ptx.int32(32 * across)))
        for down, group in enumerate(groups[:, across]):
            if itemsize == 2:
                yield address, 64 * down * SWIZZLE_BYTES, group
            else:
                yield from ((address, (64 * down + 8 * i) * SWIZZLE_BYTES, group[i : i + 1]) for i in (0, 1))


def write(subtile_smem: Ref, value: jax.Array) -> None:
    """`subtile_smem[...] = value`, for whole subtiles of 64 rows or a multiple, in 16 or 32 bits."""
    if target.current().interpreted:
        subtile_smem[...] = value
        return

    @inline(plgpu.RefType(SWIZZLED), WGMMA)
    def store(subtile: ir.Value, array: Block) -> None:
        itemsize = value.dtype.itemsize
        word = ptx.integer(16 * itemsize)
        for address, offset, group in _accesses(subtile, array.registers, itemsize):
            words = [llvm.bitcast(word, register) for register in group]
            if itemsize == 2:
                instruction = f"stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0+{offset}], {{$1, $2, $3, $4}};"
                ptx.asm(instruction, "r,r,r,r,r", address, *words)
            else:
                ptx.asm(f"st.shared.b64 [$0+{offset}], $1;", "r,l", address, *words)

    store(subtile_smem, value)


def write_transposed(subtile_smem: Ref, value: jax.Array) -> None:
    """`subtile_smem[...] = value.T`, for one subtile of 64 by 64 in 16 bits."""
    if target.current().interpreted:
        subtile_smem[...] = value.T
        return

    @inline(plgpu.RefType(SWIZZLED), WGMMA)
    def store(subtile: ir.Value, array: Block) -> None:
        (own,) = ptx.asm(_TRANSPOSED_ADDRESS, "=r", pure=True)
        address = arith.addi(ptx.shared_address(subtile), own)
        for i, group in enumerate(array.registers.reshape(4, 4)):
            instruction = f"stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [$0+{16 * i * SWIZZLE_BYTES}], "
            words = [llvm.bitcast(ptx.integer(32), register) for register in group]
            ptx.asm(instruction + "{$1, $2, $3, $4};", "r,r,r,r,r", address, *words)

    store(subtile_smem, value)


def read(subtile_smem: Ref) -> jax.Array:
    """`subtile_smem[...]` in `Layout.WGMMA`, for the same subtiles in 16 bits."""
    if target.current().interpreted:
        return subtile_smem[...]

    @inline(ptx.read_only(SWIZZLED), returns=ptx.array(subtile_smem.shape, subtile_smem.dtype, WGMMA))
    def load(subtile: ir.Value) -> Any:
        values = np.empty(mgpu.WGMMA_LAYOUT.registers_shape(subtile_smem.shape), object)
        for address, offset, group in _accesses(subtile, values, itemsize=2):
            for i, bits in enumerate(ptx.load_matrices(address, offset)):
                group[i] = llvm.bitcast(ptx.vector_type(2, subtile_smem.dtype), bits)
        return values.flat

    return load(subtile_smem)


def read_transposed(subtile_smem: Ref) -> jax.Array:
    """`subtile_smem[...].T` in `Layout.WGMMA`, for one subtile of 64 by 64 in 16 bits."""
    if target.current().interpreted:
        return subtile_smem[...].T

    @inline(ptx.read_only(SWIZZLED), returns=ptx.array(subtile_smem.shape, subtile_smem.dtype, WGMMA))
    def load(subtile: ir.Value) -> Iterator[ir.Value]:
        (own,) = ptx.asm(_TRANSPOSED_ADDRESS, "=r", pure=True)
        address = arith.addi(ptx.shared_address(subtile), own)
        for i in range(4):
            for bits in ptx.load_matrices(address, 16 * i * SWIZZLE_BYTES, transposed=True):
                yield llvm.bitcast(ptx.vector_type(2, subtile_smem.dtype), bits)

    return load(subtile_smem)


def to_float32(value: jax.Array) -> jax.Array:
    """`astype`, in `Layout.WGMMA`. For a pair of bfloat16 this takes two instructions, and Mosaic three."""
    if target.current().interpreted or value.dtype != jnp.bfloat16:
        return value.astype(jnp.float32)

    @inline(WGMMA, returns=ptx.array(value.shape, jnp.float32, WGMMA))
    def widen(array: Block) -> Iterator[ir.Value]:
        for pair in array.registers.flat:
            word = llvm.bitcast(ptx.integer(32), pair)
            halves = arith.shli(word, ptx.int32(16)), arith.andi(word, ptx.int32(-1 << 16))
            yield ptx.from_words(halves, jnp.float32)

    return widen(value)
