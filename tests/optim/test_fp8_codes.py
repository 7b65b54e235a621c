"""The codes that AdamW writes for its matrices, and the GEMMs that take them."""

import functools
import weakref

import chex
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import optax
import pytest

import xtrain_jax as xt
from pallas_kernels import target
from pallas_kernels.multi_tensor.apply_fp8 import MAX_LEAVES
from xtrain_jax import training
from xtrain_jax.models.params import in_fp8_products
from xtrain_jax.weights import fp8 as fp8_weights
from xtrain_jax.weights.fp8 import Fp8Weight, codes_as_leaves, codes_hidden

gpu = functools.partial(pytest.param, marks=pytest.mark.gpu)


def normal(seed, shape, dtype="float32"):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape), dtype)


def assert_holds_its_codes(matrix):
    values = np.asarray(matrix.values, np.float64)
    scale = 2.0 ** np.ceil(np.log2(abs(values).max() / 448))
    codes = (values / scale).astype(ml_dtypes.float8_e4m3fn).astype(np.float64)
    want = [scale], np.pad(codes.T, [(0, 0), (0, -len(values) % 128)]), codes
    np.testing.assert_equal([np.asarray(x, np.float64) for x in matrix.codes], want)


def optimizer(rate=1e-3, **options):
    return xt.adamw(rate, **{"compute_dtype": "bfloat16", "fp8": True} | options)


def stepped(tx, params, grads, state=None):
    return jax.jit(tx.step)(params, grads, tx.init(params) if state is None else state)


@pytest.mark.must
@pytest.mark.parametrize(
    ("shapes", "dtype", "options"),
    [
        ([(17, 144), (5,), (17, 144)], "float32", dict(pack_moments=True)),
        pytest.param([(131, 16), (513, 16)], "bfloat16", dict(eps=0.0), marks=pytest.mark.slow_interpreted),
        gpu([(1, 16), (300, 272), (7, 3), (300, 272)], "float32", dict(max_grad_norm=1.0, eps=0.0)),
        gpu([(4099, 2064)] * 3, "float32", dict(compute_dtype="float16")),
        gpu([(130, 144), (9,), (130, 144)], "bfloat16", dict(pack_moments=True)),
        gpu([(16, 32)] * (MAX_LEAVES + 1), "float32", dict(pack_moments=False)),
    ],
    ids=["small", "tall", "no eps", "large", "16-bit", "many"],
)
def test_a_step_writes_the_codes_of_its_copies_and_changes_nothing_else(route, shapes, dtype, options):
    """The first matrix keeps its scale. The last is so small that the step changes it."""
    params, grads = ([normal(seed + i, shape, dtype) for i, shape in enumerate(shapes)] for seed in (0, 100))
    params[-1] *= 1e-5
    tx = optimizer(**options)
    new, state = stepped(tx, params, grads, old := tx.init(params))
    for matrix in (*old.compute_params, *state.compute_params):
        assert isinstance(matrix, xt.RoundedMatrix) == (matrix.shape[-1] % 16 == 0)
        if isinstance(matrix, xt.RoundedMatrix):
            assert_holds_its_codes(matrix)
    kept = [old.compute_params[i].codes.scale == state.compute_params[i].codes.scale for i in (0, -1)]
    assert kept == [True, False]
    chex.assert_trees_all_equal(
        xt.without_codes(state.compute_params), optax.tree.cast(new, tx.update.compute_dtype)
    )
    want, want_state = stepped(optimizer(**options, fp8=False), params, grads)
    got = new, state._replace(compute_params=None)
    chex.assert_trees_all_close(got, (want, want_state._replace(compute_params=None)), rtol=1e-5, atol=1e-9)


@pytest.mark.parametrize("guess", [2.0**-30, pytest.param(np.nan, marks=pytest.mark.slow)])
def test_the_codes_of_the_last_step_do_not_matter(kernel_route, guess):
    tx, params, grads = optimizer(), normal(0, (3, 16)), normal(1, (3, 16))
    state = tx.init(params)
    codes = jax.tree.map(jnp.zeros_like, state.compute_params.codes)._replace(scale=jnp.float32([guess]))
    stale = state._replace(compute_params=Fp8Weight(state.compute_params.values, codes))
    chex.assert_trees_all_equal(stepped(tx, params, grads, stale), stepped(tx, params, grads, state))


