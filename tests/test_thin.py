import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from quantized_inputs import grouped

import xtrain_jax as xt
from pallas_kernels import blocks
from pallas_kernels.gemm import thin, thin_codes, thin_dense
from pallas_kernels.gemm.thin import Plan

bf16, f16 = jnp.bfloat16, jnp.float16
gpu = functools.partial(pytest.param, marks=pytest.mark.gpu)


def matrix_of(kind, k, n, dtype):
    """The kernel's arrays, what makes a `thin.Matrix` of their refs, and the weights in float64."""
    if isinstance(kind, tuple):
        w, matrix = grouped(k, n, *kind)
        return (w.codes, w.scales), lambda refs, tile: thin_codes.Columns(*refs, kind[1], tile), matrix
    w, k_minor = np.random.default_rng(1).normal(size=(k, n)).astype(dtype), kind == "nk"
    return (
        (w.T if k_minor else w,),
        lambda refs, tile: thin_dense.Columns(*refs, tile, k_minor),
        np.float64(w),
    )


def product_and_squares(plan, columns, n, x, weight, arrays):
    def body(site, x_gmem, weight_gmem, w_gmem, out_gmem):
        def store(*tiles):
            for i, tile in enumerate(tiles):
                blocks.store(out_gmem.at[i], (site.job, site.tile), tile, plan.layout)

        def norm(slab):
            return blocks.load(weight_gmem, (0, slab), (plan.rows, thin.SLAB), thin.OPERAND, broadcast=True)

        w = [columns(w_gmem, site.tile)]
        site.finish(site.accumulate(w, site.fetch(w), lambda s: site.load(x_gmem, site.job, s), norm), store)

    out, jobs = jax.ShapeDtypeStruct((2, len(x), n), jnp.float32), -(-len(x) // plan.rows)
    kernel = thin.launch(body, plan, name="thin", k=x.shape[1], n=n, jobs=jobs, matrices=2, out_type=out)
    return kernel(x, weight, arrays)


CASES = [
    (Plan(8, 32, 1, ways=2), 3, 600, 40, (4, 32), bf16),
    (Plan(8, 16, 2, teams=2), 9, 300, 17, "kn", f16),
    gpu(Plan(8, 16, 6, ways=4), 1, 6144, 2048, (4, None), bf16),
    gpu(Plan(16, 32, 3, teams=4, splits=8), 16, 6100, 2050, (4, 64), f16),
    gpu(Plan(16, 64, 1, ways=2, teams=2, splits=2), 19, 3001, 1001, (8, 128), bf16),
    gpu(Plan(8, 32, 2, ways=3), 5, 2000, 999, (8, 48), f16),
    gpu(Plan(32, 64, 1, ways=2), 31, 2000, 1000, "kn", bf16),
    gpu(Plan(8, 32, 2, ways=2), 7, 1001, 333, "nk", bf16),
]


def named(value):
    return "-".join(map(str, dataclasses.astuple(value))) if isinstance(value, Plan) else None


@pytest.mark.parametrize(("plan", "rows", "k", "n", "kind", "dtype"), CASES, ids=named)
def test_every_kind_of_plan_and_matrix_is_exact(kernel_route, plan, rows, k, n, kind, dtype):
    random, (arrays, columns, matrix) = np.random.default_rng(0), matrix_of(kind, k, n, dtype)
    x, weight = random.normal(size=(rows, k)).astype(dtype), random.choice([-1, 0.5, 2], (1, k)).astype(dtype)
    run = functools.partial(product_and_squares, plan, columns, n)
    if kernel_route == "interpret":
        got = xt.testing.interpret(run, x, weight, arrays)
    else:
        run = jax.jit(run)
        np.testing.assert_array_equal(got := run(x, weight, arrays), run(x, weight, arrays))
    want = np.float64(x) * np.float64(weight) @ matrix
    np.testing.assert_allclose(got[0], want, rtol=0, atol=3e-6 * abs(want).max())
    np.testing.assert_allclose(got[1], np.square(np.float64(x)).sum(1)[:, None].repeat(n, 1), rtol=3e-6)


@pytest.mark.lowering
@pytest.mark.parametrize("kind", [(8, 32), "kn"])
def test_a_split_product_lowers_for_hopper(kind):
    (arrays, columns, _), x = matrix_of(kind, 2000, 64, bf16), np.zeros((1, 2000), bf16)
    run = functools.partial(product_and_squares, Plan(8, 16, 1, ways=2, splits=2), columns, 64)
    xt.testing.lower_for_hopper(run, x, x, arrays)
