"""RMSNorm, with or without a residual added first, and LayerNorm."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.hijax import ShapedArray
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.formulas.dtypes import accumulation_dtype
from pallas_kernels.formulas.norm import Moments, normalise, row_moments
from pallas_kernels.rowwise import norm as kernels
from pallas_kernels.target import Target
from xtrain_jax.dispatch.checks import as_floats, as_matrix, constant, float_dtype
from xtrain_jax.dispatch.op import Args, Arrays, ShardingRule
from xtrain_jax.dispatch.primitive import apply
from xtrain_jax.dispatch.rowwise import RowOp, WithBackwardKernel
from xtrain_jax.dispatch.sharding import pieces


def _splits_rows(aval: ShapedArray) -> bool:
    """Whether devices hold parts of one row. JAX's own rules then all-reduce the row sums."""
    return pieces(aval, -1) > 1


@dataclasses.dataclass(frozen=True)
class RmsNorm(WithBackwardKernel):
    """Takes `x`, the weight and, optionally, a bias."""

    name = "rms_norm"
    subtract_mean: ClassVar[bool] = False
    eps: float
    dtype: jnp.dtype

    def reference(self, *args: jax.Array) -> Arrays:
        def means(**terms: jax.Array) -> Moments:
            return {name: term.mean(-1, keepdims=True) for name, term in terms.items()}

        dtype = accumulation_dtype(self.dtype, *(x.dtype for x in args))
        x, *weights = (lax.broadcast_to_rank(x, args[0].ndim).astype(dtype) for x in args)
        moments = row_moments(lambda: x, means, self.subtract_mean)
        return (normalise(x, moments, self.eps, weights).astype(self.dtype),)

    def kernel(self, *args: jax.Array) -> Arrays:
        x, *weights = args
        (y,) = kernels.forward(
            as_matrix(x), weights, eps=self.eps, subtract_mean=self.subtract_mean, dtype=self.dtype
        )
        return (y.reshape(x.shape),)

    def backward_kernel(
        self, args: Args, saved: Arrays, cotangents: Arrays, wanted: Sequence[bool]
    ) -> Sequence[jax.Array]:
        x, *weights = args
        summed = weights if any(wanted[1:]) else []
        dx, *sums = kernels.backward(
            as_matrix(x),
            weights[0],
            *map(as_matrix, cotangents),
            eps=self.eps,
            subtract_mean=self.subtract_mean,
            sums=len(summed),
        )
        return dx.reshape(x.shape), *(total.astype(w.dtype) for total, w in zip(sums, summed, strict=True))

    def shared(self, count: int) -> Sequence[bool]:
        return [False] + [True] * (count - 1)

    def unsupported_reason(self, target: Target, *avals: ShapedArray) -> str | None:
        if _splits_rows(avals[0]):
            return "the last axis is split over devices, and the kernel needs whole rows"
        return super().unsupported_reason(target, *avals)

    def sharding_rule(self, *avals: ShapedArray) -> ShardingRule | None:
        if _splits_rows(avals[0]):
            return None
        rows = (*range(avals[0].ndim - 1), None)
        return ShardingRule([(None,) if shared else rows for shared in self.shared(len(avals))], [rows])


class LayerNorm(RmsNorm):
    name = "layer_norm"
    subtract_mean = True


class _RmsNormOfSum(RmsNorm):
    """`AddRmsNorm` as a function of the sum, so that the backward pass reads one array and not two."""

    name = "add_rms_norm"

    def reference(self, *args: jax.Array) -> Arrays:
        total, weight = args
        # Upcast once, so that the sum's two gradients are added before they are rounded.
        x = total.astype(accumulation_dtype(total.dtype))
        if x.dtype != total.dtype:
            # XLA would otherwise skip the sum's rounding, and normalise other values than it returns.
            x = lax.reduce_precision(x, jnp.finfo(x.dtype).nexp, jnp.finfo(total.dtype).nmant)
        return *super().reference(x, weight), x.astype(total.dtype)

    def sharding_rule(self, *avals: ShapedArray) -> ShardingRule | None:
        names = super().sharding_rule(*avals)
        return names and ShardingRule(names.inputs, [*names.outputs] * 2)


@dataclasses.dataclass(frozen=True)
class AddRmsNorm(RowOp):
    name = "add_rms_norm"
    norm: RmsNorm

    def reference(self, *args: jax.Array) -> Arrays:
        x, residual, weight = args
        return self.norm.reference(x + residual, weight)

    def kernel(self, *args: jax.Array) -> Arrays:
        x, residual, weight = args
        outputs = kernels.forward(
            as_matrix(x),
            [weight],
            as_matrix(residual),
            eps=self.norm.eps,
            subtract_mean=False,
            dtype=self.norm.dtype,
        )
        return tuple(y.reshape(x.shape) for y in outputs)

    def bwd(self, args: Args, residuals: Args, cotangents: Args, wanted: Sequence[bool]) -> Sequence[Any]:
        x, residual, weight = args
        dsum, dweight = self.norm.bwd((residuals[1], weight), residuals, cotangents, (True, wanted[2]))
        assert dsum is not None
        return dsum.astype(x.dtype), dsum.astype(residual.dtype), dweight

    def shared(self, count: int) -> Sequence[bool]:
        return False, False, True

    def unsupported_reason(self, target: Target, *avals: ShapedArray) -> str | None:
        return self.norm.unsupported_reason(target, max(avals[:2], key=_splits_rows), avals[2])

    def sharding_rule(self, *avals: ShapedArray) -> ShardingRule | None:
        names = self.norm.sharding_rule(max(avals[:2], key=_splits_rows), avals[2])
        return names and ShardingRule([names.inputs[0], *names.inputs], names.outputs)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _norm(
    kind: type[RmsNorm],
    eps: float,
    dtype: DTypeLike | None,
    x: jax.Array,
    residual: jax.Array | None,
    weight: jax.Array,
    bias: jax.Array | None,
) -> Arrays:
    op = kind.name
    if x.ndim == 0:
        raise ValueError(f"{op} normalises the last axis of x, but x is a scalar. Give it an axis.")
    if not eps >= 0:
        raise ValueError(f"{op}: eps must be 0 or more; got {eps}.")
    others = dict(residual=residual, weight=weight, bias=bias)
    for (name, other), shape in zip(others.items(), (x.shape, x.shape[-1:], x.shape[-1:]), strict=True):
        if other is not None and other.shape != shape:
            raise ValueError(f"{op}: {name} must have shape {shape}, as x is {x.shape}; got {other.shape}.")

    norm = kind(eps, float_dtype(op, dtype, x=x, **others))
    args = as_floats(x, residual, weight, bias)
    count = 1 if residual is None else 2
    rows, weights = args[:count], args[count:]
    if any(map(_spans_devices, rows)):  # A weight's gradient is all-reduced in the weight's dtype.
        weights = [w.astype(accumulation_dtype(w.dtype)) for w in weights]
    return apply(norm if residual is None else AddRmsNorm(norm), *rows, *weights)


def _spans_devices(x: jax.Array) -> bool:
    aval = jax.typeof(x)
    return any(aval.sharding.spec.partitions) or bool(aval.manual_axis_type.varying)


def _eps(eps: float) -> float:
    return constant("eps", eps, "Pass a Python float.")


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
    return _norm(RmsNorm, _eps(eps), dtype, x, None, weight, None)[0]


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
    normed, total = _norm(_RmsNormOfSum, _eps(eps), dtype, x, residual, weight, None)
    return normed, total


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
    return _norm(LayerNorm, _eps(eps), dtype, x, None, weight, bias)[0]
