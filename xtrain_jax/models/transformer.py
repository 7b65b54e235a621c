"""The decoder as pure functions: the embedding, the layers that its config describes, and the head.

It computes in the dtype of the weights that it is given.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Self, cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Integer, PRNGKeyArray

from pallas_kernels.formulas.dtypes import accumulation_dtype
from xtrain_jax.dispatch import routing
from xtrain_jax.dispatch.sharding import mesh_of
from xtrain_jax.models import tensor_parallel
from xtrain_jax.models.config import MixerConfig, ModelConfig, checked_ids
from xtrain_jax.models.context_parallel import split_attention
from xtrain_jax.models.dropout import dropped, folded, row_keys
from xtrain_jax.models.experts import Routing, aux_loss_gradient
from xtrain_jax.models.layer import AttentionContext, normed, run_layer
from xtrain_jax.models.mesh_axes import (
    CONTEXT,
    EXPERT,
    TENSOR,
    axis_size,
    context_share,
    own_tokens,
    tensor_share,
)
from xtrain_jax.models.params import Params, check_params
from xtrain_jax.models.recompute import Recompute, recomputed
from xtrain_jax.models.recurrent import Scan
from xtrain_jax.ops.cross_entropy.api import IGNORE_INDEX, Reduction, linear_cross_entropy
from xtrain_jax.ops.embedding.api import embed, tied_embed
from xtrain_jax.ops.layers.linear import linear
from xtrain_jax.ops.layers.stream import Stream
from xtrain_jax.ops.matmul import matmul
from xtrain_jax.weights.fp8 import codes_as_leaves, without_codes
from xtrain_jax.weights.protocol import is_weight


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Documents:
    """Each token sees those before it in its own document, from whose start its position counts.

    `segment_ids` are of whole rows, even where the context axis gives this device a piece of each.
    """

    segment_ids: Integer[Array, "*batch seq"] | None

    def positions(self, seq: int) -> jax.Array:
        if (ids := self.segment_ids) is None:
            return context_share(jnp.arange(seq * axis_size(CONTEXT)))
        places = jnp.broadcast_to(jnp.arange(ids.shape[-1]), ids.shape)
        starts = jnp.where(ids != jnp.roll(ids, 1, axis=-1), places, 0)
        return context_share(places - lax.cummax(starts, axis=ids.ndim - 1))

    def attend(self, mixer: MixerConfig, *qkv: jax.Array, **options: Any) -> tuple[jax.Array, Self]:
        out = split_attention(mixer, *qkv, segment_ids=self.segment_ids, window=mixer.window, **options)
        return out, self

    def recur(self, scan: Scan) -> tuple[jax.Array, Self]:
        return scan(None, segment_ids=self.segment_ids, lengths=None)[0], self


def input_embeddings(
    config: ModelConfig,
    params: Params,
    tokens: jax.Array,
    context: AttentionContext,
    rows: jax.Array | None = None,
) -> jax.Array:
    """What the first layer reads. `rows` are as for `run_layers`."""
    tokens = context_share(tokens)
    x = tensor_parallel.embedded(config, params.embedding, tokens) if rows is None else rows
    if config.embedding_scale != 1:
        x *= float(config.embedding_scale)
    if params.positions is not None:
        positions = tensor_share(context.positions(tokens.shape[-1]))
        x += jnp.broadcast_to(embed(params.positions, positions), x.shape)
    return x


def _check_tokens(tokens: jax.Array) -> None:
    if tokens.ndim == 0 or not jnp.issubdtype(tokens.dtype, jnp.integer):
        raise ValueError(
            f"tokens must be integers of shape [batch, seq]; got {tokens.dtype}{list(tokens.shape)}."
        )


def run_layers[C: AttentionContext](
    config: ModelConfig,
    params: Params,
    tokens: jax.Array,
    contexts: Sequence[C],
    recompute: bool | Recompute,
    fp8: bool,
    key: PRNGKeyArray | None = None,
    rows: jax.Array | None = None,
) -> tuple[jax.Array, list[C], list[Routing]]:
    """Given a context for each layer: the hidden states, those contexts afterwards, and the routings.

    `rows` are the tokens' in the embedding, if the caller has read them.
    """
    _check_tokens(tokens)
    plain = without_codes(params)
    if axis_size(TENSOR) == axis_size(EXPERT) == 1:  # Under these, a device has pieces of the weights.
        check_params(config, plain)
    keys, x = row_keys(key, tokens.shape[:-1]), input_embeddings(config, plain, tokens, contexts[0], rows)
    stream = tuple(Stream.of(dropped(x, config.embedding_dropout, folded(keys, config.layers))))
    kept, routings = [], []
    run = recomputed(run_layer, recompute)
    for i, (layer, context) in enumerate(zip(codes_as_leaves(params.layers), contexts, strict=True)):
        stream, context, chosen = run(
            config, config.mixer_of(i), fp8, layer, stream, context, folded(keys, i)
        )
        kept.append(context)
        routings += [] if chosen is None else [chosen]
    return normed(config, stream[0], params.final_norm, params.final_norm_bias), kept, routings


def _documents(config: ModelConfig, tokens: jax.Array, segment_ids: jax.Array | None) -> list[Documents]:
    if segment_ids is not None and segment_ids.shape != tokens.shape:
        raise ValueError(
            f"segment_ids must be one for each token, of shape {list(tokens.shape)}; "
            f"got {list(segment_ids.shape)}."
        )
    if config.learnt_positions and segment_ids is None and tokens.shape[-1:] > (config.context,):
        raise ValueError(
            f"tokens must be at most {config.context} long, as many positions as the model has learnt; "
            f"got {tokens.shape[-1]}. Split them."
        )
    return [Documents(segment_ids)] * config.layers


def hidden_states(
    config: ModelConfig,
    params: Params,
    tokens: Integer[Array, "*batch seq"],
    *,
    segment_ids: Integer[Array, "*batch seq"] | None = None,
    recompute: bool | Recompute = False,
    fp8: bool = False,
    key: PRNGKeyArray | None = None,
) -> Float[Array, "*batch seq width"]:
    """What the head reads: each token's vector after the final norm.

    Args:
      segment_ids: for documents packed into one row, an id for each that no other in the row has.
        Each document then gets what it would get alone.
      recompute: the backward pass runs each layer again, and so keeps only the stream between layers.
        A `Recompute` saves yet more memory.
      fp8: rounds the operands of the layers' GEMMs to 8 bits, but for attention's and the experts'.
      key: applies the config's dropout, as in training. It is one random key, or one for each row.
    """
    return run_layers(config, params, tokens, _documents(config, tokens, segment_ids), recompute, fp8, key)[0]


def _capped(config: ModelConfig, logits: jax.Array) -> jax.Array:
    if (cap := config.logit_cap) is None:
        return logits
    return (cap * jnp.tanh(logits.astype(accumulation_dtype(logits.dtype)) / cap)).astype(logits.dtype)


def head_of(params: Params) -> tuple[Any, bool]:
    """The head's table, and whether it is `[width, vocab]`, as one that is no plain array is."""
    head = params.embedding if params.head is None else params.head
    return head, is_weight(without_codes(head))


