"""The benchmark of every function has them all, and tells a wrong result from a right one."""

import inspect

import jax
import jax.numpy as jnp
import pytest

import xtrain_jax as xt
from benchmarks.every_function import timing
from benchmarks.every_function.pair import SIZES, CallPair, Inputs

# These set an option, read or write files, or only rebuild a pytree.
NOT_COMPUTING = {
    "architecture",
    "cache_programs",
    "explain",
    "implementation",
    "load_adapters",
    "load_pretrained",
    "load_tokenizer",
    "register_family",
    "save_adapters",
    "save_pretrained",
    "without_codes",
}


def test_every_public_function_has_a_pair():
    public = {name for name, x in vars(xt).items() if callable(x) and not inspect.isclass(x)}
    assert {name.partition(",")[0] for name in timing.PAIRS} == public - NOT_COMPUTING


@pytest.mark.slow
@pytest.mark.parametrize("name", timing.PAIRS)
def test_a_pair_traces(name):
    with jax.numpy_rank_promotion("allow"):
        pair = timing.PAIRS[name](Inputs(SIZES["cpu"]["small"], jnp.dtype("bfloat16")))
        for function in pair.ours, pair.plain:
            results = jax.eval_shape(function, *pair.args) if pair.is_traceable else function(*pair.args)
            assert jax.tree.leaves(results)


def _with_wrong_gradient(x):
    return 2 * x - jax.lax.stop_gradient(x)


@pytest.mark.parametrize(
    ("ours", "failure"),
    [
        (jnp.positive, None),
        (jnp.negative, "differs"),
        (_with_wrong_gradient, "differs"),
        (lambda x: x * jnp.nan, "differs"),
        (lambda x: jax.jit(lambda y: y * 1)(x), "compiles again"),
        (lambda x: x.no_such_method(), "raises AttributeError"),
    ],
)
def test_a_fault_is_reported(monkeypatch, ours, failure):
    monkeypatch.setitem(timing.PAIRS, "identity", lambda s: CallPair(ours, jnp.positive, (s.gain(),), 1))
    monkeypatch.setattr(timing, "race", lambda both, args: {})
    (job,) = timing.jobs([("identity", "small")], "float32")
    assert job()()["failure"] == failure


def test_only_long_cases_that_lose_are_listed():
    figures = [(20, 0.5), (21, 0.94), (900, 0.95), (900, 0.7)]
    rows = dict(f=dict(modes=[dict(us=us, speedup=speedup) for us, speedup in figures]), lost={})
    assert [name for name, _ in timing.slow_cases(rows)] == ["f, jitted with gradients", "f, jitted"]
