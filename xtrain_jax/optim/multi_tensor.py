"""The op that applies an elementwise formula to a pytree's leaves, a group of like leaves to a launch."""

import dataclasses
import functools
import itertools
from collections.abc import Hashable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.hijax import ShapedArray

from pallas_kernels.formulas.elementwise import ElementwiseRule, Leaf, Place
from pallas_kernels.multi_tensor.apply import ALIGNMENT, MAX_LEAVES, Outputs, Packs, map_leaves
from pallas_kernels.target import Target
from xtrain_jax.dispatch.checks import FLOATS, too_old
from xtrain_jax.dispatch.op import Arrays, Op, ShardingRule
from xtrain_jax.dispatch.primitive import apply


@functools.partial(jax.jit, static_argnums=0)
def _on_leaf(
    formula: ElementwiseRule, position: int, tables: Arrays, leaf: Leaf
) -> tuple[Leaf, jax.Array | None]:
    """The formula on a whole leaf, traced once for each shape."""
    shape, index = leaf[0].shape, jnp.uint32(0)
    for axis, size in enumerate(shape):
        index = index * np.uint32(size % 2**32) + lax.broadcasted_iota(jnp.uint32, shape, axis)
    arrays, terms = formula(Place(jnp.int32(position), index), tables, *leaf)
    return arrays, None if terms is None else jnp.sum(terms)


def _replace_parts(buffer: jax.Array, offsets: Sequence[int], parts: Sequence[jax.Array]) -> jax.Array:
    """`buffer` with `parts` at the rising `offsets`."""
    pieces, end = [], 0
    for offset, part in zip(offsets, parts, strict=True):
        pieces += [buffer[end:offset]] * (offset > end) + [part.ravel()]
        end = offset + part.size
    return lax.concatenate([*pieces, buffer[end:]], 0)


def flattened(outputs: Outputs) -> Arrays:
    total = () if outputs.total is None else (outputs.total,)
    return *outputs.buffers, *itertools.chain(*outputs.leaves), *total


