"""Masked loads and stores of blocks, and the walk that the row-wise kernels make over them."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import xtrain_jax as xt
from pallas_kernels import blocks, target, walk

LAYOUT = blocks.row_layout(8, 4)


def copy_columns(x, start, stop):
    """`x[:, 1, start:stop]`, in blocks of 16 by 32."""

    def body(x_gmem, y_gmem):
        at = lax.axis_index("row"), lax.axis_index("column")
        blocks.store(y_gmem, at, blocks.load(x_gmem.at[:, 1].at[:, start:stop], at, (16, 32), LAYOUT), LAYOUT)

    y = jax.ShapeDtypeStruct((len(x), stop - start), x.dtype)
    grid = -(-y.shape[0] // 16), -(-y.shape[1] // 32)
    return target.launch(body, name="copy", out_type=y, grid=grid, grid_names=("row", "column"))(x)


# Rows of `width`, the slice taken of them, and the most float32 elements that may then move at once.
SLICES = [(40, 4, 40, 4), (40, 2, 38, 2), (40, 1, 37, 1), (42, 0, 36, 2), (40, 0, 35, 1)]


@pytest.mark.gpu
@pytest.mark.parametrize(("width", "start", "stop", "_"), SLICES)
def test_a_slice_at_any_alignment_is_copied(width, start, stop, _):
    x = np.arange(17 * 2 * width, dtype=np.float32).reshape(17, 2, width)
    np.testing.assert_array_equal(jax.jit(lambda x: copy_columns(x, start, stop))(x), x[:, 1, start:stop])


@pytest.mark.lowering
@pytest.mark.skipif(not xt.testing.can_compile(), reason="needs JAX's CUDA plugin")
def test_loads_are_as_wide_as_the_alignment_allows_and_no_wider():
    def all_slices(*arrays):
        return [copy_columns(x, start, stop) for x, (_, start, stop, _) in zip(arrays, SLICES, strict=True)]

    arrays = [jax.ShapeDtypeStruct((17, 2, width), jnp.float32) for width, *_ in SLICES]
    report = xt.testing.compile_for_hopper(all_slices, *arrays)
    widths = [int(re.findall(r"ld\.global(?:\.v(\d))?\.b32", kernel.ptx)[0] or 1) for kernel in report]
    assert sorted(widths) == sorted(elements for *_, elements in SLICES)


@settings(max_examples=200)
@given(st.integers(1, 2**24), st.integers(1, 2**17), st.sampled_from([jnp.bfloat16, jnp.float32]))
def test_a_row_is_held_whole_within_the_registers_whenever_it_can_be(rows, width, dtype):
    vector = walk.vector_length([jax.ShapeDtypeStruct((), dtype)], width)
    with target.assume(target.H100):
        plan = walk.plan((rows, width), vector, jnp.dtype("float32"), registers=32, row_registers=32)
    assert plan.shape[0] * plan.shape[1] <= 32 * blocks.THREADS
    assert plan.team <= walk.WARPGROUPS
    assert (plan.segments == 1) == (width <= 16384)
