"""`xt.matmul` against float64 NumPy: shapes, dtypes, transposes and gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xtrain_jax as xt
from pallas_kernels.gemm.sm90 import heuristics

# The largest error over the largest magnitude: one rounding of the result, or for the wider types a few.
TOLERANCE = {"bfloat16": 2**-8, "float16": 2**-11, "float32": 2e-6, "float64": 1e-14}
TRANSPOSES = [(False, False), (False, True), (True, False), (True, True)]


def uniform(seed, shape, dtype):
    return jnp.asarray(np.random.default_rng(seed).uniform(-0.5, 0.5, shape), dtype)


def float64(x):
    return np.asarray(x).astype(np.float64)


def assert_close(got, want, tolerance=None):
    assert got.shape == want.shape
    bound = (tolerance or TOLERANCE[got.dtype.name]) * np.abs(want).max(initial=0)
    np.testing.assert_array_less(np.abs(float64(got) - want), bound + 1e-300)


def assert_matmul_and_gradients(a, b, transposed=(False, False), **options):
    """The gradients' oracle is `jax.vjp` of `jnp.matmul` in float64, on the CPU."""

    def ours(a, b):
        return xt.matmul(a, b, transpose_a=transposed[0], transpose_b=transposed[1], **options)

    def textbook(a, b):
        return jnp.matmul(a.mT if transposed[0] else a, b.mT if transposed[1] else b)

    def with_gradients(matmul, a, b, cotangent):
        out, pull = jax.vjp(matmul, a, b)
        return out, *pull(cotangent)

    out = jax.eval_shape(ours, a, b)
    args = a, b, uniform(2, out.shape, out.dtype)
    got = jax.jit(with_gradients, static_argnums=0)(ours, *args)
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]), jax.numpy_rank_promotion("allow"):
        want = jax.jit(with_gradients, static_argnums=0)(textbook, *map(float64, args))
    assert [x.dtype for x in got[1:]] == [a.dtype, b.dtype]
    for pair in zip(got, map(np.asarray, want), strict=True):
        assert_close(*pair)


@pytest.mark.must
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("m", "k", "n"), [(64, 64, 64), (65, 97, 33), (256, 256, 256)])
def test_forward_matches_float64_and_xla(route, x64, dtype, m, k, n):
    a, b = uniform(0, (m, k), dtype), uniform(1, (k, n), dtype)
    got = xt.matmul(a, b)
    assert got.dtype == dtype
    assert_close(got, float64(a) @ float64(b))
    assert_close(got, float64(jnp.matmul(a, b, precision="highest")), 1e-3)


@pytest.mark.must
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("m", "k", "n"), [(16, 16, 16), (12, 20, 8)])
def test_gradients_match_their_formulas_and_central_differences(route, x64, dtype, m, k, n):
    a, b, w = uniform(0, (m, k), dtype), uniform(1, (k, n), dtype), uniform(2, (m, n), dtype)
    da, db = jax.jit(jax.grad(lambda a, b: (w * xt.matmul(a, b)).sum(), (0, 1)))(a, b)
    assert_close(da, float64(w) @ float64(b).T)
    assert_close(db, float64(a).T @ float64(w))

    # Rows of A do not mix, so one matmul moves an entry in every row at once; and so for columns of B.
    steps = 1e-2 * np.eye(k, dtype=dtype)
    moved = float64(xt.matmul(np.stack([a[None] + s * steps[:, None] for s in (1, -1)]), b))
    numeric_a = ((moved[0] - moved[1]) * float64(w)).sum(2).T / 2e-2
    moved = float64(xt.matmul(a, np.hstack([b + s * step[:, None] for s in (1, -1) for step in steps])))
    moved = moved.reshape(m, 2, k, n)
    numeric_b = ((moved[:, 0] - moved[:, 1]) * float64(w)[:, None]).sum(0) / 2e-2
    for analytic, numeric in (da, numeric_a), (db, numeric_b):
        assert (np.abs(float64(analytic) - numeric) / np.maximum(np.abs(numeric), 1e-3)).max() < 2e-2


@pytest.mark.oldest
@pytest.mark.parametrize("transposed", TRANSPOSES)
def test_either_operand_may_be_transposed(route, transposed):
    m, k, n = 136, 72, 200
    a = uniform(0, (k, m) if transposed[0] else (m, k), "bfloat16")
    b = uniform(1, (n, k) if transposed[1] else (k, n), "bfloat16")
    assert_matmul_and_gradients(a, b, transposed)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((5,), (5,)),
        ((5,), (2, 5, 3)),
        ((2, 3, 4, 5), (5,)),
        ((2, 4, 8), (2, 8, 16)),
        ((2, 1, 4, 5), (3, 5, 2)),
        ((1, 1), (1, 1)),
        ((0, 4), (4, 3)),
        ((3, 0), (0, 2)),
        ((0, 2, 4), (4, 3)),
    ],
    ids=str,
)
def test_shapes_broadcast_as_in_jnp_matmul(route, a, b):
    assert_matmul_and_gradients(uniform(0, a, "float16"), uniform(1, b, "float16"))


@pytest.mark.must
@pytest.mark.parametrize(("dtype", "m", "n"), [("bfloat16", 3, 136), ("float32", 17, 131)])
def test_a_few_rows_take_a_narrow_tile(kernel_route, monkeypatch, dtype, m, n):
    monkeypatch.setattr(heuristics, "is_narrow", lambda extent, other_size: extent <= 32)
    assert_matmul_and_gradients(uniform(0, (m, 72), dtype), uniform(1, (72, n), dtype))


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="It reads the CPU compiler's output.")
@pytest.mark.parametrize(("rows", "dtype"), [(1, "float32"), (4, "float32"), (4, "bfloat16")])
def test_a_cpu_does_not_copy_a_transposed_b(rows, dtype):
    if dtype == "bfloat16" and jax.__version_info__ < (0, 12):
        pytest.skip("There the copy keeps the gradients' sums in float32.")
    x, table = (jax.ShapeDtypeStruct((size, 64), dtype) for size in (rows, 300))
    lowered = xt.matmul.lower(x, table, transpose_b=True, preferred_element_type=jnp.float32)
    assert "[64,300]" not in lowered.compile().as_text()


