"""`grouped_matmul` against a float64 loop over the groups."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

import xtrain_jax as xt

gpu, slow = pytest.mark.gpu, pytest.mark.slow_interpreted
# Of the largest magnitude: a rounding of the result, and in float32 sums of a few hundred terms.
TOLERANCE = {"bfloat16": 2**-8, "float16": 2**-11, "float32": 1e-5}


def draw(m, k, n, groups, dtype="bfloat16"):
    random = np.random.default_rng(0)
    return [
        np.asarray(random.standard_normal(s, np.float32), jnp.dtype(dtype))
        for s in [(m, k), (groups, k, n), (m, n)]
    ]


def by_loop(x, w, dy, sizes):
    x, w, dy = (np.float64(a) for a in (x, w, dy))
    y, dx, dw = (np.zeros_like(a) for a in (dy, x, w))
    for group, end in enumerate(np.cumsum(sizes)):
        rows = slice(end - sizes[group], end)
        y[rows], dx[rows], dw[group] = x[rows] @ w[group], dy[rows] @ w[group].T, x[rows].T @ dy[rows]
    return y, dx, dw


@jax.jit
def with_gradients(x, w, dy, sizes):
    y, pull_back = jax.vjp(lambda x, w: xt.grouped_matmul(x, w, sizes), x, w)
    return y, *pull_back(dy)


def assert_close(results, wanted, factor=1):
    for got, want in zip(results, wanted, strict=True):
        atol = factor * TOLERANCE[got.dtype.name] * np.abs(want).max()
        np.testing.assert_allclose(np.float64(got), want, rtol=0, atol=atol, equal_nan=False)


@pytest.mark.parametrize(
    ("shape", "sizes", "dtype"),
    [
        pytest.param(
            (140, 72, 40),
            [67, 0, 64, 3],
            "bfloat16",
            marks=[pytest.mark.must, pytest.mark.also_interpreted("sm_80")],
        ),
        pytest.param((140, 72, 40), [0, 140, 0, 0], "bfloat16", marks=gpu),
        pytest.param((140, 72, 40), [0, 0, 0, 0], "bfloat16", marks=gpu),
        pytest.param((1, 3, 1), [0, 1], "float16", marks=gpu),
        pytest.param((777, 131, 259), [1, 128, 0, 129, 255, 200], "float16", marks=gpu),
        pytest.param((9000, 1032, 2568), [0, 4097, 63, 1, 1280, 0, 3000], "bfloat16", marks=gpu),
        pytest.param(
            (9000, 1088, 2624), [4097, 63, 0, 4000], "bfloat16", marks=gpu
        ),  # whole subtiles to spare
        pytest.param((4000, 512, 768), [i % 41 for i in range(192)], "bfloat16", marks=gpu),
    ],
    ids=lambda x: str(x)[:30],
)
@pytest.mark.usefixtures("kernel_arch")
def test_groups_may_be_empty_or_end_inside_a_tile_and_unused_slots_are_inert(route, shape, sizes, dtype):
    x, w, dy = draw(*shape, len(sizes), dtype)
    wanted, empty, used = by_loop(x, w, dy, sizes), np.equal(sizes, 0), sum(sizes)
    x[used:], dy[used:], w[empty] = np.nan, np.nan, np.nan
    results = jax.device_get(with_gradients(x, w, dy, np.int32(sizes)))
    assert_close(results, wanted)
    assert not (results[0][used:].any() or results[1][used:].any() or results[2][empty].any())


@slow
@pytest.mark.usefixtures("kernel_arch")
def test_one_group_is_untouched_by_nan_in_its_neighbours(route):
    sizes, (x, w, dy) = [30, 70, 20, 20], draw(140, 72, 40, 4)
    y, dx, dw = by_loop(x, w, dy, sizes)
    x[:30], x[100:], dy[:30], dy[100:], w[[0, 2, 3]] = [np.nan] * 5
    got = jax.device_get(with_gradients(x, w, dy, np.int32(sizes)))
    assert_close([got[0][30:100], got[1][30:100], got[2][1]], [y[30:100], dx[30:100], dw[1]])


@slow
def test_an_empty_expert_gets_a_gradient_of_exactly_zero(route):
    x, w, dy = (np.ones_like(a) for a in draw(140, 72, 40, 4))
    dw = np.float32(with_gradients(x, w, dy, np.int32([2, 0, 0, 0]))[2])
    assert (dw[0] == 2).all() and (dw[1:] == 0).all()


def test_it_means_what_ragged_dot_means_and_cuts_sizes_that_do_not_fit():
    x, w, _ = draw(9, 4, 3, 3, "float32")
    matmul = jax.jit(lambda sizes: xt.grouped_matmul(x, w.mT, sizes, transpose_w=True))
    for sizes, meant in [([2, 0, 5],) * 2, ([-3, 4, 2**31 - 1], [0, 4, 5]), ([2**31 - 1] * 3, [9, 0, 0])]:
        want = lax.ragged_dot(x, w, np.int32(meant), precision="highest")
        assert_close([matmul(np.int32(sizes))], [np.float64(want)])


@gpu
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.usefixtures("kernel_arch")
def test_a_float32_result_is_not_rounded_to_16_bits(kernel_route, transposed):
    sizes, (x, w, dy) = [100, 0, 333], draw(500, 200, 328, 3)
    options = dict(transpose_w=transposed, preferred_element_type=jnp.float32)
    y, pull_back = jax.vjp(
        lambda x, w: xt.grouped_matmul(x, w.mT if transposed else w, np.int32(sizes), **options), x, w
    )
    assert y.dtype == jnp.float32
    assert_close([y, *pull_back(np.float32(dy))], by_loop(x, w, dy, sizes))


@pytest.mark.parametrize(
    ("setting", "dtype"), [("xla", "float32"), pytest.param("pallas", "bfloat16", marks=gpu)]
)
def test_quantised_matrices_give_their_result_and_gradients(setting, dtype):
    sizes, (x, _, dy) = [5, 0, 30], draw(40, 128, 64, 3, dtype)
    integers = np.random.default_rng(1).integers(-8, 8, (3, 128, 64), np.int8)
    scales = np.float32([[[0.5], [2.0]]]) * np.ones((3, 2, 64), np.float32)
    w = jax.vmap(lambda *parts: xt.QuantizedArray.from_integers(*parts, bits=4, group_size=64))(
        integers, scales
    )
    y, dx, dw = by_loop(x, integers * scales.repeat(64, 1), dy, sizes)
    with xt.implementation(setting):
        *got, dw_got = with_gradients(x, w, dy, np.int32(sizes))
    assert_close(got, [y, dx])
    dscales = (dw * integers).reshape(3, 2, 64, 64).sum(2)
    np.testing.assert_allclose(dw_got.scales, dscales, atol=TOLERANCE[dtype] * np.abs(dscales).max())


@pytest.mark.skipif(jax.device_count() < 8, reason="needs 8 devices, as the CPU has here")
def test_rows_and_groups_may_each_be_split_and_stay_where_they_are():
    sizes, (x, w, dy) = np.int32([5, 0, 8, 1]), draw(16, 3, 2, 4, "float32")
    with jax.set_mesh(jax.make_mesh((4, 2), ("data", "experts"))):
        placed = jax.device_put((x, w, dy, sizes), (P("data"), P("experts"), P("data"), P()))
        compiled = with_gradients.lower(*placed).compile()
        assert_close(compiled(*placed), by_loop(x, w, dy, sizes))
    assert "all-gather" not in compiled.as_text()


@gpu
@pytest.mark.usefixtures("kernel_arch")
def test_offsets_do_not_wrap_past_2_to_the_31(kernel_route):
    rows, (x, w, dy) = 2**23 + 100, draw(70, 256, 256, 2)

    @jax.jit
    def at_the_end(x, w, dy):
        x, dy = (jnp.pad(a, [(rows - 70, 0), (0, 0)]) for a in (x, dy))
        y, dx, dw = with_gradients(x, w, dy, jnp.int32([rows - 50, 49]))
        return y[-70:], dx[-70:], dw

    assert_close(at_the_end(x, w, dy), by_loop(x, w, dy, [20, 49]))


@pytest.mark.lowering
def test_a_real_size_lowers(x64):
    shapes = (65536, 2048), (64, 2048, 1536), (65536, 1536)
    args = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes)
    text = xt.testing.lower_for_hopper(with_gradients, *args, np.zeros(64, np.int64)).as_text()
    assert text.count("custom_call @mosaic_gpu") == 3


@pytest.mark.parametrize(
    ("x", "w", "sizes", "error", "message"),
    [
        ((4,), (2, 4, 3), np.int32([1, 1]), ValueError, r"x \[m, k\].*\(4,\)"),
        ((5, 3), (2, 4, 3), np.int32([1, 1]), ValueError, "3 columns of x but 4 rows of w.*transpose_w"),
        ((5, 4), (2, 4, 3), np.int32([1, 1, 1]), ValueError, r"group_sizes must be one for each.*\(3,\)"),
        ((5, 4), (2, 4, 3), np.float32([1, 1]), TypeError, "group_sizes must be integers; got float32"),
    ],
)
def test_bad_arguments_are_named(x, w, sizes, error, message):
    with pytest.raises(error, match=message):
        xt.grouped_matmul(np.ones(x, np.float32), np.ones(w, np.float32), sizes)
