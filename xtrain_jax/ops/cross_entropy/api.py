"""Losses on a language model's head, without its tokens × vocabulary logits."""

import functools
import math
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Integer

from pallas_kernels.cross_entropy.logits import LogitTransform
from pallas_kernels.formulas.dtypes import accumulation_dtype
from xtrain_jax.dispatch import precision as precisions
from xtrain_jax.dispatch.checks import FLOATS, as_floats, check_real, constant
from xtrain_jax.dispatch.op import Arrays
from xtrain_jax.ops.cross_entropy.divergence import Pair, divergences
from xtrain_jax.ops.cross_entropy.losses import head_losses
from xtrain_jax.ops.cross_entropy.reference import HeadOptions
from xtrain_jax.ops.cross_entropy.terms import LossCoefficients
from xtrain_jax.weights.fp8 import RoundedMatrix, for_gemm, is_rounded, without_codes
from xtrain_jax.weights.quantized import QuantizedArray

type Reduction = Literal["mean", "sum", "none"]

IGNORE_INDEX = -100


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


def _classes(options: HeadOptions, x: jax.Array, table: jax.Array | QuantizedArray, prefix: str = "") -> int:
    """The size of the vocabulary, after checking the shapes. `prefix` begins the arguments' names."""
    shown = "[{}, {}]".format(*options.table_axes("vocab", "d"))
    if x.ndim == 0 or len(table.shape) != 2 or x.shape[-1] != options.table_axes(*table.shape)[1]:
        raise ValueError(
            f"{prefix}x must be [..., d] and {prefix}table {shown}; "
            f"got {list(x.shape)} and {list(table.shape)}. "
            f"Pass transpose_{prefix}table=True for a table that is [d, vocab], and only then."
        )
    if not (vocab := options.table_axes(*table.shape)[0]):
        raise ValueError(f"{prefix}table, {shown}, must have at least one class; got {list(table.shape)}.")
    return vocab


def _check(
    options: HeadOptions, x: jax.Array, table: Any, bias: Any, weights: Any, reduction: Reduction
) -> None:
    vocab = _classes(options, x, table)
    if weights is not None and weights.shape != x.shape[:-1]:
        raise ValueError(
            f"weights must be one for each token, of shape {list(x.shape[:-1])}; got {list(weights.shape)}."
        )
    if bias is not None:
        check_real("bias", bias)
        if bias.shape != (vocab,):
            raise ValueError(f"bias must have shape [vocab] = [{vocab}]; got {list(bias.shape)}.")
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


def _shares(weights: jax.Array, reduction: Reduction, *operands: jax.Array) -> jax.Array:
    """What multiplies each token's loss, in the dtype of the result."""
    weights = weights.astype(accumulation_dtype(*(x.dtype for x in (*operands, weights))))
    return weights / jnp.where(weights.sum() == 0, 1, weights.sum()) if reduction == "mean" else weights


def _transform(scale: float, cap: float | None, name: str = "soft_cap") -> LogitTransform:
    if cap is not None and not 0 < (cap := constant(name, cap)) < math.inf:
        raise ValueError(f"{name} must be positive and finite, or None for no cap; got {cap}.")
    return LogitTransform(float(scale), cap)


def weighted_losses(
    x: jax.Array,
    table: jax.Array,
    labels: jax.Array,
    coefficients: LossCoefficients,
    *,
    summed: bool,
    transposed: bool = False,
    bias: jax.Array | None = None,
    soft_cap: float | None = None,
    logit_scale: float = 1.0,
) -> jax.Array:
    """Each token's terms times their `coefficients`, or if `summed` the total, in at least float32.

    The logits are `logit_scale · x @ table.T + bias`, under the `soft_cap`. Labels are int32 and in range,
    and no token is ignored: a NaN in `x` spreads even where its coefficients are 0.
    """
    options = HeadOptions(
        transposed, None, precisions.resolve(None), False, _transform(logit_scale, soft_cap)
    )
    return head_losses(options, summed, *_as_floats(x, table), bias, labels, coefficients)


@functools.partial(jax.jit, static_argnums=range(5))
def _loss(
    options: HeadOptions,
    ignore_index: int | None,
    reduction: Reduction,
    z_loss: float,
    smoothing: float,
    x: jax.Array,
    given: Any,
    bias: jax.Array | None,
    labels: jax.Array,
    weights: Any,
) -> jax.Array:
    table = without_codes(given)
    _check(options, x, table, bias, weights, reduction)
    counted = _counted(labels, x.shape[:-1], ignore_index)
    x, table = _as_floats(x, table)
    x = jnp.where(counted[..., None], x, 0)

    weights = _shares(jnp.where(counted, 1 if weights is None else weights, 0), reduction, x, table)
    last = min(options.table_axes(*table.shape)[0] - 1, jnp.iinfo(labels.dtype).max)
    is_class = (labels >= 0) & (labels <= last)
    weights *= jnp.where(counted & ~is_class, jnp.nan, 1).astype(weights.dtype)
    # The kernels run a GEMM twice for a label whose logit is far below the others, as a padded class's is.
    stand_in = 0 if bias is None else bias.argmax().astype(jnp.int32)
    labels = jnp.where(is_class, labels.astype(jnp.int32), stand_in)

    shares = smoothing, -smoothing, z_loss
    coefficients = LossCoefficients(weights, *(share * weights if share else None for share in shares))
    matrix = given.astype(table.dtype) if is_rounded(given) else table
    losses = head_losses(options, reduction != "none", x, matrix, bias, labels, coefficients)
    return jnp.where(counted, losses, 0) if reduction == "none" else losses  # Its cotangent may be NaN too.