def test_a_transposed_batch_shares_one_matrix(route):
    assert_matmul_and_gradients(uniform(0, (3, 9, 4), "float32"), uniform(1, (5, 9), "float32"), (True, True))


@pytest.mark.parametrize(
    ("a", "b", "out"), [("bfloat16", "bfloat16", "float32"), ("float16", "bfloat16", None)]
)
def test_narrow_operands_give_a_float32_result_and_narrow_gradients(route, a, b, out):
    assert_matmul_and_gradients(uniform(0, (9, 72), a), uniform(1, (72, 16), b), preferred_element_type=out)


@pytest.mark.parametrize("enable_x64", [False, True])
def test_dtypes_promote_as_in_jnp_matmul(enable_x64):
    with jax.enable_x64(enable_x64):
        arrays = [
            jnp.ones((2, 2), dtype) for dtype in ("bfloat16", "float16", float, "int8", bool, "complex64")
        ]
        for a in (*arrays, jnp.full((2, 2), 1.0)):
            for b in arrays:
                assert jax.eval_shape(xt.matmul, a, b).dtype == jax.eval_shape(jnp.matmul, a, b).dtype


@pytest.mark.parametrize("dtype", ["float32", "float8_e4m3fn"])
def test_strict_promotion_and_narrow_dtypes_are_taken(dtype):
    with jax.numpy_dtype_promotion("strict"):
        assert jax.eval_shape(xt.matmul, *[jax.ShapeDtypeStruct((2, 2), dtype)] * 2).dtype == dtype


def test_the_kernel_runs_under_strict_promotion(kernel_route):
    a, b = uniform(0, (4, 8), "float32"), uniform(1, (8, 3), "float32")
    with jax.numpy_dtype_promotion("strict"):
        got = xt.matmul(a, b)
    assert_close(got, float64(a) @ float64(b))


def test_a_matmul_transposes_as_a_linear_function(route):
    x, w, y = uniform(0, (4, 8), "float32"), uniform(1, (8, 3), "float32"), uniform(2, (4, 3), "float32")
    assert_close(*jax.linear_transpose(lambda x: xt.matmul(x, w), x)(y), float64(y) @ float64(w).T)


@pytest.mark.must
@pytest.mark.parametrize("dtype", TOLERANCE)
def test_a_single_column_of_ones_sums(route, x64, dtype):
    np.testing.assert_array_equal(float64(xt.matmul(jnp.ones((32, 32), dtype), jnp.ones((32, 1), dtype))), 32)


@pytest.mark.parametrize(
    ("a", "b", "options", "message"),
    [
        ((2, 3), (4, 3), {}, r"3 columns of a but 4 rows of b.*\(2, 3\).*transpose_b"),
        ((2, 2, 3), (4, 3, 2), {}, r"leading axes.*\(2, 2, 3\).*\(4, 3, 2\)"),
        ((), (3,), {}, "vectors or matrices"),
        ((3,), (3,), {"precision": "best"}, "precision must be.*'best'"),
    ],
)
def test_bad_arguments_are_named(a, b, options, message):
    with pytest.raises(ValueError, match=message):
        xt.matmul(jnp.ones(a), jnp.ones(b), **options)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(
    ("m", "k", "n"),
    [(2048, 1024, 3072), (1001, 999, 1003), (1000, 1096, 2040), (7, 4099, 5001), (20000, 192, 64)],
)
def test_large_matmuls_and_gradients(kernel_route, dtype, m, k, n):
    assert_matmul_and_gradients(uniform(0, (m, k), dtype), uniform(1, (k, n), dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("n", [2**15, 2**15 + 1])
def test_offsets_do_not_wrap_past_2_to_the_31(kernel_route, n):
    a = jnp.zeros((2**16 + 8, 8), jnp.bfloat16).at[-1].set(1)
    out = xt.matmul(a, jnp.ones((8, n), jnp.bfloat16))
    np.testing.assert_array_equal(float64(out.max(1)), float64(8 * a[:, 0]))
    back = xt.matmul(out, jnp.ones((n, 8), jnp.bfloat16), preferred_element_type=jnp.float32)
    np.testing.assert_array_equal(back, 8 * n * float64(a))


@pytest.mark.gpu
def test_one_side_may_be_longer_than_2_to_the_31(kernel_route):
    x = jnp.pad(jnp.ones(8, jnp.bfloat16), (2**31 + 4096, 0))
    assert xt.matmul(x, x) == 8


@pytest.mark.oldest
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("shapes", [((1000, 3, 3), (3, 12)), ((3, 3), (1000, 3, 12))], ids=["b", "a"])
def test_the_gradient_of_a_broadcast_operand_is_summed_in_float32(dtype, shapes):
    a, b, dy = (uniform(i, shape, dtype) + 0.5 for i, shape in enumerate((*shapes, (1000, 3, 12))))
    with xt.implementation("xla"):
        da, db = jax.jit(lambda a, b, dy: jax.vjp(xt.matmul, a, b)[1](dy))(a, b, dy)
    got, terms = (db, float64(a).mT @ float64(dy)) if b.ndim == 2 else (da, float64(dy) @ float64(b).mT)
    assert_close(got, terms.sum(0))
