"""A stable sort of row numbers, in two short kernels whose time does not depend on the data.

A few thousand keys are too few to keep a GPU busy, so a sort costs what its chain of launches and
barriers costs. This is a rank sort, which spends comparisons instead: a key's rank is the count of the keys
before it, first in its tile and then in all the tiles. That is O(n^1.5), so long inputs go to `lax.sort`.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import target
from pallas_kernels.primitives import indexed, layouts, tma
from pallas_kernels.primitives.indexing import broadcast_along, iota
from pallas_kernels.primitives.layouts import WARP_SIZE, WARPS, Layout, Ref

MAX_KEYS = 2**16
ONE_TILE = 1024  # keys, whose comparisons cost less than a second launch
RADIX = 4  # of the merge's search, which waits for memory once a round
PREFETCH_BYTES = 2**23  # by each kernel. More would be evicted before its use.
_LAYOUT = layouts.row_layout(WARP_SIZE, 1)
_PER_ROW, _PER_COLUMN = _LAYOUT.reduce(1), _LAYOUT.reduce(0)


def sort_rows(rows: jax.Array, size: int, values: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The normalised `rows` in ascending order, and the position in `rows` that each came from.

    Memory would be idle meanwhile, so the start of `values` is prefetched into the L2 cache.
    """
    count = len(rows)
    one_tile = count <= ONE_TILE
    balanced = 5 * math.isqrt(count)  # the tile at which the two kernels take equally long
    tile = max(layouts.WARPGROUP_SIZE, pl.next_power_of_2(count if one_tile else balanced))
    if count > MAX_KEYS or (size + 1) * tile > 2**31:
        return lax.sort_key_val(indexed.normalize_indices(rows, size), lax.iota(jnp.int32, count))
    if one_tile:
        return _sort_tiles(rows, size, tile, values, count)
    # Whole tiles for every warp save the merge its bounds checks. The padding sorts last.
    padded = pl.cdiv(count, WARPS * tile) * WARPS * tile
    return _merge_tiles(*_sort_tiles(rows, size, tile, values, padded), tile, values, count)


def _launch(
    body: Callable[..., None], name: str, count: int, values: jax.Array, part: int, *arrays: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Runs `body` for every `WARP_SIZE` of `count` output keys, and prefetches that `part` of `values`."""
    programs = pl.cdiv(count, WARP_SIZE)
    span = min(PREFETCH_BYTES // programs, 2**14)

    def program(values_gmem: Ref, *refs: Ref) -> None:
        number = lax.axis_index("block")
        tma.prefetch_bulk(values_gmem, part * programs + number, span)
        body(number * WARP_SIZE, *refs)

    out_type = [jax.ShapeDtypeStruct((count,), jnp.int32)] * 2
    kernel = target.launch(program, name=name, out_type=out_type, grid=(programs,), grid_names=("block",))
    return kernel(values, *arrays)


def _sort_tiles(
    rows: jax.Array, size: int, tile: int, values: jax.Array, count: int
) -> tuple[jax.Array, jax.Array]:
    """Sorts each tile, by comparing every key with every other."""
    shape = (WARP_SIZE, tile)

    def body(first: jax.Array, rows_gmem: Ref, keys_gmem: Ref, order_gmem: Ref) -> None:
        start = first & -tile

        def load(position: jax.Array, layout: Layout) -> tuple[jax.Array, jax.Array]:
            """The keys, and the same with the position in their low bits to break ties."""
            key = indexed.normalize_indices(indexed.take(rows_gmem, position, layout, fill=size), size)
            # Knowing their range, the compiler would turn the sum of signs below into a slower count.
            return key, lax.optimization_barrier(key * tile + (position - start))

        position = first + iota((WARP_SIZE,), 0, _PER_ROW)
        key, own = load(position, _PER_ROW)
        _, others = load(start + iota((tile,), 0, _PER_COLUMN), _PER_COLUMN)

        difference = broadcast_along(others, shape, 1, _LAYOUT) - broadcast_along(own, shape, 0, _LAYOUT)
        rank = start - (difference >> 31).sum(1, jnp.int32)  # the sign is quicker to add than a comparison
        indexed.put(keys_gmem, rank, key, _PER_ROW)
        indexed.put(order_gmem, rank, position, _PER_ROW)

    return _launch(body, "sort_tiles", count, values, 0, rows)


def _merge_tiles(
    keys: jax.Array, order: jax.Array, tile: int, values: jax.Array, count: int
) -> tuple[jax.Array, jax.Array]:
    """Merges sorted tiles, by a search for every key in every tile.

    A warp searches one tile at a time for adjacent keys, so its probes share cache lines.
    """
    shape = (len(keys) // tile, WARP_SIZE)

    def body(first: jax.Array, keys_gmem: Ref, order_gmem: Ref, *merged_gmem: Ref) -> None:
        own_start = first & -tile
        position = first + iota((WARP_SIZE,), 0, _PER_COLUMN)
        key = indexed.take(keys_gmem, position, _PER_COLUMN, fill=None)
        source = indexed.take(order_gmem, position, _PER_COLUMN, fill=None)

        start = tile * iota(shape, 0, _LAYOUT)
        # Earlier tiles win ties.
        bound = broadcast_along(key, shape, 1, _LAYOUT) + jnp.where(start < own_start, 1, 0)

        found, span = start, tile  # Unrolled, the probes have constant offsets.
        while span:
            step = max(span // RADIX, 1)
            ends = range(step, max(span, 2), step)  # The last round, with a span of 1, has one probe.
            probes = [indexed.take(keys_gmem.at[end - 1 :], found, _LAYOUT, fill=None) for end in ends]
            found += sum(jnp.where(probe < bound, step, 0) for probe in probes)
            span = step if span > 1 else 0
        before = jnp.where(start == own_start, broadcast_along(position, shape, 1, _LAYOUT), found) - start
        rank = before.sum(0, jnp.int32)
        for ref, merged in zip(merged_gmem, (key, source), strict=True):
            indexed.put(ref, rank, merged, _PER_COLUMN)

    return _launch(body, "merge_tiles", count, values, 1, keys, order)
