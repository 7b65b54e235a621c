"""The op that applies an elementwise formula to a pytree's leaves, a group of like leaves to a launch."""

import dataclasses
import functools
import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.hijax import ShapedArray

from pallas_kernels.leaves import ALIGNMENT, FLOATS, MAX_LEAVES, Formula, Leaf, Place, map_leaves
from pallas_kernels.target import Target
from xtrain_jax.ops.op import Arrays, Op, Signature
from xtrain_jax.ops.rules import apply


@functools.partial(jax.jit, static_argnums=0)
def _on_leaf(formula: Formula, position: int, tables: Arrays, leaf: Leaf) -> tuple[Leaf, jax.Array | None]:
    """The formula on a whole leaf, traced once for each shape."""
    shape, index = leaf[0].shape, jnp.uint32(0)
    for axis, size in enumerate(shape):
        index = index * np.uint32(size % 2**32) + lax.broadcasted_iota(jnp.uint32, shape, axis)
    arrays, terms = formula(Place(jnp.int32(position), index), tables, *leaf)
    return arrays, None if terms is None else jnp.sum(terms)


def _flatten(results: Sequence[Leaf], total: jax.Array | None) -> Arrays:
    return (*itertools.chain(*results), *(() if total is None else (total,)))


@dataclasses.dataclass(frozen=True)
class Leafwise(Op):
    """`formula` over one group of leaves.

    The arguments are `tables` small vectors and then each leaf's `width` arrays. The outputs are each
    leaf's results and then, if the formula has terms, their sum.
    """

    formula: Formula
    tables: int = 1
    width: int = 1

    @property
    def name(self) -> str:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.formula.name

    def split[T](self, args: Sequence[T]) -> tuple[tuple[T, ...], list[tuple[T, ...]]]:
        return tuple(args[: self.tables]), list(itertools.batched(args[self.tables :], self.width))

    def plain(self, *args: jax.Array) -> Arrays:
        tables, leaves = self.split(args)
        done = [_on_leaf(self.formula, i, tables, leaf) for i, leaf in enumerate(leaves)]
        results, sums = zip(*done, strict=True)
        return _flatten(results, None if sums[0] is None else jnp.sum(jnp.stack(sums)))

    def obstacle(self, target: Target, *avals: ShapedArray) -> str | None:
        if target.capability < (8, 0):
            return f"it needs sm_80 or later, and this GPU is {target}"
        odd = [aval.dtype for aval in avals[self.tables :] if aval.dtype not in FLOATS]
        return f"it takes bfloat16, float16, float32 and float64, not {odd[0]}" if odd else None

    def kernel(self, *args: jax.Array) -> Arrays:
        return _flatten(*map_leaves(self.formula, *self.split(args)))

    def signature(self, *avals: ShapedArray) -> Signature:
        tables, leaves = self.split(avals)
        types = self.formula.result_types(tables, leaves[0])
        names = [tuple((i, axis) for axis in range(leaf[0].ndim)) for i, leaf in enumerate(leaves)]
        return Signature(
            [(None,)] * self.tables + [axes for axes in names for _ in range(self.width)],
            [axes for axes in names for _ in types.arrays] + [()] * (types.terms is not None),
        )

    def describe(self, *avals: Any) -> str:
        _, leaves = self.split(avals)
        dtypes = ", ".join(aval.dtype.name for aval in leaves[0])
        count = f"{len(leaves)} {'leaf' if len(leaves) == 1 else 'leaves'}"
        return f"{count} of {dtypes} with {sum(leaf[0].size for leaf in leaves):,} elements"


def _kind(leaf: Leaf) -> Hashable:
    """What the leaves of one launch have in common. The mesh axes decide where their sum is incomplete."""
    avals = [jax.typeof(x) for x in leaf]
    split = frozenset(jax.tree.leaves(tuple(avals[0].sharding.spec)))
    varying = frozenset().union(*(aval.manual_axis_type.varying for aval in avals))
    return (
        tuple(aval.dtype for aval in avals),
        split,
        varying,
        avals[0].size % ALIGNMENT == 0,
        not avals[0].size,
    )


def _groups(leaves: Sequence[Leaf]) -> list[tuple[int, ...]]:
    """The leaves of each launch. In order of size, a model's many like leaves make like launches."""
    kinds: dict[Hashable, list[int]] = {}
    for i in sorted(range(len(leaves)), key=lambda i: (-leaves[i][0].size, leaves[i][0].shape)):
        kinds.setdefault(_kind(leaves[i]), []).append(i)
    return [group for members in kinds.values() for group in itertools.batched(members, MAX_LEAVES)]


def over_leaves(
    op: Leafwise, leaves: Sequence[Leaf], shared: Arrays, own: Sequence[np.ndarray] = ()
) -> tuple[list[Leaf], list[jax.Array]]:
    """`op` over any leaves, each of whose arrays are sharded alike: their results, and each group's sum.

    The op's tables are the `shared` ones, and then the group's part of those that have an entry a leaf.
    """
    results: list[Leaf] = [()] * len(leaves)
    sums = []
    for group in _groups(leaves):
        tables = (*shared, *(jnp.asarray(table[list(group)]) for table in own))
        args = (*tables, *itertools.chain(*(leaves[i] for i in group)))
        outputs = apply(op, *args) if leaves[group[0]][0].size else op.plain(*args)
        each = len(op.formula.result_types(tables, leaves[group[0]]).arrays)
        for position, i in enumerate(group):
            results[i] = outputs[position * each : (position + 1) * each]
        sums += outputs[len(group) * each :]
    return results, sums
