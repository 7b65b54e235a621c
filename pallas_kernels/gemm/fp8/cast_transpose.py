"""The pass that scales a matrix's rows, rounds it to e4m3 and transposes it. It is bound by memory.

Tensor cores read an fp8 tile of shared memory only along the reduction. A thread loads 16 rows of 8 columns,
so it can store 8 rows of the transpose with no help from any other.
"""

from collections.abc import Callable, Sequence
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

from pallas_kernels import target
from pallas_kernels.formulas.fp8_scaling import (
    E4M3,
    TRANSPOSED_MULTIPLE,
    Fp8Matrix,
    Fp8Rows,
    scale_for,
    weighted_scale,
)
from pallas_kernels.primitives import layouts, masked, registers
from pallas_kernels.primitives.indexing import divide, padded
from pallas_kernels.primitives.layouts import WARPS, Layout, Ref
from pallas_kernels.primitives.ptx import inline

BLOCK = (TRANSPOSED_MULTIPLE, 128)
DOWN, ACROSS = 16, 8
PEAKS = 1024

STRAIGHT = layouts.tiled_layout((BLOCK, (64, 64), (DOWN, ACROSS), (ACROSS,)), (-7, -6), (-5, -4))
TURNED = layouts.tiled_layout((BLOCK, (64, 64), (ACROSS, DOWN), (DOWN,)), (-6, -7), (-4, -5))


def _transposed(block: jax.Array, source: Layout, layout: Layout) -> jax.Array:
    """`block.T`, from one of `STRAIGHT` and `TURNED` to the other. In float32 it only renames registers."""
    if target.current().interpreted:
        return block.T

    @inline(arg_types=(source,), return_type=plgpu.ShapeDtypeStruct(BLOCK, block.dtype, layout))
    def rename(_: Any, value: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        places = range(source.to_mgpu().vector_length)
        own = np.array([[vector.extract(row, [], [i]) for i in places] for row in value.registers.flat])
        kind = ir.VectorType.get((len(own),), value.mlir_dtype)
        return registers.fragments(
            [vector.from_elements(kind, list(column)) for column in own.T], BLOCK, layout
        )

    return rename(block)


def grid(shape: Sequence[int]) -> list[int]:
    """How many blocks a matrix has, down and across."""
    return [pl.cdiv(size, side) for size, side in zip(shape, BLOCK, strict=True)]


def store(block: jax.Array, at: masked.Index, turned_gmem: Ref, *straight_gmem: Ref) -> None:
    """Rounds block `at`, which is scaled already, and writes it transposed and, if asked, as it is."""
    masked.store(turned_gmem, at[::-1], _transposed(block, STRAIGHT, TURNED).astype(E4M3), TURNED)
    for ref in straight_gmem:
        masked.store(ref, at, block.astype(E4M3), STRAIGHT)


def _peaks(x: jax.Array) -> jax.Array:
    """The largest magnitude in each of `PEAKS` parts, which takes XLA a launch less than that of all."""
    parts = padded(abs(x).ravel(), PEAKS).reshape(PEAKS, -1)
    return parts.max(1).reshape(WARPS, -1)


def _turned(
    name: str,
    make: Callable[..., jax.Array],
    scale_of: Callable[[jax.Array], jax.Array],
    x: jax.Array,
    vectors: Sequence[jax.Array],
    peaks: jax.Array,
    *,
    also_straight: bool = False,
) -> list[jax.Array]:
    """The scale for the largest of `peaks`; the codes transposed, in whole blocks; and if asked, not.

    `make` is given one over the scale, a block of `x`, and the `vectors`' values for its rows.
    """
    down, across = grid(x.shape)

    def body(inputs: Any, scale_gmem: Ref, *codes_gmem: Ref) -> None:
        (x_gmem, vectors_gmem, peaks_gmem), at = inputs, divide(lax.axis_index("block"), across)
        block = masked.load(x_gmem, at, BLOCK, STRAIGHT)
        factors = [masked.load(ref, at[::-1], BLOCK, TURNED, broadcast=True) for ref in vectors_gmem]
        largest = masked.load(peaks_gmem, (0, 0), peaks.shape, layouts.row_layout(32, 4)).astype(jnp.float32)
        scale = scale_of(largest.max(1).max())
        block = make(1 / scale, block, *(_transposed(each, TURNED, STRAIGHT) for each in factors))
        store(block, at, *codes_gmem)
        pl.when(lax.axis_index("block") == 0)(lambda: scale_gmem.__setitem__(0, scale))

    shapes = [(x.shape[1], down * BLOCK[0])] + [x.shape] * also_straight
    return target.launch(
        body,
        name=name,
        approx_math=True,
        out_type=[
            jax.ShapeDtypeStruct((1,), jnp.float32),
            *(jax.ShapeDtypeStruct(shape, E4M3) for shape in shapes),
        ],
        grid=(down * across,),
        grid_names=("block",),
    )((x, [each[None] for each in vectors], peaks))


@jax.jit
def matrix(w: jax.Array) -> Fp8Matrix:
    """`Weights.of(w)`, for a 16-bit matrix."""

    def make(inverse: jax.Array, block: jax.Array) -> jax.Array:
        return block.astype(jnp.float32) * inverse

    return Fp8Matrix._make(_turned("fp8_weights", make, scale_for, w, [], _peaks(w), also_straight=True))


def weighted(rows: Fp8Rows, weights: jax.Array) -> list[jax.Array]:
    """The one scale of `rows` times their `weights`, and its codes transposed."""

    def make(inverse: jax.Array, codes: jax.Array, own: jax.Array, other: jax.Array) -> jax.Array:
        # In half the registers. What float16 cannot hold of a weight, e4m3 would lose too.
        return codes.astype(jnp.float16) * (own * other * inverse).astype(jnp.float16)

    vectors, peaks = [rows.scales, weights], _peaks(rows.scales * weights)
    return _turned("fp8_turn", make, weighted_scale, rows.codes, vectors, peaks)
