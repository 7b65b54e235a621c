"""Attention's two products for eight query heads, with each warp on cache slots of its own.

Keys and values go from global memory to `mma` in the order that 16-byte loads leave them in registers.
That permutes the summed axis, which is harmless if both operands agree, and the output's columns, which
its layout records. Scores and outputs have a row for each warp and head, `[4 · 8, ·]`.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import llvm, vector

from pallas_kernels import blocks, target
from pallas_kernels.blocks import Layout
from pallas_kernels.gemm import warp_core
from pallas_kernels.gemm.warp_core import WARPS

HEADS = 8
ROWS = WARPS * HEADS

type Element = tuple[ir.Value, int]  # a register, and a place in its vector


# Four lanes share a row of queries or keys. Every warp holds all the queries.
QUERIES = warp_core.layout(((8, 32), (8,)), (plgpu.Replicated(WARPS),), (-3, -2))
SCORES = blocks.row_layout(4, 2)
OUTPUTS = warp_core.layout(((ROWS, 64), (8, 64), (8, 16), (4,)), (-7,), (-3, -4))


def keys_layout(slots: int) -> Layout:
    """For `[4 · slots, dim]`."""
    return warp_core.layout(((WARPS * slots, 32), (slots, 32), (8, 32), (8,)), (-7,), (-3, -2))


def values_layout(slots: int) -> Layout:
    """For `[4 · slots, dim]`. Eight lanes share a row, and a lane has the slots whose scores it holds."""
    return warp_core.layout(((WARPS * slots, 64), (slots, 64), (8, 64), (2, 8), (8,)), (-9,), (-4, -5))


def _own(array: mgpu.FragmentedArray) -> list[list[Element]]:
    """This thread's elements, as a matrix in the order of their places in `array`."""
    registers = warp_core.registers(array)
    return [
        [(registers[at], i) for at in row for i in range(ir.VectorType(registers[at].type).shape[0])]
        for _, row in itertools.groupby(sorted(registers), lambda at: at[0])
    ]


def _pairs(elements: Sequence[Element]) -> list[ir.Value]:
    """16-bit elements, two to a word."""
    words = []
    for (a, i), (b, j) in itertools.batched(elements, 2):
        pair = vector.shuffle(a, b, [i, ir.VectorType(a.type).shape[0] + j])
        words.append(mgpu.utils.bitcast(pair, ir.IntegerType.get_signless(32)))
    return words


def _dot(left: Sequence[ir.Value], right: Sequence[ir.Value], kind: str) -> list[ir.Value]:
    """The two sums that this thread gets of an 8×8 product. The instruction's other 8 rows are zeros."""
    f32, zero = ir.F32Type.get(), mgpu.c(0, ir.IntegerType.get_signless(32))
    sums = [mgpu.c(0, f32)] * 4
    for (a0, a1), b in zip(itertools.batched(left, 2), itertools.batched(right, 2), strict=True):
        result = llvm.inline_asm(
            llvm.StructType.get_literal([f32] * 4),
            [a0, zero, a1, zero, *b, *sums],
            f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 "
            "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};",
            "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f",
            has_side_effects=True,
        )
        sums = [llvm.extractvalue(f32, result, [i]) for i in range(4)]
    return sums[:2]


def _product(left: jax.Array, right: jax.Array, layouts: Sequence[Layout], *, transposed: bool) -> jax.Array:
    """Each warp's `left @ right`, or `left @ right.T`. `layouts` are those of the two and of the result."""
    kind = "bf16" if left.dtype == jnp.bfloat16 else "f16"
    shape, adjacent = ((ROWS, len(right) // WARPS), 1) if transposed else ((ROWS, right.shape[1]), 8)

    @blocks.inline(
        arg_types=layouts[:2], return_type=plgpu.ShapeDtypeStruct(shape, jnp.dtype("float32"), layouts[2])
    )
    def multiply(_: Any, left: mgpu.FragmentedArray, right: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        layout, words, rows = layouts[2].to_mgpu(), _pairs(*_own(left)), _own(right)
        sums = [_dot(words, _pairs(line), kind) for line in (rows if transposed else zip(*rows, strict=True))]
        # A thread's two sums are for the columns of neighbouring lanes, which each loaded `adjacent` of them.
        ordered = (both[i] for run in itertools.batched(sums, adjacent) for i in range(2) for both in run)
        register = ir.VectorType.get((layout.vector_length,), ir.F32Type.get())
        registers = np.empty(layout.registers_shape(shape), object)
        for i, values in enumerate(itertools.batched(ordered, layout.vector_length)):
            registers.flat[i] = vector.from_elements(register, values)
        return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=None)

    return multiply(left, right)


def _by_warp(x: jax.Array) -> jax.Array:
    return x.reshape(WARPS, -1, x.shape[1]).astype(jnp.float32)


def scores(queries: jax.Array, keys: jax.Array) -> jax.Array:
    """`[ROWS, slots]` in `SCORES`, from `[HEADS, dim]` and each warp's `slots` of `keys`."""
    slots = len(keys) // WARPS
    if target.current().interpreted:
        products = jnp.einsum("hd,wsd->whs", queries.astype(jnp.float32), _by_warp(keys), precision="highest")
        return products.reshape(ROWS, slots)
    return _product(queries, keys, (QUERIES, keys_layout(slots), SCORES), transposed=True)


def mix(weights: jax.Array, values: jax.Array) -> jax.Array:
    """`[ROWS, dim]` in `OUTPUTS`, from `[ROWS, slots]` and each warp's `slots` of `values`."""
    slots, dim = weights.shape[1], values.shape[1]
    if target.current().interpreted:
        return jnp.matmul(_by_warp(weights), _by_warp(values), precision="highest").reshape(ROWS, dim)
    return _product(weights, values, (SCORES, values_layout(slots), OUTPUTS), transposed=False)
