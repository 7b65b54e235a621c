"""What `xt.attention`'s functions and options mean, and how they compose with JAX.

tests/kernels/test_attention_mods.py has the kernels' numbers, and tests/contract/ the rest of the contract.
"""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType

import xtrain_jax as xt
from pallas_kernels import target
from tests.support.attention_functions import VARIANTS, composition, variants
from tests.support.compilations import compilations
from tests.support.programmed_attention import (
    error,
    inputs,
    kept_by_dropout,
    normal,
    textbook,
    with_gradients,
)
from xtrain_jax.ops.attention import reference

slow = pytest.mark.slow
SIZES = 2, 13, 13, 4, 2, 4
ARRAYS = inputs(*SIZES, dtype=np.float32)


def program(options, attend=xt.attention):
    return jax.jit(functools.partial(with_gradients, attend, options))


def assert_close(got, want, bound=1e-5):
    errors = jax.tree.map(lambda x, y: error(x, np.asarray(y, np.float64)), got, want)
    assert max(jax.tree.leaves(errors)) < bound, errors


def check(options, sizes=SIZES, **learnt):
    """In float64, where only the order of the sums differs from the textbook's."""
    with jax.enable_x64():
        args = jax.tree.map(lambda x: np.asarray(x, np.float64), (*inputs(*sizes), learnt))
        assert_close(program(options)(*args), program(options, textbook)(*args), 1e-12)


def scored(function):
    return lambda **learnt: dict(score_mod=functools.partial(function, **learnt))


def reasons_for_xla(options, **learnt):
    with target.assume(target.H100):
        entries = xt.explain(program(options), *inputs(2, 64, 64, 4, 2, 8), learnt)
    assert {entry.op for entry in entries} >= {"attention", "attention backward"}
    return {entry.reason for entry in entries if entry.route == "xla"}


@pytest.mark.parametrize(
    "seed", [2, 17, *(pytest.param(seed, marks=slow) for seed in (0, 4, 7, 12, 18, 20, 22))]
)
def test_random_compositions_match_the_textbook(seed):
    sizes = 2, 30, (30, 37)[seed % 2], 4, 2, 4
    options, learnt = composition(seed, *sizes[:4])
    check(options, sizes, **learnt)


@slow
@pytest.mark.parametrize("seed", [3, 19, 22])
def test_long_inputs_which_xla_takes_in_spans_match_it_too(seed):
    sizes = 1, 530, (530, 500)[seed % 2], 2, 1, 4
    assert sizes[1] * sizes[2] > reference.MAX_KEPT_SCORES
    options, learnt = composition(seed, *sizes[:4])
    check(options, sizes, **learnt)


INDEXING = {
    "negative-and-beyond": lambda s, b, h, q, k, w: s * w[0, -1, q - k] + w[1, 2, k + 60] + w[h + 3, k, 0],
    "filled": lambda s, b, h, q, k, w: s + jnp.take(w[0, 0], q * k % 7) + w.at[h, 9 * q, k].get(fill_value=0),
    "transposed-and-repeated": lambda s, b, h, q, k, w: s * w[0, q, q] + w[h][q][k] + w[h, k, q],
    "no-score": lambda s, b, h, q, k, w: w[h, 0, k],
    "switch": lambda s, b, h, q, k, w: lax.switch(h, [jnp.sin, lambda s: s * w[0, q, 0], jnp.abs], s),
    "buckets": lambda s, b, h, q, k, w: s + w[h, 0, jnp.searchsorted(jnp.array([1, 2, 5]), abs(q - k))],
}


@slow
@pytest.mark.parametrize("name", INDEXING)
def test_indexing_means_what_it_does_in_jax_and_keeps_the_kernels(name):
    check(scored(INDEXING[name]), w=normal(0, 4, 64, 64))
    assert not reasons_for_xla(scored(INDEXING[name]), w=normal(0, 4, 64, 64))


@slow
@pytest.mark.parametrize("name", VARIANTS)
def test_on_hopper_each_variant_takes_the_kernels(name):
    options, learnt = variants(2, 64, 64, 4)[name]
    assert not reasons_for_xla(options, **learnt)


def looped(s, b, h, q, k, w):
    return lax.fori_loop(0, 3, lambda i, s: jnp.sin(s) * w[i], s)


def noisy(s, b, h, q, k, w):
    return s * w[h] + jax.random.normal(jax.random.fold_in(jax.random.key(0), 64 * q + k))


