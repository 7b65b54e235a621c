"""The plain epilogue: scale the accumulator if asked, round it, and store it."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.gemm.protocols import Epilogue, EpilogueContext
from pallas_kernels.gemm.tile_config import Problem, TileConfig, tma_takes
from pallas_kernels.gemm.tile_scheduler import WorkTile
from pallas_kernels.primitives import layouts, masked, smem_tiles, tma, wgmma
from pallas_kernels.primitives.layouts import WARP_SIZE, WGMMA_M, Ref


@dataclasses.dataclass(frozen=True)
class StoreEpilogue(Epilogue):
    """Writes `[batch · k_splits, m, n]`: the result in `dtype`, or partial sums in `partial_dtype`.

    Attributes:
      factors: nothing, `[batch, m]` for the rows, or that and `[batch, n]`, each through `pad_to_tiles`.
      into: a float32 ref `[batch, m, n]` that an unsplit result is added to instead. TMA must take it.
    """

    dtype: DTypeLike
    tiling: TileConfig
    factors: Sequence[jax.Array] = ()
    into: Ref | None = None
    partial_dtype: DTypeLike = jnp.float32

    @property
    def arrays(self) -> Any:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.factors, self.into

    @property
    def _written(self) -> DTypeLike:
        return self.dtype if self.tiling.k_splits == 1 else self.partial_dtype

    def out_type(self, problem: Problem) -> jax.ShapeDtypeStruct | None:
        shape = problem.batch * self.tiling.k_splits, problem.m, problem.n
        return jax.ShapeDtypeStruct(shape, self._written) if self.into is None else None

    def scratch_type(self) -> Any:
        return slots_type(self.tiling, self._written)

    def preload(self, ctx: EpilogueContext) -> Any:
        """The rows' factors. The columns' would take too many registers to hold through a tile."""
        rows, block = self.tiling.accumulator[0], ctx.row_block
        return [load_vector(_of_batch(ref, ctx.work), block * rows, rows, 0) for ref in ctx.gmem[0][:1]]

    def fragments(self, ctx: EpilogueContext, acc: jax.Array, preloaded: Any) -> list[jax.Array]:
        """The accumulator cut into subtiles, in row-major order."""
        width, work = self.tiling.n, ctx.work
        by_column = [load_vector(_of_batch(ref, work), work.n * width, width, 1) for ref in ctx.gmem[0][1:]]
        for axis, factors in enumerate(preloaded + by_column):
            acc *= lax.broadcast_in_dim(factors, acc.shape, (axis,))
        width = min(width, wgmma.subtile_width(self._written))
        corners = itertools.product(range(0, len(acc), WGMMA_M), range(0, self.tiling.n, width))
        return [acc[i : i + WGMMA_M, j : j + width].astype(self._written) for i, j in corners]

    def store(self, ctx: EpilogueContext, i: int, fragment: jax.Array) -> None:
        rows, columns = (a // b for a, b in zip(self.tiling.accumulator, fragment.shape, strict=True))
        at = ctx.row_block * rows + i // columns, ctx.work.n * columns + i % columns
        matrix, slots_smem = (
            ctx.work.batch * self.tiling.k_splits + ctx.work.split,
            ctx.smem.at[ctx.consumer_index],
        )
        if self.into is not None:
            return store_subtile(ctx.gmem[1], slots_smem, matrix, at, i, fragment, add=True)
        if fragment.shape != slots_smem.shape[1:]:  # Narrower than a subtile, and too small to repay staging.
            return masked.store(ctx.out_gmem.at[matrix], at, fragment, plgpu.Layout.WGMMA)
        return store_subtile(ctx.out_gmem, slots_smem, matrix, at, i, fragment)

    def total(self, out: jax.Array) -> jax.Array:
        """The result `[batch, m, n]`, with the partial sums added in order in float32."""
        first, *rest = jnp.unstack(out.reshape(-1, self.tiling.k_splits, *out.shape[1:]), axis=1)
        return sum((x.astype(jnp.float32) for x in rest), first).astype(self.dtype)


def pad_to_tiles(vectors: jax.Array) -> jax.Array:
    """Pads the last axis, so that any tile of a cluster can read its share with no mask."""
    return jnp.pad(vectors, [(0, 0)] * (vectors.ndim - 1) + [(0, 512 + -vectors.shape[-1] % 8)])


def _of_batch(gmem: Ref, work: WorkTile) -> Ref:
    return gmem.at[work.batch if gmem.shape[0] > 1 else 0]


def load_vector(gmem: Ref, start: jax.Array, size: int, axis: int) -> jax.Array:
    """Part of a vector, laid out along one `axis` of an accumulator, to be broadcast along the other."""
    window = gmem.at[pl.ds(start, size)]
    return plgpu.load(window, layout=plgpu.Layout.WGMMA.reduce(1 - axis), optimized=False)


def slots_type(tiling: TileConfig, dtype: DTypeLike) -> Any:
    """For each consumer, the subtiles of shared memory through which its output is staged."""
    shape = tiling.consumers, tiling.out_slots, WGMMA_M, wgmma.subtile_width(dtype)
    return plgpu.SMEM(shape, dtype, transforms=wgmma.SWIZZLED)


def stage_subtile(slots_smem: Ref, i: int, subtile: jax.Array, *, transposed: bool = False) -> Ref:
    """Puts a tile's subtile number `i` in one of a consumer's slots, ready for one copy out."""
    slots = slots_smem.shape[0]
    if i == 0 or i >= slots:  # The slot's last contents must have been read. This also syncs the warps.
        plgpu.wait_smem_to_gmem(slots - 1 if i else 0, wait_read_only=True)
    (smem_tiles.write_transposed if transposed else smem_tiles.write)(slots_smem.at[i % slots], subtile)
    plgpu.commit_smem()  # TMA, or another warp, reads it next.
    return slots_smem.at[i % slots]


def store_subtile(
    out_gmem: Ref,
    slots_smem: Ref,
    matrix: jax.Array,
    at: tuple[jax.Array, jax.Array],
    i: int,
    subtile: jax.Array,
    *,
    add: bool = False,
    transposed: bool = False,
) -> None:
    """Stores a tile's subtile number `i` as block `at` of a matrix, or with `add`, adds it to that block."""
    subtile_smem = stage_subtile(slots_smem, i, subtile, transposed=transposed)
    if tma_takes(out_gmem):
        return tma.store(subtile_smem, out_gmem, matrix, at, add=add)
    # Rows that TMA refuses go back through registers, a warp to a row, so that the stores coalesce.
    layout = layouts.row_layout(WARP_SIZE, 2 if subtile.shape[1] == 64 and out_gmem.shape[-1] % 2 == 0 else 1)
    rows = plgpu.load(subtile_smem, layout=layout, optimized=False)
    return masked.store(out_gmem.at[matrix], at, rows, layout)
