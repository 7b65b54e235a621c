"""The dynamic tile schedule: where it is chosen, and that it gives the bits of the static one."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xtrain_jax as xt
from pallas_kernels import target
from pallas_kernels.primitives.work_queue import WorkQueue
from tests.support.hardware import GPU, KERNEL_ROUTE, ON_HOPPER
from tests.support.programs import PROGRAMS, bf16, both_passes, forward, i32
from xtrain_jax.dispatch.routing import Request


@pytest.fixture
def queues(monkeypatch):
    """The tiles and clusters of each queue that a kernel is traced with."""
    made, create = [], WorkQueue.create
    monkeypatch.setattr(WorkQueue, "create", lambda *sizes: made.append(sizes) or create(*sizes))
    return made


def random_like(x, rng):
    if x.dtype == jnp.int32:  # as ids, labels or the sizes of groups
        return jnp.asarray(rng.integers(0, 8, x.shape) * (64 if x.size <= 8 else 1), x.dtype)
    return jnp.asarray(rng.standard_normal(x.shape, np.float32) / 8, x.dtype)


SMALL = {
    "gemm": lambda: forward(xt.matmul, bf16(1100, 8), bf16(8, 136)),
    "grouped": lambda: forward(xt.grouped_matmul, bf16(300, 64), bf16(3, 64, 64), i32(3)),
}
# Between them: every kind of producer, of epilogue and of scheduler, and clusters.
LARGE = {
    "gemm_unaligned": lambda: forward(xt.matmul, bf16(20001, 515), bf16(515, 99)),
    "fp8": lambda: both_passes(xt.linear, bf16(4000, 4112), bf16(4112, 2064), fp8=True),
    **{name: PROGRAMS[name] for name in ("gemm_float32", "grouped_gemm", "orthogonalize_tall")},
    **{name: PROGRAMS[name] for name in ("moe", "mlp_gelu", "cross_entropy_bias_cap")},
}


@pytest.mark.must
@pytest.mark.parametrize("name", [*SMALL, *(pytest.param(name, marks=pytest.mark.gpu) for name in LARGE)])
def test_both_schedules_give_the_same_bits(queues, name):
    program, rng, results = (SMALL | LARGE)[name](), np.random.default_rng(0), []
    args = [random_like(x, rng) for x in program.args]
    gpu = GPU if ON_HOPPER else target.INTERPRETER
    gpu = dataclasses.replace(gpu, num_sms=4) if name in SMALL else gpu
    for shares_sms in (False, True):
        request = Request(KERNEL_ROUTE, dataclasses.replace(gpu, shares_sms=shares_sms))
        with xt.implementation(KERNEL_ROUTE), request.replayed():
            results.append(jax.jit(program.function)(*args))
        assert bool(queues) == shares_sms
    chex.assert_tree_all_finite(results)
    chex.assert_trees_all_equal(*results)


@pytest.mark.lowering
@pytest.mark.parametrize(
    ("devices", "rows", "is_dynamic"), [(1, 8192, False), (2, 8192, True), (2, 256, False)]
)
@pytest.mark.parametrize("manual", [False, True])
def test_tiles_are_drawn_on_a_mesh_when_they_outnumber_the_sms(queues, manual, devices, rows, is_dynamic):
    mesh = jax.make_mesh((devices,), ("data",), devices=jax.devices("cpu")[:devices])
    specs = jax.P("data"), jax.P()
    shapes = (rows, 512 + 64 * manual), (512 + 64 * manual, 2048)  # A kernel is traced once for a shape.
    args = (
        bf16(*shape).update(sharding=jax.NamedSharding(mesh, s))
        for shape, s in zip(shapes, specs, strict=True)
    )
    function = (
        jax.shard_map(xt.matmul, mesh=mesh, in_specs=specs, out_specs=specs[0]) if manual else xt.matmul
    )
    xt.testing.lower_for_hopper(function, *args)
    assert bool(queues) == is_dynamic
