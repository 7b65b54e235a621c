"""What the fused layers share: their routing, and their choice of 16-bit, fp8 or decoding kernels.

Each layer is written once from the single ops, as `composed`. That is its reference form, and it is what
runs, on those ops' kernels, when the fused kernels do not suit the inputs.
"""

import abc
import dataclasses
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.gemm.dense.matmul import Operand
from pallas_kernels.gemm.skinny.heuristics import MAX_DENSE_ROWS, MAX_ROWS
from pallas_kernels.layers import fp8 as fp8_kernels
from pallas_kernels.layers import sixteen_bit
from pallas_kernels.layers.decode import RunLink, SkinnyLinear
from pallas_kernels.target import Target
from xtrain_jax.dispatch.checks import not_hopper, too_old
from xtrain_jax.dispatch.op import Args, Arrays, Op
from xtrain_jax.dispatch.primitive import CompositeOp
from xtrain_jax.dispatch.rowwise import WithBackwardKernel
from xtrain_jax.dispatch.sharding import is_split, pieces
from xtrain_jax.ops.layers import fp8
from xtrain_jax.weights.fp8 import without_codes
from xtrain_jax.weights.prefetched import Queued
from xtrain_jax.weights.protocol import is_weight, operand
from xtrain_jax.weights.quantized import is_quantized, suits_kernels

MIN_TOKENS = 512  # Fewer do not repay a pass over the weights, nor fill the GPU without split-K.


def check_matrix(op: str, name: str, w: Any, x: jax.Array) -> None:
    if x.ndim == 0 or len(w.shape) != 2 or w.shape[0] != x.shape[-1]:
        raise ValueError(f"{op}: x must be [..., d] and {name} [d, outputs]; got {x.shape} and {w.shape}.")


def gemm_dtype(x: jax.Array, w: Any) -> jnp.dtype:
    return x.dtype if is_weight(without_codes(w)) else jnp.result_type(x, without_codes(w))


def tiles_unsupported_reason(target: Target, matrices: Sequence[Any]) -> str | None:
    """Why TMA and the tensor cores cannot take `matrices` as they are."""
    if reason := not_hopper(target):
        return reason
    if {is_weight(x) or x.dtype.name for x in matrices} not in ({"bfloat16"}, {"float16"}):
        return "it takes plain matrices that are all bfloat16 or all float16"
    if any(x.shape[-1] % 8 or not x.size for x in matrices):
        return "it takes widths that are multiples of 8"
    return None


def wanted_gradients(gradients: Sequence[Any], args: Args, wanted: Sequence[bool]) -> Sequence[Any]:
    each = zip(gradients, args, wanted, strict=True)
    # XLA would put off the weights' gradients for many layers, and keep all their operands meanwhile.
    return lax.optimization_barrier([g.astype(x.dtype) if w else None for g, x, w in each])


