"""The same model and optimizer in `jax.numpy` and optax, with cuDNN's attention and XLA's default flags."""

import functools

import jax
import jax.numpy as jnp
import optax

from benchmarks.steps import on_jax, turns
from xtrain_jax.models.params import abstract_params
from xtrain_jax.training import language_model
from xtrain_jax.training.data.batches import Batch


def loss(config, params, batch):
    half = config.head_dim // 2
    angles = jnp.outer(jnp.arange(batch.tokens.shape[1]), config.rope_theta ** (-jnp.arange(half) / half))
    cos, sin = jnp.cos(angles)[:, None], jnp.sin(angles)[:, None]
    implementation = "cudnn" if jax.default_backend() == "gpu" else "xla"

    def dense(x, weight, bias=None):
        y = x @ weight.astype(x.dtype)
        return y if bias is None else y + bias.astype(x.dtype)

    def norm(x, weight):
        if weight is None:
            return x
        upcast = x.astype(jnp.float32)
        rstd = jax.lax.rsqrt(jnp.mean(upcast**2, -1, keepdims=True) + config.norm_eps)
        return (upcast * rstd * weight).astype(x.dtype)

    def rotate(x):
        low, high = jnp.split(x.astype(jnp.float32), 2, -1)
        return jnp.concatenate([low * cos - high * sin, low * sin + high * cos], -1).astype(x.dtype)

    x = params.embedding[batch.tokens].astype(jnp.bfloat16)
    ends = [heads * config.head_dim for heads in (config.heads, config.heads + config.kv_heads)]
    for layer in params.layers:
        parts = jnp.split(dense(norm(x, layer.attention_norm), layer.qkv, layer.qkv_bias), ends, -1)
        q, k, v = (part.reshape(*x.shape[:2], -1, config.head_dim) for part in parts)
        q, k = rotate(norm(q, layer.q_norm)), rotate(norm(k, layer.k_norm))
        mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=implementation)
        x += dense(mixed.reshape(*x.shape[:2], -1), layer.out)
        gate, up = jnp.split(dense(norm(x, layer.mlp_norm), layer.gate_up), 2, -1)
        x += dense(jax.nn.silu(gate) * up, layer.down)
    logits = dense(norm(x, params.final_norm), params.embedding.T).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels).mean()


def trainer(config, settings) -> on_jax.Trainer:
    tx = optax.chain(
        optax.clip_by_global_norm(settings.max_grad_norm),
        optax.adamw(
            language_model.schedule(settings),
            b2=language_model.B2,
            weight_decay=settings.weight_decay,
            mask=functools.partial(jax.tree.map, lambda p: p.ndim > 1),
        ),
    )

    def start(params):
        return params, tx.init(params)

    def step(state, batch):
        params, moments = state
        value, grads = jax.value_and_grad(loss, 1)(config, params, batch)
        updates, moments = tx.update(grads, moments, params)
        return (optax.apply_updates(params, updates), moments), value

    tokens = jax.ShapeDtypeStruct((settings.batch_size, settings.seq_len), jnp.int32)
    arguments = jax.eval_shape(start, abstract_params(config)), Batch(tokens, tokens)
    return on_jax.Trainer(
        compile=lambda: jax.jit(step, donate_argnums=0).lower(*arguments).compile(),
        start=start,
        loss=lambda value: value,
        moments=lambda state: optax.tree.get(state[1], "mu"),
    )


if __name__ == "__main__":
    turns.serve(functools.partial(on_jax.stages, trainer))
