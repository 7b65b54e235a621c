"""A whole training step, beside the same model in plain JAX with optax and cuDNN's attention.

Both keep float32 weights and moments and compute in bfloat16. Ours is compiled to be repeatable, as
`xtrain train` compiles it; the peer has XLA's defaults.
"""

import functools

import jax
import jax.numpy as jnp
import optax

from benchmarks.case import Case
from xtrain_jax.ops import repeatable
from xtrain_jax.training import language_model, step
from xtrain_jax.training.batches import Batch

TARGETS = []


def peer_loss(config, params, batch):
    half = config.head_dim // 2
    angles = jnp.outer(jnp.arange(batch.tokens.shape[1]), config.rope_theta ** (-jnp.arange(half) / half))
    cos, sin = jnp.cos(angles)[None, :, None], jnp.sin(angles)[None, :, None]

    def dense(x, weight):
        return x @ weight.astype(x.dtype)

    def norm(x, weight):
        if weight is None:
            return x
        wide = x.astype(jnp.float32)
        wide *= jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + config.norm_eps)
        return (wide * jnp.broadcast_to(weight, x.shape)).astype(x.dtype)

    def turn(x):
        low, high = x[..., :half], x[..., half:]
        return jnp.concatenate([low * cos - high * sin, low * sin + high * cos], -1).astype(x.dtype)

    x = params.embedding[batch.tokens].astype(jnp.bfloat16)
    for layer in params.layers:
        heads = dense(norm(x, layer.attention_norm), layer.qkv).reshape(*x.shape[:2], -1, config.head_dim)
        q, k, v = jnp.split(heads, [config.heads, config.heads + config.kv_heads], axis=2)
        q, k = turn(norm(q, layer.q_norm)), turn(norm(k, layer.k_norm))
        mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn")
        x += dense(mixed.reshape(*x.shape[:2], -1), layer.out)
        gate, up = jnp.split(dense(norm(x, layer.mlp_norm), layer.gate_up), 2, axis=2)
        x += dense(jax.nn.silu(gate) * up, layer.down)
    logits = dense(norm(x, params.final_norm), params.embedding.T).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels).mean()


def case(name):
    model, settings = language_model.open_model(name)
    config = model.config
    make_task = functools.partial(language_model.bare_task, model, settings)  # It asks for the device.
    tx = optax.chain(
        optax.clip_by_global_norm(settings.max_grad_norm),
        optax.adamw(
            language_model.schedule(settings),
            b2=language_model.B2,
            weight_decay=settings.weight_decay,
            mask=functools.partial(jax.tree.map, lambda p: p.ndim > 1),
        ),
    )

    def inputs():
        tokens = jax.random.randint(
            jax.random.key(1), (settings.batch_size, settings.seq_len + 1), 0, config.vocab_size
        )
        return (Batch(tokens[:, :-1], tokens[:, 1:]),)

    def ours(state, batch):
        task = make_task()
        with repeatable.promise():
            return step.train_step(task.loss, task.optimizer, state, batch)[0]

    def our_start(batch):
        task = make_task()
        return step.init_state(task.optimizer, task.params()), batch

    def peer_start(batch):
        params = make_task().params()
        return (params, tx.init(params)), batch

    def peer(state, batch):
        params, moments = state
        updates, moments = tx.update(jax.grad(peer_loss, 1)(config, params, batch), moments, params)
        return optax.apply_updates(params, updates), moments

    def first_moments(mu):
        """After one step these are the clipped gradients, and the first layer's have crossed every other."""
        return mu.layers[0].qkv, mu.layers[-1].down, mu.final_norm

    return Case(
        name=f"train step {name}",
        group="Training step",
        inputs=inputs,
        contestants={"ours": ours, "plain JAX": peer},
        prepare={
            "ours": our_start,
            "plain JAX": peer_start,
        },
        compare={
            "ours": lambda state: first_moments(state.optimizer.mu),
            "plain JAX": lambda state: first_moments(optax.tree.get(state[1], "mu")),
        },
        compilers={"ours": repeatable.compile_lowered},
        tolerance=5e-2,  # two bfloat16 backward passes that round in different places
        flops=settings.batch_size * settings.seq_len * language_model.token_flops(config, settings),
        chained=True,
    )


def cases():
    return [case(name) for name in ("smol-135m", "qwen3-0.6b", "llama-1b")]
