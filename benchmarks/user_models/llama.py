"""A Llama in `jax.numpy`, with cuDNN's attention on a GPU and optax's loss."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from benchmarks.user_models.model import UserModel, random_ids, random_params, shaped, wide


class LlamaLayer(NamedTuple):
    attention_norm: Any
    qkv: Any
    qkv_bias: Any
    q_norm: Any
    k_norm: Any
    out: Any
    mlp_norm: Any
    gate_up: Any
    down: Any


class LlamaParams(NamedTuple):
    embedding: Any
    layers: list[LlamaLayer]
    final_norm: Any


def llama_hidden_states(
    params, tokens, *, heads, kv_heads, head_dim, theta=1e4, eps=1e-5, dtype=jnp.bfloat16
):
    half = head_dim // 2
    angles = jnp.outer(jnp.arange(tokens.shape[1]), theta ** (-jnp.arange(half, dtype=wide(dtype)) / half))
    cos, sin = jnp.cos(angles)[:, None], jnp.sin(angles)[:, None]
    implementation = "cudnn" if jax.default_backend() == "gpu" and jnp.dtype(dtype).itemsize == 2 else "xla"

    def dense(x, weight, bias=None):
        y = x @ weight.astype(x.dtype)
        return y if bias is None else y + bias.astype(x.dtype)

    def norm(x, weight):
        if weight is None:
            return x
        upcast = x.astype(wide(dtype))
        rstd = jax.lax.rsqrt(jnp.mean(upcast * upcast, -1, keepdims=True) + eps)
        return (upcast * rstd * weight).astype(x.dtype)

    def rotate(x):
        low, high = jnp.split(x.astype(wide(dtype)), 2, -1)
        return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], -1).astype(x.dtype)

    x = params.embedding[tokens].astype(dtype)
    ends = [heads * head_dim, (heads + kv_heads) * head_dim]
    for layer in params.layers:
        parts = jnp.split(dense(norm(x, layer.attention_norm), layer.qkv, layer.qkv_bias), ends, -1)
        q, k, v = (part.reshape(*x.shape[:2], -1, head_dim) for part in parts)
        q, k = rotate(norm(q, layer.q_norm)), rotate(norm(k, layer.k_norm))
        mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=implementation)
        x += dense(mixed.reshape(*x.shape[:2], -1), layer.out)
        gate, up = jnp.split(dense(norm(x, layer.mlp_norm), layer.gate_up), 2, -1)
        x += dense(jax.nn.silu(gate) * up, layer.down)
    return norm(x, params.final_norm)


def llama_loss(params, tokens, labels, *, dtype=jnp.bfloat16, **sizes):
    logits = llama_hidden_states(params, tokens, dtype=dtype, **sizes) @ params.embedding.astype(dtype).T
    return optax.softmax_cross_entropy_with_integer_labels(logits.astype(wide(dtype)), labels).mean()


def llama(
    *,
    layers=30,
    width=576,
    heads=9,
    kv_heads=3,
    head_dim=64,
    mlp_width=1536,
    qk_norm=False,
    vocab_size=49152,
    batch_size=16,
    seq_len=2048,
    dtype=jnp.bfloat16,
):
    """By default SmolLM2-135M."""

    @jax.numpy_rank_promotion("allow")
    def loss(params, tokens):
        sizes = dict(heads=heads, kv_heads=kv_heads, head_dim=head_dim)
        return llama_loss(params, tokens[:, :-1], tokens[:, 1:], **sizes, dtype=dtype)

    head_norm = shaped(head_dim) if qk_norm else None
    layer = LlamaLayer(
        attention_norm=shaped(width),
        qkv=shaped(width, (heads + 2 * kv_heads) * head_dim),
        qkv_bias=None,
        q_norm=head_norm,
        k_norm=head_norm,
        out=shaped(heads * head_dim, width),
        mlp_norm=shaped(width),
        gate_up=shaped(width, 2 * mlp_width),
        down=shaped(mlp_width, width),
    )
    shapes = LlamaParams(shaped(vocab_size, width), [layer] * layers, shaped(width))
    tokens = random_ids(1, vocab_size, batch_size, seq_len + 1)
    return UserModel(loss, random_params(shapes, width, dtype), tokens)
