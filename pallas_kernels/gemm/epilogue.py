"""The plain epilogue: scale the accumulator if asked, round it, and store it."""

import dataclasses
import itertools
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
      arrays: None, or factors `[batch, m]` and `[batch, n]` for the rows and columns, padded to whole tiles.
    """

    dtype: DTypeLike
    splits: int
    arrays: tuple[jax.Array, jax.Array] | None = None

    @property
    def _written(self) -> DTypeLike:
        return self.dtype if self.splits == 1 else jnp.float32

    def out_type(self, problem: Problem, tiling: Tiling) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((problem.batch * self.splits, problem.m, problem.n), self._written)

    def scratch_type(self, tiling: Tiling) -> Any:
        shape = (tiling.consumers, tiling.out_slots, OUT_ROWS, tensor_core.panel_width(self._written))
        return plgpu.SMEM(shape, self._written, transforms=tensor_core.SWIZZLED)

    def store(self, gmem: Any, out_gmem: Ref, smem: Ref, acc: jax.Array, work: Work, row: jax.Array) -> None:
        """The accumulator leaves a panel at a time, so that one is on its way while the next is written."""
        slots, rows, width = smem.shape
        down, across = acc.shape[0] // rows, acc.shape[1] // width
        matrix = work.batch * self.splits + work.split
        for turn, (i, j) in enumerate(itertools.product(range(down), range(across))):
            at = (row * down + i, work.n * across + j)
            panel = acc[i * rows : (i + 1) * rows, j * width : (j + 1) * width]
            for axis, factors in enumerate(gmem or ()):
                panel *= _factors(factors, work.batch, at[axis], panel.shape, axis)
            if turn == 0 or turn >= slots:  # The slot must have been read; these also align the warps.
                plgpu.wait_smem_to_gmem(slots - 1 if turn else 0, wait_read_only=True)
            smem[turn % slots] = panel.astype(self._written)
            plgpu.commit_smem()  # TMA, or another warp, reads it next.
            _send(smem.at[turn % slots], out_gmem, matrix, at)

    def total(self, out: jax.Array) -> jax.Array:
        """The result `[batch, m, n]`, with the splits added in order."""
        partials = out.reshape(-1, self.splits, *out.shape[1:])
        return sum((partials[:, i] for i in range(1, self.splits)), partials[:, 0]).astype(self.dtype)


def _factors(gmem: Ref, batch: jax.Array, block: jax.Array, shape: tuple[int, ...], axis: int) -> jax.Array:
    window = gmem.at[batch if gmem.shape[0] > 1 else 0, pl.ds(block * shape[axis], shape[axis])]
    factors = plgpu.load(window, layout=plgpu.Layout.WGMMA.reduce(1 - axis), optimized=False)
    return lax.broadcast_in_dim(factors, shape, (axis,))


def _send(panel_smem: Ref, out_gmem: Ref, matrix: jax.Array, at: tuple[jax.Array, jax.Array]) -> None:
    rows, width = panel_smem.shape
    if tma_takes(out_gmem):
        window = out_gmem.at[matrix, pl.ds(at[0] * rows, rows), pl.ds(at[1] * width, width)]
        plgpu.copy_smem_to_gmem(panel_smem, window)
    else:
        # Rows that TMA refuses go back through registers, a warp to a row, so that the stores coalesce.
        layout = blocks.row_layout(32, 2 if width == 64 and out_gmem.shape[-1] % 2 == 0 else 1)
        blocks.store(out_gmem.at[matrix], at, plgpu.load(panel_smem, layout=layout, optimized=False), layout)
