"""Moments of 16 and 8 bits, against float64 NumPy and a table of every code's value."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import xtrain_jax as xt
from pallas_kernels.multi_tensor.apply_blocks import MAX_LEAVES

LEAN = ["bfloat16", "int8"]
# Each unsigned code's value in units of the scale. Signed codes have the first 128, and then their negatives.
UNSIGNED = np.array(
    [(m / 8 if e == 0 else (1 + m / 8) * 2.0 ** (e - 1)) for e in range(32) for m in range(8)]
)
SIGNED = np.concatenate([UNSIGNED[:128], -UNSIGNED[:128]])


def lean(dtype, *args, **options):
    return xt.adamw(*args, mu_dtype=dtype, nu_dtype=dtype, **options)


def normal(seed, shape, dtype="float32"):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape).astype(jnp.dtype(dtype)))


def scales(moment):
    return 2.0 ** (np.repeat(np.asarray(moment.exponents, int), 64, -1) - 127)


def values(moment):
    if not hasattr(moment, "codes"):
        return np.asarray(moment).astype(np.float64)
    return (SIGNED if moment.signed else UNSIGNED)[np.asarray(moment.codes)] * scales(moment)


def assert_is_a_neighbour(moment, exact):
    """It is less than one spacing away, and an 8-bit block uses the top binade of its codes."""
    spacing = 2.0 ** np.floor(np.log2(np.abs(exact) + 1e-300)) * 2**-7
    if hasattr(moment, "codes"):
        spacing = np.maximum(16 * spacing, scales(moment) / 8)
        top = (np.asarray(moment.codes) & (127 if moment.signed else 255)).reshape(-1, 64).max(1)
        assert (top >= (119 if moment.signed else 247)).all()
    assert (np.abs(values(moment) - exact) <= 1.001 * spacing + 1e-7 * np.abs(exact).max()).all()


def assert_same_bits(got, want):
    jax.tree.map(
        lambda a, b: assert_array_equal(np.asarray(a, np.float64), np.asarray(b, np.float64)), got, want
    )


def check_second_step(shapes, dtype, mu_dtype, nu_dtype, **options):
    tx = xt.adamw(0.1, 0.9, 0.95, weight_decay=0.0, mu_dtype=mu_dtype, nu_dtype=nu_dtype, **options)
    params, first, grads = ([normal(100 * j + i, s, dtype) for i, s in enumerate(shapes)] for j in range(3))
    with xt.implementation("xla"):
        _, before = tx.step(params, first, tx.init(params))
        _, plain = tx.step(params, grads, before)
    new, state = tx.step(params, grads, before)
    assert_allclose(state.grad_norm, np.sqrt(sum((values(g) ** 2).sum() for g in grads)), rtol=1e-5)
    for i, g in enumerate(map(values, grads)):
        m, v = 0.9 * values(before.mu[i]) + 0.1 * g, 0.95 * values(before.nu[i]) + 0.05 * g * g
        want = values(params[i]) - 0.1 * (m / (1 - 0.9**2)) / (np.sqrt(v / (1 - 0.95**2)) + 1e-8)
        assert_allclose(values(new[i]), want, rtol=max(2e-6, float(jnp.finfo(dtype).eps)), atol=1e-6)
        assert_is_a_neighbour(state.mu[i], m)
        assert_is_a_neighbour(state.nu[i], v)
    # The routes draw the same noise, but their float32 results may differ in the last bit.
    got, want = (np.concatenate([values(x).ravel() for x in (*s.mu, *s.nu)]) for s in (state, plain))
    assert (got != want).mean() < 1e-3


@pytest.mark.must
@pytest.mark.parametrize(
    ("dtype", "mu_dtype", "nu_dtype"), [("bfloat16", "int8", "int8"), ("float32", "bfloat16", "int8")]
)
def test_a_step_is_made_from_the_exact_moments_and_stores_their_neighbours(route, dtype, mu_dtype, nu_dtype):
    check_second_step([(11, 192), (3, 5)], dtype, mu_dtype, nu_dtype)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "moments", "options"),
    [
        ("bfloat16", "int8", dict(max_grad_norm=np.inf)),
        ("float32", "int8", dict(compute_dtype="bfloat16")),
        ("float32", "bfloat16", dict(compute_dtype="bfloat16", max_grad_norm=np.inf)),
    ],
)
def test_every_tile_finds_its_leaf_in_a_full_launch(kernel_route, dtype, moments, options):
    shapes = [(1, 64), (1000, 576), *[(33, 64), (3, 11, 64)] * (MAX_LEAVES // 2 + 1)]
    check_second_step(shapes, dtype, moments, moments, **options)


@pytest.mark.parametrize("dtype", LEAN)
def test_changes_below_the_last_bit_add_up(dtype):
    """Rounding to nearest would leave both moments where the first step put them."""
    tx, ones = lean(dtype, 0.0, 0.999, 0.999), jnp.ones((64, 64))
    _, state = tx.step(ones, ones, tx.init(ones))
    start = values(state.mu).mean(), values(state.nu).mean()
    state = jax.lax.fori_loop(0, 500, lambda _, state: tx.step(ones, 0 * ones, state)[1], state)
    mu, nu = values(state.mu) / start[0], values(state.nu) / start[1]
    assert_allclose([mu.mean(), nu.mean()], 0.999**500, rtol=0.015)  # 4.5 standard errors, in 8 bits
    assert abs(np.corrcoef(mu.ravel(), nu.ravel())[0, 1]) < 0.06


def test_a_scalar_is_rounded_by_the_same_noise_as_an_array_of_one():
    """The kernel sees every leaf as flat."""
    tx = lean("bfloat16", 1e-3)
    scalars, arrays = ([jnp.ones(shape, "bfloat16")] * 8 for shape in ((), (1,)))
    got, want = (jax.tree.map(np.ravel, tx.step(x, x, tx.init(x))) for x in (scalars, arrays))
    assert_same_bits(got, want)


@pytest.mark.parametrize("size", [1e-5, 1.0, 1e18, 1e30])
def test_an_outlier_cannot_make_its_neighbours_take_large_steps(size):
    tx, zeros = lean("int8", 1.0, eps=1e-30, weight_decay=0.0), jnp.zeros((2, 64))
    grads = (size * np.logspace(0, -12, 64) * [[1], [0]]).astype(np.float32)
    _, state = tx.step(zeros, grads, tx.init(zeros))
    new, _ = tx.step(zeros, zeros, state)
    assert_array_equal(state.nu.dense(), values(state.nu))
    assert_array_equal(state.mu.dense(), values(state.mu))
    assert not new[1].any()
    assert np.abs(new[0, grads[0] < 1e19]).max() < 1.5


@pytest.mark.must
def test_a_skipped_step_keeps_every_bit(route):
    tx, params = lean("int8", 0.1, max_grad_norm=1.0), [normal(0, (8, 128), "bfloat16"), normal(1, (8,))]
    with xt.implementation("xla"):
        _, before = tx.step(params, params, tx.init(params))
    after, state = tx.step(params, [params[0], params[1] * np.inf], before)
    assert_same_bits((after, state.mu, state.nu, state.skipped), (params, before.mu, before.nu, 1))


def test_a_skipped_first_step_leaves_the_codes_at_zero(route):
    tx, params = lean("int8", 0.1, max_grad_norm=1.0), normal(0, (2, 64))
    _, state = tx.step(params, params * np.inf, before := tx.init(params))
    assert_same_bits((state.mu, state.nu, state.skipped), (before.mu, before.nu, 1))


def test_only_matrices_of_whole_blocks_get_8_bits():
    params = [jax.ShapeDtypeStruct(shape, "float32") for shape in [(2, 3, 128), (128,), (4, 65), (0, 64)]]
    state = jax.eval_shape(lean("int8", 0.1).init, params)
    assert [(x.dtype.name, x.shape) for x in jax.tree.leaves(state.nu)] == [
        ("uint8", (2, 3, 128)),
        ("uint8", (2, 3, 2)),
        *(("bfloat16", p.shape) for p in params[1:]),
    ]


@pytest.mark.parametrize("dtype", LEAN)
def test_update_stores_what_step_does_and_leaves_frozen_leaves_alone(dtype):
    tx = lean(dtype, 0.1, pack_moments=dtype == "bfloat16")
    params, grads = [normal(0, (2, 64))] * 2, [normal(1, (2, 64)), None]
    stepped, state = tx.step(params, grads, tx.init(params))
    updates, other = tx.update(grads, tx.init(params), params)
    assert_same_bits(other, state)
    assert_allclose(optax.apply_updates(params, updates), stepped, atol=1e-6)
    assert not values(state.unpacked().nu[1]).any()


@pytest.mark.parametrize(
    ("shape", "spec", "gathers"),
    [((4, 64), ("x", None), False), ((3, 128), (None, "x"), False), ((3, 64), (None, "x"), True)],
)
def test_sharded_codes_stay_where_they_are_unless_the_split_cuts_a_block(shape, spec, gathers):
    if jax.device_count() < 2:
        pytest.skip("needs two devices")
    sharding = jax.NamedSharding(jax.make_mesh((2,), ("x",)), jax.P(*spec))
    tx, params = lean("int8", 0.1), jax.device_put(normal(0, shape), sharding)
    step = jax.jit(tx.step).lower(params, params, before := tx.init(params)).compile()
    _, state = step(params, params, before)
    assert_is_a_neighbour(state.mu, 0.1 * values(params))
    assert jax.tree.map(jax.typeof, state.nu) == jax.tree.map(jax.typeof, before.nu)
    assert state.nu.codes.sharding.is_equivalent_to(sharding, 2)
    assert bool(re.search("all-gather|all-to-all|collective-permute", step.as_text())) == gathers


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (
            dict(nu_dtype="float16"),
            TypeError,
            "nu_dtype must be None or one of int8, bfloat16, .* got float16",
        ),
        (dict(mu_dtype="int8", pack_moments=True), ValueError, "pack_moments does not work with int8"),
        (
            dict(nu_dtype="int8", compute_dtype="bfloat16", fp8=True),
            ValueError,
            "fp8 does not work with int8",
        ),
        (dict(mu_dtype="int8"), ValueError, r"state.mu must be int8\[1, 64\]; got float32"),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    params = jnp.ones((1, 64))
    with pytest.raises(error, match=message):
        xt.adamw(0.1, **options).step(params, params, xt.adamw(0.1).init(params))