@pytest.mark.parametrize(
    ("function", "primitive"),
    [
        (looped, "scan"),
        pytest.param(noisy, "random_fold_in", marks=slow),
        pytest.param(lambda s, b, h, q, k, w: s + w[jnp.int32(s > 0)], "dynamic_slice", marks=slow),
    ],
)
def test_a_function_that_no_kernel_runs_is_right_and_explain_names_the_primitive(function, primitive):
    check(scored(function), w=normal(0, 4))
    (reason,) = reasons_for_xla(scored(function), w=normal(0, 4))
    assert f"needs {primitive}" in reason


@slow
def test_its_memory_is_linear_in_the_length():
    def options(w):
        def score_mod(s, b, h, q, k):
            return looped(s, b, h, q, k, w) + w[jnp.clip(q - k, 0, 3)]

        return dict(score_mod=score_mod, mask_mod=lambda b, h, q, k: (q ^ k) % 3 > 0, is_causal=True)

    def temporaries(length):
        compiled = program(options).lower(*inputs(1, length, length, 1, 1, 8), {"w": normal(0, 4)}).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporaries(8192) < 4.4 * temporaries(2048)


def test_nan_at_masked_places_and_in_unused_slots_goes_nowhere():
    """The first query sees no key, and no query sees the fourth key or the last."""

    def options(w, distance):
        def score_mod(s, b, h, q, k):
            return s * jnp.sqrt(w[h] * distance(q, k)) - w[k % 4] * jnp.log(distance(q, k) * 1.0)

        return dict(score_mod=score_mod, mask_mod=lambda b, h, q, k: (q > k) & (k != 3), return_lse=True)

    (q, k, v), learnt = (x.copy() for x in ARRAYS), {"w": np.float32([1, 2, 3, 4])}
    safe = functools.partial(options, distance=lambda q, k: jnp.maximum(q - k, 1))
    want = program(safe, textbook)(*ARRAYS, learnt)
    q[:, 0] = k[:, [3, -1]] = v[:, [3, -1]] = np.nan
    got = program(functools.partial(options, distance=jnp.subtract))(q, k, v, learnt)
    assert_close(got, want)
    assert not got["out"][:, 0].any() and (got["lse"][:, 0] == -np.inf).all()


def test_a_huge_negative_bias_acts_as_a_mask_and_a_row_of_minus_infinity_gives_zero():
    bias, mask = normal(0, 13, 13), np.tri(13, dtype=bool)
    biased = program(functools.partial(dict, return_lse=True))
    want = program(functools.partial(dict, mask=mask, return_lse=True))(*ARRAYS, {"bias": bias})
    for low in (-1e9, np.finfo(np.float32).min, -np.inf):
        assert_close(biased(*ARRAYS, {"bias": np.where(mask, bias, np.float32(low))}), want)
    nothing = biased(*ARRAYS, {"bias": bias - np.inf})
    assert (nothing.pop("lse") == -np.inf).all() and not any(x.any() for x in nothing.values())


def test_bias_and_mask_are_those_of_jax_nn():
    options = dict(bias=normal(0, 1, 4, 13, 13), mask=normal(1, 2, 1, 13, 13) > -1)
    assert_close(xt.attention(*ARRAYS, **options), jax.jit(jax.nn.dot_product_attention)(*ARRAYS, **options))


@pytest.mark.parametrize(("shape", "rate"), [((2, 4, 13, 13), 0.25), ((13, 13), 0)], ids=str)
def test_a_dropout_mask_decides_what_is_kept(shape, rate):
    check(lambda: dict(dropout=rate, dropout_mask=normal(5, *shape) > -0.7, is_causal=True))


def test_dropout_keeps_its_share_with_no_pattern_along_any_axis():
    """Each bound is five standard deviations of independent draws."""
    keys = jax.random.split(jax.random.key(0))
    kept = np.array([kept_by_dropout((2, 2, 256, 256), 0.3, key) for key in keys])
    z = (kept - 0.7) / (0.3 * 0.7) ** 0.5
    assert abs(z.mean()) < 5 / z.size**0.5
    assert max(abs(z.mean(axis)).max() for axis in (3, 4)) < 5 / 256**0.5
    neighbours = [z[1:] * z[:-1] for z in (np.moveaxis(z, axis, 0) for axis in range(z.ndim))]
    squares = z[..., 1:, 1:] * z[..., :-1, :-1] * z[..., 1:, :-1] * z[..., :-1, 1:]
    assert all(
        abs(x.mean()) < 5 / x.size**0.5
        for x in (*neighbours, squares, z[0, 0] * z[0, 0].mT * np.tri(256, k=-1))
    )


