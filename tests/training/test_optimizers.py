"""`train_step` and `Task` with optimizers other than a bare `xt.adamw`."""

import dataclasses
import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import xtrain_jax as xt
from pallas_kernels import target
from xtrain_jax.models.tokenizer import byte_tokenizer
from xtrain_jax.training import Model, Options, Settings, Task, init_state, language_model, train_step
from xtrain_jax.training.task import Programs, explain_step

X = np.random.default_rng(0).normal(size=(8, 16)).astype(np.float32)
ADAMW = xt.adamw(0.1, compute_dtype="bfloat16")


def params():
    return {"w": jnp.full((16, 16), 0.25), "b": jnp.ones(16)}


def loss(params, x):
    return jnp.square(x @ xt.without_codes(params)["w"] + params["b"][None]).sum(dtype=jnp.float32), len(x)


def stepped(tx, steps=1, loss=loss, **options):
    step, state = jax.jit(functools.partial(train_step, loss, tx, **options)), init_state(tx, params())
    for _ in range(steps):
        state, metrics = step(state, X)
    return state, metrics


def seen_dtypes(tx, **options):
    seen = set()

    def watched(params, x):
        seen.update(leaf.dtype.name for leaf in jax.tree.leaves(params))
        return loss(params, x)

    jax.eval_shape(functools.partial(train_step, watched, tx, **options), init_state(tx, params()), X)
    return seen


WRAPPED = {
    "chain": lambda tx: optax.chain(optax.zero_nans(), tx),
    "scaled after": lambda tx: optax.chain(tx, optax.scale(0.5)),
    "MultiSteps": lambda tx: optax.MultiSteps(tx, 2).gradient_transformation(),
    "partition": lambda tx: optax.partition({"a": tx, "s": optax.sgd(0.01)}, {"w": "a", "b": "s"}),
    "apply_if_finite": lambda tx: optax.apply_if_finite(tx, 3),
    "flatten": optax.flatten,
}


@pytest.mark.parametrize("wrap", [name for name in WRAPPED if name != "flatten"])
def test_the_copy_is_found_and_kept_true_wherever_adamw_is(wrap):
    tx = WRAPPED[wrap](xt.adamw(0.1, compute_dtype="bfloat16", fp8=True))
    assert seen_dtypes(tx) == {"bfloat16"}
    state, _ = stepped(tx, steps=2)
    assert not np.allclose(state.params["w"], params()["w"])
    chex.assert_trees_all_equal(state.compute_params["w"], state.params["w"].astype(jnp.bfloat16))
    copy = optax.tree.get(state.optimizer, "compute_params")["w"]
    chex.assert_trees_all_equal(copy.codes, xt.RoundedMatrix.of(copy.values).codes)


@pytest.mark.parametrize("tx", [optax.sgd(0.1), ADAMW, optax.flatten(ADAMW)], ids=["sgd", "adamw", "flatten"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_given_compute_dtype_holds_under_any_optimizer(tx, dtype):
    assert seen_dtypes(tx, compute_dtype=dtype) == {dtype}


def model_task():
    config = xt.ModelConfig(
        vocab_size=256, width=64, layers=1, heads=1, kv_heads=1, head_dim=64, mlp_width=64
    )
    settings = Settings(steps=40, batch_size=4, seq_len=128, learning_rate=1e-2)
    return language_model.bare_task(Model(config, byte_tokenizer()), settings)


def test_our_model_keeps_its_kernels_under_another_optimizer():
    with target.assume(target.H100):
        task = dataclasses.replace(model_task(), optimizer=optax.lion(1e-3))
        routes = {entry.op: entry.route for entry in explain_step(task, Options(devices=1))}
    assert {routes[op] for op in ("attention backward", "norm_qkv backward", "norm_mlp backward")} == {
        "pallas"
    }


@pytest.mark.parametrize(
    "tx",
    [
        optax.polyak_sgd(),
        optax.chain(optax.sgd(1e-2), optax.contrib.reduce_on_plateau()),
        optax.lbfgs(),
        optax.contrib.sam(
            optax.sgd(1e-2), optax.chain(optax.contrib.normalize(), optax.sgd(0.01)), opaque_mode=True
        ),
        optax.contrib.sophia(0.05),
    ],
    ids=["polyak", "plateau", "lbfgs", "sam", "sophia"],
)
def test_optax_gets_the_extra_arguments_that_it_asks_for(tx):
    total, tokens = loss(params(), X)
    assert stepped(tx, steps=4)[1].loss < 0.9 * total / tokens


def test_the_value_is_the_mean_loss():
    def update(updates, state, params=None, *, value, value_fn, **_):
        return updates, (value, value_fn(params))

    tx = optax.GradientTransformationExtraArgs(lambda _: (jnp.float32(0),) * 2, update)
    state, metrics = stepped(tx, micro_batches=2)
    np.testing.assert_allclose([*state.optimizer, metrics.loss], loss(params(), X)[0] / len(X), rtol=1e-5)


@pytest.mark.parametrize("tx", [optax.adamw(0.1), xt.adamw(0.1, max_grad_norm=1.0)], ids=["optax", "ours"])
def test_a_step_with_no_tokens_has_no_loss_and_changes_no_weight(tx):
    state, metrics = stepped(tx, loss=lambda params, x: (0 * loss(params, x)[0], jnp.isnan(x).sum()))
    assert np.isnan(metrics.loss) and not metrics.skipped and state.updates == 0
    chex.assert_trees_all_equal(state.params, params())


def test_the_logged_rate_is_the_optimizers_own_or_none():
    def rate(tx, schedule=None):
        task = Task(loss=loss, optimizer=tx, params=params, batch=lambda _: X, steps=1, schedule=schedule)
        found = jax.jit(Programs(task, Options(devices=1).placement()).advance)(init_state(tx, params()), X)[
            1
        ][1]
        return found and float(found)

    replaced = model_task().schedule
    assert rate(xt.adamw(lambda count: 0.5 + count), replaced) == 0.5
    assert rate(optax.inject_hyperparams(optax.sgd)(lambda count: 0.25 + count), replaced) == 0.25
    assert rate(optax.sgd(0.125), replaced) is None
    assert rate(optax.sgd(0.125), lambda step: 0.125) == 0.125
