"""A Llama-family transformer as pure functions: grouped-query attention, RoPE, RMSNorm and SwiGLU.

It computes in the dtype of the weights that it is given.
"""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Integer

from xtrain_jax.models.config import ModelConfig
from xtrain_jax.models.params import Layer, Params, abstract_params
from xtrain_jax.ops.attention import attention
from xtrain_jax.ops.linear_cross_entropy import Reduction, cross_entropy
from xtrain_jax.ops.matmul import matmul
from xtrain_jax.ops.norm import add_rms_norm, rms_norm
from xtrain_jax.ops.rope import rope, rope_qkv
from xtrain_jax.ops.routing import implementation
from xtrain_jax.ops.rows_add import embed
from xtrain_jax.ops.silu_mul import silu_mul


def _queries_keys_values(config: ModelConfig, layer: Layer, x: jax.Array) -> tuple[jax.Array, ...]:
    qkv = matmul(x, layer.qkv)
    if layer.qkv_bias is not None:
        qkv += jnp.broadcast_to(layer.qkv_bias, qkv.shape)
    qkv = qkv.reshape(*x.shape[:-1], config.heads + 2 * config.kv_heads, config.head_dim)
    positions = jnp.arange(x.shape[-2])
    if layer.q_norm is None or layer.k_norm is None:
        return rope_qkv(qkv, positions, kv_heads=config.kv_heads, theta=config.rope_theta)

    q, k, v = jnp.split(qkv, [config.heads, config.heads + config.kv_heads], axis=-2)
    q = rope(rms_norm(q, layer.q_norm, eps=config.norm_eps), positions, theta=config.rope_theta)
    k = rope(rms_norm(k, layer.k_norm, eps=config.norm_eps), positions, theta=config.rope_theta)
    return q, k, v


@jax.named_scope("attention")
def _self_attention(config: ModelConfig, layer: Layer, x: jax.Array) -> jax.Array:
    q, k, v = _queries_keys_values(config, layer, x)
    with implementation("auto"):  # It has no kernel yet, so "pallas" and "interpret" would refuse it.
        mixed = attention(q, k, v, is_causal=True)
    return matmul(mixed.reshape(*x.shape[:-1], config.heads * config.head_dim), layer.out)


@jax.named_scope("mlp")
def _mlp(layer: Layer, x: jax.Array) -> jax.Array:
    return matmul(silu_mul(matmul(x, layer.gate_up)), layer.down)


@functools.partial(jax.jit, static_argnums=0)
def _layer(
    config: ModelConfig, layer: Layer, next_norm: jax.Array, x: jax.Array, stream: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """From the residual stream and its norm `x` to the next two. Jitted, all layers share one trace.

    Each addition to the stream is fused with the norm that follows it, the last with the next layer's.
    """
    x, stream = add_rms_norm(_self_attention(config, layer, x), stream, layer.mlp_norm, eps=config.norm_eps)
    return add_rms_norm(_mlp(layer, x), stream, next_norm, eps=config.norm_eps)


def _check(config: ModelConfig, params: Params, tokens: jax.Array) -> None:
    if tokens.ndim == 0 or not jnp.issubdtype(tokens.dtype, jnp.integer):
        raise ValueError(
            f"tokens must be integers of shape [batch, seq]; got {tokens.dtype}{list(tokens.shape)}."
        )
    wanted, given = (
        {jax.tree_util.keystr(path): list(x.shape) for path, x in jax.tree.leaves_with_path(tree)}
        for tree in (abstract_params(config), params)
    )
    for name in wanted | given:
        if wanted.get(name) != given.get(name):
            raise ValueError(
                f"params{name} is {given.get(name, 'absent')}, but by config it is "
                f"{wanted.get(name, 'absent')}. Pass the config that the params were made with."
            )


@functools.partial(jax.jit, static_argnums=0)
def forward(
    config: ModelConfig, params: Params, tokens: Integer[Array, "*batch seq"]
) -> Float[Array, "*batch seq vocab_size"]:
    """The logits of the token after each of `tokens`."""
    _check(config, params, tokens)
    first_norm, *next_norms = *(layer.attention_norm for layer in params.layers), params.final_norm
    stream = embed(params.embedding, tokens)
    x = rms_norm(stream, first_norm, eps=config.norm_eps)
    for layer, next_norm in zip(params.layers, next_norms, strict=True):
        x, stream = _layer(config, layer, next_norm, x, stream)
    return matmul(x, params.embedding if params.head is None else params.head, transpose_b=True)


def loss(
    config: ModelConfig,
    params: Params,
    tokens: Integer[Array, "*batch seq"],
    labels: Integer[Array, "*batch seq"],
    *,
    reduction: Reduction = "mean",
) -> Float[Array, "..."]:
    """The cross-entropy of `labels`, each the token after its place in `tokens`, or −100 to skip it."""
    logits = forward(config, params, tokens)
    # `linear_cross_entropy` in its two parts, so that the product keeps the caller's setting.
    with implementation("auto"):  # This part has no kernel yet either.
        return cross_entropy(logits, labels, reduction=reduction)
