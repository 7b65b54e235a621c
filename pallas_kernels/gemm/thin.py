"""The stages of a product with few rows, from which a kernel's body is put together.

Such a product lasts only as long as its weights take to arrive, often a few microseconds, so the main loop's
descriptors and ring would be much of its time. Here each warp loads its weights straight into registers, and
many warps hide one another's waits. The inputs are dealt out in slabs, to the warpgroups of a block and the
blocks of a cluster, whose sums are added in a fixed order at the end.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import blocks, target
from pallas_kernels.blocks import Ref
from pallas_kernels.gemm import warp_core
from pallas_kernels.gemm.cluster_sum import Inboxes
from pallas_kernels.gemm.thin_planning import Plan, choose
from pallas_kernels.gemm.warp_core import OPERAND, SLAB, WARPS

__all__ = ["OPERAND", "SLAB", "Matrix", "Plan", "Site", "choose", "launch"]

_PADDING = 4  # after each row of sums, which spreads a warp's over all banks

type OfSlab = Callable[[jax.Array], jax.Array]


class Matrix(Protocol):
    """One tile of a weight matrix's outputs."""

    def zeros(self, plan: Plan) -> jax.Array:
        """Its sums before any product, in the layout that suits it."""
        ...

    def fetch(self, plan: Plan, slabs: Sequence[jax.Array]) -> Any:
        """Starts loading these slabs, which may lie past the end, into a pytree of registers."""
        ...

    def multiply(self, sums: jax.Array, fetched: Any, xs: Sequence[jax.Array]) -> jax.Array:
        """Adds each slab's product with its `x`, as `warp_core.multiply` does."""
        ...


