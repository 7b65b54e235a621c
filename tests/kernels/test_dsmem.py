"""The interpreter's stores to another block's shared memory, which JAX alone cannot run."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

import xtrain_jax as xt
from pallas_kernels import target
from pallas_kernels.formulas.int_packing import PackedInts
from pallas_kernels.gemm.dense.matmul import Operand
from pallas_kernels.gemm.quantized import heuristics
from pallas_kernels.gemm.quantized.matmul import QuantizedGemm
from pallas_kernels.layers.decode import SkinnyLinear, project

pytestmark = pytest.mark.oldest
X = np.arange(2 * 3 * 128, dtype=np.float32).reshape(2, 3, 128)


def rotate(axis, x, *, early_read=False):
    """Each block of a 2×3 cluster sends its row to the next block along `axis`."""

    def body(x_gmem, out_gmem, slots_smem, full):
        block = lax.axis_index("i"), lax.axis_index("j")
        to = (block[axis] + 1) % x.shape[axis]
        plgpu.async_store_smem(
            x_gmem[block], slots_smem.at[1], full.at[1], cluster_idx=to, cluster_dim="ij"[axis]
        )
        if early_read:
            out_gmem[block] = slots_smem[1]
        plgpu.barrier_wait(full.at[1])
        out_gmem[block] = slots_smem[1]

    scratch = plgpu.SMEM((2, 128), jnp.float32), plgpu.Barrier(num_barriers=2)
    cluster = dict(cluster=x.shape[:2], cluster_names=("i", "j"))
    return plgpu.kernel(
        body, out_type=jax.ShapeDtypeStruct(x.shape, x.dtype), scratch_types=scratch, **cluster
    )(x)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_store_reaches_the_block_that_it_names(axis):
    np.testing.assert_array_equal(
        xt.testing.interpret(functools.partial(rotate, axis), X), np.roll(X, 1, axis)
    )


def test_reading_before_the_barrier_is_a_race():
    with pytest.raises(xt.testing.KernelError, match=r"(?i)race"):
        xt.testing.interpret(functools.partial(rotate, 0, early_read=True), X)


@pytest.mark.parametrize("kernel", ["quantized", "skinny"])
def test_the_heuristics_choose_cluster_split_k_for_the_interpreter_too(kernel):
    x = jax.ShapeDtypeStruct((8, 32768), jnp.bfloat16)
    w = jax.eval_shape(xt.quantize, jax.ShapeDtypeStruct((32768, 16), jnp.float32))

    def launch(x, w):
        if kernel == "skinny":
            return project(SkinnyLinear(x, Operand(jnp.zeros(w.shape, x.dtype)), 16), None)
        gemm = QuantizedGemm(x, PackedInts(w.codes, w.scales, w.group_size), 16, False, x.dtype)
        return gemm.run(heuristics.choose(gemm.shape, target.current().num_sms))

    with target.assume(target.INTERPRETER):
        assert "async_store_smem" in str(jax.make_jaxpr(launch)(x, w))
