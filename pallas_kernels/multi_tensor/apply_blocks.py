"""`map_leaves` over leaves of one size, some of whose arrays have one element for each block of 64.

Memory bounds it. A leaf is seen as a matrix with a block in each row. A row lies within one warp, so its
maximum takes a few shuffles and no barrier.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.formulas.block_scaling import BLOCK_SIZE
from pallas_kernels.formulas.elementwise import ElementIndex, ElementwiseRule, Leaf
from pallas_kernels.multi_tensor import apply
from pallas_kernels.multi_tensor.apply import FlatBuffers, MultiTensorOutputs
from pallas_kernels.primitives import dynamic_refs, masked
from pallas_kernels.primitives.indexing import broadcast_along, iota
from pallas_kernels.primitives.layouts import Ref, row_layout, vector_length

MAX_LEAVES = 56  # as `apply.MAX_LEAVES`, with eight arrays to a leaf
TILE = (16, BLOCK_SIZE)  # 8 elements to a thread


def map_blocks(
    rule: ElementwiseRule, tables: Sequence[jax.Array], leaves: Sequence[Leaf]
) -> MultiTensorOutputs:
    """`rule` of each leaf. It is given a block's element 64 times over, and the first of 64 is stored."""
    arrays, stored = leaves[0], rule.result_types(tables, leaves[0]).arrays
    rows, vector = arrays[0].size // BLOCK_SIZE, vector_length((*arrays, *stored), 8)
    layout, programs = row_layout(BLOCK_SIZE // vector, vector), [pl.cdiv(rows, TILE[0])] * len(leaves)
    shapes = [(rows, x.size // rows) for x in arrays]
    shapes[rule.overwrites : rule.overwrites] = [(rows, BLOCK_SIZE)] * (len(stored) - rule.overwrites)

    def block_max(x: jax.Array) -> jax.Array:
        return broadcast_along(x.max(1), TILE, 0, layout)

    def program(tables_gmem: Sequence[Ref], leaves_gmem: Sequence[Sequence[Ref]], _: Any) -> jax.Array | None:
        leaf, tile, refs = dynamic_refs.select(leaves_gmem, programs, shapes, written=len(stored))
        within = iota(TILE, 0, layout) * BLOCK_SIZE + iota(TILE, 1, layout)
        indices = within.astype(jnp.uint32) + tile.astype(jnp.uint32) * (TILE[0] * BLOCK_SIZE)
        # One lane stores a block's element, which the others load. The shuffles come between the two.
        inputs = [
            masked.load(ref, (tile, 0), TILE, layout, broadcast=ref.shape[1] == 1)
            for ref in (*refs[: rule.overwrites], *refs[len(stored) :])
        ]
        results, terms = rule(ElementIndex(leaf, indices, block_max), tables_gmem, *inputs)
        for ref, values in zip(refs, results, strict=False):
            masked.store(ref, (tile, 0), values, layout)
        return None if terms is None else terms.sum(1).sum()

    options: dict[str, Any] = dict(count=sum(programs), name=f"{rule.name}_8bit")
    return apply.launch(program, rule, tables, FlatBuffers(), leaves, **options)[0]
