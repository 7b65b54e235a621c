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

from pallas_kernels import blocks
from pallas_kernels.blocks import Ref
from pallas_kernels.gemm import tensor_core
from pallas_kernels.gemm.mainloop import Work
from pallas_kernels.gemm.tiling import OUT_ROWS, Problem, Tiling, tma_takes


@dataclasses.dataclass(frozen=True)
class Store:
    """Writes `[batch · splits, m, n]`: the result in `dtype`, or each split's partial sum in float32.

    Attributes:
      arrays: nothing, or factors `[batch, m]` and `[batch, n]` for rows and columns, padded to whole tiles.
    """

    dtype: DTypeLike
    tiling: Tiling
    arrays: Sequence[jax.Array] = ()

    @property
    def _written(self) -> DTypeLike:
        return self.dtype if self.tiling.splits == 1 else jnp.float32

    def out_type(self, problem: Problem) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((problem.batch * self.tiling.splits, problem.m, problem.n), self._written)

    def scratch_type(self) -> Any:
        shape = (
            self.tiling.consumers,
            self.tiling.out_slots,
            OUT_ROWS,
            tensor_core.panel_width(self._written),
        )
        return plgpu.SMEM(shape, self._written, transforms=tensor_core.SWIZZLED)

    def pieces(self, gmem: Any, acc: jax.Array, work: Work, member: jax.Array) -> list[jax.Array]:
        """The accumulator cut into panels, along its rows first."""
        for axis, factors in enumerate(gmem):
            start = (work.m * self.tiling.consumers + member, work.n)[axis]
            acc *= _factors(factors, work.batch, start, acc.shape, axis)
        return [acc[window].astype(self._written) for _, window in self._panels()]

    def store(
        self, out_gmem: Ref, smem: Ref, work: Work, member: jax.Array, i: int, piece: jax.Array
    ) -> None:
        (down, across), _ = self._panels()[i]
        rows, columns = (
            size // part for size, part in zip(self.tiling.accumulator, piece.shape, strict=True)
        )
        at = ((work.m * self.tiling.consumers + member) * rows + down, work.n * columns + across)
        matrix = work.batch * self.tiling.splits + work.split
        if piece.shape != smem.shape[2:]:  # Narrower than a panel, and too little output to be worth staging.
            return blocks.store(out_gmem.at[matrix], at, piece, plgpu.Layout.WGMMA)
        return store_panel(out_gmem, smem.at[member], matrix, at, i, piece)

    def _panels(self) -> list[tuple[tuple[int, int], tuple[slice, slice]]]:
        rows, columns = self.tiling.accumulator
        width = min(columns, tensor_core.panel_width(self._written))
        return [
            ((i, j), (slice(i * OUT_ROWS, (i + 1) * OUT_ROWS), slice(j * width, (j + 1) * width)))
            for i, j in itertools.product(range(rows // OUT_ROWS), range(columns // width))
        ]

    def total(self, out: jax.Array) -> jax.Array:
        """The result `[batch, m, n]`, with the splits added in order."""
        partials = out.reshape(-1, self.tiling.splits, *out.shape[1:])
        return sum((partials[:, i] for i in range(1, self.tiling.splits)), partials[:, 0]).astype(self.dtype)


def _factors(gmem: Ref, batch: jax.Array, block: jax.Array, shape: tuple[int, ...], axis: int) -> jax.Array:
    window = gmem.at[batch if gmem.shape[0] > 1 else 0, pl.ds(block * shape[axis], shape[axis])]
    factors = plgpu.load(window, layout=plgpu.Layout.WGMMA.reduce(1 - axis), optimized=False)
    return lax.broadcast_in_dim(factors, shape, (axis,))


def store_panel(
    out_gmem: Ref,
    slots_smem: Ref,
    matrix: jax.Array,
    at: tuple[jax.Array, jax.Array],
    i: int,
    panel: jax.Array,
) -> None:
    """Stores a tile's panel number `i` as block `at` of a matrix, through one of a consumer's slots."""
    slots = slots_smem.shape[0]
    if i == 0 or i >= slots:  # The slot's last contents must have been read. This also aligns the warps.
        plgpu.wait_smem_to_gmem(slots - 1 if i else 0, wait_read_only=True)
    slots_smem[i % slots] = panel
    plgpu.commit_smem()  # TMA, or another warp, reads it next.
    _send(slots_smem.at[i % slots], out_gmem, matrix, at)


def _send(panel_smem: Ref, out_gmem: Ref, matrix: jax.Array, at: tuple[jax.Array, jax.Array]) -> None:
    rows, width = panel_smem.shape
    if tma_takes(out_gmem):
        window = out_gmem.at[matrix, pl.ds(at[0] * rows, rows), pl.ds(at[1] * width, width)]
        plgpu.copy_smem_to_gmem(panel_smem, window)
    else:
        # Rows that TMA refuses go back through registers, a warp to a row, so that the stores coalesce.
        layout = blocks.row_layout(32, 2 if width == 64 and out_gmem.shape[-1] % 2 == 0 else 1)
        blocks.store(out_gmem.at[matrix], at, plgpu.load(panel_smem, layout=layout, optimized=False), layout)
