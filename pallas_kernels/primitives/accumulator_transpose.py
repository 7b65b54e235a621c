"""Transposes a `wgmma` accumulator by changing its layout, so that no data moves."""

from typing import Any

import jax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import target
from pallas_kernels.primitives import ptx, registers, wgmma

TRANSPOSED = plgpu.Layout.TILED(plgpu.Tiling(((8, 64), (8, 16), (2, 8), (1,))), (-6,), (-2, -5), -1)


def transpose(acc: jax.Array) -> jax.Array:
    """`acc.T`, in the layout `TRANSPOSED`."""
    if target.current().interpreted:
        return acc.T
    kind = plgpu.ShapeDtypeStruct(acc.shape[::-1], acc.dtype, TRANSPOSED)

    @ptx.inline(arg_types=(wgmma.IN_FLIGHT,), return_type=kind)
    def relabel(_: Any, value: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        source = registers.by_offset(value)
        return registers.assemble(kind.shape, TRANSPOSED, lambda row, column: source[column, row])

    return relabel(plgpu.layout_cast(acc, wgmma.IN_FLIGHT))
