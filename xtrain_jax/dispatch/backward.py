"""Makes a backward kernel an op of its own, so that it too can be differentiated, mapped and sharded."""

import abc
import dataclasses
import itertools
from collections.abc import Iterable, Sequence

import jax
from jax.experimental.hijax import ShapedArray

from xtrain_jax.dispatch.checks import RowOp
from xtrain_jax.dispatch.op import Apply, Arrays, ShardingRule


class WithBackwardKernel(RowOp):
    """An op whose backward pass is a kernel of its arguments and cotangents."""

    @abc.abstractmethod
    def backward_kernel(
        self, args: Arrays, cotangents: Arrays, wanted: Sequence[bool]
    ) -> Sequence[jax.Array]:
        """The gradients of `args` in order, at least as far as the last that is `wanted`."""

    def backward(
        self, apply: Apply, args: Arrays, outputs: Arrays, cotangents: Arrays, wanted: Sequence[bool]
    ) -> Sequence[jax.Array | None]:
        return _Backward(self, tuple(wanted)).by_argument(apply, *args, *cotangents)


@dataclasses.dataclass(frozen=True)
class Gradients[Forward: RowOp](RowOp):
    """From the arguments of `forward`, its cotangents and perhaps more, the gradients that are `wanted`."""

    forward: Forward
    wanted: tuple[bool, ...]

    @property
    def name(self) -> str:  # pyright: ignore[reportIncompatibleVariableOverride]
        return f"{self.forward.name} backward"

    def by_argument(self, apply: Apply, *args: jax.Array) -> Sequence[jax.Array | None]:
        """Applies this op for `forward.backward`, with None for each gradient that is not wanted."""
        gradients = iter(apply(self, *args) if any(self.wanted) else ())
        return [next(gradients) if w else None for w in self.wanted]

    def select[T](self, per_argument: Iterable[T]) -> tuple[T, ...]:
        return tuple(itertools.compress(per_argument, self.wanted))

    def reference(self, *args: jax.Array) -> Arrays:
        n = len(self.wanted)
        outputs, pull_back = jax.vjp(self.forward.reference, *args[:n])
        return self.select(pull_back(args[n : n + len(outputs)]))

    def sharding_rule(self, *avals: ShapedArray) -> ShardingRule | None:
        names = self.forward.sharding_rule(*avals[: len(self.wanted)])
        return names and ShardingRule([*names.inputs, *names.outputs], self.select(names.inputs))

    def shared(self, count: int) -> Sequence[bool]:
        return [*self.forward.shared(len(self.wanted)), *[False] * (count - len(self.wanted))]

    def batch(self, apply: Apply, args: Arrays, mapped: Sequence[bool]) -> Arrays | None:
        """As more rows, the slices would have their weight gradients summed together."""
        return None if any(self.select(self.shared(len(args)))) else super().batch(apply, args, mapped)


class _Backward(Gradients[WithBackwardKernel]):
    def kernel(self, *args: jax.Array) -> Arrays:
        n = len(self.wanted)
        return self.select(self.forward.backward_kernel(args[:n], args[n:], self.wanted))
