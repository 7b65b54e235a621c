"""The model against a Llama written out in float64 NumPy, and sampling from it."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xtrain_jax as xt
from xtrain_jax.generation.sampling import sample
from xtrain_jax.models import transformer
from xtrain_jax.models.params import abstract_params, count_params
from xtrain_jax.training.settings import PRESETS

LLAMA = xt.ModelConfig(vocab_size=13, width=12, layers=2, heads=4, kv_heads=2, head_dim=6, mlp_width=10)
QWEN = dataclasses.replace(
    LLAMA, qk_norm=True, qkv_bias=True, tied_head=False, rope_theta=50.0, norm_eps=1e-2
)
TOKENS, LABELS = np.random.default_rng(0).integers(13, size=(2, 2, 7))


def random_params(config, *, seed=0, scale=0.5):
    """No norm at 1 and no bias at 0, so that each is missed if it is dropped or swapped."""
    random = np.random.default_rng(seed)
    return jax.tree.map(
        lambda x: random.normal(size=x.shape) * (scale if x.ndim > 1 else 1), abstract_params(config)
    )


def textbook_logits(config, params, tokens):
    """For one sequence, a head at a time, with RoPE as a product of complex numbers."""
    dim, places = config.head_dim, np.arange(len(tokens))
    turns = np.exp(1j * np.outer(places, config.rope_theta ** (-np.arange(0, dim, 2) / dim)))

    def norm(x, weight):
        return (
            x if weight is None else x / np.sqrt((x * x).mean(-1, keepdims=True) + config.norm_eps) * weight
        )

    def turned(x):
        return (x[:, : dim // 2] + 1j * x[:, dim // 2 :]) * turns

    x = params.embedding[tokens]
    for layer in params.layers:
        qkv = norm(x, layer.attention_norm) @ layer.qkv + (layer.qkv_bias if config.qkv_bias else 0)
        heads, mixed = np.split(qkv, qkv.shape[1] // dim, axis=1), []
        for h in range(config.heads):
            k, v = heads[config.heads + h * config.kv_heads // config.heads :: config.kv_heads]
            scores = (turned(norm(heads[h], layer.q_norm)) @ turned(norm(k, layer.k_norm)).conj().T).real
            weights = np.tril(np.exp(scores / np.sqrt(dim)))
            mixed.append(weights / weights.sum(1, keepdims=True) @ v)
        x = x + np.hstack(mixed) @ layer.out
        gate, up = np.split(norm(x, layer.mlp_norm) @ layer.gate_up, 2, axis=1)
        x = x + (gate / (1 + np.exp(-gate)) * up) @ layer.down
    return norm(x, params.final_norm) @ (params.embedding if config.tied_head else params.head).T


def textbook_loss(config, params, tokens, labels):
    logits = np.concatenate([textbook_logits(config, params, row) for row in tokens])
    return np.mean(np.log(np.exp(logits).sum(1)) - logits[np.arange(labels.size), labels.ravel()])


@pytest.mark.parametrize("config", [LLAMA, QWEN], ids=["llama", "qwen"])
def test_logits_and_every_gradient_match_the_textbook(x64, config):
    params = random_params(config)

    @jax.jit
    def ours(params):
        return xt.forward(config, params, TOKENS), jax.grad(transformer.loss, 1)(
            config, params, TOKENS, LABELS
        )

    logits, grads = ours(params)
    np.testing.assert_allclose(logits, [textbook_logits(config, params, row) for row in TOKENS], atol=1e-10)

    leaves, tree = jax.tree.flatten(params)
    for i, direction in enumerate(jax.tree.leaves(random_params(config, seed=1))):
        moved = ([*leaves[:i], leaves[i] + h * direction, *leaves[i + 1 :]] for h in (1e-6, -1e-6))
        up, down = (textbook_loss(config, tree.unflatten(x), TOKENS, LABELS) for x in moved)
        assert np.vdot(jax.tree.leaves(grads)[i], direction) == pytest.approx((up - down) / 2e-6, abs=1e-7)


def test_in_bfloat16_on_the_kernels_the_gradients_follow_float32_on_xla(kernel_route):
    config = xt.ModelConfig(vocab_size=64, width=64, layers=1, heads=1, kv_heads=1, head_dim=64, mlp_width=64)
    params = jax.tree.map(lambda x: x.astype(jnp.bfloat16), random_params(config, scale=0.1))
    tokens, labels = np.random.default_rng(0).integers(64, size=(2, 1, 64))
    loss_and_grads = jax.jit(
        jax.value_and_grad(lambda params: transformer.loss(config, params, tokens, labels))
    )
    got = loss_and_grads(params)
    with xt.implementation("xla"):
        want = loss_and_grads(jax.tree.map(np.float32, params))
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        # About 20 roundings to 8 bits lie between a weight and its gradient.
        assert np.linalg.norm(np.float32(ours) - theirs) < 4e-2 * np.linalg.norm(theirs)


@pytest.mark.parametrize(
    ("name", "published"),
    [("smol-135m", 134_515_008), ("qwen3-0.6b", 596_049_920), ("llama-1b", 1_235_814_400)],
)
def test_presets_have_as_many_parameters_as_their_namesakes(name, published):
    assert count_params(PRESETS[name].model) == published


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(layers=0), "layers must be a whole number of at least 1; got 0"),
        (dict(width=12.0), "width must be a whole number"),
        (dict(kv_heads=3), "multiple of kv_heads; got 4 and 3"),
        (dict(head_dim=5), "head_dim must be even"),
        (dict(rope_theta=float("nan")), "rope_theta must be a finite number above 0"),
    ],
)
def test_a_nonsense_config_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        dataclasses.replace(LLAMA, **change)


def test_params_of_another_config_are_refused():
    with pytest.raises(ValueError, match=r"params.head is absent, but by config it is \[13, 12\]"):
        xt.forward(dataclasses.replace(LLAMA, tied_head=False), random_params(LLAMA), TOKENS)


def test_greedy_sampling_follows_the_textbook_as_its_context_slides():
    params, want = random_params(QWEN, seed=10), [3, 1]
    while len(want) < 14:
        want.append(int(textbook_logits(QWEN, params, want[-5:])[-1].argmax()))
    assert len(set(want[2:])) > 2
    assert (
        sample(QWEN, params, want[:2], jax.random.key(0), max_tokens=12, context=5, temperature=0) == want[2:]
    )


def test_samples_follow_the_tempered_softmax_of_the_ids_allowed():
    params = random_params(LLAMA)
    params = dataclasses.replace(params, embedding=params.embedding[:1].repeat(13, 0), head=params.embedding)
    config = dataclasses.replace(LLAMA, tied_head=False)  # Every token now gives the same logits.
    odds = np.exp(textbook_logits(config, params, [0])[0, :3] / 2)
    tokens = sample(
        config, params, [0], jax.random.key(0), max_tokens=2000, context=1, temperature=2, vocab_size=3
    )
    np.testing.assert_allclose(np.bincount(tokens) / 2000, odds / odds.sum(), atol=0.04)  # 3.5 deviations


@pytest.mark.parametrize("prompt", [[], [13], [-1]], ids=str)
def test_a_prompt_outside_the_vocabulary_is_refused(prompt):
    with pytest.raises(ValueError, match="token ids from 0 to 12"):
        sample(LLAMA, random_params(LLAMA), prompt, jax.random.key(0), max_tokens=1, context=1)
