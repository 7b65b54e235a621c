"""The fused layers' kernels against `jax.grad` of the textbook formulas in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xtrain_jax as xt
from pallas_kernels import target
from tests.support.hardware import ON_HOPPER

EPS, THETA = 1e-5, 500.0
TOKENS = (3, 1447) if ON_HOPPER else (2, 35)  # several waves of tiles there; ragged ones everywhere


def norm(x, weight):
    return x / jnp.sqrt((x * x).mean(-1, keepdims=True) + EPS) * jnp.broadcast_to(weight, x.shape)


def affine(x, w, bias):
    return x @ w + (0 if bias is None else jnp.broadcast_to(bias, (*x.shape[:-1], w.shape[1])))


def textbook_linear(x, w, bias, residual):
    return affine(x, w, bias) + (0 if residual is None else residual)


def textbook_mlp(x, norm_weight, gate_up, down, gate_up_bias, down_bias):
    gate, up = jnp.split(affine(norm(x, norm_weight), gate_up, gate_up_bias), 2, -1)
    return x + affine(gate / (1 + jnp.exp(-gate)) * up, down, down_bias)


def textbook_qkv(x, norm_weight, w, bias, q_norm, k_norm, *, heads, kv_heads, positions):
    qkv = affine(norm(x, norm_weight), w, bias).reshape(*x.shape[:-1], heads + 2 * kv_heads, -1)
    q, k, v = jnp.split(qkv, [heads, heads + kv_heads], -2)
    pairs = q.shape[-1] // 2
    angles = positions[..., None, None] * THETA ** (-np.arange(pairs) / pairs)
    cos, sin = (f(angles).astype(jnp.promote_types(x.dtype, "float32")) for f in (np.cos, np.sin))

    def rotate(y, weight):
        a, b = jnp.split(y if weight is None else norm(y, weight), 2, -1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(y.dtype)

    return (rotate(q, q_norm), rotate(k, k_norm), v), x


def draw(dtype, **shapes):
    """Rows of x differ in size by a factor of 50, and a norm's weight has both signs and a zero."""
    rng = np.random.default_rng(0)

    def one(name, shape):
        x = rng.standard_normal(shape)
        if name == "x":
            return x * np.exp(rng.uniform(-2, 2, (*shape[:-1], 1)))
        if "norm" in name:
            return np.where(np.arange(shape[0]) == 3, 0, 1 + x / 2)
        return x / np.sqrt(shape[0]) if len(shape) == 2 else x

    return {name: shape and one(name, shape).astype(jnp.dtype(dtype)) for name, shape in shapes.items()}


def values_and_gradients(function, args, size=1):
    outputs, pull_back = jax.vjp(lambda args: function(**args), args)
    rng = np.random.default_rng(1)
    cotangents = jax.tree.map(lambda y: (rng.integers(-16, 17, y.shape) / 8 * size).astype(y.dtype), outputs)
    return outputs, pull_back(cotangents)[0]


def errors(got, want):
    def error(x, y):
        return np.linalg.norm(np.asarray(x, np.float64) - y) / np.linalg.norm(y)

    return {jax.tree_util.keystr(k): e for k, e in jax.tree.leaves_with_path(jax.tree.map(error, got, want))}


def fused_and_exact(name, function, textbook, args, size=1):
    """The kernels' program for values and gradients, and the textbook's results in float64."""
    ours, theirs = (functools.partial(values_and_gradients, f, size=size) for f in (function, textbook))
    assert {name, f"{name} backward"} <= {row.op for row in xt.explain(ours, args) if row.route != "xla"}
    with jax.enable_x64():
        want = jax.tree.map(np.asarray, jax.jit(theirs)(jax.tree.map(lambda x: x.astype(np.float64), args)))
    return jax.jit(ours), want


def assert_within_float16_roundings(name, function, textbook, args, size):
    ours, want = fused_and_exact(name, function, textbook, args, size)
    assert {k: e for k, e in errors(ours(args), want).items() if not e <= 2**-9} == {}


def assert_as_good_as_plain_jax(name, function, textbook, args):
    """Each output and gradient has at most twice the error of the textbook formula run in the same dtype."""
    ours, want = fused_and_exact(name, function, textbook, args)
    got, theirs = ours(args), jax.jit(functools.partial(values_and_gradients, textbook))
    plain = errors(theirs(args), want)
    assert {k: (e, plain[k]) for k, e in errors(got, want).items() if not e <= 2 * plain[k]} == {}
    if ON_HOPPER:
        jax.tree.map(np.testing.assert_array_equal, ours(args), got)
        jax.tree.map(np.testing.assert_array_equal, jax.jit(function)(**args), got[0])


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


@pytest.mark.must
@pytest.mark.parametrize(
    ("dtype", "d", "n", "bias", "residual"),
    [
        ("float16", 72, 136, True, True),
        on_gpu("bfloat16", 584, 1032, False, True),
        on_gpu("bfloat16", 64, 8, True, False),
    ],
)
def test_linear(kernel_route, dtype, d, n, bias, residual):
    args = draw(
        dtype,
        x=(*TOKENS, d),
        w=(d, n),
        bias=(n,) if bias else None,
        residual=(*TOKENS, n) if residual else None,
    )
    assert_as_good_as_plain_jax("linear", xt.linear, textbook_linear, args)


