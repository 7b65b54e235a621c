"""`xt.muon`, beside `optax.contrib.muon`."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P
from optax.contrib import MuonDimensionNumbers

import xtrain_jax as xt
from tests.support.hardware import ON_HOPPER
from tests.support.rowwise_checks import on_gpu
from xtrain_jax.models.params import abstract_params, in_fp8_products
from xtrain_jax.optim.muon_momentum import Momentum
from xtrain_jax.training.settings import PRESETS

SHAPES = dict(a=(24, 40), b=(24, 40), tall=(40, 16), bias=(40,))


def tree(seed, shapes=SHAPES):
    random = np.random.default_rng(seed)
    return {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def last_updates(tx, shapes=SHAPES, steps=3):
    params, update = tree(0, shapes), jax.jit(tx.update)
    state = tx.init(params)
    for step in range(steps):
        updates, state = update(tree(step + 1, shapes), state, params)
    return updates


def assert_close(got, want, tolerance=0.01):
    for x, y in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert np.linalg.norm(np.asarray(x) - np.asarray(y)) <= tolerance * np.linalg.norm(y)


@pytest.mark.must
@pytest.mark.slow_interpreted
def test_updates_are_optax_s(route):
    shapes = (
        dict(a=(570, 1531), b=(570, 1531), c=(1024, 256), d=(1024, 256), e=(7,))
        if ON_HOPPER
        else dict(a=(24, 64), b=(24, 64))
    )
    with jax.default_matmul_precision("highest"):
        want = last_updates(optax.contrib.muon(0.1), shapes, 2)
    assert_close(last_updates(xt.muon(0.1), shapes, 2), want)


@pytest.mark.parametrize(
    "options",
    [
        dict(weight_decay=0.1, adam_weight_decay=0.2, adam_learning_rate=optax.linear_schedule(1, 0, 9)),
        dict(nesterov=False, adaptive=True, beta=0.8, adam_b1=0.5, adam_b2=0.7, adam_eps_root=0.3),
        dict(ns_coeffs="dion", consistent_rms=0.2, preconditioning="aol"),
        dict(ns_coeffs=(1.5, -0.5, 0.0), ns_steps=2, preconditioning="schatten", eps=1.0),
        dict(
            preconditioning="spectral",
            weight_decay=0.5,
            weight_decay_mask=lambda p: jax.tree.map(lambda x: len(x) > 30, p),
        ),
    ],
    ids=lambda options: ",".join(options),
)
def test_each_argument_means_what_it_does_in_optax(options):
    assert_close(last_updates(xt.muon(0.1, **options)), last_updates(optax.contrib.muon(0.1, **options)))


def test_dimension_numbers_mean_what_they_do_in_optax():
    shapes = dict(heads=(4, 3, 24, 8), table=(9, 5))
    options = dict(muon_weight_dimension_numbers=dict(heads=MuonDimensionNumbers((0, -1), 2), table=None))
    assert_close(*(last_updates(muon(0.1, **options), shapes) for muon in (xt.muon, optax.contrib.muon)))


@pytest.mark.parametrize("preset", ["tiny", "tiny-moe"])
def test_our_model_s_matrices_are_separate_and_the_rest_is_adamw_s(preset):
    config = dataclasses.replace(PRESETS[preset].model, layers=1)
    random = np.random.default_rng(0)
    grads = jax.tree.map(lambda x: random.standard_normal(x.shape, np.float32), abstract_params(config))
    tx = xt.muon(1.0)
    updates = jax.jit(lambda g: tx.update(g, tx.init(g), g)[0])(grads)

    def matrices(params):
        (layer,), experts = params.layers, params.layers[0].experts
        mlp = (
            [*experts.gate[:2], experts.down[-1]] if experts else [*np.split(layer.gate_up, 2, 1), layer.down]
        )
        return [*np.split(layer.qkv, [128, 192], 1), layer.out, *mlp]

    def others(params):
        experts = params.layers[0].experts
        return [params.embedding, params.layers[0].mlp_norm, experts and experts.router]

    peer, apart = optax.contrib.muon(1.0), matrices(grads)
    assert_close(matrices(updates), jax.jit(peer.update)(apart, peer.init(apart), apart)[0])
    signs = jax.tree.map(lambda g: -np.sign(g) * (1 + 0.9 / 1.9), others(grads))  # Nesterov Adam's first step
    assert_close(others(updates), signs)


@pytest.mark.must
@pytest.mark.parametrize(
    ("shape", "count", "dtype"),
    [
        ((2, 3, 192), 2, "float32"),
        on_gpu((1, 577, 192), 81, "bfloat16"),
        on_gpu((8, 1000, 1536), 3, "float32"),
    ],
    ids=str,
)
@pytest.mark.parametrize("size", [1e-9, 1e30])
def test_the_momentum_s_kernel_normalises_each_matrix_whatever_its_size(
    kernel_route, shape, count, dtype, size
):
    random, third = np.random.default_rng(0), shape[2] // 3
    spread = size * 10.0 ** random.uniform(-4, 0, (count, 2, *shape[:2], 1))
    leaves = (spread * random.standard_normal((count, 2, *shape))).astype(jnp.dtype(dtype))
    leaves[0, :, 0, :, 2 * third :] = 0
    op = Momentum(xt.MuonLayout(1, 2, (2 * third, third)), "frobenius")
    args = np.float32([0.5, 0.75, 0.25, 0.625, 2.0, 0]), np.float32(0), [*map(tuple, leaves)]
    assert [entry.op for entry in xt.explain(op, *args)] == ["muon_momentum"]
    mus, stacks, squares = jax.jit(op)(*args)

    mu, grad = np.float64(leaves[:, 0]), 0.5 * np.float64(leaves[:, 1])
    assert_close([np.float64(mus)], [0.75 * mu + 0.25 * grad], float(jnp.finfo(dtype).eps))
    blends = np.split((0.625 * mu + 2 * grad).reshape(-1, *shape[1:]), [2 * third], 2)
    for got, want in zip(stacks, blends, strict=True):
        want /= np.linalg.norm(want, axis=(1, 2), keepdims=True) + 2.27e-13
        assert np.linalg.norm(np.float64(got) - want, axis=(1, 2)).max() < 3e-4  # float16's own is 2e-4
    np.testing.assert_allclose(squares, np.sum(grad**2) if size < 1 else np.inf, rtol=1e-5)


def test_normuon_evens_out_the_outputs_and_keeps_the_norm():
    shapes, expected, squares = dict(w=(8, 64)), None, 0
    for steps in (1, 2):
        plain = np.asarray(last_updates(xt.muon(1.0), shapes, steps)["w"])
        squares = 0.9 * squares + 0.1 * np.mean(plain**2, 0)
        expected = plain / np.sqrt(squares)
        expected *= np.linalg.norm(plain) / np.linalg.norm(expected)
    assert_close(last_updates(xt.muon(1.0, normuon_beta=0.9), shapes, 2), [expected], 1e-4)


def test_clipping_is_by_the_norm_of_all_gradients_and_a_bad_step_changes_nothing():
    options = dict(adaptive=True, eps=1e-2)  # Both make the update depend on the gradients' size.
    tx = xt.muon(0.1, max_grad_norm=1.0, normuon_beta=0.9, compute_dtype="bfloat16", **options)
    unclipped, params, grads = xt.muon(0.1, normuon_beta=0.9, **options), tree(0), tree(1)
    step, norm = jax.jit(tx.step), optax.tree.norm(grads)
    moved, state = step(params, grads, tx.init(params), pre_scale=0.5)
    updates, other = jax.jit(unclipped.update)(grads, unclipped.init(params), params, pre_scale=1 / norm)
    assert_close(optax.tree.sub(moved, params), updates)
    np.testing.assert_allclose([state.grad_norm, other.grad_norm], [norm / 2, 1], rtol=1e-5)
    chex.assert_trees_all_equal(state.compute_params, optax.tree.cast(moved, jnp.bfloat16))

    grads["bias"][0] = np.nan
    same, after = step(moved, grads, state, pre_scale=0.5)
    chex.assert_trees_all_equal(
        (same, after[:3], after.compute_params), (moved, state[:3], state.compute_params)
    )
    assert after.skipped == 1


def test_updates_below_the_last_bit_of_a_16_bit_parameter_add_up():
    param, grad = jnp.ones((64, 64), jnp.bfloat16), jnp.zeros((64, 64), jnp.bfloat16)
    tx = xt.muon(1e-3, weight_decay=1.0, mu_dtype="bfloat16")
    moved, state = jax.jit(tx.step)(param, grad, tx.init(param))
    assert (moved.dtype, state.mu.dtype) == (jnp.bfloat16, jnp.bfloat16)
    np.testing.assert_allclose(1 - np.float32(moved).mean(), 1e-3, rtol=0.1)  # Its own noise is 3%.


def test_a_gradient_of_none_leaves_its_matrix_alone():
    tx, params = xt.muon(0.1, weight_decay=0.1), tree(0) | dict(frozen=None)
    moved, _ = jax.jit(tx.step)(params, tree(1) | dict(a=None, frozen=None), tx.init(params))
    np.testing.assert_array_equal(moved["a"], params["a"])
    assert (moved["b"] != params["b"]).any()


def test_fp8_codes_follow_the_matrices():
    params = xt.init_params(dataclasses.replace(PRESETS["tiny"].model, layers=1), jax.random.key(0))
    tx = xt.muon(0.1, compute_dtype="bfloat16", fp8=in_fp8_products)
    moved, state = jax.jit(tx.step)(params, params, tx.init(params))
    want = xt.RoundedMatrix.of(moved.layers[0].qkv.astype(jnp.bfloat16))
    got = state.compute_params.layers[0].qkv
    chex.assert_trees_all_equal((got.values, got.codes), (want.values, want.codes))


@pytest.mark.skipif(jax.device_count() < 4, reason="needs 4 devices, as the CPU has here")
@pytest.mark.parametrize("spec", [P(), P("x", "y")], ids=["replicated", "sharded"])
def test_on_a_mesh_each_matrix_is_orthogonalised_on_one_device(spec):
    shapes = {name: (16, 48) for name in "abc"}
    params, grads = tree(0, shapes), tree(1, shapes)
    layout = xt.MuonLayout(widths=(30, 9, 9))
    tx = xt.muon(1.0, muon_weight_dimension_numbers=layout, normuon_beta=0.9, compute_dtype="bfloat16")
    want, _ = jax.jit(tx.update)(grads, tx.init(params), params)
    mesh = jax.make_mesh((2, 2), ("x", "y"), devices=jax.devices()[:4])
    params, grads = jax.device_put((params, grads), jax.NamedSharding(mesh, spec))
    got, state = jax.jit(tx.update)(grads, tx.init(params), params)
    assert_close(got, want)
    assert all(x["a"].sharding.is_equivalent_to(params["a"].sharding, 2) for x in (got, state.mu))
    calls = str(xt.explain(tx.update, grads, state, params))
    assert "float16[1, 16, 30]" in calls and "float16[2, 16, 9]" in calls


@pytest.mark.parametrize(
    ("layouts", "message"),
    [
        (xt.MuonLayout(), r"different axes of params\['bias'\]"),
        (
            dict.fromkeys(SHAPES) | dict(a=xt.MuonLayout(widths=(8, 8))),
            r"add up to the 40 outputs of params\['a'\]",
        ),
        (dict(a=None), "shaped like params"),
    ],
)
def test_layouts_that_do_not_fit_are_refused(layouts, message):
    with pytest.raises(ValueError, match=message):
        xt.muon(0.1, muon_weight_dimension_numbers=layouts).init(tree(0))
