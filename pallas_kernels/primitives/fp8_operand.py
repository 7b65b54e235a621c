"""An fp8 operand `[k, m]`, which tensor cores take only from registers, transposed on the way there.

That spares the widest arrays of a step, whose tokens a weight's gradient sums over, a transposed copy.
`ldmatrix` transposes pairs of bytes, so a thread gets the neighbouring rows 2g and 2g + 1 where the tensor
cores expect g and g + 8. The product's rows come out in that order too, and are put right once, at its end.
"""

from typing import Any

import jax
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from pallas_kernels import target
from pallas_kernels.primitives import barriers, ptx
from pallas_kernels.primitives import registers as primitives_registers
from pallas_kernels.primitives.layouts import Ref
from pallas_kernels.primitives.ptx import inline
from pallas_kernels.primitives.wgmma import PANEL_BYTES, SWIZZLED

ROWS = 64  # of a consumer, two of which share a panel

# A warp's 16 rows are one 16-byte chunk of each row of the panel. A lane needs four adjacent values of k, two
# from each of two matrices. Half of the lanes take them in the other order, or banks would clash.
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


def read(panel_smem: Ref, member: jax.Array) -> jax.Array:
    """Consumer number `member`'s `[64, 128]` of the transposed panel, for `tensor_core.multiply`."""
    if target.current().interpreted:
        return jax.lax.dynamic_slice_in_dim(panel_smem[...].T, member * ROWS, ROWS)
    kind = plgpu.ShapeDtypeStruct((ROWS, PANEL_BYTES), panel_smem.dtype, plgpu.Layout.WGMMA_8BIT)

    @inline(arg_types=(ptx.read_only(SWIZZLED),), return_type=kind)
    def load(_: Any, panel: ir.Value) -> mgpu.FragmentedArray:
        i32 = ir.IntegerType.get_signless(32)
        base = ptx.shared_address(panel)
        address = arith.addi(base, llvm.inline_asm(i32, [], _ADDRESS, "=r"))
        selectors = [llvm.inline_asm(i32, [mgpu.c(s, i32)], _SELECTORS, "=r,r") for s in (_EVEN, _ODD)]
        words = []
        for k in range(0, PANEL_BYTES, 32):
            matrices = ptx.load_matrices(address, k * PANEL_BYTES, transposed=True)
            words += [mgpu.utils.prmt(matrices[i], matrices[i + 1], s) for i in (0, 2) for s in selectors]
        four = ir.VectorType.get((4,), ir.MemRefType(panel.type).element_type)
        return primitives_registers.fragments(
            [mgpu.utils.bitcast(word, four) for word in words], kind.shape, kind.layout
        )

    operand = load(panel_smem)
    barriers.fence_proxy_async()  # TMA must not overtake these loads when it refills the panel.
    return operand


def in_order(acc: jax.Array) -> jax.Array:
    """The float32 product of what `read` gave, with its rows where `Layout.WGMMA` has them."""
    if target.current().interpreted:
        return acc
    kind = plgpu.ShapeDtypeStruct(acc.shape, acc.dtype, plgpu.Layout.WGMMA)

    @inline(arg_types=(kind.layout,), return_type=kind)
    def exchange(_: Any, value: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        f32, registers = value.mlir_dtype, []

        def column(rows: np.ndarray, i: int) -> list[ir.Value]:
            own, pair = [vector.extract(row, [], [i]) for row in rows], llvm.StructType.get_literal([f32] * 2)
            both = llvm.inline_asm(pair, own, _EXCHANGE, "=f,=f,f,f", has_side_effects=True)
            return [llvm.extractvalue(f32, both, [j]) for j in range(2)]

        for rows in value.registers.reshape(-1, 2):
            pairs = zip(column(rows, 0), column(rows, 1), strict=True)
            registers += [vector.from_elements(rows[0].type, list(pair)) for pair in pairs]
        return primitives_registers.fragments(registers, kind.shape, kind.layout)

    return exchange(acc)
