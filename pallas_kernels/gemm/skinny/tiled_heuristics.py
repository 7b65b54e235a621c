"""How the tiled skinny GEMM is cut into tiles, and the cost model that picks the cut."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator

from jax.experimental import pallas as pl

from pallas_kernels.gemm.skinny import heuristics
from pallas_kernels.gemm.skinny.heuristics import SMEM_BUDGET, SkinnyShape
from pallas_kernels.gemm.sm90.heuristics import MAX_STAGES
from pallas_kernels.primitives import wgmma
from pallas_kernels.primitives.layouts import SWIZZLE_COLUMNS, WGMMA, WGMMA_M

SQUARES = 16  # the columns of `mma_sync.add_gram`
MAX_COLUMNS = 192 + SQUARES

# Fitted to times on an H200, in cycles of one SM.
SM_BYTES_PER_CYCLE = 55
MIN_LOAD_CYCLES = 300
STEP_CYCLES = 200
COLUMN_CYCLES = 8  # in the epilogue
CLUSTER_CYCLES = 800
DSMEM_BYTES_PER_CYCLE = 10


@dataclasses.dataclass(frozen=True)
class TiledPlan:
    """A block has `consumers` tiles of `rows` by `width`, one above another. A step has `depth` subtiles."""

    width: int
    depth: int = 2
    consumers: int = 1
    k_splits: int = 1

    rows = WGMMA_M
    layout = WGMMA

    def columns(self, shape: SkinnyShape) -> int:
        """Of a consumer's accumulators together."""
        return shape.matrices * self.width + shape.normed * SQUARES

    def steps(self, shape: SkinnyShape) -> int:
        """Those of one block, for one tile."""
        return pl.cdiv(shape.k, SWIZZLE_COLUMNS * self.depth * self.k_splits)

    def blocks(self, shape: SkinnyShape) -> int:
        return pl.cdiv(shape.rows, self.rows * self.consumers) * pl.cdiv(shape.n, self.width) * self.k_splits

    def stage_bytes(self, shape: SkinnyShape) -> int:
        lines = self.rows * self.consumers + shape.matrices * self.width + shape.normed
        return lines * self.depth * wgmma.SWIZZLE_BYTES

    def dsmem_bytes(self, shape: SkinnyShape) -> int:
        return 4 * (self.k_splits - 1) * self.consumers * self.rows * self.columns(shape)

    def stages(self, shape: SkinnyShape, num_sms: int) -> int:
        used = self.steps(shape) * pl.cdiv(self.blocks(shape), num_sms)
        return min((SMEM_BUDGET - self.dsmem_bytes(shape)) // self.stage_bytes(shape), used, MAX_STAGES)


def plans(shape: SkinnyShape, num_sms: int, widths: tuple[int, ...]) -> Iterator[TiledPlan]:
    for sizes in itertools.product(widths, (2, 4), (1, 2), (1, 2)):
        plan = TiledPlan(*sizes)
        if (
            (shape.k_minor or plan.width in heuristics.WIDTHS)
            and plan.columns(shape) <= MAX_COLUMNS
            and (plan.k_splits == 1 or (plan.blocks(shape) <= num_sms and plan.consumers == 1))
            and plan.stages(shape, num_sms) >= min(3, plan.steps(shape))
        ):
            yield plan


def _cycles(shape: SkinnyShape, plan: TiledPlan, num_sms: int) -> float:
    step = max(plan.stage_bytes(shape) / SM_BYTES_PER_CYCLE, MIN_LOAD_CYCLES) + STEP_CYCLES
    tile = plan.steps(shape) * step + COLUMN_CYCLES * plan.columns(shape)
    reduce = (plan.k_splits > 1) * CLUSTER_CYCLES + plan.dsmem_bytes(shape) / DSMEM_BYTES_PER_CYCLE
    return pl.cdiv(plan.blocks(shape), num_sms) * tile + step + reduce


@functools.lru_cache(maxsize=256)
def choose(shape: SkinnyShape, num_sms: int, widths: tuple[int, ...]) -> TiledPlan:
    return min(plans(shape, num_sms, widths), key=lambda plan: _cycles(shape, plan, num_sms))
