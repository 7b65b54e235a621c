"""The storage layout of int4 and int8 weights.

A `[k, n]` matrix of integers is cut into 64×64 blocks, `uint16[k / 64, n / 64, bits, 256]`. A code is the
integer plus `2^(bits - 1)`, and 8-bit codes are two planes of nibbles, the low one first. Within a plane,
each 16×16 tile is an 8×8 matrix of `uint16`, whose four nibbles come from the tile's four quadrants.
That is the shape `ldmatrix` moves, so one instruction gives each thread its share of a tensor-core operand,
without bank conflicts, whichever of k and n is summed over.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

QUANT_BLOCK = 64

# A block's k and n each split into 16×16 tile, half and element. These are the axes in their stored order:
# block of k, block of n, tile of n, tile of k, element of n, element of k, half of k, half of n.
_STORED_ORDER = (0, 4, 5, 1, 7, 3, 2, 6)
_SHIFTS = np.arange(0, 16, 4, dtype=np.uint16)  # of the four nibbles


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PackedInts:
    """`[k, n]` as `pack` stores it, and float32 scales `[groups, n]`, one for each `group` along k.

    With `group` None, a column has one scale. A stack of matrices has one more axis in front of both
    arrays. In a kernel they are refs.
    """

    codes: Any
    scales: Any
    group: int | None = jax.tree.static()

    def regrouped(self, blocks: int) -> "PackedInts":
        """The same weights in groups of a power of two, each within or a multiple of `blocks` along k."""
        if self.group is None:
            return self
        span = self.group & -self.group
        if span % (blocks * QUANT_BLOCK):
            span = math.gcd(span, blocks * QUANT_BLOCK)
        return PackedInts(self.codes, jnp.repeat(self.scales, self.group // span, axis=-2), span)

    def group_of(self, block: Any) -> Any:
        """The group in which a block of k starts."""
        if self.group is None:
            return 0
        return block * max(QUANT_BLOCK // self.group, 1) >> max(self.group // QUANT_BLOCK, 1).bit_length() - 1

    def groups_in(self, blocks: int) -> int:
        """How many groups cover so many blocks of k."""
        return pl.cdiv(blocks * QUANT_BLOCK, self.group or blocks * QUANT_BLOCK)


def _split(x: jax.Array, axis: int, *sizes: int) -> jax.Array:
    """JAX follows a sharding through a reshape only if that splits, or joins, one axis."""
    return x.reshape(*x.shape[:axis], *sizes, *x.shape[axis + 1 :])


def pack(integers: jax.Array, bits: int) -> jax.Array:
    """The stored form of signed `[k, n]` integers, with both sides multiples of `QUANT_BLOCK`."""
    codes = (integers.astype(jnp.int16) + (1 << bits - 1)).astype(jnp.uint16)
    for axis in 1, 0:
        codes = _split(codes, axis, codes.shape[axis] // QUANT_BLOCK, 4, 2, 8)
    codes = lax.collapse(lax.collapse(codes.transpose(_STORED_ORDER), 6, 8), 3, 6)
    planes = jnp.concatenate([codes >> shift & 15 for shift in range(0, bits, 4)], axis=2)
    return (planes << _SHIFTS.reshape(1, 1, 1, 1, 4)).sum(-1, dtype=jnp.uint16)


def planes(stored: Any) -> int:
    return stored.shape[-2] // 4


def unpack(stored: jax.Array) -> jax.Array:
    """The `int8[k, n]` that `pack` was given."""
    return unpack_planes(jnp.split(stored, planes(stored), axis=2))


def unpack_planes(each: Sequence[jax.Array]) -> jax.Array:
    """`unpack`, from separate planes. They may be cut to fewer 16×16 tiles along n."""
    nibbles = (jnp.stack([plane >> shift & 15 for shift in _SHIFTS], axis=-1) for plane in each)
    integers = sum((x.astype(jnp.int16) << 4 * i for i, x in enumerate(nibbles)), -(16 ** len(each) // 2))
    integers = _split(_split(jnp.asarray(integers, jnp.int8), 4, 2, 2), 3, 4, 8, 8)
    return lax.collapse(lax.collapse(integers.transpose(np.argsort(_STORED_ORDER)), 4, 8), 0, 4)


def unit(dtype: DTypeLike) -> float:
    """What the integer 1 is unpacked as: the smallest subnormal times the largest power of two."""
    info = jnp.finfo(dtype)
    return float(info.smallest_subnormal) * 2.0 ** (info.maxexp - 1)
