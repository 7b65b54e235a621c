"""What the compiler is told about instructions that threads execute together."""

import re

import pytest
from jax.extend.mlir import ir
from jax.interpreters import mlir

import xtrain_jax as xt
from pallas_kernels.primitives import ptx
from tests.support.programs import PROGRAMS


@pytest.mark.lowering
@pytest.mark.parametrize(
    ("text", "is_convergent"),
    [
        ("bar.sync 0;", True),
        ("bar.arrive 1, 256;", True),
        ("barrier.cluster.wait.aligned;", True),
        ("wgmma.wait_group.sync.aligned 0;", True),
        (f"{{ {ptx.ELECT_ONE} }}", True),
        ("{ .reg .pred done; mbarrier.try_wait.parity.shared.b64 done, [0], 0; }", True),
        ("cp.async.commit_group;", False),
        ("fence.proxy.async.shared::cta;", False),
    ],
)
def test_collective_instructions_are_convergent(text, is_convergent):
    with mlir.make_ir_context(), ir.Location.unknown():
        module = ir.Module.create()
        with ir.InsertionPoint(module.body):
            ptx.asm(text)
        assert ("convergent" in str(module)) == is_convergent


@pytest.mark.ptxas
@pytest.mark.parametrize("name", ["gemm_split_k", "gemm_16_bits"])  # a cluster of one block, and of two
def test_a_warpgroup_synchronises_once_before_it_frees_a_stage(name):
    """Only some threads arrive on a cluster's barrier, and the others may still be reading the stage."""
    program = PROGRAMS[name]()
    for kernel in xt.testing.compile_for_hopper(program.function, *program.args):
        if "wgmma.mma_async" in kernel.ptx:
            steps = re.findall(
                r"wgmma\.wait_group|bar\.sync %r\d+, 128|mbarrier\.arrive\.(?!expect)", kernel.ptx
            )
            order = "".join(step[0] for step in steps)
            assert "wbm" in order and "wm" not in order and "wbbm" not in order, order
