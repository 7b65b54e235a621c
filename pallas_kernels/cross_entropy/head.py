"""A language model head's scores and gradients for one chunk of tokens, in three GEMMs and no other pass.

The logits' gradient is a row's `exp(logit − shift)` times one factor, everywhere but at its label. So the
first GEMM stores those exponentials, in bfloat16, which has float32's range. The label's entry is then
patched, and the factor is applied to the rows of `dx`, and to those of `x` before the table's gradient.
Only the gradient of a bias, a GEMV with the factors, reads the exponentials once more.

The shift must be known before the logits are, and is the target logit. If another logit lies so far above
it that the exponentials might overflow, the first GEMM runs again. The device decides that, not the host.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.cross_entropy.epilogues import LOWEST, ExpGemm, ExpOutputs, GradAccumulator
from pallas_kernels.cross_entropy.logits import LogitTransform
from pallas_kernels.formulas import fp8_scaling
from pallas_kernels.gemm.dense import matmul
from pallas_kernels.gemm.dense.gemm import DenseGemm
from pallas_kernels.gemm.dense.matmul import Operand
from pallas_kernels.gemm.fp8 import matmul as fp8
from pallas_kernels.gemm.fp8 import quantize_rows

type Scores = tuple[jax.Array, ...]
type LossVjp = Callable[[Scores], Scores]  # from the scores to their cotangents

CHUNK_BYTES = 1.25e9
HEADROOM = 40  # nats by which a logit may exceed its shift
MIN_FACTOR = 2.0**-40  # of a row, relative to its label's gradient, so that the label's entry is finite


class Wanted(NamedTuple):
    """Which gradients to compute."""

    x: bool
    table: bool
    bias: bool


class HeadGradients(NamedTuple):
    """A chunk's scores and gradients. `acc` is the table's accumulator with this chunk added."""

    scores: Scores
    dx: jax.Array | None
    acc: Any
    d_bias: jax.Array | None


class Head(Protocol):
    """A table, applied to each chunk `x[rows, d]`. The scores are `(relative_lse, target_logit)`."""

    def chunk_tokens(self, tokens: int) -> int:
        """How many of `tokens` a chunk should have at most."""
        ...

    def scores(self, x: jax.Array, labels: jax.Array) -> Scores: ...

    def start(self, chunks: int) -> Any:
        """The accumulator of the table's gradient, before any of the `chunks` is added."""

    def gradients(
        self, x: jax.Array, labels: jax.Array, loss_vjp: LossVjp, acc: Any, wanted: Wanted, known_lse: Any
    ) -> HeadGradients:
        """A gradient that is not `wanted` is None, `acc` too. The `known_lse` may be None."""
        ...

    def finish(self, acc: Any) -> jax.Array:
        """The table's gradient."""
        return acc


class LogitsGradient(NamedTuple):
    """Each row of `values`, `[1, rows, vocab]`, times its factor. `sums` bound all but the label's entry."""

    values: jax.Array
    factors: jax.Array
    label_entries: jax.Array
    sums: jax.Array


def _aligned(matrix: jax.Array) -> jax.Array:
    """Pads the rows unless they are a multiple of 16 bytes, as TMA needs."""
    return jnp.pad(matrix, [(0, 0), (0, matrix.shape[1] % 8 and -matrix.shape[1] % 64)])


