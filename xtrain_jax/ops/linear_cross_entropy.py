"""The loss of a language model's head: a product on `matmul`, then a cross-entropy with no kernel yet."""

import dataclasses
import functools
from typing import Literal, get_args

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Integer

from xtrain_jax.ops.matmul import matmul
from xtrain_jax.ops.op import Arrays, Op
from xtrain_jax.ops.rules import apply

type Reduction = Literal["mean", "sum", "none"]

IGNORE_INDEX = -100


@dataclasses.dataclass(frozen=True)
class CrossEntropy(Op):
    """Each token's `logsumexp(logits) − logits[label]`, and NaN where the label is no class."""

    name = "cross_entropy"

    def plain(self, logits: jax.Array, labels: jax.Array) -> Arrays:
        # Recomputed, the backward pass reads the logits as they are, not their exponentials in float32.
        @functools.partial(jax.checkpoint, prevent_cse=False)
        def shifted_sum(logits: jax.Array, peak: jax.Array) -> jax.Array:
            return jnp.exp(logits.astype(peak.dtype) - peak[..., None]).sum(-1)

        wide = jnp.promote_types(logits.dtype, jnp.float32)
        peak = lax.stop_gradient(logits).max(-1, initial=-jnp.inf).astype(wide)
        # A comparison, because a gather's gradient is a scatter.
        is_label = lax.broadcasted_iota(jnp.int32, logits.shape, labels.ndim) == labels[..., None]
        picked = jnp.where(is_label, logits, 0).sum(-1, dtype=wide)
        losses = jnp.log(shifted_sum(logits, peak)) + (peak - picked)
        return (losses * jnp.where(is_label.any(-1), 1, jnp.nan).astype(wide),)


def _counted(labels: jax.Array, shape: tuple[int, ...], ignore_index: int | None) -> jax.Array:
    """Which labels count."""
    if labels.shape != shape or not jnp.issubdtype(labels.dtype, jnp.integer):
        raise ValueError(
            f"labels must be integers, one for each token, of shape {list(shape)}; "
            f"got {labels.dtype}{list(labels.shape)}."
        )
    limits = jnp.iinfo(labels.dtype)
    if ignore_index is None or not limits.min <= ignore_index <= limits.max:  # −100 would wrap to byte 156
        return jnp.ones_like(labels, bool)
    return labels != ignore_index


@functools.partial(jax.jit, static_argnames=("ignore_index", "reduction"))
def cross_entropy(
    logits: Float[Array, "*tokens vocab"],
    labels: Integer[Array, "*tokens"],
    *,
    ignore_index: int | None = IGNORE_INDEX,
    weights: Float[Array, "*tokens"] | None = None,
    reduction: Reduction = "mean",
) -> Float[Array, "..."]:
    """`linear_cross_entropy`, from logits that are already made."""
    if reduction not in (reductions := get_args(Reduction.__value__)):
        raise ValueError(f"reduction must be one of {', '.join(map(repr, reductions))}; got {reduction!r}.")
    counted = _counted(labels, logits.shape[:-1], ignore_index)
    if weights is not None and weights.shape != labels.shape:
        raise ValueError(
            f"weights must be one for each token, of shape {list(labels.shape)}; got {list(weights.shape)}."
        )

    (losses,) = apply(CrossEntropy(), logits, jnp.where(counted, labels, 0))
    weights = jnp.where(counted, 1 if weights is None else weights, 0)
    weights = weights.astype(jnp.result_type(losses, weights))
    losses = jnp.where(counted, losses, 0) * weights
    if reduction == "none":
        return losses
    total = weights.sum() if reduction == "mean" else 1
    return losses.sum() / jnp.where(total == 0, 1, total)


@functools.partial(jax.jit, static_argnames=("ignore_index", "reduction"))
def linear_cross_entropy(
    x: Float[Array, "*tokens d"],
    table: Float[Array, "vocab d"],
    labels: Integer[Array, "*tokens"],
    *,
    ignore_index: int | None = IGNORE_INDEX,
    weights: Float[Array, "*tokens"] | None = None,
    reduction: Reduction = "mean",
) -> Float[Array, "..."]:
    """The cross-entropy of the logits `x @ table.T` against `labels`, in nats and in at least float32.

    The logits are held in memory, in the inputs' dtype. A label outside the vocabulary gives NaN.

    >>> loss = linear_cross_entropy(jnp.zeros((2, 8)), jnp.ones((4, 8)), jnp.array([3, -100]))
    >>> print(f"{loss:.3f}")  # ln 4
    1.386

    Args:
      ignore_index: a token with this label has loss 0 and no gradient, even if its row of `x` is NaN.
      weights: multiplies each token's loss. (PyTorch's `weight` is per class.)
      reduction: `"mean"` divides the sum by the weights of the tokens not ignored, and is 0 if there are
        none. `"sum"` does not divide, and `"none"` gives each token's weighted loss.
    """
    if x.ndim == 0 or table.ndim != 2 or x.shape[-1] != table.shape[1]:
        raise ValueError(
            f"x must be [..., d] and table [vocab, d]; got {list(x.shape)} and {list(table.shape)}. "
            "Transpose a table that is [d, vocab]."
        )
    x = jnp.where(_counted(labels, x.shape[:-1], ignore_index)[..., None], x, 0)
    logits = matmul(x, table, transpose_b=True)
    return cross_entropy(logits, labels, ignore_index=ignore_index, weights=weights, reduction=reduction)
