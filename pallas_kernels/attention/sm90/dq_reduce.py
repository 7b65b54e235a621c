"""Sums each tile of dQ over the key blocks in a fixed order, though different SMs compute the terms.

The float32 accumulator lives in global memory, and in practice in L2, beside a semaphore that names the next
key block. The first stores its term there and the next ones add theirs with TMA. The last reads the sum back,
adds its own term and rounds, so no pass zeroes or converts dQ.

Consumers stage a term in shared memory and go on. Two dQ writer warps alternate, because acquiring the
semaphore, adding the term and releasing the semaphore take about as long as a step.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention import persistent, tiles
from pallas_kernels.primitives import barriers
from pallas_kernels.primitives.barriers import NamedBarrier
from pallas_kernels.primitives.gmem_accumulator import BLOCK, load_fragments, reduce_add, store_fragments
from pallas_kernels.primitives.layouts import WARP_SIZE, WARPGROUP_SIZE, Ref
from pallas_kernels.primitives.semaphores import Semaphores

WRITERS = 2


class DqContribution(NamedTuple):
    """One key block's term in the sum of one tile, and the writer warp that takes it."""

    tile: jax.Array
    rank: jax.Array
    is_first: jax.Array
    is_last: jax.Array
    writer: jax.Array


@dataclasses.dataclass(frozen=True)
class DqReducer:
    """`acc_gmem` is `[tiles, subtiles, 64, 64]`, and `dq_smem` is one such tile.

    In every step, each consumer waits once for `dq_smem` to be `empty` and then commits, and the step's
    writer empties it again. On a sum's last step, the writer tells them when it has `acquired` the semaphore.
    """

    acc_gmem: Ref
    semaphores: Semaphores
    dq_smem: Ref
    empty: Ref
    acquired: Ref
    full: NamedBarrier

    @staticmethod
    def scratch_type(subtiles: int, consumers: int) -> Sequence[Any]:
        """The fields from `dq_smem` on, and then the semaphores' lock."""
        mbarriers = plgpu.Barrier(num_arrivals=consumers, num_barriers=WRITERS)
        return (
            plgpu.SMEM((subtiles, *BLOCK), jnp.float32),
            plgpu.Barrier(),
            plgpu.Barrier(num_barriers=WRITERS),
            NamedBarrier(persistent.DQ_FULL, consumers * WARPGROUP_SIZE + WARP_SIZE, mbarriers),
            barriers.emulation_scratch(WRITERS),
        )

    def open(self) -> None:
        """For writer 0, before its first step."""
        plgpu.barrier_arrive(self.empty)
        self.semaphores.open()

    def close(self) -> None:
        """For each consumer, after its last step: leaves no barrier halfway through a phase."""
        plgpu.barrier_wait(self.empty)

    def initial(self, term: DqContribution, subtile: jax.Array, is_first_subtile: bool) -> jax.Array:
        """For a consumer: what its GEMM starts from. That is the others' sum if it is the last, else 0."""

        def if_last() -> jax.Array:
            if is_first_subtile:
                plgpu.barrier_wait(self.empty)  # It stages nothing, but must observe every phase.
                plgpu.barrier_wait(self.acquired.at[term.writer])
            acc_gmem = self.acc_gmem.at[term.tile, subtile]
            return lax.cond(term.is_first, zeros, lambda: load_fragments(acc_gmem))

        zeros = functools.partial(tiles.zeros, *BLOCK)
        return lax.cond(term.is_last, if_last, zeros)

    def stage(self, subtile: jax.Array, is_first_subtile: bool, dq: jax.Array) -> None:
        """For a consumer that is not the last."""
        if is_first_subtile:
            plgpu.barrier_wait(self.empty)
        store_fragments(self.dq_smem.at[subtile], dq)

    def commit(self, term: DqContribution) -> None:
        """For a consumer, to end every step."""
        barriers.fence_proxy_async()  # TMA reads `dq_smem` next.
        self.full.arrive(term.writer)

    def write(self, term: DqContribution) -> None:
        """For a writer, at each of its steps."""
        tile, rank, is_first, is_last, writer = term
        with self.semaphores.hold(writer, tile, rank, is_first, is_last):
            pl.when(is_last)(lambda: plgpu.barrier_arrive(self.acquired.at[writer]))
            self.full.wait(writer)
            pl.when(~is_last)(lambda: reduce_add(self.dq_smem.at[:], self.acc_gmem.at[tile], is_first))
            plgpu.barrier_arrive(self.empty)
