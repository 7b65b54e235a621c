"""A vote among the threads of a warp."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith

from pallas_kernels import target
from pallas_kernels.primitives import ptx
from pallas_kernels.primitives.layouts import Layout
from pallas_kernels.primitives.registers import elements


def any_in_warp(flags: jax.Array, layout: Layout) -> jax.Array:
    """Whether any of this warp's `flags` is true. Warps may differ, so no barrier may depend on it."""
    if target.current().interpreted:
        return flags.any()

    @ptx.inline(arg_types=(layout,), return_type=plgpu.ShapeDtypeStruct((), jnp.dtype("int32"), ptx.SCALAR))
    def vote(_: Any, values: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        own = functools.reduce(
            arith.ori, [x for register in values.registers.flat for x in elements(register)]
        )
        text = "{ .reg .pred found; vote.sync.any.pred found, $1, -1; selp.b32 $0, 1, 0, found; }"
        (found,) = ptx.asm([ir.IntegerType.get_signless(32)], text, "=r,b", own)
        return mgpu.FragmentedArray.splat(found, (), is_signed=True)

    return vote(flags) > 0
