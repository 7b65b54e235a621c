"""Applies an elementwise formula to many leaves of a pytree in one launch.

Memory bounds it. A launch for each leaf would leave the GPU idle between the small ones, so the grid runs
over the blocks of all leaves, end to end. A sum is taken block by block and the partial sums are added by
XLA, with no atomics, so its order is fixed.
"""

import abc
import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import in_place, leaf_blocks, target
from pallas_kernels.blocks import THREADS, Ref

type Leaf = tuple[jax.Array, ...]

FLOATS = tuple(map(jnp.dtype, (jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64)))
# A kernel's parameters must fit in 4 KiB, and a leaf has up to six arrays, whose addresses are 8 bytes each.
MAX_LEAVES = 80
# Leaves whose sizes are all multiples of this move in vectors of 16 bytes, whatever their dtype.
ALIGNMENT = 8
# What a thread loads before it computes: enough to hide the latency, and few enough registers to fill an SM.
BYTES_PER_THREAD = 128


def wide(*dtypes: Any) -> jnp.dtype:
    """The dtype that sums and moments are kept in: float64 if any of `dtypes` is, and otherwise float32."""
    return jnp.dtype(jnp.float64 if any(dtype == jnp.float64 for dtype in dtypes) else jnp.float32)


class Place(NamedTuple):
    """Which leaf of the launch some elements belong to, and their flat indices in it, modulo 2^32."""

    leaf: jax.Array
    indices: jax.Array


class Result(NamedTuple):
    """The elements of a leaf's results, and the terms, if any, to be summed over all leaves."""

    arrays: Leaf = ()
    terms: jax.Array | None = None


class Formula(abc.ABC):
    """An elementwise function of a leaf's arrays, in `jax.numpy`. Subclasses are frozen dataclasses."""

    name: ClassVar[str]

    @property
    def overwrites(self) -> int:
        """How many of the first results take the place of the first arrays, and so of their memory."""
        return 0

    @abc.abstractmethod
    def __call__(self, place: Place, tables: Sequence[Any], *arrays: jax.Array) -> Result:
        """`tables` are small vectors, to be read an element at a time. Zeros must give terms of zero."""

    def result_types(self, tables: Sequence[Any], leaf: Sequence[Any]) -> Result:
        """The dtypes of the results, as scalars."""
        place = Place._make(jax.ShapeDtypeStruct((), dtype) for dtype in (jnp.int32, jnp.uint32))
        tables = [jax.ShapeDtypeStruct(table.shape, table.dtype) for table in tables]
        return jax.eval_shape(
            self.__call__, place, tables, *(jax.ShapeDtypeStruct((), x.dtype) for x in leaf)
        )


def _tiling(sizes: Sequence[int], loaded: Leaf, stored: Leaf) -> leaf_blocks.Tiling:
    widest = max(x.dtype.itemsize for x in (*loaded, *stored))
    vector = math.gcd(16 // widest, *sizes)
    per_thread = BYTES_PER_THREAD // sum(x.dtype.itemsize for x in loaded)
    return leaf_blocks.Tiling(THREADS * max(vector, 1 << (per_thread - 1).bit_length()), vector)


def map_leaves(
    formula: Formula, tables: Sequence[jax.Array], leaves: Sequence[Leaf]
) -> tuple[list[Leaf], jax.Array | None]:
    """`formula` of each of up to `MAX_LEAVES` leaves: their results, and the sum of all their terms.

    A leaf's arrays have one shape, which is not empty. All leaves have the same dtypes.
    """
    types, kept = formula.result_types(tables, leaves[0]), formula.overwrites
    written = len(types.arrays)
    sizes = [leaf[0].size for leaf in leaves]
    tiling = _tiling(sizes, leaves[0], types.arrays)
    count = tiling.starts(sizes)[-1]

    def body(tables_gmem: Sequence[Ref], old_gmem: Any, new_gmem: Any, sums_gmem: Sequence[Ref]) -> None:
        position = lax.axis_index("block")
        # A leaf's results come first, and then the arrays that are only read.
        refs = [(*old[:kept], *new, *old[kept:]) for old, new in zip(old_gmem, new_gmem, strict=True)]
        block = leaf_blocks.find(refs, position, tiling, written=written)
        within = plgpu.broadcasted_iota(jnp.uint32, (tiling.size,), 0, layout=tiling.layout)
        place = Place(block.leaf, within + block.number.astype(jnp.uint32) * tiling.size)
        arrays = map(block.load, [*range(kept), *range(written, len(refs[0]))])
        # The GPU has no layout for a short vector, and the interpreter pays dearly for each access.
        entries = [ref[...] for ref in tables_gmem] if target.current().interpreted else tables_gmem
        result = formula(place, entries, *arrays)
        for i, values in enumerate(result.arrays):
            block.store(i, values)
        if result.terms is not None:
            sums_gmem[0][position] = jnp.sum(result.terms)

    flat = [[x.ravel() for x in leaf] for leaf in leaves]
    old: list[Any] = [(*map(in_place.new_ref, leaf[:kept]), *leaf[kept:]) for leaf in flat]
    new_types = [[jax.ShapeDtypeStruct((size,), x.dtype) for x in types.arrays[kept:]] for size in sizes]
    sum_types = [] if types.terms is None else [jax.ShapeDtypeStruct((count,), types.terms.dtype)]
    new, sums = target.launch(
        body,
        name=formula.name,
        out_type=(new_types, sum_types),
        grid=(count,),
        grid_names=("block",),
        auto_barriers=False,  # Each thread touches only its own elements.
    )(tables, old)

    results = [
        tuple(x.reshape(leaf[0].shape) for x in (*map(jax.freeze, refs[:kept]), *fresh))
        for leaf, refs, fresh in zip(leaves, old, new, strict=True)
    ]
    return results, jnp.sum(sums[0]) if sums else None
