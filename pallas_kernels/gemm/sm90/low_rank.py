"""A low-rank term `left @ right` as the last k steps of any dense GEMM, under any epilogue.

Its tiles pass through the GEMM's own stages. It is added after the GEMM's own k loop, and so after any scales
that an fp8 GEMM applies. Only as many wgmmas run as the rank needs: one for a rank of 16.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_kernels.gemm.protocols import Fill
from pallas_kernels.gemm.sm90 import k_loops
from pallas_kernels.gemm.sm90.loaders import TmaLoader
from pallas_kernels.gemm.sm90.mainloop import MainLoop
from pallas_kernels.gemm.tile_config import TileConfig
from pallas_kernels.gemm.tile_scheduler import WorkTile
from pallas_kernels.primitives import wgmma
from pallas_kernels.primitives.layouts import SWIZZLE_COLUMNS, WGMMA_K, Ref


@dataclasses.dataclass(frozen=True)
class _ChainedLoader:
    """So many `steps` of the `first` loader, and then those of the `second`, whose stages are alike."""

    first: TmaLoader
    second: TmaLoader
    steps: int

    @property
    def arrays(self) -> Any:
        return self.first.arrays, self.second.arrays

    def stage_type(self, config: TileConfig) -> Any:
        return self.first.stage_type(config)

    def arrivals(self, config: TileConfig) -> int:
        return self.first.arrivals(config)

    def fetch(self, gmem: Any, config: TileConfig, work: WorkTile, step: jax.Array) -> Fill:
        first = self.first.fetch(gmem[0], config, work, step)
        second = self.second.fetch(gmem[1], config, work, step - self.steps)
        return lambda *refs: lax.cond(step < self.steps, lambda: first(*refs), lambda: second(*refs))


def _same_bytes(loader: TmaLoader, dtype: DTypeLike) -> TmaLoader:
    """The loader for stages of `dtype`. If that is fp8, its operand must have k minor."""
    (array,) = loader.arrays
    if array.dtype == dtype:
        return loader
    # XLA may convert fp8 that it moves, which changes the bytes that spell a NaN.
    data = lax.optimization_barrier(lax.collapse(lax.bitcast_convert_type(array, jnp.uint8), -2))
    return dataclasses.replace(loader, arrays=[lax.bitcast_convert_type(data, dtype)])


def appended(loop: MainLoop, left: TmaLoader, right: TmaLoader) -> MainLoop:
    """`loop` with the product of two 16-bit operands added, which lie as its own do. It has no split-K."""
    (problem, config), rank = (loop.scheduler.problem, loop.scheduler.config), left.arrays[0].shape[-1]
    steps, depth = pl.cdiv(rank, SWIZZLE_COLUMNS), min(rank + -rank % WGMMA_K, SWIZZLE_COLUMNS)

    def multiply(acc: jax.Array, stages: Sequence[Ref], consumer_index: jax.Array) -> jax.Array:
        tiles = left.tile(stages[0], 0, consumer_index, config.consumers), right.tile(stages[1], 0)
        return wgmma.multiply_leading(acc, *tiles, left.dtype, depth)

    def k_loop(consumer: k_loops.Consumer, work: WorkTile, slot: jax.Array) -> k_loops.Accumulated:
        acc, slot = loop.k_loop(consumer, work._replace(steps=work.steps - steps), slot)
        last = dataclasses.replace(consumer, multiply=multiply, overlap=k_loops.idle)
        return k_loops.blocking(last, work._replace(steps=jnp.int32(steps)), slot, acc)

    pairs = zip(cast(Sequence[TmaLoader], loop.loaders), (left, right), strict=True)
    loaders = [_ChainedLoader(own, _same_bytes(added, own.dtype), problem.steps) for own, added in pairs]
    scheduler = dataclasses.replace(loop.scheduler, problem=problem._replace(steps=problem.steps + steps))
    return dataclasses.replace(loop, scheduler=scheduler, loaders=loaders, k_loop=k_loop)
