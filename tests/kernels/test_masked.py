"""Blocks that hang over an array's edge: loads give zeros there, and stores leave it alone."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import xtrain_jax as xt
from pallas_kernels import target
from pallas_kernels.primitives import layouts, masked

# The array's shape and dtype, the threads to a row, and the elements to a thread.
CASES = {
    "one element": ((1, 1), "float32", 32, 4),
    "whole blocks": ((8, 128), "float32", 32, 4),
    "a block and one more": ((5, 129), "float32", 32, 4),
    "odd rows of 16 bits": ((7, 259), "bfloat16", 32, 8),
    "rows aligned to 4 bytes": ((3, 1030), "float16", 128, 8),
    "narrow rows": ((35, 6), "float64", 4, 2),
    "bytes": ((17, 131), "int8", 8, 16),
}
each_case = pytest.mark.parametrize("case", CASES)


def numbered(shape, dtype):
    """No zeros, and no two neighbours alike along either axis."""
    return (np.arange(np.prod(shape)).reshape(shape) % 113 + 1).astype(dtype)


def copy(source, canvas, threads, vector, *, window=np.s_[:, :], source_window=np.s_[:, :], broadcast=False):
    """Copies blocks from `source` to `canvas`, with a block to spare past the canvas on each axis."""
    block, layout = (128 // threads, threads * vector), layouts.row_layout(threads, vector)
    canvas_ref = jax.new_ref(canvas)

    def body(source_gmem):
        index = lax.axis_index("row"), lax.axis_index("column")
        loaded = masked.load(source_gmem.at[source_window], index, block, layout, broadcast=broadcast)
        masked.store(canvas_ref.at[window], index, loaded, layout)

    grid = tuple(size // extent + 1 for size, extent in zip(canvas.shape, block, strict=True))
    target.launch(body, name="copy", out_type=(), grid=grid, grid_names=("row", "column"))(source)
    return jax.freeze(canvas_ref)


@pytest.fixture
def run(kernel_route, x64):
    def run(case, source, canvas, **options):
        kernel = functools.partial(copy, threads=CASES[case][2], vector=CASES[case][3], **options)
        interpreted = kernel_route == "interpret"
        return np.asarray(
            (functools.partial(xt.testing.interpret, kernel) if interpreted else jax.jit(kernel))(
                source, canvas
            )
        )

    return run


@pytest.mark.must
@each_case
def test_a_load_gives_zeros_beyond_the_edge(run, case):
    shape, dtype, *_ = CASES[case]
    x = numbered(shape, dtype)
    want = np.pad(x, [(0, 3), (0, 8)])
    np.testing.assert_array_equal(run(case, x, np.full_like(want, -1)), want)


@pytest.mark.must
@each_case
def test_a_store_touches_nothing_beyond_the_edge_of_a_slice(run, case):
    """Both slices start off any vector's alignment."""
    (rows, columns), dtype, *_ = CASES[case]
    x, canvas = numbered((rows + 4, columns + 8), dtype), np.full((rows + 2, columns + 8), -1, dtype)
    window = np.s_[1 : 1 + rows, 3 : 3 + columns]
    want = canvas.copy()
    want[window] = x[:rows, 1 : 1 + columns]
    np.testing.assert_array_equal(run(case, x, canvas, window=window, source_window=np.s_[:, 1:]), want)


@pytest.mark.parametrize("shape", [(1, 129), (5, 1), (1, 1)], ids=str)
def test_an_axis_of_one_is_broadcast_on_request(run, shape):
    x = numbered(shape, "float32")
    got = run("a block and one more", x, np.zeros((5, 129), "float32"), broadcast=True)
    np.testing.assert_array_equal(got, np.broadcast_to(x, (5, 129)))


@pytest.mark.lowering
@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_every_case_lowers(arch, x64):
    def everything(*arrays):
        return [copy(x, x, *case[2:]) for x, case in zip(arrays, CASES.values(), strict=True)]

    arrays = [jax.ShapeDtypeStruct(shape, dtype) for shape, dtype, *_ in CASES.values()]
    lowered = xt.testing.lower_for_hopper(everything, *arrays, arch=arch)
    assert lowered.as_text().count("custom_call @mosaic_gpu") == len(CASES)


@pytest.mark.lowering
@pytest.mark.skipif(not xt.testing.can_compile(), reason="needs JAX's CUDA plugin")
def test_accesses_are_as_wide_as_the_rows_are_aligned():
    arrays = [jax.ShapeDtypeStruct((8, columns), jnp.float32) for columns in (128, 130, 129)]
    report = xt.testing.compile_for_hopper(lambda *arrays: [copy(x, x, 32, 4) for x in arrays], *arrays)
    widths = [
        {line.split("ld.global")[1].split()[0] for line in k.ptx.splitlines() if "ld.global" in line}
        for k in report
    ]
    assert sorted(map(sorted, widths)) == [[".b32"], [".v2.b32"], [".v4.b32"]]
