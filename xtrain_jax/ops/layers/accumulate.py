"""A matrix's gradient, added to a running total by the GEMM that computes it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_kernels.gemm.dense.gemm import DenseGemm
from pallas_kernels.target import Target
from xtrain_jax.dispatch import precision as precisions
from xtrain_jax.dispatch.checks import as_matrix, check_shapes
from xtrain_jax.dispatch.op import Args, Arrays
from xtrain_jax.dispatch.primitive import CompositeOp, apply
from xtrain_jax.dispatch.sharding import is_split
from xtrain_jax.ops.layers.layer import tiles_unsupported_reason
from xtrain_jax.ops.matmul import Matmul


def _wgrad(total: jax.Array, x: jax.Array, dy: jax.Array) -> Matmul:
    with jax.numpy_dtype_promotion("standard"):
        return Matmul((True, False), precisions.resolve(None), jnp.result_type(total, x, dy))


@dataclasses.dataclass(frozen=True)
class AccumulateGradient(CompositeOp):
    name = "accumulate_gradient"

    def composed(self, total: jax.Array, x: jax.Array, dy: jax.Array) -> Arrays:
        return (total + apply(_wgrad(total, x, dy), x, dy)[0],)

    def unsupported_reason(self, target: Target, total: Any, x: Any, dy: Any) -> str | None:
        if total.dtype != jnp.float32 or is_split((total, x, dy)):
            return "it takes a float32 total, and whole arrays"
        return tiles_unsupported_reason(target, [x, dy])

    def kernel(self, total: jax.Array, x: jax.Array, dy: jax.Array) -> Arrays:
        return (DenseGemm(x, dy, (True, False)).added_to(total),)

    def bwd(self, args: Args, residuals: Args, cotangents: Args, wanted: Sequence[bool]) -> Sequence[Any]:
        return cotangents[0], *_wgrad(*args).bwd(args[1:], residuals, cotangents, wanted[1:])


@jax.jit
def accumulate_gradient(
    total: Float[Array, "d outputs"], x: Float[Array, "*tokens d"], dy: Float[Array, "*tokens outputs"]
) -> Float[Array, "d outputs"]:
    """`total + xᵀ·dy`: adds the gradient of `w` in `y = x @ w`, summed over all tokens, to a running total.

    With 16-bit `x` and `dy` and a float32 `total`, the gradient is never rounded to 16 bits nor written on
    its own. Under donation `total` is updated in place.

    >>> accumulate_gradient(jnp.ones((1, 2)), jnp.ones((3, 1)), jnp.ones((3, 2))).tolist()
    [[4.0, 4.0]]
    """
    if total.ndim != 2 or x.shape[-1:] != total.shape[:1]:
        raise ValueError(
            "accumulate_gradient: total must be [d, outputs] and x [..., d]; "
            f"got {total.shape} and {x.shape}."
        )
    reason = f"total is {total.shape} and x {x.shape}"
    check_shapes("accumulate_gradient", reason, dy=(dy, (*x.shape[:-1], total.shape[1])))
    return apply(AccumulateGradient(), total, as_matrix(x), as_matrix(dy))[0]
