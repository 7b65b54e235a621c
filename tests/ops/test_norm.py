"""RMSNorm and LayerNorm against float64 NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xtrain_jax as xt
from pallas_kernels import target
from tests.support.rowwise_checks import assert_close, on_gpu, precision, random, value_and_vjp
from xtrain_jax.ops.norm import post_norm, pre_norm


def oracle(x, weight, bias=None, *, cotangent, subtract_mean, eps=1e-5):
    """The norm, and the gradients of x, the weight and the bias."""
    x, weight, cotangent = (np.asarray(a, np.float64) for a in (x, weight, cotangent))
    x = x - x.mean(-1, keepdims=True) * subtract_mean
    root = np.sqrt((x**2).mean(-1, keepdims=True) + eps)
    unit, inner = x / root, cotangent * weight
    dx = (inner - unit * (inner * unit).mean(-1, keepdims=True)) / root
    rows = tuple(range(x.ndim - 1))
    y = unit * weight + (0 if bias is None else np.asarray(bias, np.float64))
    return y, (
        dx - dx.mean(-1, keepdims=True) * subtract_mean,
        (cotangent * unit).sum(rows),
        cotangent.sum(rows),
    )


def check(norm, shape, dtype=jnp.float32):
    x, cotangent = random(0, shape, dtype, mean=0.5), random(1, shape, dtype)
    subtract_mean = norm is xt.layer_norm
    weights = [random(2 + i, shape[-1:], dtype) for i in range(1 + subtract_mean)]
    y, gradients = value_and_vjp(norm, (x, *weights), cotangent)
    want, want_gradients = oracle(x, *weights, cotangent=cotangent, subtract_mean=subtract_mean)
    assert_close((y, *gradients), (want, *want_gradients[: len(gradients)]), dtype)


def check_add(shape, dtype=jnp.float32):
    x, residual, dy, dsum = (random(i, shape, dtype) for i in range(4))
    weight = random(4, shape[-1:], dtype)
    (y, total), gradients = value_and_vjp(xt.add_rms_norm, (x, residual, weight), (dy, dsum))
    np.testing.assert_array_equal(total, x + residual)
    want, (dx, dweight, _) = oracle(x + residual, weight, cotangent=dy, subtract_mean=False)
    dx = dx + dsum.astype(np.float64)
    assert_close((y, *gradients), (want, dx, dx, dweight), dtype)


@pytest.mark.usefixtures("kernel_arch")
@pytest.mark.also_interpreted("sm_86")
@pytest.mark.parametrize("shape", [(9, 4096), on_gpu((2000, 4096))], ids=str)
def test_the_backward_pass_is_right_where_other_gpus_take_fewer_warpgroups(kernel_route, shape):
    check(xt.layer_norm, shape, jnp.bfloat16)
    check_add(shape, jnp.bfloat16)


@pytest.mark.must
def test_rms_norm_of_seven_rows_of_6144_is_within_its_bound(route):
    rng = np.random.default_rng(0)
    x, weight = np.float32(rng.uniform(-3, 3, (7, 6144))), np.float32(rng.uniform(0.9, 1.1, 6144))
    want, _ = oracle(x, weight, cotangent=x, subtract_mean=False)
    assert np.max(np.abs(xt.rms_norm(x, weight) - want) / np.maximum(1, np.abs(want))) < 2e-5


@pytest.mark.parametrize(
    "dtype", [jnp.bfloat16, on_gpu(jnp.float16), on_gpu(jnp.float32), on_gpu(jnp.float64)]
)
def test_every_dtype_keeps_its_precision(route, dtype):
    with precision(dtype):
        check(xt.layer_norm, (2, 3, 72), dtype)
        check_add((5, 40), dtype)


@pytest.mark.parametrize(
    ("norm", "shape"),
    [
        on_gpu(xt.rms_norm, (4,), id="a vector"),
        pytest.param(xt.layer_norm, (3, 1), id="width 1"),
        pytest.param(xt.layer_norm, (21, 97), id="prime width"),
        pytest.param(xt.layer_norm, (1, 1020), id="a row split over programs"),
        on_gpu(xt.rms_norm, (37, 576), id="the last tile ragged"),
        pytest.param(xt.rms_norm, (11, 4096), id="more iterations than stages"),
        pytest.param(xt.layer_norm, (3, 9000), id="three warpgroups to a row, and one stage"),
        pytest.param(xt.layer_norm, (2, 16388), id="too wide for the backward pass"),
        on_gpu(xt.layer_norm, (2, 33001), id="too wide to hold"),
    ],
)
def test_any_shape_gives_the_norm_and_its_gradients(kernel_route, norm, shape):
    check(norm, shape)


@pytest.mark.gpu
def test_a_sum_too_wide_to_hold_is_normalised(kernel_route):
    check_add((1, 32772))


def gpu_case(checker, shape, dtype, name, must=False):
    return pytest.param(checker, shape, dtype, id=name, marks=[pytest.mark.must] if must else [])


check_layer = functools.partial(check, xt.layer_norm)


# Only a GPU has shuffles, named barriers and asynchronous copies. On 132 SMs each stage is used again.
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("checker", "shape", "dtype"),
    [
        gpu_case(check_layer, (10601, 576), jnp.bfloat16, "a warp to a row", must=True),
        gpu_case(check_add, (531, 12288), jnp.bfloat16, "three warpgroups to a row", must=True),
        gpu_case(check_layer, (1101, 4096), jnp.float32, "two rows to a program", must=True),
        gpu_case(check_layer, (531, 2048), jnp.float64, "float64", must=True),
        gpu_case(check_add, (17001, 512), jnp.float16, "two warps to a row", must=True),
        gpu_case(check_add, (7, 6148), jnp.bfloat16, "a few rows", must=True),
        gpu_case(check_layer, (4, 16384), jnp.bfloat16, "a few rows, with four warpgroups each"),
        gpu_case(check_layer, (150, 576), jnp.bfloat16, "a few rows, four to a program"),
        gpu_case(check_layer, (100, 5000), jnp.float32, "weights read first"),
        gpu_case(check_add, (301, 16384), jnp.float32, "one stage"),
        gpu_case(check_layer, (601, 8191), jnp.float16, "no stages"),
        gpu_case(check_layer, (50, 50257), jnp.float32, "too wide to hold"),
    ],
)
def test_inputs_that_fill_the_gpu_are_right(kernel_route, checker, shape, dtype):
    with precision(dtype):
        checker(shape, dtype)


@pytest.mark.must
@pytest.mark.gpu
def test_offsets_do_not_wrap_past_two_to_the_31(kernel_route):
    @jax.jit
    def run():
        x = jnp.zeros((2**23 + 16, 256), jnp.bfloat16).at[-1].set(1)
        y = xt.rms_norm(x, jnp.ones(256, jnp.bfloat16))
        return y[-1], jnp.abs(y[:-1]).max()

    last, elsewhere = run()
    np.testing.assert_allclose(np.float32(last), 1, atol=1e-2)
    assert elsewhere == 0


@pytest.mark.parametrize("shape", [(0, 8), (3, 0)])
def test_an_empty_input_gives_zero_weight_gradients(route, shape):
    x, weight = jnp.ones(shape), jnp.ones(shape[1])
    y, (dx, dweight, dbias) = value_and_vjp(xt.layer_norm, (x, weight, weight), x)
    assert y.shape == dx.shape == shape
    np.testing.assert_array_equal(np.stack([dweight, dbias]), np.zeros((2, shape[1])))


def test_float16_squares_do_not_overflow(route):
    y = xt.rms_norm(jnp.full((2, 24), 60000, jnp.float16), jnp.ones(24, jnp.float16))
    np.testing.assert_array_equal(y, 1)


@pytest.mark.parametrize("width", [96, 33000])
def test_a_large_mean_does_not_cancel_the_variance(route, width):
    x = np.float32(4096 + np.arange(width) % 2 * 2)[None]
    np.testing.assert_allclose(xt.layer_norm(x, jnp.ones(width)), x - 4097, atol=2e-3)


def test_rows_of_padding_add_no_nan_when_eps_is_zero(kernel_route):
    x, weight = random(0, (3, 8)), random(1, (8,))
    _, gradients = value_and_vjp(lambda *args: xt.rms_norm(*args, eps=0.0), (x, weight), x)
    assert_close(gradients, oracle(x, weight, cotangent=x, subtract_mean=False, eps=0)[1][:2], jnp.float32)


def test_float32_weights_keep_float32_gradients_beside_bfloat16_rows(route):
    x, weight, cotangent = (
        random(0, (300, 8), jnp.bfloat16),
        random(1, (8,)),
        random(2, (300, 8), jnp.bfloat16),
    )
    y, (dx, dweight) = value_and_vjp(lambda *args: xt.rms_norm(*args, dtype=x.dtype), (x, weight), cotangent)
    want, (want_dx, want_dweight, _) = oracle(x, weight, cotangent=cotangent, subtract_mean=False)
    assert_close((y, dx), (want, want_dx), jnp.bfloat16)
    assert_close([dweight], [want_dweight], jnp.float32)
    assert jax.eval_shape(xt.rms_norm, x, weight).dtype == jnp.float32


def test_a_float32_residual_stream_takes_a_bfloat16_addend(route):
    x, residual, weight = random(0, (3, 16), jnp.bfloat16), random(1, (3, 16)), random(2, (16,))
    (y, total), (dx, dresidual, _) = value_and_vjp(
        lambda *args: xt.add_rms_norm(*args, dtype=x.dtype), (x, residual, weight), (x, residual)
    )
    want, (dsum, _, _) = oracle(np.float32(x) + residual, weight, cotangent=x, subtract_mean=False)
    assert_close((y, dx), (want, dsum + residual), jnp.bfloat16)
    assert_close((total, dresidual), (np.float32(x) + residual, dsum + residual), jnp.float32)


@pytest.mark.parametrize("shape", [(3, 16), pytest.param((9001, 768), marks=pytest.mark.gpu)], ids=str)
def test_a_pre_norm_adds_the_gradient_of_the_input_that_it_returns(route, shape):
    x, dx, weight, bias = random(0, shape), random(1, shape), random(2, shape[1:]), random(3, shape[1:])
    dy = random(4, shape, jnp.bfloat16)
    norm = functools.partial(pre_norm, eps=1e-5, subtract_mean=True, dtype=dy.dtype)
    (y, same), gradients = value_and_vjp(norm, (x, weight, bias), (dy, dx))
    want, (through_norm, *dweights) = oracle(x, weight, bias, cotangent=dy, subtract_mean=True)
    np.testing.assert_array_equal(same, x)
    assert_close([y], [want], jnp.bfloat16)
    assert_close(gradients, (through_norm + dx, *dweights), jnp.float32)


@pytest.mark.parametrize(
    ("shape", "subtract_mean"),
    [((3, 16), True), ((40, 24), False), on_gpu((9001, 1152), False), on_gpu((1, 1152), False)],
    ids=str,
)
def test_a_post_norm_is_added_to_the_residual(route, shape, subtract_mean):
    x, residual, dy = (random(i, shape, jnp.bfloat16) for i in range(3))
    weights = random(3, shape[1:]), random(4, shape[1:]) if subtract_mean else None
    norm = functools.partial(post_norm, eps=1e-5, subtract_mean=subtract_mean)
    y, (dx, dresidual, *dweights) = value_and_vjp(norm, (x, residual, *weights), dy)
    want, (want_dx, *wanted) = oracle(x, *weights, cotangent=dy, subtract_mean=subtract_mean)
    assert_close([y, dx], [want + np.float64(residual), want_dx], jnp.bfloat16)
    assert_close(dweights[: 1 + subtract_mean], wanted[: 1 + subtract_mean], jnp.float32)
    np.testing.assert_array_equal(dresidual, dy)


@pytest.mark.parametrize("argument", [0, 2])
def test_one_gradient_can_be_asked_for_alone(kernel_route, argument):
    args = random(0, (3, 8)), random(1, (8,)), random(2, (8,))
    got = jax.jit(jax.grad(lambda *a: (xt.layer_norm(*a) * args[0]).sum(), argument))(*args)
    assert_close([got], [oracle(*args, cotangent=args[0], subtract_mean=True)[1][argument]], jnp.float32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x, w: xt.rms_norm(x, w[:3]), ValueError, r"weight must have shape \(4,\).*got \(3,\)"),
        (lambda x, w: xt.layer_norm(x, w, x), ValueError, r"bias must have shape \(4,\).*got \(2, 4\)"),
        (lambda x, w: xt.add_rms_norm(x, w, w), ValueError, r"residual must have shape \(2, 4\).*got \(4,\)"),
        (lambda x, w: xt.rms_norm(x[0, 0], w), ValueError, "x is a scalar"),
        (lambda x, w: xt.rms_norm(x, w, eps=-1.0), ValueError, "eps must be 0 or more; got -1.0"),
        (jax.jit(lambda x, w: xt.rms_norm(x, w, eps=w[0])), TypeError, "eps must be a constant"),
        (lambda x, w: xt.rms_norm(x, w, dtype=jnp.int8), TypeError, "dtype must be .*got int8"),
        (lambda x, w: xt.rms_norm(x.astype(int), w.astype(int)), TypeError, "x of int32, weight of int32"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(jnp.ones((2, 4)), jnp.ones(4))


def on_cpus(x, *spec):
    mesh = jax.make_mesh((4,), ("d",), devices=jax.devices("cpu")[:4])
    return jax.device_put(x, jax.NamedSharding(mesh, jax.P(*spec)))


def test_a_row_that_is_split_over_devices_is_not_gathered():
    x, weight = random(0, (2, 16)), random(1, (16,))
    args = on_cpus(x, None, "d"), on_cpus(x, None, "d"), on_cpus(weight, "d")
    with target.assume(target.H100):
        (entry,) = xt.explain(xt.add_rms_norm, *args)
    assert (entry.route, "split over devices" in entry.reason) == ("xla", True)
    program = jax.jit(xt.add_rms_norm).lower(*args).compile()
    y, total = program(*args)
    assert "all-gather" not in program.as_text()
    assert y.sharding.spec == total.sharding.spec == jax.P(None, "d")
    assert_close([y], [oracle(2 * x, weight, cotangent=x, subtract_mean=False)[0]], jnp.float32)


def test_the_devices_shares_of_a_weight_gradient_are_added_before_rounding():
    # Each device has two rows. The first one's share, 257, is not a bfloat16.
    cotangent = np.array([[256], [1], [-256], [0], [0], [0], [0], [0]], jnp.bfloat16)
    args = on_cpus(np.ones_like(cotangent), "d"), on_cpus(np.ones(1, jnp.bfloat16))
    with xt.implementation("xla"):
        _, (_, dweight) = value_and_vjp(lambda *a: xt.rms_norm(*a, eps=0.0), args, on_cpus(cotangent, "d"))
    assert_close([dweight], [np.ones(1)], jnp.bfloat16)


def all_norms(x, weight):
    def chain(x, weight):
        return xt.layer_norm(sum(xt.add_rms_norm(x, x, weight)), weight, weight)

    return value_and_vjp(chain, (x, weight), x)


@pytest.mark.lowering
@pytest.mark.parametrize(
    ("shape", "dtype", "arch"),
    [
        ((7, 1), jnp.bfloat16, "sm_90"),
        ((65536, 576), jnp.bfloat16, "sm_80"),
        ((8192, 16384), jnp.float32, "sm_120"),
        ((4096, 4096), jnp.float64, "sm_90"),
        ((512, 50257), jnp.float16, "sm_90"),
    ],
)
def test_kernels_lower(shape, dtype, arch):
    with precision(dtype), xt.implementation("pallas"):
        x, weight = jax.ShapeDtypeStruct(shape, dtype), jax.ShapeDtypeStruct(shape[1:], dtype)
        program = xt.testing.lower_for_hopper(all_norms, x, weight, arch=arch).as_text()
    # Four kernels, each reading its rows once; and for rows that are too wide, four that take the moments.
    assert program.count("custom_call @mosaic_gpu") == (8 if shape[1] > 32768 else 4)


def test_a_gpu_before_ampere_is_left_to_xla():
    with target.assume(target.Target((7, 5), num_sms=40)):
        (entry,) = xt.explain(xt.rms_norm, jnp.ones((2, 4)), jnp.ones(4))
    assert (entry.route, "sm_80" in entry.reason) == ("xla", True)
