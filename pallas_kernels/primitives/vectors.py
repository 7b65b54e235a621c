"""A store of a short vector from registers to global memory."""

from typing import Any

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import target
from pallas_kernels.primitives.layouts import Layout, Ref
from pallas_kernels.primitives.ptx import inline


def store_vector(window_gmem: Ref, values: jax.Array, layout: Layout) -> None:
    """`window_gmem[...] = values`, which Pallas refuses from JAX 0.12 on if a warp fills no whole sector."""
    if target.current().interpreted:
        window_gmem[...] = values
        return

    @inline(arg_types=(plgpu.RefType(), layout))
    def write(_: Any, window: Any, values: Any) -> None:
        values.store_untiled(window, optimized=False)

    write(window_gmem, values)
