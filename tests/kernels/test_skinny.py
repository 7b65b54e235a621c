import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xtrain_jax as xt
from pallas_kernels.formulas.int_packing import PackedInts
from pallas_kernels.gemm.dense.matmul import Operand
from pallas_kernels.gemm.skinny import pipelined, register, tiled
from pallas_kernels.gemm.skinny.heuristics import SkinnyPlan
from pallas_kernels.gemm.skinny.problem import SkinnyGemm
from pallas_kernels.gemm.skinny.tiled_heuristics import TiledPlan
from tests.support.quantized_inputs import grouped

bf16, f16 = jnp.bfloat16, jnp.float16
gpu = functools.partial(pytest.param, marks=pytest.mark.gpu)


def matrix_of(kind, k, n, dtype):
    """The kernel's weights, and the same in float64."""
    if isinstance(kind, tuple):
        w, matrix = grouped(k, n, *kind)
        return PackedInts(w.codes, w.scales, w.group_size), matrix
    w = np.random.default_rng(1).normal(size=(k, n)).astype(dtype)
    return Operand(w.T if kind == "nk" else w, k_minor=kind == "nk"), np.float64(w)


def matmul_and_squares(plan, n, x, weight, w):
    def epilogue(tile, _):
        def store(outs, *ys):
            for out, y in zip(outs, ys, strict=True):
                tile.store(out, tile.n, y)

        return store

    out_type = (jax.ShapeDtypeStruct((len(x), n), jnp.float32),) * 2
    kernel = tiled if isinstance(plan, TiledPlan) else register if plan.register_direct else pipelined
    return kernel.run("skinny", SkinnyGemm(x, [w], n, out_type, epilogue, norm=weight), plan)


CASES = [
    (SkinnyPlan(8, 32, 1, k_slices=2, register_direct=True), 3, 600, 20, (4, 32), bf16),
    (
        SkinnyPlan(8, 16, 1, k_slices=2),
        1,
        300,
        33,
        "kn",
        f16,
    ),  # The first block reuses its reduction's memory.
    (SkinnyPlan(8, 16, 1, k_slices=2, k_splits=2), 2, 1000, 9, (8, None), bf16),
    (TiledPlan(32, consumers=2), 70, 300, 40, "kn", bf16),
    (TiledPlan(48, k_splits=2), 33, 400, 40, "nk", bf16),
    gpu(TiledPlan(16, depth=4, k_splits=2), 65, 3001, 200, "kn", bf16),
    gpu(TiledPlan(64, consumers=2), 255, 1000, 20001, "kn", bf16),
    gpu(TiledPlan(112), 130, 1001, 9999, "nk", bf16),
    gpu(SkinnyPlan(8, 16, 6, k_slices=4, register_direct=True), 1, 6144, 2048, (4, None), bf16),
    gpu(SkinnyPlan(8, 32, 2, k_slices=3, register_direct=True), 5, 2000, 999, (8, 48), f16),
    gpu(SkinnyPlan(16, 32, 2, k_slices=2, register_direct=True), 9, 1001, 333, "nk", bf16),
    gpu(SkinnyPlan(16, 32, 1, k_slices=4, k_splits=2), 16, 6100, 2050, (4, 64), f16),
    gpu(SkinnyPlan(16, 64, 1, warpgroups_n=2), 13, 3001, 20001, (8, 128), bf16),
    gpu(SkinnyPlan(8, 48, 2, k_slices=2, warpgroups_n=2), 1, 5000, 9999, (4, 48), bf16),
    gpu(SkinnyPlan(8, 112, 1, k_slices=2), 2, 1000, 333, (4, None), bf16),
    gpu(SkinnyPlan(32, 64, 1), 31, 2000, 1001, "kn", bf16),
    gpu(SkinnyPlan(8, 32, 2, k_slices=2), 7, 1001, 333, "nk", bf16),
]


def named(value):
    return (
        "-".join(map(str, dataclasses.astuple(value))) if isinstance(value, SkinnyPlan | TiledPlan) else None
    )


@pytest.mark.parametrize(("plan", "rows", "k", "n", "kind", "dtype"), CASES, ids=named)
def test_every_kind_of_plan_and_matrix_is_exact(kernel_route, plan, rows, k, n, kind, dtype):
    random, (w, matrix) = np.random.default_rng(0), matrix_of(kind, k, n, dtype)
    x, weight = random.normal(size=(rows, k)).astype(dtype), random.choice([-1, 0.5, 2], k).astype(dtype)
    run = functools.partial(matmul_and_squares, plan, n)
    if kernel_route == "interpret":
        got = xt.testing.interpret(run, x, weight, w)
    else:
        run = jax.jit(run)
        np.testing.assert_array_equal(got := run(x, weight, w), run(x, weight, w))
    want = np.float64(x) * np.float64(weight) @ matrix
    np.testing.assert_allclose(got[0], want, rtol=0, atol=3e-6 * abs(want).max())
    np.testing.assert_allclose(got[1], np.square(np.float64(x)).sum(1)[:, None].repeat(n, 1), rtol=3e-6)


@pytest.mark.lowering
@pytest.mark.parametrize(
    ("kind", "plan"),
    [((8, 32), SkinnyPlan(8, 16, 1, register_direct=True)), ("kn", SkinnyPlan(8, 16, 1, 2, k_splits=2))],
)
def test_the_register_direct_and_pipelined_kernels_lower_for_hopper(kind, plan):
    (w, _), x = matrix_of(kind, 2000, 64, bf16), np.zeros((2, 2000), bf16)
    xt.testing.lower_for_hopper(functools.partial(matmul_and_squares, plan, 64), x, x[0], w)
