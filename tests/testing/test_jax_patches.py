"""Each patch of the interpreter is still called. One that JAX renames or bypasses would otherwise do nothing.

What the patches achieve is tested in test_kernels.py, beside this file.
"""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

import xtrain_jax as xt
from pallas_kernels import target
from xtrain_jax.testing import jax_patches

pytestmark = pytest.mark.oldest
X = np.arange(128, dtype=np.float64)


def double_through_the_other_block(x):
    """Block 0 of a cluster stores into block 1's shared memory, which copies it out with the TMA."""

    def body(x_gmem, out_gmem, x_smem, barrier):
        @pl.when(lax.axis_index("block") == 0)
        def _():
            plgpu.async_store_smem(2 * x_gmem[...], x_smem, barrier, cluster_idx=1, cluster_dim="block")

        @pl.when(lax.axis_index("block") == 1)
        def _():
            plgpu.barrier_wait(barrier)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(x_smem, out_gmem)
            plgpu.wait_smem_to_gmem(0)

    scratch = plgpu.SMEM(x.shape, x.dtype), plgpu.Barrier()
    options = dict(scratch_types=scratch, cluster=(2,), cluster_names=("block",))
    return target.launch(body, name="double", out_type=jax.ShapeDtypeStruct(x.shape, x.dtype), **options)(x)


def test_the_interpreter_calls_every_patch(monkeypatch, x64):
    uncalled = set()

    def spy(label, function):
        uncalled.add(label)
        return lambda *args, **options: (uncalled.discard(label), function(*args, **options))[1]

    jax_patches.patch_interpreter()
    for owner, name, replacement in jax_patches.PATCHES:
        if isinstance(replacement, types.SimpleNamespace):  # It stands for a module, and has one name.
            owner, ((name, replacement),) = replacement, vars(replacement).items()
        if name != "print":  # Only a race calls that, and only in JAX 0.11.
            monkeypatch.setattr(owner, name, spy(name, replacement))
    np.testing.assert_array_equal(xt.testing.interpret(double_through_the_other_block, X), 2 * X)
    assert uncalled == set()


def test_a_kernel_is_expanded_once_for_all_the_programs_that_launch_it(monkeypatch):
    def body(x_gmem, out_gmem):
        out_gmem[...] = x_gmem[...]

    expand, expansions = jax_patches._expand, []
    monkeypatch.setattr(jax_patches, "_expand", lambda *a, **k: (expansions.append(1), expand(*a, **k))[1])
    copy = jax.jit(lambda x: target.launch(body, name="copy", out_type=jax.typeof(x))(x))
    for scale in (2, 3):
        got = xt.testing.interpret(lambda x, scale=scale: scale * copy(x), jnp.ones(128))
        np.testing.assert_array_equal(got, scale)
    assert len(expansions) == 1
