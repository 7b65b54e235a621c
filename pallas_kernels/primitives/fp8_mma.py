"""What the fp8 GEMM needs around wgmma: a transposed A operand, and a higher-precision accumulator.

wgmma takes a transposed fp8 A operand `[k, m]` only from registers, so it is loaded with `ldmatrix.trans`.
A weight's gradient sums over tokens, so this spares a step's widest arrays a transposed copy. `ldmatrix`
transposes pairs of bytes, so a thread gets the neighbouring rows 2g and 2g + 1 where the tensor cores expect
g and g + 8. The accumulator's rows come out in that order too, and are put right once, at the tile's end.

`split` moves a float32 accumulator's leading 16 bits into half as many registers of their own, exactly, and
`join` moves them back. Both are PTX because, given casts, the compiler keeps the leading bits as whole
floats, for which there is no room beside the largest tile.
"""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

from pallas_kernels import target
from pallas_kernels.primitives import barriers, ptx
from pallas_kernels.primitives.layouts import WGMMA, WGMMA_M, Ref
from pallas_kernels.primitives.ptx import Block, inline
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

_SPLIT = """{ .reg .b32 a, b; mov.b32 a, $3; mov.b32 b, $4; prmt.b32 $0, a, b, 0x7632;
and.b32 a, a, 0xffff0000; and.b32 b, b, 0xffff0000; sub.f32 $1, $3, a; sub.f32 $2, $4, b; }"""
_JOIN = """{ .reg .b32 a, b; shl.b32 a, $2, 16; and.b32 b, $2, 0xffff0000;
add.f32 $0, $3, a; add.f32 $1, $4, b; }"""


def read_transposed(subtile_smem: Ref, consumer_index: jax.Array) -> jax.Array:
    """One of two consumers' `[64, 128]` of the transposed subtile, for `wgmma.multiply`."""
    if target.current().interpreted:
        return lax.dynamic_slice_in_dim(subtile_smem[...].T, consumer_index * WGMMA_M, WGMMA_M)
    kind = ptx.array((WGMMA_M, SWIZZLE_BYTES), subtile_smem.dtype, plgpu.Layout.WGMMA_8BIT)

    @inline(ptx.read_only(SWIZZLED), returns=kind)
    def load(subtile: ir.Value) -> list[ir.Value]:
        address = arith.addi(ptx.shared_address(subtile), ptx.asm(_ADDRESS, "=r", pure=True)[0])
        selectors = [ptx.asm(_SELECTORS, "=r,r", ptx.int32(s), pure=True)[0] for s in (_EVEN, _ODD)]
        words = []
        for k in range(0, SWIZZLE_BYTES, 32):
            matrices = ptx.load_matrices(address, k * SWIZZLE_BYTES, transposed=True)
            words += [mgpu.utils.prmt(matrices[i], matrices[i + 1], s) for i in (0, 2) for s in selectors]
        return [mgpu.utils.bitcast(word, ptx.vector_type(4, kind.dtype)) for word in words]

    operand = load(subtile_smem)
    barriers.fence_proxy_async()  # TMA must not overtake these loads when it refills the subtile.
    return operand


def in_order(acc: jax.Array) -> jax.Array:
    """The accumulator of a GEMM on `read_transposed`, with its rows where `Layout.WGMMA` has them."""
    if target.current().interpreted:
        return acc

    @inline(WGMMA, returns=ptx.array(acc.shape, acc.dtype, WGMMA))
    def exchange(value: Block) -> Iterator[ir.Value]:
        for rows in value.registers.reshape(-1, 2):
            columns = zip(*map(ptx.elements, rows), strict=True)
            exchanged = [ptx.asm(_EXCHANGE, "=f,=f,f,f", *column) for column in columns]
            yield from map(ptx.from_elements, zip(*exchanged, strict=True))

    return exchange(acc)


def split(total: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`total` truncated to bfloat16, and what that leaves."""
    if target.current().interpreted:
        leading = lax.bitcast_convert_type(lax.bitcast_convert_type(total, jnp.int32) & -65536, jnp.float32)
        return leading.astype(jnp.bfloat16), total - leading

    @inline(
        WGMMA, returns=tuple(ptx.array(total.shape, dtype, WGMMA) for dtype in (jnp.bfloat16, jnp.float32))
    )
    def cut(value: Block) -> tuple[list[ir.Value], list[ir.Value]]:
        results = [ptx.asm(_SPLIT, "=r,=f,=f,f,f", *ptx.elements(pair)) for pair in value.registers.flat]
        leading = [llvm.bitcast(ptx.vector_type(2, jnp.bfloat16), word) for word, *_ in results]
        return leading, [ptx.from_elements(rest) for _, *rest in results]

    return cut(total)


def join(leading: jax.Array, rest: jax.Array) -> jax.Array:
    """`leading + rest`, in float32."""
    if target.current().interpreted:
        return leading.astype(jnp.float32) + rest

    @inline(WGMMA, WGMMA, returns=ptx.array(rest.shape, rest.dtype, WGMMA))
    def add(high: Block, low: Block) -> Iterator[ir.Value]:
        for top, pair in zip(high.registers.flat, low.registers.flat, strict=True):
            word = llvm.bitcast(ptx.integer(32), top)
            yield ptx.from_elements(ptx.asm(_JOIN, "=f,=f,r,f,f", word, *ptx.elements(pair)))

    return add(leading, rest)
