"""`norm_mlp` and `moe` under each activation, norm and residual, against the textbook in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xtrain_jax as xt
from pallas_kernels import target
from tests.support.activations import clamped_swiglu, clipped_backwards, erf_gelu, squared_relu
from tests.support.layer_checks import EPS, TOKENS, assert_as_good_as_plain_jax, draw
from xtrain_jax.ops.activation import trace_activation


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


def textbook(
    x, norm_weight, gate_up, down, *, activation, norm="rms", norm_offset=0, residual=True, **biases
):
    def plus(y, name):
        return y + jnp.broadcast_to(biases[name], y.shape) if name in biases else y

    y = x - x.mean(-1, keepdims=True) if norm == "layer" else x
    if norm:
        y = y / jnp.sqrt((y * y).mean(-1, keepdims=True) + EPS)
        y = y if norm_weight is None else y * jnp.broadcast_to(norm_weight + norm_offset, x.shape)
    z = plus(plus(y, "norm_bias") @ gate_up, "gate_up_bias")
    if z.shape[-1] == len(down):
        hidden = activation(z)
    else:
        gate, up = jnp.split(z, 2, -1)
        hidden = activation(gate, up) if activation is clamped_swiglu else activation(gate) * up
    added = x if residual is True else 0 if residual is False else residual
    return added + plus(hidden @ down, "down_bias")


def arguments(dtype, tokens, d, f, parts, arrays, outputs=None):
    """`arrays` names those that are not None, beyond `x` and the matrices."""
    outputs = outputs or d
    shapes = dict(norm_weight=(d,), norm_bias=(d,), gate_up_bias=(parts * f,), down_bias=(outputs,))
    shapes["residual"] = (*tokens, outputs)
    optional = {"norm_weight": None} | {name: shapes[name] for name in arrays.split()}
    return draw(dtype, x=(*tokens, d), gate_up=(d, parts * f), down=(f, outputs), **optional)


def check(args, **options):
    ours, theirs = (functools.partial(function, **options) for function in (xt.norm_mlp, textbook))
    assert_as_good_as_plain_jax("norm_mlp", ours, theirs, args)


GPT2 = "norm_weight norm_bias gate_up_bias down_bias"


@pytest.mark.must
@pytest.mark.parametrize(
    ("dtype", "widths", "arrays", "options"),
    [
        ("bfloat16", (72, 136, 1), GPT2, dict(activation=erf_gelu, norm="layer")),
        pytest.param(
            *("float16", (64, 72, 2), "gate_up_bias", dict(activation=clamped_swiglu, norm=None)),
            marks=pytest.mark.slow_interpreted,
        ),
        on_gpu("bfloat16", (768, 3072, 1), GPT2, dict(activation=jax.nn.gelu, norm="layer")),
        on_gpu("float16", (264, 1032, 1), GPT2, dict(activation=erf_gelu, norm="layer")),
        on_gpu("bfloat16", (584, 1544, 2), "gate_up_bias", dict(activation=clamped_swiglu, norm=None)),
        on_gpu("bfloat16", (512, 1024, 2), "norm_weight", dict(activation=jax.nn.gelu, norm_offset=1.0)),
        on_gpu("float16", (64, 128, 1), "gate_up_bias residual", dict(activation=jax.nn.softplus, norm=None)),
    ],
)
def test_values_and_gradients(kernel_route, dtype, widths, arrays, options):
    d, f, parts = widths
    check(arguments(dtype, TOKENS, d, f, parts, arrays), **options)


@pytest.mark.slow_interpreted
def test_with_no_residual_the_output_may_have_another_width(kernel_route):
    args = arguments("bfloat16", TOKENS, 64, 72, 1, "norm_weight", outputs=24)
    check(args, activation=squared_relu, norm_offset=1.0, residual=False)


@pytest.mark.slow_interpreted
def test_a_custom_rule_gets_the_true_cotangent(kernel_route):
    """The rows' norms differ, so a rule that clips would show any factor that its cotangent came with."""
    check(arguments("bfloat16", TOKENS, 64, 64, 1, ""), activation=clipped_backwards)


@pytest.mark.parametrize(
    ("parts", "arrays", "options"),
    [
        (1, GPT2, dict(activation=erf_gelu, norm="layer")),
        (2, "norm_weight norm_bias residual", dict(activation=clamped_swiglu, norm_offset=1.0)),
        (2, "", dict(activation=jax.nn.silu, residual=False)),
    ],
)
def test_the_plain_form_is_exact_in_float64(parts, arrays, options):
    with jax.enable_x64(), xt.implementation("xla"):
        args = arguments("float64", (3,), 4, 6, parts, arrays)
        got, want = (
            jax.jit(jax.value_and_grad(lambda args, f=f: jnp.sin(f(**args, **options)).sum()))(args)
            for f in (xt.norm_mlp, textbook)
        )
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-10), got, want)


