"""A program's kernels are found once each, and compile alone."""

import gc

import jax
import jax.numpy as jnp
import pytest

import xtrain_jax as xt
from xtrain_jax.ops import compiling

ARGS = jnp.ones((64, 256), jnp.bfloat16), jnp.ones(256, jnp.bfloat16)


def three_calls_of_two_kernels(x, weight):
    return xt.silu_mul(xt.rms_norm(xt.rms_norm(x, weight), weight), x)


@pytest.mark.lowering
def test_each_kernel_is_found_once():
    with xt.implementation("pallas"):
        lowered = xt.testing.lower_for_hopper(three_calls_of_two_kernels, *ARGS)
    norm, silu = sorted(compiling.kernels(lowered), key=lambda config: b"silu_mul_mosaic" in config["module"])
    assert b"norm_mosaic" in norm["module"]
    assert b"silu_mul_mosaic" in silu["module"]


@pytest.mark.gpu
def test_kernels_compile_alone_and_the_whole_program_then_runs(kernel_route):
    lowered = jax.jit(three_calls_of_two_kernels).lower(*ARGS)
    for config in compiling.kernels(lowered):
        assert "mosaic_gpu" in compiling._alone(config).compile().as_text()
    with compiling.kernels_in_parallel(lowered):
        program = lowered.compile()
    assert jnp.allclose(program(*ARGS), jax.nn.sigmoid(1.0), atol=2**-8)


def test_the_collector_is_on_again_after_an_error():
    with pytest.raises(KeyError), compiling.without_collection():
        assert not gc.isenabled()
        raise KeyError
    assert gc.isenabled()
