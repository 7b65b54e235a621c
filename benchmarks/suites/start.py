"""How soon work starts, compiling included: the first training step, and `xtrain generate`'s first token.

The six steps, ours and plain JAX's for three models, compile at once with no cache.
"""

import functools

from benchmarks import first_token
from benchmarks.harness.case import Case, Goal, speedup
from benchmarks.steps.turns import compete
from benchmarks.suites import decode, train_step
from xtrain_jax.training.settings import PRESETS

MODELS = ("smol-135m", "qwen3-0.6b", "llama-1b")
CONTESTANTS = {"plain JAX": "peers.plain_jax", "ours": "steps.ours"}
STEP = "The first training step, with compiling"


def cases():
    seconds = functools.cache(lambda: first_token.seconds(PRESETS["llama-1b"].model, decode.weights))

    def timer(cache: str):
        us = seconds()[cache] * 1e6
        return lambda: us

    yield Case(
        "llama-1b, with the compilation cache warm",
        tuple,
        {},
        tolerance=0,
        foreign={"ours": functools.partial(timer, "warm"), "ours cold": functools.partial(timer, "cold")},
        group="xtrain generate, from its start to its first token",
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
    Goal(
        "First step, with compiling: plain JAX's time over ours, the worst of three",
        1.0,
        lambda rows, _: min(speedup(row) for row in rows if row["group"] == STEP),
    )
]
