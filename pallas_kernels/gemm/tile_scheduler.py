"""Tile schedulers: the order in which a GEMM's tiles are handed to the blocks of its persistent kernel."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import target
from pallas_kernels.gemm.tile_config import Problem, TileConfig
from pallas_kernels.primitives.indexing import divide, fori_loop
from pallas_kernels.primitives.layouts import Ref
from pallas_kernels.primitives.work_queue import WorkQueue

GRID_AXIS = "cluster"
CLUSTER_AXIS = "block_in_cluster"


class WorkTile(NamedTuple):
    """One output tile and a range of k. `m` and `n` count tiles, and `first` and `steps` count k steps."""

    batch: jax.Array
    split: jax.Array
    m: jax.Array
    n: jax.Array
    first: jax.Array
    steps: jax.Array
    row: Any = None  # in a grouped GEMM, whose `batch` is a group: the tile's first row
    end: Any = None  # and where its group's rows stop

    def matrix(self, gmem: Ref) -> Any:
        """Its index along the first axis of `gmem`. A batch of 1 is broadcast."""
        return self.batch if gmem.shape[0] > 1 else 0


@dataclasses.dataclass(frozen=True)
class TileScheduler:
    """Numbers a GEMM's work tiles, of which a cluster takes one at a time.

    The order is a threadblock swizzle: tiles are taken a few columns at a time, to share their operands in
    L2. A subclass with another order or a traced count is given its `arrays` as the refs `gmem`.
    Each tile has at least one k step, unless the k loop is `blocking` and the epilogue is not `deferred`.

    The schedule is static, an equal share for each cluster, unless the target `shares_sms`. There a cluster
    may start only when another ends, which would double the time, so clusters draw their tiles from an atomic
    counter. A tile's result must not depend on the cluster that takes it.
    """

    problem: Problem
    config: TileConfig
    arrays: Any = None

    @property
    def max_tiles(self) -> int:
        """A bound on `count` that is known when the kernel is traced."""
        return math.prod(self.config.grid(self.problem))

    @property
    def clusters(self) -> int:
        """How many are launched."""
        return min(self.max_tiles, target.current().num_sms // self.config.cluster_size)

    def count(self, gmem: Any) -> jax.Array | int:
        return self.max_tiles

    def work(self, gmem: Any, index: jax.Array) -> Any:
        """This block's share: a `WorkTile`, or any named tuple of int32 with `first` and `steps`."""
        config, share = self.config, self.config.steps_per_split(self.problem)
        _, splits, rows, columns = config.grid(self.problem)
        outer, tile = divide(index, rows * columns)
        in_cluster = config.cluster_split_k
        batch, split = (outer, lax.axis_index(CLUSTER_AXIS)) if in_cluster else divide(outer, splits)
        at = plgpu.planar_snake(tile, (rows, columns), minor_dim=1, tile_width=config.raster_width)
        pairs = zip(at, config.cluster, strict=True)
        m, n = (i * size + (size > 1) * lax.axis_index(CLUSTER_AXIS) for i, size in pairs)
        first, left = split * share, self.problem.steps - split * share
        return WorkTile(batch, split, m, n, first, jnp.minimum(share, left))

    def queue(self) -> WorkQueue | None:
        """A new queue if the schedule is dynamic, for one launch."""
        is_dynamic = target.current().shares_sms and self.max_tiles > self.clusters
        return WorkQueue.create(self.max_tiles, self.clusters) if is_dynamic else None

    def each_work[T](
        self,
        gmem: Any,
        queue: WorkQueue | None,
        visit: Callable[[WorkTile, T], T],
        carry: T,
        *,
        producer: jax.Array | None = None,
    ) -> T:
        """Folds `visit` over this block's tiles. A `producer` gives its index, as the first draws them."""
        first, count = lax.axis_index(GRID_AXIS), self.count(gmem)
        if queue is None:
            share = divide(count - first + self.clusters - 1, self.clusters)[0]
            return fori_loop(
                0, share, lambda i, x: visit(self.work(gmem, first + i * self.clusters), x), carry
            )

        def take(state: tuple[jax.Array, T]) -> tuple[jax.Array, T]:
            index, carry = state
            if producer is not None:  # It runs ahead of the other warps, so they seldom wait for the draw.
                queue.draw(index, (producer == 0) & (lax.axis_index(CLUSTER_AXIS) == 0))
            carry = visit(self.work(gmem, index), carry)
            return queue.successor(index), carry

        return lax.while_loop(lambda state: state[0] < count, take, (first, carry))[1]