def test_a_new_value_or_a_new_function_with_the_same_code_compiles_nothing():
    def attend(function, table, prefix):
        mods = dict(score_mod=lambda s, b, h, q, k: s + table[k], mask_mod=lambda b, h, q, k: k < prefix)
        return function(*ARRAYS, **mods, scale=prefix)

    first, second = jax.device_put([(normal(0, 13), np.int32(2)), (normal(1, 13), np.int32(3))])
    attend(xt.attention, *first)
    with compilations() as compiled:
        got = attend(xt.attention, *second)
    assert not compiled
    assert_close(got, jax.jit(attend, static_argnums=0)(textbook, *second))


def test_a_function_is_read_again_when_what_it_closes_over_has_changed():
    def only(batch, head, query, key):
        return key == chosen

    for chosen in (1, 2):
        np.testing.assert_array_equal(xt.attention(*ARRAYS, mask_mod=only)[:, 0, ::2], ARRAYS[2][:, chosen])


def test_layers_under_scan_differ_in_scale_and_window():
    layers = np.float32([0.5, 2]), np.int32([100, 3])
    looped = lax.map(lambda each: xt.attention(*ARRAYS, scale=each[0], window=each[1]), layers)
    for got, scale, window in zip(looped, *layers, strict=True):
        assert_close(got, jax.jit(functools.partial(textbook, scale=scale, window=window))(*ARRAYS))


def test_vmap_of_grad_over_captured_arrays_gives_each_its_own_gradient():
    def options(w, length):
        score_mod = variants(*SIZES[:4])["diagonal"].options(w)["score_mod"]
        return dict(score_mod=score_mod, mask_mod=lambda b, h, q, k: k < length)

    def mapped(attend):
        def one(w, length):
            return with_gradients(attend, functools.partial(options, length=length), *ARRAYS, {"w": w})

        return jax.jit(jax.vmap(one))(normal(0, 2, 4, 17), np.int32([5, 9]))

    assert_close(mapped(xt.attention), mapped(textbook))


def test_batch_counts_the_leading_axes_row_by_row_and_is_0_without_any():
    def which(batch, head, query, key):
        return key == batch

    v = np.broadcast_to(np.arange(6.0, dtype=np.float32)[:, None, None], (2, 3, 6, 1, 1))
    np.testing.assert_array_equal(xt.attention(v, v, v, mask_mod=which)[..., 0, 0, 0], [[0, 1, 2], [3, 4, 5]])
    np.testing.assert_array_equal(xt.attention(v[0, 0], v[0, 0], v[0, 0] + 7, mask_mod=which), 7)


@pytest.mark.parametrize(
    ("name", "split", "axis_type"),
    [
        ("diagonal", P("model"), AxisType.Explicit),
        ("batch", P("data", "model"), AxisType.Explicit),
        *(
            pytest.param(*each, marks=slow)
            for each in [
                ("table", P("model"), AxisType.Explicit),
                ("query", P("data"), AxisType.Explicit),
                ("dropout", P(), AxisType.Explicit),
                ("documents", P(), AxisType.Explicit),
                ("band_by_head", P(), AxisType.Explicit),
                ("diagonal", P("model"), AxisType.Auto),
                ("dropout", P(), AxisType.Auto),
            ]
        ),
    ],
    ids=str,
)
def test_on_a_mesh_batch_and_head_are_global_and_captured_arrays_are_not_gathered(name, split, axis_type):
    options, learnt = variants(*SIZES[:4])[name]

    @jax.jit
    def step(*args):
        out, pull_back = jax.vjp(lambda arrays, learnt: xt.attention(*arrays, **options(**learnt)), *args)
        return out, pull_back(out)

    want = jax.device_get(step(ARRAYS, learnt))
    mesh = jax.make_mesh((2, 2), ("data", "model"), (axis_type,) * 2, devices=jax.devices("cpu")[:4])
    with jax.set_mesh(mesh):
        placed = jax.device_put(ARRAYS, P("data", None, "model")), jax.device_put(learnt, split)
        compiled = step.lower(*placed).compile()
        assert "all-gather" not in compiled.as_text()
        assert_close(compiled(*placed), want)


