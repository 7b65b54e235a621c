"""A GEMM of a large matrix and a narrow one, such as a LoRA factor. Reading the large one bounds it.

A k step of so narrow a tile is too short to hide its barriers, so a stage holds several. The result is
written in both layouts, as it is the narrow operand of one GEMM and the low-rank term of another.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels import target
from pallas_kernels.gemm.protocols import Epilogue, EpilogueContext, Fill
from pallas_kernels.gemm.sm90 import k_loops
from pallas_kernels.gemm.sm90.heuristics import SMEM_BYTES
from pallas_kernels.gemm.sm90.loaders import TmaLoader
from pallas_kernels.gemm.sm90.mainloop import MainLoop
from pallas_kernels.gemm.tile_config import Problem, TileConfig
from pallas_kernels.gemm.tile_scheduler import TileScheduler, WorkTile
from pallas_kernels.primitives import masked, warp, wgmma
from pallas_kernels.primitives.indexing import padded
from pallas_kernels.primitives.layouts import SWIZZLE_COLUMNS, WGMMA, WGMMA_M, Ref

DEPTH = 4  # the subtiles along k in a stage
MAX_WIDTH = 128  # of a tile
MIN_TILES = 0.45  # for each SM, which are enough to keep the memory busy


class _DeepLoader(TmaLoader):
    """Its `terms` are successive subtiles of one array along k."""

    def fetch(self, gmem: Sequence[Ref], config: TileConfig, work: WorkTile, step: jax.Array) -> Fill:
        def fill(stage: Ref, barrier: Ref) -> None:
            for term in range(self.terms):
                (block,) = self._blocks(config, work, step * self.terms + term)
                plgpu.copy_gmem_to_smem(
                    self.window(gmem[0], config, work, *block), stage.at[term, 0], barrier
                )

        return fill


@dataclasses.dataclass(frozen=True)
class _BothLayouts(Epilogue):
    """Writes `[k_splits, m, n]` and, unless those are partial sums, `[n, m]` with m in whole tiles."""

    dtype: DTypeLike
    scale: float
    arrays: None = None

    def out_type(self, problem: Problem, config: TileConfig) -> list[jax.ShapeDtypeStruct]:
        _, m, n, _ = problem
        if config.k_splits > 1:
            return [jax.ShapeDtypeStruct((config.k_splits, m, n), jnp.float32)]
        return [jax.ShapeDtypeStruct(shape, self.dtype) for shape in ((1, m, n), (n, m + -m % WGMMA_M))]

    def store(self, ctx: EpilogueContext, i: int, fragment: Any) -> None:
        (out_gmem, *transposed_gmem), work, acc = ctx.out_gmem, ctx.work, fragment[0] * self.scale
        masked.store(out_gmem.at[work.split], (work.m, work.n), acc.astype(out_gmem.dtype), WGMMA)
        for ref in transposed_gmem:
            block = warp.transpose(plgpu.layout_cast(acc, wgmma.IN_FLIGHT), wgmma.IN_FLIGHT, wgmma.TRANSPOSED)
            masked.store(ref, (work.n, work.m), block.astype(ref.dtype), wgmma.TRANSPOSED)


def _config(problem: Problem) -> TileConfig:
    num_sms, n = target.current().num_sms, min(problem.n, MAX_WIDTH)
    tiles = pl.cdiv(problem.m, WGMMA_M) * pl.cdiv(problem.n, n)
    share = pl.cdiv(problem.steps, 1 if tiles >= MIN_TILES * num_sms else num_sms // tiles)
    stages = SMEM_BYTES // (DEPTH * (WGMMA_M + n) * wgmma.SWIZZLE_BYTES)
    splits = pl.cdiv(problem.steps, share)
    return TileConfig(WGMMA_M, n, stages, consumers=1, k_splits=splits)


@functools.partial(jax.jit, static_argnames=("transposed", "scale"))
def matmul(
    large: jax.Array, narrow: jax.Array, *, transposed: bool = False, scale: float = 1.0
) -> tuple[jax.Array, jax.Array]:
    """`scale · large @ narrow.T`, or with `large.T` if `transposed`; and its transpose, padded with zeros.

    TMA must take both operands. `narrow` has a multiple of 8 rows, and may be padded with zeros along k.
    """
    m, k = large.shape[:: -1 if transposed else 1]
    problem = Problem(1, m, len(narrow), pl.cdiv(k, DEPTH * SWIZZLE_COLUMNS))
    a, b = (
        _DeepLoader("m", not transposed, [large[None]], DEPTH),
        _DeepLoader("n", True, [narrow[None]], DEPTH),
    )

    def multiply(acc: jax.Array, stages: Sequence[Ref], consumer_index: jax.Array) -> jax.Array:
        acc = wgmma.multiply(acc, *((a.tile(stages[0], i), b.tile(stages[1], i)) for i in range(DEPTH)))
        wgmma.wait_group(0)  # The sooner a stage is released, the more loads are in flight.
        return acc

    scheduler, store = TileScheduler(problem, _config(problem)), _BothLayouts(large.dtype, scale)
    name = f"gemm_narrow_{'tn' if transposed else 'nn'}"
    loop = MainLoop(name, scheduler, [a, b], multiply, store, k_loop=k_loops.synchronous, multicast=False)
    sums, *other = loop.run()
    result = sums[0] if other else sums.sum(0).astype(large.dtype)
    return result, other[0] if other else padded(result.T, WGMMA_M)
