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
from pallas_kernels.gemm.epilogues.store import send_subtile, slots_type, stage_subtile
from pallas_kernels.gemm.protocols import Epilogue, EpilogueContext
from pallas_kernels.gemm.sm90 import heuristics
from pallas_kernels.gemm.tile_config import TileConfig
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
        config = gemm.plan(heuristics.Costs(fragment_width=SUBTILE))
        config = dataclasses.replace(config, deferred=False)  # No registers are left to hold float32 in.
        refs = GradAccumulator(tuple(map(target.ref_to, self.halves)), self.counts)
        gemm.run("loss_table", config, _AccumulateEpilogue(refs))
        return GradAccumulator(tuple(map(target.value_of, refs.halves)), self.counts + jnp.int32([1, -1]))

    @property
    def result(self) -> jax.Array:
        """Once the last GEMM has been added."""
        return self.halves[0][0]


@dataclasses.dataclass(frozen=True)
class _AccumulateEpilogue(Epilogue):
    arrays: GradAccumulator

    def scratch_type(self, config: TileConfig) -> Any:
        return slots_type(config, jnp.bfloat16)

    def preload(self, ctx: EpilogueContext) -> tuple[jax.Array, jax.Array]:
        return ctx.gmem.counts[0] == 0, ctx.gmem.counts[1] == 1

    def store(self, ctx: EpilogueContext, i: int, fragment: Any) -> None:
        (acc, (is_first, is_last)), halves = fragment, [half.at[0] for half in ctx.gmem.halves]
        at = ctx.row_block, ctx.work.n
        pl.when(is_first)(lambda: gmem_accumulator.store(halves, at, acc, add=False))
        pl.when(~is_first & ~is_last)(lambda: gmem_accumulator.store(halves, at, acc, add=True))

        @pl.when(is_last)
        def _() -> None:
            # All of the block is read before any is overwritten: `stage_subtile` synchronises the warps.
            total = (acc + gmem_accumulator.load(halves, at, acc.shape)).astype(jnp.bfloat16)
            for j in range(ctx.config.n // SUBTILE):
                subtile, place = total[:, j * SUBTILE : (j + 1) * SUBTILE], (at[0], ctx.column_block(j))
                subtile_smem = stage_subtile(ctx.own_smem, j, subtile)
                send_subtile(subtile_smem, ctx.gmem.halves[0], ctx.work.batch, place)
