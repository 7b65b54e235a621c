"""A sum of several products, kept as its rounding to bfloat16 and what that rounding left.

The first half is the result itself. So beside a float32 total this needs half the memory, and no pass to
clear it or to round it. Each addition is made in float32, and the two halves keep 16 bits of it.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import blocks
from pallas_kernels.blocks import Ref
from pallas_kernels.gemm import planning
from pallas_kernels.gemm.epilogue import Store, store_panel
from pallas_kernels.gemm.fused_epilogue import SIDE
from pallas_kernels.gemm.mainloop import Epilogue
from pallas_kernels.gemm.schedule import Work
from pallas_kernels.gemm.tiling import Problem, Tiling
from pallas_kernels.layers.product import Product


class RunningTotal(NamedTuple):
    """`rounded` and `rest` are `[1, m, n]`, with rows that TMA takes. They hold anything while `added` is 0."""

    rounded: jax.Array
    rest: jax.Array
    added: jax.Array

    @classmethod
    def empty(cls, shape: Sequence[int]) -> "RunningTotal":
        return cls(*(lax.empty((1, *shape), jnp.bfloat16) for _ in range(2)), jnp.zeros(1, jnp.int32))

    def plus(self, product: Product) -> "RunningTotal":
        """In place. Any rows and columns of `product` beyond the total's are dropped."""
        # The registers that would hold a finished tile hold the next one's share of `rounded` instead.
        tiling = dataclasses.replace(
            planning.choose(product.problem, planning.Costs(piece=SIDE)), deferred=False
        )
        refs = self._replace(rounded=jax.new_ref(self.rounded), rest=jax.new_ref(self.rest))
        product.run("loss_table", tiling, _Add(tiling, refs))
        return RunningTotal(jax.freeze(refs.rounded), jax.freeze(refs.rest), self.added + 1)


@dataclasses.dataclass(frozen=True)
class _Add(Epilogue):
    tiling: Tiling
    arrays: RunningTotal

    def out_type(self, problem: Problem) -> None:
        return None

    def scratch_type(self) -> Any:
        return Store(jnp.bfloat16, self.tiling).scratch_type()

    def _place(self, work: Work, member: jax.Array, panel: int) -> tuple[jax.Array, jax.Array]:
        return work.m * self.tiling.consumers + member, work.n * (self.tiling.n // SIDE) + panel

    def _load(self, half_gmem: Ref, added: jax.Array, work: Work, member: jax.Array) -> jax.Array:
        """This consumer's share of one half. At first it reads past the edge, which gives zeros for free."""
        down = jnp.where(added > 0, self._place(work, member, 0)[0], jnp.int32(half_gmem.shape[1]))
        return blocks.load(half_gmem.at[0], (down, work.n), self.tiling.accumulator, plgpu.Layout.WGMMA)

    def begin(self, gmem: RunningTotal, work: Work, member: jax.Array) -> Any:
        added = gmem.added[0]
        return self._load(gmem.rounded, added, work, member), gmem.rest, added

    def pieces(self, begun: Any, acc: jax.Array, work: Work, member: jax.Array) -> list[jax.Array]:
        rounded, rest_gmem, added = begun
        acc = lax.optimization_barrier(acc + rounded.astype(jnp.float32))  # frees registers for the next load
        acc += self._load(rest_gmem, added, work, member).astype(jnp.float32)
        rounded = lax.optimization_barrier(acc.astype(jnp.bfloat16))  # or it is rounded again, unpaired
        halves = rounded, (acc - rounded.astype(jnp.float32)).astype(jnp.bfloat16)
        return [half[:, i : i + SIDE] for i in range(0, self.tiling.n, SIDE) for half in halves]

    def store(
        self, gmem: Any, out_gmem: None, smem: Ref, work: Work, member: jax.Array, i: int, piece: jax.Array
    ) -> None:
        store_panel(gmem[i % 2], smem.at[member], work.batch, self._place(work, member, i // 2), i, piece)