def _tied_rows(params: Params, tokens: jax.Array) -> tuple[jax.Array | None, Params]:
    """The tokens' rows, and weights for the head, such that a tied table's gradient is made in one buffer."""
    _check_tokens(tokens)
    (table, *codes), structure = jax.tree.flatten(params.embedding)
    if params.head is not None or routing.on_cpu() or not mesh_of([table, tokens]).empty:
        return None, params
    rows, table = tied_embed(table, tokens)
    return rows, dataclasses.replace(params, embedding=structure.unflatten([table, *codes]))


def head_logits(
    config: ModelConfig, params: Params, x: jax.Array, dtype: DTypeLike | None = None
) -> jax.Array:
    """From hidden states to logits, by default in the same dtype."""
    head, transposed = without_codes(head_of(params))
    return _capped(config, matmul(x, head, transpose_b=not transposed, preferred_element_type=dtype))


def _jitted[**P](function: Callable[P, Array]) -> Callable[P, Array]:
    """`jax.jit` that first checks ids which are on the host, and that lets the weights' fp8 codes through."""
    static = {"config", "reduction", "recompute", "balanced", "fp8"}
    jitted = jax.jit(function, static_argnames=static & inspect.signature(function).parameters.keys())

    def call(config: ModelConfig, params: Params, tokens: Any, *args: Any, **options: Any) -> Array:
        if not isinstance(tokens, jax.Array):
            tokens = jnp.asarray(checked_ids("tokens", tokens, config.vocab_size))
        return jitted(config, codes_as_leaves(params), tokens, *args, **options)

    return cast(Any, functools.wraps(function)(call))


