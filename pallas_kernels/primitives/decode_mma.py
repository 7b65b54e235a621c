"""Decode attention's two matmuls on `mma.sync`, for eight query heads. Each warp has its own cache slots.

Keys and values go from global memory to `mma` in the order that 16-byte loads leave them in registers.
That permutes the summed axis, which is harmless if both operands agree, and the output's columns, which
its layout records. Scores and outputs have a row for each warp and head, `[4 · 8, ·]`.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, vector

from pallas_kernels import target
from pallas_kernels.primitives import layouts, mma_sync, ptx
from pallas_kernels.primitives.layouts import WARPS, Layout
from pallas_kernels.primitives.ptx import Block, inline

HEADS = 8
ROWS = WARPS * HEADS

type Element = tuple[ir.Value, int]  # a register, and an index into its vector

# Four lanes share a row of queries or keys. Every warp holds all the queries.
QUERIES = layouts.tiled_layout(((8, 64), (16,)), (plgpu.Replicated(WARPS),), (-3, -2))
SCORES = layouts.row_layout(4, 2)
OUTPUTS = layouts.tiled_layout(((ROWS, 64), (8, 64), (8, 16), (4,)), (-7,), (-3, -4))


def keys_layout(slots: int) -> Layout:
    """For `[4 · slots, dim]`."""
    return layouts.tiled_layout(((WARPS * slots, 64), (slots, 64), (8, 64), (16,)), (-7,), (-3, -2))


def values_layout(slots: int) -> Layout:
    """For `[4 · slots, dim]`. Eight adjacent lanes share a row, so that they load it as one cache line."""
    return layouts.tiled_layout(((WARPS * slots, 64), (slots, 64), (8, 64), (2, 8), (8,)), (-9,), (-5, -4))


def _own(array: Block) -> list[list[Element]]:
    """This thread's elements, as a matrix in the order of their positions in `array`."""
    own = ptx.by_offset(array)
    return [
        [(own[at], i) for at in row for i in range(ir.VectorType(own[at].type).shape[0])]
        for _, row in itertools.groupby(sorted(own), lambda at: at[0])
    ]


def _pairs(elements: Sequence[Element]) -> list[ir.Value]:
    """16-bit elements, two to a word."""
    words = []
    for (a, i), (b, j) in itertools.batched(elements, 2):
        pair = vector.shuffle(a, b, [i, ir.VectorType(a.type).shape[0] + j])
        words.append(mgpu.utils.bitcast(pair, ptx.integer(32)))
    return words


def _dot(left: Sequence[ir.Value], right: Sequence[ir.Value], dtype: Any) -> list[ir.Value]:
    """The two sums that this thread gets of an 8×8 result. The instruction's other 8 rows are zeros."""
    rows = left, [ptx.int32(0)] * len(left)
    return mma_sync.mma(None, rows, right, dtype, range(8 * len(left)))[:2]


def _by_warp(x: jax.Array) -> jax.Array:
    return x.reshape(WARPS, -1, x.shape[1]).astype(jnp.float32)


def scores(queries: jax.Array, keys: jax.Array) -> jax.Array:
    """`[ROWS, slots]` in `SCORES`, from `[HEADS, dim]` and each warp's `slots` of `keys`."""
    slots = len(keys) // WARPS
    if target.current().interpreted:
        by_warp = jnp.einsum("hd,wsd->whs", queries.astype(jnp.float32), _by_warp(keys), precision="highest")
        return by_warp.reshape(ROWS, slots)

    @inline(QUERIES, keys_layout(slots), returns=ptx.array((ROWS, slots), jnp.float32, SCORES))
    def multiply(queries_block: Block, keys_block: Block) -> list[ir.Value]:
        query = _pairs(*_own(queries_block))
        return [ptx.from_elements(_dot(query, _pairs(key), keys.dtype)) for key in _own(keys_block)]

    return multiply(queries, keys)


def weighted_values(weights: jax.Array, values: jax.Array, visible: jax.Array) -> jax.Array:
    """`[ROWS, dim]` in `OUTPUTS`, from `[ROWS, slots]` and each warp's `slots` of `values`.

    Values that are not `visible` are cleared, since a weight of 0 would not hide a NaN.
    """
    slots, dim = weights.shape[1], values.shape[1]
    if target.current().interpreted:
        cleared = jnp.where(visible[::HEADS, :, None], _by_warp(values), 0)
        return jnp.matmul(_by_warp(weights), cleared, precision="highest").reshape(ROWS, dim)

    @inline(SCORES, values_layout(slots), SCORES, returns=ptx.array((ROWS, dim), jnp.float32, OUTPUTS))
    def multiply(weights_block: Block, values_block: Block, masks_block: Block) -> list[ir.Value]:
        row, masks, sums = _pairs(*_own(weights_block)), _pairs(*_own(masks_block)), []
        for column in zip(*_own(values_block), strict=True):
            words = map(arith.andi, map(mma_sync.transpose_lanes, _pairs(column)), masks)
            sums.append(_dot(row, list(words), values.dtype))
        # A thread's two sums are for the columns of neighbouring lanes, which each loaded eight.
        ordered = (both[i] for eight in itertools.batched(sums, 8) for i in range(2) for both in eight)
        return ptx.vectors(ordered, 4)

    return multiply(weights, values, (-visible.astype(jnp.int32)).astype(jnp.int16))
