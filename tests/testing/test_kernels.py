"""The checks that need no GPU, on kernels written as a user would write them."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

import xtrain_jax as xt

pytestmark = pytest.mark.lowering  # the two JAX versions differ most in what is tested here

LANE = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane)
X = np.arange(512, dtype=np.float32)


def kernel(body, like, **options):
    out_type = jax.ShapeDtypeStruct(like.shape, like.dtype)
    return plgpu.kernel(body, out_type=out_type, compiler_params=LANE, kernel_name=body.__name__, **options)


def double(x):
    def double(x_gmem, out_gmem):
        out_gmem[...] = 2 * x_gmem[...]

    return kernel(double, x)(x)


def through_smem(x, *, synchronised):
    """One warpgroup passes `x` to another through shared memory."""

    def through_smem(x_gmem, out_gmem, x_smem, barrier):
        @pl.when(lax.axis_index("warpgroup") == 0)
        def _():
            x_smem[...] = x_gmem[...]
            if synchronised:
                plgpu.barrier_arrive(barrier)

        @pl.when(lax.axis_index("warpgroup") == 1)
        def _():
            if synchronised:
                plgpu.barrier_wait(barrier)
            out_gmem[...] = x_smem[...]

    scratch = (plgpu.SMEM(x.shape, x.dtype), plgpu.Barrier())
    return kernel(through_smem, x, scratch_types=scratch, num_threads=2, thread_name="warpgroup")(x)


def staged(x, *, fenced=True):
    """Copies `x` through shared memory, and out with the TMA, which only sm_90 and later have."""

    def staged(x_gmem, out_gmem, x_smem):
        x_smem[...] = x_gmem[...]
        if fenced:
            plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(x_smem, out_gmem)
        plgpu.wait_smem_to_gmem(0)

    return kernel(staged, x, scratch_types=[plgpu.SMEM(x.shape, x.dtype)])(x)


@pytest.mark.parametrize(("copy", "guard"), [(through_smem, "synchronised"), (staged, "fenced")])
def test_a_race_raises_and_the_cured_kernel_then_runs(copy, guard):
    with pytest.raises(xt.testing.KernelError, match=r"^RACE DETECTED(.|\n)*test_kernels.py"):
        xt.testing.interpret(lambda x: copy(x, **{guard: False}), X)
    np.testing.assert_array_equal(xt.testing.interpret(lambda x: copy(x, **{guard: True}), X), X)


def test_each_device_is_checked_for_races_by_itself():
    def on_each_device(x, synchronised):
        copy = functools.partial(through_smem, synchronised=synchronised)
        return jax.shard_map(copy, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"), check_vma=False)(x)

    mesh = jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:4])
    with pytest.raises(xt.testing.KernelError, match="RACE DETECTED"):
        xt.testing.interpret(lambda: on_each_device(X, False))
    np.testing.assert_array_equal(xt.testing.interpret(lambda: on_each_device(X, True)), X)


def test_a_read_out_of_bounds_raises():
    def shifted(x_gmem, start_gmem, out_gmem):
        out_gmem[...] = x_gmem[pl.ds(start_gmem[0], X.size)]

    with pytest.raises(xt.testing.KernelError, match="Out-of-bounds read"):
        xt.testing.interpret(kernel(shifted, X), X, np.array([128], np.int32))
    np.testing.assert_array_equal(xt.testing.interpret(kernel(shifted, X), X, np.array([0], np.int32)), X)


def test_a_pipeline_with_outputs_is_interpreted():
    def add_one(_, x_smem, out_smem):
        out_smem[...] = x_smem[...] + 1

    def pipelined(x_gmem, out_gmem):
        specs = [plgpu.BlockSpec((128,), lambda i: (i,))]
        plgpu.emit_pipeline(add_one, grid=(4,), in_specs=specs, out_specs=specs, max_concurrent_steps=2)(
            x_gmem, out_gmem
        )

    np.testing.assert_array_equal(xt.testing.interpret(kernel(pipelined, X), X), X + 1)


def test_mma_and_dependent_launch_are_interpreted():
    def square(a_gmem, out_gmem):
        plgpu.griddepcontrol_wait()
        out_gmem[...] = plgpu.mma(jnp.ones((64, 64), jnp.float32), a_gmem[...], a_gmem[...])
        plgpu.griddepcontrol_launch_dependents()

    a = np.random.default_rng(0).integers(-3, 4, (64, 64)).astype(np.float32)
    got = xt.testing.interpret(kernel(square, a), a.astype(jnp.bfloat16))
    np.testing.assert_array_equal(got, 1 + a @ a)


def test_float64_is_interpreted_in_float64_by_every_warpgroup(x64):
    x = X.astype(np.float64) + 2.0**-40
    np.testing.assert_array_equal(xt.testing.interpret(lambda x: through_smem(x, synchronised=True), x), x)


def test_lowering_finds_too_much_shared_memory():
    def oversized(x_gmem, out_gmem, x_smem):
        x_smem[0] = x_gmem[...]
        out_gmem[...] = x_smem[0]

    with pytest.raises(ValueError, match="exceeds available shared memory"):
        xt.testing.lower_for_hopper(kernel(oversized, X, scratch_types=[plgpu.SMEM((128, 512), X.dtype)]), X)


def test_lowering_finds_a_vector_with_no_layout():
    xt.testing.lower_for_hopper(double, jax.ShapeDtypeStruct((128,), jnp.float32))
    with pytest.raises((ValueError, NotImplementedError), match="128"):
        xt.testing.lower_for_hopper(double, jax.ShapeDtypeStruct((100,), jnp.float32))


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_120"])
def test_lowering_is_for_the_architecture_asked_for(arch):
    seen = []

    def record_arch(x_gmem, out_gmem):
        plgpu.inline_mgpu()(lambda _: seen.append(mgpu.utils.get_arch()))()
        out_gmem[...] = x_gmem[...]

    xt.testing.lower_for_hopper(kernel(record_arch, X), X, arch=arch)
    assert {f"sm_{gpu.major}{gpu.minor}" for gpu in seen} == {arch}


def test_lowering_holds_a_kernel_to_that_architectures_shared_memory():
    def copy(x_gmem, out_gmem, _):
        out_gmem[...] = x_gmem[...]

    large = plgpu.kernel(copy, out_type=jax.typeof(X), scratch_types=[plgpu.SMEM((100, 256), jnp.float32)])
    xt.testing.lower_for_hopper(large, X, arch="sm_80")
    with pytest.raises(ValueError, match="exceeds available shared memory"):
        xt.testing.lower_for_hopper(large, X, arch="sm_89")


def test_lowering_refuses_to_check_nothing():
    with pytest.raises(ValueError, match="launches no kernel"):
        xt.testing.lower_for_hopper(jnp.sin, X)
    with pytest.raises(ValueError, match=r"arch must be one of 'sm_80'.*got 'sm_70'"):
        xt.testing.lower_for_hopper(double, X, arch="sm_70")


def test_compiling_without_the_plugin_says_how_to_get_it(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(ModuleNotFoundError, match=r"xtrain-jax\[cuda13\]"):
        xt.testing.compile_for_hopper(double, X)


@pytest.mark.ptxas
def test_the_report_tells_a_kernel_that_spills_from_one_that_does_not():
    def spills(x_gmem, out_gmem):  # keeps 320 values a thread alive through a loop; there are 255 registers
        out_gmem[...] = lax.fori_loop(0, x_gmem[0].astype(jnp.int32), lambda _, x: x * x, x_gmem[...])

    wide = jax.ShapeDtypeStruct((128 * 320,), jnp.float32)
    report = xt.testing.compile_for_hopper(lambda x, y: (double(x), kernel(spills, y)(y)), X, wide)
    lean, spilling = report
    assert (lean.name, lean.spill_store_bytes, lean.spill_load_bytes) == ("double", 0, 0)
    assert 0 < lean.registers < 64
    assert spilling.name == "spills" and spilling.spill_store_bytes > 0 and report.spills
    assert ".target sm_90a" in lean.ptx
    assert repr(report).splitlines()[1].split()[:3] == ["double", "sm_90", str(lean.registers)]


@pytest.mark.ptxas
def test_compiling_is_for_the_architecture_asked_for():
    (compiled,) = xt.testing.compile_for_hopper(staged, X, arch="sm_120")
    assert "for 'sm_120a'" in compiled.log
    with pytest.raises(xt.testing.KernelError, match="sm_80"):
        xt.testing.compile_for_hopper(staged, X, arch="sm_80")


FEW_THREADS = """
import numpy as np, xtrain_jax as xt
with xt.implementation("interpret"):
    assert (xt.matmul(np.ones((130, 520), "float16"), np.ones((520, 260), "float16")) == 520).all()
"""


def test_warpgroups_that_wait_do_not_starve_a_machine_with_few_cores():
    """In a process of its own, since these tests have 8 devices, and XLA a thread for each."""
    environment = os.environ | {
        "PJRT_NPROC": "1",
        "JAX_PLATFORMS": "cpu",
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
    }
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-c", FEW_THREADS], cwd=root, env=environment, timeout=120, check=True)
