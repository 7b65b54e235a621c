"""The 16-bit grouped GEMM, in which each group of rows has its own matrix, and those matrices' gradient.

Both are bound by the tensor cores, less what is wasted of each group's last tile. TMA reads on past a group's
end. The first does not store those rows, and the second loads its last k step with masked copies instead.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.gemm.epilogues.store import StoreEpilogue, send_rows, stage_subtile
from pallas_kernels.gemm.grouped import scheduler
from pallas_kernels.gemm.protocols import Epilogue, EpilogueContext, Fill
from pallas_kernels.gemm.sm90 import k_loops
from pallas_kernels.gemm.sm90.heuristics import Costs
from pallas_kernels.gemm.sm90.loaders import DenseLoader, TmaLoader, dense_mma
from pallas_kernels.gemm.sm90.mainloop import MainLoop
from pallas_kernels.gemm.tile_config import Problem, TileConfig
from pallas_kernels.gemm.tile_scheduler import TileScheduler, WorkTile
from pallas_kernels.primitives import cp_async
from pallas_kernels.primitives.indexing import fori_loop, padded
from pallas_kernels.primitives.layouts import SWIZZLE_COLUMNS, WARPS, WGMMA_M, Ref

ALIGNED = 8  # 16-bit elements to the 16 bytes that a row must be a multiple of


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


def gather_stages(producer: k_loops.Producer) -> None:
    """The main loop's `produce` for a `GatherLoader` and a TMA loader, with `producer_warps=WARPS`.

    One warp issues `cp.async` too slowly for the tensor cores, so each of the four copies a quarter of every
    stage. It signals that only after starting the next, so it always has copies in flight.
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


@dataclasses.dataclass(frozen=True)
class RowsLoader(TmaLoader):
    """An operand `[rows, columns]` from a tile's `row` on, less its first `skip` columns."""

    skip: int = 0

    def window(self, gmem: Ref, config: TileConfig, work: Any, i: jax.Array, j: jax.Array) -> Ref:
        _, rows, width = self.subtiles(config)
        first = work.row if self.k_minor else work.row + i * rows
        return gmem.at[pl.ds(first, rows), pl.ds(self.skip + j * width, width)]


class _MaskedTailLoader(RowsLoader):
    """Gives zeros from a group's end on. A NaN there, in either operand, would reach the whole sum.

    A warp waits for those copies, so the producer's other warps fill the next stages.
    """

    def fetch(self, gmem: Any, config: TileConfig, work: Any, step: jax.Array) -> Fill:
        whole = super().fetch(gmem, config, work, step)
        rows = GatherLoader(self.side, self.k_minor, (self.arrays[0], None))

        def last(stage: Ref, barrier: Ref) -> None:
            quarter = functools.partial(rows.quarter, (gmem[0], None), config, work, step)
            pl.loop(jnp.int32(0), jnp.int32(WARPS))(lambda i: quarter(i)(stage))
            cp_async.commit_and_wait(0)
            for _ in range(self.arrivals(config)):
                plgpu.barrier_arrive(barrier)

        is_whole = work.row + (step + 1) * SWIZZLE_COLUMNS <= work.end
        return lambda *into: lax.cond(is_whole, lambda: whole(*into), lambda: last(*into))


@dataclasses.dataclass(frozen=True)
class RowsStore(StoreEpilogue):
    """Writes `[m, n]` from a tile's `row` to its `end`, or all its rows if `whole`. A consumer has 64."""

    whole: bool = False

    def out_type(self, problem: Problem, config: TileConfig) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((problem.m, problem.n), self.dtype)

    def store(self, ctx: EpilogueContext, i: int, fragment: jax.Array) -> None:
        first = ctx.work.row + ctx.consumer_index * WGMMA_M
        column, end = ctx.column_block(i, fragment.shape[1]), None if self.whole else ctx.work.end
        send_rows(stage_subtile(ctx.own_smem, i, fragment), ctx.out_gmem, first, end, column)


def run(name: str, tiles: TileScheduler, a: Any, b: Any, epilogue: Epilogue) -> Any:
    """The GEMM of two `DenseLoader`s' operands. One of them may be a `GatherLoader`."""
    name, multiply = f"{name}_{tiles.config.m}x{tiles.config.n}", dense_mma(a, b, tiles.config)
    produce = gather_stages if GatherLoader in (type(a), type(b)) else k_loops.fill_stages
    return MainLoop(name, tiles, [a, b], multiply, epilogue, approx_math=True, produce=produce).run()


def matmul(
    x: jax.Array, w: jax.Array, offsets: jax.Array, *, transposed: bool, dtype: DTypeLike
) -> jax.Array:
    """`x[offsets[i]:offsets[i + 1]] @ w[i]`, or `@ w[i].T`, and zeros elsewhere. No axis is empty."""
    columns, x, w = w.shape[2 - transposed], padded(x, ALIGNED), padded(w, ALIGNED, ALIGNED)
    problem = Problem(1, len(x), w.shape[2 - transposed], pl.cdiv(x.shape[1], SWIZZLE_COLUMNS))
    config = scheduler.ragged_m(problem, len(w), Costs(out_bytes=jnp.dtype(dtype).itemsize), len(x))
    rows = scheduler.all_tiles(offsets, len(x), config.m)
    tiles = scheduler.RaggedMScheduler(problem, config, rows, groups=len(w))
    loaders = RowsLoader("m", True, [x]), TmaLoader("n", transposed, [w])
    return run("grouped_gemm", tiles, *loaders, RowsStore(dtype))[:, :columns]


def weight_gradient(a: jax.Array, b: jax.Array, offsets: jax.Array, *, dtype: DTypeLike) -> jax.Array:
    """`a[rows].T @ b[rows]` for the rows `offsets[i]:offsets[i + 1]` of each group. No axis is empty."""
    (rows, m), n, count = a.shape, b.shape[1], len(offsets) - 1
    problem = Problem(count, m, n + -n % ALIGNED, pl.cdiv(rows, count * SWIZZLE_COLUMNS))
    config = scheduler.ragged_k(problem, Costs(out_bytes=jnp.dtype(dtype).itemsize))
    tiles = scheduler.RaggedKScheduler(problem, config, (offsets, jnp.diff(offsets)), rows=rows)
    a, b = padded(a, ALIGNED), padded(b, ALIGNED)
    loaders = _MaskedTailLoader("m", False, [a]), _MaskedTailLoader("n", False, [b])
    return run("grouped_gemm_dw", tiles, *loaders, StoreEpilogue(dtype))[..., :n]
