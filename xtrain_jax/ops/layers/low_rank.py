"""A fused layer whose matrices have LoRA factors, which are then arguments of their own.

Its kernels take no gradient for a base. They dequantise a quantised one afresh for each pass, so only one
layer's is ever held in 16 bits.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.hijax import ShapedArray

from pallas_kernels.gemm.quantized.dequantize import dequantize
from pallas_kernels.layers.low_rank import RANK_MULTIPLE, LowRankMatrix
from pallas_kernels.primitives.indexing import padded
from pallas_kernels.target import Target
from xtrain_jax.dispatch.checks import FLOATS
from xtrain_jax.dispatch.op import Args, Arrays
from xtrain_jax.dispatch.primitive import CompositeOp, apply
from xtrain_jax.dispatch.rowwise import WithBackwardKernel
from xtrain_jax.ops.layers.layer import FusedLayer, wanted_gradients
from xtrain_jax.weights.protocol import LowRankSum, operand
from xtrain_jax.weights.quantized import is_quantized, suits_kernels


def _dequantized(w: Any, rows: jax.Array) -> Any:
    return dequantize(w.operand(), w.shape, rows) if is_quantized(w) else w


@dataclasses.dataclass(frozen=True)
class WithLowRank(WithBackwardKernel, CompositeOp):
    """Takes the arguments of `layer` with the bases as their matrices, and then `a` and `b` of each.

    Attributes:
      adapted: the position of each such matrix, and that matrix with None for its arrays.
    """

    layer: FusedLayer
    adapted: tuple[tuple[int, LowRankSum], ...]

    @property
    def name(self) -> str:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.layer.name

    @property
    def first_weight(self) -> int | None:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.layer.first_weight

    def _own[T](self, args: Sequence[T]) -> list[T]:
        return list(args[: -2 * len(self.adapted)])

    def _joined(self, args: Args) -> list[Any]:
        """The layer's arguments, as it was given them."""
        own = self._own(args)
        factors = iter(args[len(own) :])
        for i, w in self.adapted:
            own[i] = dataclasses.replace(w, base=own[i], a=next(factors), b=next(factors))
        return own

    def _operands(self, args: Args, rows: jax.Array) -> Args:
        """The layer's arguments, as its kernels take them."""

        def one(w: Any) -> Any:
            if not isinstance(w, LowRankSum):
                return operand(w)
            factors = padded(w.a, RANK_MULTIPLE), padded(w.b, RANK_MULTIPLE, 1)
            return LowRankMatrix(operand(w.base), *factors, w.scale)

        return tuple(map(one, self._joined(tuple(_dequantized(w, rows) for w in args))))

    def composed(self, *args: Any) -> Args:
        return self.layer.composed(*self._joined(args))

    def unsupported_reason(self, target: Target, *avals: Any) -> str | None:
        def as_multiplied(w: Any) -> Any:
            is_dequantized = is_quantized(w) and suits_kernels(w) and not self.layer.fp8
            return ShapedArray(w.shape, avals[0].dtype) if is_dequantized else w

        if not all(leaf.size for leaf in jax.tree.leaves(avals)):
            return "it takes no empty array"
        own = map(as_multiplied, self._own(avals))
        return self.layer.split_reason(*avals) or self.layer.unsupported_reason(target, *own)

    def slower_reason(self, *avals: Any) -> str | None:
        return self.layer.slower_reason(*self._own(avals))

    def residual_types(self, *args: Any) -> Sequence[jax.ShapeDtypeStruct]:
        return self.layer.residual_types(*self._joined(args))

    def kernel(self, *args: Any, **options: bool) -> Sequence[jax.Array]:
        return self.layer.kernel(*self._operands(args, args[0]), **options)

    def bwd(self, args: Args, residuals: Args, cotangents: Args, wanted: Sequence[bool]) -> Sequence[Any]:
        """Only the single ops give the gradient of a base."""
        frozen = [i for i, _ in self.adapted] + [i for i, w in enumerate(args) if is_quantized(w)]
        if any(wanted[i] for i in frozen) or not self.layer.has_gradients(self._own(wanted)):
            return CompositeOp.bwd(self, args, residuals, cotangents, wanted)
        return super().bwd(args, residuals, cotangents, wanted)

    def backward_kernel(
        self, args: Args, saved: Arrays, cotangents: Arrays, wanted: Sequence[bool]
    ) -> Sequence[Any]:
        found, own = (
            [*self.layer.gradients(self._operands(args, cotangents[0]), saved, cotangents)],
            self._joined(args),
        )
        for i, _ in self.adapted:
            (da, db), rank = found[i], len(own[i].b)
            found += da[:, :rank], db[:rank]
        return wanted_gradients(found, args, wanted)

    def describe(self, *avals: Any) -> str:
        return self.layer.describe(*self._own(avals)) + " with LoRA"


def apply_layer(layer: FusedLayer, x: jax.Array, *args: Any) -> Args:
    """`apply`, for matrices that may have LoRA factors. Those are cast to `x`'s dtype, and never to fp8."""
    adapted = {i: w for i, w in enumerate(args, 1) if isinstance(w, LowRankSum)}
    if not adapted:
        return apply(layer, x, *args)
    if x.dtype not in FLOATS:  # The factors would be cut to integers.
        x = x.astype(jnp.result_type(x, *(w.a for w in adapted.values())))
    forms = tuple((i, dataclasses.replace(w, base=None, a=None, b=None)) for i, w in adapted.items())
    bases = (w.base if isinstance(w, LowRankSum) else w for w in args)
    factors = (factor.astype(x.dtype) for w in adapted.values() for factor in (w.a, w.b))
    return apply(WithLowRank(layer, forms), x, *bases, *factors)
