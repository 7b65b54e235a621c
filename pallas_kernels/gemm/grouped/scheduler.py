"""Tile schedulers for grouped GEMMs, whose groups of rows have traced `offsets`.

Either the groups cut M, and tiles start at each group's first row, or they cut K.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gemm.tile_config import Problem, TileConfig
from pallas_kernels.gemm.tile_scheduler import SwizzledScheduler
from pallas_kernels.primitives.indexing import divide
from pallas_kernels.primitives.layouts import SWIZZLE_COLUMNS


class RowTiles(NamedTuple):
    """For each tile its group, its first row and its group's end. Those after the first `count` are empty."""

    group: jax.Array
    row: jax.Array
    end: jax.Array
    count: jax.Array


def sort(ids: jax.Array, groups: int) -> tuple[jax.Array, jax.Array]:
    """The positions of `ids` in rising order of id, and the offsets there of the ids below `groups`."""
    order = lax.sort_key_val(ids, lax.iota(jnp.int32, len(ids)))[1]
    return order, (ids[None] < lax.broadcasted_iota(jnp.int32, (groups + 1, 1), 0)).sum(1, jnp.int32)


def max_row_tiles(rows: int, groups: int, height: int) -> int:
    """A bound on the tiles, whatever the sizes. Each group that has rows wastes less than one tile."""
    return (rows + min(rows, groups) * (height - 1)) // height


def tiles_before(offsets: jax.Array, height: int) -> jax.Array:
    """For each offset, how many tiles the groups before it have."""
    counts = lax.div(offsets[1:] - offsets[:-1] + (height - 1), jnp.int32(height))
    return jnp.cumsum(jnp.pad(counts, (1, 0)), dtype=jnp.int32)


def row_tiles(offsets: jax.Array, rows: int, height: int) -> RowTiles:
    """The tiles of the groups `offsets[i]:offsets[i + 1]`, which lie in order within `rows` rows."""
    before, tile = (
        tiles_before(offsets, height),
        lax.iota(jnp.int32, max_row_tiles(rows, len(offsets) - 1, height)),
    )
    group = (tile[:, None] >= before[None, 1:-1]).sum(1, jnp.int32)
    end = offsets[group + 1]
    return RowTiles(
        group, jnp.minimum(offsets[group] + (tile - before[group]) * height, end), end, before[-1:]
    )


class GroupedWorkTile(NamedTuple):
    """A `WorkTile` whose `batch` is a group. Its rows start at `row`, and the group's stop at `end`."""

    batch: jax.Array
    split: jax.Array
    m: jax.Array
    n: jax.Array
    first: jax.Array
    steps: jax.Array
    row: jax.Array
    end: jax.Array


@dataclasses.dataclass(frozen=True)
class RaggedMScheduler:
    """Each tile of rows by each tile of columns, in swizzled order. The tiling has no clusters.

    A tile of a group that does not exist takes one step past the end of K, where TMA reads zeros.
    """

    arrays: RowTiles
    groups: int
    problem: Problem
    tiling: TileConfig

    @property
    def tiles_n(self) -> int:
        return self.tiling.grid(self.problem)[-1]

    @property
    def max_tiles(self) -> int:
        return len(self.arrays.group) * self.tiles_n

    def count(self, gmem: Any) -> jax.Array:
        return gmem.count[0] * self.tiles_n

    def work(self, gmem: Any, index: jax.Array) -> GroupedWorkTile:
        t, steps, zero = self.tiling, jnp.int32(self.problem.steps), jnp.int32(0)
        if t.raster_width < self.tiles_n:
            shape = (jnp.maximum(gmem.count[0], 1), self.tiles_n)
            tile, column = plgpu.planar_snake(index, shape, minor_dim=1, tile_width=t.raster_width)  # pyright: ignore
        else:
            tile, column = divide(index, self.tiles_n)
        group = gmem.group[tile]
        exists = (group >= 0) & (group < self.groups)
        return GroupedWorkTile(
            batch=jnp.where(exists, group, zero),
            split=zero,
            m=tile,
            n=column,
            first=jnp.where(exists, zero, steps),
            steps=jnp.where(exists, steps, jnp.int32(1)),
            row=gmem.row[tile],
            end=gmem.end[tile],
        )


@dataclasses.dataclass(frozen=True)
class RaggedKScheduler:
    """A whole GEMM for each group, summed over its rows. `arrays` are the groups' starts and sizes.

    An empty group takes one step past the last of all the `rows`, where there are only zeros.
    """

    arrays: tuple[jax.Array, jax.Array]
    rows: int
    problem: Problem
    tiling: TileConfig

    @property
    def max_tiles(self) -> int:
        return SwizzledScheduler(self.problem, self.tiling).max_tiles

    def count(self, gmem: Any) -> int:
        return self.max_tiles

    def work(self, gmem: Any, index: jax.Array) -> GroupedWorkTile:
        work = SwizzledScheduler(self.problem, self.tiling).work(None, index)
        start, size = (ref[work.batch] for ref in gmem)
        steps, end = jnp.maximum(divide(size + (SWIZZLE_COLUMNS - 1), SWIZZLE_COLUMNS)[0], 1), start + size
        return GroupedWorkTile(
            *work._replace(steps=steps), row=jnp.where(start < end, start, jnp.int32(self.rows)), end=end
        )
