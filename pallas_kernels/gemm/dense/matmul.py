"""Dense GEMMs on the main loop: 16-bit operands as they are, and float32 as sums of 16-bit terms."""

import dataclasses
import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_kernels.formulas import split_float
from pallas_kernels.gemm.dense import range_check
from pallas_kernels.gemm.epilogues.store import StoreEpilogue, pad_to_tiles
from pallas_kernels.gemm.sm90 import heuristics, k_loops
from pallas_kernels.gemm.sm90.heuristics import Costs
from pallas_kernels.gemm.sm90.loaders import Convert, RegisterLoader, Side, TmaLoader, dense_mma
from pallas_kernels.gemm.sm90.mainloop import MainLoop
from pallas_kernels.gemm.tile_config import Problem, TileConfig, tma_takes
from pallas_kernels.gemm.tile_scheduler import TileScheduler
from pallas_kernels.primitives import wgmma
from pallas_kernels.primitives.indexing import padded


class Accuracy(enum.Enum):
    """How float32 operands are multiplied."""

    FLOAT32 = "three float16 MMAs where a range check on the device shows that to be safe, else as EXACT"
    EXACT = "six bfloat16 MMAs, which keep all 24 bits of each operand"
    TF32 = "one MMA on operands rounded to 11 bits"
    BF16_X3 = "three bfloat16 MMAs, which keep 15 bits"
    BF16 = "one MMA on operands rounded to bfloat16"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Operand:
    """`[batch, extent, k]` if `k_minor`, else `[batch, k, extent]`. A batch of 1 is broadcast.

    A skinny GEMM's weights may lack the batch axis, and in its kernel they are a ref.
    """

    array: Any
    k_minor: bool = jax.tree.static(default=False)

    @property
    def k_axis(self) -> int:
        return 2 if self.k_minor else 1

    @property
    def extent(self) -> int:
        return self.array.shape[3 - self.k_axis]

    def along_k(self) -> "Operand":
        """The same operand with k minor, which may cost a copy."""
        return Operand(self.array if self.k_minor else self.array.mT, k_minor=True)


@dataclasses.dataclass(frozen=True)
class _SplitFloatGemm:
    """`a·bᵀ`, each operand as the `counts` terms of dtype `element` that its `converts` gives.

    Term `i` comes multiplied by `lift**i`. `scales` multiply the result's rows and columns.
    """

    operands: tuple[Operand, Operand]
    element: DTypeLike
    counts: tuple[int, int]
    converts: Sequence[Convert]
    out_dtype: DTypeLike
    scales: Sequence[jax.Array] = ()
    lift: float = 1

    @property
    def problem(self) -> Problem:
        a, b = self.operands
        steps = pl.cdiv(a.array.shape[a.k_axis], wgmma.subtile_width(self.element))
        return Problem(max(len(a.array), len(b.array)), a.extent, b.extent, steps)

    def _loader(self, i: int, side: Side, config: TileConfig) -> RegisterLoader | TmaLoader:
        operand, convert, count = self.operands[i], self.converts[i], self.counts[i]
        array, k_minor = operand.array, operand.k_minor
        if config.producers > 1:
            return RegisterLoader(side, k_minor, [array], count, convert=convert, element=self.element)
        terms = [x if tma_takes(x) else padded(x, wgmma.subtile_width(x.dtype)) for x in convert(array)]
        return TmaLoader(side, k_minor, terms, count)

    def run(self, *, through_registers: bool = False) -> jax.Array:
        mmas, out_bytes = len(split_float.term_pairs(*self.counts)), jnp.dtype(self.out_dtype).itemsize
        promote = self.lift != 1 or (mmas > 1 and self.out_dtype == jnp.float32)
        costs = Costs(self.counts, mmas, out_bytes, promote, through_registers, self.operands[1].k_minor)
        config = heuristics.choose(self.problem, costs)

        a, b = self._loader(0, "m", config), self._loader(1, "n", config)
        store = StoreEpilogue(self.out_dtype, tuple(map(pad_to_tiles, self.scales)))
        name = f"gemm_{jnp.dtype(self.element).name}_x{mmas}_{config.m}x{config.n}"
        scheduler, multiply = TileScheduler(self.problem, config), dense_mma(a, b, config, self.lift)
        k_loop = k_loops.promoted if promote else k_loops.asynchronous
        return store.total(MainLoop(name, scheduler, [a, b], multiply, store, k_loop=k_loop).run(), config)


