"""Muon's momentum as a rule for multi-tensor apply, and the blend that it orthogonalises."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.formulas.elementwise import ElementIndex, ElementwiseRule, RuleResult


class MomentumFactors(NamedTuple):
    """The new momentum and the blend, each as a sum of the old momentum and the scaled gradient."""

    grad_scale: Any
    mu_of_mu: Any
    mu_of_grad: Any
    blend_of_mu: Any
    blend_of_grad: Any
    skip: Any


@dataclasses.dataclass(frozen=True)
class MomentumRule(ElementwiseRule):
    """`(mu, grad)` to the new `mu`. The terms are the squares of the scaled gradient.

    Its one table is the stacked `MomentumFactors`, in whose dtype it computes.
    """

    name = "muon_momentum"
    overwrites = 1

    @staticmethod
    def _read(tables: Sequence[Any], mu: jax.Array, grad: jax.Array) -> tuple[MomentumFactors, Any, Any]:
        c = MomentumFactors(*(tables[0][i] for i in range(len(MomentumFactors._fields))))
        return c, mu.astype(c.skip.dtype), grad.astype(c.skip.dtype) * c.grad_scale

    def blend(self, tables: Sequence[Any], mu: jax.Array, grad: jax.Array) -> jax.Array:
        c, mu, grad = self._read(tables, mu, grad)
        return c.blend_of_mu * mu + c.blend_of_grad * grad

    def __call__(self, place: ElementIndex | None, tables: Sequence[Any], *arrays: jax.Array) -> RuleResult:
        c, mu, grad = self._read(tables, *arrays)
        new = jnp.where(jnp.broadcast_to(c.skip, mu.shape) != 0, mu, c.mu_of_mu * mu + c.mu_of_grad * grad)
        return RuleResult((new.astype(arrays[0].dtype),), grad * grad)
