"""The fused layers in bfloat16 or float16, forwards and backwards, on `[tokens, width]` arrays.

A bias may be None. With `keep`, a forward pass gives the backward pass's residuals after its outputs.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from pallas_kernels.gemm.dense.gemm import DenseGemm
from pallas_kernels.gemm.dense.matmul import Operand, matmul
from pallas_kernels.gemm.epilogues.elementwise import pad_to_subtiles
from pallas_kernels.layers import gated_mlp, residual
from pallas_kernels.layers import qkv as qkv_forward
from pallas_kernels.layers import qkv_backward as qkv_pass
from pallas_kernels.layers.folded_norm import FoldedNorm
from pallas_kernels.layers.qkv import Heads


def _wgrad(x: jax.Array, dy: jax.Array) -> jax.Array:
    return matmul(Operand(x[None], False), Operand(dy[None], False), x.dtype)[0]


def norm(x: jax.Array, mean_square: jax.Array, weight: jax.Array, w: jax.Array, eps: float) -> FoldedNorm:
    """`rms_norm(x, weight) @ w`, for the functions below to start from."""
    return FoldedNorm(x, pad_to_subtiles(lax.rsqrt(mean_square + eps)), weight, w)


def linear(x: jax.Array, w: jax.Array, bias: Any, added: Any) -> Sequence[jax.Array]:
    """`x @ w + bias + added`, and the mean square of each row."""
    return residual.linear(DenseGemm(x, w), bias, added, measures=True)


def linear_backward(x: jax.Array, w: jax.Array, dy: jax.Array) -> Sequence[jax.Array]:
    """The gradients of `x` and `w`."""
    return matmul(Operand(dy[None], True), Operand(w[None], True), dy.dtype)[0], _wgrad(x, dy)


def mlp(norm: FoldedNorm, down: jax.Array, bias: Any, down_bias: Any, *, keep: bool) -> Sequence[jax.Array]:
    """`x + swiglu(norm + bias) @ down + down_bias`, and the mean square of each row."""
    hidden, *residuals = gated_mlp.forward(norm, bias, keep=keep)
    return *linear(hidden, down, down_bias, norm.x), *residuals


def mlp_backward(
    norm: FoldedNorm, down: jax.Array, bias: Any, gate_up: jax.Array, dy: jax.Array
) -> Sequence[Any]:
    """The gradients of the norm's `x`, `weight` and `w`, of `bias` and of `down`."""
    norm = norm.in_range()
    hidden, dz, sum_dz_z = gated_mlp.backward(dy, down, gate_up, norm.scale)
    ddown = _wgrad(hidden, dy)
    return *norm.gradients(dz, sum_dz_z, dy, bias), ddown


def qkv(norm: FoldedNorm, bias: Any, heads: Heads, *, keep: bool) -> Sequence[jax.Array]:
    """`q`, `k` and `v` as matrices."""
    return qkv_forward.forward(norm.gemm, norm.scale, bias, heads, keep=keep)


def qkv_backward(
    norm: FoldedNorm,
    bias: Any,
    heads: Heads,
    saved: Sequence[jax.Array],
    dqkv: Sequence[jax.Array],
    dx: jax.Array,
) -> Sequence[Any]:
    """`dx` plus the gradient of the norm's `x`; and those of its `weight` and `w`, `bias` and q/k norm."""
    norm = norm.in_range()
    dz, sum_dz_z, dnorms = qkv_pass.backward(dqkv, saved, norm.scale, heads)
    return *norm.gradients(dz, sum_dz_z, dx, bias), *dnorms
