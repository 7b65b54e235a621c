"""A GEMM of two matrices under any epilogue, which is what the fused layers and the head are built on."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import target
from pallas_kernels.gemm.epilogues.elementwise import SUBTILE, ElementwiseEpilogue
from pallas_kernels.gemm.epilogues.store import StoreEpilogue
from pallas_kernels.gemm.protocols import Epilogue, Fill
from pallas_kernels.gemm.sm90 import heuristics, low_rank
from pallas_kernels.gemm.sm90.heuristics import Costs
from pallas_kernels.gemm.sm90.loaders import ConcatenatingLoader, Side, TmaLoader, dense_mma
from pallas_kernels.gemm.sm90.mainloop import MainLoop
from pallas_kernels.gemm.tile_config import Problem, TileConfig
from pallas_kernels.gemm.tile_scheduler import TileScheduler, WorkTile
from pallas_kernels.primitives import wgmma
from pallas_kernels.primitives.layouts import Ref


class InterleavedLoader(TmaLoader):
    """Alternates 64 columns of each half of the weights, so that the two meet in one accumulator.

    They are `[2, n, k]` if `k_minor`, and else `[k, 2, n]`.
    """

    def arrivals(self, config: TileConfig) -> int:
        return config.n // SUBTILE

    def fetch(self, gmem: Sequence[Ref], config: TileConfig, work: WorkTile, step: jax.Array) -> Fill:
        axis, count, width = self.multicast_axis(config), self.arrivals(config), self.subtiles(config)[2]

        def fill(stage: Ref, barrier: Ref) -> None:
            for i in range(count):
                block, along_k = work.n * count + i, pl.ds(step * width, width)
                columns = block & 1, pl.ds((block >> 1) * SUBTILE, SUBTILE)
                window = gmem[0].at[(*columns, along_k) if self.k_minor else (along_k, *columns)]
                smem = stage.at[0, 0, pl.ds(i * SUBTILE, SUBTILE)] if self.k_minor else stage.at[0, i]
                plgpu.copy_gmem_to_smem(window, smem, barrier, collective_axes=axis)

        return fill


@dataclasses.dataclass(frozen=True)
class Concatenated:
    """An operand that is never built: matrices side by side, all but the last whole subtiles wide."""

    parts: Sequence[jax.Array]
    ndim = 2

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.parts[0]), sum(part.shape[1] for part in self.parts)

    @property
    def dtype(self) -> Any:
        return self.parts[0].dtype


def _loader(side: Side, k_minor: bool, operand: jax.Array | Concatenated) -> TmaLoader:
    if isinstance(operand, Concatenated):
        return ConcatenatingLoader(side, k_minor, [part[None] for part in operand.parts])
    if operand.ndim == 3:
        return InterleavedLoader(side, k_minor, [operand])
    return TmaLoader(side, k_minor, [operand[None]])


@dataclasses.dataclass(frozen=True)
class DenseGemm:
    """`a @ b`, each transposed if `transposed` says so. TMA must take both. `b` may be `interleaved`.

    Attributes:
      term: None, or the 16-bit operands of a low-rank product that is added. They lie as `a` and `b` do.
    """

    a: jax.Array | Concatenated
    b: jax.Array | Concatenated
    transposed: tuple[bool, bool] = (False, False)
    term: tuple[jax.Array, jax.Array] | None = None

    @property
    def dtype(self) -> Any:
        """Of the result."""
        return self.a.dtype

    def plus_low_rank(self, left: jax.Array, right: jax.Array) -> Self:
        """With `left @ right` added. `a` may not be transposed."""
        return dataclasses.replace(self, term=(left, right.T if self.transposed[1] else right))

    def with_columns(self, change: Callable[[Any], jax.Array]) -> Self:
        """With a `change` that rearranges the columns of `b` made to a low-rank term's too."""
        term = self.term and (self.term[0], change(self.term[1]))
        return dataclasses.replace(self, b=change(self.b), term=term)

    def interleaved(self) -> Self:
        """With the two halves of the result's columns taking turns, a subtile at a time."""
        axis = 0 if self.transposed[1] else 1
        return self.with_columns(lambda b: b.reshape(*b.shape[:axis], 2, -1, *b.shape[axis + 1 :]))

    def ranked(self, costs: Costs) -> Sequence[TileConfig]:
        """Like a fused epilogue, a low-rank term needs 64 rows to a consumer, and no split-K."""
        if self.term and not costs.fragment_width:
            costs = costs._replace(fragment_width=SUBTILE)
        return heuristics.ranked(self.problem, costs, target.current().num_sms)

    def plan(self, costs: Costs) -> TileConfig:
        return self.ranked(costs)[0]

    @property
    def problem(self) -> Problem:
        m, k = self.a.shape[:: -1 if self.transposed[0] else 1]
        n = self.b.shape[-2 if self.transposed[1] else -1]
        n = n if self.b.ndim == 2 else 2 * SUBTILE * pl.cdiv(n, SUBTILE)
        return Problem(1, m, n, pl.cdiv(k, wgmma.subtile_width(self.a.dtype)))

    def _loaders(self, a: Any, b: Any) -> tuple[TmaLoader, TmaLoader]:
        return _loader("m", not self.transposed[0], a), _loader("n", self.transposed[1], b)

    def main_loop(self, name: str, scheduler: TileScheduler, epilogue: Epilogue) -> MainLoop:
        """That of `a @ b`, with no low-rank term."""
        (a, b), config = self._loaders(self.a, self.b), scheduler.config
        name = f"{name}_{config.m}x{config.n}"
        return MainLoop(name, scheduler, [a, b], dense_mma(a, b, config), epilogue, approx_math=True)

    def run(self, name: str, config: TileConfig, epilogue: Epilogue) -> Any:
        loop = self.main_loop(name, TileScheduler(self.problem, config), epilogue)
        return (low_rank.appended(loop, *self._loaders(*self.term)) if self.term else loop).run()

    def fused(self, name: str, *args: Any, **options: Any) -> dict[str, jax.Array]:
        """The outputs of an `ElementwiseEpilogue` with these arguments after its dtype."""
        epilogue = ElementwiseEpilogue(self.dtype, *args, **options)
        return self.run(name, self.plan(epilogue.costs), epilogue)

    def total(self, name: str, config: TileConfig, store: StoreEpilogue) -> jax.Array:
        """The result as `store` writes it, with any split-K partial sums added."""
        return store.total(self.run(name, config, store), config)[0]

    def stored(self, name: str) -> jax.Array:
        """The result itself."""
        return self.total(name, self.plan(Costs()), StoreEpilogue(self.dtype))

    def row_sums_type(self) -> jax.ShapeDtypeStruct:
        """Of an output with one float32 for each row of each fragment."""
        _, m, n, _ = self.problem
        return jax.ShapeDtypeStruct((pl.cdiv(n, SUBTILE), SUBTILE * pl.cdiv(m, SUBTILE)), jnp.float32)

    def added_to(self, total: jax.Array) -> jax.Array:
        """`total + a @ b` for a float32 `total`, in place. Each element is added to once."""
        config = self.plan(Costs(out_bytes=4))
        if config.k_splits > 1:
            return total + self.total("gemm_split", config, StoreEpilogue(jnp.float32))
        total_gmem = target.ref_to(total[None])
        self.run("gemm_add", config, StoreEpilogue(jnp.float32, into=total_gmem))
        return target.value_of(total_gmem)[0]
