"""How a quantised GEMM is tiled, and the cost model that picks a plan from its shape.

The weights take `wgmma`'s 64-row side, and the activations' rows the side that can be as narrow as 8. Sizes
along the weights count blocks of 64: "inputs" are the axis that is summed, and "outputs" the other.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from jax.experimental import pallas as pl

from pallas_kernels.formulas import split_float
from pallas_kernels.formulas.int_packing import QUANT_BLOCK
from pallas_kernels.gemm.sm90 import heuristics
from pallas_kernels.gemm.tile_config import Problem, TileConfig
from pallas_kernels.primitives.layouts import WGMMA_M
from pallas_kernels.primitives.wgmma import SWIZZLE_BYTES

FEW_ROWS = 32
RASTER_ROWS = 2048  # the threadblock swizzle's width
MIN_STAGES = 3
CLUSTER_OCCUPANCY = 0.91  # Clusters of over two blocks leave some SMs of each GPC idle.
MAX_SCALE_BLOCKS = 4  # along n in a stage, as TMA copies at most 256 elements a side

# Cycles of one SM, counted from the instructions for one block of weights.
UNPACK_CYCLES = 80
SCALE_CYCLES = 50  # more for each term of a scaled weight, and half again if the scales run along the inputs
CYCLES_PER_ROW = 2
START_CYCLES = 200  # from the end of a consumer's step to its next `wgmma`, beyond unpacking
STEP_CYCLES = 50  # at the barriers
CLUSTER_REDUCE_CYCLES = 2500


class QuantizedShape(NamedTuple):
    """What the choice depends on.

    Attributes:
      groups: the quantisation groups in one block.
      terms: the 16-bit split-float terms of the activations.
      weight_terms: how many a scaled weight would need, for the accuracy of the result.
    """

    rows: int
    inputs: int
    outputs: int
    bits: int
    groups: int
    terms: int
    weight_terms: int
    transposed: bool

    @property
    def exact(self) -> bool:
        return self.weight_terms > 1

    @property
    def scales_factor_out(self) -> bool:
        """Whether each output has one scale for a whole block."""
        return self.groups == 1 and not self.transposed

    @property
    def pairs(self) -> list[tuple[int, int]]:
        """The multiplications for one block, each as a term of the weights and a term of the activations."""
        return split_float.term_pairs(1 if self.scales_factor_out else self.weight_terms, self.terms)


@dataclasses.dataclass(frozen=True)
class QuantizedPlan:
    """One way to tile a quantised GEMM.

    Attributes:
      rows: the activations' rows in a tile.
      warpgroups_n: the consumers along the outputs, each with one block of them.
      k_slices: the consumers that share a block of outputs (sliced-K).
      k_blocks: the blocks of inputs that one consumer takes in a step, a power of two.
      k_splits: the thread blocks of a cluster, which share one tile (cluster split-K).
    """

    rows: int
    warpgroups_n: int
    k_slices: int = 1
    k_blocks: int = 2
    k_splits: int = 1

    @property
    def consumers(self) -> int:
        return self.warpgroups_n * self.k_slices

    @property
    def depth(self) -> int:
        """The blocks of inputs in a stage."""
        return self.k_slices * self.k_blocks

    def scales_sums(self, shape: QuantizedShape) -> bool:
        """Whether scales go on each group's sum, which takes two more accumulators, or on the weights."""
        return shape.scales_factor_out and (shape.exact or self.rows <= FEW_ROWS)

    def problem(self, shape: QuantizedShape) -> Problem:
        """The main loop gives each consumer its own rows, so shared outputs count `k_slices` times."""
        outputs = pl.cdiv(shape.outputs, self.warpgroups_n) * self.consumers * QUANT_BLOCK
        return Problem(1, outputs, shape.rows, pl.cdiv(shape.inputs, self.depth))

    def stage_bytes(self, shape: QuantizedShape) -> int:
        block = QUANT_BLOCK * (QUANT_BLOCK * shape.bits // 8 + 4 * shape.groups)
        return self.depth * (self.warpgroups_n * block + shape.terms * self.rows * SWIZZLE_BYTES)

    def config(self, shape: QuantizedShape) -> TileConfig:
        """With as many stages as fit beside the epilogue's memory."""
        sums = self.warpgroups_n * (self.k_slices + self.k_splits - 2) * QUANT_BLOCK * self.rows * 4
        slot = self.warpgroups_n * WGMMA_M * SWIZZLE_BYTES * (self.rows >= WGMMA_M)
        room, stage = heuristics.SMEM_BYTES - sums - slot, self.stage_bytes(shape)
        steps = pl.cdiv(self.problem(shape).steps, self.k_splits)
        stages = min(room // stage, heuristics.MAX_STAGES, max(steps, MIN_STAGES))
        return TileConfig(
            self.consumers * QUANT_BLOCK,
            self.rows,
            stages=stages,
            consumers=self.consumers,
            k_splits=self.k_splits,
            raster_width=pl.cdiv(min(RASTER_ROWS, shape.rows), self.rows),
            out_slots=1 + (room - stages * stage >= slot),
            cluster_split_k=self.k_splits > 1,
        )


def _warpgroup_configs(shape: QuantizedShape) -> list[tuple[int, int, int]]:
    """Rows, consumers, and the most `k_blocks` whose weights fit in registers beside the accumulators."""
    few = min(max(8, pl.next_power_of_2(shape.rows)), FEW_ROWS)
    if shape.exact:
        counts = (1, 2, 3, 4) if shape.scales_factor_out else (1, 2)
        return [(few, consumers, 1) for consumers in counts] + [(64, 2, 1)] * (shape.rows > few)
    k_blocks = 4 if shape.scales_factor_out else 2
    configs = [(few, consumers, 2 if consumers == 4 and few > 16 else k_blocks) for consumers in (1, 2, 3, 4)]
    return configs + [(64, 4, 2), (128, 2, 2), (128, 3, 2), (192, 3, 1), (256, 2, 1)] * (shape.rows > few)


def _plans(shape: QuantizedShape) -> Iterator[QuantizedPlan]:
    for rows, consumers, max_blocks in _warpgroup_configs(shape):
        for k_slices, k_blocks, k_splits in itertools.product((1, 2, 4), (1, 2, 4), range(1, 5)):
            if consumers % k_slices == 0 and k_blocks <= max_blocks:
                yield QuantizedPlan(rows, consumers // k_slices, k_slices, k_blocks, k_splits)


def _tiles(shape: QuantizedShape, plan: QuantizedPlan) -> int:
    return pl.cdiv(shape.outputs, plan.warpgroups_n) * pl.cdiv(shape.rows, plan.rows)


def _is_possible(shape: QuantizedShape, plan: QuantizedPlan, num_sms: int) -> bool:
    """A cluster reduces only one tile, and none of its blocks may be idle."""
    steps, clustered = plan.problem(shape).steps, num_sms * (1 if plan.k_splits <= 2 else CLUSTER_OCCUPANCY)
    one_wave = plan.k_splits == 1 or _tiles(shape, plan) * plan.k_splits <= clustered
    return (
        one_wave
        and pl.cdiv(steps, plan.k_splits) * (plan.k_splits - 1) < steps
        and plan.config(shape).stages >= MIN_STAGES
        and (plan.depth if shape.transposed else plan.warpgroups_n) <= MAX_SCALE_BLOCKS
    )


def _cycles(shape: QuantizedShape, plan: QuantizedPlan, num_sms: int) -> float:
    scalings = 0 if plan.scales_sums(shape) else shape.weight_terms + shape.transposed / 2
    unpack = UNPACK_CYCLES + scalings * SCALE_CYCLES
    mma = max(plan.rows, FEW_ROWS) * len(shape.pairs) * CYCLES_PER_ROW
    # Alone, a consumer issues at half the rate. Others hide some of its wait behind their last `wgmma`s.
    alone = START_CYCLES + unpack + plan.k_blocks * max(mma, 2 * unpack)
    wait = max(START_CYCLES + unpack - (plan.consumers - 1) * max(mma / 4, unpack), 0)
    together = plan.consumers * plan.k_blocks * (mma + unpack * 0.7) + wait
    loads = plan.stage_bytes(shape) / heuristics.L2_BYTES_PER_CYCLE
    step = max(alone, together, loads) + loads / 8 + STEP_CYCLES

    store = plan.consumers * QUANT_BLOCK * plan.rows * 2 / heuristics.EPILOGUE_BYTES_PER_CYCLE
    reduce = (plan.k_splits > 1) * (CLUSTER_REDUCE_CYCLES + store * plan.k_splits / plan.k_slices)
    tile = pl.cdiv(plan.problem(shape).steps, plan.k_splits) * step + store + reduce + heuristics.TILE_CYCLES
    waves = pl.cdiv(_tiles(shape, plan) * plan.k_splits, num_sms)
    return waves * tile + loads  # Nothing hides the first load.


@functools.lru_cache(maxsize=256)
def choose(shape: QuantizedShape, num_sms: int) -> QuantizedPlan:
    possible = (plan for plan in _plans(shape) if _is_possible(shape, plan, num_sms))
    return min(possible, key=lambda plan: _cycles(shape, plan, num_sms))


def choose_grouped(shape: QuantizedShape, groups: int) -> QuantizedPlan:
    """For 16-bit rows in `groups` of unknown sizes: 64-row tiles unless the mean group is larger."""
    return QuantizedPlan(64, 4) if shape.rows <= 64 * groups else QuantizedPlan(128, 3)
