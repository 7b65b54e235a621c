"""Two savings rest on what JAX and XLA do not promise. If either were lost, only the time would show it."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest
from jax.experimental import pallas as pl
from jax.experimental.mosaic.gpu import fragmented_array

import xtrain_jax as xt
from pallas_kernels import target

pytestmark = pytest.mark.ptxas


def test_ptxas_is_asked_for_its_version_once():
    def body(x_gmem, out_gmem):
        for limit in range(3):

            @pl.when(x_gmem[0] > limit)
            def _():
                out_gmem[...] = x_gmem[...]

    x = jax.ShapeDtypeStruct((128,), "float32")
    kernel = target.launch(body, name="branches", out_type=x)
    calls = fragmented_array.mgpu_lib._mosaic_gpu_ext._get_ptxas_isa_version.cache_info
    before = calls()
    xt.testing.lower_for_hopper(kernel, x)
    assert calls().hits >= before.hits + 2
    assert calls().misses == 1


# Mosaic writes ptxas's log each time that it compiles a kernel.
ALONE_AND_THEN_WHOLE = """
import os, pathlib, jax, xtrain_jax as xt
from xtrain_jax.ops import compiling
from xtrain_jax.testing.compiler_process import compile_program

def count_compiled(lowered):
    compile_program(lowered.as_text(debug_info=True), 9, 0, 132)
    print(len([log.unlink() for log in pathlib.Path(os.environ["MOSAIC_GPU_DUMP_TO"]).glob("*.ptxas")]))

x = jax.ShapeDtypeStruct((64, 256), "bfloat16")
with xt.implementation("pallas"):
    whole = xt.testing.lower_for_hopper(lambda x: xt.silu_mul(xt.rms_norm(x, x[0]), x), x)
count_compiled(compiling._alone(compiling.kernels(whole)[0]))
count_compiled(whole)
"""


def test_xla_does_not_compile_again_a_kernel_that_was_compiled_alone(tmp_path):
    """`kernels_in_parallel` relies on this. The program has two kernels, of which one is compiled first."""
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "MOSAIC_GPU_DUMP_TO": str(tmp_path)}
    command, root = [sys.executable, "-c", ALONE_AND_THEN_WHOLE], Path(__file__).parents[2]
    assert subprocess.check_output(command, cwd=root, env=environment, text=True).split() == ["1", "1"]
