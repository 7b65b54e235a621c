"""Multi-tensor apply as an op: an elementwise rule over a pytree's leaves, like leaves sharing a launch."""

import dataclasses
import functools
import itertools
from collections.abc import Hashable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.formulas.block_scaling import BLOCK_SIZE
from pallas_kernels.formulas.elementwise import ElementIndex, ElementwiseRule, Leaf
from pallas_kernels.multi_tensor import apply as kernels
from pallas_kernels.multi_tensor import apply_blocks, apply_fp8
from pallas_kernels.multi_tensor.apply import FlatBuffers, MultiTensorOutputs
from pallas_kernels.target import Target
from xtrain_jax.dispatch.checks import FLOATS, not_hopper, too_old
from xtrain_jax.dispatch.op import Arrays, Op, ShardingRule, unsplit
from xtrain_jax.dispatch.primitive import apply
from xtrain_jax.dispatch.sharding import is_whole, mesh_of
from xtrain_jax.ops.layers.fp8 import WIDTH_MULTIPLE
from xtrain_jax.weights.fp8 import RoundedMatrix

_SUMMED = 128  # terms to a partial sum. With longer rows, XLA's pass that also writes results is 4% slower.


def _row_max(x: jax.Array) -> jax.Array:
    return jnp.broadcast_to(x.max(-1, keepdims=True), x.shape)


@functools.partial(jax.jit, static_argnums=0)
def _on_leaf(
    rule: ElementwiseRule, position: int, tables: Arrays, leaf: Leaf
) -> tuple[Leaf, jax.Array | None]:
    """The rule on a whole leaf, traced once for each shape, and partial sums of its terms."""
    shape, index = leaf[0].shape, jnp.uint32(0)
    for axis, size in enumerate(shape):
        index = index * np.uint32(size % 2**32) + lax.broadcasted_iota(jnp.uint32, shape, axis)
    arrays, terms = rule(ElementIndex(jnp.int32(position), index, _row_max), tables, *leaf)
    if terms is None or not arrays or terms.size % _SUMMED or not mesh_of(leaf).empty:
        return arrays, None if terms is None else jnp.sum(terms)
    return arrays, terms.reshape(-1, _SUMMED).sum(1)


def _total(sums: Sequence[jax.Array]) -> jax.Array:
    """The barriers keep XLA from merging this with each leaf's own sums."""
    if all(x.ndim == 0 for x in sums):
        return jnp.sum(jnp.stack(sums))
    by_size: dict[int, Any] = {}
    for x in lax.optimization_barrier(sums):
        by_size[x.size] = by_size.get(x.size, 0) + x.ravel()
    return lax.optimization_barrier(jnp.concatenate(list(by_size.values()))).sum()


def _replace_parts(buffer: jax.Array, offsets: Sequence[int], parts: Sequence[jax.Array]) -> jax.Array:
    """`buffer` with `parts` at the rising `offsets`."""
    pieces, end = [], 0
    for offset, part in zip(offsets, parts, strict=True):
        pieces += [buffer[end:offset]] * (offset > end) + [part.ravel()]
        end = offset + part.size
    return lax.concatenate([*pieces, buffer[end:]], 0)