@pytest.mark.slow_interpreted
@pytest.mark.parametrize("max_grad_norm", [None, 1.0])
def test_a_gradient_that_is_not_finite_is_skipped_or_makes_the_scale_nan(route, max_grad_norm):
    tx, params = optimizer(max_grad_norm=max_grad_norm), normal(0, (3, 16))
    _, state = stepped(tx, params, params.at[2, 7].set(np.nan))
    if max_grad_norm:
        chex.assert_trees_all_equal(
            *map(codes_as_leaves, (state.compute_params, tx.init(params).compute_params))
        )
    else:
        assert np.isnan(state.compute_params.codes.scale)


@pytest.mark.slow_interpreted
def test_update_takes_the_gradient_of_the_copies_and_leaves_a_frozen_matrix(route):
    tx, params = optimizer(fp8={"a": True, "b": True, "c": False}), dict.fromkeys("abc", normal(0, (3, 16)))
    state = tx.init(params)
    grads = jax.grad(lambda p: (p["a"].values * p["c"]).sum())(state.compute_params) | {"b": None}
    updates, new = jax.jit(tx.update)(grads, state, params)
    assert_holds_its_codes(new.compute_params["a"])
    moved = optax.tree.cast(optax.apply_updates(params, updates), jnp.bfloat16)
    chex.assert_trees_all_equal(xt.without_codes(new.compute_params), moved)
    chex.assert_trees_all_equal(*(codes_as_leaves(s.compute_params["b"]) for s in (new, state)))


def test_only_whole_16_bit_matrices_get_codes():
    with pytest.raises(ValueError, match="fp8 needs a compute_dtype of bfloat16 or float16; got None"):
        optimizer(compute_dtype=None)
    tx, params = optimizer(), normal(0, (4, 16))
    whole = tx.init(params)
    with jax.set_mesh(jax.make_mesh((2,), ("x",), devices=jax.devices("cpu")[:2])):
        split, whole = jax.device_put((params, whole), (jax.P("x"), jax.P()))
        assert isinstance(tx.init(split).compute_params, jax.Array)
        with pytest.raises(ValueError, match="split over devices, which its fp8 codes cannot follow"):
            tx.step(split, split, whole)


def calls(tokens, d):
    """By name, a function of `x`, some matrices and `fp8`; and the matrices' shapes."""
    ones, places = jnp.ones(d), jnp.arange(tokens)
    return {
        "linear": (xt.linear, [(d, 32)]),
        "residual": (lambda x, w, fp8: xt.linear(x, w, residual=x, fp8=fp8), [(d, d)]),
        "mlp": (lambda x, *w, fp8: xt.norm_mlp(x, ones, *w, fp8=fp8), [(d, 96), (48, d)]),
        "qkv": (lambda x, w, fp8: xt.norm_qkv(x, ones, w, places, heads=1, kv_heads=1, fp8=fp8), [(d, 192)]),
        "loss": (functools.partial(xt.linear_cross_entropy, labels=places % 7), [(41, d)]),
    }


def with_gradients(function, x, matrices, fp8=True):
    """`matrices` may have their codes as leaves, to come through `jit`."""
    outputs, pull_back = jax.vjp(lambda x, w: function(x, *w, fp8=fp8), x, codes_hidden(matrices))
    return outputs, pull_back(outputs)


def with_codes(matrices):
    return codes_as_leaves(jax.tree.map(xt.RoundedMatrix.of, matrices))


def arguments(name, tokens, d):
    function, shapes = calls(tokens, d)[name]
    matrices = [normal(i, shape, "bfloat16") / 8 for i, shape in enumerate(shapes, 1)]
    return functools.partial(with_gradients, function), normal(0, (tokens, d), "bfloat16"), matrices


@pytest.mark.slow_interpreted
@pytest.mark.parametrize("name", calls(1, 1))
def test_a_rounded_matrix_gives_the_bits_of_its_values(route, name):
    function, x, matrices = arguments(name, 24, 16)
    run, rounded = jax.jit(function, static_argnums=2), with_codes(matrices)
    for fp8 in (True, False)[: 1 + (route == "xla")]:
        chex.assert_trees_all_equal(run(x, rounded, fp8), run(x, matrices, fp8))


@pytest.mark.parametrize("name", calls(1, 1))
def test_no_kernel_rounds_a_rounded_matrix_again(name):
    function, x, matrices = arguments(name, 512, 64)

    def rounds(matrices):
        return "fp8_weights" in xt.testing.lower_for_hopper(function, x, matrices).as_text()

    assert not rounds(with_codes(matrices))
    if name == "linear":  # A cast of the tree spoils the codes.
        assert rounds(matrices) and rounds(optax.tree.cast(with_codes(matrices), x.dtype))


