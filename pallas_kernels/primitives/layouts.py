"""How a block's elements are spread over the registers of a warpgroup."""

import math
from collections.abc import Sequence
from typing import Any

from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

type Ref = Any
type Layout = Any

WARP_SIZE = 32
WARPS = 4  # in a warpgroup
WARPGROUP_SIZE = WARPS * WARP_SIZE
WGMMA_M = 64  # the rows that one warpgroup multiplies
WGMMA_K = 16  # the 16-bit elements that one wgmma sums over
SWIZZLE_COLUMNS = 64  # the 16-bit elements in a row of a 128-byte swizzled SMEM tile
WGMMA = plgpu.Layout.WGMMA


def vector_length(arrays: Sequence[Any], *multiples: int) -> int:
    """The most elements that divide all `multiples` and fit a 16-byte access to any of `arrays`."""
    return math.gcd(*(16 // x.dtype.itemsize for x in arrays), *multiples)


def tiled_layout(tiles: Any, warps: tuple[Any, ...], lanes: tuple[int, ...]) -> Layout:
    """`warps` and `lanes` are axes of the array as `tiles` cut it. The vector is along the last."""
    tiled = mgpu.TiledLayout(plgpu.Tiling(tiles), warps, lanes, -1, _check_canonical=False).canonicalize()
    return plgpu.Layout.TILED(tiled.tiling, tiled.warp_dims, tiled.lane_dims, tiled.vector_dim)


def row_layout(threads_per_row: int, vector: int) -> Layout:
    """Spreads a 2-D block over a warpgroup, with `vector` adjacent elements to a thread.

    The block's shape must be a multiple of `(128 // threads_per_row, threads_per_row * vector)`.
    """
    lanes = min(threads_per_row, WARP_SIZE)
    tiles = (
        (WARPGROUP_SIZE // threads_per_row, threads_per_row * vector),
        (WARP_SIZE // lanes, lanes * vector),
        (vector,),
    )
    return tiled_layout(tiles, (-5, -4), (-3, -2))
