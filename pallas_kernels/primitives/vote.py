"""A vote among the threads of a warp."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

from pallas_kernels import target
from pallas_kernels.primitives import ptx
from pallas_kernels.primitives.layouts import Layout
from pallas_kernels.primitives.registers import elements


def any_in_warp(flags: jax.Array, layout: Layout) -> jax.Array:
    """Whether any of this warp's `flags` is true. Warps may differ, so no barrier may depend on it."""
    if target.current().interpreted:
        return flags.any()

    @ptx.inline(arg_types=(layout,), return_type=plgpu.ShapeDtypeStruct((), jnp.dtype(bool), ptx.SCALAR))
    def vote(_: Any, values: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        bit = ir.IntegerType.get_signless(1)
        own = functools.reduce(arith.ori, [llvm.bitcast(bit, register) for register in values.registers.flat])
        (found,) = ptx.asm([bit], "vote.sync.any.pred $0, $1, -1;", "=b,b", own)
        return mgpu.FragmentedArray.splat(found, (), is_signed=False)

    return vote(flags)


def any_exceeds(total: jax.Array, limit: float) -> jax.Array:
    """Whether any entry in this warp's rows does."""
    if target.current().interpreted:
        return (total > limit).any()

    @ptx.inline(
        arg_types=(plgpu.Layout.WGMMA,),
        return_type=plgpu.ShapeDtypeStruct((), jnp.dtype("int32"), ptx.SCALAR),
    )
    def vote(_: Any, total: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        text = (
            "{ .reg .f32 a, b; .reg .pred over; max.f32 a, $1, $2; max.f32 b, $3, $4; max.f32 a, a, b;"
            f"setp.gt.f32 over, a, {limit}; vote.sync.any.pred over, over, -1; selp.b32 $0, 1, 0, over; }}"
        )
        i32 = ir.IntegerType.get_signless(32)
        result = llvm.inline_asm(
            i32,
            [x for r in total.registers.flat for x in elements(r)],
            text,
            "=r,f,f,f,f",
            has_side_effects=True,
        )
        return mgpu.FragmentedArray.splat(result, (), is_signed=True)

    return vote(total) > 0
