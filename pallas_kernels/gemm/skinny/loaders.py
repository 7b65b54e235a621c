"""How TMA copies each kind of operand into a stage, and how a warpgroup reads a K chunk of it back.

Each operand is a pytree of arrays whose first axis counts matrices. In a kernel it holds refs. `buffers`
lists a tile's shared memory in one stage, `copies` fills it, and `read` loads it into registers.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.formulas.int_packing import QUANT_BLOCK, PackedInts
from pallas_kernels.gemm.skinny.heuristics import SkinnyPlan
from pallas_kernels.gemm.skinny.problem import Matrix, WeightChunk
from pallas_kernels.primitives import dequantize, ldmatrix, tma, wgmma
from pallas_kernels.primitives.indexing import divide, padded
from pallas_kernels.primitives.layouts import WARPS, Ref
from pallas_kernels.primitives.mma_sync import K_CHUNK, WARP_K
from pallas_kernels.primitives.tma import Copies

type Stage = Sequence[Ref]
_STATIC = {"static": True}


class StageBuffer(NamedTuple):
    """One array of a tile's stage, and how many copies fill it."""

    shape: tuple[int, ...]
    dtype: Any
    transforms: tuple[Any, ...] = ()
    copies: int = 1


def _chunk(smem: Ref, chunk: jax.Array) -> Ref:
    return smem.at[pl.ds(chunk * WARPS, WARPS)]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RowOperand:
    """A single row `[matrices, k / 64, 64]`, which is broadcast to all of a tile's."""

    array: Any
    plan: SkinnyPlan = dataclasses.field(metadata=_STATIC)

    def buffers(self) -> list[StageBuffer]:
        return [StageBuffer((WARPS * self.plan.chunks, WARP_K), self.array.dtype)]

    def copies(self, stage: Stage, matrix: Any, n: Any, step: jax.Array) -> Copies:
        count = stage[0].shape[0]
        return [(self.array.at[matrix, pl.ds(step * count, count)], stage[0])]

    def read(self, stage: Stage, chunk: jax.Array) -> jax.Array:
        return ldmatrix.broadcast_row(_chunk(stage[0], chunk), self.plan.rows)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KMinorOperand:
    """Activations, or else `weights`, of shape `[matrices, m or n, k]` before `tma.cut`."""

    array: Any
    plan: SkinnyPlan = dataclasses.field(metadata=_STATIC)
    weights: bool = dataclasses.field(metadata=_STATIC)

    def buffers(self) -> list[StageBuffer]:
        shape = WARPS * self.plan.chunks, self.plan.width if self.weights else self.plan.rows, WARP_K
        return [StageBuffer(shape, self.array.dtype, wgmma.SWIZZLED, tma.arrivals(shape[0]))]

    def copies(self, stage: Stage, matrix: Any, n: Any, step: jax.Array) -> Copies:
        count, height, _ = stage[0].shape
        return tma.copies(self.array, (matrix, pl.ds(n * height, height)), step * count, stage[0])

    def read(self, stage: Stage, chunk: jax.Array) -> Any:
        values = ldmatrix.k_minor(_chunk(stage[0], chunk), weights=self.weights)
        return WeightChunk(values) if self.weights else values


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class NMinorOperand:
    """Weights `[matrices, k, n]`."""

    array: Any
    plan: SkinnyPlan = dataclasses.field(metadata=_STATIC)

    def buffers(self) -> list[StageBuffer]:
        chunks, width = self.plan.chunks, self.plan.width
        swizzle = (plgpu.SwizzleTransform(2 * width),)  # pyright: ignore[reportAbstractUsage]
        return [StageBuffer((chunks, K_CHUNK, width), self.array.dtype, swizzle, chunks)]

    def copies(self, stage: Stage, matrix: Any, n: Any, step: jax.Array) -> Copies:
        chunks, width = self.plan.chunks, self.plan.width
        rows, columns = (pl.ds((step * chunks + i) * K_CHUNK, K_CHUNK) for i in range(chunks)), n * width
        return [(self.array.at[matrix, k, pl.ds(columns, width)], stage[0].at[i]) for i, k in enumerate(rows)]

    def read(self, stage: Stage, chunk: jax.Array) -> WeightChunk:
        return WeightChunk(ldmatrix.n_minor(stage[0].at[chunk], self.buffers()[0].transforms))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PackedOperand:
    """A stack of `PackedInts` that unpack to `dtype`. `group` is a power of two, at most half a K chunk."""

    array: Any
    scales: Any
    plan: SkinnyPlan = dataclasses.field(metadata=_STATIC)
    group: int | None = dataclasses.field(metadata=_STATIC)
    planes: int = dataclasses.field(metadata=_STATIC)
    dtype: Any = dataclasses.field(metadata=_STATIC)

    def buffers(self) -> list[StageBuffer]:
        chunks, width = self.plan.chunks, self.plan.width
        shape = self.planes, WARPS * chunks, 1, width // 16, 256
        scales = [StageBuffer((chunks * K_CHUNK // self.group, width), jnp.float32)] if self.group else []
        return [StageBuffer(shape, self.array.dtype, copies=self.planes), *scales]

    def copies(self, stage: Stage, matrix: Any, n: Any, step: jax.Array) -> Copies:
        width, (_, blocks, _, tiles, _) = self.plan.width, stage[0].shape
        block, piece = divide(n, QUANT_BLOCK // width) if self.planes > 1 else (jnp.int32(0), n)
        box = matrix, pl.ds(step * blocks, blocks), pl.ds(block, 1)
        copies = [
            (self.array.at[*box, pl.ds(4 * i + piece * tiles, tiles)], stage[0].at[i])
            for i in range(self.planes)
        ]
        for scales_smem in stage[1:]:
            groups = pl.ds(step * scales_smem.shape[0], scales_smem.shape[0])
            copies.append((self.scales.at[matrix, groups, pl.ds(n * width, width)], scales_smem))
        return copies

    def read(self, stage: Stage, chunk: jax.Array) -> WeightChunk:
        planes = [_chunk(stage[0].at[i], chunk) for i in range(self.planes)]
        values = dequantize.mma_operand_from_smem(planes, self.dtype)
        if self.group is None:
            return WeightChunk(values)
        groups = pl.ds(chunk * (K_CHUNK // self.group), K_CHUNK // self.group)
        return WeightChunk(values, ldmatrix.mma_scales(stage[1].at[groups], self.plan.rows, self.group))


def for_rows(x: jax.Array, plan: SkinnyPlan) -> RowOperand | KMinorOperand:
    if x.shape[1] == 1:
        return RowOperand(padded(x, WARP_K).reshape(len(x), -1, WARP_K), plan)
    return KMinorOperand(tma.cut(x), plan, weights=False)


def for_weights(w: Matrix, plan: SkinnyPlan, dtype: Any) -> KMinorOperand | NMinorOperand | PackedOperand:
    if not isinstance(w, PackedInts):
        if w.k_minor:
            return KMinorOperand(tma.cut(w.array), plan, weights=True)
        return NMinorOperand(padded(w.array, 8), plan)
    count, k_blocks, _, bits, size = w.codes.shape
    # With one plane, all the 16×16 tiles along n are consecutive, and an output tile may start at any.
    codes = w.codes.reshape(count, k_blocks, 1, -1, size) if bits == 4 else w.codes
    if w.group is None:
        return PackedOperand(codes, w.scales, plan, None, bits // 4, dtype)
    group = math.gcd(w.group, K_CHUNK // 2)
    return PackedOperand(codes, jnp.repeat(w.scales, w.group // group, axis=1), plan, group, bits // 4, dtype)
