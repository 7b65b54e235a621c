import dataclasses
import functools
import os
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xtrain_jax as xt
from pallas_kernels import target
from xtrain_jax.caching import digests
from xtrain_jax.caching.digests import NoDigestError, digest, source_digest


def test_values_that_lower_differently_have_different_digests():
    hopper = target.named("sm_90")
    values = [
        *(None, 0, 0.0, -0.0, False, 1, 1.0, True, "1", b"1", np.float32(1), np.float16(1)),
        *((), [], {}, (1,), [1], ((1,), 2), (1, (2,)), {"a": 1}, {"b": 1}, frozenset("a"), frozenset("b")),
        *(jnp.dtype("bfloat16"), jnp.dtype("float16"), jnp.dtype("float8_e4m3fn"), jnp.dtype("float8_e5m2")),
        *(jax.lax.add_p, jax.lax.mul_p, xt.rms_norm, xt.layer_norm),
        *map(jax.tree.structure, [(0, None), (None, 0), {"a": 0}, {"b": 0}]),
        *(jax.ShapeDtypeStruct((2,), "float32", weak_type=weak) for weak in (False, True)),
        jax.ShapeDtypeStruct((3,), "float32"),
        *(hopper, dataclasses.replace(hopper, shares_sms=True)),
    ]
    assert len(set(map(digest, values))) == len(values)


def test_a_digest_is_the_same_in_every_process():
    value = "frozenset('abcdefgh'), jax.tree.structure({'a': (0, None)}), jax.numpy.dtype('bfloat16')"
    code = f"import jax; from xtrain_jax.caching.digests import *; print(digest(({value})), source_digest())"
    environment = os.environ | {"PYTHONHASHSEED": "1"}
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert printed.split() == [digest(eval(value)), source_digest()]


def mine(x):
    return x


@dataclasses.dataclass(frozen=True)
class Mine:
    x: int = 0


@pytest.mark.parametrize(
    "value",
    [mine, lambda x: x, functools.wraps(xt.rms_norm)(lambda x: x), Mine(), object(), np.zeros(3)],
    ids=["function", "lambda", "in our function's name", "dataclass", "object", "array"],
)
def test_what_may_change_under_the_same_name_is_refused(value):
    with pytest.raises(NoDigestError):
        digest((1, {"held": value}))


def test_shared_values_are_visited_once():
    value = functools.reduce(lambda x, _: (x, x), range(100), 0)
    assert digest(value) != digest(value[0])


def checkout(folder, text):
    (file := folder / "pallas_kernels/gemm/tiles.py").parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
    return folder


@pytest.fixture
def imported(monkeypatch):
    """Gives the source's digest in a new process that imports it from a folder."""

    def start(folder):
        monkeypatch.setattr(digests, "_ROOT", folder)
        monkeypatch.setattr(digests, "_AT_IMPORT", digests._change_times())
        digests._source.cache_clear()
        return source_digest()

    yield start
    digests._source.cache_clear()


def test_any_edit_to_the_source_changes_its_digest(imported, tmp_path):
    assert imported(checkout(tmp_path, "TILE = 64")) != imported(checkout(tmp_path, "TILE = 32"))


def test_an_editors_lock_is_not_source(imported, tmp_path):
    before = imported(checkout(tmp_path, "TILE = 64"))
    (tmp_path / "pallas_kernels/gemm/.#tiles.py").symlink_to("user@host")
    assert imported(tmp_path) == before


@pytest.mark.parametrize("age", ["older", "newer"])
def test_source_that_was_replaced_after_the_import_has_no_digest(age, imported, tmp_path):
    for name in ("older", "running", "newer"):
        checkout(tmp_path / name, name)
        time.sleep(0.02)  # A file's times are as coarse as the scheduler's tick.
    imported(running := tmp_path / "running")
    running.rename(tmp_path / "retired")
    (tmp_path / age).rename(running)
    with pytest.raises(NoDigestError):
        source_digest()
