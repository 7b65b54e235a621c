"""A matrix's gradient, added to a running total as it is made."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.hijax import ShapedArray
from jaxtyping import Array, Float

from pallas_kernels.gemm.dense.gemm import DenseGemm
from pallas_kernels.target import Target
from xtrain_jax.dispatch import precision as precisions
from xtrain_jax.dispatch.checks import as_matrix
from xtrain_jax.dispatch.op import Args, Arrays, ShardingRule
from xtrain_jax.dispatch.primitive import CompositeOp, apply
from xtrain_jax.dispatch.sharding import pieces
from xtrain_jax.ops.layers.layer import check_shapes, tiles_unsupported_reason
from xtrain_jax.ops.matmul import Matmul


def _matmul(total: jax.Array, x: jax.Array, dy: jax.Array) -> Matmul:
    return Matmul((True, False), precisions.resolve(None), jnp.result_type(total, x, dy))


@dataclasses.dataclass(frozen=True)
class AccumulateGradient(CompositeOp):
    name = "accumulate_gradient"

    def composed(self, total: jax.Array, x: jax.Array, dy: jax.Array) -> Arrays:
        return (total + apply(_matmul(total, x, dy), x, dy)[0],)

    def unsupported_reason(
        self, target: Target, total: ShapedArray, x: ShapedArray, dy: ShapedArray
    ) -> str | None:
        if total.dtype != jnp.float32 or any(pieces(y, axis) > 1 for y in (total, x, dy) for axis in (0, 1)):
            return "it takes a float32 total, and whole arrays"
        return tiles_unsupported_reason(target, [x, dy])

    def kernel(self, total: jax.Array, x: jax.Array, dy: jax.Array) -> Arrays:
        return (DenseGemm(x, dy, (True, False)).added_to(total),)

    def sharding_rule(self, *avals: ShapedArray) -> ShardingRule:
        return ShardingRule([(None, None)] * 3, [(None, None)])

    def bwd(self, args: Args, residuals: Args, cotangents: Args, wanted: Sequence[bool]) -> Sequence[Any]:
        return cotangents[0], *_matmul(*args).bwd(args[1:], residuals, cotangents, wanted[1:])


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
