"""An fp8 product on the main loop, under any of the epilogues of a 16-bit one.

No scale varies along the reduction, so a k step is the tensor cores' alone and a tile can be as large as in
16 bits. Adding fp8 products, they keep only 14 bits of the sum. So a long sum is promoted: every `PERIOD`
steps its leading bits move to registers of their own, and only what they leave stays in the accumulator.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_kernels import target
from pallas_kernels.gemm.dense.gemm import DenseGemm
from pallas_kernels.gemm.epilogues.elementwise import SUBTILE, whole_panels
from pallas_kernels.gemm.epilogues.store import Store, store_panel, vector
from pallas_kernels.gemm.protocols import Epilogue
from pallas_kernels.gemm.sm90 import heuristics
from pallas_kernels.gemm.sm90.heuristics import Costs
from pallas_kernels.gemm.sm90.loaders import TmaLoader
from pallas_kernels.gemm.sm90.mainloop import MainLoop, Meanwhile
from pallas_kernels.gemm.tile_config import Problem, TileConfig
from pallas_kernels.gemm.tile_scheduler import TileScheduler, WorkTile
from pallas_kernels.primitives import accumulator_split, fp8_operand, wgmma
from pallas_kernels.primitives.indexing import by_row, divide
from pallas_kernels.primitives.layouts import Ref
from pallas_kernels.primitives.wgmma import PANEL_BYTES

PERIOD = 16  # A sum of like signs then comes out 3.3% short, which is less than the operands' noise.
STAGGER = 2  # steps between the consumers' promotions, so that one multiplies meanwhile


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Loop(MainLoop):
    """Promotes a tile's sum, and multiplies its rows by their factors."""

    factors_gmem: Sequence[Ref]
    from_registers: bool

    def _accumulate(
        self, ring: Any, work: WorkTile, slot: jax.Array, member: jax.Array, meanwhile: Meanwhile
    ) -> tuple[jax.Array, jax.Array]:  # pyright: ignore[reportIncompatibleMethodOverride]
        t = self.tiling
        first = (work.m * t.consumers + member) * SUBTILE
        factors: Any = math.prod(
            ref[0] if ref.size == 1 else vector(ref, jnp.minimum(first, ref.size - SUBTILE), SUBTILE, 0)
            for ref in self.factors_gmem
        )
        # Registers may not be reloaded while a product reads them, so such steps wait for their products.
        steps = dataclasses.replace(self, synchronous=self.from_registers)
        periods = divide(work.steps + PERIOD - 1, PERIOD)[0]

        def start_of(i: jax.Array | int) -> jax.Array:
            return jnp.where(i == periods, work.steps, i * PERIOD - member * STAGGER)

        def period(i: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            (leading, rest), slot = accumulator_split.split(accumulator_split.joined(*carry[:2])), carry[2]
            share, onto = work._replace(steps=start_of(i + 1) - start_of(i)), wgmma.resumed(rest)
            return leading, *MainLoop._accumulate(steps, ring, share, slot, member, lambda *_: None, onto)

        # The last tile leaves its registers during the first period, and the leading bits take them after.
        acc, slot = MainLoop._accumulate(
            steps, ring, work._replace(steps=start_of(1)), slot, member, meanwhile
        )
        if t.steps_per_split(self.problem) > PERIOD:
            start = self._zeros().astype(jnp.bfloat16), acc, slot
            leading, rest, slot = lax.fori_loop(jnp.int32(1), periods, period, start)
            acc = accumulator_split.joined(leading, rest)
        acc = fp8_operand.in_order(acc) if self.from_registers else acc
        return acc * (by_row(factors, acc) if factors.ndim else factors), slot


class _Store(Store):
    """A split's partial sums are in the result's dtype too, whose rounding is far below the operands'."""

    @property
    def _written(self) -> DTypeLike:
        return self.dtype


class _TransposedStore(_Store):
    """Writes `[splits, n, m]`, in 16 bits."""

    def out_type(self, problem: Problem) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.tiling.splits, problem.n, problem.m), self.dtype)

    def store(
        self, gmem: Any, out_gmem: Ref, smem: Ref, work: WorkTile, member: jax.Array, i: int, piece: jax.Array
    ) -> None:
        at = work.n * (self.tiling.n // SUBTILE) + i, work.m * self.tiling.consumers + member
        store_panel(out_gmem, smem.at[member], work.split, at, i, piece, transposed=True)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Fp8Gemm(DenseGemm):
    """`a @ bᵀ` times all the `factors`, vectors of one number or of one for each row. `a` may be transposed.

    `b` may be longer along the reduction than `a`.
    """

    transposed: tuple[bool, bool] = (False, True)
    factors: Sequence[jax.Array]
    result_dtype: DTypeLike

    @property
    def dtype(self) -> Any:
        return jnp.dtype(self.result_dtype)

    @property
    def problem(self) -> Problem:
        m, k = self.a.shape[:: -1 if self.transposed[0] else 1]
        return Problem(1, m, len(self.b), pl.cdiv(k, PANEL_BYTES))

    def plan(self, costs: Costs) -> TileConfig:
        """The cheapest with 64 rows to a consumer. A transposed `a` is one panel, for two consumers."""
        tilings = heuristics.ranked(self.problem, costs, target.current().num_sms)
        return next(
            t for t in tilings if t.m == SUBTILE * t.consumers and (t.m == 128 or not self.transposed[0])
        )

    def run(
        self, name: str, tiling: TileConfig, epilogue: Epilogue, schedule: TileScheduler | None = None
    ) -> Any:
        a = TmaLoader("m", not self.transposed[0], self.a.dtype, 1, [self.a[None]])
        b = TmaLoader("n", True, self.b.dtype, 1, [self.b[None]])

        def multiply(acc: jax.Array, stages: Sequence[Ref], member: jax.Array) -> jax.Array:
            right = b.tile(stages[1], 0)
            if a.k_minor:
                return wgmma.multiply(acc, (a.tile(stages[0], 0, member, tiling.consumers), right))
            acc = wgmma.multiply(acc, (fp8_operand.read(stages[0].at[0, 0], member), right))
            wgmma.wait(0)
            return acc

        return _Loop(
            f"fp8_{name}_{tiling.m}x{tiling.n}",
            self.problem,
            tiling,
            [a, b],
            multiply,
            epilogue,
            schedule=schedule,
            approx_math=True,
            factors_gmem=[target.ref_to(whole_panels(x) if x.size > 1 else x) for x in self.factors],
            from_registers=not a.k_minor,
        ).run()

    def stored(self, name: str, *, transposed: bool = False) -> jax.Array:
        """The product itself, or its transpose."""
        tiling = self.plan(Costs(out_bytes=self.dtype.itemsize, partial_bytes=self.dtype.itemsize))
        partials = self.run(name, tiling, (_TransposedStore if transposed else _Store)(self.dtype, tiling))
        return jnp.asarray(sum(partials[1:].astype(jnp.float32), partials[0]), self.dtype)
