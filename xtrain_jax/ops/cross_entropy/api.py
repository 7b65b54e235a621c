"""The loss of a language model's head, without its tokens × vocabulary logits."""

import functools
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Integer

from xtrain_jax.dispatch import precision as precisions
from xtrain_jax.dispatch.checks import FLOATS, as_floats
from xtrain_jax.dispatch.op import Arrays, ShardingRule
from xtrain_jax.dispatch.primitive import apply
from xtrain_jax.dispatch.sharding import indices_along, on_shards, spec_of
from xtrain_jax.ops.cross_entropy.chunked import Scores, Total, token_losses
from xtrain_jax.ops.cross_entropy.reference import HeadOptions
from xtrain_jax.weights.fp8 import RoundedMatrix, for_gemm, is_rounded, without_codes
from xtrain_jax.weights.quantized import QuantizedArray

type Reduction = Literal["mean", "sum", "none"]

IGNORE_INDEX = -100


def _splits_vocabulary(options: HeadOptions, x: jax.Array, table: jax.Array) -> bool:
    """Whether Explicit mesh axes split the vocabulary, and none of them splits the tokens too."""
    split, _ = options.table_axes(*spec_of(table))
    taken = jax.tree.leaves(spec_of(x)[:-1])
    return bool(split) and set(jax.tree.leaves(split)).isdisjoint(taken)


def _scores(options: HeadOptions, x: jax.Array, table: jax.Array, labels: jax.Array) -> Arrays:
    """`Scores`. Where the vocabulary is split each device scores its own classes, and no table moves."""
    if not _splits_vocabulary(options, x, table):
        return apply(Scores(options), x, table, labels)

    def on_one_device(x: jax.Array, table: jax.Array, labels: jax.Array, classes: jax.Array) -> Arrays:
        return tuple(score[..., None] for score in apply(Scores(options), x, table, labels - classes[0]))

    tokens, classes = tuple(range(labels.ndim)), indices_along(table, int(options.transposed), labels.dtype)
    inputs = [(*tokens, None), options.table_axes("vocab", None), tokens, ("vocab",)]
    rule = ShardingRule(inputs, [(*tokens, "vocab")] * 2)
    relative_lse, target_logit = on_shards(on_one_device, lambda: rule, (x, table, labels, classes))
    shifts = target_logit - target_logit.sum(-1, keepdims=True)  # 0 on the device that has the label
    return jax.nn.logsumexp(relative_lse + shifts, -1), target_logit.sum(-1)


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


def _check(
    options: HeadOptions, x: jax.Array, table: jax.Array | QuantizedArray, reduction: Reduction
) -> None:
    shown = "[{}, {}]".format(*options.table_axes("vocab", "d"))
    if x.ndim == 0 or len(table.shape) != 2 or x.shape[-1] != options.table_axes(*table.shape)[1]:
        raise ValueError(
            f"x must be [..., d] and table {shown}; got {list(x.shape)} and {list(table.shape)}. "
            "Pass transpose_table=True for a table that is [d, vocab], and only then."
        )
    if not options.table_axes(*table.shape)[0]:
        raise ValueError(f"table, {shown}, must have at least one class; got {list(table.shape)}.")
    if reduction not in (reductions := get_args(Reduction.__value__)):
        raise ValueError(f"reduction must be one of {', '.join(map(repr, reductions))}; got {reduction!r}.")
    if (chunk := options.chunk_tokens) is not None and (not isinstance(chunk, int) or chunk < 1):
        raise ValueError(f"chunk_tokens must be a positive int, or None to have it chosen; got {chunk!r}.")


def _as_floats(x: jax.Array, table: jax.Array | QuantizedArray) -> Arrays:
    if isinstance(table, QuantizedArray):  # once, for every chunk and both GEMMs
        return _as_floats(x, table.dequantize(x.dtype if x.dtype in FLOATS else jnp.float32))
    if jnp.result_type(x, table) not in FLOATS:
        return x.astype(jnp.float32), table.astype(jnp.float32)
    return as_floats(x, table)


