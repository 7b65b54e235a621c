"""The cast-transpose kernel: scales a matrix's rows, casts it to e4m3 and transposes it. Memory bounds it.

wgmma reads an fp8 operand from shared memory only if it is K-major. A thread loads 16 rows of 8 columns, so
it can store 8 rows of the transpose with no shuffle.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import target
from pallas_kernels.formulas import fp8_scaling
from pallas_kernels.formulas.fp8_scaling import E4M3, Fp8Matrix, Fp8Rows, scale_for, weighted_scale
from pallas_kernels.primitives import layouts, masked, warp
from pallas_kernels.primitives.indexing import divide, padded
from pallas_kernels.primitives.layouts import WARPS, Ref

BLOCK = (fp8_scaling.TRANSPOSED_MULTIPLE, 128)
_ROWS, _COLUMNS = 16, 8  # of the block, that one thread holds
PARTIAL_AMAXES = 1024

ROW_MAJOR = layouts.tiled_layout((BLOCK, (64, 64), (_ROWS, _COLUMNS), (_COLUMNS,)), (-7, -6), (-5, -4))
TRANSPOSED = layouts.tiled_layout((BLOCK, (64, 64), (_COLUMNS, _ROWS), (_ROWS,)), (-6, -7), (-4, -5))


def grid(shape: Sequence[int]) -> list[int]:
    """How many blocks a matrix has, on each axis."""
    return [pl.cdiv(size, side) for size, side in zip(shape, BLOCK, strict=True)]


def store(block: jax.Array, at: masked.Index, transposed_gmem: Ref, *row_major_gmem: Ref) -> None:
    """Casts block `at`, which is scaled already, and stores it transposed and, if asked, row-major."""
    transposed = warp.transpose(block, ROW_MAJOR, TRANSPOSED)
    masked.store(transposed_gmem, at[::-1], transposed.astype(E4M3), TRANSPOSED)
    for ref in row_major_gmem:
        masked.store(ref, at, block.astype(E4M3), ROW_MAJOR)


def _partial_amaxes(x: jax.Array) -> jax.Array:
    """The amax of each of `PARTIAL_AMAXES` parts. XLA would need a second launch to reduce those to one."""
    parts = padded(abs(x).ravel(), PARTIAL_AMAXES).reshape(PARTIAL_AMAXES, -1)
    return parts.max(1).reshape(WARPS, -1)


def _cast_transpose(
    name: str,
    scale_block: Callable[..., jax.Array],
    scale_of: Callable[[jax.Array], jax.Array],
    x: jax.Array,
    vectors: Sequence[jax.Array],
    amaxes: jax.Array,
    *,
    row_major: bool = False,
) -> list[jax.Array]:
    """The scale for the largest of `amaxes`; the transposed codes, padded to blocks; and any row-major ones.

    `scale_block` is given one over the scale, a block of `x`, and the `vectors`' values for its rows.
    """
    blocks_m, blocks_n = grid(x.shape)

    def body(inputs: Any, scale_gmem: Ref, *codes_gmem: Ref) -> None:
        (x_gmem, vectors_gmem, amaxes_gmem), at = inputs, divide(lax.axis_index("block"), blocks_n)
        block = masked.load(x_gmem, at, BLOCK, ROW_MAJOR)
        factors = [masked.load(ref, at[::-1], BLOCK, TRANSPOSED, broadcast=True) for ref in vectors_gmem]
        largest = masked.load(amaxes_gmem, (0, 0), amaxes.shape, layouts.row_layout(32, 4))
        scale = scale_of(largest.astype(jnp.float32).max(1).max())
        block = scale_block(1 / scale, block, *(warp.transpose(f, TRANSPOSED, ROW_MAJOR) for f in factors))
        store(block, at, *codes_gmem)
        pl.when(lax.axis_index("block") == 0)(lambda: scale_gmem.__setitem__(0, scale))

    shapes = [(x.shape[1], blocks_m * BLOCK[0])] + [x.shape] * row_major
    return target.launch(
        body,
        name=name,
        approx_math=True,
        out_type=[jax.ShapeDtypeStruct((1,), jnp.float32), *(jax.ShapeDtypeStruct(s, E4M3) for s in shapes)],
        grid=(blocks_m * blocks_n,),
        grid_names=("block",),
    )((x, [each[None] for each in vectors], amaxes))


@jax.jit
def quantize_matrix(w: jax.Array) -> Fp8Matrix:
    """`Fp8Matrix.of(w)`, for a 16-bit matrix."""

    def scale_block(inverse: jax.Array, block: jax.Array) -> jax.Array:
        return block.astype(jnp.float32) * inverse

    amaxes = _partial_amaxes(w)
    return Fp8Matrix(*_cast_transpose("fp8_weights", scale_block, scale_for, w, [], amaxes, row_major=True))


def rescale_rows(rows: Fp8Rows, weights: jax.Array) -> list[jax.Array]:
    """The one scale of `rows` times their `weights`, and its codes transposed."""

    def scale_block(inverse: jax.Array, codes: jax.Array, scale: jax.Array, weight: jax.Array) -> jax.Array:
        # In half the registers. What float16 cannot hold of a weight, e4m3 would lose too.
        return codes.astype(jnp.float16) * (scale * weight * inverse).astype(jnp.float16)

    vectors, amaxes = [rows.scales, weights], _partial_amaxes(rows.scales * weights)
    return _cast_transpose("fp8_cast_transpose", scale_block, weighted_scale, rows.codes, vectors, amaxes)