@dataclasses.dataclass(frozen=True)
class FusedLayer(WithBackwardKernel, CompositeOp):
    """Takes `x`, the other arguments that have its leading axes, and then the weights. Some may be None."""

    matrices: ClassVar[tuple[int, ...]]  # the positions of the arguments that tensor cores or TMA read

    fp8: bool = dataclasses.field(default=False, kw_only=True)

    @abc.abstractmethod
    def gradients(self, args: Args, saved: Arrays, cotangents: Arrays) -> Sequence[Any]:
        """The gradient of each argument. XLA drops the kernels of those that nobody wants."""

    @abc.abstractmethod
    def decode_kernel(self, *args: Any, run_link: RunLink = None) -> Sequence[jax.Array]:
        """As `kernel`, for a few tokens: each GEMM is one skinny launch, and a matrix may be quantised."""

    def has_gradients(self, wanted: Sequence[bool]) -> bool:
        """Whether `gradients` gives all that are wanted. If not, the single ops do."""
        return True

    def bwd(self, args: Args, residuals: Args, cotangents: Args, wanted: Sequence[bool]) -> Sequence[Any]:
        kind = WithBackwardKernel if self.has_gradients(wanted) else CompositeOp
        return kind.bwd(self, args, residuals, cotangents, wanted)

    def fits_decode_tiles(self, *avals: Any) -> bool:
        """Whether the columns that `decode_kernel`'s epilogue pairs up fall into whole tiles."""
        return True

    def variants(self, target: Target) -> Sequence[Op]:
        return DecodeVariant(self), self

    @property
    def kernels(self) -> Any:
        """The two modules have the same functions."""
        return fp8_kernels if self.fp8 else sixteen_bit

    def backward_kernel(
        self, args: Args, saved: Arrays, cotangents: Arrays, wanted: Sequence[bool]
    ) -> Sequence[Any]:
        return wanted_gradients(self.gradients(tuple(map(operand, args)), saved, cotangents), args, wanted)

    def split_reason(self, *avals: Any) -> str | None:
        rows, weights = avals[: self.first_weight], avals[self.first_weight :]
        if is_split(rows, slice(avals[0].ndim - 1, None)) or is_split(weights):
            return "it takes arrays that are split over devices only by token"
        return None

    def unsupported_reason(self, target: Target, *avals: Any) -> str | None:
        if any(x.dtype == jnp.float64 for x in jax.tree.leaves(avals)):
            return "it computes in float32"
        matrices = without_codes([avals[i] for i in self.matrices if avals[i] is not None])
        reason = self.split_reason(*avals) or tiles_unsupported_reason(target, matrices)
        return reason or (fp8.unsupported_reason(target, *matrices) if self.fp8 else None)

    def slower_reason(self, *avals: Any) -> str | None:
        x = avals[0]
        on_a_device = math.prod(size // pieces(x, axis) for axis, size in enumerate(x.shape[:-1]))
        return "the single ops are faster on so few tokens" if on_a_device < MIN_TOKENS else None

    def describe(self, *avals: Any) -> str:
        return super().describe(*avals) + " in fp8" * self.fp8


def _queued(w: Any) -> Queued:
    return w if isinstance(w, Queued) else Queued(w)


def skinny_linear(x: jax.Array, weight: Any, **options: Any) -> SkinnyLinear:
    queued = _queued(weight)
    w = operand(queued.matrix)
    w = w if is_quantized(queued.matrix) else Operand(w, queued.transposed)
    options |= dict(outputs=queued.shape[1], prefetch=jax.tree.leaves(queued.following))
    return SkinnyLinear(x, w, **options)


@dataclasses.dataclass(frozen=True)
class DecodeVariant(CompositeOp):
    """A layer on its `decode_kernel`. The backward pass is that of the layer's single ops."""

    layer: FusedLayer

    @property
    def name(self) -> str:  # pyright: ignore[reportIncompatibleVariableOverride]
        return f"thin {self.layer.name}"

    def composed(self, *args: Any) -> Args:
        return self.layer.composed(*args)

    def operands(self, args: Args) -> Args:
        return self.layer.operands(args)

    def kernel(self, *args: Any) -> Sequence[jax.Array]:
        return self.layer.decode_kernel(*args)

    def unsupported_reason(self, target: Target, *avals: Any) -> str | None:
        x, leaves = avals[0], jax.tree.leaves(avals)
        queued = [_queued(avals[i]) for i in self.layer.matrices if avals[i] is not None]
        plain: list[Any] = [w.matrix for w in queued if not is_quantized(w.matrix)]
        weights = (
            _queued(avals[i]).matrix for i in self.layer.matrices if i >= (self.layer.first_weight or 0)
        )
        if reason := (too_old if all(map(is_quantized, weights)) else not_hopper)(target):
            return reason
        if self.layer.fp8 or any(map(is_weight, plain)):
            return "it takes plain or quantised matrices, and no fp8"
        # More rows may be a small batch in training, unless the weights come with hints for decoding.
        is_decoding = len(plain) == len(queued) and any(isinstance(x, Queued) for x in avals)
        most = MAX_DENSE_ROWS if is_decoding else MAX_ROWS
        if not all(leaf.size for leaf in leaves) or x.size > most * x.shape[-1]:
            return f"it takes 1 to {most} tokens"
        if {w.dtype.name for w in plain} != {"bfloat16"} or any(leaf.dtype.itemsize > 4 for leaf in leaves):
            return "it takes bfloat16, which has the range to be normed after the GEMM"
        if not all(suits_kernels(w.matrix) for w in queued) or not self.layer.fits_decode_tiles(*avals):
            return "it takes groups, and widths of q, k, v and the MLP, that are multiples of 16"
        if any(w.transposed and is_quantized(w.matrix) for w in queued):
            return "it takes quantised matrices only as [in, out]"
        return self.layer.split_reason(*avals)
