"""The update of the matrices whose compute-dtype copies are kept with their fp8 codes."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import jax
from jax import lax
from jax.experimental.hijax import ShapedArray

from pallas_kernels.fp8 import leaves as kernels
from pallas_kernels.fp8.scaling import RoundedMatrix
from pallas_kernels.leaves import Leaf, Outputs, Packs
from pallas_kernels.target import Target
from xtrain_jax.ops.fp8 import WIDTH_MULTIPLE
from xtrain_jax.ops.op import Arrays, Signature
from xtrain_jax.ops.rounded import PARTS, is_whole
from xtrain_jax.ops.rowwise import not_hopper
from xtrain_jax.optim.leafwise import Leafwise, flattened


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

    def obstacle(self, target: Target, *avals: ShapedArray) -> str | None:
        return not_hopper(target) or super().obstacle(target, *avals)

    def kernel(self, *args: jax.Array) -> Arrays:
        return flattened(kernels.map_matrices(self.formula, *self.split(args), args[self.tables - 1]))

    def signature(self, *avals: ShapedArray) -> Signature:
        return Signature(
            *([(None,) * x.ndim for x in side] for side in (avals, jax.eval_shape(self.plain, *avals)))
        )