@dataclasses.dataclass(frozen=True)
class MultiTensorOp(Op):
    """`rule` over one group of leaves, in one launch.

    It takes a tuple of small vectors, the buffers of a `FlatBuffers` with these `offsets`, and the other
    arrays of each leaf. It gives `MultiTensorOutputs`.
    """

    max_leaves: ClassVar[int] = kernels.MAX_LEAVES

    rule: ElementwiseRule
    offsets: tuple[int, ...] = ()
    donated: int = 0

    @property
    def name(self) -> str:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.rule.name

    def reference(self, tables: Arrays, buffers: Arrays, leaves: Sequence[Leaf]) -> MultiTensorOutputs:
        def on_leaf(i: int, leaf: Leaf) -> tuple[Leaf, jax.Array | None]:
            parts = (b[self.offsets[i] :][: leaf[0].size].reshape(leaf[0].shape) for b in buffers)
            return _on_leaf(self.rule, i, tables, (*parts, *leaf))

        results, sums = zip(*itertools.starmap(on_leaf, enumerate(leaves)), strict=True)
        new = tuple(_replace_parts(b, self.offsets, [r[i] for r in results]) for i, b in enumerate(buffers))
        total = None if sums[0] is None else _total(sums)
        return MultiTensorOutputs(new, [result[len(buffers) :] for result in results], total)

    def unsupported_reason(self, target: Target, tables: Any, *avals: Any) -> str | None:
        if reason := too_old(target):
            return reason
        odd = [aval.dtype for aval in jax.tree.leaves(avals) if aval.dtype not in (*FLOATS, jnp.uint8)]
        return f"it takes bfloat16, float16, float32 and float64, not {odd[0]}" if odd else None

    def slower_reason(self, *avals: Any) -> str | None:
        """XLA would have to cut packed buffers apart and join them again."""
        fuses = self.rule.fusible and len(self.offsets) <= 1
        return "XLA fuses it into what reads its results, which saves a pass" if fuses else None

    def kernel(self, tables: Arrays, buffers: Arrays, leaves: Sequence[Leaf]) -> MultiTensorOutputs:
        return kernels.map_leaves(self.rule, tables, FlatBuffers(buffers, self.offsets), leaves)

    def sharding_rule(self, tables: Any, buffers: Any, leaves: Any) -> ShardingRule:
        types = self.rule.result_types(tables, (*buffers, *leaves[0]))
        names = [tuple((i, axis) for axis in range(leaf[0].ndim)) for i, leaf in enumerate(leaves)]
        results = [axes for axes in names for _ in types.arrays[len(buffers) :]]
        return ShardingRule(
            [*unsplit((tables, buffers)), *(axes for axes in names for _ in leaves[0])],
            [*unsplit(buffers), *results, *unsplit(types.terms)],
        )

    def describe(self, tables: Any, buffers: Any, leaves: Any) -> str:
        dtypes = ", ".join(aval.dtype.name for aval in (*buffers, *leaves[0]))
        count = f"{len(leaves)} {'leaf' if len(leaves) == 1 else 'leaves'}"
        condition = " (on XLA unless donated)" if self.donated else ""
        return f"{count} of {dtypes} with {sum(leaf[0].size for leaf in leaves):,} elements{condition}"

    @classmethod
    def kind(cls, leaf: Leaf) -> Hashable:
        """What one launch's leaves have in common. The mesh axes decide where their sum is incomplete."""
        avals = [jax.typeof(x) for x in leaf]
        split = frozenset(jax.tree.leaves(tuple(avals[0].sharding.spec)))
        varying = frozenset().union(*(aval.manual_axis_type.varying for aval in avals))
        size = avals[0].size
        return tuple(aval.dtype for aval in avals), split, varying, size % kernels.ALIGNMENT == 0, not size

    @classmethod
    def groups(cls, leaves: Sequence[Leaf]) -> list[tuple[int, ...]]:
        """The leaves of each launch. In order of size, a model's many like leaves make like launches."""
        kinds: dict[Hashable, list[int]] = {}
        for i in sorted(range(len(leaves)), key=lambda i: (-leaves[i][0].size, leaves[i][0].shape)):
            kinds.setdefault(cls.kind(leaves[i]), []).append(i)
        return [group for members in kinds.values() for group in itertools.batched(members, cls.max_leaves)]


