"""How TMA copies each kind of operand into a stage, and how a warpgroup reads a K chunk of it back."""

import abc
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.formulas.int_packing import QUANT_BLOCK, PackedInts
from pallas_kernels.gemm.protocols import Fill
from pallas_kernels.gemm.skinny.heuristics import SkinnyPlan
from pallas_kernels.gemm.skinny.problem import Matrix, WeightChunk
from pallas_kernels.gemm.tile_config import TileConfig
from pallas_kernels.primitives import dequantize, dsmem, ldmatrix, tma, wgmma
from pallas_kernels.primitives.indexing import divide, padded
from pallas_kernels.primitives.layouts import WARPS, Ref
from pallas_kernels.primitives.mma_sync import K_CHUNK, WARP_K
from pallas_kernels.primitives.tma import Copies

type Stage = Sequence[Ref]
type Locate = Callable[[Any, int], tuple[Any, Any]]


class StageBuffer(NamedTuple):
    """One array of a tile's stage, and how many copies fill it."""

    shape: tuple[int, ...]
    dtype: Any
    transforms: tuple[Any, ...] = ()
    copies: int = 1


def _chunk(smem: Ref, chunk: jax.Array) -> Ref:
    return smem.at[pl.ds(chunk * WARPS, WARPS)]


@dataclasses.dataclass(frozen=True)
class SkinnyLoader(abc.ABC):
    """Copies `count` tiles of `arrays`, whose first axis counts matrices.

    Attributes:
      locate: `locate(work, i)` gives the matrix and the tile number of each.
      skips_dsmem_init: for one loader under cluster split-K, since the producer never enters the epilogue.
    """

    arrays: Any
    plan: SkinnyPlan
    locate: Locate
    count: int = 1
    skips_dsmem_init: bool = False

    @abc.abstractmethod
    def buffers(self) -> list[StageBuffer]: ...

    @abc.abstractmethod
    def copies(self, gmem: Any, stage: Stage, matrix: Any, n: Any, step: jax.Array) -> Copies: ...

    @abc.abstractmethod
    def read(self, stage: Stage, chunk: jax.Array) -> Any: ...

    def stage_type(self, config: TileConfig) -> Any:
        return [
            plgpu.SMEM((config.stages, self.count, *each.shape), each.dtype, transforms=each.transforms)
            for each in self.buffers()
        ]

    def arrivals(self, config: TileConfig) -> int:
        return self.count * sum(each.copies for each in self.buffers())

    def fetch(self, gmem: Any, config: TileConfig, work: Any, step: jax.Array) -> Fill:
        if self.skips_dsmem_init:
            pl.when(step == work.first)(dsmem.skip_init)

        def fill(stage: Any, barrier: Ref) -> None:
            for i in range(self.count):
                (matrix, n), own = self.locate(work, i), [smem.at[i] for smem in stage]
                for source, destination in self.copies(gmem, own, matrix, n, step):
                    plgpu.copy_gmem_to_smem(source, destination, barrier)

        return fill


class _RowLoader(SkinnyLoader):
    """A single row `[matrices, k / 64, 64]`, which is broadcast to all of a tile's."""

    def buffers(self) -> list[StageBuffer]:
        return [StageBuffer((WARPS * self.plan.chunks, WARP_K), self.arrays.dtype)]

    def copies(self, gmem: Ref, stage: Stage, matrix: Any, n: Any, step: jax.Array) -> Copies:
        count = stage[0].shape[0]
        return [(gmem.at[matrix, pl.ds(step * count, count)], stage[0])]

    def read(self, stage: Stage, chunk: jax.Array) -> jax.Array:
        return ldmatrix.broadcast_row(_chunk(stage[0], chunk), self.plan.rows)


@dataclasses.dataclass(frozen=True)
class _KMinorLoader(SkinnyLoader):
    """Activations, or else `weights`, of shape `[matrices, m or n, k]` before `tma.cut`."""

    weights: bool = False

    def buffers(self) -> list[StageBuffer]:
        shape = WARPS * self.plan.chunks, self.plan.width if self.weights else self.plan.rows, WARP_K
        return [StageBuffer(shape, self.arrays.dtype, wgmma.SWIZZLED, tma.arrivals(shape[0]))]

    def copies(self, gmem: Ref, stage: Stage, matrix: Any, n: Any, step: jax.Array) -> Copies:
        count, height, _ = stage[0].shape
        return tma.copies(gmem, (matrix, pl.ds(n * height, height)), step * count, stage[0])

    def read(self, stage: Stage, chunk: jax.Array) -> Any:
        values = ldmatrix.k_minor(_chunk(stage[0], chunk), weights=self.weights)
        return WeightChunk(values) if self.weights else values