def _one_term(a: Operand, b: Operand, out_dtype: DTypeLike, cast: Callable = lambda x: x) -> _SplitFloatGemm:
    return _SplitFloatGemm((a, b), a.array.dtype, (1, 1), [lambda x: [cast(x)]] * 2, out_dtype)


def _in_bfloat16(a: Operand, b: Operand, max_terms: int, out_dtype: DTypeLike) -> _SplitFloatGemm:
    i, j = (min(split_float.BF16_TERMS[x.array.dtype.name], max_terms) for x in (a, b))
    lift = split_float.LIFT if max(i, j) == 3 else 1
    converts = [functools.partial(split_float.bfloat16_terms, count=count, lift=lift) for count in (i, j)]
    return _SplitFloatGemm((a, b), jnp.bfloat16, (i, j), converts, out_dtype, lift=lift)


def _in_float16(a: Operand, b: Operand, rows: Sequence[range_check.RowRanges]) -> _SplitFloatGemm:
    def convert(operand: Operand, rows: range_check.RowRanges) -> Convert:
        return lambda x: split_float.float16_terms(x * jnp.expand_dims(rows.scale(-1), operand.k_axis))

    converts, scales = (convert(a, rows[0]), convert(b, rows[1])), (rows[0].scale(), rows[1].scale())
    return _SplitFloatGemm((a, b), jnp.float16, (2, 2), converts, jnp.float32, scales)


def matmul(a: Operand, b: Operand, out_dtype: DTypeLike, accuracy: Accuracy = Accuracy.FLOAT32) -> jax.Array:
    """`[batch, m, n]` from operands of any shape but an empty one, in bfloat16, float16 or float32."""
    if heuristics.is_narrow(a.extent, b.array.size) and a.extent < b.extent:
        return matmul(b, a, out_dtype, accuracy).mT  # Tensor cores take 64 rows, but as few as 8 columns.
    if heuristics.is_narrow(b.extent, a.array.size):
        b = b.along_k()

    dtypes = {a.array.dtype.name, b.array.dtype.name}
    if dtypes in ({"bfloat16"}, {"float16"}):
        gemm, ready = _one_term(a, b, out_dtype), tma_takes(a.array) and tma_takes(b.array)
    else:
        # Unless all bits are asked for, a 16-bit result takes 16 of each operand: more than it keeps itself.
        max_terms = 3 if out_dtype == jnp.float32 else 2
        max_terms = {Accuracy.BF16: 1, Accuracy.BF16_X3: 2, Accuracy.EXACT: 3}.get(accuracy, max_terms)
        gemm, ready = _in_bfloat16(a, b, max_terms, out_dtype), False

    if not ready and heuristics.loads_through_registers(gemm.problem):
        return gemm.run(through_registers=True)
    if dtypes == {"float32"} and accuracy is Accuracy.TF32:
        # Tensor cores transpose only 16-bit tiles, so the pass that rounds the operands also transposes them.
        return _one_term(a.along_k(), b.along_k(), out_dtype, split_float.tensorfloat32).run()
    if accuracy is Accuracy.FLOAT32 and gemm.counts == (3, 3) and heuristics.repays_range_check(gemm.problem):
        rows = [range_check.row_ranges(x.array, x.k_axis) for x in (a, b)]
        fast = _in_float16(a, b, rows)
        return lax.cond(range_check.float16_is_safe(*rows), lambda: fast.run(), lambda: gemm.run())
    return gemm.run()
