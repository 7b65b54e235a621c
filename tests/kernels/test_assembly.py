"""ptxas assembles every kernel and every block of inline PTX, which the interpreter never sees.

If a launch or a block is reported as not reached, add a program that uses it to tests/support/programs.py.
"""

import inspect
import os
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import pytest

import pallas_kernels
import xtrain_jax as xt
from pallas_kernels.primitives import barriers
from tests.support import reach
from tests.support.programs import PROGRAMS
from xtrain_jax.testing.kernels import compile_text

# The first test waits for all programs to be lowered. The group keeps them in one worker.
pytestmark = [pytest.mark.ptxas, pytest.mark.timeout(1800), pytest.mark.xdist_group("assembly")]

# How many kernels of a program spill registers. In every other program, none does.
SPILLING = {
    "step_qwen3": 4,
    "step_smol_packed_biases": 2,
    "step_llama": 5,
    "fp8_step_smol": 1,
    "mlp_gelu": 3,
    "lora_int4": 2,
    "lora_fp8": 2,
    "sm80_decode_attention_256": 1,
    "rowwise_layer_norm_wide": 1,
    "rowwise_rms_norm_l2_prefetch": 1,
}
MAX_SPILLED_BYTES = 256  # of each thread, in those kernels
MODULES = reach.modules_of(pallas_kernels)


class Assembly(NamedTuple):
    reports: dict  # by program, the future of its `CompileReport`
    reached: set


@pytest.fixture(scope="module")
def assembly():
    """Lowers the programs one after another, while other processes compile those that are lowered."""
    jax.clear_caches()  # A kernel that an earlier test traced would not be traced again.
    reports = {}
    with ThreadPoolExecutor(min(os.cpu_count(), 8)) as pool, reach.recording(MODULES) as reached:
        for name, make in PROGRAMS.items():
            program = make()
            # `auto` leaves float64 GEMMs to XLA.
            with jax.enable_x64(program.x64), xt.implementation("pallas" if program.x64 else "auto"):
                lowered = xt.testing.lower_for_hopper(program.function, *program.args, arch=program.arch)
            reports[name] = pool.submit(compile_text, lowered.as_text(debug_info=True), program.arch)
    return Assembly(reports, reached)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_compiles_with_no_new_spills(assembly, name):
    report = assembly.reports[name].result()
    spills = [kernel.spill_store_bytes for kernel in report if kernel.spill_store_bytes]
    assert report.kernels
    assert len(spills) <= SPILLING.get(name, 0) and max(spills, default=0) <= MAX_SPILLED_BYTES, report
    # ptxas says so when it has to wait for each wgmma before it issues the next.
    assert [kernel.name for kernel in report if "Performance Loss" in kernel.log] == []


def test_the_programs_reach_every_launch_and_inline_block(assembly):
    sites = {site for module in MODULES for site in reach.sites(module)}
    assert len(sites) > 100
    if jax.__version_info__ >= (
        0,
        12,
        2,
    ):  # Only older versions need this one, and `make test-oldest` has it.
        lines, first = inspect.getsourcelines(barriers.arrive_across_cluster)
        sites = {x for x in sites if x.file != barriers.__file__ or not 0 <= x.line - first < len(lines)}
    assert sorted(map(str, sites - assembly.reached)) == []


def test_every_instruction_in_the_source_is_in_the_ptx(assembly):
    """This also covers text that is handed to a shared block, and blocks that LLVM could drop as dead."""
    ptx = "".join(kernel.ptx for report in assembly.reports.values() for kernel in report.result())
    written = {(module.__name__, opcode) for module in MODULES for opcode in reach.opcodes(module)}
    assert len(written) > 30
    assert sorted(each for each in written if each[1] not in ptx) == []