@pytest.mark.parametrize(
    ("tokens", "widths", "arrays", "options"),
    [
        (3, (72, 40, 1), GPT2, dict(activation=erf_gelu, norm="layer")),
        on_gpu(1, (768, 3072, 1), GPT2, dict(activation=jax.nn.gelu, norm="layer")),
        on_gpu(20, (1024, 2048, 2), "norm_weight", dict(activation=clamped_swiglu, residual=False)),
    ],
)
def test_a_few_tokens_take_the_decoding_kernels(kernel_route, tokens, widths, arrays, options):
    args, layer = arguments("bfloat16", (tokens,), *widths, arrays), functools.partial(xt.norm_mlp, **options)
    assert "thin norm_mlp" in [entry.op for entry in xt.explain(layer, **args)]
    with jax.enable_x64():
        want = jax.jit(functools.partial(textbook, **options))(**jax.tree.map(np.float64, args))
        want = np.asarray(want)
    errors = np.linalg.norm(np.float64(layer(**args)) - want, axis=1) / np.linalg.norm(want, axis=1)
    assert errors.max() < 8e-3


@pytest.mark.parametrize("function", [jax.lax.erfc, jax.lax.erf])
def test_the_kernels_error_functions_are_far_finer_than_sixteen_bits(function):
    x = np.float32([*np.linspace(-12, 12, 20001), *np.geomspace(1e-30, 1e30, 601), np.inf, -np.inf, np.nan])
    activation, _ = trace_activation("", function, gated=False, dtype="bfloat16")
    (got,) = jax.jit(jax.vmap(activation.forward))(x)
    with jax.enable_x64():
        want = np.asarray(function(np.float64(x)))
    np.testing.assert_allclose(got, want, rtol=0, atol=1e-6)
    np.testing.assert_allclose(got[x < 1], want[x < 1], rtol=2**-13)


def routes(activation):
    x, w = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in ((1024, 64), (64, 64)))
    entries = xt.explain(xt.norm_mlp, x, None, w, w, activation=activation, arch="sm_90")
    return {entry.op: entry.reason for entry in entries}


@pytest.mark.parametrize(
    ("activation", "reason"),
    [
        (lambda z: z * jnp.ones(3).at[0].set(z)[0], "cannot compute the activation's scatter"),
        (lambda z: jnp.sqrt(abs(z)), "not finite at 0"),
    ],
)
def test_explain_says_why_an_activation_is_not_fused(activation, reason):
    assert reason in routes(activation)["activation"]


@jax.default_matmul_precision("highest")
def test_an_activation_that_captures_an_array_gives_it_a_gradient():
    def loss(layer, beta, args):
        return jnp.sin(layer(**args, activation=lambda z: z * jax.nn.sigmoid(beta[0] * z))).sum()

    args, beta = arguments("float32", (5,), 8, 16, 2, "norm_weight"), jnp.array([1.3])
    got, want = (
        jax.jit(jax.grad(functools.partial(loss, f), (0, 1)))(beta, args) for f in (xt.norm_mlp, textbook)
    )
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5), got, want)
    assert "captures an array" in routes(lambda z: z * beta[0])["activation"]


def test_only_jaxs_own_activations_are_not_traced_again():
    def traced(function, dtype=jnp.float32, gated=True):
        return trace_activation("", function, gated=gated, dtype=dtype)[0]

    def scaled(z):
        return z * slope

    assert traced(jax.nn.gelu) is traced(jax.nn.gelu) != traced(jax.nn.gelu, gated=False)
    with jax.enable_x64():
        assert traced(jax.nn.gelu, jnp.float64).output.dtype == jnp.float64
    slope = 2.0
    before, slope = traced(scaled), 3.0
    assert traced(scaled) != before


def test_equal_code_is_traced_once():
    x, w = jnp.ones((2, 4)), jnp.ones((4, 4))

    def inner_program(slope):
        layer = functools.partial(xt.norm_mlp, activation=lambda z: jax.nn.leaky_relu(z, slope))
        return jax.make_jaxpr(layer)(x, None, w, w).eqns[0].params["jaxpr"]

    assert inner_program(0.1) is inner_program(0.1) is not inner_program(0.2)


@pytest.mark.parametrize("stream", [None, "x", "residual"])
def test_mean_squares_are_measured_only_for_a_stream(stream):
    x, w = jnp.zeros((512, 64), "bfloat16"), jnp.zeros((64, 64), "bfloat16")
    args = {name: xt.Stream.of(x) if name == stream else x for name in ("x", "residual")}
    layer = functools.partial(xt.norm_mlp, norm_weight=None, gate_up=w, down=w, norm=None)
    with target.assume(target.H100):
        program, result = jax.make_jaxpr(layer, return_shape=True)(**args)
    assert isinstance(result, xt.Stream) == ("f32[512]" in str(program)) == bool(stream)


