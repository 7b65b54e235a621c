"""float32 means float32: the error of each entry against float64, relative to `|A|·|B|`, on hard inputs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import ON_HOPPER

import xtrain_jax as xt
from pallas_kernels import target
from pallas_kernels.gemm import planning, survey

# On a GPU, large enough that the default tries the float16 split. The interpreter is made to try it.
M, K, N = (2048, 2304, 2560) if ON_HOPPER else (40, 72, 24)
BOUNDS = {
    None: 2**-20,
    "highest": 2**-20,
    "BF16_BF16_F32_X3": 2**-13,
    "tensorfloat32": 2**-10,
    "BF16_BF16_F32": 2**-7,
}


@pytest.fixture(autouse=True)
def large_product_paths(monkeypatch):
    if not ON_HOPPER:
        monkeypatch.setattr(planning, "is_thin", lambda problem: False)
        monkeypatch.setattr(planning, "repays_survey", lambda problem: True)


def normal(random, shape):
    return random.standard_normal(shape, np.float32)


def spread(random, shape):
    return normal(random, shape) * np.exp2(random.uniform(-30, 30, shape))


def decades(random, shape):
    return 10.0 ** random.choice([-30, 0, 30], shape)


def needle(random, shape):
    """One large entry a row, which meets only zeros, so that the result is made of the tiny ones."""
    return np.where(np.arange(shape[1])[None] == 0, 1.0, 1e-9 * normal(random, shape))


# Each gives A, B and the cotangent. Scales are placed so that all three products stay within range.
DATA = {
    "normal": lambda r: (normal(r, (M, K)), normal(r, (K, N)), normal(r, (M, N))),
    "half zeros": lambda r: (np.maximum(normal(r, (M, K)), 0), normal(r, (K, N)), normal(r, (M, N))),
    "rows by 1e±30": lambda r: (normal(r, (M, K)) * decades(r, (M, 1)), normal(r, (K, N)), normal(r, (M, N))),
    "columns by 1e±30": lambda r: (normal(r, (M, K)), normal(r, (K, N)) * decades(r, (1, N)), normal(r, (M, N))),
    "cotangent by 1e±30": lambda r: (normal(r, (M, K)), normal(r, (K, N)), normal(r, (M, N)) * decades(r, (M, 1))),
    "all by 1e-9": lambda r: (1e-9 * normal(r, (M, K)), 1e-9 * normal(r, (K, N)), 1e9 * normal(r, (M, N))),
    "2^±30 within rows": lambda r: (spread(r, (M, K)), spread(r, (K, N)), spread(r, (M, N))),
    "needle": lambda r: (needle(r, (M, K)), normal(r, (K, N)) * (np.arange(K) > 0)[:, None], normal(r, (M, N))),
}  # fmt: skip


def arrays(data):
    return [x.astype(np.float32) for x in DATA[data](np.random.default_rng(0))]


@jax.jit(static_argnames=("product", "precision"))
def three_products(a, b, cotangent, product=xt.matmul, precision=None):
    out, pull = jax.vjp(lambda a, b: product(a, b, precision=precision), a, b)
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
    ours, xla = three_products(*args, precision=precision), three_products(*args, jnp.matmul, "highest")
    for got, theirs, (x, y) in zip(ours, xla, factors(*args), strict=True):
        assert error(got[:256], x[:256], y) <= max(2**-20, error(theirs[:256], x[:256], y))


def test_a_long_positive_sum_does_not_drift(kernel_route):
    (size, k), random = (2048, 65536) if ON_HOPPER else (8, 4096), np.random.default_rng(0)
    a, b = random.random((size, k), np.float32), random.random((k, size), np.float32)
    theirs = error(jnp.matmul(a, b, precision="highest")[:8], a[:8], b)
    assert error(xt.matmul(a, b)[:8], a[:8], b) <= max(2**-20, theirs)


@pytest.mark.parametrize("precision", ["BF16_BF16_F32_X3", "tensorfloat32", "BF16_BF16_F32"])
def test_lesser_precisions_keep_their_bounds_and_are_really_used(kernel_route, precision):
    a, b, _ = arrays("normal")
    with jax.default_matmul_precision(precision):
        by_default = xt.matmul(a, b)
    np.testing.assert_array_equal(by_default, xt.matmul(a, b, precision=precision))
    assert error(xt.matmul(a, b)[:64], a[:64], b) < error(by_default[:64], a[:64], b) <= BOUNDS[precision]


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
    for got, (x, y) in zip(three_products(*args, precision=precision), factors(*args), strict=True):
        with np.errstate(invalid="ignore"):
            np.testing.assert_array_equal(np.isfinite(got), np.isfinite(x @ y))


@pytest.mark.parametrize("precision", [None, "highest"])
def test_values_near_the_largest_stay_finite(kernel_route, precision):
    a = np.full((M, K), np.finfo(np.float32).max)
    b, cotangent = np.eye(K, N, dtype=np.float32), np.eye(M, N, dtype=np.float32)
    for got, (x, y) in zip(
        three_products(a, b, cotangent, precision=precision), factors(a, b, cotangent), strict=True
    ):
        np.testing.assert_array_equal(got, x @ y)


@pytest.mark.parametrize(
    ("data", "safe"),
    [("normal", True), ("all by 1e-9", True), ("2^±30 within rows", False), ("needle", False)],
)
def test_the_quick_split_is_taken_where_it_is_safe(data, safe):
    a, b, _ = arrays(data)
    a[0] = 0  # a padding token
    with target.assume(None if ON_HOPPER else target.INTERPRETER):
        assert (
            jax.jit(lambda a, b: survey.float16_is_safe(survey.rows(a, 2), survey.rows(b, 1)))(
                a[None], b[None]
            )
            == safe
        )