@_jitted
def forward(
    config: ModelConfig,
    params: Params,
    tokens: Integer[Array, "*batch seq"],
    *,
    segment_ids: Integer[Array, "*batch seq"] | None = None,
    fp8: bool = False,
) -> Float[Array, "*batch seq vocab_size"]:
    """The logits of the token after each of `tokens`. `segment_ids` and `fp8` are as for `loss`.

    Ids on the host are checked against the vocabulary. In a JAX array, one that is too large gives NaN.
    """
    x = hidden_states(config, params, tokens, segment_ids=segment_ids, fp8=fp8)
    if not fp8:
        return head_logits(config, params, x)
    head, transposed = without_codes(head_of(params))
    return _capped(config, linear(x, head if transposed else jnp.asarray(head).T, fp8=True))


@_jitted
def loss(
    config: ModelConfig,
    params: Params,
    tokens: Integer[Array, "*batch seq"],
    labels: Integer[Array, "*batch seq"],
    *,
    segment_ids: Integer[Array, "*batch seq"] | None = None,
    reduction: Reduction = "mean",
    recompute: bool | Recompute = False,
    balanced: bool = False,
    fp8: bool = False,
    key: PRNGKeyArray | None = None,
) -> Float[Array, "..."]:
    """The cross-entropy of `labels`, each the token after its place in `tokens`, or −100 to skip it.

    With `balanced`, the gradient is that of this plus the experts' load-balancing loss. The value stays.
    `fp8` is as for `hidden_states`, and applies to the head too. Dropout needs a `key`, as it does there.
    """
    contexts, (rows, params) = _documents(config, tokens, segment_ids), _tied_rows(params, tokens)
    x, _, routings = run_layers(config, params, tokens, contexts, recompute, fp8, key, rows)
    head, transposed = head_of(params)
    options: Any = dict(soft_cap=config.logit_cap, fp8=fp8)
    if tensor_parallel.splits_vocabulary(config, axis_size(TENSOR)):
        assert reduction == "sum", "Only a training step splits the model."
        total = tensor_parallel.summed_cross_entropy(x, cast(Array, head), context_share(labels), **options)
    else:
        options |= dict(transpose_table=transposed, reduction=reduction)
        total = linear_cross_entropy(x, head, own_tokens(labels), **options)
    if balanced and config.experts and routings:
        total += aux_loss_gradient(config.experts, routings, labels, reduction)
    return total


@_jitted
def log_probs(
    config: ModelConfig,
    params: Params,
    tokens: Integer[Array, "*batch seq"],
    *,
    segment_ids: Integer[Array, "*batch seq"] | None = None,
    recompute: bool | Recompute = False,
    fp8: bool = False,
) -> Float[Array, "*batch seq-1"]:
    """The log-probability of each token after the first, in at least float32, with no logits held.

    Padding at the end of a row changes nothing before it. With `segment_ids`, the first token of each
    document gets 0. The options are `loss`'s.
    """
    _check_tokens(tokens)
    is_first = _documents(config, tokens, segment_ids)[0].positions(tokens.shape[-1]) == 0
    labels = jnp.where(jnp.broadcast_to(is_first, tokens.shape), IGNORE_INDEX, tokens.astype(jnp.int32))
    options: Any = dict(segment_ids=segment_ids, reduction="none", recompute=recompute, fp8=fp8)
    return -loss(config, params, tokens, jnp.roll(labels, -1, axis=-1), **options)[..., :-1]
