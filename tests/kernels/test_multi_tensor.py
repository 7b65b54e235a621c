"""The binary search for a program's leaf, which the interpreter runs branch for branch."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xtrain_jax as xt
from pallas_kernels.formulas.elementwise import ElementwiseRule, RuleResult
from pallas_kernels.multi_tensor import apply
from pallas_kernels.primitives import dynamic_refs

# Blocks have 2048 float32 elements: less than one, exactly one, one and a vector, two, and a ragged third.
SIZES = [4, 2048, 2052, 4096, 4100]


@dataclasses.dataclass(frozen=True)
class Label(ElementwiseRule):
    """Adds to each element its leaf's number, in units of 10000, and its index."""

    name = "label"

    def __call__(self, place, tables, x):
        return RuleResult((x + (10000 * place.leaf + place.indices.astype(jnp.int32)).astype(x.dtype),), x)


def label(kernel_route, sizes):
    def run(leaves):
        return apply.map_leaves(Label(), [], apply.FlatBuffers(), leaves)

    leaves = [(np.full(size, 0.5, np.float32),) for size in sizes]
    return xt.testing.interpret(run, leaves) if kernel_route == "interpret" else jax.jit(run)(leaves)


def labels(sizes):
    return np.concatenate([10000 * leaf + np.arange(size) + 0.5 for leaf, size in enumerate(sizes)])


@pytest.mark.must
@pytest.mark.parametrize("sizes", [SIZES, SIZES[::-1], [3, 1, 2049], [7]], ids=str)
def test_every_element_is_visited_once_as_part_of_its_own_leaf(kernel_route, sizes):
    outputs = label(kernel_route, sizes)
    np.testing.assert_array_equal(np.concatenate([x for (x,) in outputs.leaves]), labels(sizes))
    assert outputs.total == sum(sizes) / 2


def test_a_wrong_search_tree_shows_in_the_interpreter(monkeypatch):
    """With each threshold one too high, the first block of the second leaf is never written."""
    bisect = dynamic_refs._bisect
    monkeypatch.setattr(dynamic_refs, "_bisect", lambda starts, some: bisect([i + 1 for i in starts], some))
    (first,), (second,) = label("interpret", [4, 4]).leaves
    np.testing.assert_array_equal(first, labels([4]))
    assert np.isnan(second).all()