@pytest.mark.must
@pytest.mark.parametrize(
    ("dtype", "d", "f", "biases"),
    [("bfloat16", 72, 136, True), on_gpu("bfloat16", 576, 1536, False), on_gpu("float16", 1032, 2056, True)],
)
def test_norm_mlp(kernel_route, dtype, d, f, biases):
    shapes = dict(x=(*TOKENS, d), norm_weight=(d,), gate_up=(d, 2 * f), down=(f, d))
    args = draw(
        dtype, **shapes, gate_up_bias=(2 * f,) if biases else None, down_bias=(d,) if biases else None
    )
    assert_as_good_as_plain_jax("norm_mlp", xt.norm_mlp, textbook_mlp, args)


@pytest.mark.must
@pytest.mark.parametrize(
    ("dtype", "d", "heads", "kv_heads", "dim", "bias", "norms"),
    [
        ("bfloat16", 72, 2, 1, 64, True, False),
        ("bfloat16", 64, 1, 1, 128, False, True),
        on_gpu("bfloat16", 576, 9, 3, 64, False, False),
        on_gpu("bfloat16", 1024, 16, 8, 128, False, True),
        on_gpu("float16", 200, 7, 1, 64, True, True),
        on_gpu("float16", 200, 3, 3, 128, True, False),
    ],
)
def test_norm_qkv(kernel_route, dtype, d, heads, kv_heads, dim, bias, norms):
    n, head = (heads + 2 * kv_heads) * dim, (dim,) if norms else None
    args = draw(
        dtype,
        x=(*TOKENS, d),
        norm_weight=(d,),
        w=(d, n),
        bias=(n,) if bias else None,
        q_norm=head,
        k_norm=head,
    )
    options = dict(
        heads=heads, kv_heads=kv_heads, positions=np.random.default_rng(2).integers(131072, size=TOKENS)
    )
    ours = functools.partial(xt.norm_qkv, theta=THETA, **options)
    assert_as_good_as_plain_jax("norm_qkv", ours, functools.partial(textbook_qkv, **options), args)


def test_one_large_token_with_no_eps_has_the_right_small_gradients_in_float16(kernel_route):
    """A tile's other rows must neither repeat it nor add 0 / 0, and its gradient / 200 would be subnormal."""
    args = draw("float16", x=(1, 64), norm_weight=(64,), w=(64, 192), bias=None, q_norm=(64,), k_norm=(64,))
    args["x"] *= np.float16(200 / args["x"].std())
    options = dict(heads=1, kv_heads=1, positions=np.int32([7]))
    ours = functools.partial(xt.norm_qkv, theta=THETA, eps=0, **options)
    textbook = functools.partial(textbook_qkv, **options)
    assert_within_float16_roundings("norm_qkv", ours, textbook, args, 2**-10)


@pytest.mark.gpu
def test_a_row_of_zeros_does_not_overflow_the_weights_gradients_in_float16(kernel_route):
    """The norm multiplies that row by 316. A small norm weight keeps the gradient of `x` finite."""
    shapes = dict(x=(8, 64), norm_weight=(64,), gate_up=(64, 128), down=(64, 64), gate_up_bias=(128,))
    args = draw("float16", **shapes, down_bias=None)
    args["x"][0], args["norm_weight"] = 0, args["norm_weight"] / np.float16(16)
    assert_within_float16_roundings("norm_mlp", xt.norm_mlp, textbook_mlp, args, 2**7)


def test_bad_arguments_are_named():
    x, weight, w = np.ones((2, 4)), np.ones(4), np.ones((4, 6))
    with pytest.raises(ValueError, match=r"down must have shape \(3, 4\).*got \(4, 6\)"):
        xt.norm_mlp(x, weight, w, w)
    with pytest.raises(ValueError, match=r"x must be \[..., seq, d\]; got \(4,\)"):
        xt.norm_qkv(x[0], weight, w, 0, heads=1, kv_heads=1)
    with pytest.raises(TypeError, match=r"got a Stream.*x.values"):
        xt.linear(xt.Stream.of(x), w)


@pytest.mark.skipif(jax.device_count() < 2, reason="needs 2 devices, as the CPU has here")
@pytest.mark.parametrize(("tokens", "op"), [(1022, "matmul"), (1024, "linear")])
def test_a_layer_fuses_from_512_tokens_on_each_device(tokens, op):
    with jax.set_mesh(jax.make_mesh((2,), ("data",), devices=jax.devices()[:2])), target.assume(target.H100):
        x = jax.device_put(np.ones((tokens, 64), jnp.bfloat16), jax.P("data"))
        entries = xt.explain(xt.linear, x, np.ones((64, 64), jnp.bfloat16), np.ones(64))
    assert [entry.op for entry in entries] == [op]


def test_accumulate_gradient_follows_the_default_precision():
    with jax.default_matmul_precision("BF16_BF16_F32_X3"), xt.implementation("xla"):
        assert "BF16_BF16_F32_X3" in str(jax.make_jaxpr(xt.accumulate_gradient)(*[np.ones((8, 8), "f")] * 3))


@pytest.mark.must
@pytest.mark.parametrize(
    ("tokens", "d", "n"), [(70, 72, 136), on_gpu(300, 2056, 4104), on_gpu(9000, 136, 72)]
)
def test_accumulate_gradient_adds_exactly_and_in_place(kernel_route, tokens, d, n):
    rng = np.random.default_rng(0)
    x, dy = (rng.integers(-3, 4, (tokens, size)).astype(np.float32) for size in (d, n))
    total = jnp.asarray(start := rng.integers(2**20, size=(d, n)), jnp.float32)
    address, add = total.unsafe_buffer_pointer(), jax.jit(xt.accumulate_gradient, donate_argnums=0)
    total = add(total, x.astype(jnp.bfloat16), dy.astype(jnp.bfloat16))
    assert total.unsafe_buffer_pointer() == address
    np.testing.assert_array_equal(total, start + x.T @ dy)
