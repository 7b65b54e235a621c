"""A product with its bias and residual."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, overload

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_kernels.gemm.dense import matmul
from pallas_kernels.gemm.dense.gemm import DenseGemm
from pallas_kernels.layers import fp8 as fp8_kernels
from pallas_kernels.layers import residual as kernels
from xtrain_jax.dispatch.op import Arrays
from xtrain_jax.ops.layers import fp8 as fp8_ops
from xtrain_jax.ops.layers.decode import ThinLinear
from xtrain_jax.ops.layers.layer import (
    Layer,
    Named,
    Stream,
    check_matrix,
    check_shapes,
    in_form_of,
    values_of,
)
from xtrain_jax.weights.protocol import Weight, project


def product(a: jax.Array, b: jax.Array, *, transpose_a: bool = False, transpose_b: bool = False) -> jax.Array:
    """For use inside a layer's kernels: a product of matrices with nothing in its epilogue."""
    return matmul.matmul(
        matmul.Operand(a[None], not transpose_a), matmul.Operand(b[None], transpose_b), a.dtype
    )[0]


@dataclasses.dataclass(frozen=True)
class Linear(Layer):
    name = "linear"
    by_token = frozenset({"x", "residual"})
    sixteen_bit = frozenset({"x", "w", "residual"})

    def composed(self, x: jax.Array, w: Weight, bias: Any = None, residual: Any = None) -> Arrays:  # pyright: ignore[reportIncompatibleMethodOverride]
        y = (fp8_ops.project if self.fp8 else project)(x, w, bias)
        return tuple(Stream.of(y if residual is None else y + residual))

    def forward(self, args: Named, keep: bool) -> tuple[Arrays, Arrays]:
        multiplied = (fp8_kernels.product if self.fp8 else DenseGemm)(args["x"], args["w"])
        return kernels.linear(multiplied, args.get("bias"), args.get("residual"), measures=not self.fp8), ()

    def keeping(self, perturbed: Sequence[bool]) -> None:
        return None

    def gradients(self, args: Named, outputs: Arrays, kept: Arrays, cotangents: Arrays) -> Named:
        x, w, dy = args["x"], args["w"], cotangents[0]
        if self.fp8:
            dx, dw = fp8_kernels.gradients(x, w, dy)
        else:
            dx, dw = product(dy, w, transpose_b=True), product(x, dy, transpose_a=True)
        return dict(x=dx, w=dw, bias=dy.sum(0, dtype=jnp.float32), residual=dy)


@overload
def linear(
    x: Array, w: Weight, bias: Array | None = None, *, residual: Stream, fp8: bool = False
) -> Stream: ...
@overload
def linear(
    x: Array, w: Weight, bias: Array | None = None, *, residual: Array | None = None, fp8: bool = False
) -> Array: ...
@functools.partial(jax.jit, static_argnames="fp8")
def linear(
    x: Float[Array, "*tokens d"],
    w: Weight,
    bias: Float[Array, " outputs"] | None = None,
    *,
    residual: Float[Array, "*tokens outputs"] | Stream | None = None,
    fp8: bool = False,
) -> Float[Array, "*tokens outputs"] | Stream:
    """`x @ w + bias + residual` in one kernel. Given a `Stream` as the residual, it returns one.

    The bias takes the product's dtype, so it may be kept in float32. `w` may be quantised.
    With `fp8`, the operands of the product and of its two gradients are rounded to 8 bits.

    >>> linear(jnp.ones((1, 3)), jnp.ones((3, 2)), jnp.array([1.0, 2.0]), residual=jnp.ones((1, 2))).tolist()
    [[5.0, 6.0]]
    """
    if isinstance(x, Stream):
        raise TypeError("linear: x must be an array; got a Stream, as only residual may be. Pass x.values.")
    check_matrix("linear", "w", w, x)
    added, shape = None if residual is None else values_of(residual), (*x.shape[:-1], w.shape[1])
    check_shapes("linear", f"x @ w is {shape}", bias=(bias, shape[-1:]), residual=(added, shape))
    if bias is None and residual is None:
        return (fp8_ops.project if fp8 else project)(x, w)
    y, mean_square = ThinLinear.or_else(Linear(fp8=fp8), x=x, w=w, bias=bias, residual=added)
    return in_form_of(y if residual is None else residual, y, mean_square)
