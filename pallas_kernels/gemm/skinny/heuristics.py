"""How a skinny GEMM is split among warpgroups and blocks, and the cost model that picks the split."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from jax.experimental import pallas as pl

from pallas_kernels import target
from pallas_kernels.gemm.sm90.heuristics import MAX_STAGES
from pallas_kernels.primitives import layouts
from pallas_kernels.primitives.layouts import WARPS, Layout
from pallas_kernels.primitives.mma_sync import K_CHUNK, WARP_K

MAX_ROWS = 32  # for `mma.sync`, and so for quantised weights
MAX_DENSE_ROWS = 256
WIDTHS = (16, 32, 64)
ALL_WIDTHS = tuple(range(16, 129, 16))
INT4_WIDTHS = (48, 80, 96, 112, 128)  # With more choices, the tiles can divide evenly among the SMs.
SMEM_BUDGET = target.H100.smem_bytes - 9 * 1024  # leaves room for the barriers, and for aligning each array
PADDING = 4  # after each row of sums, which spreads a warp's stores over all banks

# The register-direct kernel is faster up to so many bytes of weights, with so many K chunks in a step.
DIRECT_DENSE_BYTES = 18 << 20
DIRECT_CODES_BYTES = 9 << 20
DIRECT_CHUNKS = 6

# Fitted to times on an H200, in cycles of one SM.
MEMORY_BYTES_PER_CYCLE = 2500  # for all SMs together
SM_BYTES_PER_CYCLE = 60
LATENCY_CYCLES = 2500  # from releasing a stage to having it full again
COPY_CYCLES = 120
UNPACK_CYCLES = 45  # for a K chunk of 16 outputs
MMA_CYCLES = 14  # likewise, for each 8 rows
STEP_CYCLES = 70
MIN_CONSUMERS = 2.25  # With fewer, a step still takes this long, as nothing hides their waits.
TILE_CYCLES = 800
SUMS_PER_CYCLE = 13
CLUSTER_REDUCE_CYCLES = 350
EXPOSED = 0.16  # the fraction of each lesser bound that the greatest does not hide


class SkinnyShape(NamedTuple):
    """What the choice depends on. `batch` is 0 for a single GEMM, whose matrices are not stacks."""

    rows: int
    k: int
    n: int
    bits: int
    group: int | None
    k_minor: bool
    matrices: int = 1
    normed: bool = False
    batch: int = 0

    @property
    def accumulators(self) -> int:
        return self.matrices + self.normed

    @property
    def weight_bytes(self) -> float:
        """For one element of each matrix, with its part of the scales."""
        return self.matrices * (self.bits / 8 + (4 / math.gcd(self.group, K_CHUNK // 2) if self.group else 0))

    @property
    def bytes(self) -> float:
        return max(self.batch, 1) * self.k * self.n * self.weight_bytes


@dataclasses.dataclass(frozen=True)
class SkinnyPlan:
    """One way to split a skinny GEMM.

    Attributes:
      rows: the activations' rows, rounded up to a multiple of 8.
      width: a tile's columns, a multiple of 16.
      depth: the K chunks that a warpgroup takes in a step.
      k_slices: the warpgroups of a block that share a tile (sliced-K).
      warpgroups_n: the warpgroups along N, each with its own tile. They share the activations.
      k_splits: the blocks of a cluster, which share one tile and no more (cluster split-K).
      register_direct: whether weights bypass shared memory. `warpgroups_n` and `k_splits` are then 1.
    """

    rows: int
    width: int
    depth: int
    k_slices: int = 1
    warpgroups_n: int = 1
    k_splits: int = 1
    register_direct: bool = False

    @property
    def warpgroups(self) -> int:
        return self.k_slices * self.warpgroups_n

    @property
    def chunks(self) -> int:
        """The K chunks of a block's step."""
        return self.k_slices * self.depth

    @property
    def layout(self) -> Layout:
        """That of a reduced tile."""
        return layouts.row_layout(16, math.gcd(self.width // 16, 4))

    def steps(self, k: int) -> int:
        """Those of one block, for one tile."""
        return pl.cdiv(k, K_CHUNK * self.chunks * self.k_splits)

    def work_tiles(self, shape: SkinnyShape) -> int:
        """How many blocks it would take if none were persistent."""
        return max(shape.batch, 1) * pl.cdiv(shape.n, self.width * self.warpgroups_n) * self.k_splits

    def sums_shape(self, count: int) -> tuple[int, ...]:
        return self.warpgroups_n, count, self.k_slices * WARPS, self.rows, self.width + PADDING

    def sums_bytes(self, shape: SkinnyShape) -> int:
        """The reduction's shared memory, with its DSMEM buffer."""
        dsmem = (self.k_splits - 1) * shape.accumulators * self.rows * self.width
        return 4 * (math.prod(self.sums_shape(shape.accumulators)) + dsmem)

    def stage_bytes(self, shape: SkinnyShape) -> int:
        rows = (self.rows if shape.rows > 1 else 1) + shape.normed
        return int(self.chunks * K_CHUNK * (self.warpgroups_n * self.width * shape.weight_bytes + 2 * rows))

    def stages(self, shape: SkinnyShape, num_sms: int) -> int:
        """As many as fit and can be used."""
        used = self.steps(shape.k) * pl.cdiv(self.work_tiles(shape), num_sms)
        return min((SMEM_BUDGET - self.sums_bytes(shape)) // self.stage_bytes(shape), used, MAX_STAGES)


def is_small(shape: SkinnyShape) -> bool:
    """Whether the weights are best loaded straight into registers."""
    max_bytes = DIRECT_CODES_BYTES / (1 + shape.rows / 8)
    if shape.bits == 16:
        max_bytes = DIRECT_DENSE_BYTES / pl.cdiv(shape.rows, 8) if shape.k_minor else 0
    return not shape.batch and shape.bytes <= max_bytes


def chunk_registers(shape: SkinnyShape, width: int) -> int:
    """What a thread holds of a K chunk of all operands, for up to eight rows."""
    scales = 2 * WARP_K // math.gcd(shape.group, WARP_K) if shape.group else 0
    return shape.matrices * width // 16 * (shape.bits + scales) + (1 + shape.normed) * (
        8 if shape.rows > 1 else 1
    )


def register_direct(shape: SkinnyShape, width: int, num_sms: int, max_slices: int = 4) -> SkinnyPlan:
    """Enough warpgroups to fill the GPU, each with all its loads in flight at once if registers allow."""
    chunks, rows = pl.cdiv(shape.k, K_CHUNK), pl.cdiv(shape.rows, 8) * 8
    k_slices = max(1, min(max_slices, chunks, 4 * num_sms // pl.cdiv(shape.n, width)))
    max_depth = max(1, min(DIRECT_CHUNKS, 96 // (width * shape.matrices * shape.bits // 16 + rows)))
    steps = pl.cdiv(chunks, k_slices * max_depth)
    return SkinnyPlan(rows, width, pl.cdiv(chunks, k_slices * steps), k_slices, register_direct=True)


def without_tma(shape: SkinnyShape, gpu: target.Target, widths: tuple[int, ...]) -> SkinnyPlan:
    """For another GPU than Hopper, where every size is register-direct."""
    plans = (register_direct(shape, min(widths), gpu.num_sms, slices) for slices in (4, 2, 1))
    return next(plan for plan in plans if plan.sums_bytes(shape) <= gpu.smem_bytes - 4096)


def _pipelined(shape: SkinnyShape, rows: int, widths: tuple[int, ...], num_sms: int) -> Iterator[SkinnyPlan]:
    for sizes in itertools.product(widths, (1, 2, 4), (1, 2, 4), range(1, 5), (1, 2)):
        plan = SkinnyPlan(rows, *sizes)
        registers = shape.accumulators * rows * plan.width // 32 + rows
        one_tile_each = plan.warpgroups_n == 1 and plan.work_tiles(shape) <= num_sms and not shape.batch
        if (
            (registers <= 160 or plan.width == min(widths))  # An epilogue may allow nothing narrower.
            and plan.warpgroups <= (4 if registers <= 64 else 2)
            and (plan.k_splits == 1 or one_tile_each)
            and plan.stages(shape, num_sms) > 0
        ):
            yield plan


def _cycles(shape: SkinnyShape, plan: SkinnyPlan, num_sms: int) -> float:
    tiles, stage = plan.work_tiles(shape), plan.stage_bytes(shape)
    waves, busy = pl.cdiv(tiles, num_sms), min(tiles, num_sms)
    steps, stages = waves * plan.steps(shape.k), plan.stages(shape, num_sms)

    fragment = MMA_CYCLES * plan.rows // 8 + (UNPACK_CYCLES if shape.bits < 16 else 0)
    alone = plan.depth * (shape.matrices * plan.width // 16 * fragment + plan.rows * (1 + 4 * shape.normed))
    step = (alone + STEP_CYCLES) * max(plan.warpgroups, MIN_CONSUMERS)
    epilogue = TILE_CYCLES + math.prod(plan.sums_shape(shape.accumulators)) / SUMS_PER_CYCLE
    compute = stage * busy / MEMORY_BYTES_PER_CYCLE + steps * step + waves * epilogue

    narrow = 1 + 4 / plan.width if shape.bits == 16 and not shape.k_minor else 1
    loads = steps * (stage / SM_BYTES_PER_CYCLE + COPY_CYCLES * plan.warpgroups_n * shape.matrices)
    waits = (steps - stages) * LATENCY_CYCLES / max(stages - 1, 0.5)
    memory = max(shape.bytes * narrow / MEMORY_BYTES_PER_CYCLE, loads, waits) + step + epilogue
    exposed = EXPOSED * (min(compute, memory) + loads + waits)
    return max(compute, memory) + exposed + (plan.k_splits > 1) * CLUSTER_REDUCE_CYCLES


@functools.lru_cache(maxsize=256)
def choose(shape: SkinnyShape, num_sms: int, widths: tuple[int, ...]) -> SkinnyPlan:
    rows = pl.cdiv(shape.rows, 8) * 8
    direct = register_direct(shape, min(widths), num_sms)
    if is_small(shape) and direct.sums_bytes(shape) <= SMEM_BUDGET:
        return direct
    return min(_pipelined(shape, rows, widths, num_sms), key=lambda plan: _cycles(shape, plan, num_sms))
