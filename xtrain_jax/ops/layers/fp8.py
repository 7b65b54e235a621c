"""GEMMs whose operands are rounded to fp8, forwards and backwards: the reference form, and a single op.

The reference rounds the same arrays under the same scales as the kernels, and multiplies the codes exactly.
Forward mode and higher derivatives treat the roundings as if they were not there.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.hijax import ShapedArray

from pallas_kernels.formulas import fp8_scaling
from pallas_kernels.formulas.fp8_scaling import E4M3, E5M2, Fp8Rows
from pallas_kernels.gemm.fp8 import matmul as kernels
from pallas_kernels.target import Target
from xtrain_jax.dispatch.checks import as_matrix, not_hopper
from xtrain_jax.dispatch.op import Args, Arrays, ShardingRule
from xtrain_jax.dispatch.primitive import apply
from xtrain_jax.dispatch.rowwise import WithBackwardKernel
from xtrain_jax.dispatch.sharding import pieces
from xtrain_jax.weights.fp8 import is_rounded, without_codes
from xtrain_jax.weights.protocol import axes, operand

WIDTH_MULTIPLE = 16  # TMA takes rows of so many bytes


def _matmul_codes(a: jax.Array, b: jax.Array) -> jax.Array:
    """bfloat16 holds any code. Without barriers XLA skips their rounding, or sums in fp8's 14 bits."""
    a, b = lax.optimization_barrier([x.astype(jnp.bfloat16) for x in lax.optimization_barrier((a, b))])
    return jnp.matmul(a, b, preferred_element_type=jnp.float32)


def _times_matrix(x: Fp8Rows, w: jax.Array) -> jax.Array:
    scale, _, codes = fp8_scaling.Fp8Matrix.of(w)
    return _matmul_codes(x.codes, codes) * (x.scales * scale)[:, None]


def _over_tokens(a: Fp8Rows, b: Fp8Rows) -> jax.Array:
    weights = a.scales * b.scales
    unit = fp8_scaling.weighted_scale(fp8_scaling.amax(weights))
    codes = lax.optimization_barrier(b.codes).astype(jnp.float32)  # as in `_matmul_codes`
    return _matmul_codes(a.codes.T, (codes * (weights / unit)[:, None]).astype(E4M3)) * unit


def _differentiated_as[F: Callable[..., Any]](exact: Callable[..., Any]) -> Callable[[F], F]:
    """Gives a function of rounded operands, whose results are float32, the derivatives of `exact`."""

    def decorate(rounded: Any) -> Any:
        def widened(*args: jax.Array) -> Any:
            return exact(*(x.astype(jnp.float32) for x in args))

        # Without the barrier, XLA may hand over a 16-bit argument as it was before it was rounded.
        function = jax.custom_jvp(lambda *args: rounded(*lax.optimization_barrier(args)))
        function.defjvp(lambda args, tangents: (function(*args), jax.jvp(widened, args, tangents)[1]))
        return function

    return decorate


@_differentiated_as(jnp.matmul)
def rounded_matmul(x: jax.Array, w: jax.Array) -> jax.Array:
    """`x @ w`, with a scale for each row of `x` and one for `w`."""
    return _times_matrix(Fp8Rows.of(x), w)


@_differentiated_as(lambda x, dy: x.T @ dy)
def weight_gradient(x: jax.Array, dy: jax.Array) -> jax.Array:
    a, b = Fp8Rows.of(x), Fp8Rows.of(dy)
    return _over_tokens(b, a).T if fp8_scaling.takes_weights(a, b) else _over_tokens(a, b)


@_differentiated_as(lambda d_logits, at_labels, x, table: (d_logits @ table, d_logits.T @ x))
def head_gradients(d_logits: jax.Array, at_labels: jax.Array, x: jax.Array, table: jax.Array) -> Arrays:
    """Of `x` and `table[vocab, d]`, from the logits' gradient in e5m2, which keeps `at_labels` exact."""
    d_logits = d_logits.astype(jnp.float32)
    scales = fp8_scaling.anchored_scales(fp8_scaling.amax(d_logits, 1), at_labels.astype(jnp.float32))
    rows = Fp8Rows((d_logits / scales[:, None]).astype(E5M2), scales)
    return _times_matrix(rows, table), _over_tokens(rows, Fp8Rows.of(x))


def unsupported_reason(target: Target, *matrices: ShapedArray) -> str | None:
    """Why the kernels cannot take `matrices`."""
    if reason := not_hopper(target):
        return reason
    if any(x.dtype.itemsize != 2 for x in matrices):
        return "it rounds only 16-bit matrices to fp8"
    if any(x.shape[-1] // pieces(x, -1) % WIDTH_MULTIPLE or not x.size for x in matrices):
        return f"in fp8 it takes widths that are multiples of {WIDTH_MULTIPLE} on each device"
    return None


@dataclasses.dataclass(frozen=True)
class Fp8Matmul(WithBackwardKernel):
    """`x[..., d] @ w[d, outputs]`. Each device scales its own shards."""

    name = "fp8 matmul"
    own_backward = True
    first_weight = 1

    def reference(self, x: jax.Array, w: Any) -> Arrays:
        y = rounded_matmul(as_matrix(x), without_codes(w))
        return (y.astype(x.dtype).reshape(*x.shape[:-1], w.shape[1]),)

    def backward_reference(self, args: Args, cotangents: Arrays) -> Sequence[Any]:
        """It too rounds the operands of both GEMMs."""
        (x, w), dy = without_codes(args), as_matrix(*cotangents)
        dx, dw = rounded_matmul(dy, w.T), weight_gradient(as_matrix(x), dy)
        return dx.reshape(x.shape).astype(x.dtype), dw.astype(w.dtype)

    def unsupported_reason(self, target: Target, *avals: Any) -> str | None:
        return unsupported_reason(target, *without_codes(avals))

    def kernel(self, x: jax.Array, w: Any) -> Arrays:
        return (kernels.gemm(x, operand(w), x.dtype).stored("matmul"),)

    def backward_kernel(
        self, args: Args, saved: Arrays, cotangents: Arrays, wanted: Sequence[bool]
    ) -> Sequence[Any]:
        x, w = args
        return kernels.gradients(x, operand(w), cotangents[0], x.dtype)

    def sharding_rule(self, x: ShapedArray, w: Any) -> ShardingRule:
        """A matrix that comes with codes is whole, and is not split to suit `x`."""
        tokens, (d, outputs) = range(x.ndim - 1), (None, None) if is_rounded(w) else ("d", "outputs")
        return ShardingRule([(*tokens, d), *axes(w, d, outputs)], [(*tokens, outputs)])


def matmul(x: jax.Array, w: Any) -> jax.Array:
    """`x @ w` in fp8."""
    for name, y in dict(x=x, w=without_codes(w)).items():
        if not isinstance(y, jax.Array) or not jnp.issubdtype(y.dtype, jnp.floating):
            got = y.dtype if isinstance(y, jax.Array) else type(y).__name__
            raise TypeError(f"With fp8=True, {name} must be an array of floats; got {got}. Pass fp8=False.")
    dtype = jnp.result_type(x, without_codes(w))
    return apply(Fp8Matmul(), x.astype(dtype), w.astype(dtype))[0]
