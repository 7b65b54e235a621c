"""How a quantised product is cut into tiles, and the rule that picks a cut from its shape.

The weights take the tensor cores' 64-row side, and the activations' rows the side that can be as narrow as
8. Sizes along the weights count blocks of 64: "outputs" are the axis that is kept, "inputs" the one summed.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import jax
from jax.experimental import pallas as pl

from pallas_kernels.formulas import split_float
from pallas_kernels.formulas.int_packing import QUANT_BLOCK
from pallas_kernels.gemm.sm90 import heuristics
from pallas_kernels.gemm.tile_config import OUT_ROWS, Problem, TileConfig
from pallas_kernels.primitives.indexing import divide
from pallas_kernels.primitives.wgmma import PANEL_BYTES

FEW_ROWS = 32
BAND_ROWS = 2048
LEAST_STAGES = 3
CLUSTERED_SHARE = 0.91  # Clusters of over two blocks do not divide every group of multiprocessors.
MOST_SCALE_BLOCKS = 4  # along n in a stage, as TMA copies at most 256 elements a side

# Cycles of one multiprocessor, counted from the instructions for one block of weights.
UNPACK_CYCLES = 80
SCALE_CYCLES = 50  # more for each part of a scaled weight, and half again if the scales run along the inputs
CYCLES_PER_ROW = 2
START_CYCLES = 200  # from the end of a consumer's step to its next product, beyond unpacking
STEP_CYCLES = 50  # at the barriers
JOIN_CYCLES = 2500  # for summing a tile across a cluster


class QuantizedShape(NamedTuple):
    """What the choice depends on.

    Attributes:
      groups: those in one block.
      parts: the activations' 16-bit parts.
      weight_parts: how many a scaled weight would need, for the accuracy of the result.
    """

    rows: int
    inputs: int
    outputs: int
    bits: int
    groups: int
    parts: int
    weight_parts: int
    transposed: bool

    @property
    def exact(self) -> bool:
        return self.weight_parts > 1

    @property
    def scales_factor_out(self) -> bool:
        """Whether each output has one scale for a whole block."""
        return self.groups == 1 and not self.transposed

    @property
    def terms(self) -> list[tuple[int, int]]:
        """The products for one block, as a part of the weights and a part of the activations."""
        return split_float.terms(1 if self.scales_factor_out else self.weight_parts, self.parts)


@dataclasses.dataclass(frozen=True)
class QuantizedPlan:
    """One way to cut a quantised product.

    Attributes:
      rows: the activations' rows in a tile.
      teams: a tile's outputs, each of which has its own team of consumers.
      ways: the consumers in a team, each taking other inputs.
      panels: one consumer's inputs in one step, a power of two.
      splits: the blocks of a cluster, which share a tile and each take other steps.
    """

    rows: int
    teams: int
    ways: int = 1
    panels: int = 2
    splits: int = 1

    @property
    def consumers(self) -> int:
        return self.teams * self.ways

    @property
    def depth(self) -> int:
        """A step's inputs."""
        return self.ways * self.panels

    def place(self, member: jax.Array) -> tuple[jax.Array, jax.Array]:
        """A consumer's team, and its number within that."""
        return divide(member, self.ways)

    def scales_sums(self, shape: QuantizedShape) -> bool:
        """Whether scales go on each group's sum, which takes two more accumulators, or on the weights."""
        return shape.scales_factor_out and (shape.exact or self.rows <= FEW_ROWS)

    def problem(self, shape: QuantizedShape) -> Problem:
        """The main loop gives each consumer its own rows, so shared outputs count `ways` times."""
        outputs = pl.cdiv(shape.outputs, self.teams) * self.consumers * QUANT_BLOCK
        return Problem(1, outputs, shape.rows, pl.cdiv(shape.inputs, self.depth))

    def stage_bytes(self, shape: QuantizedShape) -> int:
        block = QUANT_BLOCK * (QUANT_BLOCK * shape.bits // 8 + 4 * shape.groups)
        return self.depth * (self.teams * block + shape.parts * self.rows * PANEL_BYTES)

    def tiling(self, shape: QuantizedShape, *, joined: bool = True) -> TileConfig:
        """With as many stages as fit beside the epilogue's memory."""
        sums = self.teams * (self.ways + self.splits - 2) * QUANT_BLOCK * self.rows * 4
        slot = self.teams * OUT_ROWS * PANEL_BYTES * (self.rows >= OUT_ROWS)
        room, stage = heuristics.SHARED_BYTES - sums - slot, self.stage_bytes(shape)
        steps = pl.cdiv(self.problem(shape).steps, self.splits)
        stages = min(room // stage, heuristics.MOST_STAGES, max(steps, LEAST_STAGES))
        return TileConfig(
            self.consumers * QUANT_BLOCK,
            self.rows,
            stages=stages,
            consumers=self.consumers,
            splits=self.splits,
            band=pl.cdiv(min(BAND_ROWS, shape.rows), self.rows),
            out_slots=1 + (room - stages * stage >= slot),
            joined=joined and self.splits > 1,
        )


def _staffs(shape: QuantizedShape) -> list[tuple[int, int, int]]:
    """Rows, consumers, and the most panels whose weights fit in registers beside the accumulators."""
    few = min(max(8, pl.next_power_of_2(shape.rows)), FEW_ROWS)
    if shape.exact:
        counts = (1, 2, 3, 4) if shape.scales_factor_out else (1, 2)
        return [(few, consumers, 1) for consumers in counts] + [(64, 2, 1)] * (shape.rows > few)
    panels = 4 if shape.scales_factor_out else 2
    staffs = [(few, 1, panels), (few, 2, panels), (few, 3, panels), (few, 4, 2 if few > 16 else panels)]
    return staffs + [(64, 4, 2), (128, 2, 2), (128, 3, 2), (192, 3, 1), (256, 2, 1)] * (shape.rows > few)


def _plans(shape: QuantizedShape) -> Iterator[QuantizedPlan]:
    for rows, consumers, most_panels in _staffs(shape):
        for ways, panels, splits in itertools.product((1, 2, 4), (1, 2, 4), range(1, 5)):
            if consumers % ways == 0 and panels <= most_panels:
                yield QuantizedPlan(rows, consumers // ways, ways, panels, splits)


def _tiles(shape: QuantizedShape, plan: QuantizedPlan) -> int:
    return pl.cdiv(shape.outputs, plan.teams) * pl.cdiv(shape.rows, plan.rows)


def _is_possible(shape: QuantizedShape, plan: QuantizedPlan, cores: int) -> bool:
    """A cluster sums only one tile, and none of its blocks may be idle."""
    steps, clustered = plan.problem(shape).steps, cores if plan.splits <= 2 else cores * CLUSTERED_SHARE
    at_once = plan.splits == 1 or _tiles(shape, plan) * plan.splits <= clustered
    return (
        at_once
        and pl.cdiv(steps, plan.splits) * (plan.splits - 1) < steps
        and plan.tiling(shape).stages >= LEAST_STAGES
        and (plan.depth if shape.transposed else plan.teams) <= MOST_SCALE_BLOCKS
    )


def _cycles(shape: QuantizedShape, plan: QuantizedPlan, cores: int) -> float:
    scalings = 0 if plan.scales_sums(shape) else shape.weight_parts + shape.transposed / 2
    unpack = UNPACK_CYCLES + scalings * SCALE_CYCLES
    product = max(plan.rows, FEW_ROWS) * len(shape.terms) * CYCLES_PER_ROW
    # Alone, a consumer issues at half the rate. Others hide some of its wait behind their last products.
    alone = START_CYCLES + unpack + plan.panels * max(product, 2 * unpack)
    wait = max(START_CYCLES + unpack - (plan.consumers - 1) * max(product / 4, unpack), 0)
    together = plan.consumers * plan.panels * (product + unpack * 0.7) + wait
    loads = plan.stage_bytes(shape) / heuristics.L2_BYTES_PER_CYCLE
    step = max(alone, together, loads) + loads / 8 + STEP_CYCLES

    store = plan.consumers * QUANT_BLOCK * plan.rows * 2 / heuristics.EPILOGUE_BYTES_PER_CYCLE
    join = (plan.splits > 1) * (JOIN_CYCLES + store * plan.splits / plan.ways)
    tile = pl.cdiv(plan.problem(shape).steps, plan.splits) * step + store + join + heuristics.TILE_CYCLES
    return pl.cdiv(_tiles(shape, plan) * plan.splits, cores) * tile + loads  # the first stage's, in the open


@functools.lru_cache(maxsize=256)
def choose(shape: QuantizedShape, cores: int) -> QuantizedPlan:
    possible = (plan for plan in _plans(shape) if _is_possible(shape, plan, cores))
    return min(possible, key=lambda plan: _cycles(shape, plan, cores))


def choose_grouped(shape: QuantizedShape, groups: int) -> QuantizedPlan:
    """For 16-bit rows in `groups` of unknown sizes: low tiles unless the mean group fills a high one."""
    return QuantizedPlan(64, 4) if shape.rows <= 64 * groups else QuantizedPlan(128, 3)
