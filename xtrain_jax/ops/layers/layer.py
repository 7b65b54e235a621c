"""What the fused layers share: their routing, sharding and choice of 16-bit or fp8 kernels.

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

from pallas_kernels.layers import fp8 as fp8_kernels
from pallas_kernels.layers import sixteen_bit
from pallas_kernels.target import Target
from xtrain_jax.dispatch.checks import not_hopper
from xtrain_jax.dispatch.op import Args, Arrays, ShardingRule, unsplit
from xtrain_jax.dispatch.primitive import CompositeOp
from xtrain_jax.dispatch.rowwise import WithBackwardKernel
from xtrain_jax.dispatch.sharding import pieces
from xtrain_jax.ops.layers import fp8
from xtrain_jax.ops.matmul import matmul
from xtrain_jax.ops.norm import rms_norm
from xtrain_jax.weights.fp8 import without_codes
from xtrain_jax.weights.protocol import Matrix, Weight, describe, is_weight, operand

FEWEST_TOKENS = 512  # Fewer do not repay a pass over the weights, nor fill the card without split-K.


def check_shapes(op: str, reason: str, **arguments: tuple[Any, tuple[int, ...]]) -> None:
    """Each argument is an array, or None, and the shape that it must have."""
    for name, (x, shape) in arguments.items():
        if x is not None and x.shape != shape:
            raise ValueError(f"{op}: {name} must have shape {shape}, as {reason}; got {x.shape}.")


def check_matrix(op: str, name: str, w: Any, x: jax.Array) -> None:
    if x.ndim == 0 or len(w.shape) != 2 or w.shape[0] != x.shape[-1]:
        raise ValueError(f"{op}: x must be [..., d] and {name} [d, outputs]; got {x.shape} and {w.shape}.")


def tiles_unsupported_reason(target: Target, matrices: Sequence[Any]) -> str | None:
    """Why TMA and the tensor cores cannot take `matrices` as they are."""
    if reason := not_hopper(target):
        return reason
    if {is_weight(x) or x.dtype.name for x in matrices} not in ({"bfloat16"}, {"float16"}):
        return "it takes plain matrices that are all bfloat16 or all float16"
    if any(x.shape[-1] % 8 or not x.size for x in matrices):
        return "it takes widths that are multiples of 8"
    return None


@dataclasses.dataclass(frozen=True)
class FusedLayer(WithBackwardKernel, CompositeOp):
    """Takes `x`, the other arguments that have its leading axes, and then the weights. Some may be None."""

    by_token: ClassVar[int]  # how many arguments have the leading axes
    matrices: ClassVar[tuple[int, ...]]  # the positions of the arguments that tensor cores or TMA read

    fp8: bool = dataclasses.field(default=False, kw_only=True)

    @abc.abstractmethod
    def run(self, *args: Any, keep: bool) -> Sequence[jax.Array]:
        """The kernels, with the tokens as one axis: the outputs and, with `keep`, the residuals."""

    @abc.abstractmethod
    def gradients(self, args: Args, saved: Arrays, cotangents: Arrays) -> Sequence[Any]:
        """Likewise, the gradient of each argument. XLA drops the kernels of those that nobody wants."""

    @property
    def kernels(self) -> Any:
        """The two modules have the same functions."""
        return fp8_kernels if self.fp8 else sixteen_bit

    def project(self, x: jax.Array, w: Weight, bias: jax.Array | None = None) -> jax.Array:
        """`x @ w + bias` from single ops, in the dtype of the GEMM."""
        multiply = fp8.matmul if self.fp8 else matmul
        y = w.applied_to(x, matmul) if isinstance(w, Matrix) and not self.fp8 else multiply(x, w)
        return y if bias is None else (y + lax.broadcast_to_rank(bias, y.ndim)).astype(y.dtype)

    def norm_and_project(
        self, x: jax.Array, weight: jax.Array, w: Weight, bias: Any, eps: float
    ) -> jax.Array:
        """`rms_norm(x, weight) @ w + bias` from single ops."""
        dtype = x.dtype if is_weight(without_codes(w)) else jnp.result_type(x, without_codes(w))
        return self.project(rms_norm(x, weight, eps=eps, dtype=dtype), w, bias)

    def flat(self, args: Args) -> Args:
        """The arguments with the tokens as one axis."""
        return *merged(args[: self.by_token], args[0]), *args[self.by_token :]

    def kernel(self, *args: Any) -> Args:
        return unmerged(self.run(*map(operand, self.flat(args)), keep=False), args[0])

    def forward_kernel(self, *args: Any) -> Arrays:
        return unmerged(self.run(*map(operand, self.flat(args)), keep=True), args[0])

    def backward_kernel(
        self, args: Args, saved: Arrays, cotangents: Arrays, wanted: Sequence[bool]
    ) -> Sequence[Any]:
        found = self.gradients(tuple(map(operand, self.flat(args))), *merged((saved, cotangents), args[0]))
        each = zip(found, args, wanted, strict=True)
        # XLA would put off the weights' gradients for many layers, and keep all their operands meanwhile.
        return lax.optimization_barrier(
            [g.reshape(x.shape).astype(x.dtype) if w else None for g, x, w in each]
        )

    def split_reason(self, *avals: Any) -> str | None:
        rows, rank = jax.tree.leaves(avals[: self.by_token]), avals[0].ndim - 1
        cuts_rows = any(pieces(x, axis) > 1 for x in rows for axis in range(rank, x.ndim))
        weights = jax.tree.leaves(avals[self.by_token :])
        cuts_weights = any(pieces(x, axis) > 1 for x in weights for axis in range(x.ndim))
        return (
            "it takes arrays that are split over devices only by token" if cuts_rows or cuts_weights else None
        )

    def unsupported_reason(self, target: Target, *avals: Any) -> str | None:
        if any(x.dtype == jnp.float64 for x in jax.tree.leaves(avals)):
            return "it computes in float32"
        matrices = without_codes([avals[i] for i in self.matrices if avals[i] is not None])
        reason = self.split_reason(*avals) or tiles_unsupported_reason(target, matrices)
        return reason or (fp8.unsupported_reason(target, *matrices) if self.fp8 else None)

    def slower_reason(self, *avals: Any) -> str | None:
        x = avals[0]
        on_a_device = math.prod(size // pieces(x, axis) for axis, size in enumerate(x.shape[:-1]))
        return "the single ops are faster on so few tokens" if on_a_device < FEWEST_TOKENS else None

    def shared(self, count: int) -> Sequence[bool]:
        return [i >= self.by_token for i in range(count)]

    def sharding_rule(self, *avals: Any) -> ShardingRule:
        """Only the tokens may be split, and every output has them."""
        tokens = range(avals[0].ndim - 1)

        def by_token(tree: Any) -> list[tuple[int | None, ...]]:
            return [(*tokens, *[None] * (x.ndim - len(tokens))) for x in jax.tree.leaves(tree)]

        inputs = [*by_token(avals[: self.by_token]), *unsplit(avals[self.by_token :])]
        return ShardingRule(inputs, by_token(jax.eval_shape(self.reference, *avals)))

    def describe(self, *avals: Any) -> str:
        return ", ".join(describe(x) for x in avals if x is not None) + " in fp8" * self.fp8


def merged(tree: Any, x: jax.Array) -> Any:
    """Arrays that have the leading axes of `x`, with those as one."""
    return jax.tree.map(lambda y: y.reshape(-1, *y.shape[x.ndim - 1 :]), tree)


def unmerged(arrays: Sequence[jax.Array], x: jax.Array) -> Arrays:
    return tuple(y.reshape(*x.shape[:-1], *y.shape[1:]) for y in arrays)
