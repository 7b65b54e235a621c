"""A head's scores and gradients for one chunk of tokens, with that chunk's logits materialised.

This is the loss's XLA route. With our GEMM in place of XLA's, it is the kernel route for all but bfloat16,
and for the mean of capped logits, whose gradient is no multiple of their exponentials.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.hijax import ShapedArray

from pallas_kernels.cross_entropy.head import Head, HeadGradients, LossVjp, Wanted
from pallas_kernels.cross_entropy.logits import LogitTransform
from pallas_kernels.formulas.dtypes import accumulation_dtype
from xtrain_jax.dispatch import precision as precisions
from xtrain_jax.dispatch.op import Arrays
from xtrain_jax.ops.layers import fp8 as layers_fp8
from xtrain_jax.ops.matmul import Matmul


class HeadOptions(NamedTuple):
    transposed: bool  # whether the table is [d, vocab]
    chunk_tokens: int | None
    precision: precisions.Precision
    fp8: bool = False
    transform: LogitTransform = LogitTransform()
    with_mean: bool = False  # whether the mean logit is a third score

    def table_axes[T](self, vocab: T, d: T) -> tuple[T, T]:
        """The two in the table's order. Given the table's own two, it gives them as `(vocab, d)`."""
        return (d, vocab) if self.transposed else (vocab, d)

    def slower_reason(self, x: ShapedArray, table: ShapedArray) -> str | None:
        """As for the GEMM that gives the logits."""
        matmul = Matmul((False, not self.transposed), self.precision, accumulation_dtype(x.dtype))
        return matmul.slower_reason(ShapedArray((math.prod(x.shape[:-1]), x.shape[-1]), x.dtype), table)


def _is_label(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return lax.broadcasted_iota(labels.dtype, logits.shape, 1) == labels[:, None]


def _without_label(logits: jax.Array, label: jax.Array) -> Arrays:
    """One token's logits with the label's masked, and that logit. Indexing makes no pass over the others."""
    target_logit = logits.at[label].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    # The barrier lets XLA update the logits in place, once it has read the target.
    logits, target_logit = lax.optimization_barrier((logits, target_logit))
    lowest = jnp.finfo(logits.dtype).min
    return logits.at[label].set(lowest, mode="drop", wrap_negative_indices=False), target_logit


@dataclasses.dataclass(frozen=True)
class LogitsHead(Head):
    """Three GEMMs, with plain JAX in at least float32 between them."""

    table: jax.Array
    bias: jax.Array | None
    options: HeadOptions
    multiply: Callable[..., Arrays]  # `Matmul.reference` or `Matmul.kernel`

    def chunk_tokens(self, tokens: int) -> int:
        """Each chunk makes a pass over the table's gradient, which is small beside `8·d` tokens' logits."""
        vocab, d = self.options.table_axes(*self.table.shape)
        return max(min(8 * d, -(-tokens // 4), 2**29 // vocab), 512, 2**20 // vocab)

    def _matmul(self, a: jax.Array, b: jax.Array, transposed: tuple[bool, bool]) -> jax.Array:
        op = Matmul(transposed, self.options.precision, accumulation_dtype(a.dtype, b.dtype))
        return self.multiply(op, a, b)[0]

    def _products(self, x: jax.Array) -> jax.Array:
        return self._matmul(x, self.table, (False, not self.options.transposed))

    def logits(self, x: jax.Array) -> jax.Array:
        bias = None if self.bias is None else self.bias[None]
        return self.options.transform.logits(self._products(x), bias)

    def _scores_and_vjp(self, x: jax.Array, labels: jax.Array) -> tuple[Arrays, Callable[..., jax.Array]]:
        """The scores, and a function from their cotangents to that of the logits before the cap."""
        logits, transform = self.logits(x), self.options.transform
        is_label = _is_label(logits, labels)
        if self.bias is None and transform == LogitTransform():
            others, target_logit = jax.vmap(_without_label)(logits, labels)
        else:  # A select fuses with the transform, whose result is then never stored.
            others = jnp.where(is_label, jnp.finfo(logits.dtype).min, logits)
            target_logit = jnp.where(is_label, logits, 0).sum(1)
        row_max = lax.stop_gradient(others).max(1)
        exp_logits = jnp.exp(others - row_max[:, None])
        sums = exp_logits.sum(1)

        def pull_back(d_lse: jax.Array, d_target: jax.Array, d_mean: jax.Array | None = None) -> jax.Array:
            d_logits = jnp.where(is_label, (d_target - d_lse)[:, None], exp_logits * (d_lse / sums)[:, None])
            d_logits = d_logits if d_mean is None else d_logits + d_mean[:, None] / logits.shape[1]
            return transform.through_cap(d_logits, logits)

        scores = jnp.log(sums) + (row_max - target_logit), target_logit
        return (*scores, logits.mean(1)) if self.options.with_mean else scores, pull_back

    def scores(self, x: jax.Array, labels: jax.Array) -> Arrays:
        return self._scores_and_vjp(x, labels)[0]

    def start(self, chunks: int) -> jax.Array:
        return jnp.zeros_like(self.table, accumulation_dtype(self.table.dtype))

    def gradients(
        self, x: jax.Array, labels: jax.Array, loss_vjp: LossVjp, acc: Any, wanted: Wanted, known_lse: Any
    ) -> HeadGradients:
        scores, pull_back = self._scores_and_vjp(x, labels)
        return HeadGradients(scores, *self.pulled_back(x, labels, pull_back, loss_vjp(scores), acc, wanted))

    def pulled_back(
        self,
        x: jax.Array,
        labels: Any,
        pull_back: Callable[..., Any],
        d_scores: Arrays,
        acc: Any,
        wanted: Wanted,
        gains: jax.Array | float = 1.0,
    ) -> tuple[Any, Any, Any]:
        """The gradients, given a linear function from the scores' cotangents to the uncapped logits'.

        No result of that may exceed three times its token's largest cotangent times its entry of `gains`.
        """
        loss_scale = 1
        if x.dtype == self.table.dtype == jnp.float16:  # Its range is narrow: scale by the largest cotangent.
            bounds = abs(jnp.stack([d * gains for d in d_scores]))
            loss_scale = 2**14 / lax.stop_gradient(jnp.nanmax(bounds, initial=1e-30))
        d_logits, scaled = pull_back(*(d * loss_scale for d in d_scores)), self.options.transform.scaled
        dx, part = self._backward_gemms(d_logits, x, labels, wanted)
        return (
            scaled(dx / loss_scale) if wanted.x else None,
            acc + scaled(part / loss_scale).astype(acc.dtype) if wanted.table else None,
            d_logits.sum(0) / loss_scale if wanted.bias else None,
        )

    def _backward_gemms(
        self, d: jax.Array, x: jax.Array, labels: jax.Array, wanted: Wanted
    ) -> tuple[Any, Any]:
        """From the gradient `d` of the products, those of `x` and the table."""
        d = d.astype(jnp.promote_types(x.dtype, self.table.dtype))
        dx = self._matmul(d, self.table, (False, self.options.transposed)) if wanted.x else None
        return dx, self._matmul(*self.options.table_axes(d, x), (True, False)) if wanted.table else None


class Fp8LogitsHead(LogitsHead):
    """The plain-JAX form of `Fp8Head`."""

    def _products(self, x: jax.Array) -> jax.Array:
        head = self.table if self.options.transposed else self.table.T
        return layers_fp8.rounded_matmul(x, head).astype(accumulation_dtype(x.dtype, head.dtype))

    def _backward_gemms(
        self, d: jax.Array, x: jax.Array, labels: jax.Array, wanted: Wanted
    ) -> tuple[Any, Any]:
        orient = jnp.transpose if self.options.transposed else jnp.asarray
        at_labels = jnp.where(_is_label(d, labels), d, 0).sum(1)
        dx, part = layers_fp8.head_gradients(d, at_labels, x, orient(self.table))
        return dx, orient(part)
