"""The fused layers on matrices with LoRA factors."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xtrain_jax as xt
from pallas_kernels.gemm.dense import two_sided
from tests.support.hardware import ON_HOPPER
from tests.support.layer_checks import TOKENS, assert_as_good_as_plain_jax, draw, errors, values_and_gradients
from tests.support.programs import bf16, quantized
from xtrain_jax.models.weights import Adapted

D, F = (1040, 1296) if ON_HOPPER else (48, 80)


def base_and_values(w, bits, group_size=32):
    base = xt.quantize(w, bits=bits, group_size=group_size) if bits else w
    return base, np.asarray(base.dequantize(w.dtype)) if bits else w


def adapted(x, w, a, b):
    w = jax.lax.optimization_barrier(w)  # XLA is slow to fold constants.
    return x @ w.astype(x.dtype) + 0.5 * (x @ a) @ b


@pytest.mark.slow_interpreted
@pytest.mark.parametrize(
    ("dtype", "bits", "group_size", "rank"), [("bfloat16", 4, 32, 5), ("float16", 8, 128, 136)]
)
def test_a_linear_layer_over_a_quantised_base(kernel_route, dtype, bits, group_size, rank):
    args = draw(dtype, x=(*TOKENS, D), w=(D, F), a=(D, rank), b=(rank, F), bias=(F,), y=(*TOKENS, F))
    base, w = base_and_values(args.pop("w"), bits, group_size)

    def ours(x, a, b, bias, y):
        return tuple(xt.linear(x, Adapted(base, a, b, 0.5), bias, residual=xt.Stream.of(y)))

    def textbook(x, a, b, bias, y):
        y = y + adapted(x, w, a, b) + bias[None, None]
        return y, jax.lax.stop_gradient(jnp.square(y.astype(jnp.promote_types(y.dtype, "float32"))).mean(-1))

    assert_as_good_as_plain_jax("linear", ours, textbook, args)


def normed(x, weight):
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-5) * weight[None, None]


def mlp(fp8=False):
    """Our layer, its formula and their arguments."""
    factors = dict(a=(D, 16), b=(16, 2 * F), down_a=(F, 24), down_b=(24, D))
    args = draw("bfloat16", x=(*TOKENS, D), norm=(D,), gate_up=(D, 2 * F), down=(F, D), **factors)
    gate_up, down = args.pop("gate_up"), args.pop("down")

    def ours(x, norm, a, b, down_a, down_b):
        first, second = jax.lax.optimization_barrier((gate_up, down))  # as in `adapted`
        return xt.norm_mlp(x, norm, Adapted(first, a, b, 0.5), Adapted(second, down_a, down_b, 0.5), fp8=fp8)

    def textbook(x, norm, a, b, down_a, down_b):
        gate, up = jnp.split(adapted(normed(x, norm), gate_up, a, b), 2, -1)
        return x + adapted(jax.nn.silu(gate) * up, down, down_a, down_b)

    return ours, textbook, args


def qkv(fp8=False, dim=64):
    args = draw("bfloat16", x=(*TOKENS, D), norm=(D,), w=(D, 4 * dim), a=(D, 16), b=(16, 4 * dim))
    w, positions = args.pop("w"), np.arange(TOKENS[1])

    def ours(x, norm, a, b):
        return xt.norm_qkv(x, norm, Adapted(w, a, b, 0.5), positions, heads=2, kv_heads=1, fp8=fp8)

    def textbook(x, norm, a, b):
        q, k, v = jnp.split(adapted(normed(x, norm), w, a, b).reshape(*TOKENS, 4, dim), [2, 3], 2)
        with xt.implementation("xla"):
            return (xt.rope(q, positions), xt.rope(k, positions), v), x

    return ours, textbook, args


@pytest.mark.slow_interpreted
def test_the_activation_stays_in_the_epilogue(kernel_route, monkeypatch):
    monkeypatch.setattr(two_sided, "MIN_BYTES", 0)
    assert_as_good_as_plain_jax("norm_mlp", *mlp())


@pytest.mark.slow_interpreted
@pytest.mark.parametrize("dim", [64, 48] if ON_HOPPER else [48])
def test_the_heads_stay_in_the_epilogue(kernel_route, dim):
    assert_as_good_as_plain_jax("norm_qkv", *qkv(dim=dim))


@pytest.mark.slow_interpreted
@pytest.mark.parametrize("layer", [mlp, qkv] if ON_HOPPER else [mlp])
def test_in_fp8_the_kernels_round_what_plain_jax_rounds(kernel_route, layer):
    """Rounding to fp8 costs 5% or more. A value in 16 bits that falls the other way costs a part of that."""
    ours, _, args = layer(fp8=True)
    both_passes = jax.jit(functools.partial(values_and_gradients, ours))
    assert any("LoRA" in str(row) and row.route != "xla" for row in xt.explain(both_passes, args))
    got = both_passes(args)
    with xt.implementation("xla"):
        want = jax.tree.map(lambda x: np.asarray(x, np.float64), both_passes(args))
    assert {name: error for name, error in errors(got, want).items() if not error < 0.03} == {}


@pytest.mark.slow_interpreted
def test_a_base_that_is_trained_too_has_its_gradient(kernel_route):
    args = draw("bfloat16", x=(*TOKENS, 32), w=(32, 40), a=(32, 8), b=(8, 40))
    ours = lambda x, w, a, b: xt.linear(x, Adapted(w, a, b, 0.5))  # noqa: E731
    assert_as_good_as_plain_jax("linear", ours, adapted, args)


def test_integer_rows_do_not_round_the_factors():
    x, args = np.int32([[1, 0, -2, 3]]), draw("float32", w=(4, 2), a=(4, 3), b=(3, 2))
    w, a, b = (np.float64(args[name]) for name in "wab")
    np.testing.assert_allclose(xt.linear(x, Adapted(*map(args.get, "wab"))), x @ (w + a @ b), atol=1e-5)


def test_in_fp8_only_the_base_is_rounded():
    args = draw("float32", x=(5, 32), w=(32, 16), a=(32, 4), b=(4, 16))
    w = args.pop("w")

    def ours(x, a, b):
        return xt.linear(x, Adapted(w, a, b, 0.5), fp8=True)

    def apart(x, a, b):
        return xt.linear(x, w, fp8=True) + 0.5 * x @ a @ b

    with jax.default_matmul_precision("highest"):
        got, want = (jax.jit(values_and_gradients, static_argnums=0)(f, args) for f in (ours, apart))
    assert max(errors(got, want).values()) < 1e-6


@pytest.mark.lowering
@pytest.mark.parametrize("kind", ["bfloat16", "int4", "fp8"])
def test_no_kernel_writes_a_gradient_of_the_frozen_matrix_or_rounds_it_again(kind):
    k, n = 384, 640
    codes = jax.eval_shape(lambda w: xt.RoundedMatrix.of(w).codes, bf16(k, n))

    def gradients(x, a, b, w, codes):
        w = xt.RoundedMatrix(w, _codes=codes) if kind == "fp8" else w
        loss = lambda x, a, b: xt.linear(x, Adapted(w, a, b), fp8=kind == "fp8").sum()  # noqa: E731
        return jax.value_and_grad(loss, (0, 1, 2))(x, a, b)

    w = quantized(k, n) if kind == "int4" else bf16(k, n)
    lowered = xt.testing.lower_for_hopper(gradients, bf16(1024, k), bf16(k, 16), bf16(16, n), w, codes)
    results = re.findall(r"@mosaic_gpu.* -> (.*)", lowered.as_text())
    assert any(f"{n}x16x" in x for x in results)
    # A quantised one is dequantised once in each pass.
    assert sum(f"{k}x{n}x" in x or f"{n}x{k}x" in x for x in results) == 2 * (kind == "int4")
