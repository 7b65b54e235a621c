"""Moves a float32 accumulator's leading 16 bits into half as many registers of their own, and back.

The split is exact. Both directions are PTX because, given casts, the compiler keeps the leading bits as whole
floats, for which there is no room beside the largest tile.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import llvm

from pallas_kernels import target
from pallas_kernels.primitives import ptx, registers
from pallas_kernels.primitives.ptx import inline

WGMMA = plgpu.Layout.WGMMA

_SPLIT = """{ .reg .b32 a, b; mov.b32 a, $3; mov.b32 b, $4; prmt.b32 $0, a, b, 0x7632;
and.b32 a, a, 0xffff0000; and.b32 b, b, 0xffff0000; sub.f32 $1, $3, a; sub.f32 $2, $4, b; }"""
_JOIN = """{ .reg .b32 a, b; shl.b32 a, $2, 16; and.b32 b, $2, 0xffff0000;
add.f32 $0, $3, a; add.f32 $1, $4, b; }"""


def _run(code: str, constraints: str, kinds: list[ir.Type], words: list[ir.Value], pair: ir.Value) -> Any:
    """The results of `code`, the last two of which are floats and become a pair."""
    *rest, a, b = ptx.asm(kinds, code, constraints, *words, *registers.elements(pair))
    return *rest, registers.from_elements([a, b])


def split(total: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`total` truncated to bfloat16, and what that leaves."""
    if target.current().interpreted:
        leading = lax.bitcast_convert_type(lax.bitcast_convert_type(total, jnp.int32) & -65536, jnp.float32)
        return leading.astype(jnp.bfloat16), total - leading
    kinds = tuple(plgpu.ShapeDtypeStruct(total.shape, jnp.dtype(t), WGMMA) for t in ("bfloat16", "float32"))

    @inline(arg_types=(WGMMA,), return_type=kinds)
    def cut(_: Any, value: mgpu.FragmentedArray) -> tuple[mgpu.FragmentedArray, ...]:
        types = [ir.IntegerType.get_signless(32), value.mlir_dtype, value.mlir_dtype]
        words, rests = zip(
            *(_run(_SPLIT, "=r,=f,=f,f,f", types, [], r) for r in value.registers.flat), strict=True
        )
        pairs = [llvm.bitcast(ir.VectorType.get((2,), ir.BF16Type.get()), word) for word in words]
        return tuple(registers.fragments(each, total.shape, WGMMA) for each in (pairs, rests))

    return cut(total)


def join(leading: jax.Array, rest: jax.Array) -> jax.Array:
    """`leading + rest`, in float32."""
    if target.current().interpreted:
        return leading.astype(jnp.float32) + rest

    @inline(arg_types=(WGMMA, WGMMA), return_type=plgpu.ShapeDtypeStruct(rest.shape, rest.dtype, WGMMA))
    def add(_: Any, high: mgpu.FragmentedArray, low: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        words = (llvm.bitcast(ir.IntegerType.get_signless(32), pair) for pair in high.registers.flat)
        both = zip(words, low.registers.flat, strict=True)
        sums = [_run(_JOIN, "=f,=f,r,f,f", [low.mlir_dtype] * 2, [word], pair)[0] for word, pair in both]
        return registers.fragments(sums, rest.shape, WGMMA)

    return add(leading, rest)
