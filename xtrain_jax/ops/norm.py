"""RMSNorm, plain, with a residual added first or with a gate, and LayerNorm."""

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

from pallas_kernels.formulas.activations import swiglu
from pallas_kernels.formulas.dtypes import accumulation_dtype
from pallas_kernels.formulas.norm import Moments, normalise, row_moments
from pallas_kernels.rowwise import norm as kernels
from pallas_kernels.target import Target
from xtrain_jax.dispatch.checks import as_floats, check_shapes, constant, float_dtype
from xtrain_jax.dispatch.op import Args, Arrays, ShardingRule
from xtrain_jax.dispatch.primitive import apply
from xtrain_jax.dispatch.rowwise import WithBackwardKernel
from xtrain_jax.dispatch.sharding import is_split, is_whole


@dataclasses.dataclass(frozen=True)
class RmsNorm(WithBackwardKernel):
    """Takes `x`, the weight and, optionally, a bias."""

    name = "rms_norm"
    first_weight = 1
    subtract_mean: ClassVar[bool] = False
    second_name: ClassVar[str] = "residual"  # of a second argument with the shape of `x`
    eps: float
    dtype: jnp.dtype

    def reference(self, *args: jax.Array) -> Arrays:
        def means(**terms: jax.Array) -> Moments:
            return {name: term.mean(-1, keepdims=True) for name, term in terms.items()}

        dtype = accumulation_dtype(self.dtype, *(x.dtype for x in args))
        x, *weights = (lax.broadcast_to_rank(x, args[0].ndim).astype(dtype) for x in args)
        moments = row_moments(lambda: x, means, self.subtract_mean)
        return (normalise(x, moments, self.eps, weights).astype(self.dtype),)

    def _options(self, args: Args) -> dict[str, Any]:
        """The keywords of both kernels."""
        second = {self.second_name: args[1]} if self.first_weight == 2 else {}
        return dict(eps=self.eps, subtract_mean=self.subtract_mean, **second)

    def kernel(self, *args: jax.Array) -> Sequence[jax.Array]:
        return kernels.forward(args[0], args[self.first_weight :], dtype=self.dtype, **self._options(args))

    def backward_kernel(
        self, args: Args, saved: Arrays, cotangents: Arrays, wanted: Sequence[bool]
    ) -> Sequence[jax.Array]:
        weights = args[self.first_weight :]
        sums = len(weights) * any(wanted[self.first_weight :])
        gradients = kernels.backward(args[0], weights[0], *cotangents, sums=sums, **self._options(args))
        return [gradient.astype(x.dtype) for gradient, x in zip(gradients, args, strict=False)]

    def _splits_rows(self, avals: Args) -> bool:
        """Whether devices hold parts of one row. JAX's own rules then all-reduce the row sums."""
        return is_split(avals[: self.first_weight], slice(-1, None))

    def unsupported_reason(self, target: Target, *avals: ShapedArray) -> str | None:
        if self._splits_rows(avals):
            return "the last axis is split over devices, and the kernel needs whole rows"
        return super().unsupported_reason(target, *avals)

    def sharding_rule(self, *avals: ShapedArray) -> ShardingRule | None:
        return None if self._splits_rows(avals) else super().sharding_rule(*avals)


class LayerNorm(RmsNorm):
    name = "layer_norm"
    subtract_mean = True


class PreRmsNorm(RmsNorm):
    """Also gives `x` itself, whose cotangent the backward kernel adds."""

    def reference(self, *args: jax.Array) -> Arrays:
        return *super().reference(*args), args[0]

    def kernel(self, *args: jax.Array) -> Sequence[jax.Array]:
        return *super().kernel(*args), args[0]


class PreLayerNorm(PreRmsNorm, LayerNorm):
    pass


class PostRmsNorm(RmsNorm):
    """Takes `x`, an addend for its norm, the weight and, optionally, a bias."""

    first_weight = 2
    second_name = "addend"

    def _alone(self, dtype: DTypeLike) -> RmsNorm:
        return (LayerNorm if self.subtract_mean else RmsNorm)(self.eps, jnp.dtype(dtype))

    def reference(self, *args: jax.Array) -> Arrays:
        (normed,) = self._alone(accumulation_dtype(self.dtype)).reference(args[0], *args[2:])
        return ((normed + args[1]).astype(self.dtype),)

    def bwd(self, args: Args, residuals: Args, cotangents: Args, wanted: Sequence[bool]) -> Sequence[Any]:
        x, addend, *weights = args
        dx, *dweights = self._alone(self.dtype).bwd((x, *weights), (), cotangents, (wanted[0], *wanted[2:]))
        return dx, cotangents[0].astype(addend.dtype), *dweights


class PostLayerNorm(PostRmsNorm, LayerNorm):
    pass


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


