"""The update of the matrices whose compute-dtype copies are kept with their fp8 codes."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import jax

from pallas_kernels.formulas.elementwise import Leaf
from pallas_kernels.multi_tensor import apply_fp8 as kernels
from pallas_kernels.multi_tensor.apply import FlatBuffers, MultiTensorOutputs
from pallas_kernels.target import Target
from xtrain_jax.dispatch.checks import not_hopper
from xtrain_jax.dispatch.op import Arrays, ShardingRule, unsplit
from xtrain_jax.dispatch.sharding import is_whole
from xtrain_jax.ops.layers.fp8 import WIDTH_MULTIPLE
from xtrain_jax.optim.multi_tensor import MultiTensorOp
from xtrain_jax.weights.fp8 import RoundedMatrix


def suits(x: jax.Array) -> bool:
    """Whether an fp8 kernel could use the codes of `x`."""
    return x.ndim == 2 and x.size > 0 and x.shape[1] % WIDTH_MULTIPLE == 0 and is_whole(x)


@dataclasses.dataclass(frozen=True)
class MultiTensorFp8(MultiTensorOp):
    """A leaf's results end in the `Fp8Matrix` of the rule's last. The last table guesses their scales."""

    max_leaves = kernels.MAX_LEAVES

    @property
    def name(self) -> str:
        return f"{self.rule.name} with fp8 codes"

    @classmethod
    def kind(cls, leaf: Leaf) -> Hashable:
        return super().kind(leaf), leaf[0].shape

    def reference(self, tables: Arrays, buffers: Arrays, leaves: Sequence[Leaf]) -> MultiTensorOutputs:
        found = super().reference(tables[:-1], buffers, leaves)
        return found._replace(leaves=[(*own, *RoundedMatrix.of(own[-1]).codes) for own in found.leaves])

    def unsupported_reason(self, target: Target, *avals: Any) -> str | None:
        return not_hopper(target) or super().unsupported_reason(target, *avals)

    def kernel(self, tables: Arrays, buffers: Arrays, leaves: Sequence[Leaf]) -> MultiTensorOutputs:
        return kernels.map_matrices(
            self.rule, tables[:-1], FlatBuffers(buffers, self.offsets), leaves, tables[-1]
        )

    def sharding_rule(self, *avals: Any) -> ShardingRule:
        return ShardingRule(unsplit(avals), unsplit(jax.eval_shape(self.reference, *avals)))
