"""The feed-forward half of a transformer layer: RMSNorm, a SwiGLU network, and the residual."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_kernels.layers import decode
from pallas_kernels.target import Target
from xtrain_jax.dispatch.checks import check_shapes, constant
from xtrain_jax.dispatch.op import Args, Arrays
from xtrain_jax.dispatch.primitive import apply
from xtrain_jax.ops.layers.layer import FusedLayer, check_matrix, skinny_linear
from xtrain_jax.ops.layers.linear import Linear
from xtrain_jax.ops.layers.stream import Parts, Stream, like, mean_square, parts_of
from xtrain_jax.ops.silu_mul import silu_mul
from xtrain_jax.weights.fp8 import for_gemm
from xtrain_jax.weights.protocol import Weight, operand


@dataclasses.dataclass(frozen=True)
class NormMlp(FusedLayer):
    """Takes `x`, its mean squares, the norm's weight, `gate_up`, `down` and their biases.

    Two kernels run forwards and four backwards. The one residual is the first GEMM's result.
    """

    name = "norm_mlp"
    first_weight = 2
    matrices = (0, 3, 4)

    eps: float

    def composed(self, *args: Any) -> Args:
        x, _, norm_weight, gate_up, down, gate_up_bias, down_bias = args
        hidden = silu_mul(self.norm_and_project(x, norm_weight, gate_up, gate_up_bias, self.eps))
        return apply(Linear(fp8=self.fp8), hidden, x, down, down_bias)

    def unsupported_reason(self, target: Target, *avals: Any) -> str | None:
        *_, down, gate_up_bias, _ = avals
        if self.fp8 and (gate_up_bias is not None or down.shape[0] % 16):
            return "in fp8 it takes a hidden width that is a multiple of 16, and no gate_up_bias"
        if down.shape[0] % 8:
            return "it takes widths that are multiples of 8"
        return super().unsupported_reason(target, *avals)

    def residual_types(self, *args: Any) -> Sequence[jax.ShapeDtypeStruct]:
        x, _, _, gate_up, *_ = args
        return [jax.ShapeDtypeStruct((*x.shape[:-1], gate_up.shape[1]), x.dtype)]

    def kernel(self, *args: Any, keep: bool = False) -> Sequence[jax.Array]:
        args = tuple(map(operand, args))
        return self.kernels.mlp(self.kernels.norm(*args[:4], self.eps), *args[4:], keep=keep)

    def gradients(self, args: Args, saved: Arrays, cotangents: Arrays) -> Sequence[Any]:
        norm, (down, gate_up_bias, _), dy = self.kernels.norm(*args[:4], self.eps), args[4:], cotangents[0]
        dx, dnorm, dgate_up, dbias, ddown = self.kernels.mlp_backward(norm, down, gate_up_bias, saved[-1], dy)
        return dx, None, dnorm, dgate_up, ddown, dbias, dy.sum(0, dtype=jnp.float32)

    def fits_decode_tiles(self, *avals: Any) -> bool:
        return avals[4].shape[0] % 16 == 0

    def decode_kernel(self, *args: Any) -> Sequence[jax.Array]:
        x, _, norm_weight, gate_up, down, gate_up_bias, down_bias = args
        normed = skinny_linear(x, gate_up, bias=gate_up_bias, norm=norm_weight, eps=self.eps)
        y = decode.project(skinny_linear(decode.swiglu(normed), down, bias=down_bias), x)
        return y, mean_square(y)


@functools.partial(jax.jit, static_argnums=0)
def _norm_mlp(op: NormMlp, stream: Parts, *weights: Any) -> Parts:
    x, gate_up = stream[0], weights[1]
    check_matrix("norm_mlp", "gate_up", gate_up, x)
    if (doubled := gate_up.shape[1]) % 2:
        raise ValueError(
            f"norm_mlp: gate_up must be [d, 2 * f], the gate's columns first; got {gate_up.shape}."
        )
    (norm_weight, _, down, gate_up_bias, down_bias), width = weights, x.shape[-1:]
    check_shapes(
        "norm_mlp",
        f"x is {x.shape} and gate_up {gate_up.shape}",
        norm_weight=(norm_weight, width),
        down=(down, (doubled // 2, *width)),
        gate_up_bias=(gate_up_bias, (doubled,)),
        down_bias=(down_bias, width),
    )
    return apply(op, x, mean_square(*stream), *weights)


def norm_mlp[S: (Array, Stream)](
    x: S,
    norm_weight: Float[Array, " d"],
    gate_up: Weight,
    down: Weight,
    *,
    gate_up_bias: Float[Array, " 2*f"] | None = None,
    down_bias: Float[Array, " d"] | None = None,
    eps: float = 1e-5,
    fp8: bool = False,
) -> S:
    """`x + silu_mul(rms_norm(x, norm_weight) @ gate_up) @ down`. Given a `Stream`, it returns one.

    `gate_up` is `[d, 2·f]`, with the gate's columns first, and `down` is `[f, d]`. Either may be quantised.
    The norm's weight and the biases may be kept in float32 without changing the result's dtype.
    `fp8` is as for `linear`.

    >>> y = norm_mlp(jnp.array([3.0]), jnp.ones(1), jnp.array([[20.0, 0.5]]), jnp.ones((1, 1)))
    >>> round(y.item(), 3)
    13.0
    """
    op = NormMlp(constant("eps", eps), fp8=fp8)
    matrices = for_gemm(gate_up, fp8), for_gemm(down, fp8)
    return like(x, _norm_mlp(op, parts_of(x), norm_weight, *matrices, gate_up_bias, down_bias))
