"""RMSNorm, with or without a residual added first, and LayerNorm."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.hijax import ShapedArray
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels import norm as kernels
from pallas_kernels.walk import accumulator
from xtrain_jax.ops.backward import WithBackwardKernel
from xtrain_jax.ops.op import Apply, Arrays, Signature
from xtrain_jax.ops.rowwise import RowOp, as_floats, as_matrix, float_dtype
from xtrain_jax.ops.rules import apply


@dataclasses.dataclass(frozen=True)
class RmsNorm(WithBackwardKernel):
    """Takes `x`, the weight and, optionally, a bias."""

    name = "rms_norm"
    centred: ClassVar[bool] = False
    eps: float
    dtype: jnp.dtype

    def plain(self, *args: jax.Array) -> Arrays:
        def means(**terms: jax.Array) -> kernels.Moments:
            return {name: term.mean(-1, keepdims=True) for name, term in terms.items()}

        x, *weights = (lax.broadcast_to_rank(x, args[0].ndim).astype(accumulator(*args, self)) for x in args)
        moments = kernels.measure(lambda: x, means, self.centred)
        return (kernels.normalise(x, moments, self.eps, weights).astype(self.dtype),)

    def kernel(self, *args: jax.Array) -> Arrays:
        x, *weights = args
        (y,) = kernels.forward(as_matrix(x), weights, eps=self.eps, centred=self.centred, dtype=self.dtype)
        return (y.reshape(x.shape),)

    def backward_kernel(
        self, args: Arrays, cotangents: Arrays, wanted: Sequence[bool]
    ) -> Sequence[jax.Array]:
        x, *weights = args
        summed = weights if any(wanted[1:]) else []
        dx, *sums = kernels.backward(
            as_matrix(x),
            weights[0],
            *map(as_matrix, cotangents),
            eps=self.eps,
            centred=self.centred,
            sums=len(summed),
        )
        return dx.reshape(x.shape), *(total.astype(w.dtype) for total, w in zip(sums, summed, strict=True))

    def shared(self, count: int) -> Sequence[bool]:
        return [False] + [True] * (count - 1)

    def signature(self, *avals: ShapedArray) -> Signature:
        rows = (*range(avals[0].ndim - 1), None)
        return Signature([(None,) if shared else rows for shared in self.shared(len(avals))], [rows])


class LayerNorm(RmsNorm):
    name = "layer_norm"
    centred = True


class _RmsNormOfSum(RmsNorm):
    """`AddRmsNorm` from its sum on. Its backward pass starts here, to read one array and not two."""

    name = "add_rms_norm"

    def plain(self, *args: jax.Array) -> Arrays:
        total, weight = args
        wide = total.astype(accumulator(total))  # so that its two gradients are added before rounding
        # XLA would otherwise skip the sum's rounding, and normalise other values than it returns.
        wide = lax.reduce_precision(wide, jnp.finfo(wide.dtype).nexp, jnp.finfo(total.dtype).nmant)
        return *super().plain(wide, weight), wide.astype(total.dtype)

    def signature(self, *avals: ShapedArray) -> Signature:
        inputs, (rows,) = super().signature(*avals)
        return Signature(inputs, [rows, rows])


@dataclasses.dataclass(frozen=True)
class AddRmsNorm(RowOp):
    name = "add_rms_norm"
    norm: _RmsNormOfSum

    def plain(self, *args: jax.Array) -> Arrays:
        x, residual, weight = args
        return self.norm.plain(x + residual, weight)

    def kernel(self, *args: jax.Array) -> Arrays:
        x, residual, weight = args
        outputs = kernels.forward(
            as_matrix(x),
            [weight],
            as_matrix(residual),
            eps=self.norm.eps,
            centred=False,
            dtype=self.norm.dtype,
        )
        return tuple(y.reshape(x.shape) for y in outputs)

    def backward(
        self, apply: Apply, args: Arrays, outputs: Arrays, cotangents: Arrays, wanted: Sequence[bool]
    ) -> Sequence[jax.Array | None]:
        x, residual, weight = args
        dsum, dweight = self.norm.backward(
            apply, (outputs[1], weight), outputs, cotangents, (True, wanted[2])
        )
        assert dsum is not None
        return dsum.astype(x.dtype), dsum.astype(residual.dtype), dweight

    def shared(self, count: int) -> Sequence[bool]:
        return False, False, True

    def signature(self, *avals: ShapedArray) -> Signature:
        (rows, weight), outputs = self.norm.signature(*avals[1:])
        return Signature([rows, rows, weight], outputs)


def _check(op: str, x: jax.Array, eps: float, **weights: jax.Array | None) -> None:
    if x.ndim == 0:
        raise ValueError(f"{op} normalises the last axis of x, but x is a scalar. Give it an axis.")
    if not eps >= 0:
        raise ValueError(f"{op}: eps must be 0 or more; got {eps}.")
    for name, weight in weights.items():
        if weight is not None and weight.shape != x.shape[-1:]:
            raise ValueError(
                f"{op}: {name} must have shape {x.shape[-1:]}, as x is {x.shape}; got {weight.shape}."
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

    The result has the dtype that `x` and `weight` promote to, unless `dtype` names another. So pass
    `dtype=x.dtype` to keep float32 weights, and their gradients, with bfloat16 activations.

    >>> [round(y, 3) for y in rms_norm(jnp.array([1.0, 7.0]), jnp.array([5.0, 10.0])).tolist()]
    [1.0, 14.0]
    """
    _check("rms_norm", x, eps, weight=weight)
    dtype = float_dtype("rms_norm", dtype, x=x, weight=weight)
    return apply(RmsNorm(float(eps), dtype), *as_floats(x, weight))[0]


@functools.partial(jax.jit, static_argnames=("eps", "dtype"))
def add_rms_norm(
    x: Float[Array, "*rows d"],
    residual: Float[Array, "*rows d"],
    weight: Float[Array, " d"],
    *,
    eps: float = 1e-5,
    dtype: DTypeLike | None = None,
) -> tuple[Float[Array, "*rows d"], Float[Array, "*rows d"]]:
    """`(rms_norm(x + residual, weight), x + residual)` in one pass.

    The sum is rounded to its own dtype before it is normalised. `dtype` is that of the first result only.
    """
    _check("add_rms_norm", x, eps, weight=weight)
    if residual.shape != x.shape:
        raise ValueError(f"add_rms_norm: residual must have the shape of x, {x.shape}; got {residual.shape}.")
    dtype = float_dtype("add_rms_norm", dtype, x=x, residual=residual, weight=weight)
    normed, total = apply(AddRmsNorm(_RmsNormOfSum(float(eps), dtype)), *as_floats(x, residual, weight))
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
    """`(x − mean(x)) / sqrt(var(x) + eps) · weight + bias` over the last axis.

    The variance is the mean of the squared deviations, so a large mean does not cancel it. Dtypes are as
    in `rms_norm`.
    """
    _check("layer_norm", x, eps, weight=weight, bias=bias)
    dtype = float_dtype("layer_norm", dtype, x=x, weight=weight, bias=bias)
    return apply(LayerNorm(float(eps), dtype), *as_floats(x, weight, bias))[0]
