"""A language model's head with all three products in fp8.

The logits' gradient spans too many powers of two for e4m3, so it is rounded to e5m2. Its entry at the label
is most of it, and each row's scale is chosen to keep that entry exact.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.cross_entropy.exp_epilogue import Powers
from pallas_kernels.cross_entropy.grad_accumulator import RunningTotal
from pallas_kernels.cross_entropy.head import FusedHead
from pallas_kernels.formulas import fp8_scaling
from pallas_kernels.gemm.fp8 import quantize_rows
from pallas_kernels.layers import fp8


@dataclasses.dataclass(frozen=True)
class Fp8Head(FusedHead):
    """`table` is `[vocab, d]`. `flipped` says that the caller's is `[d, vocab]`."""

    weights: fp8_scaling.Fp8Matrix  # of the table, as the matrix that takes the logits' gradient to `dx`
    flipped: bool

    @classmethod
    def of(cls, table: fp8.Matrix, transposed: bool) -> "Fp8Head":
        values = table.values if isinstance(table, fp8_scaling.RoundedMatrix) else table
        if transposed:
            table = values = values.T
        return cls(values, False, values.shape[0], values.shape[1], fp8.weights(table), transposed)

    def chunk_tokens(self, tokens: int) -> int:
        """The products take half the time, and so twice the tokens to outweigh the table's gradient."""
        return 2 * super().chunk_tokens(tokens)

    def _powers(self, x: jax.Array, labels: jax.Array) -> Powers:
        return Powers(fp8.backwards(quantize_rows.quantized(x), self.weights, x.dtype), self.vocab, labels)

    def _logits_at(self, x: jax.Array, labels: jax.Array) -> jax.Array:
        (codes, scales), picked = (
            quantize_rows.quantized(x),
            jnp.take(self.weights.straight, labels, 0, mode="clip"),
        )
        return (codes.astype(jnp.float32) * picked.astype(jnp.float32)).sum(1) * scales * self.weights.scale

    def _pulled(
        self, powers: jax.Array, factors: jax.Array, x: jax.Array, total: Any, *, wants_x: bool, **known: Any
    ) -> tuple[jax.Array | None, Any]:
        entries = known["entries"].astype(jnp.float32)
        scales = fp8_scaling.anchored_scales(jnp.maximum(abs(entries), known["sums"]), entries)
        d_logits = fp8_scaling.Fp8Rows(quantize_rows.wide_ranging(powers[0], scales), scales * factors)
        dx = fp8.forwards(d_logits, self.weights, x.dtype).stored("head_dx") if wants_x else None
        if total is None:
            return dx, None
        part = fp8.over_tokens(d_logits, quantize_rows.quantized(x), x.dtype)
        return dx, total.plus(part) if isinstance(total, RunningTotal) else part.stored("dw")[: self.vocab]

    def finish(self, total: RunningTotal | jax.Array) -> jax.Array:
        gradient = super().finish(total)
        return gradient.T if self.flipped else gradient