class _NMinorLoader(SkinnyLoader):
    """Weights `[matrices, k, n]`."""

    def buffers(self) -> list[StageBuffer]:
        chunks, width = self.plan.chunks, self.plan.width
        swizzle = wgmma.swizzled(2 * width)
        return [StageBuffer((chunks, K_CHUNK, width), self.arrays.dtype, swizzle, chunks)]

    def copies(self, gmem: Ref, stage: Stage, matrix: Any, n: Any, step: jax.Array) -> Copies:
        chunks, width = self.plan.chunks, self.plan.width
        rows, columns = (pl.ds((step * chunks + i) * K_CHUNK, K_CHUNK) for i in range(chunks)), n * width
        return [(gmem.at[matrix, k, pl.ds(columns, width)], stage[0].at[i]) for i, k in enumerate(rows)]

    def read(self, stage: Stage, chunk: jax.Array) -> WeightChunk:
        return WeightChunk(ldmatrix.n_minor(stage[0].at[chunk], self.buffers()[0].transforms))


@dataclasses.dataclass(frozen=True, kw_only=True)
class _PackedLoader(SkinnyLoader):
    """A stack of `PackedInts` that unpack to `dtype`. A group is a power of two, at most half a K chunk."""

    planes: int
    dtype: Any

    def buffers(self) -> list[StageBuffer]:
        chunks, width, group = self.plan.chunks, self.plan.width, self.arrays.group
        shape = self.planes, WARPS * chunks, 1, width // 16, 256
        scales = [StageBuffer((chunks * K_CHUNK // group, width), jnp.float32)] if group else []
        return [StageBuffer(shape, self.arrays.codes.dtype, copies=self.planes), *scales]

    def copies(self, gmem: Ref, stage: Stage, matrix: Any, n: Any, step: jax.Array) -> Copies:
        width, (_, blocks, _, tiles, _) = self.plan.width, stage[0].shape
        block, within = divide(n, QUANT_BLOCK // width) if self.planes > 1 else (jnp.int32(0), n)
        box = matrix, pl.ds(step * blocks, blocks), pl.ds(block, 1)
        copies = [
            (gmem.codes.at[*box, pl.ds(4 * i + within * tiles, tiles)], stage[0].at[i])
            for i in range(self.planes)
        ]
        for scales_smem in stage[1:]:
            groups = pl.ds(step * scales_smem.shape[0], scales_smem.shape[0])
            copies.append((gmem.scales.at[matrix, groups, pl.ds(n * width, width)], scales_smem))
        return copies

    def read(self, stage: Stage, chunk: jax.Array) -> WeightChunk:
        planes = [_chunk(stage[0].at[i], chunk) for i in range(self.planes)]
        values = dequantize.mma_operand_from_smem(planes, self.dtype)
        if (group := self.arrays.group) is None:
            return WeightChunk(values)
        groups = pl.ds(chunk * (K_CHUNK // group), K_CHUNK // group)
        return WeightChunk(values, ldmatrix.mma_scales(stage[1].at[groups], self.plan.rows, group))


def for_rows(x: jax.Array, plan: SkinnyPlan, locate: Locate) -> SkinnyLoader:
    if x.shape[1] == 1:
        return _RowLoader(padded(x, WARP_K).reshape(len(x), -1, WARP_K), plan, locate)
    return _KMinorLoader(tma.cut(x), plan, locate)


def for_weights(w: Matrix, plan: SkinnyPlan, locate: Locate, dtype: Any) -> SkinnyLoader:
    tiles = plan, locate, plan.warpgroups_n
    if not isinstance(w, PackedInts):
        if w.k_minor:
            return _KMinorLoader(tma.cut(w.array), *tiles, weights=True)
        return _NMinorLoader(padded(w.array, 8), *tiles)
    count, k_blocks, _, bits, size = w.codes.shape
    # With one plane, all the 16×16 tiles along n are consecutive, and an output tile may start at any.
    codes = w.codes.reshape(count, k_blocks, 1, -1, size) if bits == 4 else w.codes
    group = w.group and math.gcd(w.group, K_CHUNK // 2)
    scales = jnp.repeat(w.scales, w.group // group, axis=1) if w.group and group else w.scales
    return _PackedLoader(PackedInts(codes, scales, group), *tiles, planes=bits // 4, dtype=dtype)
