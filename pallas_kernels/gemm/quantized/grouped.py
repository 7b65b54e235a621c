"""The grouped GEMM with quantised weights: the quantised GEMM on the grouped tile scheduler."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.formulas import int_packing
from pallas_kernels.gemm.epilogues import store
from pallas_kernels.gemm.epilogues.transposed import TransposedStore
from pallas_kernels.gemm.grouped import matmul as grouped_matmul
from pallas_kernels.gemm.grouped.scheduler import GroupedWorkTile, RaggedMScheduler
from pallas_kernels.gemm.quantized import heuristics
from pallas_kernels.gemm.quantized import matmul as quantized_matmul
from pallas_kernels.gemm.tile_config import Problem
from pallas_kernels.primitives.layouts import WGMMA_M, Ref


class _TransposedGroupScheduler(RaggedMScheduler):
    """The GEMM is computed transposed. Rows of no group take a matrix past the last, which reads as zeros."""

    @property
    def tiles_n(self) -> int:
        return self.tiling.grid(self.problem)[-2]

    def work(self, gmem: Any, index: jax.Array) -> GroupedWorkTile:
        work = super().work(gmem, index)
        return work._replace(m=work.n, batch=jnp.where(work.first > 0, jnp.int32(self.groups), work.batch))


class _TransposedGroupStore(TransposedStore):
    """Writes only the rows before the `end` of a tile's group."""

    def out_type(self, problem: Problem) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self.dtype)

    def store_tile(self, out_gmem: Ref, slots_smem: Ref, work: Any, column: Any, i: int, tile: Any) -> None:
        tile_smem = store.stage_subtile(slots_smem, i, tile, transposed=True)
        grouped_matmul.send_rows(tile_smem, out_gmem, work.row + i * WGMMA_M, work.end, column)


def matmul(
    x: jax.Array, weights: int_packing.PackedInts, outputs: int, offsets: jax.Array, *, transposed: bool
) -> jax.Array:
    """`grouped.matmul` of 16-bit `x` and a stack of weights, in the dtype of `x`."""
    count, width = len(weights.codes), pl.cdiv(outputs, grouped_matmul.ALIGNED) * grouped_matmul.ALIGNED
    gemm = quantized_matmul.QuantizedGemm(x, weights.regrouped(1), outputs, transposed, x.dtype)
    plan = heuristics.choose_grouped(gemm.shape, count)
    # The raster spans all columns, so the tiles of a group run together and read its weights once.
    tiling = dataclasses.replace(plan.tiling(gemm.shape), raster_width=outputs)
    problem, tiles = plan.problem(gemm.shape), grouped_matmul.all_tiles(offsets, len(x), plan.rows)
    scheduler = _TransposedGroupScheduler(tiles, count, problem, tiling)
    epilogue = _TransposedGroupStore((len(x), width), x.dtype, tiling, plan.k_slices)
    return gemm.on_main_loop(plan, epilogue, scheduler)[:, :outputs]
