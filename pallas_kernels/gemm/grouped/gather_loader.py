"""An operand whose rows are gathered by index as they are loaded, and the producer loop that it needs.

One warp issues `cp.async` too slowly to keep up with the tensor cores, so each of the producer warpgroup's
four warps copies a quarter of every stage.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gemm.sm90.k_loops import Producer
from pallas_kernels.gemm.sm90.loaders import DenseLoader
from pallas_kernels.gemm.tile_config import TileConfig
from pallas_kernels.gemm.tile_scheduler import WorkTile
from pallas_kernels.primitives import cp_async
from pallas_kernels.primitives.indexing import fori_loop
from pallas_kernels.primitives.layouts import SWIZZLE_COLUMNS, WARPS


class GatherLoader(DenseLoader):
    """The operand `x[rows]` from a tile's `row` to its `end`, and zeros after that or where `x` has no row.

    `arrays` are `x`, whose rows are multiples of 16 bytes, and int32 `rows` or None for all in order.
    """

    def arrivals(self, config: TileConfig) -> int:
        return WARPS

    def quarter(self, gmem: Any, config: TileConfig, work: WorkTile, step: jax.Array, i: jax.Array) -> Any:
        """Looks up the rows of quarter number `i`. What it returns, given the stage, starts their copies."""
        (x_gmem, rows_gmem), (subtiles, height, _) = gmem, self.subtiles(config)
        if self.k_minor:
            row, column = work.row, step * SWIZZLE_COLUMNS
        else:
            row = work.row + step * SWIZZLE_COLUMNS
            column = getattr(work, self.side) * subtiles * SWIZZLE_COLUMNS
        first = i * (height // WARPS)
        rows = cp_async.lane_rows(rows_gmem, row + first, work.end)
        return lambda stage: cp_async.gather_rows(x_gmem, rows, column, first, stage.at[0])


def gather_stages(producer: Producer) -> None:
    """The main loop's `produce` for a `GatherLoader` and a TMA loader, with `producer_warps=WARPS`.

    A warp signals its quarter of a stage only after starting the next, so it always has copies in flight.
    """
    config, pipeline, operands = producer.config, producer.pipeline, list[Any](producer.operands)
    operands.sort(key=lambda operand: isinstance(operand[0], GatherLoader))
    (dense, dense_gmem, dense_smem), (gathered, gathered_gmem, gathered_smem) = operands

    def signal(slot: jax.Array, pending: int) -> None:
        cp_async.commit_and_wait(pending)
        pl.when(slot >= 0)(lambda: plgpu.barrier_arrive(pipeline.full.at[slot]))

    def fill_stage(work: WorkTile, step: jax.Array, last: jax.Array) -> jax.Array:
        slot, step = pipeline.after(last), work.first + step
        gather = gathered.quarter(gathered_gmem, config, work, step, producer.index)
        full = pipeline.acquire(slot)

        @pl.when((slot & WARPS - 1) == producer.index)
        def _() -> None:
            dense.fetch(dense_gmem, config, work, step)(dense_smem.at[slot], full)

        gather(gathered_smem.at[slot])
        signal(last, pending=1)
        return slot

    def fill_tile(work: WorkTile, last: jax.Array) -> jax.Array:
        return fori_loop(0, work.steps, functools.partial(fill_stage, work), last)

    signal(producer.each_work(fill_tile, jnp.int32(-1)), pending=0)
    pipeline.close()  # A block may not exit while another of its cluster has yet to arrive on its barriers.
