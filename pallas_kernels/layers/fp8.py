"""The three fp8 products of `y = x @ w`, alone and behind a norm.

Each array is rounded once, and its codes serve both of its products. A backward pass asks again for the codes
that the forward pass made, by the very same call, and so XLA keeps those unless the layer is recomputed.
"""

from typing import NamedTuple

import jax
from jax.typing import DTypeLike

from pallas_kernels.formulas import fp8_scaling
from pallas_kernels.formulas.fp8_scaling import Fp8Matrix, Fp8Rows, RoundedMatrix
from pallas_kernels.gemm.fp8 import cast_transpose
from pallas_kernels.gemm.fp8.matmul import Fp8Gemm
from pallas_kernels.gemm.fp8.quantize_rows import quantized, rms_normed
from pallas_kernels.rowwise import norm

type Matrix = jax.Array | RoundedMatrix


def weights(w: Matrix) -> Fp8Matrix:
    return w.codes if isinstance(w, RoundedMatrix) else cast_transpose.matrix(w)


def forwards(x: Fp8Rows, w: Fp8Matrix, dtype: DTypeLike) -> Fp8Gemm:
    """`x @ w`."""
    return Fp8Gemm(x.codes, w.turned, factors=(x.scales, w.scale), result_dtype=dtype)


def backwards(dy: Fp8Rows, w: Fp8Matrix, dtype: DTypeLike) -> Fp8Gemm:
    """`dy @ w.T`."""
    return Fp8Gemm(dy.codes, w.straight, factors=(dy.scales, w.scale), result_dtype=dtype)


def over_tokens(a: Fp8Rows, b: Fp8Rows, dtype: DTypeLike) -> Fp8Gemm:
    """`a.T @ b`, for which only `b` is copied."""
    scale, codes = cast_transpose.weighted(b, a.scales)
    return Fp8Gemm(a.codes, codes, transposed=(True, True), factors=(scale,), result_dtype=dtype)


def weight_gradient(x: Fp8Rows, dy: Fp8Rows, dtype: DTypeLike) -> jax.Array:
    swapped = fp8_scaling.takes_weights(x, dy)
    a, b = (dy, x) if swapped else (x, dy)
    return over_tokens(a, b, dtype).stored("dw", transposed=swapped)


def product(x: jax.Array | Fp8Rows, w: Matrix) -> Fp8Gemm:
    return forwards(quantized(x), weights(w), w.dtype)


def gradients(x: jax.Array | Fp8Rows, w: Matrix, dy: jax.Array | Fp8Rows) -> tuple[jax.Array, jax.Array]:
    """Of `x` and `w`."""
    rows = quantized(dy)
    return backwards(rows, weights(w), w.dtype).stored("dx"), weight_gradient(quantized(x), rows, w.dtype)


class Fp8Normed(NamedTuple):
    """`z = rms_norm(x, weight) @ w`. The norm goes in no matrix, so that the codes of `w` are its own."""

    x: jax.Array
    weight: jax.Array
    w: Matrix
    eps: float

    @property
    def _rows(self) -> Fp8Rows:
        return rms_normed(self.x, self.weight, self.eps)

    @property
    def product(self) -> Fp8Gemm:
        return product(self._rows, self.w)

    def gradients(self, dz: jax.Array | Fp8Rows, passed: jax.Array) -> tuple[jax.Array, ...]:
        """`passed` plus that of `x`; and those of `weight` and `w`."""
        dnormed, dw = gradients(self._rows, self.w, dz)
        return *norm.backward(self.x, self.weight, dnormed, passed, eps=self.eps, centred=False, sums=1), dw
