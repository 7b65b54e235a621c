"""A stable sort of row numbers, in two short kernels whose time does not depend on the data.

A few thousand keys are too few to keep a GPU busy, so a sort costs what its chain of launches and
barriers costs. This one spends comparisons instead: each key's place is the count of the keys before it,
first within its tile and then over all the tiles. That is O(n^1.5), so long inputs go to `lax.sort`.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import blocks, target
from pallas_kernels.blocks import Layout, Ref
from pallas_kernels.lanes import WARP
from pallas_kernels.rows_add import indexed
from pallas_kernels.rows_add.indexed import spread

MOST_KEYS = 2**16


def sort_rows(rows: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    """The `indexed.resolve` of `rows` in rising order, and the position in `rows` that each came from."""
    count = len(rows)
    tile = max(blocks.THREADS, pl.next_power_of_2(6 * math.isqrt(count)))  # balances the two kernels
    if count > MOST_KEYS or (size + 1) * tile > 2**31:
        return lax.sort_key_val(indexed.resolve(rows, size), lax.iota(jnp.int32, count))
    keys, order = _sort_tiles(rows, size, tile)
    return (keys, order) if count <= tile else _merge_tiles(keys, order, tile)


def _launch(body: Callable[..., None], name: str, *arrays: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Runs `body` once for every `WARP` keys, to write a new `keys` and `order`."""
    count = len(arrays[0])
    out_type = [jax.ShapeDtypeStruct((count,), jnp.int32)] * 2
    grid = (pl.cdiv(count, WARP),)
    return target.launch(body, name=name, out_type=out_type, grid=grid, grid_names=("block",))(*arrays)


def _sort_tiles(rows: jax.Array, size: int, tile: int) -> tuple[jax.Array, jax.Array]:
    """Sorts each tile, by comparing every key with every other."""
    layout = blocks.row_layout(WARP, 1)
    down, across = layout.reduce(1), layout.reduce(0)

    def body(rows_gmem: Ref, keys_gmem: Ref, order_gmem: Ref) -> None:
        first = lax.axis_index("block") * WARP
        start = first & -tile

        def load(position: jax.Array, layout: Layout) -> tuple[jax.Array, jax.Array]:
            """The keys, and the same with the position in their low bits to break ties."""
            key = indexed.resolve(indexed.take(rows_gmem, position, layout, fill=size), size)
            return key, key * tile + (position - start)

        position = first + plgpu.broadcasted_iota(jnp.int32, (WARP,), 0, layout=down)
        key, own = load(position, down)
        _, others = load(start + plgpu.broadcasted_iota(jnp.int32, (tile,), 0, layout=across), across)

        difference = spread(others, (WARP, tile), 1, layout) - spread(own, (WARP, tile), 0, layout)
        place = start - (difference >> 31).sum(1, jnp.int32)  # the sign is quicker to add than a comparison
        indexed.put(keys_gmem, place, key, down)
        indexed.put(order_gmem, place, position, down)

    return _launch(body, "sort_tiles", rows)


def _merge_tiles(keys: jax.Array, order: jax.Array, tile: int) -> tuple[jax.Array, jax.Array]:
    """Merges sorted tiles, by a binary search for every key in every tile.

    A warp searches one tile at a time for adjacent keys, so its probes share cache lines.
    """
    layout, warps = blocks.row_layout(WARP, 1), blocks.THREADS // WARP
    across, shape = layout.reduce(0), (pl.cdiv(len(keys), tile * warps) * warps, WARP)
    last = jnp.iinfo(jnp.int32).max

    def body(keys_gmem: Ref, order_gmem: Ref, merged_keys_gmem: Ref, merged_order_gmem: Ref) -> None:
        first = lax.axis_index("block") * WARP
        own_start = first & -tile
        position = first + plgpu.broadcasted_iota(jnp.int32, (WARP,), 0, layout=across)
        key = indexed.take(keys_gmem, position, across, fill=last - 1)
        source = indexed.take(order_gmem, position, across, fill=0)

        start = tile * plgpu.broadcasted_iota(jnp.int32, shape, 0, layout=layout)
        bound = spread(key, shape, 1, layout) + jnp.where(start < own_start, 1, 0)  # earlier tiles win ties

        found = start  # Unrolled, the probes have constant offsets.
        for step in (max(tile >> halvings, 1) for halvings in range(1, tile.bit_length() + 1)):
            probe = indexed.take(keys_gmem, found + (step - 1), layout, fill=last)
            found = jnp.where(probe < bound, found + step, found)
        before = jnp.where(start == own_start, spread(position, shape, 1, layout), found) - start
        place = before.sum(0, jnp.int32)
        indexed.put(merged_keys_gmem, place, key, across)
        indexed.put(merged_order_gmem, place, source, across)

    return _launch(body, "merge_tiles", keys, order)
