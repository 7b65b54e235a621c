"""`__syncthreads` for a block of several warpgroups. The interpreter needs a Pallas barrier for it."""

from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import target
from pallas_kernels.primitives import barriers
from pallas_kernels.primitives.layouts import Ref


def scratch_type(warpgroups: int) -> plgpu.Barrier | None:
    return plgpu.Barrier(num_arrivals=warpgroups) if target.current().interpreted else None


def sync(scratch: Ref) -> None:
    """Waits for every thread of the block, and orders their accesses to shared memory."""
    if scratch is None:
        return barriers.sync_threads()
    plgpu.barrier_arrive(scratch)
    return plgpu.barrier_wait(scratch)
