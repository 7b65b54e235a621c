"""A Llama-family transformer as pure functions: grouped-query attention, RoPE, RMSNorm and SwiGLU.

It computes in the dtype of the weights that it is given.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Protocol, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Integer

from xtrain_jax.models.config import ModelConfig, checked_ids
from xtrain_jax.models.params import Layer, Params, check_params
from xtrain_jax.models.weights import is_weight, project
from xtrain_jax.ops.attention import attention
from xtrain_jax.ops.linear_cross_entropy import Reduction, cross_entropy
from xtrain_jax.ops.matmul import matmul
from xtrain_jax.ops.norm import add_rms_norm, rms_norm
from xtrain_jax.ops.rope import rope, rope_qkv
from xtrain_jax.ops.routing import implementation
from xtrain_jax.ops.rows_add import embed
from xtrain_jax.ops.silu_mul import silu_mul


class Mixer(Protocol):
    """What a layer's tokens see: a pytree that attends, and returns itself with what it has kept."""

    def positions(self, seq: int) -> jax.Array: ...

    def attend(self, q: jax.Array, k: jax.Array, v: jax.Array) -> tuple[jax.Array, Self]: ...


def causal_attention(q: jax.Array, k: jax.Array, v: jax.Array, **masks: Any) -> jax.Array:
    with implementation("auto"):  # It has no kernel yet, so "pallas" and "interpret" would refuse it.
        return attention(q, k, v, is_causal=True, **masks)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Documents:
    """Each token sees those before it in its own document, from whose start its position counts."""

    segment_ids: Integer[Array, "*batch seq"] | None

    def positions(self, seq: int) -> jax.Array:
        if (ids := self.segment_ids) is None:
            return jnp.arange(seq)
        places = jnp.broadcast_to(jnp.arange(seq), ids.shape)
        starts = jnp.where(ids != jnp.roll(ids, 1, axis=-1), places, 0)
        return places - lax.cummax(starts, axis=ids.ndim - 1)

    def attend(self, q: jax.Array, k: jax.Array, v: jax.Array) -> tuple[jax.Array, Self]:
        return causal_attention(q, k, v, segment_ids=self.segment_ids), self


def _queries_keys_values(
    config: ModelConfig, layer: Layer, x: jax.Array, mixer: Mixer
) -> tuple[jax.Array, ...]:
    qkv = project(x, layer.qkv, layer.qkv_bias)
    qkv = qkv.reshape(*x.shape[:-1], config.heads + 2 * config.kv_heads, config.head_dim)
    positions, theta = mixer.positions(x.shape[-2]), config.rope_theta
    scaled = config.rope_scaling and config.rope_scaling.frequencies(theta, config.head_dim)
    if layer.q_norm is None or layer.k_norm is None:
        return rope_qkv(qkv, positions, kv_heads=config.kv_heads, theta=theta, frequencies=scaled)

    q, k, v = jnp.split(qkv, [config.heads, config.heads + config.kv_heads], axis=-2)
    q = rope(rms_norm(q, layer.q_norm, eps=config.norm_eps), positions, theta=theta, frequencies=scaled)
    k = rope(rms_norm(k, layer.k_norm, eps=config.norm_eps), positions, theta=theta, frequencies=scaled)
    return q, k, v


@jax.named_scope("attention")
def _self_attention[M: Mixer](config: ModelConfig, layer: Layer, x: jax.Array, mixer: M) -> tuple[Array, M]:
    mixed, mixer = mixer.attend(*_queries_keys_values(config, layer, x, mixer))
    mixed = mixed.reshape(*x.shape[:-1], config.heads * config.head_dim)
    return project(mixed, layer.out, layer.out_bias), mixer


@jax.named_scope("mlp")
def _mlp(layer: Layer, x: jax.Array) -> jax.Array:
    return project(silu_mul(project(x, layer.gate_up, layer.gate_up_bias)), layer.down, layer.down_bias)