class AddRmsNorm(RmsNorm):
    """Takes `x`, the residual and the weight."""

    name = "add_rms_norm"
    first_weight = 2

    def reference(self, x: jax.Array, residual: jax.Array, weight: jax.Array) -> Arrays:
        return _RmsNormOfSum(self.eps, self.dtype).reference(x + residual, weight)

    def bwd(self, args: Args, residuals: Args, cotangents: Args, wanted: Sequence[bool]) -> Sequence[Any]:
        (x, residual, weight), of_sum = args, _RmsNormOfSum(self.eps, self.dtype)
        dsum, dweight = of_sum.bwd((residuals[1], weight), residuals, cotangents, (True, wanted[2]))
        return dsum.astype(x.dtype), dsum.astype(residual.dtype), dweight


class GatedRmsNorm(RmsNorm):
    """Takes `x`, the gate and the weight."""

    name = "gated_rms_norm"
    first_weight = 2
    second_name = "gate"

    def reference(self, *args: jax.Array) -> Arrays:
        @jax.checkpoint  # Otherwise the residuals would be in float32.
        def gated(x: jax.Array, gate: jax.Array, weight: jax.Array) -> jax.Array:
            wide = accumulation_dtype(self.dtype, gate.dtype)
            (normed,) = RmsNorm(self.eps, wide).reference(x, weight)
            return swiglu(gate.astype(wide), normed, jax.nn.sigmoid).astype(self.dtype)

        return (gated(*args),)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _norm(
    kind: type[RmsNorm],
    eps: float,
    dtype: DTypeLike | None,
    x: jax.Array,
    second: jax.Array | None,
    weight: jax.Array,
    bias: jax.Array | None,
) -> Arrays:
    op = kind.name
    if x.ndim == 0:
        raise ValueError(f"{op} normalises the last axis of x, but x is a scalar. Give it an axis.")
    if not eps >= 0:
        raise ValueError(f"{op}: eps must be 0 or more; got {eps}.")
    reason, width, name = f"x is {x.shape}", x.shape[-1:], kind.second_name
    check_shapes(op, reason, **{name: (second, x.shape)}, weight=(weight, width), bias=(bias, width))

    norm = kind(eps, float_dtype(op, dtype, x=x, **{name: second}, weight=weight, bias=bias))
    args = as_floats(x, second, weight, bias)
    rows, weights = args[: kind.first_weight], args[kind.first_weight :]
    if not is_whole(rows) or any(jax.typeof(y).manual_axis_type.varying for y in rows):
        # A weight's gradient is all-reduced in the weight's dtype.
        weights = [w.astype(accumulation_dtype(w.dtype)) for w in weights]
    return apply(norm, *rows, *weights)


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
    return _norm(RmsNorm, constant("eps", eps), dtype, x, None, weight, None)[0]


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
    normed, total = _norm(AddRmsNorm, constant("eps", eps), dtype, x, residual, weight, None)
    return normed, total


def gated_rms_norm(
    x: Float[Array, "*rows d"],
    gate: Float[Array, "*rows d"],
    weight: Float[Array, " d"],
    *,
    eps: float = 1e-5,
    dtype: DTypeLike | None = None,
) -> Float[Array, "*rows d"]:
    """`rms_norm(x, weight) · silu(gate)`, rounded once. Dtypes are as in `rms_norm`.

    The gate comes after the norm, as in Gated DeltaNet. Mamba 2's comes before it.
    """
    return _norm(GatedRmsNorm, constant("eps", eps), dtype, x, gate, weight, None)[0]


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
    return _norm(LayerNorm, constant("eps", eps), dtype, x, None, weight, bias)[0]


def pre_norm(
    x: Float[Array, "*rows d"],
    weight: Float[Array, " d"] | None,
    bias: Float[Array, " d"] | None,
    *,
    eps: float,
    subtract_mean: bool,
    dtype: DTypeLike | None,
) -> tuple[Float[Array, "*rows d"], Float[Array, "*rows d"]]:
    """The norm at the start of a residual branch, in `dtype`; and `x` again, for the path around the branch.

    It is LayerNorm with `subtract_mean`, and otherwise RMSNorm. The gradient of the returned `x` is added in
    the norm's backward kernel, where that of the given `x` would take a pass of its own.
    """
    kind = PreLayerNorm if subtract_mean else PreRmsNorm
    weight = jnp.ones(x.shape[-1:], x.dtype) if weight is None else weight
    normed, x = _norm(kind, constant("eps", eps), dtype, x, None, weight, bias)
    return normed, x


def post_norm(
    x: Float[Array, "*rows d"],
    residual: Float[Array, "*rows d"],
    weight: Float[Array, " d"],
    bias: Float[Array, " d"] | None,
    *,
    eps: float,
    subtract_mean: bool,
) -> Float[Array, "*rows d"]:
    """The norm at the end of a residual branch, and the sum, in one pass: `residual + norm(x)`."""
    kind = PostLayerNorm if subtract_mean else PostRmsNorm
    return _norm(kind, constant("eps", eps), jnp.result_type(x, residual), x, residual, weight, bias)[0]