def linear_cross_entropy(
    x: Float[Array, "*tokens d"],
    table: Float[Array, "_ _"] | QuantizedArray | RoundedMatrix,
    labels: Integer[Array, "*tokens"],
    *,
    bias: Float[Array, "vocab"] | None = None,
    soft_cap: float | None = None,
    label_smoothing: float = 0.0,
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
      bias: added to the logits. It may be −∞ for a class that is padding.
      soft_cap: a logit, with its bias, becomes `soft_cap · tanh(logit / soft_cap)`.
      label_smoothing: the share of a label that is spread evenly over all classes, as in optax and PyTorch.
      ignore_index: a token with this label has loss 0 and no gradient, even if its row of `x` is NaN.
      weights: multiplies each token's loss. (PyTorch's `weight` is per class.)
      reduction: `"mean"` divides the sum by the weights of the tokens not ignored, and is 0 if there are
        none. `"sum"` does not divide, and `"none"` gives each token's weighted loss. With gradients the
        first two cost three GEMMs, and `"none"` four.
      transpose_table: the table is `[d, vocab]`, and the logits `x @ table`. Neither layout is copied.
      chunk_tokens: the most tokens in a chunk, on each device. Fewer save memory and cost time.
      fp8: rounds the operands of all three GEMMs to 8 bits.
    """
    if not 0 <= (smoothing := constant("label_smoothing", label_smoothing)) <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1; got {smoothing}.")
    options = HeadOptions(
        transpose_table, chunk_tokens, precisions.resolve(None), fp8, _transform(1, soft_cap)
    )
    return _loss(
        options, ignore_index, reduction, z_loss, smoothing, x, for_gemm(table, fp8), bias, labels, weights
    )


@functools.partial(jax.jit, static_argnums=(0, 1))
def _divergence(
    options: Pair[HeadOptions], reduction: Reduction, student: Pair[Any], teacher: Pair[Any], weights: Any
) -> jax.Array:
    _check(options[0], *student, None, weights, reduction)
    if student[0].shape[:-1] != teacher[0].shape[:-1]:
        raise ValueError(
            f"teacher_x must have the tokens of x; got {list(teacher[0].shape)} for {list(student[0].shape)}."
        )
    if _classes(options[1], *teacher, "teacher_") != (vocab := _classes(options[0], *student)):
        raise ValueError(
            f"teacher_table must have the {vocab} classes of table; got {list(teacher[1].shape)}. "
            "Use models that share a tokenizer."
        )
    (x, table), (teacher_x, teacher_table) = _as_floats(*student), _as_floats(*teacher)
    counted = jnp.ones_like(x.sum(-1), bool) if weights is None else weights != 0
    x, teacher_x = (jnp.where(counted[..., None], y, 0) for y in (x, teacher_x))
    args = x, table, teacher_x, teacher_table
    shares = _shares(jnp.where(counted, 1 if weights is None else weights, 0), reduction, *args)
    found = divergences(options, reduction != "none", args, shares)
    return jnp.where(counted, found, 0) if reduction == "none" else found  # Its cotangent may be NaN too.


def linear_kl_divergence(
    x: Float[Array, "*tokens d"],
    table: Float[Array, "_ _"] | QuantizedArray | RoundedMatrix,
    teacher_x: Float[Array, "*tokens teacher_d"],
    teacher_table: Float[Array, "_ _"] | QuantizedArray | RoundedMatrix,
    *,
    temperature: float = 1.0,
    weights: Float[Array, "*tokens"] | None = None,
    reduction: Reduction = "mean",
    soft_cap: float | None = None,
    teacher_soft_cap: float | None = None,
    transpose_table: bool = False,
    transpose_teacher_table: bool = False,
    chunk_tokens: int | None = None,
) -> Float[Array, "..."]:
    """KL(teacher ‖ student) of two heads over the same classes, in nats and in at least float32.

    A token's divergence is `Σ p · log(p / q)`, where `q` is `softmax(x @ table.T / temperature)` and `p` is
    the teacher's. There is no factor of `temperature²`. Logits are computed for one chunk of tokens at a
    time. The teacher's arguments have gradients too, which cost nothing unless they are asked for.

    >>> teacher = jnp.ones((2, 1)), jnp.array([[0.0], [99.0]])  # sure of the second class
    >>> print(f"{linear_kl_divergence(jnp.zeros((2, 8)), jnp.ones((2, 8)), *teacher):.3f}")  # ln 2
    0.693

    Args:
      weights: multiplies each token's divergence. A token of weight 0 has no gradient, and may be NaN.
      soft_cap, teacher_soft_cap: apply before the temperature.
      reduction, transpose_table, transpose_teacher_table, chunk_tokens: as for `linear_cross_entropy`.
    """
    if not 0 < (temperature := constant("temperature", temperature)) < math.inf:
        raise ValueError(f"temperature must be positive and finite; got {temperature}.")

    def head(transposed: bool, name: str, given: float | None) -> HeadOptions:
        scale, cap = _transform(1 / temperature, given, name)
        transform = LogitTransform(scale, cap and cap * scale)
        return HeadOptions(transposed, chunk_tokens, precisions.resolve(None), transform=transform)

    options = (
        head(transpose_table, "soft_cap", soft_cap),
        head(transpose_teacher_table, "teacher_soft_cap", teacher_soft_cap),
    )
    return _divergence(options, reduction, *without_codes(((x, table), (teacher_x, teacher_table))), weights)
