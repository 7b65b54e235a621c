"""The update of the matrices whose compute-dtype copies are kept with their fp8 codes."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import jax
from jax import lax
from jax.experimental.hijax import ShapedArray

from pallas_kernels.formulas.elementwise import Leaf
from pallas_kernels.formulas.fp8_scaling import RoundedMatrix
from pallas_kernels.multi_tensor import apply_fp8 as kernels
from pallas_kernels.multi_tensor.apply import Outputs, Packs
from pallas_kernels.target import Target
from xtrain_jax.dispatch.checks import not_hopper
from xtrain_jax.dispatch.op import Arrays, ShardingRule
from xtrain_jax.ops.layers.fp8 import WIDTH_MULTIPLE
from xtrain_jax.optim.multi_tensor import Leafwise, flattened
from xtrain_jax.weights.fp8 import PARTS, is_whole


def suits(x: jax.Array) -> bool:
    """Whether an fp8 kernel could use the codes of `x`."""
    return x.ndim == 2 and x.size > 0 and x.shape[1] % WIDTH_MULTIPLE == 0 and is_whole(x)


@dataclasses.dataclass(frozen=True)
class Rounding(Leafwise):
    """A leaf's results end in the `Weights` of the formula's last. The last table guesses their scales."""

    most = kernels.MAX_LEAVES

    @property
    def name(self) -> str:
        return f"{self.formula.name} with fp8 codes"

    @classmethod
    def kind(cls, leaf: Leaf) -> Hashable:
        return super().kind(leaf), leaf[0].shape

    def split(self, args: Sequence[Any]) -> tuple[Arrays, Packs, list[Leaf]]:
        tables, packs, leaves = super().split(args)
        return tables[:-1], packs, leaves

    def counts(self, args: Sequence[Any]) -> tuple[int, int]:
        each, sums = super().counts(args)
        return each + PARTS, sums

    def outputs(self, args: Arrays) -> Outputs:
        found = super().outputs(args)
        return found._replace(
            leaves=[(*own, *RoundedMatrix.of(lax.stop_gradient(own[-1])).codes) for own in found.leaves]
        )

    def unsupported_reason(self, target: Target, *avals: ShapedArray) -> str | None:
        return not_hopper(target) or super().unsupported_reason(target, *avals)

    def kernel(self, *args: jax.Array) -> Arrays:
        return flattened(kernels.map_matrices(self.formula, *self.split(args), args[self.tables - 1]))

    def sharding_rule(self, *avals: ShapedArray) -> ShardingRule:
        return ShardingRule(
            *([(None,) * x.ndim for x in side] for side in (avals, jax.eval_shape(self.reference, *avals)))
        )
