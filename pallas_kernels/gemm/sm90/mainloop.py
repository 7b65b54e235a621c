"""The persistent, warp-specialised main loop of every GEMM on Hopper's tensor cores.

One block sits on each SM and takes output tiles from a tile scheduler. Its producer warpgroups run ahead,
across tile boundaries too, filling a pipeline of shared-memory stages with one k step each. Its consumer
warpgroups multiply each stage into float32 registers, and pass the finished tile to an epilogue. Where
registers allow, that epilogue is deferred into the next tile's k steps, so that the tensor cores do not wait.

The loop is bound by the tensor cores, or by memory when M or N is small.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import target
from pallas_kernels.gemm.protocols import Epilogue, EpilogueContext, Loader, Multiply
from pallas_kernels.gemm.sm90 import k_loops
from pallas_kernels.gemm.sm90.k_loops import Consumer, KLoop, Producer
from pallas_kernels.gemm.tile_scheduler import CLUSTER_AXIS, GRID_AXIS, TileScheduler, WorkTile
from pallas_kernels.primitives.barriers import Pipeline, arrive_across_cluster
from pallas_kernels.primitives.indexing import divide
from pallas_kernels.primitives.layouts import WARPGROUP_SIZE

SM_REGISTERS = 65536
PRODUCER_REGISTERS = 40


@dataclasses.dataclass(frozen=True)
class MainLoop:
    """A GEMM kernel, made of the parts that are plugged in here.

    Attributes:
      scheduler: has the problem and its tile config, and hands out the tiles.
      loaders: fill a stage, one for each operand.
      multiply: adds one stage to the accumulator.
      k_loop, produce: the consumers' loop over one tile's stages, and the producers' over all tiles.
      multicast: whether loaders may multicast. If not, each thread releases a stage within its own block,
        and so `multiply` may read the stage with plain loads.
    """

    name: str
    scheduler: TileScheduler
    loaders: Sequence[Loader]
    multiply: Multiply
    epilogue: Epilogue
    approx_math: bool = False
    k_loop: KLoop = k_loops.asynchronous
    produce: Callable[[Producer], None] = k_loops.fill_stages
    multicast: bool = True

    def run(self) -> Any:
        config = self.scheduler.config
        arrivals = sum(loader.arrivals(config) for loader in self.loaders)
        across_cluster = partial(plgpu.ClusterBarrier, collective_axes=(CLUSTER_AXIS,))
        empty = across_cluster if self.multicast else plgpu.Barrier
        kernel = target.launch(
            self._body,
            name=self.name,
            auto_barriers=False,
            approx_math=self.approx_math,
            out_type=[self.epilogue.out_type(self.scheduler.problem, config)],
            scratch_types=(
                [loader.stage_type(config) for loader in self.loaders],
                self.epilogue.scratch_type(config),
                plgpu.Barrier(num_arrivals=arrivals, num_barriers=config.stages),
                empty(num_arrivals=config.consumers, num_barriers=config.stages),
            ),
            grid=(self.scheduler.clusters,),
            grid_names=(GRID_AXIS,),
            cluster=(config.cluster_size,),
            cluster_names=(CLUSTER_AXIS,),
            num_threads=config.consumers + config.producers + self.epilogue.warpgroups,
            thread_name="warpgroup",
        )
        operands = [loader.arrays for loader in self.loaders]
        return kernel((self.scheduler.arrays, self.scheduler.queue()), operands, self.epilogue.arrays)[0]

    def _body(self, schedule: Any, operands_gmem: Any, gmem: Any, out_gmem: Any, *scratch: Any) -> None:
        """Gives each warpgroup its role: consumers first, then producers, then the epilogue's own."""
        config, warpgroup = self.scheduler.config, lax.axis_index("warpgroup")
        stages_smem, smem, full, empty = scratch
        pipeline = Pipeline(full, empty, arrive_across_cluster if self.multicast else plgpu.barrier_arrive)
        operands = list(zip(self.loaders, operands_gmem, stages_smem, strict=True))
        each_work = partial(self.scheduler.each_work, *schedule)
        ctx = EpilogueContext(gmem, out_gmem, smem, config, warpgroup)
        # A lone producer only issues copies. It gives its registers to the epilogue warpgroup if there is
        # one, and else to the consumers.
        rebalance, extra = config.producers == 1 and config.consumers > 1, self.epilogue.warpgroups

        def take_registers(takers: int) -> None:
            at_launch = SM_REGISTERS // WARPGROUP_SIZE // (config.consumers + 1 + extra) // 8 * 8
            gained = (at_launch - PRODUCER_REGISTERS) // takers // 8 * 8
            plgpu.set_max_registers(at_launch + gained, action="increase")

        def produce(index: jax.Array) -> None:
            self.produce(Producer(config, pipeline, operands, partial(each_work, producer=index), index))

        def producer() -> None:
            if rebalance:
                plgpu.set_max_registers(PRODUCER_REGISTERS, action="decrease")
            if config.producers == 1:  # One warp is enough for TMA, and arrives a quarter as often.
                plgpu.warp_map(lambda warp: pl.when(warp < config.producer_warps)(lambda: produce(warp)))
            else:
                produce(warpgroup - config.consumers)

        def consumer() -> None:
            if rebalance and not extra:
                take_registers(config.consumers)
            own = Consumer(config, pipeline, stages_smem, self.multiply, warpgroup)
            self._consume(own, schedule, ctx)

        def epilogue() -> None:
            take_registers(1)
            self.epilogue.run_warpgroup(ctx, each_work)

        others = partial(lax.cond, warpgroup > config.consumers, epilogue, producer) if extra else producer
        lax.cond(warpgroup >= config.consumers, others, consumer)

    def _consume(self, consumer: Consumer, schedule: tuple[Any, Any], block: EpilogueContext) -> None:
        scheduler, epilogue = self.scheduler, self.epilogue
        consumer.pipeline.open()
        epilogue.enter(block.smem)

        def context(work: WorkTile) -> EpilogueContext:
            return block._replace(work=work)

        def store_all(work: WorkTile, fragments: Sequence[Any]) -> None:
            for i, fragment in enumerate(fragments):
                epilogue.fetch(context(work), i)
                epilogue.store(context(work), i, fragment)

        def compute(consumer: Consumer, work: WorkTile, slot: jax.Array) -> tuple[jax.Array, Any]:
            preloaded = epilogue.preload(context(work))
            acc, slot = self.k_loop(consumer, work, slot)
            return slot, epilogue.fragments(context(work), acc, preloaded)

        def immediate(work: WorkTile, slot: jax.Array) -> jax.Array:
            slot, fragments = compute(consumer, work, slot)
            store_all(work, fragments)
            return slot

        def deferred(work: WorkTile, carry: tuple[jax.Array, WorkTile, Sequence[Any]]) -> Any:
            slot, last, fragments = carry

            def store_last(step: jax.Array, steps: jax.Array) -> None:
                """Spreads the stores over the steps, staggered so that some consumer always multiplies."""
                gap = jnp.maximum(divide(steps, len(fragments))[0], 1)
                first = divide(gap * consumer.index, block.config.consumers)[0]

                def at(moment: jax.Array) -> Callable[[Callable[[], None]], None]:
                    return pl.when((step == jnp.minimum(moment, steps - 1)) & (last.steps > 0))

                for i, fragment in enumerate(fragments):
                    if epilogue.fetches:
                        at(first + i * gap)(partial(epilogue.fetch, context(last), i))
                    store = partial(epilogue.store, context(last), i, fragment)
                    at(first + i * gap + epilogue.fetches * (gap - 1))(store)

            slot, fresh = compute(dataclasses.replace(consumer, overlap=store_last), work, slot)
            return slot, work, fresh

        if block.config.deferred:
            none = jax.tree.map(jnp.zeros_like, scheduler.work(schedule[0], jnp.int32(0)))
            preloaded = epilogue.preload(context(none))
            blank = epilogue.fragments(context(none), consumer.zeros(), preloaded)
            _, last, fragments = scheduler.each_work(*schedule, deferred, (jnp.int32(0), none, blank))
            pl.when(last.steps > 0)(lambda: store_all(last, fragments))
        else:
            scheduler.each_work(*schedule, immediate, jnp.int32(0))
        plgpu.wait_smem_to_gmem(0)  # Shared memory must outlive the copies that read it.
