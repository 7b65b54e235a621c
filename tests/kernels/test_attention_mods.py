"""The attention kernels with score functions, masks and the other options, against float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xtrain_jax as xt
from tests.support.attention_functions import VARIANTS, composition, variants
from tests.support.hardware import skip_if_too_wide
from tests.support.programmed_attention import check, error, inputs, normal, with_gradients
from xtrain_jax.ops.attention import operand_gradients

pytestmark = pytest.mark.usefixtures("kernel_arch", "kernel_route")
gpu, must, slow = pytest.mark.gpu, pytest.mark.must, pytest.mark.slow


def run(options, arrays, **learnt):
    return jax.device_get(jax.jit(functools.partial(with_gradients, xt.attention, options))(*arrays, learnt))


def assert_repeats(options, arrays, learnt):
    program = jax.jit(functools.partial(with_gradients, xt.attention, options))
    first = jax.device_get(program(*(args := jax.device_put((*arrays, learnt)))))
    for _ in range(8):
        again = jax.device_get(program(*args))
        assert not [name for name, x in first.items() if x.tobytes() != again[name].tobytes()]


@pytest.mark.parametrize(
    ("seed", "sizes"),
    [
        pytest.param(17, (1, 70, 130, 2, 1, 16), marks=[must, pytest.mark.also_interpreted("sm_80")]),
        pytest.param(2, (2, 70, 70, 2, 1, 16), marks=slow),
        pytest.param(19, (1, 130, 70, 1, 1, 72), marks=slow),
        pytest.param(18, (1, 40, 40, 1, 1, 8), marks=slow),
    ],
    ids=str,
)
def test_small_compositions_are_within_twice_plain_jaxs_error(seed, sizes):
    options, learnt = composition(seed, *sizes[:4])
    check(options, inputs(*sizes), **learnt)


@pytest.mark.slow_interpreted
def test_empty_blocks_are_skipped():
    """The first document's NaN would reach the second through any block that both were in, as 0 · NaN."""
    (q, k, v), ids = inputs(1, 512, 512, 1, 1, 8), jnp.arange(512) // 384
    q[:, :384] = k[:, :384] = v[:, :384] = np.nan
    got = run(lambda: dict(mask_mod=lambda b, h, q, k: ids[q] == ids[k]), (q, k, v))
    assert all(np.isfinite(np.float32(x[:, 384:])).all() for x in got.values())


@gpu
@pytest.mark.parametrize("name", VARIANTS)
def test_each_variant_is_within_twice_plain_jaxs_error(name):
    sizes = 2, 600, 700, 4, 2, (64, 128)[VARIANTS.index(name) % 2]
    options, learnt = variants(*sizes[:4])[name]
    check(options, inputs(*sizes), **learnt)


@gpu
@pytest.mark.parametrize("seed", range(24))
def test_random_compositions_are_within_twice_plain_jaxs_error(seed):
    random = np.random.default_rng([seed, 1])
    queries, keys = map(int, random.integers(300, 900, 2))
    heads = [(4, 4), (4, 2), (6, 2), (3, 1)][random.integers(4)]
    sizes = 2, queries, random.choice([queries, keys]).item(), *heads, (64, 128, 256)[seed % 3]
    skip_if_too_wide(sizes[5])
    options, learnt = composition(seed, *sizes[:4])
    check(options, inputs(*sizes, dtype=jnp.float16 if seed % 4 == 3 else jnp.bfloat16), **learnt)


@gpu
@pytest.mark.parametrize("name", ["scalar", "key", "diagonal", "table", "bias", "sinks", "chosen_blocks"])
def test_all_gradients_repeat_to_the_bit(name):
    """With more work tiles than SMs."""
    sizes = 3, 1500, 1500, 8, 4, 64
    options, learnt = variants(*sizes[:4])[name]
    assert_repeats(options, inputs(*sizes), learnt)


def small_and_large(test):
    """Two blocks in the interpreter, and many on a GPU."""
    small = pytest.param((1, 70, 70, 2, 1, 16), id="small", marks=slow)
    return pytest.mark.parametrize(
        "sizes", [small, pytest.param((2, 500, 500, 4, 2, 64), id="large", marks=gpu)]
    )(test)


@small_and_large
def test_nan_at_masked_places_and_in_unused_slots_goes_nowhere(sizes):
    """The first query sees no key, and no query sees the last key or every seventh."""

    def options(w, distance):
        def score_mod(s, b, h, q, k):
            return s * jnp.sqrt(w[h] * distance(q, k)) / 16 - jnp.log(distance(q, k).astype(s.dtype))

        return dict(score_mod=score_mod, mask_mod=lambda b, h, q, k: (q > k) & (k % 7 != 3), return_lse=True)

    arrays, w = inputs(*sizes), np.linspace(0.5, 1, sizes[3], dtype=np.float32)
    want = run(functools.partial(options, distance=lambda q, k: jnp.maximum(q - k, 1)), arrays, w=w)
    arrays[0][:, 0] = arrays[1][:, 3::7] = arrays[2][:, 3::7] = arrays[1][:, -1] = arrays[2][:, -1] = np.nan
    got = run(functools.partial(options, distance=jnp.subtract), arrays, w=w)
    assert all(error(got[name], np.float64(x)) < 1e-3 for name, x in want.items())
    assert not got["out"][:, 0].any() and not got["dq"][:, 0].any() and (got["lse"][:, 0] == -np.inf).all()


