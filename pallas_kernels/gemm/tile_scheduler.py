"""The order in which a product's tiles are handed to the blocks of its kernel."""

import dataclasses
import math
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gemm.tile_config import Problem, TileConfig
from pallas_kernels.primitives.indexing import divide

CLUSTER_AXIS = "pair"


class WorkTile(NamedTuple):
    """One output tile's share of the reduction. `m` and `n` count tiles, the others k steps."""

    batch: jax.Array
    split: jax.Array
    m: jax.Array
    n: jax.Array
    first: jax.Array
    steps: jax.Array


class TileScheduler(Protocol):
    """Numbers a product's jobs. A cluster takes one at a time.

    A job has at least one step, unless the loop is `synchronous` and its tiling is not `deferred`.
    """

    @property
    def arrays(self) -> Any:
        """A pytree of kernel inputs. `count` and `work` are given the same tree of refs."""

    @property
    def most(self) -> int:
        """A bound on `count` that is known when the kernel is traced."""
        ...

    def count(self, gmem: Any) -> jax.Array | int: ...

    def work(self, gmem: Any, job: jax.Array) -> Any:
        """This block's part of a job: a `WorkTile`, or a named tuple of int32 with `first` and `steps`."""


@dataclasses.dataclass(frozen=True)
class SwizzledScheduler:
    """Tiles are taken in bands, so that those in flight together share their operands in L2."""

    problem: Problem
    tiling: TileConfig
    arrays: None = None

    @property
    def most(self) -> int:
        return math.prod(self.tiling.grid(self.problem))

    def count(self, gmem: None) -> int:
        return self.most

    def work(self, gmem: None, job: jax.Array) -> WorkTile:
        t = self.tiling
        _, splits, rows, columns = t.grid(self.problem)
        outer, tile = divide(job, rows * columns)
        batch, split = (outer, lax.axis_index(CLUSTER_AXIS)) if t.joined else divide(outer, splits)
        m, n = plgpu.planar_snake(tile, (rows, columns), minor_dim=1, tile_width=t.band)
        m, n = (
            i * size + (size > 1) * lax.axis_index(CLUSTER_AXIS)
            for i, size in zip((m, n), t.cluster, strict=True)
        )
        share = t.steps_per_split(self.problem)
        return WorkTile(
            batch, split, m, n, split * share, jnp.minimum(share, self.problem.steps - split * share)
        )
