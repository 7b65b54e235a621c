"""How TMA brings each kind of operand into a stage, and how a warpgroup reads a slab of it back.

Each is a pytree of arrays whose first axis counts matrices. In a kernel it holds refs.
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
from pallas_kernels.gemm.skinny.problem import Matrix, Operand
from pallas_kernels.primitives import ldmatrix, tma, wgmma
from pallas_kernels.primitives.indexing import divide, padded
from pallas_kernels.primitives.layouts import WARPS, Ref
from pallas_kernels.primitives.mma_sync import K_CHUNK
from pallas_kernels.primitives.tma import Copies


class Part(NamedTuple):
    """One array of a tile's stage, and how many copies fill it."""

    shape: tuple[int, ...]
    dtype: Any
    transforms: tuple[Any, ...] = ()
    copies: int = 1


def _static() -> Any:
    return dataclasses.field(metadata={"static": True})


def _slab(stage: Ref, slab: jax.Array) -> Ref:
    return stage.at[pl.ds(slab * WARPS, WARPS)]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Row:
    """A single row, which stands for all of a tile's. It is `[matrices, k / 64, 64]`."""

    array: Any

    @staticmethod
    def of(x: jax.Array) -> "Row":
        return Row(padded(x, QUANT_BLOCK).reshape(len(x), -1, QUANT_BLOCK))

    def parts(self, plan: SkinnyPlan) -> list[Part]:
        return [Part((plan.blocks, QUANT_BLOCK), self.array.dtype)]

    def copies(
        self, plan: SkinnyPlan, stage: Sequence[Ref], matrix: Any, tile: Any, step: jax.Array
    ) -> Copies:
        return [(self.array.at[matrix, pl.ds(step * plan.blocks, plan.blocks)], stage[0])]

    def rows(self, plan: SkinnyPlan, stage: Sequence[Ref], slab: jax.Array) -> jax.Array:
        return ldmatrix.repeated_row(_slab(stage[0], slab), plan.rows)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AlongK:
    """Activations or weights `[matrices, rows, k]` that `row_panels` has cut, in tiles of `height` rows."""

    array: Any
    height: int = _static()

    @staticmethod
    def of(x: jax.Array, height: int) -> "AlongK":
        return AlongK(tma.cut(x), height)

    def parts(self, plan: SkinnyPlan) -> list[Part]:
        copies = tma.arrivals(plan.blocks)
        return [Part((plan.blocks, self.height, QUANT_BLOCK), self.array.dtype, wgmma.SWIZZLED, copies)]

    def copies(
        self, plan: SkinnyPlan, stage: Sequence[Ref], matrix: Any, tile: Any, step: jax.Array
    ) -> Copies:
        rows, first = pl.ds(tile * self.height, self.height), step * plan.blocks
        return tma.copies(self.array, (matrix, rows), first, stage[0])

    def rows(self, plan: SkinnyPlan, stage: Sequence[Ref], slab: jax.Array) -> jax.Array:
        return ldmatrix.along_k(_slab(stage[0], slab), weights=False)

    def operand(self, dtype: Any, plan: SkinnyPlan, stage: Sequence[Ref], slab: jax.Array) -> Operand:
        return Operand(ldmatrix.along_k(_slab(stage[0], slab), weights=True))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AlongN:
    """Weights `[matrices, k, n]`."""

    array: Any

    def parts(self, plan: SkinnyPlan) -> list[Part]:
        swizzle = (plgpu.SwizzleTransform(2 * plan.width),)  # pyright: ignore[reportAbstractUsage]
        return [Part((plan.slabs, K_CHUNK, plan.width), self.array.dtype, swizzle, plan.slabs)]

    def copies(
        self, plan: SkinnyPlan, stage: Sequence[Ref], matrix: Any, tile: Any, step: jax.Array
    ) -> Copies:
        slabs = (pl.ds((step * plan.slabs + i) * K_CHUNK, K_CHUNK) for i in range(plan.slabs))
        columns = pl.ds(tile * plan.width, plan.width)
        return [(self.array.at[matrix, slab, columns], stage[0].at[i]) for i, slab in enumerate(slabs)]

    def operand(self, dtype: Any, plan: SkinnyPlan, stage: Sequence[Ref], slab: jax.Array) -> Operand:
        return Operand(ldmatrix.along_n(stage[0].at[slab], self.parts(plan)[0].transforms))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Codes:
    """A stack of `Weights`, in groups of a power of two that a slab holds at least two of."""

    array: Any
    scales: Any
    group: int | None = _static()
    planes: int = _static()

    @staticmethod
    def of(w: PackedInts) -> "Codes":
        (count, down, _, bits, size), stored = w.codes.shape, w.codes
        if bits == 4:  # With one plane, all the squares along n are in a row, and a tile may start at any.
            stored = stored.reshape(count, down, 1, -1, size)
        if w.group is None:
            return Codes(stored, w.scales, None, bits // 4)
        span = math.gcd(w.group, K_CHUNK // 2)
        return Codes(stored, jnp.repeat(w.scales, w.group // span, axis=1), span, bits // 4)

    def parts(self, plan: SkinnyPlan) -> list[Part]:
        stored = Part(
            (self.planes, plan.blocks, 1, plan.width // 16, 256), self.array.dtype, copies=self.planes
        )
        if self.group is None:
            return [stored]
        return [stored, Part((plan.slabs * K_CHUNK // self.group, plan.width), self.scales.dtype)]

    def copies(
        self, plan: SkinnyPlan, stage: Sequence[Ref], matrix: Any, tile: Any, step: jax.Array
    ) -> Copies:
        squares = plan.width // 16
        block, piece = divide(tile, QUANT_BLOCK // plan.width) if self.planes > 1 else (jnp.int32(0), tile)
        box = matrix, pl.ds(step * plan.blocks, plan.blocks), pl.ds(block, 1)
        copies = [
            (self.array.at[*box, pl.ds(4 * i + piece * squares, squares)], stage[0].at[i])
            for i in range(self.planes)
        ]
        for lines_smem in stage[1:]:
            lines = pl.ds(step * lines_smem.shape[0], lines_smem.shape[0])
            copies.append((self.scales.at[matrix, lines, pl.ds(tile * plan.width, plan.width)], lines_smem))
        return copies

    def operand(self, dtype: Any, plan: SkinnyPlan, stage: Sequence[Ref], slab: jax.Array) -> Operand:
        planes = [_slab(stage[0].at[i], slab) for i in range(self.planes)]
        integers = ldmatrix.integers(planes, dtype)
        if self.group is None:
            return Operand(integers)
        lines = pl.ds(slab * (K_CHUNK // self.group), K_CHUNK // self.group)
        return Operand(integers, ldmatrix.scales(stage[1].at[lines], plan.rows, self.group))


def of_rows(x: jax.Array, plan: SkinnyPlan) -> Row | AlongK:
    return Row.of(x) if x.shape[1] == 1 else AlongK.of(x, plan.rows)


def of_weights(stack: Matrix, plan: SkinnyPlan) -> AlongK | AlongN | Codes:
    if isinstance(stack, PackedInts):
        return Codes.of(stack)
    return AlongK.of(stack.array, plan.width) if stack.k_minor else AlongN(padded(stack.array, 8))
