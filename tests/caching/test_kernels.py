"""Lowered kernels, read from the store."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax.extend.mlir import ir

import xtrain_jax as xt
from tests.support import programs
from tests.support.programs import bf16, f32, forward
from xtrain_jax.caching import kernels
from xtrain_jax.ops import compiling

pytestmark = pytest.mark.lowering
NORM = forward(xt.rms_norm, bf16(4096, 1024), bf16(1024))


@pytest.fixture
def lowerings(monkeypatch):
    """The op of each kernel that was traced and lowered for the store."""
    found, bytecode = [], kernels._bytecode

    def recording(function, inputs):
        found.append(function.args[0])
        return bytecode(function, inputs)

    monkeypatch.setattr(kernels, "_bytecode", recording)
    yield found
    jax.clear_caches()


def code(program):
    """Of the program's kernels, as a new process would lower it."""
    jax.clear_caches()
    lowered = xt.testing.lower_for_hopper(program.function, *program.args, arch=program.arch)
    with lowered.compiler_ir("stablehlo").context as context:
        context.allow_unregistered_dialects = True
        modules = [str(ir.Module.parse(config["module"])) for config in compiling.kernels(lowered)]
    return {re.sub(r'dump_basename = "\w+"', "", x) for x in modules}  # JAX 0.11 numbers each lowering.


@pytest.mark.parametrize(
    "program",
    [
        programs.both_passes(xt.rms_norm, *NORM.args),
        programs.adamw({"w": f32(2048, 1024)}),
        programs.on_a_mesh(NORM),
    ],
    ids=["both passes", "in place", "on a mesh"],
)
def test_a_later_run_has_the_same_kernels_and_lowers_none(program, lowerings, tmp_path):
    expected = code(program)
    with xt.cache_programs(tmp_path):
        assert code(program) == expected != set()
        assert lowerings
        lowerings.clear()
        assert code(program) == expected
    assert lowerings == []


def test_whatever_changes_a_kernel_is_in_its_key(lowerings, tmp_path):
    changed = [
        forward(xt.rms_norm, bf16(2048, 1024), bf16(1024)),
        forward(xt.rms_norm, f32(4096, 1024), f32(1024)),
        forward(xt.rms_norm, *NORM.args, eps=1e-3),
        programs.on("sm_80", NORM),
    ]
    with xt.cache_programs(tmp_path):
        for count, program in enumerate([NORM, *changed], 1):
            code(program)
            assert len(lowerings) == count
        with jax.default_matmul_precision("highest"):
            code(NORM)
        assert len(lowerings) == count + 1


def test_the_source_is_in_a_kernels_key(monkeypatch):
    before = kernels._key()
    monkeypatch.setattr(kernels, "source_digest", lambda: "edited")
    assert kernels._key() != before


def test_neither_the_folder_nor_logging_is_in_a_kernels_key(tmp_path):
    before = kernels._key()
    with xt.cache_programs(tmp_path), jax.log_compiles(), jax.explain_cache_misses():
        assert kernels._key() == before is not None


def test_a_run_of_several_processes_lowers_kernels_in_their_programs(lowerings, tmp_path, monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    with xt.cache_programs(tmp_path):
        assert code(NORM)
    assert lowerings == []


def test_a_stored_call_runs_outside_jit_as_debug_nans_has_it_do():
    assert kernels.stored_call(lambda factor, x: (factor * x,), (2,), [f32()], jnp.float32(3)) == (6,)


def test_an_edit_to_a_users_function_takes_effect(lowerings, tmp_path):
    def mlp():
        args = bf16(2048, 256), bf16(256), bf16(256, 1024), bf16(512, 256)
        return code(forward(xt.norm_mlp, *args, activation=lambda x: jnp.tanh(slope * x)))

    with xt.cache_programs(tmp_path):
        slope = 2
        first = mlp()
        slope = 3
        assert mlp() != first
        slope = 2
        lowerings.clear()
        assert mlp() == first
    assert lowerings == []


def test_a_call_that_was_traced_for_the_store_is_lowered_without_one(lowerings, monkeypatch):
    expected = code(NORM)
    monkeypatch.setattr(kernels, "are_stored", lambda: True)
    assert code(NORM) == expected
    assert len(lowerings) == 1
