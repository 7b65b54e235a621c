import dataclasses
import functools
import os
import subprocess
import sys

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


@pytest.fixture
def source(tmp_path, monkeypatch):
    (file := tmp_path / "pallas_kernels/gemm/tiles.py").parent.mkdir(parents=True)
    file.write_text("TILE = 64")
    monkeypatch.setattr(digests, "_ROOT", tmp_path)
    digests._source.cache_clear()
    yield file
    digests._source.cache_clear()


def test_any_edit_to_the_source_changes_its_digest(source):
    before = source_digest()
    source.write_text("TILE = 32")
    digests._source.cache_clear()  # as in a new process
    assert source_digest() != before


def test_source_that_was_edited_after_the_import_has_no_digest(source, monkeypatch):
    monkeypatch.setattr(digests, "_IMPORTED_NS", source.stat().st_ctime_ns - 1)
    with pytest.raises(NoDigestError):
        source_digest()
