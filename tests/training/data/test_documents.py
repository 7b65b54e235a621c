"""Documents that are packed into rows train as they would one by one, through the kernels."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xtrain_jax as xt
from tests.support.textbook import random_params
from xtrain_jax.models import transformer

SMALL = xt.ModelConfig(vocab_size=64, width=64, layers=1, heads=1, kv_heads=1, head_dim=64, mlp_width=64)
WIDE = xt.ModelConfig(
    vocab_size=1000, width=256, layers=2, heads=4, kv_heads=2, head_dim=128, mlp_width=384, qk_norm=True
)


@functools.partial(jax.jit, static_argnums=0, static_argnames="recompute")
def loss_and_grads(config, params, tokens, labels, **options):
    def loss(params):
        return transformer.loss(config, params, tokens, labels, reduction="sum", **options)

    return jax.value_and_grad(loss)(params)


def one_by_one(config, params, tokens, labels, ids):
    """Each document starts a row of its own, whose rest has no labels and comes too late to be seen."""
    rows = np.zeros((2, ids.max() + 1, ids.shape[1]), np.int32)
    rows[1] = -100
    for i in range(ids.max() + 1):
        rows[:, i, : np.sum(ids == i)] = tokens[ids == i], labels[ids == i]
    return loss_and_grads(config, params, *rows)


def errors(got, want):
    pairs = (map(np.float64, pair) for pair in zip(*map(jax.tree.leaves, (got, want)), strict=True))
    return np.array([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs])


def packed(config, lengths):
    """Weights, and tokens, labels and ids for rows of documents of these lengths."""
    ids = np.repeat(np.arange(sum(map(len, lengths))), np.concatenate(lengths)).reshape(len(lengths), -1)
    tokens, labels = np.random.default_rng(0).integers(config.vocab_size, size=(2, *ids.shape))
    weights = random_params(config, scale=config.width**-0.5)
    return jax.tree.map(lambda x: x.astype(jnp.bfloat16), weights), tokens, labels, ids


def test_packed_on_the_kernels_documents_get_the_loss_and_gradients_of_float32_alone(kernel_route):
    params, tokens, labels, ids = packed(SMALL, [[37, 1, 58]])
    got = loss_and_grads(SMALL, params, tokens, labels, segment_ids=ids)
    with xt.implementation("xla"):
        want = one_by_one(SMALL, jax.tree.map(np.float32, params), tokens, labels, ids)
    loss, *gradients = errors(got, want)
    assert loss < 1e-3
    assert np.max(gradients) < 3e-2  # About 20 roundings to 8 bits lie between a weight and its gradient.


@pytest.mark.gpu
def test_on_the_kernels_packed_and_recomputed_is_as_one_by_one(kernel_route):
    params, tokens, labels, ids = packed(WIDE, [[300, 1, 83, 128, 512], [129, 895]])
    got = loss_and_grads(WIDE, params, tokens, labels, segment_ids=ids, recompute=True)
    loss, *gradients = errors(got, one_by_one(WIDE, params, tokens, labels, ids))
    assert loss < 1e-3
    assert np.max(gradients) < 3e-2