@functools.partial(jax.jit, static_argnums=0)
def _layer[M: Mixer](
    config: ModelConfig, layer: Layer, next_norm: jax.Array, x: jax.Array, stream: jax.Array, mixer: M
) -> tuple[jax.Array, jax.Array, M]:
    """From the residual stream and its norm `x` to the next two. Jitted, all layers share one trace.

    Each addition to the stream is fused with the norm that follows it, the last with the next layer's.
    """
    attended, mixer = _self_attention(config, layer, x, mixer)
    x, stream = add_rms_norm(attended, stream, layer.mlp_norm, eps=config.norm_eps)
    x, stream = add_rms_norm(_mlp(layer, x), stream, next_norm, eps=config.norm_eps)
    return x, stream, mixer


def run_layers[M: Mixer](
    config: ModelConfig, params: Params, tokens: jax.Array, mixers: Sequence[M]
) -> tuple[jax.Array, list[M]]:
    """The hidden states of `tokens`, given a mixer for each layer, and those mixers afterwards."""
    if tokens.ndim == 0 or not jnp.issubdtype(tokens.dtype, jnp.integer):
        raise ValueError(
            f"tokens must be integers of shape [batch, seq]; got {tokens.dtype}{list(tokens.shape)}."
        )
    check_params(config, params)
    first_norm, *next_norms = *(layer.attention_norm for layer in params.layers), params.final_norm
    stream = embed(params.embedding, tokens)
    x, kept = rms_norm(stream, first_norm, eps=config.norm_eps), []
    for layer, next_norm, mixer in zip(params.layers, next_norms, mixers, strict=True):
        x, stream, mixer = _layer(config, layer, next_norm, x, stream, mixer)
        kept.append(mixer)
    return x, kept


def hidden_states(
    config: ModelConfig,
    params: Params,
    tokens: Integer[Array, "*batch seq"],
    *,
    segment_ids: Integer[Array, "*batch seq"] | None = None,
) -> Float[Array, "*batch seq width"]:
    """What the head reads: each token's vector after the final norm.

    Args:
      segment_ids: for documents packed into one row, an id for each that no other in the row has.
        Each document then gets what it would get alone.
    """
    if segment_ids is not None and segment_ids.shape != tokens.shape:
        raise ValueError(
            f"segment_ids must be one for each token, of shape {list(tokens.shape)}; "
            f"got {list(segment_ids.shape)}."
        )
    return run_layers(config, params, tokens, [Documents(segment_ids)] * config.layers)[0]


def head_logits(params: Params, x: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
    """From hidden states to logits, by default in the same dtype."""
    head = params.embedding if params.head is None else params.head
    return matmul(x, head, transpose_b=not is_weight(head), preferred_element_type=dtype)


@functools.partial(jax.jit, static_argnums=0)
def _forward(config: ModelConfig, params: Params, tokens: Array, segment_ids: Array | None) -> Array:
    return head_logits(params, hidden_states(config, params, tokens, segment_ids=segment_ids))


def forward(
    config: ModelConfig,
    params: Params,
    tokens: Integer[Array, "*batch seq"],
    *,
    segment_ids: Integer[Array, "*batch seq"] | None = None,
) -> Float[Array, "*batch seq vocab_size"]:
    """The logits of the token after each of `tokens`. `segment_ids` is as for `hidden_states`.

    Ids on the host are checked against the vocabulary. In a JAX array, one that is too large gives NaN.
    """
    if not isinstance(tokens, jax.Array):
        tokens = jnp.asarray(checked_ids("tokens", tokens, config.vocab_size))
    return _forward(config, params, tokens, segment_ids)


def loss(
    config: ModelConfig,
    params: Params,
    tokens: Integer[Array, "*batch seq"],
    labels: Integer[Array, "*batch seq"],
    *,
    segment_ids: Integer[Array, "*batch seq"] | None = None,
    reduction: Reduction = "mean",
) -> Float[Array, "..."]:
    """The cross-entropy of `labels`, each the token after its place in `tokens`, or −100 to skip it."""
    logits = forward(config, params, tokens, segment_ids=segment_ids)
    # `linear_cross_entropy` in its two parts, so that the product keeps the caller's setting.
    with implementation("auto"):  # This part has no kernel yet either.
        return cross_entropy(logits, labels, reduction=reduction)
