"""Groups of rows, each by quantised weights of its own: the quantised product on the groups' schedule."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.formulas import int_packing
from pallas_kernels.gemm.epilogues import store
from pallas_kernels.gemm.epilogues.transposed import TransposedStore
from pallas_kernels.gemm.grouped import matmul as grouped_matmul
from pallas_kernels.gemm.grouped.scheduler import Job, OverRows
from pallas_kernels.gemm.quantized import heuristics
from pallas_kernels.gemm.quantized import matmul as quantized_matmul
from pallas_kernels.gemm.tile_config import OUT_ROWS, Problem
from pallas_kernels.primitives.layouts import Ref


class _Schedule(OverRows):
    """The product is formed transposed. Rows of no group take weights past the last, which are zeros."""

    @property
    def _columns(self) -> int:
        return self.tiling.grid(self.problem)[-2]

    def work(self, gmem: Any, job: jax.Array) -> Job:
        work = super().work(gmem, job)
        return work._replace(m=work.n, batch=jnp.where(work.first > 0, jnp.int32(self.groups), work.batch))


class _Store(TransposedStore):
    """Writes only the rows before a job's `end`."""

    def out_type(self, problem: Problem) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self.dtype)

    def send(
        self, out_gmem: Ref, slots_smem: Ref, work: Any, column: jax.Array, i: int, panel: jax.Array
    ) -> None:
        panel_smem = store.stage_panel(slots_smem, i, panel, transposed=True)
        grouped_matmul.send_rows(panel_smem, out_gmem, work.row + i * OUT_ROWS, work.end, column)


def matmul(
    x: jax.Array, weights: int_packing.PackedInts, outputs: int, edges: jax.Array, *, transposed: bool
) -> jax.Array:
    """`grouped.matmul` of 16-bit `x` and a stack of weights, in the dtype of `x`."""
    count, width = len(weights.codes), pl.cdiv(outputs, grouped_matmul.ALIGNED) * grouped_matmul.ALIGNED
    product = quantized_matmul.QuantizedGemm(x, weights.regrouped(1), outputs, transposed, x.dtype)
    plan = heuristics.choose_grouped(product.shape, count)
    # All of a tile of rows' columns run together, so its group's weights are read once for all its tiles.
    tiling = dataclasses.replace(plan.tiling(product.shape), band=outputs)
    problem = plan.problem(product.shape)
    schedule = _Schedule(grouped_matmul.all_tiles(edges, len(x), plan.rows), count, problem, tiling)
    return product.on_main_loop(plan, _Store((len(x), width), x.dtype, plan, tiling), schedule)[:, :outputs]
