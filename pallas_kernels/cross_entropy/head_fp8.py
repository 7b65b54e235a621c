"""A language model's head with all three GEMMs in fp8.

The logits' gradient spans too many binades for e4m3, so it is rounded to e5m2. Its entry at the label
is most of it, and each row's scale is chosen to keep that entry exact.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.cross_entropy.exp_epilogue import ExpGemm
from pallas_kernels.cross_entropy.grad_accumulator import GradAccumulator
from pallas_kernels.cross_entropy.head import FusedHead, LogitsGradient
from pallas_kernels.formulas import fp8_scaling
from pallas_kernels.gemm.fp8 import linear, quantize_rows


@dataclasses.dataclass(frozen=True)
class Fp8Head(FusedHead):
    """`table` is `[vocab, d]`. `flipped` says that the caller's is `[d, vocab]`."""

    weights: fp8_scaling.Fp8Matrix  # of the table, as the matrix that takes the logits' gradient to `dx`
    flipped: bool

    @classmethod
    def of(cls, table: jax.Array, transposed: bool, codes: fp8_scaling.Fp8Matrix | None = None) -> "Fp8Head":
        """`codes` are those of `table` as it is given, if they are known."""
        table, codes = (table.T, None) if transposed else (table, codes)
        return cls(table, False, table.shape[0], table.shape[1], codes or linear.codes_of(table), transposed)

    def chunk_tokens(self, tokens: int) -> int:
        """The GEMMs take half the time, and so twice the tokens to outweigh the table's gradient."""
        return 2 * super().chunk_tokens(tokens)

    def _exp_gemm(self, x: jax.Array, labels: jax.Array) -> ExpGemm:
        return ExpGemm(linear.dgrad(x, self.weights, x.dtype), self.vocab, labels)

    def _logits_at(self, x: jax.Array, labels: jax.Array) -> jax.Array:
        codes, scales = quantize_rows.quantize(x)
        rows = jnp.take(self.weights.row_major, labels, 0, mode="clip")
        return (codes.astype(jnp.float32) * rows.astype(jnp.float32)).sum(1) * scales * self.weights.scale

    def _backward_gemms(self, d: LogitsGradient, x: jax.Array, acc: Any, wants_x: bool) -> tuple[Any, Any]:
        entries = d.label_entries.astype(jnp.float32)
        scales = fp8_scaling.anchored_scales(jnp.maximum(abs(entries), d.sums), entries)
        d_logits = fp8_scaling.Fp8Rows(quantize_rows.to_e5m2(d.values[0], scales), scales * d.factors)
        dx = linear.gemm(d_logits, self.weights, x.dtype).stored("head_dx") if wants_x else None
        if acc is None:
            return dx, None
        part = linear.wgrad(d_logits, quantize_rows.quantize(x), x.dtype)
        return dx, acc.plus(part) if isinstance(acc, GradAccumulator) else part.stored("dw")[: self.vocab]

    def finish(self, acc: GradAccumulator | jax.Array) -> jax.Array:
        gradient = super().finish(acc)
        return gradient.T if self.flipped else gradient