def test_functions_may_loop_on_a_mesh_and_compile_once():
    def attend(function, q, k, v, starts):
        def score_mod(s, b, h, q, k):
            doubled = lax.while_loop(lambda x: x < starts[b, 1], lambda x: 2 * x + h, abs(q - k) + 1)
            last, each = lax.scan(lambda s, x: (jnp.sin(s + x), s), s, starts[b] / doubled, reverse=True)
            return last * each[0]

        def mask_mod(b, h, q, k):
            return jnp.searchsorted(starts[b], q, "right") == jnp.searchsorted(starts[b], k, "right")

        return function(q, k, v, score_mod=score_mod, mask_mod=mask_mod)

    args = *ARRAYS, np.int32([[2, 9], [5, 6]])
    want = jax.device_get(jax.jit(attend, static_argnums=0)(textbook, *args))
    with jax.set_mesh(jax.make_mesh((2,), ("data",), devices=jax.devices("cpu")[:2])):
        attend(xt.attention, *(placed := jax.device_put(args, (*[P("data")] * 3, P()))))
        with compilations() as compiled:
            assert_close(attend(xt.attention, *placed), want)
    assert not compiled


@pytest.mark.lowering
def test_with_x64_a_mask_may_compute_in_64_bits(x64):
    def options():
        return dict(
            mask_mod=lambda b, h, q, k: q.astype(int) * 2**33 > k, score_mod=lambda s, b, h, q, k: s + q / 3
        )

    lowered = xt.testing.lower_for_hopper(program(options), *inputs(1, 64, 64, 1, 1, 8), {})
    assert "attention_backward" in lowered.as_text()


@pytest.mark.gpu
def test_layers_and_passes_that_share_a_traced_mask_evaluate_it_once(kernel_route):
    def evaluations(layers):
        def loss(x, ids):
            for _ in range(layers):
                x = xt.attention(x, x, x, mask_mod=lambda b, h, q, k: (ids[q] ^ ids[k]) < 12345)
            return x.astype(np.float32).sum()

        step = jax.jit(jax.grad(loss)).lower(
            inputs(1, 1024, 1024, 2, 2, 64)[0], np.arange(1024, dtype=np.int32)
        )
        return len(re.findall(r"constant\(12345\)", step.compile().as_text()))

    assert 0 < evaluations(3) <= evaluations(1)


@pytest.mark.parametrize(
    "options",
    [dict(soft_cap=2.0), dict(return_lse=True), dict(sinks=normal(0, 4)), dict(scale=jnp.float32(1))],
    ids=min,
)
def test_sm_100_takes_our_kernel_for_options_that_cudnn_lacks(options):
    with target.assume(target.named("sm_100")):
        (entry,) = xt.explain(functools.partial(xt.attention, **options), *inputs(2, 64, 64, 4, 2, 8))
    assert entry.route == "pallas"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(score_mod=normal(0, 13)), "score_mod must be a function; got ndarray. Pass an array as bias"),
        (dict(score_mod=lambda s, b, h, q, k: s[None]), r"must return one number; got float32\[1\]"),
        (dict(score_mod=lambda s, b, h, q, k: q > k), r"score_mod .* one number; got bool\[\]"),
        (dict(score_mod=lambda s, b, h, q, k: None), "score_mod .* got None"),
        (dict(mask_mod=lambda b, h, q, k: q - k), r"mask_mod .* one bool; got int32\[\]"),
        (dict(score_mod=lambda s, b, h, q, k: s + normal(0, 4)[h]), "score_mod .* jnp.asarray"),
        (dict(mask_mod=lambda b, h, q, k: q > k or k < 3), r"mask_mod .* jnp.where"),
        (dict(bias=normal(0, 3, 13, 13)), r"bias must broadcast to .* \[2, 4, 13, 13\]; got \[3, 13, 13\]"),
        (dict(bias=np.ones(13, bool)), "bias must be a real float array"),
        (dict(mask=normal(0, 13)), "mask must be booleans.* Pass floats as bias"),
        (dict(sinks=normal(0, 2)), r"sinks must have shape \[heads\] = \[4\]; got \[2\]"),
        (dict(soft_cap=0), "soft_cap must be positive"),
        (dict(scale=normal(0, 4)), "scale must be one real number"),
        (dict(window=jnp.float32(3)), "window .* must be an integer"),
        (dict(dropout=0.1), "needs a key"),
        (dict(dropout_mask=np.ones(1)), "dropout_mask must be booleans"),
        (dict(dropout_mask=np.ones((7, 7), bool)), "dropout_mask must broadcast"),
        (dict(dropout_mask=True, key=jax.random.key(0)), "got both"),
        (dict(dropout=0.1, key=7), "key must be one random key"),
        (dict(dropout=1.0, key=jax.random.key(0)), "dropout must be at least 0 and below 1"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        xt.attention(*ARRAYS, **options)
