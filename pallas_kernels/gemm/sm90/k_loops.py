"""The loops over k that plug into the main loop: how a producer fills stages, and how a consumer uses them.

A `slot` is the index of a stage. Producers and consumers each carry theirs from one tile to the next.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gemm.protocols import Loader, Multiply
from pallas_kernels.gemm.tile_config import TileConfig
from pallas_kernels.gemm.tile_scheduler import WorkTile
from pallas_kernels.primitives import wgmma
from pallas_kernels.primitives.barriers import Pipeline
from pallas_kernels.primitives.indexing import divide, fori_loop


def _at(stages: Any, slot: jax.Array) -> Any:
    return [_at(each, slot) for each in stages] if isinstance(stages, list | tuple) else stages.at[slot]


@dataclasses.dataclass(frozen=True)
class Producer:
    """What one producer warp or warpgroup sees. `each_work(visit, carry)` folds over the block's tiles."""

    config: TileConfig
    pipeline: Pipeline
    operands: Sequence[tuple[Loader, Any, Any]]  # each loader, with the refs of its arrays and of its stages
    each_work: Callable[..., Any]
    index: jax.Array


def fill_stages(producer: Producer) -> None:
    """Fills the stages in order. With several producers, each fills every stage that has its number."""
    config, pipeline = producer.config, producer.pipeline
    count = config.producers * config.producer_warps

    def fill_stage(work: WorkTile, step: jax.Array, slot: jax.Array) -> jax.Array:
        @pl.when(count == 1 or divide(slot, count)[1] == producer.index)
        def _() -> None:
            fills = [each.fetch(gmem, config, work, work.first + step) for each, gmem, _ in producer.operands]
            # A multicast writes to the whole cluster, so this waits for all of its consumers.
            full = pipeline.acquire(slot)
            for fill, (*_, smem) in zip(fills, producer.operands, strict=True):
                fill(_at(smem, slot), full)

        return pipeline.after(slot)

    def fill_tile(work: WorkTile, slot: jax.Array) -> jax.Array:
        return fori_loop(0, work.steps, functools.partial(fill_stage, work), slot)

    producer.each_work(fill_tile, jnp.int32(0))
    # A block may not exit while another of its cluster has yet to arrive on these barriers.
    for slot in range(0, config.stages, count):
        plgpu.barrier_wait(pipeline.empty.at[slot + producer.index])


def idle(step: jax.Array, steps: jax.Array) -> None:
    """The `overlap` of a consumer that has nothing else to do."""


@dataclasses.dataclass(frozen=True)
class Consumer:
    """What one consumer warpgroup sees.

    `overlap(step, steps)` is other work, to be done while a step's MMAs run: the last tile's epilogue.
    """

    config: TileConfig
    pipeline: Pipeline
    stages_smem: Sequence[Any]
    multiply: Multiply
    index: jax.Array
    overlap: Callable[[jax.Array, jax.Array], None] = idle

    def zeros(self) -> jax.Array:
        return plgpu.layout_cast(jnp.zeros(self.config.accumulator, jnp.float32), plgpu.Layout.WGMMA)

    def start(self, slot: jax.Array, acc: Any) -> Any:
        self.pipeline.wait(slot)
        return self.multiply(acc, _at(self.stages_smem, slot), self.index)

    def release(self, slot: jax.Array) -> None:
        self.pipeline.arrive(self.pipeline.empty.at[slot])

    def finish(self, slot: jax.Array, acc: jax.Array) -> jax.Array:
        acc = wgmma.wait(acc)
        self.release(slot)
        return acc


# From a tile and its first slot, to the tile's finished accumulator and the next tile's first slot.
type Accumulated = tuple[Any, jax.Array]
type KLoop = Callable[[Consumer, WorkTile, jax.Array], Accumulated]


def asynchronous(consumer: Consumer, work: WorkTile, slot: jax.Array, acc: Any = None) -> Accumulated:
    """Keeps one step's wgmmas in flight while the stage before is released. A tile must have a step."""

    def k_step(step: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        acc, previous, slot = carry
        acc = consumer.start(slot, acc)
        wgmma.wait_group(1)  # The previous step has now read its stage.
        pl.when(step > 0)(lambda: consumer.release(previous))
        consumer.overlap(step, work.steps)
        return acc, slot, consumer.pipeline.after(slot)

    acc = wgmma.zeros(consumer.config.accumulator) if acc is None else acc
    acc, last, slot = fori_loop(0, work.steps, k_step, (acc, slot, slot))
    return consumer.finish(last, acc), slot


def blocking(consumer: Consumer, work: WorkTile, slot: jax.Array, acc: Any) -> Accumulated:
    """For a `multiply` that is done with its stage when it returns. `acc` is whatever that adds to."""

    def k_step(step: jax.Array, carry: Accumulated) -> Accumulated:
        acc, slot = carry
        acc = consumer.start(slot, acc)
        consumer.release(slot)
        consumer.overlap(step, work.steps)
        return acc, consumer.pipeline.after(slot)

    return fori_loop(0, work.steps, k_step, (acc, slot))


def synchronous(consumer: Consumer, work: WorkTile, slot: jax.Array, acc: Any = None) -> Accumulated:
    """`blocking` on a wgmma accumulator, for a `multiply` that waits for its own wgmmas."""
    acc = wgmma.zeros(consumer.config.accumulator) if acc is None else acc
    acc, slot = blocking(consumer, work, slot, acc)
    return wgmma.wait(acc), slot


def promoted(consumer: Consumer, work: WorkTile, slot: jax.Array) -> Accumulated:
    """Starts each step from zero, and adds it to the total in ordinary float32.

    Tensor cores truncate as they accumulate, which shows only in results of float32 accuracy.
    """

    def k_step(step: jax.Array, carry: Accumulated) -> Accumulated:
        total, slot = carry
        acc = consumer.start(slot, wgmma.zeros(consumer.config.accumulator))
        consumer.overlap(step, work.steps)
        return total + consumer.finish(slot, acc), consumer.pipeline.after(slot)

    return fori_loop(0, work.steps, k_step, (consumer.zeros(), slot))
