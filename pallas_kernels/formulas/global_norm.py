"""The multi-tensor rules for a pytree's norm, for scaling it, and for their gradients.

Each takes one table, whose only element is a factor, and works in float32 or float64.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from pallas_kernels.formulas.dtypes import accumulation_dtype
from pallas_kernels.formulas.elementwise import ElementIndex, ElementwiseRule, RuleResult


def scaled(x: jax.Array, factor: jax.Array) -> jax.Array:
    """`factor * x`, in at least float32."""
    return x.astype(accumulation_dtype(x.dtype)) * factor.astype(accumulation_dtype(x.dtype))


@dataclasses.dataclass(frozen=True)
class SumOfSquares(ElementwiseRule):
    """The sum of `(factor * x)²`. Scaling first keeps a loss-scaled gradient's squares in range."""

    name = "global_norm"

    def __call__(self, place: ElementIndex, tables: Sequence[Any], *arrays: jax.Array) -> RuleResult:
        x = scaled(arrays[0], tables[0][0])
        return RuleResult(terms=x * x)


@dataclasses.dataclass(frozen=True)
class InnerProduct(ElementwiseRule):
    """The sum of `factor * x * y`."""

    name = "inner_product"

    def __call__(self, place: ElementIndex, tables: Sequence[Any], *arrays: jax.Array) -> RuleResult:
        x, y = arrays
        return RuleResult(terms=scaled(x, tables[0][0]) * y.astype(accumulation_dtype(x.dtype)))


@dataclasses.dataclass(frozen=True)
class Scale(ElementwiseRule):
    """`factor * x`, rounded once, in new memory."""

    name = "scale_leaves"

    def __call__(self, place: ElementIndex, tables: Sequence[Any], *arrays: jax.Array) -> RuleResult:
        (x,) = arrays
        return RuleResult((scaled(x, tables[0][0]).astype(x.dtype),))


@dataclasses.dataclass(frozen=True)
class Clip(Scale):
    """`Scale`, in the place of `x`."""

    name = "clip_by_global_norm"

    @property
    def overwrites(self) -> int:
        return 1
