"""Which keys each query sees: block by block before a kernel starts, and score by score inside it.

A kernel holds a block of rows and loops over a range of column blocks. The rows are queries in the forward
pass and keys in the backward pass. Blocks in which every score counts are full, and skip the mask.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention.tiles import COLUMNS, ROWS, Coords
from pallas_kernels.primitives.indexing import iota
from pallas_kernels.primitives.layouts import WGMMA, WGMMA_M, Ref

type Integers = Any  # NumPy's while they depend on shapes alone, so that they cost nothing at run time


class BlockRanges(NamedTuple):
    """The column blocks to visit and the full ones, as `[batch or 1, row blocks]`. Stops are exclusive."""

    start: Integers
    stop: Integers
    full_start: Integers
    full_stop: Integers


def namespace(*arrays: Integers) -> Any:
    return jnp if any(isinstance(x, jax.Array) for x in arrays) else np


@dataclasses.dataclass(frozen=True)
class CausalWindow:
    """The mask that positions alone give.

    The last query lines up with the last valid key, or if `top_left` the first query with the first key.
    """

    queries: int
    keys: int
    is_causal: bool
    window: int | None
    top_left: bool = False

    @classmethod
    def of(
        cls, q: jax.Array, k: jax.Array, kv_lengths: jax.Array | None, is_causal: bool, window: int | None
    ) -> "CausalWindow":
        """`kv_lengths` with as many queries as keys is a right-padded batch. Otherwise it is a KV cache."""
        queries, keys = q.shape[1], k.shape[1]
        return cls(queries, keys, is_causal, window, top_left=kv_lengths is not None and queries == keys)

    def _shift(self, length: Integers) -> Integers:
        """The key that the first query lines up with."""
        return 0 if self.top_left else length - self.queries

    @property
    def _farthest(self) -> int | None:
        return self.window - 1 if self.window and self.window < max(self.queries, self.keys) else None

    @property
    def _nearest(self) -> int | None:
        return 0 if self.is_causal else self._farthest and -self._farthest

    def keys_of(self, query: Integers, length: Integers) -> tuple[Integers | None, Integers]:
        """The first and last key that `query` sees, of `length` valid ones. None stands for no bound."""
        own, last = query + self._shift(length), query * 0 + (length - 1)
        if self._nearest is not None:
            last = namespace(last).minimum(last, own - self._nearest)
        return None if self._farthest is None else own - self._farthest, last

    def queries_of(self, key: Integers, length: Integers) -> tuple[Integers, Integers | None]:
        """The first and last query that sees `key`."""
        own = key - self._shift(length)
        first = key * 0 if self._nearest is None else own + self._nearest
        first = namespace(key, length).where(key < length, first, np.int32(self.queries))
        return first, None if self._farthest is None else own + self._farthest


def block_ranges(top: tuple[Any, Any], bottom: tuple[Any, Any], size: int, columns: int) -> BlockRanges:
    """For blocks of `size` columns, from the first and last column of each row block's top and bottom row."""
    xp = namespace(*top, *bottom)
    count = -(-columns // size)
    low, full_low = (0 if first is None else first for first, _ in (top, bottom))
    full_high, high = (count * size - 1 if last is None else last for _, last in (top, bottom))
    bounds = (low // size, high // size + 1, -(-full_low // size), (full_high + 1) // size)
    return BlockRanges(*xp.broadcast_arrays(*(xp.clip(bound, 0, count) for bound in bounds)))


def padded_ids(segment_ids: jax.Array, multiple: int) -> jax.Array:
    """`[batch, seq]` as int32, with the last id repeated to a multiple of `multiple`."""
    if segment_ids.dtype.itemsize > 4:  # Their ranks tell them apart in 32 bits.
        segment_ids = jax.vmap(jnp.searchsorted)(jnp.sort(segment_ids), segment_ids)
    padding = -segment_ids.shape[1] % multiple
    return jnp.pad(segment_ids.astype(jnp.int32), ((0, 0), (0, padding)), mode="edge")


def _summary(ids: jax.Array) -> list[tuple[jax.Array, jax.Array]]:
    """Three intervals that cover the ids along the last axis. They are exact for up to two runs of ids."""
    first, last = ids[..., :1], ids[..., -1:]
    rest, limits = (ids != first) & (ids != last), jnp.iinfo(jnp.int32)
    others = ids.min(-1, where=rest, initial=limits.max), ids.max(-1, where=rest, initial=limits.min)
    return [(first[..., 0], first[..., 0]), (last[..., 0], last[..., 0]), others]


def within_segments(ranges: BlockRanges, row_ids: jax.Array, column_ids: jax.Array) -> BlockRanges:
    """Narrows `ranges` by the ids of each block, `[batch, blocks, size]`, which may come in any order."""
    rows, columns = _summary(row_ids[:, :, None]), _summary(column_ids[:, None])
    overlap = functools.reduce(jnp.logical_or, ((a <= d) & (c <= b) for a, b in rows for c, d in columns))
    uniform = rows[0][0] == columns[0][0]
    for (first, _), (last, _), (low, high) in (rows, columns):
        uniform &= (first == last) & (low > high)
    count = column_ids.shape[1]
    block = lax.broadcasted_iota(jnp.int32, overlap.shape, 2)

    def hull(chosen: jax.Array, start: Integers, stop: Integers) -> tuple[jax.Array, jax.Array, jax.Array]:
        chosen &= (block >= start[..., None]) & (block < stop[..., None])
        first, end = block.min(2, where=chosen, initial=count), (block + 1).max(2, where=chosen, initial=0)
        return first, end, chosen.sum(2, dtype=jnp.int32)

    start, stop, _ = hull(overlap, ranges.start, ranges.stop)
    full_start, full_stop, full = hull(uniform, ranges.full_start, ranges.full_stop)
    return BlockRanges(start, stop, full_start, jnp.where(full == full_stop - full_start, full_stop, 0))


def load_ids(ids_gmem: Ref | None, coords: Coords, ids_smem: Ref, slot: jax.Array, barrier: Ref) -> None:
    """In a kernel: starts copying the ids of a step's columns, if there are any."""
    if ids_gmem is not None:
        window = ids_gmem.at[coords[0], pl.ds(coords[1], ids_smem.shape[1])]
        plgpu.copy_gmem_to_smem(window, ids_smem.at[slot], barrier)


class RowMask(NamedTuple):
    """In a kernel: the mask of some rows from `first`. `bounds` gives a row's first and last column."""

    first: jax.Array
    bounds: Callable[[jax.Array], tuple[Any, Any]]
    ids: jax.Array | None
    column_ids_smem: Ref  # for each stage
    hoists: bool = True  # whether the bounds may be computed before the loop, and so keep their registers

    @staticmethod
    def at(
        columns_of: Callable[..., Any],
        length: jax.Array,
        ids_gmem: Ref | None,
        ids_smem: Ref,
        coords: Coords,
        rows: int = WGMMA_M,
    ) -> "RowMask":
        (batch, first, _), ids = coords, None
        if ids_gmem is not None:
            ids = plgpu.load(ids_gmem.at[batch, pl.ds(first, rows)], layout=ROWS, optimized=False)
        return RowMask(first, lambda row: columns_of(row, length), ids, ids_smem)

    def apply(self, start: jax.Array, slot: jax.Array, fill: float, scores: jax.Array) -> jax.Array:
        """`scores` of the columns from `start`, with `fill` for those that a row does not see."""
        first = self.first if self.hoists else lax.optimization_barrier(self.first)
        row = first + iota(scores.shape[:1], 0, ROWS)
        column = iota(scores.shape, 1, WGMMA)
        # Two bits of a column's number come from the thread. The rest is constant, and needs no register.
        fixed, own = column & ~6, column & 6
        tests = [
            compare(fixed, lax.broadcast_in_dim(bound - start, scores.shape, (0,)) - own)
            for compare, bound in zip((lax.ge, lax.le), self.bounds(row), strict=True)
            if bound is not None
        ]
        if self.ids is not None:
            ids = self.ids, plgpu.load(self.column_ids_smem.at[slot], layout=COLUMNS, optimized=False)
            tests.append(lax.eq(*(lax.broadcast_in_dim(x, scores.shape, (i,)) for i, x in enumerate(ids))))
        return jnp.where(functools.reduce(jnp.logical_and, tests), scores, fill)
