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

from pallas_kernels.gemm.protocols import Epilogue
from pallas_kernels.gemm.tile_config import OUT_ROWS, Problem, TileConfig, tma_takes
from pallas_kernels.gemm.tile_scheduler import WorkTile
from pallas_kernels.primitives import layouts, masked, smem_tiles, tma, wgmma
from pallas_kernels.primitives.layouts import Ref


@dataclasses.dataclass(frozen=True)
class Store(Epilogue):
    """Writes `[batch · splits, m, n]`: the result in `dtype`, or each split's partial sum in float32.

    Attributes:
      factors: nothing, `[batch, m]` for the rows, or that and `[batch, n]`, each padded to `whole_tiles`.
      into: a float32 ref `[batch, m, n]` that an unsplit result is added to instead. TMA must take it.
    """

    dtype: DTypeLike
    tiling: TileConfig
    factors: Sequence[jax.Array] = ()
    into: Ref | None = None

    @property
    def arrays(self) -> Any:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.factors, self.into

    @property
    def _written(self) -> DTypeLike:
        return self.dtype if self.tiling.splits == 1 else jnp.float32

    def out_type(self, problem: Problem) -> jax.ShapeDtypeStruct | None:
        if self.into is not None:
            return None
        return jax.ShapeDtypeStruct((problem.batch * self.tiling.splits, problem.m, problem.n), self._written)

    def scratch_type(self) -> Any:
        shape = (
            self.tiling.consumers,
            self.tiling.out_slots,
            OUT_ROWS,
            wgmma.panel_width(self._written),
        )
        return plgpu.SMEM(shape, self._written, transforms=wgmma.SWIZZLED)

    def begin(self, gmem: Any, work: WorkTile, member: jax.Array) -> Any:
        """The columns' factors take too many registers to hold through a tile, so they stay a ref."""
        rows, block = self.tiling.accumulator[0], work.m * self.tiling.consumers + member
        return [vector(_of_batch(ref, work), block * rows, rows, 0) for ref in gmem[0][:1]], gmem[0][1:]

    def pieces(self, begun: Any, acc: jax.Array, work: WorkTile, member: jax.Array) -> list[jax.Array]:
        """The accumulator cut into panels, along its rows first."""
        by_row, columns_gmem = begun
        width = self.tiling.n
        by_column = [vector(_of_batch(ref, work), work.n * width, width, 1) for ref in columns_gmem]
        for axis, factors in enumerate(by_row + by_column):
            acc *= lax.broadcast_in_dim(factors, acc.shape, (axis,))
        return [acc[window].astype(self._written) for _, window in self._panels()]

    def store(
        self, gmem: Any, out_gmem: Ref, smem: Ref, work: WorkTile, member: jax.Array, i: int, piece: jax.Array
    ) -> None:
        (down, across), _ = self._panels()[i]
        rows, columns = (
            size // part for size, part in zip(self.tiling.accumulator, piece.shape, strict=True)
        )
        at = ((work.m * self.tiling.consumers + member) * rows + down, work.n * columns + across)
        matrix = work.batch * self.tiling.splits + work.split
        if self.into is not None:
            return store_panel(gmem[1], smem.at[member], matrix, at, i, piece, add=True)
        if piece.shape != smem.shape[2:]:  # Narrower than a panel, and too little output to be worth staging.
            return masked.store(out_gmem.at[matrix], at, piece, plgpu.Layout.WGMMA)
        return store_panel(out_gmem, smem.at[member], matrix, at, i, piece)

    def _panels(self) -> list[tuple[tuple[int, int], tuple[slice, slice]]]:
        rows, columns = self.tiling.accumulator
        width = min(columns, wgmma.panel_width(self._written))
        return [
            ((i, j), (slice(i * OUT_ROWS, (i + 1) * OUT_ROWS), slice(j * width, (j + 1) * width)))
            for i, j in itertools.product(range(rows // OUT_ROWS), range(columns // width))
        ]

    def total(self, out: jax.Array) -> jax.Array:
        """The result `[batch, m, n]`, with the splits added in order."""
        partials = out.reshape(-1, self.tiling.splits, *out.shape[1:])
        return sum((partials[:, i] for i in range(1, self.tiling.splits)), partials[:, 0]).astype(self.dtype)


def whole_tiles(vectors: jax.Array) -> jax.Array:
    """Pads the last axis, so that any tile of a cluster can read its share with no mask."""
    return jnp.pad(vectors, [(0, 0)] * (vectors.ndim - 1) + [(0, 512 + -vectors.shape[-1] % 8)])


def _of_batch(gmem: Ref, work: WorkTile) -> Ref:
    return gmem.at[work.batch if gmem.shape[0] > 1 else 0]


def vector(gmem: Ref, start: jax.Array, size: int, axis: int) -> jax.Array:
    """Part of a vector, laid out along one `axis` of an accumulator, to be broadcast along the other."""
    window = gmem.at[pl.ds(start, size)]
    return plgpu.load(window, layout=plgpu.Layout.WGMMA.reduce(1 - axis), optimized=False)


def stage_panel(slots_smem: Ref, i: int, panel: jax.Array, *, transposed: bool = False) -> Ref:
    """Puts the panel number `i` of a run in one of a consumer's slots, ready for one copy out."""
    slots = slots_smem.shape[0]
    if i == 0 or i >= slots:  # The slot's last contents must have been read. This also aligns the warps.
        plgpu.wait_smem_to_gmem(slots - 1 if i else 0, wait_read_only=True)
    (smem_tiles.write_transposed if transposed else smem_tiles.write)(slots_smem.at[i % slots], panel)
    plgpu.commit_smem()  # TMA, or another warp, reads it next.
    return slots_smem.at[i % slots]


def store_panel(
    out_gmem: Ref,
    slots_smem: Ref,
    matrix: jax.Array,
    at: tuple[jax.Array, jax.Array],
    i: int,
    panel: jax.Array,
    *,
    add: bool = False,
    transposed: bool = False,
) -> None:
    """Stores a tile's panel number `i` as block `at` of a matrix, or with `add`, adds it to that block."""
    panel_smem, width = stage_panel(slots_smem, i, panel, transposed=transposed), panel.shape[1]
    if tma_takes(out_gmem):
        return tma.store(panel_smem, out_gmem, matrix, at, add=add)
    # Rows that TMA refuses go back through registers, a warp to a row, so that the stores coalesce.
    layout = layouts.row_layout(32, 2 if width == 64 and out_gmem.shape[-1] % 2 == 0 else 1)
    return masked.store(
        out_gmem.at[matrix], at, plgpu.load(panel_smem, layout=layout, optimized=False), layout
    )
