"""The pass that scales a matrix's rows, rounds it to e4m3 and transposes it. It is bound by memory.

Tensor cores read an fp8 tile of shared memory only along the reduction. A thread loads 16 rows of 8 columns,
so it can store 8 rows of the transpose with no help from any other.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import vector

from pallas_kernels import blocks, lanes, target
from pallas_kernels.blocks import Layout, Ref, inline
from pallas_kernels.fp8.scaling import E4M3, scale_for, weighted_scale
from pallas_kernels.walk import coordinates

BLOCK = (128, 128)
DOWN, ACROSS = 16, 8


def _layout(share: tuple[int, int], warp_dims: tuple[int, int], lane_dims: tuple[int, int]) -> Layout:
    tiling = plgpu.Tiling((BLOCK, (64, 64), share, share[1:]))
    layout = mgpu.TiledLayout(tiling, warp_dims, lane_dims, -1, _check_canonical=False).canonicalize()
    return plgpu.Layout.TILED(layout.tiling, layout.warp_dims, layout.lane_dims, layout.vector_dim)


STRAIGHT = _layout((DOWN, ACROSS), (-7, -6), (-5, -4))
TURNED = _layout((ACROSS, DOWN), (-6, -7), (-4, -5))


def _transposed(block: jax.Array) -> jax.Array:
    """`block.T`, from `STRAIGHT` to `TURNED`, which only renames float32 registers."""
    if target.current().interpreted:
        return block.T

    @inline(arg_types=(STRAIGHT,), return_type=plgpu.ShapeDtypeStruct(BLOCK, block.dtype, TURNED))
    def rename(_: Any, value: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        own = np.array(
            [[vector.extract(row, [], [i]) for i in range(ACROSS)] for row in value.registers.flat]
        )
        kind = ir.VectorType.get((DOWN,), value.mlir_dtype)
        return lanes.fragments([vector.from_elements(kind, list(column)) for column in own.T], BLOCK, TURNED)

    return rename(block)


def turned(
    x: jax.Array, factors: jax.Array | None, peak: jax.Array, *, also_straight: bool = False
) -> list[jax.Array]:
    """`x · factors[:, None]` in e4m3: the scale for its `peak`, its codes transposed, and if asked, not.

    If `x` is codes already, `peak` is that of the factors alone. The rows of the transpose are
    padded with zeros to whole blocks.
    """
    down, across = (pl.cdiv(size, side) for size, side in zip(x.shape, BLOCK, strict=True))

    def body(inputs: Sequence[Ref], scale_gmem: Ref, turned_gmem: Ref, *straight_gmem: Ref) -> None:
        x_gmem, factors_gmem, peak_gmem = inputs
        scale = (weighted_scale if x.dtype == E4M3 else scale_for)(peak_gmem[0])
        pl.when(lax.axis_index("block") == 0)(lambda: scale_gmem.__setitem__(0, scale))
        at = coordinates(lax.axis_index("block"), across)
        block, multiplier = blocks.load(x_gmem, at, BLOCK, STRAIGHT).astype(jnp.float32), 1 / scale
        if factors is not None:
            multiplier *= blocks.load(factors_gmem, at, BLOCK, STRAIGHT, broadcast=True).astype(jnp.float32)
        block *= multiplier
        if factors is not None and x.dtype.itemsize == 2:  # as `fold` rounds
            block = block.astype(x.dtype).astype(jnp.float32)
        blocks.store(turned_gmem, at[::-1], _transposed(block).astype(E4M3), TURNED)
        for ref in straight_gmem:
            blocks.store(ref, at, block.astype(E4M3), STRAIGHT)

    shapes = [(x.shape[1], down * BLOCK[0])] + [x.shape] * also_straight
    return target.launch(
        body,
        name="fp8_weights" if also_straight else "fp8_turn",
        approx_math=True,
        out_type=[
            jax.ShapeDtypeStruct((1,), jnp.float32),
            *(jax.ShapeDtypeStruct(shape, E4M3) for shape in shapes),
        ],
        grid=(down * across,),
        grid_names=("block",),
    )((x, None if factors is None else factors[:, None], peak[None]))
