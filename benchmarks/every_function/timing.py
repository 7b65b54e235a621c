"""Checks a pair's results against each other, and times it in each mode."""

import functools
import statistics
import time
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.every_function import mixers, models, ops, optimizers, weights
from benchmarks.every_function.pair import SIZES, CallPair, Inputs
from benchmarks.harness import workers
from benchmarks.harness.clock import seconds_a_call

PAIRS = ops.PAIRS | mixers.PAIRS | optimizers.PAIRS | models.PAIRS | weights.PAIRS
MODES = ("eager", "jitted", "eager with gradients", "jitted with gradients")
DTYPES = {"cpu": "float32", "gpu": "bfloat16"}
TOLERANCES = {2: 3e-2, 4: 1e-3}  # by the bytes of the narrowest float, on ‖got − want‖ / ‖want‖ of each array
LEAST_SPEEDUP, LEAST_US = 0.95, 20  # A shorter call is all dispatch.
TURN, PATIENCE = 0.005, 1.0  # seconds: of one contestant in a round, and after which no round is added
MIN_ROUNDS, MAX_ROUNDS = 5, 41


def named(name: str) -> list[str]:
    """The pair of that name, and its variants."""
    return [x for x in PAIRS if name in (x, x.partition(",")[0])]


def modes_of(pair: CallPair) -> Sequence[str]:
    return MODES[: 4 if pair.moving else 1 + pair.is_traceable]


def _floats(tree: Any) -> list[Any]:
    return [x for x in jax.tree.leaves(tree) if jnp.issubdtype(x.dtype, jnp.floating)]


def _in_mode(function: Callable, moving: int, mode: str) -> Callable:
    def with_gradients(cotangents, *args):
        def floats(*some):
            outputs = function(*some, *args[moving:])
            return _floats(outputs), outputs

        _, pull_back, outputs = jax.vjp(floats, *args[:moving], has_aux=True)
        return outputs, pull_back(cotangents)

    chosen = with_gradients if "gradients" in mode else function
    return jax.jit(chosen) if "jitted" in mode else chosen


def _cotangents(pair: CallPair) -> list[Any]:
    """Random, since with the outputs in their place the gradient of a normalising function is 0."""
    rng, outputs = np.random.default_rng(1), _floats(jax.eval_shape(pair.plain, *pair.args))
    return jax.device_put([rng.standard_normal(y.shape, np.float32).astype(y.dtype) for y in outputs])


def error(got: Any, want: Any) -> float:
    """The largest relative error among the arrays. It is NaN if any is."""
    pairs = [[*map(np.float64, x)] for x in zip(*map(jax.tree.leaves, (got, want)), strict=True)]
    assert all(x.shape == y.shape for x, y in pairs)
    return float(np.max([np.linalg.norm(x - y) / (np.linalg.norm(y) or 1) for x, y in pairs]))


def contestants(pair: CallPair, mode: str) -> tuple[list[Callable], tuple]:
    """Ours and the plain one in `mode`, and their arguments."""
    both = [_in_mode(function, pair.moving, mode) for function in (pair.ours, pair.plain)]
    return both, (_cotangents(pair), *pair.args) if "gradients" in mode else pair.args


def agrees(pair: CallPair, both: Sequence[Callable], args: tuple, dtype: Any) -> bool:
    tolerance = TOLERANCES[2 if pair.is_16_bit else jnp.dtype(dtype).itemsize]
    return error(*(pair.compared(function(*args)) for function in both)) < tolerance


def race(both: Sequence[Callable], args: tuple) -> dict:
    """The two take turns, and the speed-up is the median of the rounds' ratios.

    Rounds are added while they lie on both sides of `LEAST_SPEEDUP`.
    """
    counts = [max(1, round(TURN / seconds_a_call(function, args, 1))) for function in both]
    times, ratios, deadline = [], [], time.perf_counter() + PATIENCE
    while len(ratios) < MIN_ROUNDS or (
        min(ratios) < LEAST_SPEEDUP < max(ratios)
        and len(ratios) < MAX_ROUNDS
        and time.perf_counter() < deadline
    ):
        ours, plain = map(seconds_a_call, both, [args] * 2, counts)
        times.append(ours)
        ratios.append(plain / ours)
    return dict(us=round(statistics.median(times) * 1e6), speedup=round(statistics.median(ratios), 2))


def prepare(name: str, size: str, dtype: str | None, compilations: list) -> Callable[[], dict]:
    """Compiles and checks a pair, and returns what times it. `compilations` grows with each compilation."""
    platform = jax.default_backend()
    dtype = dtype or DTYPES[platform]
    pair = PAIRS[name](Inputs(SIZES[platform][size], jnp.dtype(dtype)))
    ready = [contestants(pair, mode) for mode in modes_of(pair)]
    is_right = all([agrees(pair, *each, dtype) for each in ready])  # All must run, to compile.
    compilations.clear()
    for (ours, _), args in ready:
        jax.block_until_ready(ours(*args))
    failure = "differs" if not is_right else "compiles again" if compilations else None
    return lambda: dict(modes=[race(*each) for each in ready], failure=failure)


def jobs(cases: Iterable[tuple[str, str]], dtype: str | None) -> list[workers.Job]:
    """One for each name and size. One that raises is reported, and the worker keeps its others."""
    compilations = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, seconds, **_: compilations.append(event) if "backend_compile" in event else None
    )

    def job(name: str, size: str) -> Callable[[], dict]:
        try:
            return prepare(name, size, dtype, compilations)
        except Exception as error:
            traceback.print_exc()
            return functools.partial(dict, failure=f"raises {type(error).__name__}")

    return [functools.partial(job, *case) for case in cases]


def slow_cases(rows: Mapping[str, dict]) -> list[tuple[str, dict]]:
    """The name and figures of those over `LEAST_US` that are under `LEAST_SPEEDUP`, the slowest first."""
    cases = (
        (f"{name}, {mode}", figures)
        for name, row in rows.items()
        for mode, figures in zip(MODES, row.get("modes", ()), strict=False)
        if figures["us"] > LEAST_US and figures["speedup"] < LEAST_SPEEDUP
    )
    return sorted(cases, key=lambda case: case[1]["speedup"])