@dataclasses.dataclass(frozen=True)
class Leafwise(Op):
    """`formula` over one group of leaves.

    The arguments are `tables` small vectors, the `packs` buffers of a `Packs` with these `offsets`, and
    then each leaf's other `width` arrays. The outputs are those of `Outputs`, flattened.
    """

    most: ClassVar[int] = MAX_LEAVES

    formula: ElementwiseRule
    tables: int = 1
    width: int = 1
    packs: int = 0
    offsets: tuple[int, ...] = ()

    @property
    def name(self) -> str:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.formula.name

    def split(self, args: Sequence[Any]) -> tuple[Arrays, Packs, list[Leaf]]:
        tables, rest = tuple(args[: self.tables]), tuple(args[self.tables :])
        packs = Packs(rest[: self.packs], self.offsets)
        return tables, packs, list(itertools.batched(rest[self.packs :], self.width))

    def counts(self, args: Sequence[Any]) -> tuple[int, int]:
        """How many outputs each leaf has, and how many sums there are."""
        tables, packs, leaves = self.split(args)
        types = self.formula.result_types(tables, (*packs.buffers, *leaves[0]))
        return len(types.arrays) - self.packs, types.terms is not None

    def outputs(self, args: Arrays) -> Outputs:
        """In plain JAX."""
        tables, (buffers, offsets), leaves = self.split(args)

        def on_leaf(i: int, leaf: Leaf) -> tuple[Leaf, jax.Array | None]:
            parts = (b[offsets[i] : offsets[i] + leaf[0].size].reshape(leaf[0].shape) for b in buffers)
            return _on_leaf(self.formula, i, tables, (*parts, *leaf))

        results, sums = zip(*itertools.starmap(on_leaf, enumerate(leaves)), strict=True)
        buffers = tuple(_replace_parts(b, offsets, [r[i] for r in results]) for i, b in enumerate(buffers))
        total = None if sums[0] is None else jnp.sum(jnp.stack(sums))
        return Outputs(buffers, [result[self.packs :] for result in results], total)

    def reference(self, *args: jax.Array) -> Arrays:
        return flattened(self.outputs(args))

    def unsupported_reason(self, target: Target, *avals: ShapedArray) -> str | None:
        if reason := too_old(target):
            return reason
        odd = [aval.dtype for aval in avals[self.tables :] if aval.dtype not in FLOATS]
        return f"it takes bfloat16, float16, float32 and float64, not {odd[0]}" if odd else None

    def kernel(self, *args: jax.Array) -> Arrays:
        return flattened(map_leaves(self.formula, *self.split(args)))

    def sharding_rule(self, *avals: ShapedArray) -> ShardingRule:
        (*_, leaves), (each, sums) = self.split(avals), self.counts(avals)
        names = [tuple((i, axis) for axis in range(leaf[0].ndim)) for i, leaf in enumerate(leaves)]
        return ShardingRule(
            [(None,)] * (self.tables + self.packs) + [axes for axes in names for _ in range(self.width)],
            [(None,)] * self.packs + [axes for axes in names for _ in range(each)] + [()] * sums,
        )

    def describe(self, *avals: Any) -> str:
        _, packs, leaves = self.split(avals)
        dtypes = ", ".join(aval.dtype.name for aval in (*packs.buffers, *leaves[0]))
        count = f"{len(leaves)} {'leaf' if len(leaves) == 1 else 'leaves'}"
        return f"{count} of {dtypes} with {sum(leaf[0].size for leaf in leaves):,} elements"

    @classmethod
    def kind(cls, leaf: Leaf) -> Hashable:
        """What one launch's leaves have in common. The mesh axes decide where their sum is incomplete."""
        avals = [jax.typeof(x) for x in leaf]
        split = frozenset(jax.tree.leaves(tuple(avals[0].sharding.spec)))
        varying = frozenset().union(*(aval.manual_axis_type.varying for aval in avals))
        size = avals[0].size
        return tuple(aval.dtype for aval in avals), split, varying, size % ALIGNMENT == 0, not size

    @classmethod
    def groups(cls, leaves: Sequence[Leaf]) -> list[tuple[int, ...]]:
        """The leaves of each launch. In order of size, a model's many like leaves make like launches."""
        kinds: dict[Hashable, list[int]] = {}
        for i in sorted(range(len(leaves)), key=lambda i: (-leaves[i][0].size, leaves[i][0].shape)):
            kinds.setdefault(cls.kind(leaves[i]), []).append(i)
        return [group for members in kinds.values() for group in itertools.batched(members, cls.most)]


def over_leaves(
    op: Leafwise,
    leaves: Sequence[Leaf],
    shared: Arrays,
    own: Sequence[np.ndarray | jax.Array] = (),
    packs: Packs | None = None,
) -> tuple[list[Leaf], list[jax.Array], Arrays]:
    """`op` over any leaves: their results, each group's sum, and the new buffers of `packs`.

    A leaf's arrays are sharded alike, and not at all if there are `packs`. The op's tables are the `shared`
    ones, and then the group's part of those that have an entry for each leaf.
    """
    results: list[Leaf] = [()] * len(leaves)
    (buffers, offsets), sums = packs or Packs(), []
    for group in op.groups(leaves):
        op = dataclasses.replace(op, packs=len(buffers), offsets=offsets and tuple(offsets[i] for i in group))
        tables = (*shared, *(jnp.asarray(table[np.array(group)]) for table in own))
        args = (*tables, *buffers, *itertools.chain(*(leaves[i] for i in group)))
        outputs = iter(apply(op, *args) if leaves[group[0]][0].size else op.reference(*args))
        buffers, (each, _) = tuple(itertools.islice(outputs, op.packs)), op.counts(args)
        for i in group:
            results[i] = tuple(itertools.islice(outputs, each))
        sums += outputs
    return results, sums, buffers
