"""A GEMM with its bias and residual."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, overload

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from pallas_kernels.layers import decode
from pallas_kernels.layers.decode import RunLink
from xtrain_jax.dispatch.checks import check_shapes
from xtrain_jax.dispatch.op import Args, Arrays
from xtrain_jax.dispatch.primitive import apply
from xtrain_jax.ops.layers.fp8 import matmul as fp8_matmul
from xtrain_jax.ops.layers.layer import (
    FusedLayer,
    check_matrix,
    gemm_dtype,
    skinny_linear,
)
from xtrain_jax.ops.layers.low_rank import apply_layer
from xtrain_jax.ops.layers.stream import Parts, Stream, from_parts, measured
from xtrain_jax.ops.matmul import matmul
from xtrain_jax.ops.norm import rms_norm
from xtrain_jax.weights.fp8 import for_gemm
from xtrain_jax.weights.prefetched import Queued
from xtrain_jax.weights.protocol import LowRankSum, Matrix, Weight, operand
from xtrain_jax.weights.quantized import is_quantized


@dataclasses.dataclass(frozen=True)
class Linear(FusedLayer):
    """Gives the result and, if it `measures`, the mean square of each of its rows."""

    name = "linear"
    first_weight = 2
    matrices = (0, 1, 2)

    measures: bool

    def composed(self, x: jax.Array, residual: Any, w: Weight, bias: Any) -> Args:
        if isinstance(w, LowRankSum):
            return _with_low_rank(self, x, residual, w, bias)
        y = project(x, w, bias, fp8=self.fp8)
        return measured(y if residual is None else y + residual, self.measures)

    def kernel(self, x: jax.Array, residual: Any, w: Any, bias: Any) -> Sequence[jax.Array]:
        return self.kernels.linear(x, operand(w), bias, residual, measures=self.measures)

    def gradients(self, args: Args, saved: Arrays, cotangents: Arrays) -> Sequence[Any]:
        (x, _, w, _), dy = args, cotangents[0]
        dx, dw = self.kernels.linear_backward(x, w, dy)
        return dx, dy, dw, dy.sum(0, dtype=jnp.float32)

    def decode_kernel(
        self, x: jax.Array, residual: Any, w: Weight, bias: Any, run_link: RunLink = None
    ) -> Sequence[jax.Array]:
        y = decode.project(skinny_linear(x, w, bias=bias, run_link=run_link), residual)
        return measured(y, self.measures)


def _with_low_rank(op: Linear, x: jax.Array, residual: Any, w: LowRankSum, bias: Any) -> Args:
    """`op` on a matrix with LoRA factors, as three GEMMs, the last of which adds up the two terms.

    That is the base's, unless it is quantised, as the quantised GEMM takes no residual.
    """
    low = apply(Linear(False), x, None, w.a.astype(x.dtype), None)[0] * w.scale
    b = w.b.astype(x.dtype)
    if is_quantized(w.base):
        (y,) = apply(Linear(False, fp8=op.fp8), x, residual, w.base, None)
        return apply(Linear(op.measures), low, y, b, bias)
    (added,) = apply(Linear(False), low, residual, b, None)
    return apply(op, x, added, w.base, bias)


def project(x: jax.Array, w: Weight, bias: jax.Array | None = None, *, fp8: bool) -> jax.Array:
    """`x @ w + bias` from single ops, in the dtype of the GEMM."""
    if isinstance(w, LowRankSum):
        return apply_layer(Linear(False, fp8=fp8), x, None, w, bias)[0]
    multiply = fp8_matmul if fp8 else matmul
    y = w.applied_to(x, matmul) if isinstance(w, Matrix) and not fp8 else multiply(x, w)
    return y if bias is None else (y + lax.broadcast_to_rank(bias, y.ndim)).astype(y.dtype)


def norm_and_project(x: jax.Array, gain: Any, w: Weight, bias: Any, *, eps: float, fp8: bool) -> jax.Array:
    """`rms_norm(x, gain) @ w + bias` from single ops, or `x @ w + bias` if `gain` is None."""
    normed = x if gain is None else rms_norm(x, gain, eps=eps, dtype=gemm_dtype(x, w))
    return project(normed, w, bias, fp8=fp8)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _linear(fp8: bool, measures: bool, x: jax.Array, w: Weight, bias: Any, residual: Any) -> Parts:
    check_matrix("linear", "w", w, x)
    op, shape = Linear(measures, fp8=fp8), (*x.shape[:-1], w.shape[1])
    check_shapes("linear", f"x @ w is {shape}", bias=(bias, shape[-1:]), residual=(residual, shape))
    if bias is None and residual is None and not isinstance(w, Queued):
        return project(x, w, fp8=fp8), None
    outputs = apply_layer(op, x, residual, w, bias)
    return outputs[0], outputs[1] if measures else None


@overload
def linear(
    x: Array, w: Weight, bias: Array | None = None, *, residual: Stream, fp8: bool = False
) -> Stream: ...
@overload
def linear(
    x: Array, w: Weight, bias: Array | None = None, *, residual: Array | None = None, fp8: bool = False
) -> Array: ...
def linear(
    x: Float[Array, "*tokens d"],
    w: Weight,
    bias: Float[Array, " outputs"] | None = None,
    *,
    residual: Float[Array, "*tokens outputs"] | Stream | None = None,
    fp8: bool = False,
) -> Float[Array, "*tokens outputs"] | Stream:
    """`x @ w + bias + residual` in one kernel. Given a `Stream` as the residual, it returns one.

    The bias takes the GEMM's dtype, so it may be kept in float32. `w` may be quantised.
    With `fp8`, the operands of the GEMM and of its two gradients are rounded to 8 bits.

    >>> linear(jnp.ones((1, 3)), jnp.ones((3, 2)), jnp.array([1.0, 2.0]), residual=jnp.ones((1, 2))).tolist()
    [[5.0, 6.0]]
    """
    if isinstance(x, Stream):
        raise TypeError("linear: x must be an array; got a Stream, as only residual may be. Pass x.values.")
    if isinstance(residual, Stream):
        return from_parts(*_linear(fp8, True, x, for_gemm(w, fp8), bias, residual.values))
    return _linear(fp8, False, x, for_gemm(w, fp8), bias, residual)[0]
