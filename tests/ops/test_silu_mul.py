"""SiLU·mul against float64 NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xtrain_jax as xt
from tests.support.rowwise_checks import assert_close, on_gpu, precision, random, value_and_vjp


def oracle(gate, up, cotangent):
    """The output, and the gradients of the gate and of `up`."""
    gate, up, cotangent = (np.asarray(a, np.float64) for a in (gate, up, cotangent))
    rising, falling = np.exp(-np.logaddexp(0, -gate)), np.exp(-np.logaddexp(0, gate))
    return gate * rising * up, cotangent * up * rising * (1 + gate * falling), cotangent * gate * rising


def check_fused(shape, dtype):
    gate, up, cotangent = (random(i, shape, dtype) for i in range(3))
    y, (gradient,) = value_and_vjp(xt.silu_mul, (np.concatenate([gate, up], -1),), cotangent)
    want, *gradients = oracle(gate, up, cotangent)
    assert_close((y, gradient), (want, np.concatenate(gradients, -1)), dtype)


@pytest.mark.must
def test_seven_rows_of_2048_with_a_residual_are_within_their_bound(route):
    gate, up = np.float32(np.random.default_rng(0).uniform(-4, 4, (2, 7, 2048)))
    want = oracle(gate, up, up)[0] + up
    assert np.max(np.abs(xt.silu_mul(gate, up, up) - want) / np.maximum(1, np.abs(want))) < 2e-5


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        (jnp.bfloat16, (3, 5, 72)),
        on_gpu(jnp.float16, (1031,)),
        (jnp.float32, ()),
        on_gpu(jnp.float64, (2, 300)),
    ],
)
def test_every_dtype_keeps_its_precision(route, dtype, shape):
    gate, up, residual, cotangent = (random(i, shape, dtype) for i in range(4))
    with precision(dtype):
        y, (dgate, dup, dresidual) = value_and_vjp(xt.silu_mul, (gate, up, residual), cotangent)
    want, *gradients = oracle(gate, up, cotangent)
    assert_close((y, dgate, dup), (want + np.float64(residual), *gradients), dtype)
    np.testing.assert_array_equal(dresidual, cotangent)


@pytest.mark.parametrize(
    ("shape", "dtype"), [on_gpu((1,), jnp.float32), ((2, 9, 7), jnp.bfloat16), ((3, 2052), jnp.float16)]
)
def test_one_array_holds_the_gate_and_then_up(route, shape, dtype):
    check_fused(shape, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [pytest.param((4099, 576), jnp.bfloat16, marks=pytest.mark.must), ((301, 5633), jnp.float32)],
)
def test_inputs_that_fill_the_gpu_are_right(kernel_route, shape, dtype):
    check_fused(shape, dtype)


def test_one_array_takes_a_residual_of_another_dtype(route):
    gate_up, residual = random(0, (3, 16), jnp.bfloat16), random(1, (3, 8))
    y, (dgate_up, dresidual) = value_and_vjp(
        lambda x, r: xt.silu_mul(x, None, r), (gate_up, residual), residual
    )
    want, *gradients = oracle(gate_up[:, :8], gate_up[:, 8:], residual)
    assert_close((y, dresidual), (want + residual, residual), jnp.float32)
    assert_close([dgate_up], [np.concatenate(gradients, -1)], jnp.bfloat16)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.float32])
def test_large_gates_of_either_sign_stay_finite(route, dtype):
    large = np.array([100, 1e4, jnp.finfo(dtype).max], dtype)
    gate, ones = np.concatenate([-large, large]), np.ones(6, dtype)
    y, (dgate, dup) = value_and_vjp(xt.silu_mul, (gate, ones), ones)
    for got, want in ((y, np.maximum(gate, 0)), (dup, np.maximum(gate, 0)), (dgate, gate > 0)):
        np.testing.assert_allclose(np.float64(got), np.float64(want), rtol=1e-6, atol=1e-30)


@pytest.mark.parametrize("shape", [(0, 8), (3, 0)])
def test_an_empty_input_gives_an_empty_result(route, shape):
    half = jnp.ones((shape[0], shape[1] // 2))
    y, (gradient,) = value_and_vjp(xt.silu_mul, (jnp.ones(shape),), half)
    assert (y.shape, gradient.shape) == (half.shape, shape)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(2, 5)], r"last axis must be even; got \(2, 5\)"),
        ([(2, 4), (4,)], r"up must have the gate's shape, \(2, 4\); got \(4,\)"),
        ([(2, 4), None, (2, 4)], r"residual must have the gate's shape, \(2, 2\); got \(2, 4\)"),
    ],
)
def test_bad_shapes_are_named(shapes, message):
    with pytest.raises(ValueError, match=message):
        xt.silu_mul(*(shape and jnp.ones(shape) for shape in shapes))


@pytest.mark.lowering
@pytest.mark.parametrize(
    ("width", "dtype", "arch"),
    [(1536, jnp.bfloat16, "sm_80"), (7, jnp.float16, "sm_120"), (64, jnp.float64, "sm_90")],
)
def test_one_array_is_neither_sliced_nor_concatenated_outside_the_kernels(width, dtype, arch):
    with precision(dtype), xt.implementation("pallas"):
        args = (jax.ShapeDtypeStruct((8192, n), dtype) for n in (2 * width, width))
        lowered = xt.testing.lower_for_hopper(
            lambda x, dy: value_and_vjp(xt.silu_mul, (x,), dy), *args, arch=arch
        )
    assert not any(f"stablehlo.{op}" in lowered.as_text() for op in ("slice", "concatenate", "pad"))
