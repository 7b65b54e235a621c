"""Ops that treat each row alike, and their forward and backward kernels as ops of their own.

As ops, those kernels can in turn be differentiated, mapped and sharded.
"""

import abc
import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.target import Target
from xtrain_jax.dispatch import routing
from xtrain_jax.dispatch.checks import too_old
from xtrain_jax.dispatch.op import Args, Arrays, Axes, Op, ShardingRule
from xtrain_jax.dispatch.primitive import apply


class RowOp(Op):
    """An op with any number of leading axes, over which it does the same to every row."""

    def shared(self, count: int) -> Sequence[bool]:
        """Which of `count` arguments serve every row, as weights do, and so lack the leading axes."""
        return [False] * count

    def unsupported_reason(self, target: Target, *avals: Any) -> str | None:
        return too_old(target)

    def batch(self, args: Args, mapped: Sequence[bool]) -> Args | None:
        """A mapped axis is just more rows, unless each slice has weights of its own."""
        shared = self.shared(len(args))
        if any(m and s for m, s in zip(mapped, shared, strict=True)):
            return None
        size = len(args[list(mapped).index(True)])
        each = zip(args, mapped, shared, strict=True)
        return apply(self, *(x if m or s or x is None else lax.broadcast(x, (size,)) for x, m, s in each))


class WithBackwardKernel(RowOp):
    """An op whose backward pass is a kernel, which may read residuals that only the forward kernel writes."""

    # The axes of the first argument that make up one row, or None if the residuals are not by row.
    row_rank: ClassVar[int | None] = 1

    def residual_types(self, *args: Any) -> Sequence[jax.ShapeDtypeStruct]:
        return ()

    def forward_kernel(self, *args: Any) -> Arrays:
        """The outputs and then the residuals, if the op has any."""
        raise NotImplementedError(self.name)

    @abc.abstractmethod
    def backward_kernel(
        self, args: Args, saved: Arrays, cotangents: Arrays, wanted: Sequence[bool]
    ) -> Sequence[Any]:
        """The gradients in order, up to the last `wanted`. `saved` is the outputs and the residuals."""

    def backward_reference(self, args: Args, cotangents: Arrays) -> Sequence[Any]:
        return jax.vjp(self.reference, *args)[1](cotangents)

    def fwd(self, args: Args, perturbed: Sequence[bool]) -> tuple[Args, Args] | None:
        if not (routing.takes_kernel(self, args) and (count := len(self.residual_types(*args)))):
            return None
        saved = apply(Forward(self), *args)
        return saved[:-count], saved

    def bwd(self, args: Args, residuals: Args, cotangents: Args, wanted: Sequence[bool]) -> Sequence[Any]:
        op = Backward(self, tuple(wanted), len(cotangents))
        gradients = iter(apply(op, *args, *lax.stop_gradient(residuals), *cotangents) if any(wanted) else ())
        return [next(gradients) if w else None for w in wanted]


@dataclasses.dataclass(frozen=True)
class _Pass(RowOp):
    """One pass of `op`, whose arguments come first among this one's."""

    op: WithBackwardKernel

    def _own(self, args: Args) -> Args:
        return args

    def _residual_axes(self, names: ShardingRule, residuals: Iterable[Any]) -> list[Axes]:
        """A pass sees one device's shards, so only an axis that `vmap` has added can be split."""
        rows = () if self.op.row_rank is None else names.inputs[0][: -self.op.row_rank]
        return [(*rows, *[None] * (x.ndim - len(rows))) for x in residuals]

    def unsupported_reason(self, target: Target, *avals: Any) -> str | None:
        return self.op.unsupported_reason(target, *self._own(avals))

    def slower_reason(self, *avals: Any) -> str | None:
        return self.op.slower_reason(*self._own(avals))

    def batch(self, args: Args, mapped: Sequence[bool]) -> Args | None:
        return None if self.op.row_rank is None else super().batch(args, mapped)

    def describe(self, *avals: Any) -> str:
        return self.op.describe(*self._own(avals))


class Forward(_Pass):
    """The outputs and the residuals. Only a kernel reads those, so the reference form gives zeros."""

    @property
    def name(self) -> str:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.op.name

    def reference(self, *args: Any) -> Args:
        zero = jnp.zeros_like(args[0][..., :0]).sum(range(-(self.op.row_rank or args[0].ndim), 0))
        residuals = (
            lax.broadcast_in_dim(zero.astype(x.dtype), x.shape, range(zero.ndim))
            for x in self.op.residual_types(*args)
        )
        return *self.op.reference(*args), *residuals

    def kernel(self, *args: Any) -> Args:
        return self.op.forward_kernel(*args)

    def sharding_rule(self, *avals: Any) -> ShardingRule | None:
        names, residuals = self.op.sharding_rule(*avals), self.op.residual_types(*avals)
        return names and ShardingRule(names.inputs, [*names.outputs, *self._residual_axes(names, residuals)])

    def shared(self, count: int) -> Sequence[bool]:
        return self.op.shared(count)


@dataclasses.dataclass(frozen=True)
class Backward(_Pass):
    """The `wanted` gradients, from the arguments, what `Forward` gave, and the `outputs`' cotangents."""

    wanted: tuple[bool, ...]
    outputs: int

    @property
    def name(self) -> str:  # pyright: ignore[reportIncompatibleVariableOverride]
        return f"{self.op.name} backward"

    def _own(self, args: Args) -> Args:
        return args[: len(self.wanted)]

    def _select(self, per_argument: Iterable[Any]) -> Args:
        """Of a weight that is a pytree, only the first leaf is differentiated."""
        return tuple(jax.tree.leaves(x)[0] for x in itertools.compress(per_argument, self.wanted))

    def reference(self, *args: Any) -> Args:
        return self._select(self.op.backward_reference(self._own(args), args[-self.outputs :]))

    def kernel(self, *args: Any) -> Args:
        own, saved = self._own(args), args[len(self.wanted) : -self.outputs]
        return self._select(self.op.backward_kernel(own, saved, args[-self.outputs :], self.wanted))

    def sharding_rule(self, *avals: Any) -> ShardingRule | None:
        own = self._own(avals)
        if (names := self.op.sharding_rule(*own)) is None:
            return None
        residuals = self._residual_axes(names, avals[len(own) + self.outputs : -self.outputs])
        firsts = self._select(jax.tree.structure(own).unflatten(range(len(names.inputs))))
        inputs = [*names.inputs, *names.outputs, *residuals, *names.outputs]
        return ShardingRule(inputs, [names.inputs[i] for i in firsts])

    def shared(self, count: int) -> Sequence[bool]:
        return [*self.op.shared(len(self.wanted)), *[False] * (count - len(self.wanted))]

    def batch(self, args: Args, mapped: Sequence[bool]) -> Args | None:
        """As more rows, the slices would have their weight gradients summed together."""
        return None if any(self._select(self.shared(len(args)))) else super().batch(args, mapped)