@dataclasses.dataclass(frozen=True)
class Site:
    """One warpgroup's place in the product. It calls `fetch`, `accumulate` and `finish` once each."""

    plan: Plan
    turns: int
    job: jax.Array
    tile: jax.Array
    _team: jax.Array
    _way: jax.Array
    _split: jax.Array
    _scratch: Any

    def _slabs(self, turn: jax.Array | int) -> list[jax.Array]:
        p = self.plan
        first = self._split * p.ways + self._way
        return [first + (turn * p.depth + i) * (p.splits * p.ways) for i in range(p.depth)]

    def load(self, x_gmem: Ref, block: jax.Array | int, slab: jax.Array) -> jax.Array:
        """A slab of a block of `plan.rows` rows, with zeros beyond the edges."""
        return blocks.load(x_gmem, (block, slab), (self.plan.rows, SLAB), OPERAND)

    def fetch(self, matrices: Sequence[Matrix], turn: jax.Array | int = 0) -> list[Any]:
        """Starts the first loads, which need not wait for whatever makes the activations."""
        fetched = [matrix.fetch(self.plan, self._slabs(turn)) for matrix in matrices]
        warp_core.hold_loads()
        return fetched

    def accumulate(
        self, matrices: Sequence[Matrix], fetched: list[Any], x: OfSlab, norm: OfSlab | None = None
    ) -> list[jax.Array]:
        """This warpgroup's sums. `x` gives 16-bit activations, which must be zero past the end.

        With `norm`, they are multiplied by the weights that it gives, and the rows' sums of squares before
        that follow as one more matrix. The rest of an RMS norm commutes with the product.
        """

        def add(turn: jax.Array | int, sums: list[jax.Array], fetched: list[Any]) -> list[jax.Array]:
            slabs, squares = self._slabs(turn), []
            xs, weights = [x(slab) for slab in slabs], [norm(slab) for slab in slabs] if norm else []
            warp_core.hold_loads()
            if norm:
                squares = [sum((warp_core.squares(each, self.plan.width) for each in xs), sums[-1])]
                xs = [(each * weight).astype(each.dtype) for each, weight in zip(xs, weights, strict=True)]
            return [m.multiply(s, f, xs) for m, s, f in zip(matrices, sums, fetched, strict=False)] + squares

        def add_and_fetch(turn: jax.Array, carry: Any) -> Any:
            return add(turn, *carry), self.fetch(matrices, turn + 1)

        if inboxes := self._scratch[2]:
            inboxes.open()
        sums = [matrix.zeros(self.plan) for matrix in matrices]
        if norm:
            sums.append(warp_core.zeros(self.plan.rows, self.plan.width))
        if self.turns == 1:
            return add(0, sums, fetched)
        return lax.fori_loop(jnp.int32(0), jnp.int32(self.turns), add_and_fetch, (sums, fetched))[0]

    def finish(self, sums: Sequence[jax.Array], store: Callable[..., None]) -> None:
        """Calls `store` once for each tile, with each matrix's float32 `[rows, width]` in `plan.layout`."""
        p, (sums_smem, written, inboxes) = self.plan, self._scratch

        def slots(matrix: int, first: Any) -> Ref:
            return sums_smem.at[self._team, matrix, first, :, : p.width]

        for i, each in enumerate(sums):
            slots(i, pl.ds(self._way * WARPS, WARPS))[...] = each
        plgpu.barrier_arrive(written.at[self._team])
        if inboxes:
            inboxes.await_open()

        @pl.when(self._way == 0)
        def _() -> None:
            plgpu.barrier_wait(written.at[self._team])
            totals = [self._add([slots(i, j) for j in range(p.ways * WARPS)]) for i in range(len(sums))]
            return (
                store(*totals)
                if p.splits == 1
                else inboxes.add_up(totals, p.layout, self._team, self._split, store)
            )

    def _add(self, slots: Sequence[Ref]) -> jax.Array:
        if len(slots) == 1:
            return plgpu.load(slots[0], layout=self.plan.layout, optimized=False)
        return self._add(slots[: len(slots) // 2]) + self._add(slots[len(slots) // 2 :])


def _scratch_types(plan: Plan, matrices: int) -> Any:
    sums = (plan.teams, matrices, plan.ways * WARPS, plan.rows, plan.width + _PADDING)
    inboxes = Inboxes.scratch_type(
        pl.cdiv(plan.teams, plan.splits), plan.splits, matrices * plan.rows * plan.width
    )
    written = plgpu.Barrier(num_arrivals=plan.ways, num_barriers=plan.teams)
    return plgpu.SMEM(sums, jnp.float32), written, inboxes if plan.splits > 1 else None


def _index(axis: str) -> jax.Array:
    """Masked, so that the compiler knows its range and can fold each address into a base and a constant."""
    return lax.axis_index(axis) & pl.next_power_of_2(lax.axis_size(axis)) - 1


def launch(
    body: Callable[..., None], plan: Plan, *, k: int, n: int, jobs: int = 1, matrices: int = 1, **options: Any
) -> Any:
    """A kernel that calls `body(site, *inputs, *outputs)` for `jobs` products of `k` inputs by `n` outputs.

    The last block's tiles may lie past the end. `options` are those of `target.launch`.
    """
    turns, across = plan.turns(k), pl.cdiv(n, plan.width * plan.teams)

    def kernel(*refs: Any) -> None:
        member, zero = _index("warpgroup"), jnp.int32(0)
        team, way = lax.div(member, jnp.int32(plan.ways)), lax.rem(member, jnp.int32(plan.ways))
        block, count = _index("block"), jnp.int32(across)
        job, block = (lax.div(block, count), lax.rem(block, count)) if jobs > 1 else (zero, block)
        split = _index("split") if plan.splits > 1 else zero
        body(Site(plan, turns, job, block * plan.teams + team, team, way, split, refs[-1]), *refs[:-1])

    return target.launch(
        kernel,
        auto_barriers=False,
        scratch_types=(*options.pop("scratch_types", ()), _scratch_types(plan, matrices)),
        grid=(jobs * across,),
        grid_names=("block",),
        num_threads=plan.teams * plan.ways,
        thread_name="warpgroup",
        **({"cluster": (plan.splits,), "cluster_names": ("split",)} if plan.splits > 1 else {}),
        **options,
    )
