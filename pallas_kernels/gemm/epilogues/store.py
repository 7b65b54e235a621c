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
from pallas_kernels.primitives import layouts, masked, smem_tiles, tma, wgmma
from pallas_kernels.primitives.indexed import OUT_OF_RANGE, Strips
from pallas_kernels.primitives.layouts import WARP_SIZE, WGMMA_M, Ref


@dataclasses.dataclass(frozen=True)
class StoreEpilogue(Epilogue):
    """Writes `[batch · k_splits, m, n]`: the result in `dtype`, or partial sums in `partial_dtype`.

    Attributes:
      factors: nothing, `[batch, m]` for the rows, or that and `[batch, n]`, each through `pad_to_tiles`.
      into: a float32 ref `[batch, m, n]` that an unsplit result is added to instead. TMA must take it.
    """

    dtype: DTypeLike
    factors: Sequence[jax.Array] = ()
    into: Ref | None = None
    partial_dtype: DTypeLike = jnp.float32

    @property
    def arrays(self) -> Any:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.factors, self.into

    def _written(self, config: TileConfig) -> DTypeLike:
        return self.dtype if config.k_splits == 1 else self.partial_dtype

    def out_type(self, problem: Problem, config: TileConfig) -> jax.ShapeDtypeStruct | None:
        shape = problem.batch * config.k_splits, problem.m, problem.n
        return jax.ShapeDtypeStruct(shape, self._written(config)) if self.into is None else None

    def scratch_type(self, config: TileConfig) -> Any:
        return slots_type(config, self._written(config))

    def preload(self, ctx: EpilogueContext) -> Any:
        """The rows' factors. The columns' would take too many registers to hold through a tile."""
        rows, block = ctx.config.accumulator[0], ctx.row_block
        return [load_vector(ref.at[ctx.work.matrix(ref)], block * rows, rows, 0) for ref in ctx.gmem[0][:1]]

    def fragments(self, ctx: EpilogueContext, acc: jax.Array, preloaded: Any) -> list[jax.Array]:
        """The accumulator cut into subtiles, in row-major order."""
        n, work, dtype = ctx.config.n, ctx.work, self._written(ctx.config)
        by_column = [load_vector(ref.at[work.matrix(ref)], work.n * n, n, 1) for ref in ctx.gmem[0][1:]]
        for axis, factors in enumerate(preloaded + by_column):
            acc *= lax.broadcast_in_dim(factors, acc.shape, (axis,))
        width = min(n, wgmma.subtile_width(dtype))
        corners = itertools.product(range(0, len(acc), WGMMA_M), range(0, n, width))
        return [acc[i : i + WGMMA_M, j : j + width].astype(dtype) for i, j in corners]

    def store(self, ctx: EpilogueContext, i: int, fragment: jax.Array) -> None:
        rows, columns = (a // b for a, b in zip(ctx.config.accumulator, fragment.shape, strict=True))
        at = ctx.row_block * rows + i // columns, ctx.work.n * columns + i % columns
        matrix, add = ctx.work.batch * ctx.config.k_splits + ctx.work.split, self.into is not None
        if not add and fragment.shape != ctx.smem.shape[2:]:  # Too narrow to repay staging.
            return masked.store(ctx.out_gmem.at[matrix], at, fragment, plgpu.Layout.WGMMA)
        out_gmem = ctx.gmem[1] if add else ctx.out_gmem
        return send_subtile(stage_subtile(ctx.own_smem, i, fragment), out_gmem, matrix, at, add=add)

    def total(self, out: jax.Array, config: TileConfig) -> jax.Array:
        """The result `[batch, m, n]`, with the partial sums added in order in float32."""
        first, *rest = jnp.unstack(out.reshape(-1, config.k_splits, *out.shape[1:]), axis=1)
        return sum((x.astype(jnp.float32) for x in rest), first).astype(self.dtype)


def pad_to_tiles(vectors: jax.Array) -> jax.Array:
    """Pads the last axis, so that any tile of a cluster can read its share with no mask."""
    return jnp.pad(vectors, [(0, 0)] * (vectors.ndim - 1) + [(0, 512 + -vectors.shape[-1] % 8)])


def load_vector(gmem: Ref, start: jax.Array, size: int, axis: int) -> jax.Array:
    """Part of a vector, laid out along one `axis` of an accumulator, to be broadcast along the other."""
    window = gmem.at[pl.ds(start, size)]
    return plgpu.load(window, layout=plgpu.Layout.WGMMA.reduce(1 - axis), optimized=False)


def slots_type(config: TileConfig, dtype: DTypeLike) -> Any:
    """For each consumer, the subtiles of shared memory through which its output is staged."""
    shape = config.consumers, config.out_slots, WGMMA_M, wgmma.subtile_width(dtype)
    return plgpu.SMEM(shape, dtype, transforms=wgmma.SWIZZLED)


def stage_subtile(slots_smem: Ref, i: int, subtile: jax.Array, *, transposed: bool = False) -> Ref:
    """Puts a tile's subtile number `i` in one of a consumer's slots, ready for one copy out."""
    slots = slots_smem.shape[0]
    if i == 0 or i >= slots:  # The slot's last contents must have been read. This also syncs the warps.
        plgpu.wait_smem_to_gmem(slots - 1 if i else 0, wait_read_only=True)
    (smem_tiles.write_transposed if transposed else smem_tiles.write)(slots_smem.at[i % slots], subtile)
    plgpu.commit_smem()  # TMA, or another warp, reads it next.
    return slots_smem.at[i % slots]


def send_subtile(subtile_smem: Ref, out_gmem: Ref, matrix: Any, at: Any, *, add: bool = False) -> None:
    """Copies a staged subtile to block `at` of `out[matrix]`, or with `add`, adds it to that block."""
    if tma_takes(out_gmem):
        return tma.store(subtile_smem, out_gmem, matrix, at, add=add)
    # Rows that TMA refuses go back through registers, a warp to a row, so that the stores coalesce.
    in_pairs = subtile_smem.shape[1] == 64 and out_gmem.shape[-1] % 2 == 0
    layout = layouts.row_layout(WARP_SIZE, 2 if in_pairs else 1)
    rows = plgpu.load(subtile_smem, layout=layout, optimized=False)
    return masked.store(out_gmem.at[matrix], at, rows, layout)


def send_rows(subtile_smem: Ref, out_gmem: Ref, first: jax.Array, end: Any, column: jax.Array) -> None:
    """Copies a staged subtile to block `column` of the rows from `first` on, up to `end` if that is given."""
    width = subtile_smem.shape[1]

    def send() -> None:
        window = out_gmem.at[pl.ds(first, WGMMA_M), pl.ds(column * width, width)]
        plgpu.copy_smem_to_gmem(subtile_smem, window)

    def send_by_row() -> None:
        strips = Strips(out_gmem.shape[1], threads=8, vector=width // 8)
        rows = first + strips.iota(WGMMA_M)
        subtile = plgpu.load(subtile_smem, layout=strips.layout, optimized=False)
        strips.store(out_gmem, jnp.where(rows < end, rows, OUT_OF_RANGE), column, subtile)

    if end is None:
        return send()
    return lax.cond(first + WGMMA_M <= end, send, lambda: pl.when(first < end)(send_by_row))
