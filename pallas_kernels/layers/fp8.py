"""The fused layers in fp8, with the functions of `sixteen_bit`.

The norm is a pass of its own, which writes only codes. It is folded into no matrix, so that the codes of a
matrix are its own, and AdamW can write them. LoRA's factors multiply the 16-bit rows, so for them those are
written too.
"""

import functools
from typing import Any, NamedTuple, cast

import jax

from pallas_kernels.formulas.activations import Activation
from pallas_kernels.gemm.dense.gemm import DenseGemm
from pallas_kernels.gemm.fp8 import matmul, quantize_rows
from pallas_kernels.gemm.fp8.matmul import MatrixOrCodes, RowsOrCodes
from pallas_kernels.layers import epilogues, low_rank
from pallas_kernels.layers.low_rank import LowRankMatrix, is_low_rank
from pallas_kernels.layers.sixteen_bit import Arrays, Gradients
from pallas_kernels.rowwise import norm as rms_norm

type AnyMatrix = MatrixOrCodes | LowRankMatrix


def gemm(x: RowsOrCodes, w: AnyMatrix, dtype: Any) -> DenseGemm:
    return low_rank.forward(functools.partial(matmul.gemm, dtype=dtype), x, w)


def dgrad(x: RowsOrCodes, w: AnyMatrix, dy: RowsOrCodes, dtype: Any) -> DenseGemm:
    return low_rank.dgrad(functools.partial(matmul.dgrad, dtype=dtype), x, w, dy)


def gradients(x: RowsOrCodes, w: AnyMatrix, dy: RowsOrCodes, dtype: Any) -> Gradients:
    if isinstance(w, LowRankMatrix):
        return dgrad(x, w, dy, dtype).stored("dx"), w.gradients(x, dy)
    return matmul.gradients(x, w, dy, dtype)


class Fp8Norm(NamedTuple):
    """`z = rms_norm(x, weight) @ w`, or `x @ w` with no `weight`."""

    x: jax.Array
    weight: jax.Array | None
    w: AnyMatrix
    eps: float

    @property
    def _rows(self) -> RowsOrCodes:
        if self.weight is None:
            return self.x
        return quantize_rows.rms_norm(self.x, self.weight, self.eps, keep=is_low_rank(self.w))

    @property
    def gemm(self) -> DenseGemm:
        return gemm(self._rows, self.w, self.x.dtype)

    def gradients(self, dz: RowsOrCodes, residual_grad: jax.Array | None) -> Gradients:
        """That of `x` plus any `residual_grad`; and those of `weight` and `w`."""
        dnormed, dw = gradients(self._rows, self.w, dz, self.x.dtype)
        if self.weight is None and residual_grad is None:
            return dnormed, None, dw
        if self.weight is None:
            dx, _ = epilogues.linear(
                dgrad(self.x, self.w, dz, self.x.dtype), None, residual_grad, measures=False
            )
            return dx, None, dw
        dx, dweight = rms_norm.backward(
            self.x, self.weight, dnormed, residual_grad, eps=self.eps, subtract_mean=False, sums=1
        )
        return dx, dweight, dw


def norm(x: jax.Array, mean_square: Any, weight: jax.Array | None, w: AnyMatrix, eps: float) -> Fp8Norm:
    return Fp8Norm(x, weight, w, eps)


def linear(x: jax.Array, w: AnyMatrix, bias: Any, added: Any, *, measures: bool) -> Arrays:
    return epilogues.linear(gemm(x, w, x.dtype), bias, added, measures=False)[: 1 + measures]


def linear_backward(x: jax.Array, w: AnyMatrix, dy: jax.Array) -> Gradients:
    return gradients(x, w, dy, x.dtype)


def keeps_derivative(activation: Activation, *, folds_norm: bool = False, has_low_rank: bool) -> bool:
    """LoRA needs the 16-bit rows, so there the activation is an epilogue, and the passes only round."""
    return has_low_rank and not activation.has_custom_vjp


def mlp(
    norm: Fp8Norm,
    bias: None,
    activation: Activation,
    down: Any,
    *added: Any,
    measures: bool,
    keep: bool,
) -> Arrays:
    if keeps_derivative(activation, has_low_rank=is_low_rank(down)):
        kept = "derivative" if keep else None
        hidden, *derivative = epilogues.activated(norm.gemm, None, None, activation, down.shape[0], kept)
        return *linear(hidden, down, *added, measures=measures), *derivative, *[hidden] * keep
    z = norm.gemm.stored("gate_up")
    second = gemm(quantize_rows.activate(activation, z, keep=is_low_rank(down)), down, z.dtype)
    return *epilogues.linear(second, *added, measures=False)[: 1 + measures], *[z] * keep


def mlp_backward(
    norm: Fp8Norm,
    bias: None,
    activation: Activation,
    down: AnyMatrix,
    saved: Arrays,
    dy: jax.Array,
    added: Any,
) -> Gradients:
    if keeps_derivative(activation, has_low_rank=is_low_rank(down)):
        derivative, hidden = saved[-2:]
        dz, _ = epilogues.times(dgrad(hidden, down, dy, dy.dtype), derivative, sums=False)
        return *norm.gradients(dz, added), None, cast(LowRankMatrix, down).gradients(hidden, dy)
    z = saved[-1]
    dhidden, ddown = gradients(
        quantize_rows.activate(activation, z, keep=is_low_rank(down)), down, dy, dy.dtype
    )
    dz = quantize_rows.activation_gradient(activation, z, dhidden, keep=is_low_rank(norm.w))
    return *norm.gradients(dz, added), None, ddown
