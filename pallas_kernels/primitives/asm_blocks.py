"""Passes operands and results to blocks of several PTX instructions."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith

from pallas_kernels.primitives import ptx
from pallas_kernels.primitives.layouts import WARPGROUP_SIZE
from pallas_kernels.primitives.registers import fragments, from_elements

ELECT_ONE = ".reg .pred one; elect.sync _|one, -1;"  # `one` is then true in one lane of the warp.


def on_scalars(text: str, *args: Any) -> None:
    """Runs instructions on int32 scalars and on the addresses of slices of refs, as `$0` onwards."""

    @ptx.inline(arg_types=[plgpu.RefType() if hasattr(x, "transforms") else ptx.SCALAR for x in args])
    def instructions(_: Any, *args: Any) -> None:
        values = [mgpu.utils.memref_ptr(x) if isinstance(x, ir.Value) else x.registers.item() for x in args]
        constraints = ",".join("l" if isinstance(x, ir.Value) else "r" for x in args)
        ptx.statement(f"{{ {text} }}", constraints, *values)

    instructions(*args)


def float_block(
    shape: tuple[int, int], text: str, constraints: Sequence[str], *operands: ir.Value
) -> mgpu.FragmentedArray:
    """For inline code: instructions whose results, `$0` onwards, are a float32 block in `Layout.WGMMA`."""
    count = math.prod(shape) // WARPGROUP_SIZE
    floats = ptx.asm([ir.F32Type.get()] * count, text, ",".join([*["=f"] * count, *constraints]), *operands)
    return fragments(
        [from_elements(pair) for pair in itertools.batched(floats, 2)], shape, plgpu.Layout.WGMMA
    )


def listed(first: int, count: int) -> str:
    """Adjacent operands, as a PTX vector."""
    return "{" + ", ".join(f"${i}" for i in range(first, first + count)) + "}"


def warpgroup_thread() -> ir.Value:
    """For inline code: the thread's index in its warpgroup."""
    return arith.remui(mgpu.thread_idx(), ptx.int32(WARPGROUP_SIZE))
