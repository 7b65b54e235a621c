"""Tile schedulers for grouped GEMMs, whose groups of rows have traced `offsets`.

Either the groups cut M, and tiles start at each group's first row, or they cut K. The tile config comes from
the dense cost model, on groups of the mean size.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import target
from pallas_kernels.gemm.sm90 import heuristics
from pallas_kernels.gemm.sm90.heuristics import Costs
from pallas_kernels.gemm.tile_config import Problem, TileConfig
from pallas_kernels.gemm.tile_scheduler import TileScheduler, WorkTile
from pallas_kernels.primitives.indexing import divide
from pallas_kernels.primitives.layouts import SWIZZLE_COLUMNS, WARPS, WGMMA_M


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
    before = tiles_before(offsets, height)
    tile = lax.iota(jnp.int32, max_row_tiles(rows, len(offsets) - 1, height))
    group = (tile[:, None] >= before[None, 1:-1]).sum(1, jnp.int32)
    end = offsets[group + 1]
    row = jnp.minimum(offsets[group] + (tile - before[group]) * height, end)
    return RowTiles(group, row, end, before[-1:])


def all_tiles(offsets: jax.Array, rows: int, height: int) -> RowTiles:
    """With tiles also for the rows before and after the groups, as groups −1 and one past the last."""
    tiles = row_tiles(jnp.pad(offsets, 1, constant_values=(0, rows)), rows, height)
    return tiles._replace(group=tiles.group - 1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RaggedMScheduler(TileScheduler):
    """Each of the `RowTiles` in `arrays` by each tile of columns, in swizzled order, with no clusters.

    A tile of a group that does not exist takes one step past the end of K, where TMA reads zeros.
    """

    groups: int

    @property
    def tiles_n(self) -> int:
        return self.config.grid(self.problem)[-1]

    @property
    def max_tiles(self) -> int:
        return len(self.arrays.group) * self.tiles_n

    def count(self, gmem: Any) -> jax.Array:
        return gmem.count[0] * self.tiles_n

    def work(self, gmem: Any, index: jax.Array) -> WorkTile:
        width, steps, zero = self.config.raster_width, jnp.int32(self.problem.steps), jnp.int32(0)
        if width < self.tiles_n:
            shape: Any = jnp.maximum(gmem.count[0], 1), self.tiles_n
            m, n = plgpu.planar_snake(index, shape, minor_dim=1, tile_width=width)
        else:
            m, n = divide(index, self.tiles_n)
        group = gmem.group[m]
        exists = (group >= 0) & (group < self.groups)
        group, first = jnp.where(exists, group, zero), jnp.where(exists, zero, steps)
        steps = jnp.where(exists, steps, jnp.int32(1))
        return WorkTile(group, zero, m, n, first, steps, row=gmem.row[m], end=gmem.end[m])


@dataclasses.dataclass(frozen=True, kw_only=True)
class RaggedKScheduler(TileScheduler):
    """A whole GEMM for each group, summed over its rows. `arrays` are the groups' starts and sizes.

    An empty group takes one step past the last of all the `rows`, where there are only zeros.
    """

    rows: int

    def work(self, gmem: Any, index: jax.Array) -> WorkTile:
        work = super().work(None, index)
        start, size = (ref[work.batch] for ref in gmem)
        steps, end = jnp.maximum(divide(size + (SWIZZLE_COLUMNS - 1), SWIZZLE_COLUMNS)[0], 1), start + size
        return work._replace(steps=steps, row=jnp.where(start < end, start, jnp.int32(self.rows)), end=end)


def tile_rows(rows: int, groups: int) -> int:
    """A tile's rows. A second consumer is of no use to groups that one mostly covers."""
    return WGMMA_M if rows <= 48 * groups else 2 * WGMMA_M


def ragged_m(problem: Problem, groups: int, costs: Costs, rows: int, *, gathers: bool = False) -> TileConfig:
    """For groups that share `rows` rows. Neighbouring tiles may differ in group, so none multicast."""
    m = tile_rows(rows, groups)
    likely = problem._replace(m=m * max(pl.cdiv(rows + min(rows, groups) * m // 2, m), min(rows, groups)))
    # The number of tiles is a guess, so the model cannot be trusted to fill its last wave with narrower ones.
    widths = (64, 128, 256) if problem.n % 256 == 0 else (64, 128, 256, 192)
    tile = functools.partial(TileConfig, m, consumers=m // WGMMA_M, producer_warps=WARPS if gathers else 1)
    shapes = (tile(n) for n in widths if n % (costs.fragment_width or n) == 0)
    return heuristics.by_cost(likely, costs, shapes, target.current().num_sms)[0]


def ragged_k(problem: Problem, costs: Costs, cluster: tuple[int, int] = (2, 1)) -> TileConfig:
    """`problem` has the mean number of steps, and `cluster` is the multicast that the loaders allow."""
    tile = functools.partial(TileConfig, producer_warps=WARPS)
    pair = tile(128 * cluster[1], 128 * cluster[0], cluster=cluster)  # It shares the longer side.
    shapes = tile(64, 64, consumers=1), tile(128, 128), tile(128, 256), pair
    return heuristics.by_cost(problem, costs, shapes, target.current().num_sms)[0]
