"""The loss with a bias, a soft cap and label smoothing, and `weighted_losses`, which it is a case of."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import xtrain_jax as xt
from pallas_kernels import target
from xtrain_jax.ops.cross_entropy.api import weighted_losses
from xtrain_jax.ops.cross_entropy.terms import LossCoefficients

BF16 = jnp.bfloat16
gpu, slow = pytest.mark.gpu, pytest.mark.slow
SMALL = 67, 16, 70  # In chunks of 48 tokens the second is padded, and the vocabulary ends inside a tile.
# Of a gradient's norm, by the operands' dtype: a few roundings to it. In fp8 the logits' gradient is e5m2.
TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "float16": 2**-10, "bfloat16": 2**-7, "fp8": 2**-3}


def draw(tokens, d, vocab, dtype=BF16, *, padding=None):
    """`x`, the table, the bias, the weights and the labels. Class 0 and the last five may be padding."""
    rng, wide = np.random.default_rng(0), np.promote_types(dtype, "f")
    x, table = rng.normal(size=(tokens, d)), (rng.normal(size=(vocab, d)) + 0.3) * 2 / d**0.5
    bias, labels = rng.normal(size=vocab), rng.integers(1, vocab - 5, tokens, np.int32)
    labels[1] = -100
    if padding is not None:
        bias[0] = bias[-5:] = padding
    weights = rng.uniform(0.5, 1.5, tokens)
    return x.astype(dtype), table.astype(dtype), bias.astype(wide), weights.astype(wide), labels


def logits_of(x, table, bias, soft_cap=None, logit_scale=1):
    logits = logit_scale * (x @ table.T) + bias[None]
    return logits if soft_cap is None else soft_cap * jnp.tanh(logits / soft_cap)


def by_optax(x, table, bias, weights, labels, *, soft_cap=None, label_smoothing=0, z_loss=0, **options):
    logits, weights = logits_of(x, table, bias, soft_cap), weights * (labels >= 0)
    if label_smoothing:
        smooth = optax.smooth_labels(jax.nn.one_hot(labels, len(table)), label_smoothing)
        losses = optax.softmax_cross_entropy(logits, smooth)
    else:
        losses = optax.softmax_cross_entropy_with_integer_labels(
            logits, jnp.where(labels < 0, labels[0], labels)
        )
    losses = weights * (losses + z_loss * jax.nn.logsumexp(logits, 1) ** 2)
    reduced = {"none": losses, "sum": losses.sum(), "mean": losses.sum() / weights.sum()}
    return reduced[options.get("reduction", "mean")]


def ours(x, table, bias, weights, labels, **options):
    table = table.T if options.get("transpose_table") else table
    return xt.linear_cross_entropy(x, table, labels, bias=bias, weights=weights, **options)


def with_gradients(function, **options):
    """The result, and the gradients of all arguments but the last, under a cotangent that is not 1."""

    def run(*args):
        value, pull_back = jax.vjp(lambda *floats: function(*floats, args[-1], **options), *args[:-1])
        cotangent = jnp.cos(1 + jnp.arange(value.size, dtype=value.dtype)).reshape(value.shape)
        return value, *pull_back(cotangent)

    return jax.jit(run)


def assert_right(got, oracle, args, tolerance, **options):
    with jax.enable_x64():
        wide = jax.tree.map(lambda y: np.asarray(y, np.float64), args[:-1])
        want = jax.device_get(with_gradients(oracle, **options)(*wide, args[-1]))
    errors = jax.tree.map(lambda y, z: np.linalg.norm(np.float64(y) - z) / np.linalg.norm(z), got, want)
    assert all(error < tolerance for error in jax.tree.leaves(errors)), errors
    assert errors[0] < max(
        tolerance**2, min(tolerance, 1e-5)
    )  # A loss is not rounded to the operands' dtype.


def check(args, **options):
    tolerance = TOLERANCES["fp8" if options.get("fp8") else args[0].dtype.name]
    assert_right(with_gradients(ours, **options)(*args), by_optax, args, tolerance, **options)


@pytest.mark.parametrize(
    "options",
    [
        dict(label_smoothing=0.1, z_loss=0.01),
        dict(soft_cap=3.0, reduction="none", transpose_table=True),
        dict(soft_cap=3.0, label_smoothing=0.2, z_loss=0.01, reduction="sum"),
        dict(soft_cap=3.0, label_smoothing=1.0, reduction="none"),
    ],
    ids=str,
)
def test_float64_is_as_optax(x64, options):
    check(draw(*SMALL, np.float64), chunk_tokens=48, **options)


@pytest.mark.parametrize(
    ("padding", "options"),
    [
        pytest.param(-np.inf, dict(soft_cap=3.0, z_loss=0.01), marks=pytest.mark.must),
        pytest.param(-np.inf, dict(reduction="none", z_loss=0.01), marks=slow),
        pytest.param(-1e30, dict(reduction="sum"), marks=slow),
        pytest.param(None, dict(label_smoothing=0.1, transpose_table=True), marks=slow),
        pytest.param(None, dict(label_smoothing=0.1, soft_cap=3.0), marks=slow),
        pytest.param(None, dict(soft_cap=3.0, fp8=True), marks=slow),
    ],
    ids=str,
)
def test_bfloat16_is_as_optax_with_classes_that_are_padding(route, padding, options):
    check(draw(*SMALL, padding=padding), chunk_tokens=48, **options)


@pytest.mark.usefixtures("kernel_arch")
@pytest.mark.also_interpreted("sm_80")
def test_a_bias_under_a_cap_is_as_optax_on_every_architecture(kernel_route):
    check(draw(*SMALL, padding=-1e30), soft_cap=3.0, transpose_table=True)


def test_float16_is_as_optax():
    check(draw(*SMALL, np.float16), soft_cap=3.0, label_smoothing=0.1, reduction="sum")


def test_smoothing_onto_a_class_of_minus_infinity_is_infinite():
    x, table, bias, _, labels = draw(*SMALL, np.float32, padding=-np.inf)
    losses = ours(x, table, bias, None, labels, label_smoothing=0.1, reduction="none")
    assert losses.tolist() == np.where(labels < 0, 0, np.inf).tolist()


def combined(x, table, bias, coefficients, labels, *, summed, **options):
    logits = logits_of(x, table, bias, **options)
    lse, at_label = jax.nn.logsumexp(logits, 1), logits[jnp.arange(len(x)), labels]
    losses = sum(
        c * y for c, y in zip(coefficients, (lse - at_label, at_label, logits.mean(1), lse**2), strict=True)
    )
    return losses.sum() if summed else losses


def weighted(x, table, bias, coefficients, labels, **options):
    return weighted_losses(x, table, labels, coefficients, bias=bias, **options)


@pytest.mark.parametrize(
    "options",
    [dict(summed=True), pytest.param(dict(summed=False, soft_cap=3.0), marks=slow)],
    ids=str,
)
def test_each_term_has_its_own_coefficients_and_the_logits_a_scale(route, options):
    x, table, bias, _, labels = draw(*SMALL)
    coefficients = LossCoefficients(*np.random.default_rng(1).uniform(0, 0.5, (4, len(x))).astype(np.float32))
    args, options = (x, table, bias, coefficients, abs(labels) % len(table)), dict(options, logit_scale=0.7)
    assert_right(
        with_gradients(weighted, **options)(*args), combined, args, TOLERANCES["bfloat16"], **options
    )


@pytest.mark.skipif(jax.device_count() < 4, reason="needs 4 devices, as the CPU has here")
@pytest.mark.parametrize(
    ("table_spec", "options"),
    [
        (jax.P("model"), dict(soft_cap=3.0, label_smoothing=0.1)),
        (jax.P("model"), dict(z_loss=0.01)),
        (jax.P("model"), dict(label_smoothing=0.1, reduction="sum")),
        (jax.P(None, "data"), dict(label_smoothing=0.1)),
    ],
    ids=str,
)
def test_split_tokens_and_classes_are_right(table_spec, options):
    x, table, bias, weights, labels = draw(68, 16, 70, np.float32)
    if "label_smoothing" not in options:  # One device has nothing but padding.
        bias[:35], labels = -np.inf, np.where(labels < 0, labels, labels % 35 + 35)
    args, specs = (x, table, bias, weights, labels), (jax.P("data"), table_spec, jax.P(table_spec[0]))
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"))):
        got = with_gradients(ours, **options)(*jax.device_put(args, (*specs, specs[0], specs[0])))
    assert_right(jax.device_get(got), by_optax, args, TOLERANCES["float32"], **options)


def test_vmap_and_second_derivatives_reach_the_bias(x64):
    x, table, bias, weights, labels = draw(6, 4, 8, np.float64)

    def derivatives(function):
        def loss(x, bias):
            return function(x, table, bias, weights, labels, soft_cap=3.0, label_smoothing=0.1)

        xs, biases = jnp.stack([x, -x]), jnp.stack([bias, -bias])
        shared = jax.grad(lambda bias: jax.vmap(loss, (0, None))(xs, bias).prod())(bias)
        return shared, jax.vmap(jax.grad(loss, 1), (None, 0))(x, biases), jax.hessian(loss, 1)(x, bias)

    for got, want in zip(*(jax.jit(derivatives, static_argnums=0)(f) for f in (ours, by_optax)), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-12)


@pytest.mark.lowering
@pytest.mark.parametrize("options", [dict(soft_cap=30.0), dict(label_smoothing=0.1)], ids=str)
def test_the_kernels_are_still_one_for_each_gemm(options):
    shapes = ((4096, 512), BF16), ((32000, 512), BF16), ((32000,), "f"), ((4096,), "f"), ((4096,), "i")
    step = jax.value_and_grad(functools.partial(ours, **options), (0, 1, 2))
    text = xt.testing.lower_for_hopper(step, *(jax.ShapeDtypeStruct(*shape) for shape in shapes)).as_text()
    assert text.count("custom_call @mosaic_gpu") == 3 and "loss_exp_logits" in text


def test_explain_says_why_fp8_with_smoothing_under_a_cap_is_left_to_xla():
    with target.assume(target.H100):
        loss = functools.partial(ours, fp8=True, soft_cap=3.0, label_smoothing=0.1)
        (entry,) = xt.explain(loss, *draw(*SMALL))
    assert entry.route == "xla" and "not both" in entry.reason


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(bias=np.ones(16, "f")), r"bias must have shape \[vocab\] = \[70\]; got \[16\]"),
        (dict(bias=np.ones(70, bool)), "bias must be a real float array"),
        (dict(soft_cap=0), "soft_cap must be positive"),
        (dict(label_smoothing=1.5), "label_smoothing must be from 0 to 1; got 1.5"),
    ],
)
def test_bad_options_are_named(options, message):
    x, table, *_, labels = draw(*SMALL)
    with pytest.raises((TypeError, ValueError), match=message):
        xt.linear_cross_entropy(x, table, labels, **options)


@gpu
@pytest.mark.parametrize(
    ("padding", "options"),
    [
        (-np.inf, dict(chunk_tokens=1024)),
        (-1e30, dict(soft_cap=5.0, z_loss=1e-4, transpose_table=True)),
        (-np.inf, dict(soft_cap=30.0, reduction="none")),
        (None, dict(label_smoothing=0.1)),
        (None, dict(label_smoothing=0.1, soft_cap=5.0)),
        (None, dict(soft_cap=5.0, fp8=True, chunk_tokens=1024)),
    ],
    ids=str,
)
def test_real_sizes_are_as_optax(kernel_route, padding, options):
    check(draw(2501, 768, 20003, padding=padding), **options)
