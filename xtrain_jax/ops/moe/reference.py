"""Grouped GEMMs in plain JAX, as loops over tiles of rows that each lie within one group.

Outside a TPU, `lax.ragged_dot` multiplies every row by every matrix. These loops do little more than the
arithmetic that is needed, read only the matrices that have rows, and add in a fixed order.
Group `i` is the rows `edges[i]:edges[i + 1]`.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_kernels.gemm.grouped.scheduler import row_tiles
from xtrain_jax.dispatch.routing import spans_auto_mesh

FETCH_ROWS = 32  # Fetching a tile's matrix costs about as much as multiplying so many rows by it.


class _Tiles:
    """The loop over the tiles of `rows` rows."""

    def __init__(self, edges: jax.Array, rows: int) -> None:
        groups = len(edges) - 1
        # Taller tiles are fewer, but more of each group's last one is wasted.
        self.height = 1 if rows <= groups else pl.next_power_of_2(math.isqrt(FETCH_ROWS * rows // groups))
        self.tiles = row_tiles(edges, rows, self.height)[:3]

    def padded(self, x: jax.Array) -> jax.Array:
        """With room for a tile that starts at the last row, which a slice would otherwise move back."""
        return jnp.pad(x, [(0, self.height), (0, 0)])

    def own(self, block: jax.Array, row: jax.Array, end: jax.Array) -> jax.Array:
        return jnp.where(lax.broadcasted_iota(jnp.int32, (self.height, 1), 0) < end - row, block, 0)

    def read(self, padded: jax.Array, row: jax.Array, end: jax.Array) -> jax.Array:
        return self.own(lax.dynamic_slice_in_dim(padded, row, self.height), row, end)

    def write(self, padded: jax.Array, block: jax.Array, row: jax.Array, end: jax.Array) -> jax.Array:
        """The zeros that run past a group's end are overwritten by the next group."""
        return lax.dynamic_update_slice_in_dim(padded, self.own(block, row, end), row, 0)

    def fold(self, visit: Callable[..., jax.Array], start: jax.Array) -> jax.Array:
        return lax.scan(lambda carry, tile: (visit(carry, *tile), None), start, self.tiles)[0]


class _Masks(_Tiles):
    """All the rows for each group, for a mesh with Auto axes, over which XLA would gather to slice."""

    def __init__(self, edges: jax.Array) -> None:
        self.tiles = lax.iota(jnp.int32, len(edges) - 1), edges[:-1], edges[1:]

    def padded(self, x: jax.Array) -> jax.Array:
        return x

    def read(self, padded: jax.Array, row: jax.Array, end: jax.Array) -> jax.Array:
        index = lax.broadcasted_iota(jnp.int32, (len(padded), 1), 0)
        return jnp.where((index >= row) & (index < end), padded, 0)

    def write(self, padded: jax.Array, block: jax.Array, row: jax.Array, end: jax.Array) -> jax.Array:
        return padded + self.read(block, row, end)


def _loop(x: jax.Array, edges: jax.Array) -> _Tiles:
    return _Masks(edges) if spans_auto_mesh(x) else _Tiles(edges, len(x))


def matmuls(
    multiply: Callable[[jax.Array, jax.Array], jax.Array],
    x: jax.Array,
    edges: jax.Array,
    columns: int,
    dtype: DTypeLike,
) -> jax.Array:
    """`multiply(rows of x, their group)` for all groups, and zeros for the rows of none."""
    out = jnp.zeros_like(x, dtype, (len(x), columns))
    if not (x.size and columns and len(edges) > 1):
        return out
    tiles = _loop(x, edges)
    padded = tiles.padded(x)

    def visit(out: jax.Array, group: jax.Array, row: jax.Array, end: jax.Array) -> jax.Array:
        return tiles.write(out, multiply(tiles.read(padded, row, end), group).astype(dtype), row, end)

    return tiles.fold(visit, tiles.padded(out))[: len(x)]


def sums(
    multiply: Callable[[jax.Array, jax.Array], jax.Array],
    a: jax.Array,
    b: jax.Array,
    edges: jax.Array,
    dtype: DTypeLike,
) -> jax.Array:
    """For each group, the sum in `dtype` of `multiply(rows of a, rows of b)` over its tiles."""
    out = jnp.zeros_like(a, dtype, (len(edges) - 1, a.shape[1], b.shape[1]))
    if not (out.size and len(a)):
        return out
    tiles = _loop(a, edges)
    padded = tiles.padded(a), tiles.padded(b)

    def visit(out: jax.Array, group: jax.Array, row: jax.Array, end: jax.Array) -> jax.Array:
        part = multiply(*(tiles.read(x, row, end) for x in padded))
        total = lax.dynamic_index_in_dim(out, group) + part[None]
        return lax.dynamic_update_index_in_dim(out, total, group, 0)

    return tiles.fold(visit, out)
