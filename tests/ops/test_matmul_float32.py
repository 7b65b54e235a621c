"""float32 means float32: the error of each entry against float64, relative to `|A|·|B|`, on hard inputs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xtrain_jax as xt
from pallas_kernels import target
from pallas_kernels.gemm.dense import range_check
from pallas_kernels.gemm.sm90 import heuristics
from tests.support.hardware import ON_HOPPER

# On a GPU, large enough that the default tries the float16 split. The interpreter is made to try it.
M, K, N = (2048, 2304, 2560) if ON_HOPPER else (40, 72, 24)
TINY = 1e-37 if ON_HOPPER else 1e-29  # A CPU flushes the subnormal numbers on the way to the terms.
BOUNDS = {
    None: 2**-20,
    "highest": 2**-20,
    "BF16_BF16_F32_X3": 2**-13,
    "tensorfloat32": 2**-10,
    "BF16_BF16_F32": 2**-7,
}

pytestmark = pytest.mark.must


@pytest.fixture(autouse=True)
def large_gemm_paths(monkeypatch):
    if not ON_HOPPER:
        monkeypatch.setattr(heuristics, "loads_through_registers", lambda problem: False)
        monkeypatch.setattr(heuristics, "repays_range_check", lambda problem: True)


def decades(random, shape):
    return 10.0 ** random.choice([-30, 0, 30], shape)


def needle(a, b):
    """One large entry a row, which meets only zeros, so that the result is made of the tiny ones."""
    first = np.arange(K) == 0
    return np.where(first, 1.0, 1e-9 * a), b * ~first[:, None]


# What each kind of data does to normal A, B and cotangent. All three GEMMs stay within float32's range.
DATA = {
    "normal": lambda r, a, b, c: (a, b, c),
    "half zeros": lambda r, a, b, c: (np.maximum(a, 0), b, c),
    "rows by 1e±30": lambda r, a, b, c: (a * decades(r, (M, 1)), b, c),
    "columns by 1e±30": lambda r, a, b, c: (a, b * decades(r, (1, N)), c),
    "cotangent by 1e±30": lambda r, a, b, c: (a, b, c * decades(r, (M, 1))),
    "all by 1e-9": lambda r, a, b, c: (1e-9 * a, 1e-9 * b, 1e9 * c),
    "2^±30 within rows": lambda r, *xs: [x * np.exp2(r.uniform(-30, 30, x.shape)) for x in xs],
    "tiny by huge": lambda r, a, b, c: (TINY * np.copysign(1 + abs(a), a), 1e30 * b, c),
    "needle": lambda r, a, b, c: (*needle(a, b), c),
}


def arrays(data):
    random = np.random.default_rng(0)
    normal = (random.standard_normal(shape, np.float32) for shape in ((M, K), (K, N), (M, N)))
    return [x.astype(np.float32) for x in DATA[data](random, *normal)]


@jax.jit(static_argnames=("matmul", "precision"))
def three_gemms(a, b, cotangent, matmul=xt.matmul, precision=None):
    out, pull = jax.vjp(lambda a, b: matmul(a, b, precision=precision), a, b)
    return out, *pull(cotangent)


def factors(a, b, cotangent):
    return (a, b), (cotangent, b.T), (a.T, cotangent)


def error(got, x, y):
    x, y = x.astype(np.float64), y.astype(np.float64)
    return (np.abs(np.asarray(got) - x @ y) / np.maximum(np.abs(x) @ np.abs(y), 1e-300)).max()


@pytest.mark.parametrize("precision", [None, "highest"])
@pytest.mark.parametrize("data", DATA)
def test_error_is_that_of_true_float32(kernel_route, data, precision):
    args = arrays(data)
    ours, xla = three_gemms(*args, precision=precision), three_gemms(*args, jnp.matmul, "highest")
    for got, theirs, (x, y) in zip(ours, xla, factors(*args), strict=True):
        assert error(got[:256], x[:256], y) <= max(2**-20, error(theirs[:256], x[:256], y))


def test_a_long_positive_sum_does_not_drift(kernel_route):
    (size, k), random = (1024, 65536) if ON_HOPPER else (8, 4096), np.random.default_rng(0)
    a, b = random.random((size, k), np.float32), random.random((k, size), np.float32)
    want = a[:8].astype(np.float64) @ b[:, :128].astype(np.float64)
    ours, highest, theirs = (
        np.abs(np.asarray(got)[:8, :128] / want - 1).max()
        for got in (
            xt.matmul(a, b),
            xt.matmul(a, b, precision="highest"),
            jnp.matmul(a, b, precision="highest"),
        )
    )
    assert max(ours, highest) <= max(2**-20, theirs)


@pytest.mark.parametrize("precision", ["BF16_BF16_F32_X3", "tensorfloat32", "BF16_BF16_F32"])
def test_lesser_precisions_keep_their_bounds_and_are_really_used(kernel_route, precision):
    a, b, _ = arrays("normal")
    with jax.default_matmul_precision(precision):
        by_default = xt.matmul(a, b)
    np.testing.assert_array_equal(by_default, xt.matmul(a, b, precision=precision))
    assert error(xt.matmul(a, b)[:64], a[:64], b) < error(by_default[:64], a[:64], b) <= BOUNDS[precision]


def test_highest_keeps_every_bit_for_a_16_bit_result_too(kernel_route):
    x = 1 + 2**-7 - 2**-20
    a, b = np.float32([[x, 1]]), np.float32([[x], [-((1 + 2**-7) ** 2)]])
    got = xt.matmul(a, b, precision="highest", preferred_element_type=jnp.bfloat16)
    np.testing.assert_allclose(np.float32(got), x * x - (1 + 2**-7) ** 2, atol=2**-21)


def test_highest_keeps_every_bit(route):
    a = arrays("2^±30 within rows")[0]
    np.testing.assert_array_equal(xt.matmul(a, np.eye(K, dtype=np.float32), precision="highest"), a)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_low_bit_survives(route, x64, dtype):
    assert xt.matmul(jnp.array([[1 + 2**-20]], dtype), jnp.ones((1, 1), dtype)) == 1 + 2**-20


@pytest.mark.parametrize("precision", [None, "highest"])
def test_non_finite_values_reach_exactly_the_outputs_that_they_do_in_numpy(kernel_route, precision):
    a, b, cotangent = args = arrays("normal")
    a[3, 5], a[M - 1, K - 1], b[7, 2], cotangent[9, 11] = np.inf, np.nan, -np.inf, np.nan
    for got, (x, y) in zip(three_gemms(*args, precision=precision), factors(*args), strict=True):
        with np.errstate(invalid="ignore"):
            np.testing.assert_array_equal(np.isfinite(got), np.isfinite(x @ y))


@pytest.mark.parametrize("precision", [None, "highest"])
def test_values_near_the_largest_stay_finite(kernel_route, precision):
    a = np.full((M, K), np.finfo(np.float32).max)
    b, cotangent = np.eye(K, N, dtype=np.float32), np.eye(M, N, dtype=np.float32)
    for got, (x, y) in zip(
        three_gemms(a, b, cotangent, precision=precision), factors(a, b, cotangent), strict=True
    ):
        np.testing.assert_array_equal(got, x @ y)


@pytest.mark.parametrize(
    ("data", "safe"),
    [("normal", True), ("all by 1e-9", True), ("2^±30 within rows", False), ("needle", False)],
)
def test_the_float16_split_is_taken_where_it_is_safe(data, safe):
    a, b, _ = arrays(data)
    a[0] = 0  # a padding token
    with target.assume(None if ON_HOPPER else target.INTERPRETER):
        assert (
            jax.jit(
                lambda a, b: range_check.float16_is_safe(
                    range_check.row_ranges(a, 2), range_check.row_ranges(b, 1)
                )
            )(a[None], b[None])
            == safe
        )
