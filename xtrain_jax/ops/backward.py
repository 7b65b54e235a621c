"""Makes a backward kernel an op of its own, so that it too can be differentiated, mapped and sharded."""

import abc
import dataclasses
import itertools
from collections.abc import Sequence

import jax
from jax.experimental.hijax import ShapedArray

from xtrain_jax.ops.op import Apply, Arrays, Signature
from xtrain_jax.ops.rowwise import RowOp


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
        gradients = iter(apply(Backward(self, tuple(wanted)), *args, *cotangents) if any(wanted) else ())
        return [next(gradients) if w else None for w in wanted]


@dataclasses.dataclass(frozen=True)
class Backward(RowOp):
    """From the arguments of `forward` and then its cotangents, the gradients that are `wanted`."""

    forward: WithBackwardKernel
    wanted: tuple[bool, ...]

    @property
    def name(self) -> str:  # pyright: ignore[reportIncompatibleVariableOverride]
        return f"{self.forward.name} backward"

    def _select[T](self, per_argument: Sequence[T]) -> tuple[T, ...]:
        return tuple(itertools.compress(per_argument, self.wanted))

    def plain(self, *args: jax.Array) -> Arrays:
        n = len(self.wanted)
        return self._select(jax.vjp(self.forward.plain, *args[:n])[1](args[n:]))

    def kernel(self, *args: jax.Array) -> Arrays:
        n = len(self.wanted)
        return self._select(self.forward.backward_kernel(args[:n], args[n:], self.wanted))

    def signature(self, *avals: ShapedArray) -> Signature | None:
        names = self.forward.signature(*avals[: len(self.wanted)])
        return names and Signature([*names.inputs, *names.outputs], self._select(names.inputs))

    def shared(self, count: int) -> Sequence[bool]:
        return [*self.forward.shared(len(self.wanted)), *[False] * (count - len(self.wanted))]

    def fold(self, apply: Apply, args: Arrays, mapped: Sequence[bool]) -> Arrays | None:
        """As more rows, the slices would have their weight gradients summed together."""
        return None if any(self._select(self.shared(len(args)))) else super().fold(apply, args, mapped)
