"""The three fp8 GEMMs of `y = x @ w`, on the main loop and under any of the 16-bit epilogues.

No scale varies along k, so a k step is the tensor cores' alone and a tile can be as large as in 16 bits.
An fp8 wgmma keeps only 14 bits of its accumulator, so a long sum is promoted: every `PERIOD` steps its
leading bits move to registers of their own, and only the remainder stays in the accumulator.

Each array is rounded once, and its codes serve both of its GEMMs. A backward pass asks again for the codes
that the forward pass made, by the very same call, and so XLA keeps those unless the layer is recomputed.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels import target
from pallas_kernels.formulas import fp8_scaling
from pallas_kernels.formulas.fp8_scaling import Fp8Matrix, Fp8Rows
from pallas_kernels.gemm.dense.gemm import DenseGemm
from pallas_kernels.gemm.epilogues.elementwise import load_subtile_vector, pad_to_subtiles
from pallas_kernels.gemm.epilogues.store import StoreEpilogue, send_subtile, stage_subtile
from pallas_kernels.gemm.fp8.quantize_rows import RowsAndCodes, quantize
from pallas_kernels.gemm.protocols import Epilogue, EpilogueContext
from pallas_kernels.gemm.sm90 import k_loops
from pallas_kernels.gemm.sm90.heuristics import Costs
from pallas_kernels.gemm.sm90.k_loops import Consumer
from pallas_kernels.gemm.sm90.mainloop import MainLoop
from pallas_kernels.gemm.tile_config import Problem, TileConfig
from pallas_kernels.gemm.tile_scheduler import TileScheduler, WorkTile
from pallas_kernels.primitives import fp8_mma, wgmma
from pallas_kernels.primitives.indexing import broadcast_rows, divide, fori_loop
from pallas_kernels.primitives.layouts import WGMMA_M, Ref
from pallas_kernels.rowwise import cast_transpose

# Each operand is either yet to be rounded, or is its codes.
type RowsOrCodes = jax.Array | Fp8Rows | RowsAndCodes
type MatrixOrCodes = jax.Array | Fp8Matrix

PERIOD = 16  # A sum of like signs then comes out 3.3% short, which is less than the operands' noise.
STAGGER = 2  # steps between the consumers' promotions, so that one multiplies meanwhile


@dataclasses.dataclass(frozen=True)
class _ScaledKLoop:
    """A k loop that promotes its sum if the tile `is_long`, and multiplies the rows by their factors."""

    factors_gmem: Sequence[Ref]
    is_long: bool
    from_registers: bool

    def __call__(self, consumer: Consumer, work: WorkTile, slot: jax.Array) -> k_loops.Accumulated:
        first = (work.m * consumer.config.consumers + consumer.index) * WGMMA_M
        factors: Any = math.prod(
            ref[0] if ref.size == 1 else load_subtile_vector(ref, first, 0) for ref in self.factors_gmem
        )
        # Registers may not be reloaded while a wgmma reads them, so such steps wait for their wgmmas.
        k_loop = k_loops.synchronous if self.from_registers else k_loops.asynchronous
        periods = divide(work.steps + PERIOD - 1, PERIOD)[0]

        def start_of(i: jax.Array | int) -> jax.Array:
            return jnp.where(i == periods, work.steps, i * PERIOD - consumer.index * STAGGER)

        def period(i: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            (leading, rest), slot = fp8_mma.split(fp8_mma.join(*carry[:2])), carry[2]
            share = work._replace(steps=start_of(i + 1) - start_of(i))
            alone = dataclasses.replace(consumer, overlap=k_loops.idle)
            return leading, *k_loop(alone, share, slot, wgmma.resumed(rest))

        # The last tile's epilogue frees its registers in the first period, and the leading bits take them.
        acc, slot = k_loop(consumer, work._replace(steps=start_of(1)), slot)
        if self.is_long:
            zeros = consumer.zeros().astype(jnp.bfloat16)
            leading, rest, slot = fori_loop(1, periods, period, (zeros, acc, slot))
            acc = fp8_mma.join(leading, rest)
        acc = fp8_mma.in_order(acc) if self.from_registers else acc
        return acc * (broadcast_rows(factors, acc) if factors.ndim else factors), slot


class _Fp8TransposedStore(StoreEpilogue):
    """Writes `[k_splits, n, m]`, in 16 bits."""

    def out_type(self, problem: Problem, config: TileConfig) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((config.k_splits, problem.n, problem.m), self.dtype)

    def store(self, ctx: EpilogueContext, i: int, fragment: jax.Array) -> None:
        at = ctx.column_block(i), ctx.row_block
        subtile_smem = stage_subtile(ctx.own_smem, i, fragment, transposed=True)
        send_subtile(subtile_smem, ctx.out_gmem, ctx.work.split, at)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Fp8Gemm(DenseGemm):
    """`a @ bᵀ` times all the `factors`, vectors of one number or of one for each row. `a` may be transposed.

    `b` may be longer along k than `a`.
    """

    transposed: tuple[bool, bool] = (False, True)
    factors: Sequence[jax.Array]
    result_dtype: DTypeLike

    @property
    def dtype(self) -> Any:
        return jnp.dtype(self.result_dtype)

    def plan(self, costs: Costs) -> TileConfig:
        """The cheapest with 64 rows to a consumer. A transposed `a` is one subtile, for two consumers."""
        suited = (each for each in self.ranked(costs) if each.accumulator[0] == WGMMA_M)
        return next(each for each in suited if each.m == 128 or not self.transposed[0])

    def main_loop(self, name: str, scheduler: TileScheduler, epilogue: Epilogue) -> MainLoop:
        loop = super().main_loop(f"fp8_{name}", scheduler, epilogue)

        def from_registers(acc: jax.Array, stages: Sequence[Ref], consumer_index: jax.Array) -> jax.Array:
            b = wgmma.Tile(stages[1].at[0], k_minor=True)
            acc = wgmma.multiply(acc, (fp8_mma.read_transposed(stages[0].at[0, 0], consumer_index), b))
            wgmma.wait_group(0)
            return acc

        factors_gmem = [target.ref_to(pad_to_subtiles(x) if x.size > 1 else x) for x in self.factors]
        is_long = scheduler.config.steps_per_split(self.problem) > PERIOD
        k_loop = _ScaledKLoop(factors_gmem, is_long, self.transposed[0])
        multiply = from_registers if self.transposed[0] else loop.multiply
        return dataclasses.replace(loop, multiply=multiply, k_loop=k_loop)

    def stored(self, name: str, *, transposed: bool = False) -> jax.Array:
        """The result itself, or its transpose."""
        config = self.plan(Costs(out_bytes=self.dtype.itemsize, partial_bytes=self.dtype.itemsize))
        # Partial sums are in the result's dtype too, whose rounding is far below the operands'.
        kind = _Fp8TransposedStore if transposed else StoreEpilogue
        return self.total(name, config, kind(self.dtype, partial_dtype=self.dtype))


def codes_of(w: MatrixOrCodes) -> Fp8Matrix:
    return w if isinstance(w, Fp8Matrix) else cast_transpose.quantize_matrix(w)


def gemm(x: RowsOrCodes, w: MatrixOrCodes, dtype: DTypeLike) -> Fp8Gemm:
    """`x @ w`."""
    rows, w = quantize(x), codes_of(w)
    return Fp8Gemm(rows.codes, w.transposed, factors=(rows.scales, w.scale), result_dtype=dtype)


def dgrad(dy: RowsOrCodes, w: MatrixOrCodes, dtype: DTypeLike) -> Fp8Gemm:
    """`dy @ w.T`."""
    rows, w = quantize(dy), codes_of(w)
    return Fp8Gemm(rows.codes, w.row_major, factors=(rows.scales, w.scale), result_dtype=dtype)


def wgrad(a: Fp8Rows, b: Fp8Rows, dtype: DTypeLike) -> Fp8Gemm:
    """`a.T @ b`, a sum over the tokens, for which only `b` is copied."""
    scale, codes = cast_transpose.rescale_rows(b, a.scales)
    return Fp8Gemm(a.codes, codes, transposed=(True, True), factors=(scale,), result_dtype=dtype)


def gradients(x: RowsOrCodes, w: MatrixOrCodes, dy: RowsOrCodes, dtype: DTypeLike) -> Sequence[jax.Array]:
    """Of `x` and `w`."""
    dy_rows: Fp8Rows = quantize(dy)
    dx, x_rows = dgrad(dy_rows, w, dtype).stored("dx"), quantize(x)
    swapped = fp8_scaling.takes_weights(x_rows, dy_rows)
    a, b = (dy_rows, x_rows) if swapped else (x_rows, dy_rows)
    return dx, wgrad(a, b, dtype).stored("dw", transposed=swapped)
