"""Muon's first pass over leaves of one shape: the momentum in place, and the blends in one stack.

Memory bounds it. A blend can be rounded to float16 only once its matrix's norm is known, which would take a
pass over the momentum and the gradient of its own. So each block of 64 is stored as its norm and as 16-bit
integers, whose rounding error is about a third of float16's. A block lies within one warp.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.formulas.block_scaling import BLOCK_SIZE
from pallas_kernels.formulas.elementwise import Leaf
from pallas_kernels.formulas.momentum import MomentumRule
from pallas_kernels.multi_tensor import apply
from pallas_kernels.multi_tensor.apply import FlatBuffers, MultiTensorOutputs
from pallas_kernels.primitives import dynamic_refs, masked
from pallas_kernels.primitives.indexing import broadcast_along
from pallas_kernels.primitives.layouts import Ref, row_layout

TILE = (16, BLOCK_SIZE)
UNIT = 32767  # the code of an element that is its block's whole norm
_LAYOUT = row_layout(BLOCK_SIZE // 4, 4)
_ROUNDER = 1.5 * 2**23  # A float32 that is added to it becomes an integer in the sum's low bits.


class BlockNormed(NamedTuple):
    """Values `codes · norms / UNIT`, as int16 `[leaves, blocks, 64]` and float32 `[leaves, blocks, 1]`."""

    codes: Any
    norms: Any


def _block_normed(x: jax.Array) -> BlockNormed:
    """Dividing by the largest magnitude first keeps the squares in range."""
    limits = jnp.finfo(jnp.float32)
    top = broadcast_along(jnp.maximum(abs(x).max(1), limits.tiny), TILE, 0, _LAYOUT)
    x = x * (1 / top)
    squares = broadcast_along((x * x).sum(1), TILE, 0, _LAYOUT)
    codes = lax.bitcast_convert_type(x * (UNIT * lax.rsqrt(jnp.maximum(squares, 0.25))) + _ROUNDER, jnp.int32)
    return BlockNormed(codes.astype(jnp.int16), jnp.minimum(top * jnp.sqrt(squares), limits.max))


def advance(factors: jax.Array, leaves: Sequence[Leaf]) -> tuple[MultiTensorOutputs, BlockNormed]:
    """`MomentumRule` of up to `apply.MAX_LEAVES` leaves `(mu, grad)` of whole blocks, and their blends."""
    rule, blocks = MomentumRule(), leaves[0][0].size // BLOCK_SIZE
    programs = [pl.cdiv(blocks, TILE[0])] * len(leaves)

    def program(tables_gmem: Sequence[Ref], leaves_gmem: Sequence[Sequence[Ref]], extra: Any) -> Any:
        leaf, tile, refs = dynamic_refs.select(leaves_gmem, programs, [(blocks, BLOCK_SIZE)] * 2, written=1)
        arrays = [masked.load(ref, (tile, 0), TILE, _LAYOUT) for ref in refs]
        (mu,), terms = rule(None, tables_gmem, *arrays)
        masked.store(refs[0], (tile, 0), mu, _LAYOUT)
        for stack_gmem, values in zip(extra[1], _block_normed(rule.blend(tables_gmem, *arrays)), strict=True):
            masked.store(stack_gmem.at[leaf], (tile, 0), values, _LAYOUT)
        return None if terms is None else terms.sum(1).sum()

    shape = len(leaves), blocks
    stacks = BlockNormed(
        jax.ShapeDtypeStruct((*shape, BLOCK_SIZE), jnp.int16), jax.ShapeDtypeStruct((*shape, 1), jnp.float32)
    )
    options: dict[str, Any] = dict(count=sum(programs), extra=((), stacks), name=rule.name)
    return apply.launch(program, rule, [factors], FlatBuffers(), leaves, **options)
