"""The fused layers on matrices with LoRA factors."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xtrain_jax as xt
from tests.support.layer_checks import TOKENS, assert_as_good_as_plain_jax, draw, errors, values_and_gradients
from tests.support.programs import bf16, quantized
from xtrain_jax.models.weights import Adapted


@pytest.mark.slow_interpreted
@pytest.mark.parametrize("bits", [None, 4])
def test_both_terms_and_their_gradients_are_added_in_epilogues(kernel_route, bits):
    args = draw("bfloat16", x=(*TOKENS, 64), w=(64, 72), a=(64, 8), b=(8, 72), bias=(72,), y=(*TOKENS, 72))
    base = xt.quantize(args.pop("w"), bits=4)
    w = np.asarray(base.dequantize(jnp.bfloat16))

    def ours(x, a, b, bias, y):
        return tuple(xt.linear(x, Adapted(base if bits else w, a, b, 0.5), bias, residual=xt.Stream.of(y)))

    def textbook(x, a, b, bias, y):
        y = y + x @ w.astype(x.dtype) + 0.5 * (x @ a) @ b + bias[None, None]
        return y, jax.lax.stop_gradient(jnp.square(y.astype(jnp.promote_types(y.dtype, "float32"))).mean(-1))

    assert_as_good_as_plain_jax("linear", ours, textbook, args)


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
    assert any(f"16x{n}x" in x for x in results)
    assert [x for x in results if f"{k}x{n}x" in x or f"{n}x{k}x" in x] == []
