"""The 16-bit grouped GEMM, in which each group of rows has its own matrix, and those matrices' gradient.

Both are bound by the tensor cores, less what is wasted of each group's last tile. TMA reads on past a group's
end. The first does not store those rows, and the second loads its last k step with masked copies instead.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.gemm.epilogues.store import StoreEpilogue, stage_subtile
from pallas_kernels.gemm.grouped import heuristics, scheduler
from pallas_kernels.gemm.grouped.gather_loader import GatherLoader, gather_stages
from pallas_kernels.gemm.grouped.scheduler import RaggedKScheduler, RaggedMScheduler, RowTiles
from pallas_kernels.gemm.protocols import Epilogue, EpilogueContext
from pallas_kernels.gemm.sm90 import k_loops
from pallas_kernels.gemm.sm90.heuristics import Costs
from pallas_kernels.gemm.sm90.loaders import DenseLoader, Side, TmaLoader, single_mma
from pallas_kernels.gemm.sm90.mainloop import MainLoop
from pallas_kernels.gemm.tile_config import Problem, TileConfig
from pallas_kernels.primitives import cp_async
from pallas_kernels.primitives.indexed import OUT_OF_RANGE, Strips
from pallas_kernels.primitives.indexing import padded
from pallas_kernels.primitives.layouts import SWIZZLE_COLUMNS, WARPS, WGMMA_M, Ref

ALIGNED = 8  # 16-bit elements to the 16 bytes that a row must be a multiple of


@dataclasses.dataclass(frozen=True)
class RowsLoader(TmaLoader):
    """An operand `[rows, columns]` from a tile's `row` on, less its first `skip` columns."""

    skip: int = 0

    def window(self, gmem: Ref, tiling: TileConfig, work: Any, i: jax.Array, j: jax.Array) -> Ref:
        _, rows, width = self.subtiles(tiling)
        first = work.row if self.k_minor else work.row + i * rows
        return gmem.at[pl.ds(first, rows), pl.ds(self.skip + j * width, width)]


class _MaskedTailLoader(RowsLoader):
    """Gives zeros from a group's end on. A NaN there, in either operand, would reach the whole sum.

    A warp waits for those copies, so the tiling has the producer's other warps fill the next stages.
    """

    def fetch(self, gmem: Any, tiling: TileConfig, work: Any, step: jax.Array) -> Callable[[Ref, Ref], None]:
        whole = super().fetch(gmem, tiling, work, step)
        rows = GatherLoader(self.side, self.k_minor, self.dtype, 1, (self.arrays[0], None))

        def last(stage: Ref, barrier: Ref) -> None:
            pl.loop(jnp.int32(0), jnp.int32(WARPS))(
                lambda i: rows.quarter((gmem[0], None), tiling, work, step, i)(stage)
            )
            cp_async.commit_and_wait(0)
            for _ in range(self.arrivals(tiling)):
                plgpu.barrier_arrive(barrier)

        is_whole = work.row + (step + 1) * SWIZZLE_COLUMNS <= work.end
        return lambda *into: lax.cond(is_whole, lambda: whole(*into), lambda: last(*into))


