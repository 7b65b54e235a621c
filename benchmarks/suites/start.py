"""How soon work starts, compiling included: the first training step, and each command's second start.

The six steps, ours and plain JAX's for three models, compile at once with no cache.
"""

import functools
from collections.abc import Callable

from benchmarks import command_start
from benchmarks.harness.case import Case, Goal, worst
from benchmarks.steps.turns import compete
from benchmarks.suites import decode, train_step
from xtrain_jax.training.settings import PRESETS

MODELS = ("smol-135m", "qwen3-0.6b", "llama-1b")
CONTESTANTS = {"plain JAX": "peers.plain_jax", "ours": "steps.ours"}
STEP = "The first training step, with compiling"
TRAIN = "xtrain train, from its start to its end"


def _twice(group: str, name: str, measure: Callable[[], dict[str, float]]) -> Case:
    seconds = functools.cache(measure)

    def timer(cache: str):
        us = seconds()[cache] * 1e6
        return lambda: us

    foreign = {"ours": functools.partial(timer, "warm"), "ours cold": functools.partial(timer, "cold")}
    return Case(f"{name}, with its cache warm", tuple, {}, tolerance=0, foreign=foreign, group=group)


def cases():
    yield _twice(TRAIN, "small", functools.partial(command_start.train, "--model=small"))
    yield _twice(
        "xtrain generate, from its start to its first token",
        "llama-1b",
        functools.partial(command_start.first_token, PRESETS["llama-1b"].model, decode.weights),
    )


def _row(name: str, results: dict) -> dict:
    row = dict(suite="start", group=STEP, name=name, flops=0, bytes=0)
    if failures := [result["failure"] for result in results.values() if "failure" in result]:
        return row | dict(correct=False, failure="\n".join(failures))
    return row | dict(
        correct=True, us={who: round(result["first_s"] * 1e6) for who, result in results.items()}
    )


def rows() -> list[dict]:
    entries = {
        (name, who): (module, train_step.SHAPES[name])
        for who, module in CONTESTANTS.items()
        for name in MODELS
    }
    results = compete(entries, first_step_only=True)
    return [_row(name, {who: results[name, who] for who in CONTESTANTS}) for name in MODELS]


TARGETS = [
    Goal("First step, with compiling: plain JAX's time over ours, the worst of three", 1.0, worst(STEP)),
    Goal("xtrain train: the first start's time over the second's", 4.0, worst(TRAIN)),
]
