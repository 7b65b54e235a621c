"""How a thin product is dealt out, and the rule that picks a deal from its shape."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from jax.experimental import pallas as pl

from pallas_kernels.primitives import layouts
from pallas_kernels.primitives.layouts import WARPS, Layout
from pallas_kernels.primitives.mma_sync import K_CHUNK
from pallas_kernels.target import Target

MAX_ROWS = 32
WIDTHS = (16, 32, 64)
INT4_WIDTHS = (48, 80, 96, 112, 128)  # More choices, with which the tiles can come out even among the cores.
MOST_STAGES = 12
SHARED_BYTES = 218 * 1024  # leaves room for the barriers, and for aligning each array
PADDING = 4  # after each row of sums, which spreads a warp's over all banks

# The most that the direct kernel is the quicker for, in bytes of weights, and in slabs for one warpgroup.
DIRECT_DENSE_BYTES = 18 << 20
DIRECT_CODES_BYTES = 9 << 20
DIRECT_SLABS = 6

# Fitted to times on an H200, in cycles of one multiprocessor.
MEMORY_BYTES_PER_CYCLE = 2500  # all of them together
CORE_BYTES_PER_CYCLE = 60
LATENCY_CYCLES = 2500  # from freeing a stage to having it full again
COPY_CYCLES = 120
UNPACK_CYCLES = 45  # for a slab of 16 outputs
PRODUCT_CYCLES = 14  # likewise, for each 8 rows
STEP_CYCLES = 70
LEAST_CONSUMERS = 2.25  # With fewer, each still takes this long, as nothing hides its waits.
TILE_CYCLES = 800
SUMS_PER_CYCLE = 13
JOIN_CYCLES = 350
UNHIDDEN = 0.16  # the share of each lesser bound that adds to the greatest


class SkinnyShape(NamedTuple):
    """What the choice depends on. `jobs` is 0 for a single product with no stacks."""

    rows: int
    k: int
    n: int
    bits: int
    group: int | None
    k_minor: bool
    matrices: int = 1
    normed: bool = False
    jobs: int = 0

    @property
    def sums(self) -> int:
        return self.matrices + self.normed

    @property
    def weight_bytes(self) -> float:
        """For one input and one output of all the matrices."""
        return self.matrices * (self.bits / 8 + (4 / math.gcd(self.group, K_CHUNK // 2) if self.group else 0))

    @property
    def bytes(self) -> float:
        return max(self.jobs, 1) * self.k * self.n * self.weight_bytes


@dataclasses.dataclass(frozen=True)
class SkinnyPlan:
    """One way to deal out a thin product.

    Attributes:
      rows: the activations' rows, rounded up to a multiple of 8.
      width: a tile's outputs, a multiple of 16.
      depth: the slabs of inputs that a warpgroup takes in a step.
      ways: the warpgroups of a block that share a tile, each taking other inputs.
      teams: a block's tiles, which share the activations.
      splits: the blocks of a cluster, which share one tile and each take other steps.
      direct: whether weights are loaded straight into registers, which takes one team and no splits.
    """

    rows: int
    width: int
    depth: int
    ways: int = 1
    teams: int = 1
    splits: int = 1
    direct: bool = False

    @property
    def slabs(self) -> int:
        """Those of a step."""
        return self.ways * self.depth

    @property
    def blocks(self) -> int:
        """Of 64 inputs, in a step."""
        return WARPS * self.slabs

    @property
    def layout(self) -> Layout:
        """That of a finished tile."""
        return layouts.row_layout(16, math.gcd(self.width // 16, 4))

    def steps(self, k: int) -> int:
        """Of one block, for one tile."""
        return pl.cdiv(k, K_CHUNK * self.slabs * self.splits)

    def tiles(self, shape: SkinnyShape) -> int:
        """Those of all blocks, counting a block's teams as one."""
        return max(shape.jobs, 1) * pl.cdiv(shape.n, self.width * self.teams) * self.splits

    def sums_shape(self, count: int) -> tuple[int, ...]:
        return self.teams, count, self.ways * WARPS, self.rows, self.width + PADDING

    def sums_bytes(self, shape: SkinnyShape) -> int:
        """With those that the cluster's other blocks send."""
        inbox = (self.splits - 1) * shape.sums * self.rows * self.width
        return 4 * (math.prod(self.sums_shape(shape.sums)) + inbox)

    def stage_bytes(self, shape: SkinnyShape) -> int:
        rows = (self.rows if shape.rows > 1 else 1) + shape.normed
        return int(self.slabs * K_CHUNK * (self.teams * self.width * shape.weight_bytes + 2 * rows))

    def stages(self, shape: SkinnyShape, cores: int) -> int:
        """As many as fit and can be used."""
        room = SHARED_BYTES - self.sums_bytes(shape)
        used = self.steps(shape.k) * pl.cdiv(self.tiles(shape), cores)
        return min(room // self.stage_bytes(shape), used, MOST_STAGES)


def _direct(shape: SkinnyShape, rows: int, width: int, cores: int) -> SkinnyPlan | None:
    """Enough warpgroups to fill the card, each with all its loads in flight at once if registers allow."""
    dense, slabs = shape.bits == 16, pl.cdiv(shape.k, K_CHUNK)
    most_bytes = (
        DIRECT_DENSE_BYTES * 8 / rows * shape.k_minor if dense else DIRECT_CODES_BYTES / (1 + shape.rows / 8)
    )
    if shape.jobs or shape.bytes > most_bytes:
        return None
    ways = max(1, min(4, slabs, 4 * cores // pl.cdiv(shape.n, width)))
    most = max(1, min(DIRECT_SLABS, 96 // (width * shape.matrices * shape.bits // 16 + rows)))
    plan = SkinnyPlan(rows, width, pl.cdiv(slabs, ways * pl.cdiv(slabs, ways * most)), ways, direct=True)
    return plan if plan.sums_bytes(shape) <= SHARED_BYTES else None


def _streamed(shape: SkinnyShape, rows: int, widths: tuple[int, ...], target: Target) -> Iterator[SkinnyPlan]:
    for width, depth, ways, teams, splits in itertools.product(
        widths, (1, 2, 4), (1, 2, 4), range(1, 5), (1, 2)
    ):
        plan = SkinnyPlan(rows, width, depth, ways, teams, splits)
        registers = shape.sums * rows * width // 32 + rows
        joinable = (
            teams == 1 and plan.tiles(shape) <= target.num_sms and not (target.interpreted or shape.jobs)
        )
        if (
            (registers <= 160 or width == min(widths))  # An epilogue may allow nothing narrower.
            and ways * teams <= (4 if registers <= 64 else 2)
            and (splits == 1 or joinable)
            and plan.stages(shape, target.num_sms) > 0
        ):
            yield plan


def _cycles(shape: SkinnyShape, plan: SkinnyPlan, cores: int) -> float:
    tiles, stage, consumers = plan.tiles(shape), plan.stage_bytes(shape), plan.teams * plan.ways
    rounds, busy = pl.cdiv(tiles, cores), min(tiles, cores)
    steps, stages = rounds * plan.steps(shape.k), plan.stages(shape, cores)

    square = PRODUCT_CYCLES * plan.rows // 8 + (UNPACK_CYCLES if shape.bits < 16 else 0)
    alone = plan.depth * (shape.matrices * plan.width // 16 * square + plan.rows * (1 + 4 * shape.normed))
    step = (alone + STEP_CYCLES) * max(consumers, LEAST_CONSUMERS)
    finish = TILE_CYCLES + math.prod(plan.sums_shape(shape.sums)) / SUMS_PER_CYCLE
    compute = stage * busy / MEMORY_BYTES_PER_CYCLE + steps * step + rounds * finish

    narrow = 1 + 4 / plan.width if shape.bits == 16 and not shape.k_minor else 1
    loads = steps * (stage / CORE_BYTES_PER_CYCLE + COPY_CYCLES * plan.teams * shape.matrices)
    waits = (steps - stages) * LATENCY_CYCLES / max(stages - 1, 0.5)
    memory = max(shape.bytes * narrow / MEMORY_BYTES_PER_CYCLE, loads, waits) + step + finish
    return (
        max(compute, memory)
        + UNHIDDEN * (min(compute, memory) + loads + waits)
        + (plan.splits > 1) * JOIN_CYCLES
    )


@functools.lru_cache(maxsize=256)
def choose(shape: SkinnyShape, target: Target, widths: tuple[int, ...] = WIDTHS) -> SkinnyPlan:
    rows = pl.cdiv(shape.rows, 8) * 8
    return _direct(shape, rows, min(widths), target.num_sms) or min(
        _streamed(shape, rows, widths, target), key=lambda plan: _cycles(shape, plan, target.num_sms)
    )
