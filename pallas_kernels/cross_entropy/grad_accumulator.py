"""A float32 sum of several GEMMs that ends as bfloat16, in no more memory than the float32 takes.

The sum is a `gmem_accumulator`. The first GEMM stores into it, and later ones add in L2, so no thread waits
for memory. The last reads the sum and rounds it into the first half. No pass clears it or casts it.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import target
from pallas_kernels.gemm.dense.gemm import DenseGemm
from pallas_kernels.gemm.epilogues.elementwise import SUBTILE
from pallas_kernels.gemm.epilogues.store import slots_type, store_subtile
from pallas_kernels.gemm.protocols import Epilogue, EpilogueContext
from pallas_kernels.gemm.sm90 import heuristics
from pallas_kernels.gemm.tile_config import Problem, TileConfig
from pallas_kernels.primitives import gmem_accumulator


class GradAccumulator(NamedTuple):
    """Two arrays `[1, m, n]`, and the counts of GEMMs added so far and still to come."""

    halves: tuple[Any, ...]
    counts: jax.Array

    @classmethod
    def empty(cls, m: int, n: int, *, gemms: int) -> "GradAccumulator":
        """For two or more `gemms`."""
        halves = tuple(lax.empty((1, m, n + -n % gmem_accumulator.ALIGNMENT), jnp.bfloat16) for _ in range(2))
        return cls(halves, jnp.int32([0, gemms]))

    def plus(self, gemm: DenseGemm) -> "GradAccumulator":
        """Adds `gemm` in place, and drops any of its rows and columns beyond the accumulator's."""
        tiling = gemm.plan(heuristics.Costs(fragment_width=SUBTILE))
        tiling = dataclasses.replace(tiling, deferred=False)  # No registers are left to hold float32 in.
        refs = GradAccumulator(tuple(map(target.ref_to, self.halves)), self.counts)
        gemm.run("loss_table", tiling, _AccumulateEpilogue(tiling, refs))
        return GradAccumulator(tuple(map(target.value_of, refs.halves)), self.counts + jnp.int32([1, -1]))

    @property
    def result(self) -> jax.Array:
        """Once the last GEMM has been added."""
        return self.halves[0][0]


@dataclasses.dataclass(frozen=True)
class _AccumulateEpilogue(Epilogue):
    tiling: TileConfig
    arrays: GradAccumulator

    def out_type(self, problem: Problem) -> None:
        return None

    def scratch_type(self) -> Any:
        return slots_type(self.tiling, jnp.bfloat16)

    def preload(self, ctx: EpilogueContext) -> tuple[jax.Array, jax.Array]:
        return ctx.gmem.counts[0] == 0, ctx.gmem.counts[1] == 1

    def fragments(self, ctx: EpilogueContext, acc: jax.Array, preloaded: Any) -> list[Any]:
        return [(acc, *preloaded)]

    def store(self, ctx: EpilogueContext, i: int, fragment: Any) -> None:
        (acc, is_first, is_last), halves = fragment, [half.at[0] for half in ctx.gmem.halves]
        at, slots_smem = (ctx.row_block, ctx.work.n), ctx.smem.at[ctx.consumer_index]
        pl.when(is_first)(lambda: gmem_accumulator.store(halves, at, acc, add=False))
        pl.when(~is_first & ~is_last)(lambda: gmem_accumulator.store(halves, at, acc, add=True))

        @pl.when(is_last)
        def _() -> None:
            # All of the block is read before any is overwritten: `store_subtile` synchronises the warps.
            total = (acc + gmem_accumulator.load(halves, at, acc.shape)).astype(jnp.bfloat16)
            subtiles = self.tiling.n // SUBTILE
            for j in range(subtiles):
                subtile = total[:, j * SUBTILE : (j + 1) * SUBTILE]
                place = at[0], at[1] * subtiles + j
                store_subtile(ctx.gmem.halves[0], slots_smem, ctx.work.batch, place, j, subtile)
