"""Moves registers in `Layout.WGMMA` to and from a 128-byte swizzled subtile of shared memory.

Indexing the ref does the same, but plans each transfer anew, and on a store loads the old value too. That
takes over half of the time to lower a GEMM.
"""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

from pallas_kernels import target
from pallas_kernels.primitives import ptx, registers
from pallas_kernels.primitives.layouts import Ref
from pallas_kernels.primitives.ptx import inline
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
    i32 = ir.IntegerType.get_signless(32)
    (own,) = ptx.asm([i32], _ADDRESS.format(_FIRST[itemsize]), "=r", pure=True)
    base = ptx.shared_address(subtile)
    groups = values.reshape(len(values), 4, 8 // itemsize)  # 64 rows, 32 bytes, registers
    for across in range(4):
        address = arith.addi(base, arith.xori(own, mgpu.c(32 * across, i32)))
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

    @inline(arg_types=(plgpu.RefType(SWIZZLED), plgpu.Layout.WGMMA))
    def store(_: Any, subtile: ir.Value, array: mgpu.FragmentedArray) -> None:
        itemsize = value.dtype.itemsize
        word = ir.IntegerType.get_signless(16 * itemsize)
        for address, offset, group in _accesses(subtile, array.registers, itemsize):
            words = [llvm.bitcast(word, register) for register in group]
            if itemsize == 2:
                instruction = f"stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0+{offset}], {{$1, $2, $3, $4}};"
                ptx.statement(instruction, "r,r,r,r,r", address, *words)
            else:
                ptx.statement(f"st.shared.b64 [$0+{offset}], $1;", "r,l", address, *words)

    store(subtile_smem, value)


def write_transposed(subtile_smem: Ref, value: jax.Array) -> None:
    """`subtile_smem[...] = value.T`, for one subtile of 64 by 64 in 16 bits."""
    if target.current().interpreted:
        subtile_smem[...] = value.T
        return

    @inline(arg_types=(plgpu.RefType(SWIZZLED), plgpu.Layout.WGMMA))
    def store(_: Any, subtile: ir.Value, array: mgpu.FragmentedArray) -> None:
        i32 = ir.IntegerType.get_signless(32)
        (own,) = ptx.asm([i32], _TRANSPOSED_ADDRESS, "=r", pure=True)
        address = arith.addi(ptx.shared_address(subtile), own)
        for i, group in enumerate(array.registers.reshape(4, 4)):
            instruction = f"stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [$0+{16 * i * SWIZZLE_BYTES}], "
            words = [llvm.bitcast(i32, register) for register in group]
            ptx.statement(instruction + "{$1, $2, $3, $4};", "r,r,r,r,r", address, *words)

    store(subtile_smem, value)


def read(subtile_smem: Ref) -> jax.Array:
    """`subtile_smem[...]` in `Layout.WGMMA`, for the same subtiles in 16 bits."""
    if target.current().interpreted:
        return subtile_smem[...]
    shape, dtype = subtile_smem.shape, subtile_smem.dtype

    @inline(
        arg_types=(ptx.read_only(SWIZZLED),),
        return_type=plgpu.ShapeDtypeStruct(shape, dtype, plgpu.Layout.WGMMA),
    )
    def load(_: Any, subtile: ir.Value) -> mgpu.FragmentedArray:
        values = np.empty(mgpu.WGMMA_LAYOUT.registers_shape(shape), object)
        pair = ir.VectorType.get((2,), ir.MemRefType(subtile.type).element_type)
        for address, offset, group in _accesses(subtile, values, itemsize=2):
            for i, bits in enumerate(ptx.load_matrices(address, offset)):
                group[i] = llvm.bitcast(pair, bits)
        return registers.fragments(list(values.flat), shape, plgpu.Layout.WGMMA)

    return load(subtile_smem)