@gpu
@pytest.mark.parametrize("low", [-1e9, np.finfo(np.float32).min, -np.inf])
def test_a_huge_negative_bias_acts_as_a_mask(low):
    """Some rows' first blocks are hidden entirely."""
    arrays, bias = inputs(2, 300, 500, 4, 2, 64), normal(0, 300, 500)
    mask = np.arange(500) >= np.arange(300)[:, None]
    want = run(lambda bias: dict(bias=bias, mask=mask, return_lse=True), arrays, bias=bias)
    got = run(
        lambda bias: dict(bias=bias, return_lse=True), arrays, bias=np.where(mask, bias, np.float32(low))
    )
    errors = {name: error(got[name], np.float64(x)) for name, x in want.items()}
    assert max(errors.values()) < 2**-8, errors  # other blocks round anew


@gpu
def test_a_row_whose_biases_are_all_huge_averages_the_values_and_one_of_minus_infinity_gives_zero():
    arrays = inputs(1, 200, 300, 2, 2, 64)
    bias = np.tile(np.float32([0, -1e9, np.finfo(np.float32).min, -np.inf]), 50)[:, None]
    got = run(lambda bias: dict(bias=bias), arrays, bias=bias)
    with xt.implementation("xla"):
        want = run(lambda bias: dict(bias=bias), arrays, bias=bias)
    assert not got["out"][:, 3::4].any() and np.isfinite(got["d_bias"]).all()
    assert all(error(got[name], np.float64(want[name])) < 2**-6 for name in ("out", "dq", "dk", "dv"))


@pytest.mark.parametrize("queries", [pytest.param(70, marks=slow), pytest.param(700, marks=gpu)])
def test_dropout_strikes_the_same_places_on_both_routes(queries):
    """With equal scores and one-hot values, the output is the probabilities."""
    skip_if_too_wide(200)
    q, k = np.zeros((2, queries, 2, 8), jnp.bfloat16), np.zeros((2, 200, 1, 8), jnp.bfloat16)
    v = np.broadcast_to(np.eye(200, dtype=jnp.bfloat16)[:, None], (2, 200, 1, 200))
    got = xt.attention(q, k, v, dropout=0.4, key=jax.random.key(3))
    with xt.implementation("xla"):
        np.testing.assert_array_equal(got > 0, xt.attention(q, k, v, dropout=0.4, key=jax.random.key(3)) > 0)


@pytest.mark.parametrize(
    ("sizes", "rate"),
    [
        pytest.param((1, 40, 70, 2, 1, 16), 0, marks=slow),
        pytest.param((2, 500, 600, 4, 2, 64), 0.25, marks=gpu),
    ],
    ids=str,
)
def test_a_dropout_mask_decides_what_is_kept(sizes, rate):
    keep = normal(5, sizes[0], sizes[3], *sizes[1:3]) > -0.7
    check(lambda: dict(dropout=rate, dropout_mask=keep), inputs(*sizes))


@gpu
def test_layers_under_scan_differ_in_scale_and_window():
    arrays, layers = inputs(2, 600, 600, 4, 2, 64), (np.float32([0.1, 0.2, 0.05]), np.int32([1000, 70, 300]))

    def layer(scale, window):
        return with_gradients(
            xt.attention, lambda: dict(scale=scale, window=window, is_causal=True), *arrays, {}
        )

    looped = jax.jit(lambda layers: jax.lax.map(lambda each: layer(*each), layers))(layers)
    for i, (scale, window) in enumerate(zip(*layers, strict=True)):
        alone = jax.jit(functools.partial(layer, float(scale), int(window)))()
        assert all(error(looped[name][i], np.float64(x)) < 2**-7 for name, x in alone.items())


@gpu
def test_vmap_over_a_learnt_table_gives_each_its_own_gradient():
    arrays, (options, learnt) = inputs(2, 300, 300, 4, 2, 64), variants(2, 300, 300, 4)["diagonal"]
    tables = np.stack([learnt["w"], -learnt["w"], 2 * learnt["w"]])
    together = jax.jit(jax.vmap(lambda w: with_gradients(xt.attention, options, *arrays, {"w": w})))(tables)
    for i, w in enumerate(tables):
        assert all(
            error(together[name][i], np.float64(x)) < 2**-8 for name, x in run(options, arrays, w=w).items()
        )


@pytest.mark.gpu
@pytest.mark.parametrize("setting", ["pallas", "xla"])
@pytest.mark.parametrize("form", ["both", "maximum"])
def test_a_mask_of_two_absolute_values_is_compiled_rightly(setting, form):
    """ptxas 13.0 gets this wrong in plain JAX, so NumPy makes the expected mask."""

    def near(xp, query, key):
        down, across = abs(query // 48 - key // 48), abs(query % 48 - key % 48)
        return (down <= 6) & (across <= 6) if form == "both" else xp.maximum(down, across) <= 6

    q, k, v = inputs(1, 2304, 2304, 1, 1, 64)
    with xt.implementation(setting):
        got = xt.attention(q, k, v, mask_mod=lambda b, h, query, key: near(jnp, query, key))
        want = xt.attention(q, k, v, mask=near(np, *np.indices((2304, 2304))))
    np.testing.assert_array_equal(got, want)


@pytest.mark.slow_interpreted
def test_a_tables_gradient_adds_up_over_spans_of_queries(monkeypatch):
    monkeypatch.setattr(operand_gradients, "SPAN_VALUES", 1)

    def options(table):
        return dict(score_mod=lambda s, b, h, q, k: s + table[h, q % 7, (q + k) % 5], is_causal=True)

    check(options, inputs(1, 140, 70, 2, 1, 8), table=normal(3, 2, 7, 5))
