"""Decode attention's two matmuls on `mma.sync`, for eight query heads. Each warp has its own cache slots.

Keys and values go from global memory to `mma` in the order that 16-byte loads leave them in registers.
That permutes the summed axis, which is harmless if both operands agree, and the output's columns, which
its layout records. Either may be fp8, which is widened to float16.
Scores and outputs have a row for each warp and head, `[4 · 8, ·]`.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, vector

from pallas_kernels import target
from pallas_kernels.primitives import barriers, layouts, mma_sync, ptx
from pallas_kernels.primitives.layouts import WARPS, Layout
from pallas_kernels.primitives.ptx import Block, inline
from pallas_kernels.primitives.warp import shuffle, thread_offset

HEADS = 8
ROWS = WARPS * HEADS

type Element = tuple[ir.Value, int]  # a register, and an index into its vector

# Four lanes share a row of queries or keys. Every warp holds all the queries.
QUERIES = layouts.tiled_layout(((8, 64), (16,)), (plgpu.Replicated(WARPS),), (-3, -2))
SCORES = layouts.row_layout(4, 2)
OUTPUTS = layouts.tiled_layout(((ROWS, 64), (8, 64), (2, 8), (4,)), (-7,), (-4, -5))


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


def _words(elements: Sequence[Element]) -> list[ir.Value]:
    """The elements' bits, 32 at a time."""
    pairs = [
        vector.shuffle(a, b, [i, ir.VectorType(a.type).shape[0] + j])
        for (a, i), (b, j) in itertools.batched(elements, 2)
    ]
    return ptx.words(mgpu.utils.vector_concat(pairs))


def _widened(words: Iterable[ir.Value], dtype: Any) -> list[ir.Value]:
    """Words of two 16-bit floats, from those or from words of four in e4m3."""
    if dtype.itemsize == 2:
        return list(words)
    text = "{ .reg .b16 a, b; mov.b32 {a, b}, $2; cvt.rn.f16x2.e4m3x2 $0, a; cvt.rn.f16x2.e4m3x2 $1, b; }"
    return [half for word in words for half in ptx.asm(text, "=r,=r,r", word, pure=True)]


def _bits(x: jax.Array) -> jax.Array:
    """LLVM has no 8-bit floats."""
    return lax.bitcast_convert_type(x, jnp.int8) if x.dtype.itemsize == 1 else x


def _by_warp(x: jax.Array) -> jax.Array:
    return x.reshape(WARPS, -1, x.shape[1]).astype(jnp.float32)


def scores(queries: jax.Array, keys: jax.Array) -> jax.Array:
    """`[ROWS, slots]` in `SCORES`, from `[HEADS, dim]` and each warp's `slots` of `keys`."""
    slots = len(keys) // WARPS
    if target.current().interpreted:
        by_warp = jnp.einsum("hd,wsd->whs", queries.astype(jnp.float32), _by_warp(keys), precision="highest")
        return by_warp.reshape(ROWS, slots)

    @inline(QUERIES, keys_layout(slots), returns=ptx.array((ROWS, slots), jnp.float32, SCORES))
    def multiply(queries_block: Block, keys_block: Block) -> Iterator[ir.Value]:
        """The instruction's 16 rows take the two halves of the queries. Zeros would take registers."""
        query = _words(*_own(queries_block))
        halves, ks = list(itertools.batched(query, half := len(query) // 2)), range(8 * half)
        for i, key in enumerate(_own(keys_block)):
            if i and keys.dtype.itemsize == 1:  # Widened all at once, they would cost an SM its fourth block.
                ptx.asm(*barriers.END_BASIC_BLOCK)
            words = itertools.batched(_widened(_words(key), keys.dtype), half)
            low, high = (mma_sync.mma(None, halves, each, queries.dtype, ks) for each in words)
            yield ptx.from_elements(list(map(arith.addf, low[:2], high[2:])))

    return multiply(queries, _bits(keys))


def weighted_values(weights: jax.Array, values: jax.Array, visible: jax.Array | None) -> jax.Array:
    """`[ROWS, dim]` in `OUTPUTS`, from `[ROWS, slots]` and each warp's `slots` of `values`.

    Any values that are not `visible` are cleared, since a weight of 0 would not hide a NaN. The product is
    computed transposed, so that the values fill all 16 rows of the instruction.
    """
    slots, dim = weights.shape[1], values.shape[1]
    if target.current().interpreted:
        cleared = jnp.where(visible is None or visible[::HEADS, :, None], _by_warp(values), 0)
        return jnp.matmul(_by_warp(weights), cleared, precision="highest").reshape(ROWS, dim)

    @inline(SCORES, values_layout(slots), SCORES, returns=ptx.array((ROWS, dim), jnp.float32, OUTPUTS))
    def multiply(
        weights_block: Block, values_block: Block, masks_block: Block | None
    ) -> Callable[..., ir.Value]:
        row, sums = _words(*_own(weights_block)), []
        masks = masks_block and _words(*_own(masks_block))
        for two in itertools.batched(zip(*_own(values_block), strict=True), 2):
            # Both columns' pairs of slots, in turn. In fp8 those then lie in one word, from two loaded ones.
            pairs = zip(*(itertools.batched(column, 2) for column in two), strict=True)
            words = _words([element for both in pairs for pair in both for element in pair])
            words = _widened(map(mma_sync.transpose_lanes, words), values.dtype)
            columns = [list(map(arith.andi, words[i::2], masks)) if masks else words[i::2] for i in (0, 1)]
            sums.append(mma_sync.mma(None, columns, row, weights.dtype, range(slots)))
        element = {
            (head, 2 * i + j): four[2 * j + head]
            for i, four in enumerate(sums)
            for j, head in np.ndindex(2, 2)
        }
        return lambda head, column: ptx.from_elements(
            [element[head, column // 64 * 8 + column % 64 + i] for i in range(4)]
        )

    masks = None if visible is None else (-visible.astype(jnp.int32)).astype(jnp.int16)
    return multiply(weights, _bits(values), masks)


def for_outputs(per_row: jax.Array, dim: int) -> jax.Array:
    """`[ROWS, dim]` in `OUTPUTS`, with a float32 for each row of the scores in every column."""
    if target.current().interpreted:
        return jnp.broadcast_to(per_row[:, None], (ROWS, dim))

    @inline(SCORES.reduce(1), returns=ptx.array((ROWS, dim), jnp.float32, OUTPUTS))
    def move(block: Block) -> Callable[..., ir.Value]:
        """Lane `4g + t` has row `g`, and takes rows `2t` and `2t + 1`."""
        (own,) = ptx.elements(block.registers.item())
        both = [shuffle(own, thread_offset((0, 2, 8), base=ptx.int32(4 * i))) for i in (0, 1)]
        return lambda head, _: ptx.from_elements([both[head]] * 4)

    return move(plgpu.layout_cast(per_row, SCORES.reduce(1)))
