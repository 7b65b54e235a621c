"""The gate of a SwiGLU layer."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.hijax import ShapedArray
from jaxtyping import Array, Float

from pallas_kernels.formulas import activations
from pallas_kernels.formulas.dtypes import accumulation_dtype
from pallas_kernels.rowwise import silu_mul as kernels
from xtrain_jax.dispatch.checks import as_floats, float_dtype
from xtrain_jax.dispatch.op import Args, Arrays, ShardingRule
from xtrain_jax.dispatch.primitive import apply
from xtrain_jax.dispatch.rowwise import WithBackwardKernel


@dataclasses.dataclass(frozen=True)
class SiluMul(WithBackwardKernel):
    """Takes the gate and `up` in that many `arrays`, 1 or 2, and then optionally a residual."""

    name = "silu_mul"
    arrays: int
    dtype: jnp.dtype

    def reference(self, *args: jax.Array) -> Arrays:
        if self.arrays == 1:
            args = (*jnp.split(args[0], 2, axis=-1), *args[1:])
        gate, up, *residual = (x.astype(accumulation_dtype(self.dtype)) for x in args)
        return (sum(residual, activations.swiglu(gate, up, jax.nn.sigmoid)).astype(self.dtype),)

    def merged(self, tree: Any, x: jax.Array) -> Any:
        """Separate arrays are flattened to one row each, so that an odd width cannot misalign them."""
        return super().merged(tree, x) if self.arrays == 1 else jax.tree.map(lambda y: y.reshape(1, -1), tree)

    def kernel(self, *args: jax.Array) -> Arrays:
        return (kernels.forward(args[: self.arrays], *args[self.arrays :], dtype=self.dtype),)

    def backward_kernel(
        self, args: Args, saved: Arrays, cotangents: Arrays, wanted: Sequence[bool]
    ) -> Sequence[jax.Array]:
        return kernels.backward(args, *cotangents)

    def bwd(self, args: Args, residuals: Args, cotangents: Args, wanted: Sequence[bool]) -> Sequence[Any]:
        """The residual's gradient is the cotangent itself, so the kernel never sees it."""
        n = self.arrays
        gradients = super().bwd(args[:n], residuals, cotangents, wanted[:n])
        return *gradients, *(cotangents[0].astype(residual.dtype) for residual in args[n:])

    def sharding_rule(self, *avals: ShapedArray) -> ShardingRule:
        axes = tuple(range(avals[0].ndim)) if self.arrays == 2 else (*range(avals[0].ndim - 1), None)
        return ShardingRule([axes] * len(avals), [axes])


@jax.jit
def silu_mul(
    gate: Float[Array, "..."],
    up: Float[Array, "..."] | None = None,
    residual: Float[Array, "..."] | None = None,
) -> Float[Array, "..."]:
    """`gate · sigmoid(gate) · up`, plus `residual` if there is one, in at least float32 and rounded once.

    Without `up`, the first argument is `[..., 2f]`, as a fused gate-up GEMM gives it: the gate, then `up`.
    That saves the copies that slicing it, and concatenating its gradient, would cost.

    >>> print(silu_mul(jnp.array([0.0, 100.0, 3.0, 2.0])))
    [  0. 200.]
    """
    shape = gate.shape
    if up is None:
        if not shape or shape[-1] % 2:
            raise ValueError(
                f"silu_mul: without up, gate holds both halves, so its last axis must be even; got {shape}."
            )
        shape = (*shape[:-1], shape[-1] // 2)
    for name, x in dict(up=up, residual=residual).items():
        if x is not None and x.shape != shape:
            raise ValueError(f"silu_mul: {name} must have the gate's shape, {shape}; got {x.shape}.")
    dtype = float_dtype("silu_mul", gate=gate, up=up, residual=residual)
    return apply(SiluMul(1 if up is None else 2, dtype), *as_floats(gate, up, residual))[0]
