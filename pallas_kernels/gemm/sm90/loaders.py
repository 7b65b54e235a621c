"""Loaders of a dense operand's tiles into shared memory: by TMA, or through registers."""

import abc
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.gemm.protocols import Multiply
from pallas_kernels.gemm.tile_config import TileConfig
from pallas_kernels.gemm.tile_scheduler import CLUSTER_AXIS, WorkTile
from pallas_kernels.primitives import layouts, masked, wgmma
from pallas_kernels.primitives.layouts import Ref
from pallas_kernels.primitives.wgmma import Tile

type Side = Literal["m", "n"]


@dataclasses.dataclass(frozen=True)
class DenseLoader(abc.ABC):
    """An operand `[batch, extent, k]` if `k_minor`, else `[batch, k, extent]`. A batch of 1 is broadcast.

    A stage holds each of its split-float `terms`, of which a 16-bit operand has one, as swizzled subtiles.
    """

    side: Side
    k_minor: bool
    dtype: DTypeLike
    terms: int

    def subtiles(self, tiling: TileConfig) -> tuple[int, int, int]:
        """How many subtiles one term of a stage has, and their rows and columns."""
        extent, width = getattr(tiling, self.side), wgmma.subtile_width(self.dtype)
        return (1, extent, width) if self.k_minor else (extent // width, width, width)

    def _blocks(
        self, tiling: TileConfig, work: WorkTile, step: jax.Array
    ) -> Iterator[tuple[jax.Array, jax.Array]]:
        """Which block of the operand each subtile holds."""
        count, tile = self.subtiles(tiling)[0], getattr(work, self.side)
        return ((tile, step) if self.k_minor else (step, tile * count + i) for i in range(count))

    def stage_type(self, tiling: TileConfig) -> Any:
        shape = (tiling.stages, self.terms, *self.subtiles(tiling))
        return plgpu.SMEM(shape, self.dtype, transforms=wgmma.SWIZZLED)

    def tile(self, stage: Ref, term: int, share: jax.Array | int = 0, shares: int = 1) -> Tile:
        """One term of a stage, or one of its equal `shares` along the operand's extent."""
        axis = 2 if self.k_minor else 1
        size = stage.shape[axis] // shares
        return Tile(stage.at[(term, *[slice(None)] * (axis - 1), pl.ds(share * size, size))], self.k_minor)


def single_mma(a: DenseLoader, b: DenseLoader, tiling: TileConfig) -> Multiply:
    """The `Multiply` for two operands of one term each. Consumers divide the rows of `a`."""

    def multiply(acc: jax.Array, stages: Sequence[Ref], consumer_index: jax.Array) -> jax.Array:
        rows = a.tile(stages[0], 0, consumer_index, tiling.consumers)
        return wgmma.multiply(acc, (rows, b.tile(stages[1], 0)))

    return multiply


def _matrix(gmem: Ref, work: WorkTile) -> Any:
    return work.batch if gmem.shape[0] > 1 else 0


@dataclasses.dataclass(frozen=True)
class TmaLoader(DenseLoader):
    """Copies ready-made terms with TMA, which reads zeros past the edges. Rows must be 16-byte aligned."""

    arrays: Sequence[jax.Array]

    def arrivals(self, tiling: TileConfig) -> int:
        return self.terms * self.subtiles(tiling)[0]

    def window(self, gmem: Ref, tiling: TileConfig, work: WorkTile, i: jax.Array, j: jax.Array) -> Ref:
        """Block `(i, j)` of the operand, the size of a subtile."""
        _, rows, width = self.subtiles(tiling)
        return gmem.at[_matrix(gmem, work), pl.ds(i * rows, rows), pl.ds(j * width, width)]

    def fetch(
        self, gmem: Sequence[Ref], tiling: TileConfig, work: WorkTile, step: jax.Array
    ) -> Callable[[Ref, Ref], None]:
        # Blocks that lie side by side along the other dimension need the same tile, and each loads half.
        shared = tiling.cluster[self.side == "m"] > 1

        def fill(stage: Ref, barrier: Ref) -> None:
            for term, term_gmem in enumerate(gmem):
                for subtile, (i, j) in enumerate(self._blocks(tiling, work, step)):
                    plgpu.copy_gmem_to_smem(
                        self.window(term_gmem, tiling, work, i, j),
                        stage.at[term, subtile],
                        barrier,
                        collective_axes=CLUSTER_AXIS if shared else None,
                    )

        return fill


@dataclasses.dataclass(frozen=True)
class RegisterLoader(DenseLoader):
    """Reads the operand through registers, at any alignment, and `convert`s it to its terms on the way.

    It is slower than TMA but needs no pass beforehand, so it suits an operand that is read once or twice.
    """

    arrays: jax.Array
    convert: Callable[[jax.Array], Sequence[jax.Array]]

    def arrivals(self, tiling: TileConfig) -> int:
        return 1

    def fetch(
        self, gmem: Ref, tiling: TileConfig, work: WorkTile, step: jax.Array
    ) -> Callable[[Ref, Ref], None]:
        _, rows, width = self.subtiles(tiling)
        # Wide accesses where the rows are aligned; elsewhere neighbouring threads take neighbouring pairs.
        vector = 4 if gmem.shape[-1] % 4 == 0 else 2
        layout = layouts.row_layout(width // vector, vector)
        matrix = gmem.at[_matrix(gmem, work)]
        subtiles = [masked.load(matrix, at, (rows, width), layout) for at in self._blocks(tiling, work, step)]

        def fill(stage: Ref, barrier: Ref) -> None:
            for i, subtile in enumerate(subtiles):
                for term, value in enumerate(self.convert(subtile)):
                    stage[term, i] = value
            plgpu.commit_smem()  # Tensor cores read shared memory asynchronously, past plain stores.
            plgpu.barrier_arrive(barrier)

        return fill
