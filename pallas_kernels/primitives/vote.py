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
