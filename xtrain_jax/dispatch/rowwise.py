"""Ops that treat each row alike, and their forward and backward kernels as ops of their own.

As ops, those kernels can in turn be differentiated, mapped and sharded.
"""

import abc
import dataclasses
import itertools
from collections.abc import Container, Hashable, Iterable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.target import Target
from xtrain_jax.dispatch import routing
from xtrain_jax.dispatch.checks import too_old
from xtrain_jax.dispatch.op import Args, Arrays, Axes, Op, ShardingRule, unsplit
from xtrain_jax.dispatch.primitive import apply


def broadcast_unmapped(args: Args, mapped: Sequence[bool], shared: Container[int] = ()) -> Args:
    """For `Op.batch`: the arguments, each with the mapped axis unless its position is in `shared`."""
    size = len(args[mapped.index(True)])
    return tuple(
        x if mapped[i] or i in shared or x is None else lax.broadcast(x, (size,)) for i, x in enumerate(args)
    )


class RowOp(Op):
    """An op with any number of leading axes, over which it does the same to every row.

    Its outputs have those axes, and so have its arguments up to the weights. Its kernel gets them as one.
    """

    row_rank: ClassVar[int] = 1  # how many axes of the first argument make up one row
    first_weight: ClassVar[int | None] = None  # the position of the first argument that serves every row

    def shared(self, args: Args) -> range:
        """The positions of the weights."""
        return range(len(args[: self.first_weight]), len(args))

    def merged(self, tree: Any, x: jax.Array) -> Any:
        """Arrays that have the leading axes of the first argument, `x`, with those as one."""
        return jax.tree.map(lambda y: y.reshape(-1, *y.shape[x.ndim - self.row_rank :]), tree)

    def operands(self, args: Args) -> Args:
        rows = args[: self.first_weight]
        return *self.merged(rows, args[0]), *args[len(rows) :]

    def unsupported_reason(self, target: Target, *avals: Any) -> str | None:
        return too_old(target)

    def sharding_rule(self, *avals: Any) -> ShardingRule | None:
        """Only the leading axes may be split."""
        rows, leading = avals[: self.first_weight], range(avals[0].ndim - self.row_rank)
        inputs = [*_by_row(rows, leading), *unsplit(avals[len(rows) :])]
        return ShardingRule(inputs, _by_row(self.output_types(*avals), leading))

    def batch(self, args: Args, mapped: Sequence[bool]) -> Args | None:
        """A mapped axis is just more rows, unless each slice has weights of its own."""
        shared = self.shared(args)
        if any(mapped[i] for i in shared):
            return None
        return apply(self, *broadcast_unmapped(args, mapped, shared))


def _by_row(tree: Any, leading: Sequence[Hashable]) -> list[Axes]:
    return [(*leading, *[None] * (x.ndim - len(leading))) for x in jax.tree.leaves(tree)]


class WithBackwardKernel(RowOp):
    """An op whose backward pass is a kernel, which may read residuals that only the forward kernel writes.

    If it has residuals, its `kernel` takes `keep=True`, and then gives them after the outputs.
    """

    residuals_by_row: ClassVar[bool] = True  # whether the residuals have the leading axes

    def residual_types(self, *args: Any) -> Sequence[jax.ShapeDtypeStruct]:
        return ()

    @abc.abstractmethod
    def backward_kernel(
        self, args: Args, saved: Arrays, cotangents: Arrays, wanted: Sequence[bool]
    ) -> Sequence[Any]:
        """The gradients in order, up to the last `wanted`. `saved` is the outputs and the residuals.

        As for `kernel`, the leading axes come as one, and the results are reshaped.
        """

    def backward_reference(self, args: Args, cotangents: Arrays) -> Sequence[Any]:
        return jax.vjp(self.reference, *args)[1](cotangents)

    def fwd(self, args: Args, perturbed: Sequence[bool]) -> tuple[Args, Args] | None:
        on_xla = routing.choose(self, args, strict=False).name == "xla"
        if on_xla or not (count := len(self.residual_types(*args))):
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

    def _residual_axes(self, names: ShardingRule, residuals: Sequence[Any]) -> list[Axes]:
        """A pass sees one device's shards, so only an axis that `vmap` has added can be split."""
        return _by_row(residuals, names.inputs[0][: -self.op.row_rank] if self.op.residuals_by_row else ())

    def shared(self, args: Args) -> range:
        return self.op.shared(self._own(args))

    def operands(self, args: Args) -> Args:
        """Left to `kernel`, which knows what each argument is to `op`."""
        return args

    def unsupported_reason(self, target: Target, *avals: Any) -> str | None:
        return self.op.unsupported_reason(target, *self._own(avals))

    def slower_reason(self, *avals: Any) -> str | None:
        return self.op.slower_reason(*self._own(avals))

    def batch(self, args: Args, mapped: Sequence[bool]) -> Args | None:
        return super().batch(args, mapped) if self.op.residuals_by_row else None

    def describe(self, *avals: Any) -> str:
        return self.op.describe(*self._own(avals))


class Forward(_Pass):
    """The outputs and the residuals. Only a kernel reads those, so the reference form gives zeros."""

    @property
    def name(self) -> str:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.op.name

    def reference(self, *args: Any) -> Args:
        rank = self.op.row_rank if self.op.residuals_by_row else args[0].ndim
        zero = jnp.zeros_like(args[0][..., :0]).sum(range(-rank, 0))
        residuals = (
            lax.broadcast_in_dim(zero.astype(x.dtype), x.shape, range(zero.ndim))
            for x in self.op.residual_types(*args)
        )
        return *self.op.reference(*args), *residuals

    def kernel(self, *args: Any) -> Sequence[Any]:
        return self.op.kernel(*self.op.operands(args), keep=True)  # pyright: ignore[reportCallIssue]

    def sharding_rule(self, *avals: Any) -> ShardingRule | None:
        names, residuals = self.op.sharding_rule(*avals), self.op.residual_types(*avals)
        return names and ShardingRule(names.inputs, [*names.outputs, *self._residual_axes(names, residuals)])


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
        saved = self.op.merged(saved, own[0]) if self.op.residuals_by_row else saved
        cotangents = self.op.merged(args[-self.outputs :], own[0])
        return self._select(self.op.backward_kernel(self.op.operands(own), saved, cotangents, self.wanted))

    def sharding_rule(self, *avals: Any) -> ShardingRule | None:
        own = self._own(avals)
        if (names := self.op.sharding_rule(*own)) is None:
            return None
        residuals = self._residual_axes(names, avals[len(own) + self.outputs : -self.outputs])
        firsts = self._select(jax.tree.structure(own).unflatten(range(len(names.inputs))))
        inputs = [*names.inputs, *names.outputs, *residuals, *names.outputs]
        return ShardingRule(inputs, [names.inputs[i] for i in firsts])

    def batch(self, args: Args, mapped: Sequence[bool]) -> Args | None:
        """As more rows, the slices would have their weight gradients summed together."""
        return None if any(self.wanted[i] for i in self.shared(args)) else super().batch(args, mapped)
