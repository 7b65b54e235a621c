"""Compiled programs, read from the store."""

import json
import pwd

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xtrain_jax as xt
from tests.support import command_process
from tests.support.compilations import cache_hits
from xtrain_jax.caching import api, kernels

pytestmark = pytest.mark.oldest


def is_read(factor=2):
    """Whether a program that this process has not yet compiled came from the disk."""
    with cache_hits() as found:
        assert jax.jit(lambda x: factor * x)(np.float32(3)) == 3 * factor
    return bool(found)


def test_a_program_is_compiled_once_and_only_in_the_block(tmp_path):
    before = dict(jax.config.values)
    with xt.cache_programs(tmp_path):
        assert [is_read(), is_read(), is_read(factor=5)] == [False, True, False]
    assert not is_read()
    assert jax.config.values == before
    with xt.cache_programs(tmp_path):
        assert is_read()


def test_a_plain_call_lasts(tmp_path):
    xt.cache_programs(tmp_path)
    try:
        assert kernels.are_stored()
        assert [is_read(), is_read()] == [False, True]
    finally:
        for stack in [*api._open]:
            stack.close()
    assert not kernels.are_stored() and not api._open


def test_the_innermost_block_names_the_folder(tmp_path):
    with xt.cache_programs(tmp_path / "outer"):
        is_read()
        with xt.cache_programs(tmp_path / "inner"):
            assert [is_read(), is_read()] == [False, True]
        assert is_read()


def test_a_user_with_no_home_keeps_nothing(monkeypatch):
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    with xt.cache_programs():
        assert [is_read(), is_read()] == [False, False]


def test_a_damaged_program_is_compiled_again_and_replaced(tmp_path):
    with xt.cache_programs(tmp_path):
        is_read()
        for path in (tmp_path / "programs").iterdir():
            path.write_bytes(path.read_bytes()[:100])
        assert [is_read(), is_read()] == [False, True]


def test_the_default_folder_is_the_users_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with xt.cache_programs():
        is_read()
    assert any((tmp_path / "xtrain/programs").iterdir())


@pytest.mark.parametrize("name", ["jax_enable_compilation_cache", "jax_compilation_cache_dir"])
def test_jaxs_own_settings_come_first(name, tmp_path):
    before = jax.config.values[name]
    jax.config.update(name, name.endswith("dir") and str(tmp_path / "theirs"))
    try:
        with xt.cache_programs(tmp_path):
            is_read()
    finally:
        jax.config.update(name, before)
        jax.experimental.compilation_cache.compilation_cache.reset_cache()
    assert not (tmp_path / "programs").exists()


@pytest.mark.gpu
@pytest.mark.must
def test_stored_kernels_give_the_same_bits(tmp_path):
    def gradients():
        jax.clear_caches()
        loss = lambda x, w: xt.matmul(xt.rms_norm(x, w[0]), w).astype(jnp.float32).var()  # noqa: E731
        return jax.jit(jax.grad(loss, (0, 1)))(x, w)

    x, w = (jax.random.normal(jax.random.key(n), (n, 2048), "bfloat16") for n in (4096, 2048))
    expected = gradients()
    with xt.cache_programs(tmp_path):
        for is_warm in (False, True):
            with cache_hits() as found:
                result = gradients()
            assert bool(found) == is_warm
            jax.tree.map(np.testing.assert_array_equal, result, expected)


@pytest.mark.slow
def test_a_second_run_of_the_command_compiles_nothing_and_trains_alike(tmp_path):
    def run(out):
        command = f"train a.txt --steps 3 --batch-size 2 --seq-len 16 --sample-tokens 4 --out {out}"
        command_process.run(command, tmp_path)
        [metrics] = (tmp_path / out).rglob("metrics.jsonl")
        programs = {path.name: path.stat().st_ino for path in (tmp_path / "tokens/programs").iterdir()}
        return [json.loads(line)["loss"] for line in metrics.read_text().splitlines()], programs

    (tmp_path / "a.txt").write_text("One and one are two. " * 200)
    losses, programs = run("first")
    assert len(losses) == 3 and programs
    assert run("second") == (losses, programs)
