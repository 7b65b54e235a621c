"""RMSNorm, with or without a residual added first, and LayerNorm."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from xtrain_jax.ops.op import Arrays, Op
from xtrain_jax.ops.rowwise import as_floats, float_dtype
from xtrain_jax.ops.rules import apply


@dataclasses.dataclass(frozen=True)
class RmsNorm(Op):
    name = "rms_norm"
    eps: float
    dtype: jnp.dtype

    def plain(self, *args: jax.Array) -> Arrays:
        wide = jnp.result_type(jnp.float32, *(x.dtype for x in args))
        x, weight, *bias = (jnp.expand_dims(a, range(args[0].ndim - a.ndim)).astype(wide) for a in args)
        if self.name == "layer_norm":
            x = x - x.mean(-1, keepdims=True)
        y = x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + self.eps) * weight
        return (sum(bias, y).astype(self.dtype),)


class LayerNorm(RmsNorm):
    name = "layer_norm"


class AddRmsNorm(RmsNorm):
    name = "add_rms_norm"

    def plain(self, *args: jax.Array) -> Arrays:
        x, residual, weight = args
        return *super().plain(x + residual, weight), x + residual


def _check(op: str, x: jax.Array, eps: float, **weights: jax.Array | None) -> None:
    if x.ndim == 0:
        raise ValueError(f"{op} normalises the last axis of x, but x is a scalar. Give it an axis.")
    if not eps >= 0:
        raise ValueError(f"{op}: eps must be 0 or more; got {eps}.")
    for name, weight in weights.items():
        if weight is not None and weight.shape != x.shape[-1:]:
            raise ValueError(
                f"{op}: {name} must have shape {x.shape[-1:]}, the last axis of x {x.shape}; got {weight.shape}."
            )


@functools.partial(jax.jit, static_argnames=("eps", "dtype"))
def rms_norm(
    x: Float[Array, "*rows d"],
    weight: Float[Array, " d"],
    *,
    eps: float = 1e-5,
    dtype: DTypeLike | None = None,
) -> Float[Array, "*rows d"]:
    """`x / sqrt(mean(x²) + eps) · weight` over the last axis, in at least float32 and rounded once.

    The result has the dtype that `x` and `weight` promote to, unless `dtype` names another.
    """
    _check("rms_norm", x, eps, weight=weight)
    dtype = float_dtype("rms_norm", dtype, x=x, weight=weight)
    return apply(RmsNorm(eps, dtype), *as_floats(dtype, x, weight))[0]


@functools.partial(jax.jit, static_argnames=("eps", "dtype"))
def add_rms_norm(
    x: Float[Array, "*rows d"],
    residual: Float[Array, "*rows d"],
    weight: Float[Array, " d"],
    *,
    eps: float = 1e-5,
    dtype: DTypeLike | None = None,
) -> tuple[Float[Array, "*rows d"], Float[Array, "*rows d"]]:
    """`(rms_norm(x + residual, weight), x + residual)` in one pass. `dtype` is that of the first."""
    _check("add_rms_norm", x, eps, weight=weight)
    if residual.shape != x.shape:
        raise ValueError(f"add_rms_norm: residual must have the shape of x, {x.shape}; got {residual.shape}.")
    dtype = float_dtype("add_rms_norm", dtype, x=x, residual=residual, weight=weight)
    normed, total = apply(AddRmsNorm(eps, dtype), *as_floats(dtype, x, residual, weight))
    return normed, total


@functools.partial(jax.jit, static_argnames=("eps", "dtype"))
def layer_norm(
    x: Float[Array, "*rows d"],
    weight: Float[Array, " d"],
    bias: Float[Array, " d"] | None = None,
    *,
    eps: float = 1e-5,
    dtype: DTypeLike | None = None,
) -> Float[Array, "*rows d"]:
    """`(x − mean(x)) / sqrt(var(x) + eps) · weight + bias` over the last axis."""
    _check("layer_norm", x, eps, weight=weight, bias=bias)
    dtype = float_dtype("layer_norm", dtype, x=x, weight=weight, bias=bias)
    return apply(LayerNorm(eps, dtype), *as_floats(dtype, x, weight, bias))[0]
