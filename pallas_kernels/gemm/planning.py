"""The rule that picks a product's tiling from its shape: the cheapest under a small model of the card."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from jax.experimental import pallas as pl

from pallas_kernels import target
from pallas_kernels.gemm.tensor_core import PANEL_BYTES
from pallas_kernels.gemm.tiling import OUT_ROWS, Problem, Tiling

SHARED_BYTES = 226 * 1024  # leaves room for the barriers
OUT_SLOT_BYTES = OUT_ROWS * PANEL_BYTES
MOST_STAGES = 8
MOST_SPLITS = 64


class Costs(NamedTuple):
    """What a product's k step and epilogue involve, beyond its shape."""

    parts: tuple[int, int] = (1, 1)
    terms: int = 1
    out_bytes: int = 2
    promote: bool = False
    through_registers: bool = False


def is_thin(problem: Problem) -> bool:
    """Whether reading the operands through registers beats a pass that prepares them for TMA."""
    return min(problem.m, problem.n) <= 128 or math.prod(problem) <= 2**22


def repays_survey(problem: Problem) -> bool:
    """Whether three products fewer save more than a look at both operands costs."""
    return problem.m * problem.n > 600 * (problem.m + problem.n) and math.prod(problem) > 2**26


def fitted(costs: Costs, m: int, n: int, **options: object) -> Tiling:
    """That tile, with as many stages, and then output slots, as shared memory holds."""
    tiling = Tiling(m, n, stages=0, **options)
    stage, slots = (m * costs.parts[0] + n * costs.parts[1]) * PANEL_BYTES, tiling.consumers * OUT_SLOT_BYTES
    stages = min((SHARED_BYTES - (2 if tiling.consumers < 3 else 1) * slots) // stage, MOST_STAGES)
    stages -= stages % tiling.producers
    return dataclasses.replace(
        tiling, stages=stages, out_slots=min((SHARED_BYTES - stages * stage) // slots, 4)
    )


def _shapes(costs: Costs) -> Iterator[Tiling]:
    fit = functools.partial(fitted, costs)
    if costs.through_registers:
        yield fit(64, 64, members=1, producers=3)
        return
    yield from (fit(64, 64, members=1), fit(64, 128, members=1), fit(128, 64), fit(128, 128))
    if not costs.promote:
        for cluster in ((1, 1), (2, 1), (1, 2)):
            for m, n, members in ((128, 256, 2), (256, 128, 2), (128, 192, 2), (256, 192, 2), (192, 192, 3)):
                yield fit(m, n, members=members, cluster=cluster)


def candidates(problem: Problem, costs: Costs) -> Iterator[Tiling]:
    splits = sorted({pl.cdiv(problem.steps, pl.cdiv(problem.steps, s)) for s in range(1, MOST_SPLITS + 1)})
    for shape in _shapes(costs):
        if shape.stages >= 2:
            yield from (dataclasses.replace(shape, splits=s) for s in splits)


def cycles(problem: Problem, costs: Costs, tiling: Tiling, cores: int) -> float:
    t = tiling
    jobs = math.prod(t.grid(problem))
    waves = pl.cdiv(jobs, cores // t.cluster_size)
    loaded = (t.m * costs.parts[0] / t.cluster[1] + t.n * costs.parts[1] / t.cluster[0]) * PANEL_BYTES
    step = max(t.m * t.n * costs.terms / 32, loaded / 30) + loaded / 400
    if costs.through_registers:
        step = 700
    written = 4 if t.splits > 1 else costs.out_bytes
    tile = t.steps_per_split(problem) * step + 300 + t.m * t.n * written / 80
    partials = problem.batch * problem.m * problem.n * 4 * t.splits
    return waves * tile + (t.splits > 1) * (3500 + partials / 1200)


@functools.cache
def _choose(problem: Problem, costs: Costs, cores: int) -> Tiling:
    return min(candidates(problem, costs), key=lambda tiling: cycles(problem, costs, tiling, cores))


def choose(problem: Problem, costs: Costs) -> Tiling:
    return _choose(problem, costs, target.current().cores)
