"""The feed-forward half of a transformer layer: RMSNorm, a SwiGLU network, and the residual."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.hijax import ShapedArray
from jaxtyping import Array, Float

from pallas_kernels.gemm.dense.gemm import DenseGemm
from pallas_kernels.gemm.fp8 import quantize_rows as fp8_rows
from pallas_kernels.layers import fp8 as fp8_kernels
from pallas_kernels.layers import gated_mlp, residual
from pallas_kernels.target import Target
from xtrain_jax.dispatch.checks import constant
from xtrain_jax.dispatch.op import Arrays
from xtrain_jax.ops.layers.decode import ThinMlp
from xtrain_jax.ops.layers.layer import (
    Layer,
    Named,
    Stream,
    check_matrix,
    check_shapes,
    in_form_of,
    values_of,
)
from xtrain_jax.ops.layers.linear import Linear, product
from xtrain_jax.ops.silu_mul import silu_mul
from xtrain_jax.weights.protocol import Weight


@dataclasses.dataclass(frozen=True)
class NormMlp(Layer):
    """Two kernels forwards and four backwards, which keep only the first product between them."""

    name = "norm_mlp"
    by_token = frozenset({"x", "mean_square"})
    sixteen_bit = frozenset({"x", "gate_up", "down"})

    eps: float

    def composed(self, x: jax.Array, **args: Any) -> Arrays:  # pyright: ignore[reportIncompatibleMethodOverride]
        first = args["norm_weight"], args["gate_up"], args.get("gate_up_bias")
        hidden = silu_mul(self.normed_projection(x, *first, self.eps))
        return Linear(fp8=self.fp8)(x=hidden, w=args["down"], bias=args.get("down_bias"), residual=x)

    def unsupported_reason(self, target: Target, *avals: ShapedArray) -> str | None:
        hidden = self.named(avals)["down"].shape[0]
        if self.fp8 and ("gate_up_bias" in self.names or hidden % 16):
            return "in fp8 it takes a hidden width that is a multiple of 16, and no gate_up_bias"
        return (
            "it takes widths that are multiples of 8"
            if hidden % 8
            else super().unsupported_reason(target, *avals)
        )

    def kept_widths(self, args: Named) -> Sequence[int]:
        return [args["gate_up"].shape[1]]

    def forward(self, args: Named, keep: bool) -> tuple[Arrays, Arrays]:
        if self.fp8:
            kept = [self.fp8_norm(args, "gate_up", self.eps).product.stored("gate_up")]
            second = fp8_kernels.product(fp8_rows.swiglu(*kept), args["down"])
        else:
            norm = self.norm(args, "gate_up", self.eps)
            hidden, *kept = gated_mlp.forward(norm, args.get("gate_up_bias"), keep=keep)
            second = DenseGemm(hidden, args["down"])
        return residual.linear(second, args.get("down_bias"), args["x"], measures=not self.fp8), tuple(kept)

    def gradients(self, args: Named, outputs: Arrays, kept: Arrays, cotangents: Arrays) -> Named:
        (gate_up,), dy = kept, cotangents[0]
        if self.fp8:
            dhidden, ddown = fp8_kernels.gradients(fp8_rows.swiglu(gate_up), args["down"], dy)
            dgate_up = fp8_rows.swiglu_gradient(gate_up, dhidden)
            found = self.fp8_norm(args, "gate_up", self.eps).gradients(dgate_up, passed=dy)
        else:
            norm = self.norm(args, "gate_up", self.eps, backwards=True)
            hidden, *upstream = gated_mlp.backward(dy, args["down"], gate_up, norm.scale)
            ddown = product(hidden, dy, transpose_a=True)
            found = norm.gradients(*upstream, passed=dy, bias=args.get("gate_up_bias"))
        first = dict(zip(("x", "norm_weight", "gate_up", "gate_up_bias"), found, strict=False))
        return first | dict(down=ddown, down_bias=dy.sum(0, dtype=jnp.float32))


@functools.partial(jax.jit, static_argnames=("eps", "fp8"))
def _norm_mlp(stream: Any, *, eps: float, fp8: bool, **weights: Any) -> Any:
    x, gate_up = values_of(stream), weights["gate_up"]
    check_matrix("norm_mlp", "gate_up", gate_up, x)
    if (doubled := gate_up.shape[1]) % 2:
        raise ValueError(
            f"norm_mlp: gate_up must be [d, 2 * f], the gate's columns first; got {gate_up.shape}."
        )
    width = x.shape[-1:]
    shapes = dict(norm_weight=width, down=(doubled // 2, *width), gate_up_bias=(doubled,), down_bias=width)
    reason = f"x is {x.shape} and gate_up {gate_up.shape}"
    check_shapes("norm_mlp", reason, **{name: (weights[name], shape) for name, shape in shapes.items()})
    outputs = ThinMlp.or_else(
        NormMlp(eps, fp8=fp8), x=x, mean_square=Stream.of(stream).mean_square, **weights
    )
    return in_form_of(stream, *outputs)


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
    weights = dict(gate_up=gate_up, down=down, gate_up_bias=gate_up_bias, down_bias=down_bias)
    return _norm_mlp(
        x, eps=constant("eps", eps, "Pass a Python float."), fp8=fp8, norm_weight=norm_weight, **weights
    )
