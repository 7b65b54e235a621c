"""The heuristic that picks a GEMM's `TileConfig` from its shape: the cheapest under a small cost model.

The model counts cycles of one SM. Its constants are round figures from timing single k steps, epilogues and
passes, and it needs only to rank the configs of one GEMM.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jax.experimental import pallas as pl

from pallas_kernels import target
from pallas_kernels.gemm.tile_config import Problem, TileConfig
from pallas_kernels.primitives.layouts import WARPGROUP_SIZE, WGMMA_M
from pallas_kernels.primitives.wgmma import SWIZZLE_BYTES

SMEM_BYTES = target.H100.smem_bytes - 1024  # leaves room for the barriers
RASTER_BYTES = 8 * 2**20  # of b, to stay in L2 while a streams past
MAX_STAGES = 12
MAX_SPLIT_K = 64

OUTPUTS_PER_CYCLE = 32  # of one pair of terms' k step, on the tensor cores
L2_BYTES_PER_CYCLE = 56
EPILOGUE_BYTES_PER_CYCLE = 40
HBM_BYTES_PER_CYCLE = 2200
MIN_STEP_CYCLES = 400
CLUSTER_CYCLES = 8  # a step, for waiting on the slower block of a cluster
TILE_CYCLES = 400
LAUNCH_CYCLES = 3000


class Costs(NamedTuple):
    """What a GEMM's k step and epilogue involve, beyond its shape."""

    terms: tuple[int, int] = (1, 1)  # the split-float terms of each operand
    mmas: int = 1  # the pairs of terms that a k step multiplies
    out_bytes: int = 2
    promote: bool = False  # whether the k loop is `promoted`
    through_registers: bool = False  # whether the loaders are `RegisterLoader`s
    may_narrow: bool = False  # whether b's tile can be narrower than a subtile
    fragment_width: int = 0  # the columns that a fused epilogue finishes at once, or 0 for a plain store
    slots: int = 1  # the subtiles of shared memory that such a fragment needs
    extra_registers: int = 0  # the registers that it needs, beyond a plain store's
    warp_specialized: bool = False  # whether the epilogue has a warpgroup of its own
    partial_bytes: int = 4  # of a split-K partial sum
    triangular: bool = False  # whether only the tiles that reach the lower triangle are computed

    def tiles(self, problem: Problem, config: TileConfig) -> int:
        if self.triangular:
            return problem.batch * sum(config.triangle(problem))
        return math.prod(config.grid(problem))

    def written_bytes(self, config: TileConfig) -> int:
        return self.partial_bytes if config.k_splits > 1 else self.out_bytes


def loads_through_registers(problem: Problem) -> bool:
    """Whether reading the operands through registers beats a pass that prepares them for TMA."""
    return min(problem.m, problem.n) <= 128 or math.prod(problem) <= 2**22


def is_narrow(extent: int, other_size: int) -> bool:
    """Whether an operand is so narrow, and the other so large, as to repay a tile narrower than a subtile."""
    return extent <= 32 and other_size >= 2**22


def repays_range_check(problem: Problem) -> bool:
    """Whether three MMAs in place of six save more than a pass over both operands costs."""
    return problem.m * problem.n > 400 * (problem.m + problem.n) and math.prod(problem) > 2**26


def _shapes(problem: Problem, costs: Costs) -> Iterator[TileConfig]:
    producers = 3 if costs.through_registers else 1
    lone = functools.partial(TileConfig, consumers=1, producers=producers)
    if costs.may_narrow and problem.n <= 32:
        n = max(8, pl.next_power_of_2(problem.n))
        yield from (lone(64, n), lone(128, n))
    elif costs.through_registers:
        yield lone(64, 64)
        yield from (lone(m, n, producers=2 if sum(costs.terms) > 2 else 3) for m, n in ((64, 128), (128, 64)))
    elif costs.promote:  # The total and the step's sum each take a tile of registers.
        yield from (lone(64, 64), lone(64, 128), TileConfig(128, 64), TileConfig(128, 128))
    elif costs.warp_specialized:  # With four warpgroups, no instruction may take more than 128 registers.
        yield from (TileConfig(128, 128), TileConfig(128, 192))
    elif costs.triangular:  # The power saved by wasting less of the diagonal outweighs a wider tile's.
        yield from (lone(64, 64), lone(64, 128), TileConfig(128, 128))
    elif costs.fragment_width:
        shapes = [lone(64, n) for n in (64, 128, 256)] + [TileConfig(128, n) for n in (128, 192, 256)]
        shapes += [TileConfig(128, 256, cluster=(2, 1)), TileConfig(192, 128, consumers=3)]
        yield from (shape for shape in shapes if shape.n % costs.fragment_width == 0)
    else:
        yield from (lone(64, 64), lone(64, 128), lone(128, 64), lone(64, 256), TileConfig(256, 64))
        yield from (lone(128, 128), lone(128, 128, cluster=(1, 2)), TileConfig(128, 192))
        yield from (TileConfig(128, 256), TileConfig(128, 256, cluster=(2, 1)))
        yield from (TileConfig(192, n, consumers=3) for n in (128, 192))
        yield TileConfig(192, 192, consumers=3, cluster=(1, 2))