@dataclasses.dataclass(frozen=True)
class MultiTensorBlocks(MultiTensorOp):
    """For leaves in which some of the overwritten arrays have one element for each block of the last axis."""

    max_leaves = apply_blocks.MAX_LEAVES

    @property
    def name(self) -> str:
        return f"{self.rule.name} with 8-bit moments"

    @classmethod
    def kind(cls, leaf: Leaf) -> Hashable:
        return super().kind(leaf), leaf[0].size

    def reference(self, tables: Arrays, buffers: Arrays, leaves: Sequence[Leaf]) -> MultiTensorOutputs:
        def in_rows(leaf: Leaf) -> Leaf:
            blocks = *leaf[0].shape[:-1], leaf[0].shape[-1] // BLOCK_SIZE
            return tuple(jnp.broadcast_to(x.reshape(*blocks, -1), (*blocks, BLOCK_SIZE)) for x in leaf)

        def restored(results: Leaf, leaf: Leaf) -> Leaf:
            shapes = [leaf[i if i < self.rule.overwrites else 0].shape for i in range(len(results))]
            pairs = zip(results, shapes, strict=True)
            return tuple(x.reshape(shape) if shape == leaf[0].shape else x[..., 0] for x, shape in pairs)

        found = super().reference(tables, buffers, list(map(in_rows, leaves)))
        return found._replace(leaves=list(map(restored, found.leaves, leaves)))

    def slower_reason(self, *avals: Any) -> str | None:
        return None  # XLA needs further passes for the blocks' maxima.

    def kernel(self, tables: Arrays, buffers: Arrays, leaves: Sequence[Leaf]) -> MultiTensorOutputs:
        return apply_blocks.map_blocks(self.rule, tables, leaves)


def takes_codes(x: jax.Array) -> bool:
    """Whether an fp8 kernel could use the codes of `x`."""
    return x.ndim == 2 and x.size > 0 and x.shape[1] % WIDTH_MULTIPLE == 0 and is_whole(x)


@dataclasses.dataclass(frozen=True)
class MultiTensorFp8(MultiTensorOp):
    """For matrices with fp8 codes: a leaf's results end in the `Fp8Matrix` of the rule's last result.

    The last table holds a guess of each one's scale.
    """

    max_leaves = apply_fp8.MAX_LEAVES

    @property
    def name(self) -> str:
        return f"{self.rule.name} with fp8 codes"

    @classmethod
    def kind(cls, leaf: Leaf) -> Hashable:
        return super().kind(leaf), leaf[0].shape

    def reference(self, tables: Arrays, buffers: Arrays, leaves: Sequence[Leaf]) -> MultiTensorOutputs:
        found = super().reference(tables[:-1], buffers, leaves)
        return found._replace(leaves=[(*own, *RoundedMatrix.of(own[-1]).codes) for own in found.leaves])

    def unsupported_reason(self, target: Target, *avals: Any) -> str | None:
        return not_hopper(target) or super().unsupported_reason(target, *avals)

    def slower_reason(self, *avals: Any) -> str | None:
        return None  # XLA needs further passes for the amax and the transpose.

    def kernel(self, tables: Arrays, buffers: Arrays, leaves: Sequence[Leaf]) -> MultiTensorOutputs:
        packs = FlatBuffers(buffers, self.offsets)
        return apply_fp8.map_matrices(self.rule, tables[:-1], packs, leaves, tables[-1])

    def sharding_rule(self, *avals: Any) -> ShardingRule | None:
        return Op.sharding_rule(self, *avals)  # Codes cannot be split.


def over_leaves(
    op: MultiTensorOp,
    leaves: Sequence[Leaf],
    shared: Arrays,
    own: Sequence[np.ndarray | jax.Array] = (),
    packs: FlatBuffers | None = None,
) -> tuple[list[Leaf], list[jax.Array], Arrays]:
    """`op` over any leaves: their results, each group's sum, and the new buffers of `packs`.

    A leaf's arrays are sharded alike, and not at all if there are `packs`. The op's tables are the `shared`
    ones, and then the group's part of those that have an entry for each leaf.
    """
    results: list[Leaf] = [()] * len(leaves)
    (buffers, offsets), sums = packs or FlatBuffers(), []
    for group in op.groups(leaves):
        op = dataclasses.replace(op, offsets=offsets and tuple(offsets[i] for i in group))
        tables = (*shared, *(jnp.asarray(table[np.array(group)]) for table in own))
        args = tables, buffers, [leaves[i] for i in group]
        buffers, found, total = apply(op, *args) if leaves[group[0]][0].size else op.reference(*args)
        for i, result in zip(group, found, strict=True):
            results[i] = result
        sums += [] if total is None else [total]
    return results, sums, buffers