@dataclasses.dataclass(frozen=True)
class RowsStore(StoreEpilogue):
    """Writes `[m, n]` from a tile's `row` to its `end`, or all its rows if `whole`. A consumer has 64."""

    whole: bool = False

    def out_type(self, problem: Problem) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((problem.m, problem.n), self.dtype)

    def store(self, ctx: EpilogueContext, i: int, fragment: jax.Array) -> None:
        first = ctx.work.row + ctx.consumer_index * WGMMA_M
        column = ctx.work.n * (self.tiling.n // fragment.shape[1]) + i
        subtile_smem = stage_subtile(ctx.smem.at[ctx.consumer_index], i, fragment)
        send_rows(subtile_smem, ctx.out_gmem, first, None if self.whole else ctx.work.end, column)


def send_rows(
    subtile_smem: Ref, out_gmem: Ref, first: jax.Array, end: jax.Array | None, strip: jax.Array
) -> None:
    """Copies a subtile to the rows from `first` on, but to none from `end` on."""
    width = subtile_smem.shape[1]

    def send() -> None:
        plgpu.copy_smem_to_gmem(subtile_smem, out_gmem.at[pl.ds(first, WGMMA_M), pl.ds(strip * width, width)])

    def send_by_row(end: jax.Array) -> None:
        strips = Strips(out_gmem.shape[1], threads=8, vector=width // 8)
        rows = first + strips.iota(WGMMA_M)
        subtile = plgpu.load(subtile_smem, layout=strips.layout, optimized=False)
        strips.store(out_gmem, jnp.where(rows < end, rows, OUT_OF_RANGE), strip, subtile)

    if end is None:
        return send()
    return lax.cond(first + WGMMA_M <= end, send, lambda: pl.when(first < end)(lambda: send_by_row(end)))


def run(name: str, scheduler: RaggedMScheduler | RaggedKScheduler, a: Any, b: Any, epilogue: Epilogue) -> Any:
    """The GEMM of two `DenseLoader`s' operands. One of them may be a `GatherLoader`."""
    t, gathers = scheduler.tiling, GatherLoader in (type(a), type(b))
    produce = gather_stages if gathers else k_loops.fill_stages
    loop = MainLoop(f"{name}_{t.m}x{t.n}", scheduler.problem, t, [a, b], single_mma(a, b, t), epilogue)
    return dataclasses.replace(loop, scheduler=scheduler, produce=produce, approx_math=True).run()


def all_tiles(offsets: jax.Array, rows: int, height: int) -> RowTiles:
    """With tiles also for the rows before and after the groups, as groups −1 and one past the last."""
    tiles = scheduler.row_tiles(jnp.pad(offsets, 1, constant_values=(0, rows)), rows, height)
    return tiles._replace(group=tiles.group - 1)


def matmul(
    x: jax.Array, w: jax.Array, offsets: jax.Array, *, transposed: bool, dtype: DTypeLike
) -> jax.Array:
    """`x[offsets[i]:offsets[i + 1]] @ w[i]`, or `@ w[i].T`, and zeros elsewhere. No axis is empty."""
    columns, x, w = w.shape[2 - transposed], padded(x, ALIGNED), padded(w, ALIGNED, ALIGNED)
    problem = Problem(1, len(x), w.shape[2 - transposed], pl.cdiv(x.shape[1], SWIZZLE_COLUMNS))
    t = heuristics.ragged_m(problem, len(w), Costs(out_bytes=jnp.dtype(dtype).itemsize), len(x))
    scheduler = RaggedMScheduler(all_tiles(offsets, len(x), t.m), len(w), problem, t)
    a, b = RowsLoader("m", True, x.dtype, 1, [x]), TmaLoader("n", transposed, w.dtype, 1, [w])
    return run("grouped_gemm", scheduler, a, b, RowsStore(dtype, t))[:, :columns]


def weight_gradient(a: jax.Array, b: jax.Array, offsets: jax.Array, *, dtype: DTypeLike) -> jax.Array:
    """`a[rows].T @ b[rows]` for the rows `offsets[i]:offsets[i + 1]` of each group. No axis is empty."""
    (rows, m), n, count = a.shape, b.shape[1], len(offsets) - 1
    problem = Problem(count, m, n + -n % ALIGNED, pl.cdiv(rows, count * SWIZZLE_COLUMNS))
    t = heuristics.ragged_k(problem, Costs(out_bytes=jnp.dtype(dtype).itemsize))

    def loader(side: Side, x: jax.Array) -> DenseLoader:
        return _MaskedTailLoader(side, False, x.dtype, 1, [padded(x, ALIGNED)])

    scheduler = RaggedKScheduler((offsets, jnp.diff(offsets)), rows, problem, t)
    return run("grouped_gemm_dw", scheduler, loader("m", a), loader("n", b), StoreEpilogue(dtype, t))[..., :n]
