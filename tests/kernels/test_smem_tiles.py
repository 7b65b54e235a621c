"""`smem_tiles` against the swizzle that TMA expects."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

import xtrain_jax as xt
from pallas_kernels import target
from pallas_kernels.primitives import smem_tiles, wgmma

SUBTILES = pytest.mark.parametrize("rows, dtype", [(64, "bfloat16"), (128, "float16"), (128, "float32")])


def written_and_read(x):
    """Copies of `x[warpgroup]`: what `write` put in shared memory and, in 16 bits, what `read` took out."""
    reads = x.dtype.itemsize == 2

    def body(x_gmem, written_gmem, read_gmem, smem):
        i = jax.lax.axis_index("warpgroup")
        smem_tiles.write(smem.at[i], plgpu.load(x_gmem.at[i], layout=plgpu.Layout.WGMMA, optimized=False))
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(smem.at[i], written_gmem.at[i])
        plgpu.wait_smem_to_gmem(0)
        if reads:
            read_gmem[i] = smem_tiles.read(smem.at[i]).astype(jnp.float32)

    copies = [jax.ShapeDtypeStruct(x.shape, dtype) for dtype in (x.dtype, jnp.float32)]
    smem = plgpu.SMEM(x.shape, x.dtype, transforms=wgmma.SWIZZLED)
    launch = functools.partial(target.launch, num_threads=len(x), thread_name="warpgroup")
    return launch(body, name="subtiles", out_type=copies, scratch_types=[smem])(x)[: 1 + reads]


@SUBTILES
@pytest.mark.gpu
def test_subtiles_keep_every_element_in_its_place(rows, dtype):
    x = jax.random.normal(jax.random.key(0), (2, rows, wgmma.subtile_width(dtype)), dtype)
    for copy in jax.jit(written_and_read)(x):
        np.testing.assert_array_equal(copy.astype(x.dtype), x)


@SUBTILES
@pytest.mark.lowering
def test_subtiles_lower_for_hopper(rows, dtype):
    xt.testing.lower_for_hopper(written_and_read, jnp.zeros((2, rows, wgmma.subtile_width(dtype)), dtype))