def test_the_codes_go_from_the_state_through_grad_to_the_kernels():
    tx, x = optimizer(), jax.ShapeDtypeStruct((512, 64), jnp.bfloat16)

    def step(params, state, x):
        return tx.step(
            params, jax.grad(lambda w: xt.linear(x, w, fp8=True).sum())(state.compute_params), state
        )

    params = jax.ShapeDtypeStruct((64, 32), jnp.float32)
    text = xt.testing.lower_for_hopper(step, params, jax.eval_shape(tx.init, params), x).as_text()
    assert "adamw_fp8" in text and "fp8_weights" not in text


@pytest.mark.parametrize(
    "change",
    [
        lambda tree: jax.tree.map(lambda leaf: leaf * 0.5, tree),
        lambda tree: jax.tree.map(lambda leaf: leaf * 0.5 if leaf.dtype == jnp.bfloat16 else leaf, tree),
        lambda tree: jax.tree.map(lambda a, b: (a + b) / 4, tree, tree),
        lambda tree: jax.jit(lambda tree: jax.tree.map(lambda leaf: leaf * 0.5, tree))(tree),
        lambda tree: jax.jvp(lambda tree: jax.tree.map(lambda leaf: leaf * 0.5, tree), (tree,), (tree,))[0],
    ],
    ids=["all", "by dtype", "of two", "jit", "jvp"],
)
def test_arithmetic_leaves_no_stale_codes(change):
    copies = optimizer().init({"w": normal(0, (16, 16))}).compute_params
    changed = change(copies)["w"]
    assert isinstance(changed, jax.Array)
    np.testing.assert_array_equal(changed, copies["w"].values * 0.5)


def on_floats(function, *trees):
    return jax.tree.map(lambda x, *y: function(x, *y) if jnp.issubdtype(x.dtype, jnp.floating) else x, *trees)


def thirds(state):
    return on_floats(lambda x: x / 3, state)


