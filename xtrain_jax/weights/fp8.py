"""Lets an fp8 op take a `RoundedMatrix` in place of a matrix. Its kernels then round that matrix no more.

The codes only repeat what the values say. So the plain form ignores them, and they have no derivative.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.hijax import ShapedArray

from pallas_kernels.formulas.fp8_scaling import E4M3, Fp8Matrix, RoundedMatrix
from pallas_kernels.target import Target
from xtrain_jax.dispatch import primitive
from xtrain_jax.dispatch.op import Apply, Arrays, Op, ShardingRule

PARTS = len(Fp8Matrix._fields)


def is_rounded(node: Any) -> bool:
    return isinstance(node, RoundedMatrix)


def without_codes(tree: Any) -> Any:
    """`tree` with the values of each `RoundedMatrix` in its place, such as for arithmetic on its leaves."""
    return jax.tree.map(lambda x: x.values if is_rounded(x) else x, tree, is_leaf=is_rounded)


def is_whole(x: jax.Array) -> bool:
    return not any(jax.typeof(x).sharding.spec.partitions)


@dataclasses.dataclass(frozen=True)
class _WithCodes(Op):
    """Takes the arguments of `op`, and then the codes of those at `places`."""

    op: Op
    places: tuple[int, ...]

    @property
    def name(self) -> str:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.op.name

    @property
    def own_backward(self) -> bool:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.op.own_backward

    def _own[T](self, args: Sequence[T]) -> Sequence[T]:
        return args[: -PARTS * len(self.places)]

    def _joined(self, args: Arrays) -> tuple[Any, ...]:
        own = self._own(args)
        codes = dict(zip(self.places, itertools.batched(args[len(own) :], PARTS), strict=True))
        return tuple(RoundedMatrix(x, Fp8Matrix(*codes[i])) if i in codes else x for i, x in enumerate(own))

    def reference(self, *args: jax.Array) -> Arrays:
        return self.op.reference(*self._own(args))

    def unsupported_reason(self, target: Target, *avals: ShapedArray) -> str | None:
        return self.op.unsupported_reason(target, *self._own(avals))

    def slower_reason(self, *avals: ShapedArray) -> str | None:
        return self.op.slower_reason(*self._own(avals))

    def kernel(self, *args: jax.Array) -> Arrays:
        return self.op.kernel(*self._joined(args))

    def sharding_rule(self, *avals: ShapedArray) -> ShardingRule | None:
        """A matrix that comes with codes is whole, and is not cut to suit another argument."""
        names, own = self.op.sharding_rule(*self._own(avals)), len(self._own(avals))
        if names is None:
            return None
        whole = {name for i in self.places for name in names.inputs[i]}
        inputs, outputs = (
            [tuple(None if n in whole else n for n in axes) for axes in side] for side in names
        )
        return ShardingRule(inputs + [(None,) * x.ndim for x in avals[own:]], outputs)

    def keeping(self, perturbed: Sequence[bool]) -> Op | None:
        keeping = self.op.keeping(self._own(perturbed))
        return keeping and _WithCodes(keeping, self.places)

    def backward(
        self, apply: Apply, args: Arrays, outputs: Arrays, cotangents: Arrays, wanted: Sequence[bool]
    ) -> Sequence[jax.Array | None]:
        if type(self.op).backward is Op.backward:  # which differentiates the plain form
            return super().backward(apply, args, outputs, cotangents, wanted)
        own = self.op.backward(
            functools.partial(_through, apply), self._joined(args), outputs, cotangents, self._own(wanted)
        )
        return *own, *[None] * (len(args) - len(own))

    def batch(self, apply: Apply, args: Arrays, mapped: Sequence[bool]) -> Arrays | None:
        own = self._own(mapped)
        if any(mapped[len(own) :]) or any(own[i] for i in self.places):
            return None
        return self.op.batch(functools.partial(_through, apply), self._joined(args), own)

    def describe(self, *avals: Any) -> str:
        return self.op.describe(*self._own(avals))


def _usable(matrix: RoundedMatrix) -> bool:
    """Whether the codes are whole, and no cast of a tree has reached them."""
    dtypes = [part.dtype for part in matrix.codes]
    return dtypes == [jnp.float32, E4M3, E4M3] and all(map(is_whole, jax.tree.leaves(matrix)))


def _through(apply: Apply, op: Op, /, *args: Any) -> Arrays:
    places = tuple(i for i, x in enumerate(args) if is_rounded(x) and _usable(x))
    codes = lax.stop_gradient([part for i in places for part in args[i].codes])
    return apply(_WithCodes(op, places) if places else op, *without_codes(args), *codes)


def apply(op: Op, /, *args: Any) -> Arrays:
    """`rules.apply`, of arguments that may be rounded matrices. `op.kernel` is given them as they are."""
    return _through(primitive.apply, op, *args)
