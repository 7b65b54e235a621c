"""The test, on the device, of whether two float16 terms of each operand keep float32's accuracy.

Each row (along k) is scaled so that its largest entry is in [2^14, 2^15). float16 rounds at 2^-25 or finer,
so what then underflows costs the dot product of rows a and b at most 2^-38·k·max|a|·max|b|. That is within
2^-22·Σ|a||b| if the mean of |a||b| is within 16 bits of max|a|·max|b|. A mean is at least the geometric
mean, which factors into one figure for each row, so one memory-bound pass over each operand decides.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import target
from pallas_kernels.formulas.split_float import MANTISSA
from pallas_kernels.primitives import layouts, masked
from pallas_kernels.primitives.layouts import Ref

BIAS = 127
TOP = 14  # the exponent of a row's largest entry, once it is scaled
SAFE_DEPTH = 16
SAFE_EXPONENT = 40  # so that undoing two rows' scales neither overflows nor underflows


class RowRanges(NamedTuple):
    """Of each row: its largest entry's exponent, and how far below that entry the rest lie.

    `zeros` is the share of its entries that are zero. `depth` bounds from above the sum of
    `log2(largest / |entry|)` over the others, divided by the row's length.
    """

    exponent: jax.Array
    zeros: jax.Array
    depth: jax.Array

    def scale(self, power: int = 1) -> jax.Array:
        """The power of two that a row is divided by to fit float16, or with `power=-1` its reciprocal."""
        return lax.bitcast_convert_type((power * (self.exponent - TOP) + BIAS) << MANTISSA, jnp.float32)


def _partial_sums(x: jax.Array, axis: int) -> tuple[jax.Array, ...]:
    """For chunks of each row, `[batch, chunks, extent]`: the largest magnitude's bits, how many entries are
    not zero, and the sum of their bits. No thread shares a row with another warp.
    """
    shape, threads, iterations = ((8, 512), 128, 8) if axis == 1 else ((4, 1024), 32, 2)
    layout, along, across = layouts.row_layout(threads, 4), axis - 1, 2 - axis
    reduced, extent = layout.reduce(along), x.shape[3 - axis]
    chunks, tiles = pl.cdiv(x.shape[axis], shape[along] * iterations), pl.cdiv(extent, shape[across])

    def body(x_gmem: Ref, *outs_gmem: Ref) -> None:
        rest, tile = divmod(lax.axis_index("block"), tiles)
        matrix, chunk = divmod(rest, chunks)

        def add(iteration: jax.Array, sums: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            at = (chunk * iterations + iteration, tile)[:: 1 if axis == 1 else -1]
            bits = lax.bitcast_convert_type(masked.load(x_gmem.at[matrix], at, shape, layout), jnp.int32)
            bits &= 0x7FFFFFFF
            nonzero, logs = (y.astype(jnp.float32).sum(along) for y in (jnp.minimum(bits, 1), bits))
            return jnp.maximum(sums[0], bits.max(along)), sums[1] + nonzero, sums[2] + logs

        zeros = [plgpu.layout_cast(jnp.zeros(shape[across], o.dtype), reduced) for o in outs_gmem]
        sums = lax.fori_loop(jnp.int32(0), jnp.int32(iterations), add, tuple(zeros))
        for out_gmem, total in zip(outs_gmem, sums, strict=True):
            masked.store(out_gmem.at[matrix, chunk], (tile,), total, reduced)

    out_shape = (len(x), chunks, extent)
    return target.launch(
        body,
        name="gemm_range_check",
        auto_barriers=False,
        out_type=[jax.ShapeDtypeStruct(out_shape, dtype) for dtype in (jnp.int32, jnp.float32, jnp.float32)],
        grid=(len(x) * chunks * tiles,),
        grid_names=("block",),
    )(x)


def row_ranges(x: jax.Array, axis: int) -> RowRanges:
    """Of float32 `[batch, ·, ·]`, along `axis`. A float's bits are its log2, less at most 0.09."""
    largest, nonzero, logs = _partial_sums(x, axis)
    largest, nonzero, logs = largest.max(1), nonzero.sum(1) / x.shape[axis], logs.sum(1) / x.shape[axis]
    found = (largest >> MANTISSA) - BIAS, 1 - nonzero, (nonzero * largest - logs) / 2**MANTISSA + 0.1
    # A row of zeros gives exact zeros, whatever it is scaled by.
    return RowRanges(*(jnp.where(largest > 0, figure, 0) for figure in found))


def float16_is_safe(a: RowRanges, b: RowRanges) -> jax.Array:
    """Whether the bound holds for every pair of rows. False if any entry is not finite."""
    overlap = jnp.maximum(1 - a.zeros.max() - b.zeros.max(), 0)  # the least share of terms that are not zero
    depth = (a.depth.max() + b.depth.max()) / overlap - jnp.log2(overlap)
    exponent = jnp.maximum(abs(a.exponent).max(), abs(b.exponent).max())
    return (depth <= SAFE_DEPTH) & (exponent <= SAFE_EXPONENT)