@functools.partial(jax.jit, static_argnums=range(4))
def _loss(
    options: HeadOptions,
    ignore_index: int | None,
    reduction: Reduction,
    z_loss: float,
    x: jax.Array,
    given: Any,
    labels: jax.Array,
    weights: Any,
) -> jax.Array:
    table = without_codes(given)
    _check(options, x, table, reduction)
    counted = _counted(labels, x.shape[:-1], ignore_index)
    if weights is not None and weights.shape != labels.shape:
        raise ValueError(
            f"weights must be one for each token, of shape {list(labels.shape)}; got {list(weights.shape)}."
        )
    x, table = _as_floats(x, table)
    x = jnp.where(counted[..., None], x, 0)

    weights = jnp.where(counted, 1 if weights is None else weights, 0)
    weights = weights.astype(functools.reduce(jnp.promote_types, (x.dtype, table.dtype, weights.dtype, "f")))
    if reduction == "mean":
        weights /= jnp.where(weights.sum() == 0, 1, weights.sum())
    last = min(options.table_axes(*table.shape)[0] - 1, jnp.iinfo(labels.dtype).max)
    is_class = (labels >= 0) & (labels <= last)
    weights *= jnp.where(counted & ~is_class, jnp.nan, 1).astype(weights.dtype)
    labels = jnp.where(is_class, labels, 0).astype(jnp.int32)

    if reduction != "none" and not _splits_vocabulary(options, x, table):
        matrix: Any = given.astype(table.dtype) if is_rounded(given) else table
        return apply(Total(options, z_loss), x, matrix, labels, weights)[0].sum()
    losses = token_losses(*_scores(options, x, table, labels), z_loss=z_loss).astype(weights.dtype)
    losses = jnp.where(counted, losses, 0) * weights  # An ignored token's cotangent may be NaN too.
    return losses if reduction == "none" else losses.sum()


def linear_cross_entropy(
    x: Float[Array, "*tokens d"],
    table: Float[Array, "_ _"] | QuantizedArray | RoundedMatrix,
    labels: Integer[Array, "*tokens"],
    *,
    ignore_index: int | None = IGNORE_INDEX,
    weights: Float[Array, "*tokens"] | None = None,
    reduction: Reduction = "mean",
    z_loss: float = 0.0,
    transpose_table: bool = False,
    chunk_tokens: int | None = None,
    fp8: bool = False,
) -> Float[Array, "..."]:
    """The cross-entropy of the logits `x @ table.T` against `labels`, in nats and in at least float32.

    A token's loss is `lse − logits[label] + z_loss · lse²`, where `lse` is `logsumexp(logits)`. Logits are
    computed in at least float32, for one chunk of tokens at a time. A label outside the vocabulary gives NaN.

    >>> loss = linear_cross_entropy(jnp.zeros((2, 8)), jnp.ones((4, 8)), jnp.array([3, -100]))
    >>> print(f"{loss:.3f}")  # ln 4
    1.386

    Args:
      table: `[vocab, d]`. It may come from `quantize`.
      ignore_index: a token with this label has loss 0 and no gradient, even if its row of `x` is NaN.
      weights: multiplies each token's loss. (PyTorch's `weight` is per class.)
      reduction: `"mean"` divides the sum by the weights of the tokens not ignored, and is 0 if there are
        none. `"sum"` does not divide, and `"none"` gives each token's weighted loss. With gradients the
        first two cost three GEMMs, and `"none"` four.
      transpose_table: the table is `[d, vocab]`, and the logits `x @ table`. Neither layout is copied.
      chunk_tokens: the most tokens in a chunk, on each device. Fewer save memory and cost time.
      fp8: rounds the operands of all three GEMMs to 8 bits.
    """
    options = HeadOptions(transpose_table, chunk_tokens, precisions.resolve(None), fp8)
    return _loss(options, ignore_index, reduction, z_loss, x, for_gemm(table, fp8), labels, weights)
