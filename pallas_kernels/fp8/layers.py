"""The three fp8 products of `y = x @ w`, alone and behind a norm.

Each array is rounded once, and its codes serve both of its products. A backward pass asks again for the codes
that the forward pass made, by the very same call, and so XLA keeps those unless the layer is recomputed.
"""

from typing import NamedTuple

import jax
from jax.typing import DTypeLike

from pallas_kernels import norm
from pallas_kernels.fp8 import scaling, turning
from pallas_kernels.fp8.product import Fp8Product
from pallas_kernels.fp8.rows import quantized, rms_normed
from pallas_kernels.fp8.scaling import RoundedMatrix, Rows, Weights

type Matrix = jax.Array | RoundedMatrix


def weights(w: Matrix) -> Weights:
    return w.codes if isinstance(w, RoundedMatrix) else turning.matrix(w)


def forwards(x: Rows, w: Weights, dtype: DTypeLike) -> Fp8Product:
    """`x @ w`."""
    return Fp8Product(x.codes, w.turned, factors=(x.scales, w.scale), result_dtype=dtype)


def backwards(dy: Rows, w: Weights, dtype: DTypeLike) -> Fp8Product:
    """`dy @ w.T`."""
    return Fp8Product(dy.codes, w.straight, factors=(dy.scales, w.scale), result_dtype=dtype)


def over_tokens(a: Rows, b: Rows, dtype: DTypeLike) -> Fp8Product:
    """`a.T @ b`, for which only `b` is copied."""
    scale, codes = turning.weighted(b, a.scales)
    return Fp8Product(a.codes, codes, transposed=(True, True), factors=(scale,), result_dtype=dtype)


def weight_gradient(x: Rows, dy: Rows, dtype: DTypeLike) -> jax.Array:
    swapped = scaling.takes_weights(x, dy)
    a, b = (dy, x) if swapped else (x, dy)
    return over_tokens(a, b, dtype).stored("dw", transposed=swapped)


def product(x: jax.Array | Rows, w: Matrix) -> Fp8Product:
    return forwards(quantized(x), weights(w), w.dtype)


def gradients(x: jax.Array | Rows, w: Matrix, dy: jax.Array | Rows) -> tuple[jax.Array, jax.Array]:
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
    def _rows(self) -> Rows:
        return rms_normed(self.x, self.weight, self.eps)

    @property
    def product(self) -> Fp8Product:
        return product(self._rows, self.w)

    def gradients(self, dz: jax.Array | Rows, passed: jax.Array) -> tuple[jax.Array, ...]:
        """`passed` plus that of `x`; and those of `weight` and `w`."""
        dnormed, dw = gradients(self._rows, self.w, dz)
        return *norm.backward(self.x, self.weight, dnormed, passed, eps=self.eps, centred=False, sums=1), dw
