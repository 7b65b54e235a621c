"""A transposed fp8 A operand `[k, m]`, which wgmma takes only from registers, loaded with `ldmatrix.trans`.

A weight's gradient sums over tokens, so this spares a step's widest arrays a transposed copy. `ldmatrix`
transposes pairs of bytes, so a thread gets the neighbouring rows 2g and 2g + 1 where the tensor cores expect
g and g + 8. The accumulator's rows come out in that order too, and are put right once, at the tile's end.
"""

from typing import Any

import jax
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, vector

from pallas_kernels import target
from pallas_kernels.primitives import barriers, ptx, registers
from pallas_kernels.primitives.layouts import WGMMA_M, Ref
from pallas_kernels.primitives.ptx import inline
from pallas_kernels.primitives.wgmma import SWIZZLE_BYTES, SWIZZLED

# A warp's 16 rows are one 16-byte chunk of each row of the subtile. A lane needs four adjacent values of k,
# two from each of two matrices. Half of the lanes take them in the other order, or banks would conflict.
_ADDRESS = """{ .reg .b32 t, k, x; mov.u32 t, %tid.x;
bfe.u32 k, t, 2, 1; bfe.u32 x, t, 3, 1; xor.b32 k, k, x; and.b32 x, t, 1; mad.lo.u32 k, k, 2, x;
bfe.u32 x, t, 1, 2; mad.lo.u32 k, x, 4, k; bfe.u32 x, t, 4, 1; mad.lo.u32 k, x, 16, k;
bfe.u32 x, t, 5, 3; and.b32 t, k, 7; xor.b32 x, x, t; shl.b32 x, x, 4; mad.lo.u32 $0, k, 128, x; }"""
_SELECTORS = """{ .reg .b32 t; mov.u32 t, %tid.x;
bfe.s32 t, t, 1, 1; and.b32 t, t, 0x4444; xor.b32 $0, t, $1; }"""
_EVEN, _ODD = 0x6420, 0x7531

_EXCHANGE = """{ .reg .b32 t, g, from, a, b; .reg .pred low, odd; mov.u32 t, %tid.x;
bfe.u32 g, t, 2, 3; setp.lt.u32 low, g, 4; and.b32 from, g, 1; setp.ne.u32 odd, from, 0;
shr.u32 g, g, 1; mad.lo.u32 g, from, 4, g; and.b32 t, t, 3; mad.lo.u32 from, g, 4, t;
selp.b32 a, $2, $3, low; shfl.sync.idx.b32 a, a, from, 31, -1; xor.b32 from, from, 16;
selp.b32 b, $3, $2, low; shfl.sync.idx.b32 b, b, from, 31, -1;
selp.b32 $0, b, a, odd; selp.b32 $1, a, b, odd; }"""


def read(subtile_smem: Ref, consumer_index: jax.Array) -> jax.Array:
    """One of two consumers' `[64, 128]` of the transposed subtile, for `wgmma.multiply`."""
    if target.current().interpreted:
        return jax.lax.dynamic_slice_in_dim(subtile_smem[...].T, consumer_index * WGMMA_M, WGMMA_M)
    kind = plgpu.ShapeDtypeStruct((WGMMA_M, SWIZZLE_BYTES), subtile_smem.dtype, plgpu.Layout.WGMMA_8BIT)

    @inline(arg_types=(ptx.read_only(SWIZZLED),), return_type=kind)
    def load(_: Any, subtile: ir.Value) -> mgpu.FragmentedArray:
        i32 = ir.IntegerType.get_signless(32)
        base = ptx.shared_address(subtile)
        address = arith.addi(base, ptx.asm([i32], _ADDRESS, "=r", pure=True)[0])
        selectors = [ptx.asm([i32], _SELECTORS, "=r,r", ptx.int32(s), pure=True)[0] for s in (_EVEN, _ODD)]
        words = []
        for k in range(0, SWIZZLE_BYTES, 32):
            matrices = ptx.load_matrices(address, k * SWIZZLE_BYTES, transposed=True)
            words += [mgpu.utils.prmt(matrices[i], matrices[i + 1], s) for i in (0, 2) for s in selectors]
        four = ir.VectorType.get((4,), ir.MemRefType(subtile.type).element_type)
        return registers.fragments(
            [mgpu.utils.bitcast(word, four) for word in words], kind.shape, kind.layout
        )

    operand = load(subtile_smem)
    barriers.fence_proxy_async()  # TMA must not overtake these loads when it refills the subtile.
    return operand


def in_order(acc: jax.Array) -> jax.Array:
    """The accumulator of a GEMM on what `read` gave, with its rows where `Layout.WGMMA` has them."""
    if target.current().interpreted:
        return acc
    kind = plgpu.ShapeDtypeStruct(acc.shape, acc.dtype, plgpu.Layout.WGMMA)

    @inline(arg_types=(kind.layout,), return_type=kind)
    def exchange(_: Any, value: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        def column(rows: np.ndarray, i: int) -> list[ir.Value]:
            own = [vector.extract(row, [], [i]) for row in rows]
            return ptx.asm([value.mlir_dtype] * 2, _EXCHANGE, "=f,=f,f,f", *own)

        pairs = [
            registers.from_elements(pair)
            for rows in value.registers.reshape(-1, 2)
            for pair in zip(column(rows, 0), column(rows, 1), strict=True)
        ]
        return registers.fragments(pairs, kind.shape, kind.layout)

    return exchange(acc)
