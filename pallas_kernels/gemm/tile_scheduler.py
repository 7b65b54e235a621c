"""Tile schedulers: the order in which a GEMM's tiles are handed to the blocks of its persistent kernel."""

import dataclasses
import math
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gemm.tile_config import Problem, TileConfig
from pallas_kernels.primitives.indexing import divide

CLUSTER_AXIS = "block_in_cluster"


class WorkTile(NamedTuple):
    """One output tile and a range of k. `m` and `n` count tiles, and `first` and `steps` count k steps."""

    batch: jax.Array
    split: jax.Array
    m: jax.Array
    n: jax.Array
    first: jax.Array
    steps: jax.Array


class TileScheduler(Protocol):
    """Numbers a GEMM's work tiles. A cluster takes one at a time.

    Each has at least one k step, unless the k loop is `blocking` and the epilogue is not `deferred`.
    """

    @property
    def arrays(self) -> Any:
        """A pytree of kernel inputs. `count` and `work` are given the same tree of refs."""

    @property
    def max_tiles(self) -> int:
        """A bound on `count` that is known when the kernel is traced."""
        ...

    def count(self, gmem: Any) -> jax.Array | int: ...

    def work(self, gmem: Any, index: jax.Array, /) -> Any:
        """This block's share: a `WorkTile`, or any named tuple of int32 with `first` and `steps`."""


@dataclasses.dataclass(frozen=True)
class SwizzledScheduler:
    """A threadblock swizzle: tiles are taken a few columns at a time, to share their operands in L2."""

    problem: Problem
    tiling: TileConfig
    arrays: None = None

    @property
    def max_tiles(self) -> int:
        return math.prod(self.tiling.grid(self.problem))

    def count(self, gmem: None) -> int:
        return self.max_tiles

    def work(self, gmem: None, index: jax.Array) -> WorkTile:
        t = self.tiling
        _, splits, rows, columns = t.grid(self.problem)
        outer, tile = divide(index, rows * columns)
        batch, split = (outer, lax.axis_index(CLUSTER_AXIS)) if t.cluster_split_k else divide(outer, splits)
        m, n = plgpu.planar_snake(tile, (rows, columns), minor_dim=1, tile_width=t.raster_width)
        m, n = (
            i * size + (size > 1) * lax.axis_index(CLUSTER_AXIS)
            for i, size in zip((m, n), t.cluster, strict=True)
        )
        share = t.steps_per_split(self.problem)
        return WorkTile(
            batch, split, m, n, split * share, jnp.minimum(share, self.problem.steps - split * share)
        )
