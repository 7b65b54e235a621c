"""What a suite hands to the harness: cases to time, and targets to hold their results to."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


@dataclasses.dataclass(frozen=True)
class Case:
    """One piece of work, done by each of several contestants.

    Attributes:
      inputs: makes the arguments. It is traced for their shapes, and run when the case's turn comes.
      contestants: functions of those arguments by name, ours as "ours". The harness jits them.
      reference: gives the right output; by default the first peer does.
      tolerance: on the error `‖got − want‖ / ‖want‖` of each output array. Peers are held to it too.
      inexact: peers that are known to miss the tolerance. They are timed, and the tables give their error.
      chained: the first argument is a state, donated and returned. Such a case is timed by the wall
        clock over a chain of calls.
      wall_clock: times a queue of calls by the wall clock, which shows the gaps between kernels and any wait
        for the host. A case that is neither this nor chained is timed as the sum of its kernels' times.
      prepare: by contestant, turns the arguments into the ones that it takes. Not timed.
      compare: by contestant, picks from its output what is held to the reference.
      compilers: by contestant, takes the place of `Lowered.compile`.
      foreign: peers outside JAX, by name. Each is called to get ready, and returns what gives one call's µs.
        Their output is not checked.
      repeats: how many times one call does the work, as it may to keep its inputs out of the cache.
    """

    name: str
    inputs: Callable[[], tuple]
    contestants: Mapping[str, Callable]
    tolerance: float
    reference: Callable | None = None
    inexact: Sequence[str] = ()
    flops: float = 0
    bytes: float = 0
    chained: bool = False
    wall_clock: bool = False
    x64: bool = False
    prepare: Mapping[str, Callable] = dataclasses.field(default_factory=dict)
    compare: Mapping[str, Callable] = dataclasses.field(default_factory=dict)
    compilers: Mapping[str, Callable] = dataclasses.field(default_factory=dict)
    foreign: Mapping[str, Callable[[], Callable[[], float]]] = dataclasses.field(default_factory=dict)
    repeats: int = 1
    group: str = ""


class Goal(NamedTuple):
    """`figure(rows, limits)` should be at least `goal`, given a suite's result rows and the GPU's limits.

    It is NaN where something that it needs was not measured.
    """

    claim: str
    goal: float
    figure: Callable[[Sequence[dict], Mapping[str, float]], float]


def normal(seed: int, shape: Sequence[int], dtype: Any = jnp.bfloat16, scale: float = 1.0) -> jax.Array:
    return (jax.random.normal(jax.random.key(seed, impl="rbg"), shape) * scale).astype(dtype)


def with_flags(**flags: Any) -> Callable:
    """An entry for `Case.compilers`, which sets XLA's flags."""
    return lambda lowered: lowered.compile(flags)


def ratio(row: dict, key: str, *peers: str) -> float:
    """The least figure of `peers`, or of all, over ours. It is NaN if one of them is."""
    figures = row[key]
    theirs = [figures[name] for name in peers or figures if name != "ours"]
    return float(np.min(theirs)) / figures["ours"]


def speedup(row: dict, *peers: str) -> float:
    return ratio(row, "us", *peers)


def worst(group: str, figure: Callable[[dict], float] = speedup, names: Sequence[str] = ()) -> Callable:
    """A `Goal.figure`: the least `figure` of a group's rows, or of those of them with these `names`."""

    def least(rows: Sequence[dict], limits: Mapping[str, float]) -> float:
        found = {row["name"]: row for row in rows if row["group"] == group}
        figures = [figure(found[name]) if name in found else math.nan for name in names or found]
        return float(np.min(figures or math.nan))

    return least


def requiring(row: dict, key: str, *peers: str) -> dict:
    """The row with NaN for each of `peers` that it lacks, so that no ratio is taken over the rest alone."""
    return row | {key: row[key] | {name: math.nan for name in peers if name not in row[key]}}


def by_wall_clock(row: dict) -> dict:
    """The row with its wall times in place of its kernels' times, if it has both."""
    return row | dict(us=row["wall_us"] or row["us"])


def share_of_copy(row: dict, limits: Mapping[str, float]) -> float:
    return row["bytes"] / row["us"]["ours"] / 1e6 / limits["copy_tb_s"]
