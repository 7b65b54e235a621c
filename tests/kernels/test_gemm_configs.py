"""The main loop under each kind of tile config, on shapes with ragged tiles and a ragged last split."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xtrain_jax as xt
from pallas_kernels import target
from pallas_kernels.gemm.dense import matmul
from pallas_kernels.gemm.dense.gemm import DenseGemm
from pallas_kernels.gemm.sm90 import heuristics
from pallas_kernels.gemm.tile_config import Problem, TileConfig
from pallas_kernels.primitives import smem_tiles
from tests.support.hardware import ON_HOPPER

CONFIGS = [
    TileConfig(128, 256, stages=4, cluster=(2, 1), deferred=True),
    TileConfig(256, 128, stages=3, cluster=(1, 2), k_splits=2),
    TileConfig(192, 192, stages=4, consumers=3, out_slots=1),
    TileConfig(128, 192, stages=4, raster_width=1, k_splits=3, deferred=True),
    TileConfig(64, 128, stages=6, consumers=1, producers=3, k_splits=3),
]


@pytest.mark.must
@pytest.mark.parametrize("config", CONFIGS, ids=lambda t: f"{t.m}x{t.n}")
@pytest.mark.parametrize(("k_minor", "n"), [(True, 267), (False, 264)])
def test_small_integers_multiply_exactly(monkeypatch, config, k_minor, n):
    m, k = (2600, 1352) if ON_HOPPER else (264, 264)
    n += 4096 * ON_HOPPER
    random = np.random.default_rng(0)
    a, b = random.integers(-3, 4, (2, m, k)), random.integers(-3, 4, (1, n, k))
    if not ON_HOPPER:
        a = a[:1]
    monkeypatch.setattr(heuristics, "choose", lambda *_: config)

    def gemm(a, b):
        return matmul.matmul(*(matmul.Operand(x if k_minor else x.mT, k_minor) for x in (a, b)), jnp.float16)

    with target.assume(None if ON_HOPPER else target.INTERPRETER):
        got = jax.jit(gemm)(a.astype(jnp.bfloat16), b.astype(jnp.bfloat16))
    np.testing.assert_array_equal(got, a.astype(np.float32) @ b.astype(np.float32).mT)


def test_the_interpreter_stages_an_accumulating_store_through_shared_memory(monkeypatch):
    write = smem_tiles.write
    monkeypatch.setattr(smem_tiles, "write", lambda smem, value: write(smem, 2 * value))
    a, b = jnp.ones((72, 8), jnp.bfloat16), jnp.ones((8, 40), jnp.bfloat16)
    with target.assume(target.INTERPRETER):
        got = jax.jit(lambda a, b, total: DenseGemm(a, b).added_to(total))(
            a, b, jnp.ones((72, 40), "float32")
        )
    np.testing.assert_array_equal(got, 1 + 2 * 8)


def test_few_tiles_and_a_long_sum_are_split_to_fill_the_gpu():
    problem = Problem(1, 576, 576, 512)
    with target.assume(target.H100):
        config = heuristics.choose(problem, heuristics.Costs())
    assert np.prod(config.grid(problem)) * config.cluster_size > 100
    assert (config.k_splits - 1) * config.steps_per_split(problem) < problem.steps  # no split is empty


@pytest.mark.lowering
@pytest.mark.parametrize(
    ("dtype", "shape", "precision"),
    [
        ("bfloat16", (16384, 1024, 6144), None),
        ("float16", (4097, 4095, 4099), None),
        ("bfloat16", (3, 4099, 50257), None),
        ("float32", (65, 97, 33), None),
        ("float32", (4096, 4096, 4096), None),
        ("float32", (1000, 1001, 1002), "tensorfloat32"),
        ("float64", (65, 97, 33), None),
    ],
)
def test_matmuls_and_gradients_lower_for_hopper(x64, dtype, shape, precision):
    m, k, n = shape
    loss = jax.value_and_grad(lambda a, b: xt.matmul(a, b, precision=precision).sum(), (0, 1))
    with xt.implementation("pallas"):
        lowered = xt.testing.lower_for_hopper(
            loss, *(jax.ShapeDtypeStruct(s, dtype) for s in ((m, k), (k, n)))
        )
    assert "mosaic_gpu" in lowered.as_text()
    assert "dot_general" not in lowered.as_text()