def _complete(problem: Problem, costs: Costs, t: TileConfig, num_sms: int) -> TileConfig:
    """Fills in what follows from a tile and its splits: deferral, stages, output slots and raster width."""
    *_, columns = t.grid(problem)
    floats = math.prod(t.accumulator) // WARPGROUP_SIZE
    registers = floats * (1 + costs.promote) + floats * costs.written_bytes(t) // 4 + costs.extra_registers
    available = 64 if t.producers > 1 else 192 if t.consumers < 3 else 128
    deferred = costs.tiles(problem, t) > num_sms // t.cluster_size and registers <= available

    stage = (t.m * costs.terms[0] + t.n * costs.terms[1]) * SWIZZLE_BYTES
    slot = t.consumers * WGMMA_M * SWIZZLE_BYTES
    min_slots = max(costs.slots, 1 if deferred or t.consumers > 2 else 2)
    stages = min((SMEM_BYTES - slot * min_slots) // stage, MAX_STAGES)
    stages -= stages % (t.producers * t.producer_warps)
    out_slots = min((SMEM_BYTES - stages * stage) // slot, 4)

    column = t.n * t.cluster[1] * t.steps_per_split(problem) * costs.terms[1] * SWIZZLE_BYTES
    rasters = max(round(columns / max(2048 // (t.n * t.cluster[1]), RASTER_BYTES // column)), 1)
    return dataclasses.replace(
        t, stages=stages, out_slots=out_slots, deferred=deferred, raster_width=pl.cdiv(columns, rasters)
    )


def _cycles(problem: Problem, costs: Costs, t: TileConfig, num_sms: int) -> float:
    a_terms, b_terms = costs.terms
    if costs.through_registers:
        step = 250 + 2.6 * (t.m * (1 + a_terms) + t.n * (1 + b_terms))
    else:
        loaded = (t.m * a_terms / t.cluster[1] + t.n * b_terms / t.cluster[0]) * SWIZZLE_BYTES
        step = max(t.m * t.n * costs.mmas / OUTPUTS_PER_CYCLE, loaded / L2_BYTES_PER_CYCLE, MIN_STEP_CYCLES)
        step += loaded / 1000  # Loads hide behind MMAs, but the power that they draw slows the clock.
        if t.n == 64:  # So narrow a tile reads shared memory as fast as it can be read.
            step *= 1.12
        if costs.promote and t.consumers == 1:  # No other consumer multiplies while it adds to its total.
            step *= 1.5
        step += CLUSTER_CYCLES * (t.cluster_size > 1)

    waves = pl.cdiv(costs.tiles(problem, t), num_sms // t.cluster_size)
    k_loop = t.steps_per_split(problem) * step + TILE_CYCLES
    store = t.m * t.n * costs.written_bytes(t) * costs.slots / EPILOGUE_BYTES_PER_CYCLE
    busy = waves * max(k_loop, store) + store if t.deferred else waves * (k_loop + store)

    operands = problem.batch * (problem.m + problem.n) * problem.steps * SWIZZLE_BYTES
    partials = problem.batch * problem.m * problem.n * costs.partial_bytes * t.k_splits
    reduction = (t.k_splits > 1) * (LAUNCH_CYCLES + partials / HBM_BYTES_PER_CYCLE)
    return (busy**4 + (operands / HBM_BYTES_PER_CYCLE) ** 4) ** 0.25 + reduction  # a soft maximum


def _beside_output_tile(t: TileConfig) -> TileConfig:
    """With the stages that fit beside the whole 16-bit tile that a warp-specialised epilogue holds."""
    stages = (SMEM_BYTES - 2 * t.m * t.n) // ((t.m + t.n) * SWIZZLE_BYTES)
    return dataclasses.replace(t, stages=stages, deferred=False)


def by_cost(problem: Problem, costs: Costs, shapes: Iterable[TileConfig], num_sms: int) -> list[TileConfig]:
    """The `shapes` that fit, with their stages and the rest filled in, the cheapest first."""
    configs = (_complete(problem, costs, shape, num_sms) for shape in shapes)
    return sorted((t for t in configs if t.stages >= 2), key=lambda t: _cycles(problem, costs, t, num_sms))


@functools.lru_cache(maxsize=256)
def ranked(problem: Problem, costs: Costs, num_sms: int) -> list[TileConfig]:
    """Every config that fits, the cheapest first. No split is empty."""
    limit = 1 if costs.fragment_width else MAX_SPLIT_K
    splits = sorted({pl.cdiv(problem.steps, pl.cdiv(problem.steps, s)) for s in range(1, limit + 1)})
    cuts = (dataclasses.replace(shape, k_splits=s) for shape in _shapes(problem, costs) for s in splits)
    best = by_cost(problem, costs, cuts, num_sms)
    return list(map(_beside_output_tile, best)) if costs.warp_specialized else best


def choose(problem: Problem, costs: Costs) -> TileConfig:
    return ranked(problem, costs, target.current().num_sms)[0]
