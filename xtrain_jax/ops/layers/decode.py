"""The fused layers' variant for a few tokens, as in decoding: each GEMM is one skinny launch.

Here a matrix may be quantised. The backward pass is that of the layer's single ops.
"""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from pallas_kernels.gemm.skinny.heuristics import MAX_ROWS
from pallas_kernels.layers.decode import SkinnyLinear
from pallas_kernels.target import Target
from xtrain_jax.dispatch.checks import not_hopper
from xtrain_jax.dispatch.op import Args
from xtrain_jax.dispatch.primitive import CompositeOp
from xtrain_jax.ops.layers.layer import FusedLayer, unmerged
from xtrain_jax.weights.prefetched import Queued
from xtrain_jax.weights.protocol import is_weight, operand
from xtrain_jax.weights.quantized import is_quantized, suits_kernels


def _queued(w: Any) -> Queued:
    return w if isinstance(w, Queued) else Queued(w)


def skinny_linear(x: jax.Array, weight: Any, **options: Any) -> SkinnyLinear:
    queued = _queued(weight)
    w = operand(queued.matrix)
    options |= dict(outputs=queued.shape[1], prefetch=jax.tree.leaves(queued.following))
    if is_quantized(queued.matrix):
        return SkinnyLinear(x, w.codes, scales=w.scales, group=w.group, **options)
    return SkinnyLinear(x, w, k_minor=queued.transposed, **options)


@dataclasses.dataclass(frozen=True)
class DecodeVariant[L: FusedLayer](CompositeOp):
    layer: L

    @property
    def name(self) -> str:  # pyright: ignore[reportIncompatibleVariableOverride]
        return f"thin {self.layer.name}"

    @abc.abstractmethod
    def run(self, *args: Any) -> Sequence[jax.Array]:
        """The layer's outputs, with the tokens as one axis."""

    def fits(self, *avals: Any) -> bool:
        """Whether the columns that its epilogue pairs up fall into whole tiles."""
        return True

    def composed(self, *args: Any) -> Args:
        return self.layer.composed(*args)

    def kernel(self, *args: Any) -> Args:
        return unmerged(self.run(*self.layer.flat(args)), args[0])

    def unsupported_reason(self, target: Target, *avals: Any) -> str | None:
        x, leaves = avals[0], jax.tree.leaves(avals)
        queued = [_queued(avals[i]) for i in self.layer.matrices if avals[i] is not None]
        plain: list[Any] = [w.matrix for w in queued if not is_quantized(w.matrix)]
        if reason := not_hopper(target):
            return reason
        if self.layer.fp8 or any(map(is_weight, plain)):
            return "it takes plain or quantised matrices, and no fp8"
        if not all(leaf.size for leaf in leaves) or x.size > MAX_ROWS * x.shape[-1]:
            return f"it takes 1 to {MAX_ROWS} tokens"
        if {w.dtype.name for w in plain} != {"bfloat16"} or any(leaf.dtype.itemsize > 4 for leaf in leaves):
            return "it takes bfloat16, which has the range to be normed after the GEMM"
        if not all(suits_kernels(w.matrix) for w in queued) or not self.fits(*avals):
            return "it takes groups, half heads and MLP widths that are multiples of 16"
        if any(w.transposed and is_quantized(w.matrix) for w in queued):
            return "it takes quantised matrices only as [in, out]"
        return self.layer.split_reason(*avals)