def _row_factors(d_lse: jax.Array, d_label: jax.Array, sums: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each row's factor, and the entry that gives `d_label` when multiplied by it.

    The label's term is most of a gradient, so the factor is adjusted to make up for that entry's rounding.
    """
    factors = d_lse / jnp.maximum(sums, jnp.finfo(jnp.float32).tiny)
    floor = abs(d_label) * MIN_FACTOR / jnp.maximum(sums, 1)
    factors = jnp.where(abs(factors) < floor, floor, factors)
    entries = lax.reduce_precision(jnp.where(factors == 0, 0, d_label / factors), 8, 7)
    return jnp.where(entries == 0, factors, d_label / entries), entries.astype(jnp.bfloat16)


def _without_overflow(kernel: ExpGemm, guesses: jax.Array) -> tuple[ExpOutputs, jax.Array]:
    """The outputs and their shifts: the `guesses`, or a row's maximum where its guess proves too low."""

    def attempt(_: Any, carry: Any) -> tuple[ExpOutputs, jax.Array, jax.Array]:
        outputs, shifts, _ = carry
        outputs = kernel.run(*carry)
        row_max = outputs.tile_max[:, : len(shifts)].max(0)
        low = row_max - shifts > HEADROOM
        return outputs, jnp.where(low, row_max, shifts), low.any()

    # A loop, so that the kernel is compiled once.
    return lax.fori_loop(0, 2, attempt, (kernel.allocate(with_exp_logits=True), guesses, jnp.bool(True)))[:2]


def _plus(acc: GradAccumulator | jax.Array, a: jax.Array, b: jax.Array) -> GradAccumulator | jax.Array:
    """`acc` with `aᵀ·b` added, less the padding of the operands."""
    if isinstance(acc, GradAccumulator):
        return acc.plus(DenseGemm(a, b, (True, False)))
    result = matmul.matmul(Operand(a[None], False), Operand(b[None], False), jnp.bfloat16)
    return result[0, : acc.shape[0], : acc.shape[1]]


@dataclasses.dataclass(frozen=True)
class FusedHead(Head):
    """`table` is `[vocab, d]`, or if `transposed` `[d, vocab]`, and aligned. `bias` is float32."""

    table: jax.Array
    bias: jax.Array | None
    transform: LogitTransform
    transposed: bool
    vocab: int
    d: int

    @classmethod
    def of(
        cls, table: jax.Array, bias: jax.Array | None, transform: LogitTransform, transposed: bool
    ) -> "FusedHead":
        return cls(_aligned(table), bias, transform, transposed, *table.shape[:: -1 if transposed else 1])

    def chunk_tokens(self, tokens: int) -> int:
        """Each chunk makes a pass over the table's gradient, which its GEMMs hide from 2048 tokens up."""
        fitting = int(CHUNK_BYTES / 2 / self.vocab) // 128 * 128
        return max(min(fitting, max(-(-tokens // 4), 2048, 2**25 // self.vocab)), 1024)

    def gemm(self, x: jax.Array) -> DenseGemm:
        return DenseGemm(_aligned(x), self.table, (False, not self.transposed))

    def _exp_gemm(self, x: jax.Array, labels: jax.Array) -> ExpGemm:
        return ExpGemm(self.gemm(x), self.vocab, labels, self.transform, self.bias)

    def _target_logits(self, x: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The labels' logits, and which labels are in the table."""
        in_table = (labels >= 0) & (labels < self.vocab)
        bias = None if self.bias is None else jnp.take(self.bias, labels, mode="clip")
        return jnp.where(in_table, self.transform.logits(self._products_at(x, labels), bias), 0), in_table

    def _products_at(self, x: jax.Array, labels: jax.Array) -> jax.Array:
        rows = jnp.take(self.table, labels, axis=int(self.transposed), mode="clip")
        rows = (rows.T if self.transposed else rows)[:, : self.d]
        return (x.astype(jnp.float32) * rows.astype(jnp.float32)).sum(1)

    def scores(self, x: jax.Array, labels: jax.Array) -> Scores:
        kernel, (target_logit, _) = self._exp_gemm(x, labels), self._target_logits(x, labels)
        outputs = kernel.run(kernel.allocate(with_exp_logits=False), None)
        sums, tile_max = outputs.sums[:, : len(x)], outputs.tile_max[:, : len(x)]
        row_max = tile_max.max(0)
        row_sum = (sums * jnp.exp(tile_max - row_max[None])).sum(0)
        return jnp.log(row_sum) + (row_max - target_logit), target_logit

    def start(self, chunks: int) -> GradAccumulator | jax.Array:
        """A lone chunk's GEMM is the whole gradient, and takes this array's place."""
        return GradAccumulator.empty(*self.table.shape, gemms=chunks) if chunks > 1 else self.table

    def gradients(
        self, x: jax.Array, labels: jax.Array, loss_vjp: LossVjp, acc: Any, wanted: Wanted, known_lse: Any
    ) -> HeadGradients:
        kernel, (target_logit, in_table) = self._exp_gemm(x, labels), self._target_logits(x, labels)
        if known_lse is None:
            outputs, shifts = _without_overflow(kernel, target_logit)
        else:
            shifts = jnp.maximum(target_logit + known_lse, LOWEST)
            outputs = kernel.run(kernel.allocate(with_exp_logits=True), shifts)

        sums = outputs.sums[:, : len(x)].sum(0)
        scores = jnp.log(sums) + (shifts - target_logit), target_logit
        d_lse, d_target = loss_vjp(scores)
        d_label = self.transform.through_cap(jnp.where(in_table, d_target - d_lse, 0), target_logit)
        factors, entries = _row_factors(d_lse, d_label, sums)
        assert outputs.exp_logits is not None
        places = outputs.exp_logits.at[0, jnp.arange(len(x)), labels]
        values = places.set(entries, mode="drop", wrap_negative_indices=False, unique_indices=True)
        d_bias = (
            (values[0].astype(jnp.float32) * factors[:, None]).sum(0)[: self.vocab] if wanted.bias else None
        )
        d_products = LogitsGradient(values, self.transform.scaled(factors), entries, sums)
        return HeadGradients(scores, *self._backward_gemms(d_products, x, acc, wanted.x), d_bias)

    def _backward_gemms(self, d: LogitsGradient, x: jax.Array, acc: Any, wants_x: bool) -> tuple[Any, Any]:
        return self.products_gradients(d.values, d.factors, x, acc, wants_x)

    def products_gradients(
        self, values: jax.Array, factors: jax.Array | None, x: jax.Array, acc: Any, wants_x: bool
    ) -> tuple[Any, Any]:
        """`dx` if it is wanted, and the next `acc`, from a gradient whose rows may have `factors`."""

        def scaled(rows: jax.Array) -> jax.Array:
            return rows if factors is None else rows.astype(jnp.float32) * factors[:, None]

        dx, table = None, Operand(self.table[None], self.transposed)
        if wants_x:
            dx = scaled(matmul.matmul(Operand(values, True), table, jnp.float32)[0, :, : self.d])
        if acc is not None:
            operands = values[0], _aligned(scaled(x).astype(jnp.bfloat16))
            acc = _plus(acc, *operands[:: -1 if self.transposed else 1])
        return dx, acc

    def finish(self, acc: GradAccumulator | jax.Array) -> jax.Array:
        whole = acc.halves[0][0] if isinstance(acc, GradAccumulator) else acc
        return whole[:, : self.vocab if self.transposed else self.d]


@dataclasses.dataclass(frozen=True)
class Fp8Head(FusedHead):
    """With all three GEMMs in fp8. `table` is `[vocab, d]`, and `flipped` if the caller's is `[d, vocab]`.

    The logits' gradient spans too many binades for e4m3, so it is rounded to e5m2. Its entry at the label
    is most of it, and each row's scale is chosen to keep that entry exact.
    """

    weights: fp8_scaling.Fp8Matrix  # of the table, as the matrix that takes the logits' gradient to `dx`
    flipped: bool

    @classmethod
    def of(
        cls,
        table: jax.Array,
        bias: jax.Array | None,
        transform: LogitTransform,
        transposed: bool,
        codes: fp8_scaling.Fp8Matrix | None = None,
    ) -> "Fp8Head":
        """`codes` are those of `table` as it is given, if they are known."""
        table, codes = (table.T, None) if transposed else (table, codes)
        vocab, d = table.shape
        return cls(table, bias, transform, False, vocab, d, codes or fp8.codes_of(table), transposed)

    def chunk_tokens(self, tokens: int) -> int:
        """The GEMMs take half the time, and so twice the tokens to outweigh the table's gradient."""
        return 2 * super().chunk_tokens(tokens)

    def gemm(self, x: jax.Array) -> DenseGemm:
        return fp8.dgrad(x, self.weights, x.dtype)

    def _products_at(self, x: jax.Array, labels: jax.Array) -> jax.Array:
        codes, scales = quantize_rows.quantize(x)
        rows = jnp.take(self.weights.row_major, labels, 0, mode="clip")
        return (codes.astype(jnp.float32) * rows.astype(jnp.float32)).sum(1) * scales * self.weights.scale

    def _backward_gemms(self, d: LogitsGradient, x: jax.Array, acc: Any, wants_x: bool) -> tuple[Any, Any]:
        entries = d.label_entries.astype(jnp.float32)
        scales = fp8_scaling.anchored_scales(jnp.maximum(abs(entries), d.sums), entries)
        d_logits = fp8_scaling.Fp8Rows(quantize_rows.to_e5m2(d.values[0], scales), scales * d.factors)
        dx = fp8.gemm(d_logits, self.weights, x.dtype).stored("head_dx") if wants_x else None
        if acc is None:
            return dx, None
        part = fp8.wgrad(d_logits, quantize_rows.quantize(x), x.dtype)
        return dx, acc.plus(part) if isinstance(acc, GradAccumulator) else part.stored("dw")[: self.vocab]

    def finish(self, acc: GradAccumulator | jax.Array) -> jax.Array:
        gradient = super().finish(acc)
        return gradient.T if self.flipped else gradient