@pytest.mark.skipif(jax.device_count() < 4, reason="needs 4 devices, as the CPU has here")
@pytest.mark.parametrize("parts", [1, 2])
def test_the_tokens_and_the_hidden_width_may_be_split(parts):
    def loss(layer, args):
        return jnp.sin(layer(**args, activation=jax.nn.gelu, norm="layer")).sum()

    args = arguments("float32", (4,), 4, 8, parts, GPT2)
    want = jax.jit(jax.grad(functools.partial(loss, textbook)))(args)
    split = dict(x=jax.P("data"), gate_up=jax.P(None, "model"), down=jax.P("model"))
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), devices=jax.devices()[:4])):
        placed = {name: jax.device_put(x, split.get(name, jax.P())) for name, x in args.items()}
        got = jax.jit(jax.grad(functools.partial(loss, xt.norm_mlp)))(placed)
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5), got, want)


def textbook_moe(x, weights, w_gate, w_up, w_down, *, ids, activation):
    """Every expert on every token, weighted by 0 where it was not chosen."""
    up = jnp.einsum("td,edf->etf", x, w_up)
    hidden = activation(up) if w_gate is None else activation(jnp.einsum("td,edf->etf", x, w_gate), up)
    shares = (weights[None] * (ids[None] == np.arange(len(w_up))[:, None, None])).sum(2, keepdims=True)
    return (shares * (hidden @ w_down)).sum(0)


def experts(dtype, tokens, d, f, gated, activation):
    """`moe` and its textbook form as functions of the float arguments, and those."""

    def ours(x, weights, **matrices):
        return xt.moe(x, ids, weights, **matrices, activation=activation)

    ids = np.random.default_rng(0).integers(-1, 3, (tokens, 2))
    args = draw(dtype, x=(tokens, d), weights=(tokens, 2), w_gate=(3, d, f), w_up=(3, d, f), w_down=(3, f, d))
    args |= {name: args[name] / np.sqrt(d).astype(args["x"].dtype) for name in ("w_gate", "w_up")}
    theirs = functools.partial(textbook_moe, ids=ids, activation=activation)
    return ours, theirs, args if gated else args | dict(w_gate=None)


@pytest.mark.slow_interpreted
@pytest.mark.parametrize(
    ("sizes", "gated", "activation"),
    [
        ((40, 24, 72), False, jax.nn.softplus),  # It is not 0 at 0, where the experts are padded.
        on_gpu((3000, 768, 1032), False, erf_gelu),
        on_gpu((2000, 520, 384), True, clamped_swiglu),
    ],
)
def test_the_experts_take_an_activation_with_or_without_a_gate(kernel_route, sizes, gated, activation):
    ours, theirs, args = experts("bfloat16", *sizes, gated, activation)
    assert_as_good_as_plain_jax("moe", ours, theirs, args)


@pytest.mark.parametrize(("gated", "activation"), [(False, jax.nn.softplus), on_gpu(True, clamped_swiglu)])
def test_the_experts_decode_with_an_activation(kernel_route, gated, activation):
    ours, theirs, args = experts("bfloat16", 3, 32, 48, gated, activation)
    with jax.enable_x64():
        want = np.asarray(jax.jit(theirs)(**jax.tree.map(np.float64, args)))
    assert np.linalg.norm(np.float64(ours(**args)) - want) < 8e-3 * np.linalg.norm(want)


def test_an_array_that_the_experts_activation_captures_gets_a_gradient():
    def loss(beta, which):
        *functions, args = experts("float32", 5, 4, 8, False, lambda z: z * jax.nn.sigmoid(beta * z))
        return jnp.sin(functions[which](**args)).sum()

    got, want = (jax.jit(jax.value_and_grad(loss), static_argnums=1)(1.3, which) for which in range(2))
    np.testing.assert_allclose(got, want, rtol=1e-4)


def test_a_float32_residual_is_added_to_the_fused_layer():
    x, w = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in ((1024, 64), (64, 64)))
    args = dict(x=x, norm_weight=None, gate_up=w, down=w, residual=jax.ShapeDtypeStruct(x.shape, "float32"))
    assert [entry.op for entry in xt.explain(xt.norm_mlp, **args, arch="sm_90")] == ["norm_mlp"]
    assert jax.eval_shape(xt.norm_mlp, **args).dtype == jnp.float32


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (dict(activation=jax.nn.softmax), TypeError, "must be elementwise"),
        (dict(activation=lambda z: z - z.mean()), TypeError, "must be elementwise.*reduce_sum"),
        (dict(activation=lambda z: z * jnp.ones(4)), TypeError, r"must be elementwise.*float32\[4\]"),
        (dict(activation=clamped_swiglu), TypeError, "one argument, as the layer has no gate"),
        (dict(activation="gelu"), TypeError, "must be a function"),
        (dict(norm="batch"), ValueError, 'norm must be "rms", "layer" or None'),
        (dict(norm=None), ValueError, "with norm=None there is no norm_weight"),
        (dict(residual=None), TypeError, "residual must be True, False"),
        (dict(residual=np.ones(4)), ValueError, r"residual must have shape \(2, 4\)"),
    ],
)
def test_bad_options_are_named(options, error, message):
    with pytest.raises(error, match=message):
        xt.norm_mlp(np.ones((2, 4)), np.ones(4), np.ones((4, 4)), np.ones((4, 4)), **options)
