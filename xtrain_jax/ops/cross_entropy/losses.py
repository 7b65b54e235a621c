"""Any linear combination of the terms of a head's loss, by the op that suits its reduction and sharding."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.cross_entropy.logits import LogitTransform
from pallas_kernels.formulas.dtypes import accumulation_dtype
from xtrain_jax.dispatch import precision as precisions
from xtrain_jax.dispatch.op import Arrays, ShardingRule
from xtrain_jax.dispatch.primitive import apply
from xtrain_jax.dispatch.sharding import indices_along, on_shards, spec_of
from xtrain_jax.ops.cross_entropy.chunked import TokenScores, Total, WholeTokenScores
from xtrain_jax.ops.cross_entropy.reference import HeadOptions
from xtrain_jax.ops.cross_entropy.terms import LossCoefficients, terms, token_losses
from xtrain_jax.weights.fp8 import without_codes

LOWEST_BIAS = -1e30  # It stands for −∞, so that the scores stay finite and a coefficient of 0 gives 0.


def splits_vocabulary(options: HeadOptions, x: jax.Array, table: jax.Array) -> bool:
    """Whether Explicit mesh axes split the vocabulary, and none of them splits the tokens too."""
    split, _ = options.table_axes(*spec_of(table))
    taken = jax.tree.leaves(spec_of(x)[:-1])
    return bool(split) and set(jax.tree.leaves(split)).isdisjoint(taken)


def _joined(relative_lse: jax.Array, target_logit: jax.Array, *means: jax.Array) -> Arrays:
    """The scores of a vocabulary, from those of its parts along the last axis."""
    shifts = target_logit - target_logit.sum(-1, keepdims=True)  # 0 on the device that has the label
    return jax.nn.logsumexp(relative_lse + shifts, -1), target_logit.sum(-1), *(y.mean(-1) for y in means)


def _scores(options: HeadOptions, x: jax.Array, table: jax.Array, bias: Any, labels: jax.Array) -> Arrays:
    """`TokenScores`. Where the vocabulary is split each device scores its own classes, and no table moves."""
    if not splits_vocabulary(options, x, table):
        return apply(WholeTokenScores(options), x, table, bias, labels)

    def on_one_device(x: jax.Array, table: Any, bias: Any, labels: jax.Array, classes: jax.Array) -> Arrays:
        return tuple(y[..., None] for y in apply(TokenScores(options), x, table, bias, labels - classes[0]))

    tokens, classes = tuple(range(labels.ndim)), indices_along(table, int(options.transposed), labels.dtype)
    head = [options.table_axes("vocab", None), *[("vocab",)] * (bias is not None)]
    outputs = [(*tokens, "vocab")] * (2 + options.with_mean)
    rule = ShardingRule([(*tokens, None), *head, tokens, ("vocab",)], outputs)
    return _joined(*on_shards(on_one_device, lambda: rule, (x, table, bias, labels, classes)))


def losses_over_axis(
    axis: str, x: jax.Array, table: jax.Array, labels: jax.Array, *, soft_cap: float | None, fp8: bool
) -> jax.Array:
    """Each token's cross-entropy inside a `shard_map`, whose `axis` splits the rows of `table`."""
    options = HeadOptions(False, None, precisions.resolve(None), fp8, LogitTransform(1.0, soft_cap))
    scores = apply(TokenScores(options), x, table, None, labels - lax.axis_index(axis) * len(table))
    return terms(_joined(*lax.all_gather(scores, axis, axis=labels.ndim)))[0]


def _uncapped_mean(options: HeadOptions, x: jax.Array, table: jax.Array, bias: jax.Array | None) -> jax.Array:
    """Each token's mean logit, which with no cap is its logit for the mean class, and so takes no GEMM."""

    def dot(x: jax.Array, row: jax.Array) -> Arrays:
        return ((x.astype(row.dtype) * jnp.broadcast_to(row, x.shape)).sum(-1),)

    row = table.astype(accumulation_dtype(x.dtype, table.dtype)).mean(int(options.transposed))
    tokens = tuple(range(x.ndim - 1))
    (products,) = on_shards(dot, lambda: ShardingRule([(*tokens, None), (None,)], [tokens]), (x, row))
    return options.transform.logits(products, None if bias is None else bias.mean())


@functools.partial(jax.jit, static_argnums=(0, 1))
def head_losses(
    options: HeadOptions,
    summed: bool,
    x: jax.Array,
    matrix: Any,
    bias: jax.Array | None,
    labels: jax.Array,
    coefficients: LossCoefficients,
) -> jax.Array:
    """Each token's loss, or if `summed` their total. `matrix` is the table, perhaps with its fp8 codes."""
    table = without_codes(matrix)
    scores_dtype = accumulation_dtype(x.dtype, table.dtype)
    dtype = jnp.promote_types(scores_dtype, jnp.result_type(*jax.tree.leaves(coefficients)))
    coefficients = jax.tree.map(lambda c: c.astype(dtype), coefficients)
    bias, mean_term = None if bias is None else bias.astype(scores_dtype), None
    if coefficients.mean is not None and options.transform.cap is None:
        mean_term = coefficients.mean * _uncapped_mean(options, x, table, bias).astype(dtype)
        coefficients = coefficients._replace(mean=None)
    options = options._replace(with_mean=coefficients.mean is not None)
    bias = None if bias is None else jnp.where(bias < LOWEST_BIAS, LOWEST_BIAS, bias)

    if summed and not splits_vocabulary(options, x, table):
        (losses,) = apply(Total(options), x, matrix, bias, labels, *coefficients)
    else:
        losses = token_losses(_scores(options, x, table, bias, labels), coefficients)
    reduce = jnp.sum if summed else jnp.asarray
    return reduce(losses) if mean_term is None else reduce(losses) + reduce(mean_term)
