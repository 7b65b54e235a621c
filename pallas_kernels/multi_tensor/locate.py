"""Finds the leaf that a program of a multi-tensor kernel works on.

The leaves' programs are numbered consecutively. A binary search over those numbers, unrolled into branches,
ends in the leaf's refs, so the kernel's body is emitted once however many leaves it has.
"""

import itertools
from collections.abc import Sequence

import jax

from pallas_kernels.primitives import dynamic_refs
from pallas_kernels.primitives.dynamic_refs import Branch, DynamicRef
from pallas_kernels.primitives.layouts import Ref


def _search_tree(starts: Sequence[int], low: int, high: int) -> Branch | int:
    if high - low == 1:
        return low
    middle = (low + high) // 2
    return Branch(starts[middle], _search_tree(starts, low, middle), _search_tree(starts, middle, high))


def find(
    leaves: Sequence[Sequence[Ref]], programs: Sequence[int], index: jax.Array, *, written: int
) -> tuple[jax.Array, jax.Array, list[DynamicRef]]:
    """Program `index`'s leaf, its number among that leaf's `programs`, and the leaf's refs.

    The first `written` refs of a leaf may be stored to.
    """
    starts = [0, *itertools.accumulate(programs[:-1])]
    tree = _search_tree(starts, 0, len(leaves))
    leaf, start, refs = dynamic_refs.select(tree, index, starts, leaves, written=written)
    return leaf, index - start, refs
