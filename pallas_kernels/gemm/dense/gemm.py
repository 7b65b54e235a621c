"""A GEMM of two matrices under any epilogue, which is what the fused layers and the head are built on."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels import target
from pallas_kernels.gemm.epilogues.elementwise import SUBTILE, ElementwiseEpilogue, Fragment
from pallas_kernels.gemm.epilogues.store import StoreEpilogue
from pallas_kernels.gemm.protocols import Epilogue
from pallas_kernels.gemm.sm90 import heuristics
from pallas_kernels.gemm.sm90.heuristics import Costs
from pallas_kernels.gemm.sm90.loaders import TmaLoader, single_mma
from pallas_kernels.gemm.sm90.mainloop import MainLoop
from pallas_kernels.gemm.tile_config import Problem, TileConfig
from pallas_kernels.gemm.tile_scheduler import TileScheduler, WorkTile
from pallas_kernels.primitives import wgmma
from pallas_kernels.primitives.layouts import Ref


class InterleavedLoader(TmaLoader):
    """From weights `[k, 2, n]`, alternates subtiles of each half, so that they meet in one accumulator."""

    def window(self, gmem: Ref, tiling: TileConfig, work: WorkTile, i: jax.Array, j: jax.Array) -> Ref:
        return gmem.at[pl.ds(i * SUBTILE, SUBTILE), j & 1, pl.ds((j >> 1) * SUBTILE, SUBTILE)]


@dataclasses.dataclass(frozen=True)
class DenseGemm:
    """`a @ b`, each transposed if `transposed` says so. TMA must take both. `b` may be `[k, 2, n]`."""

    a: jax.Array
    b: jax.Array
    transposed: tuple[bool, bool] = (False, False)

    @property
    def dtype(self) -> Any:
        """Of the result."""
        return self.a.dtype

    def plan(self, costs: Costs) -> TileConfig:
        return heuristics.choose(self.problem, costs)

    @property
    def problem(self) -> Problem:
        m, k = self.a.shape[:: -1 if self.transposed[0] else 1]
        n = self.b.shape[0 if self.transposed[1] else -1]
        n = n if self.b.ndim == 2 else 2 * SUBTILE * pl.cdiv(n, SUBTILE)
        return Problem(1, m, n, pl.cdiv(k, wgmma.subtile_width(self.a.dtype)))

    def main_loop(self, name: str, tiling: TileConfig, epilogue: Epilogue) -> MainLoop:
        a = TmaLoader("m", not self.transposed[0], self.a.dtype, 1, [self.a[None]])
        kind, weights = (TmaLoader, self.b[None]) if self.b.ndim == 2 else (InterleavedLoader, self.b)
        b = kind("n", self.transposed[1], self.b.dtype, 1, [weights])
        name, multiply = f"{name}_{tiling.m}x{tiling.n}", single_mma(a, b, tiling)
        return MainLoop(name, self.problem, tiling, [a, b], multiply, epilogue, approx_math=True)

    def run(
        self, name: str, tiling: TileConfig, epilogue: Epilogue, scheduler: TileScheduler | None = None
    ) -> Any:
        return dataclasses.replace(self.main_loop(name, tiling, epilogue), scheduler=scheduler).run()

    def fused(
        self,
        name: str,
        finish: Callable[[Fragment], None],
        arrays: dict[str, jax.Array | None],
        outputs: dict[str, jax.ShapeDtypeStruct],
        *,
        extra_registers: int = 0,
        **options: Any,
    ) -> dict[str, jax.Array]:
        """The `outputs` of an `ElementwiseEpilogue`, whose `finish` takes `extra_registers` registers."""
        given = {key: x for key, x in arrays.items() if x is not None}
        epilogue = ElementwiseEpilogue(
            TileConfig(SUBTILE, SUBTILE), self.dtype, finish, given, outputs, **options
        )
        costs = Costs(
            fragment_width=epilogue.width * SUBTILE,
            slots=max(len(epilogue.reads(0)), 2),
            extra_registers=extra_registers,
        )
        tiling = self.plan(costs)
        return self.run(name, tiling, dataclasses.replace(epilogue, tiling=tiling))

    def row_sums_type(self) -> jax.ShapeDtypeStruct:
        """Of an output with one float32 for each row of each fragment."""
        _, m, n, _ = self.problem
        return jax.ShapeDtypeStruct((pl.cdiv(n, SUBTILE), SUBTILE * pl.cdiv(m, SUBTILE)), jnp.float32)

    def added_to(self, total: jax.Array) -> jax.Array:
        """`total + a @ b` for a float32 `total`, in place. Each element is added to once."""
        tiling = heuristics.choose(self.problem, Costs(out_bytes=4))
        if tiling.k_splits > 1:
            store = StoreEpilogue(jnp.float32, tiling)
            return total + store.total(self.run("gemm_split", tiling, store))[0]
        total_gmem = target.ref_to(total[None])
        self.run("gemm_add", tiling, StoreEpilogue(jnp.float32, tiling, into=total_gmem))
        return target.value_of(total_gmem)[0]
