"""A head's scores and gradients for one chunk of tokens, with that chunk's logits written out.

This is the loss's XLA route, and with our products for XLA's, its kernel route in every dtype but bfloat16.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.cross_entropy.head import Head, Slopes
from pallas_kernels.formulas.dtypes import accumulation_dtype
from xtrain_jax.dispatch import precision as precisions
from xtrain_jax.dispatch.op import Arrays
from xtrain_jax.ops.layers import fp8 as layers_fp8
from xtrain_jax.ops.matmul import Matmul


class Options(NamedTuple):
    transposed: bool  # whether the table is [d, vocab]
    chunk_tokens: int | None
    precision: precisions.Precision
    fp8: bool = False

    def table_axes[T](self, vocab: T, d: T) -> tuple[T, T]:
        """The two in the table's order. Given the table's own two, it gives them as `(vocab, d)`."""
        return (d, vocab) if self.transposed else (vocab, d)


def _without_label(logits: jax.Array, label: jax.Array) -> Arrays:
    """One token's logits with the label's masked, and that logit. Indexing makes no pass over the others."""
    picked = logits.at[label].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    logits, picked = lax.optimization_barrier((logits, picked))  # Once read, they can change in place.
    return logits.at[label].set(jnp.finfo(logits.dtype).min, mode="drop", wrap_negative_indices=False), picked


@dataclasses.dataclass(frozen=True)
class LogitsHead(Head):
    """Plain JAX works between the three products, in at least float32."""

    table: jax.Array
    options: Options
    multiply: Callable[..., Arrays]  # `Matmul.reference` or `Matmul.kernel`

    def chunk_tokens(self, tokens: int) -> int:
        """Each chunk makes a pass over the table's gradient, which is small beside `8·d` tokens' logits."""
        vocab, d = self.options.table_axes(*self.table.shape)
        return max(min(8 * d, -(-tokens // 4), 2**29 // vocab), 512, 2**20 // vocab)

    def _product(self, a: jax.Array, b: jax.Array, transposed: tuple[bool, bool]) -> jax.Array:
        return self.multiply(
            Matmul(transposed, self.options.precision, accumulation_dtype(a.dtype, b.dtype)), a, b
        )[0]

    def _logits(self, x: jax.Array) -> jax.Array:
        return self._product(x, self.table, (False, not self.options.transposed))

    def _spread(self, x: jax.Array, labels: jax.Array) -> tuple[Arrays, Callable[..., jax.Array]]:
        """The scores, and a function from their cotangents to that of the logits."""
        logits = self._logits(x)
        others, picked = jax.vmap(_without_label)(logits, labels)
        peak = lax.stop_gradient(others).max(1)
        powers = jnp.exp(others - peak[:, None])
        total = powers.sum(1)

        def pull(d_odds: jax.Array, d_picked: jax.Array) -> jax.Array:
            is_label = lax.broadcasted_iota(labels.dtype, logits.shape, 1) == labels[:, None]
            return jnp.where(is_label, (d_picked - d_odds)[:, None], powers * (d_odds / total)[:, None])

        return (jnp.log(total) + (peak - picked), picked), pull

    def scores(self, x: jax.Array, labels: jax.Array) -> Arrays:
        return self._spread(x, labels)[0]

    def start(self, chunks: int) -> jax.Array:
        return jnp.zeros_like(self.table, accumulation_dtype(self.table.dtype))

    def gradients(
        self, x: jax.Array, labels: jax.Array, slopes: Slopes, total: Any, *, wants_x: bool, odds: Any
    ) -> tuple[Arrays, jax.Array | None, Any]:
        scores, pull = self._spread(x, labels)
        d_scores, dtype, lift = slopes(*scores), jnp.promote_types(x.dtype, self.table.dtype), 1
        if dtype == jnp.float16:  # whose narrow range is centred on the chunk's largest slope
            lift = 2**14 / lax.stop_gradient(jnp.nanmax(abs(jnp.stack(d_scores)), initial=1e-30))
        d_logits = pull(*(slope * lift for slope in d_scores)).astype(dtype)
        dx = self._product(d_logits, self.table, (False, self.options.transposed)) / lift if wants_x else None
        if total is not None:
            part = self._product(*self.options.table_axes(d_logits, x), (True, False))
            total += (part / lift).astype(total.dtype)
        return scores, dx, total

    def finish(self, total: jax.Array) -> jax.Array:
        return total


class Fp8LogitsHead(LogitsHead):
    """The plain-JAX form of `Fp8Head`."""

    def _logits(self, x: jax.Array) -> jax.Array:
        head = self.table if self.options.transposed else self.table.T
        return layers_fp8.product(x, head).astype(accumulation_dtype(x.dtype, head.dtype))

    def gradients(
        self, x: jax.Array, labels: jax.Array, slopes: Slopes, total: Any, *, wants_x: bool, odds: Any
    ) -> tuple[Arrays, jax.Array | None, Any]:
        scores, pull = self._spread(x, labels)
        turn = jnp.transpose if self.options.transposed else jnp.asarray
        d_odds, d_picked = slopes(*scores)
        dx, part = layers_fp8.head_gradients(pull(d_odds, d_picked), d_picked - d_odds, x, turn(self.table))
        return scores, dx if wants_x else None, None if total is None else total + turn(part)
