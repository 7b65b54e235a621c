"""Warp specialisation: consumer warpgroups, and one more warpgroup whose warps each have a role."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import target
from pallas_kernels.primitives import semaphores

# The first named barrier of each use. Mosaic has 0 for the block, and the next for each warpgroup.
PINGPONG = 5  # The forward kernel has one for each consumer.
DS_FULL, DQ_FULL, STAGGER = 5, 9, 11  # The backward kernel has four, two and one.


def run(consumers: int, consume: Callable[[jax.Array], None], *warps: Callable[[], None]) -> None:
    """Runs `consume` on the first warpgroups, with nearly all registers, and `warps` on the last one's."""
    warpgroup = lax.axis_index("warpgroup")
    many, few = {2: (240, 24), 3: (160, 32)}[consumers]

    @pl.when(warpgroup < consumers)
    def _() -> None:
        plgpu.set_max_registers(many, action="increase")
        consume(warpgroup)
        plgpu.wait_smem_to_gmem(0)  # Shared memory must outlive the copies that read it.

    @pl.when(warpgroup == consumers)
    def _() -> None:
        plgpu.set_max_registers(few, action="decrease")

        @plgpu.warp_map
        def _(warp: jax.Array) -> None:
            for i, role in enumerate(warps):
                pl.when(warp == i)(role)


def launch(body: Callable[..., None], consumers: int, work_tiles: int, **options: Any) -> Any:
    """A persistent kernel for `run`, with at most one block on each SM."""
    return target.launch(
        body,
        auto_barriers=False,
        approx_math=True,
        reduction_scratch_bytes=0,
        grid=(min(work_tiles, semaphores.max_blocks()),),
        grid_names=("block",),
        num_threads=consumers + 1,
        thread_name="warpgroup",
        **options,
    )