EDITS = {
    "floats": lambda a, b: thirds(a),
    "one dtype": lambda a, b: jax.tree.map(lambda x: x + 1 if x.dtype == jnp.bfloat16 else x, a),
    "all but the values": lambda a, b: jax.tree.map(lambda x: x if x.dtype == jnp.bfloat16 else x * 2, a),
    "mean of floats": lambda a, b: on_floats(lambda x, y: (x + y) / 2, a, b),
    "mean": lambda a, b: jax.tree.map(lambda x, y: 0.9 * x + 0.1 * y, a, b),
    "sum": lambda a, b: jax.tree.map(jnp.add, a, b),
    "jit": lambda a, b: jax.jit(thirds)(a),
    "closure": lambda a, b: jax.jit(lambda c: on_floats(lambda x: x * c, a))(0.3),
    "scan": lambda a, b: jax.lax.scan(lambda state, _: (thirds(state), None), a, length=2)[0],
    "host": lambda a, b: on_floats(np.negative, jax.device_get(a)),
    "replace": lambda a, b: thirds(a._replace(compute_params=b.compute_params)),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_an_edit_of_the_state_leaves_no_stale_codes(edit):
    states = [optimizer().init(normal(i, (16, 16)) * 4**i) for i in range(2)]
    edited = edit(*states)
    assert jax.tree.structure(edited) == jax.tree.structure(states[0])
    assert_holds_its_codes(edited.compute_params)
    want = edit(*xt.without_codes(states)).compute_params
    np.testing.assert_array_equal(edited.compute_params.values, want)


def test_the_kernels_see_an_edit_of_the_states_floats(kernel_route):
    x, w = normal(0, (8, 16), "bfloat16"), normal(1, (16, 16))
    state = thirds(optimizer().init(w))
    got = jax.jit(lambda state: xt.linear(x, state.compute_params, fp8=True))(state)
    np.testing.assert_array_equal(got, xt.linear(x, w.astype(x.dtype) / 3, fp8=True))


def test_a_state_that_only_passes_through_jit_is_not_rounded_again(monkeypatch):
    tx, params = optimizer(max_grad_norm=1.0), normal(0, (16, 16))
    state, x = training.init_state(tx, params), normal(1, (8, 16), "bfloat16")
    step = jax.jit(
        functools.partial(training.train_step, lambda w, x: (xt.linear(x, w, fp8=True).sum(), 1), tx)
    )
    assert "_codes_of" not in xt.testing.lower_for_hopper(step, state, x).as_text()
    state, _ = step(state, x)
    monkeypatch.setattr(fp8_weights, "_codes_of", lambda _: pytest.fail("It was rounded again."))
    assert_holds_its_codes(step(state, x)[0].optimizer.compute_params)


def test_a_tree_of_specs_like_the_state_has_one_for_each_copy():
    specs = jax.tree.map(lambda _: jax.P(), optimizer().init({"w": normal(0, (16, 16))}))
    assert specs.compute_params == {"w": jax.P()}


def test_jits_cache_serves_every_rounded_matrix_and_keeps_none_alive():
    function = jax.jit(lambda w: w.sum())
    matrix, other = (xt.RoundedMatrix.of(normal(i, (16, 16), "bfloat16")) for i in range(2))
    function(matrix)
    with jax.no_tracing():
        function(other)
    alive = [weakref.ref(x) for x in (matrix.values, *matrix.codes)]
    del matrix
    assert not any(ref() is not None for ref in alive)


@pytest.mark.slow_interpreted
def test_multisteps_takes_the_gradient_of_the_copies(route):
    x, params = normal(0, (8, 16), "bfloat16"), {"w": normal(1, (16, 16))}

    def trained(fp8):
        tx = optax.MultiSteps(optimizer(0.1, fp8=fp8), 2)

        @jax.jit
        def step(params, state):
            copies = state.inner_opt_state.compute_params
            grads = jax.grad(lambda p: jnp.square(xt.linear(x, p["w"], fp8=True)).sum())(copies)
            updates, state = tx.update(grads, state, params)
            return optax.apply_updates(params, updates), state

        return functools.reduce(lambda carry, _: step(*carry), range(4), (params, tx.init(params)))

    (got, state), (want, _) = trained(fp8=True), trained(fp8=False)
    assert_holds_its_codes(state.inner_opt_state.compute_params["w"])
    assert abs(got["w"] - params["w"]).mean() > 0.1
    chex.assert_trees_all_close(got, want, atol=1e-6)


@pytest.mark.parametrize("name", ["linear", "loss"])
def test_a_rounded_matrix_composes_with_jax(name):
    function, (shape,) = calls(4, 16)[name]
    x, w = normal(0, (2, 4, 16), "bfloat16"), normal(1, shape, "bfloat16")

    def total(x, w):
        return jax.checkpoint(functools.partial(function, fp8=True))(x, w).sum()

    def transformed(w, x):
        w = codes_hidden(w)
        summed = jax.grad(lambda w: jax.vmap(total, (0, None))(x, w).sum())(w)
        second = jax.grad(lambda x: (jax.grad(total)(x, w) ** 2).sum())(x[0])
        return summed, second, jax.jvp(lambda x: total(x, w), (x[0],), (x[1],))

    with jax.set_mesh(jax.make_mesh((2,), ("x",), devices=jax.devices("cpu")[:2])), xt.implementation("xla"):
        w, x = jax.device_put((w, x), (jax.P(), jax.P(None, "x")))
        chex.assert_trees_all_equal(*(jax.jit(transformed)(each, x) for each in (with_codes(w), w)))


@pytest.mark.slow
def test_a_model_with_codes_is_saved_quantised_and_sampled_as_its_values_are(tmp_path):
    config = xt.ModelConfig(vocab_size=32, width=64, layers=1, heads=1, kv_heads=1, head_dim=16, mlp_width=64)
    params = optimizer(fp8=in_fp8_products).init(xt.init_params(config, jax.random.key(0))).compute_params
    plain = xt.without_codes(params)
    xt.save_pretrained(tmp_path, config, params)
    chex.assert_trees_all_equal(xt.load_pretrained(tmp_path)[1], plain)
    for function in (
        xt.quantize_params,
        functools.partial(xt.generate, prompts=[[1]], max_tokens=2, temperature=0),
    ):
        chex.assert_trees_all_equal(function(config, params), function(config, plain))


@pytest.mark.lowering
def test_the_most_matrices_of_a_launch_lower_for_hopper():
    tx, params = optimizer(pack_moments=False), [jax.ShapeDtypeStruct((130, 48), jnp.float32)] * MAX_LEAVES
    with target.assume(target.H100):
        state = jax.eval_shape(tx.init, params)
    assert "adamw_fp8" in xt.testing.lower_for_hopper(tx.update, params, state, params).as_text()
