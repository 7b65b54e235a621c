"""What a skinny GEMM computes, whichever kernel runs it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.formulas import int_packing
from pallas_kernels.formulas.int_packing import PackedInts
from pallas_kernels.gemm.dense.matmul import Operand
from pallas_kernels.gemm.skinny.heuristics import SkinnyPlan, SkinnyShape
from pallas_kernels.gemm.skinny.tiled_heuristics import TiledPlan
from pallas_kernels.primitives import masked, mma_sync, polling
from pallas_kernels.primitives.layouts import Layout, Ref

type Matrix = Operand | PackedInts
type Store = Callable[..., None]  # takes the output's refs, and then float32 tiles
type SkinnyEpilogue = Callable[[SkinnyTile, Any], Store]
type WeightTiles = Callable[[SkinnyTile], Sequence[jax.Array]] | None


class WeightChunk(NamedTuple):
    """A K chunk of a tile's weights in registers, as `mma_sync.multiply` takes them."""

    values: jax.Array
    scales: Sequence[jax.Array] = ()


class SkinnyTile(NamedTuple):
    """Output tile `(m, n)` of GEMM number `batch`, which is `plan.rows` by `plan.width`."""

    plan: SkinnyPlan | TiledPlan
    batch: jax.Array
    n: jax.Array
    m: jax.Array | int = 0

    def load(self, ref: Ref, n: jax.Array | int) -> jax.Array:
        """Tile number `n` of `ref`. A single row or column is broadcast."""
        shape = self.plan.rows, self.plan.width
        return polling.load(ref, (self.m, n), shape, self.plan.layout, broadcast=True)

    def store(self, ref: Ref, n: jax.Array, y: jax.Array) -> None:
        masked.store(ref, (self.m, n), y.astype(ref.dtype), self.plan.layout)


@dataclasses.dataclass(frozen=True)
class SkinnyGemm:
    """16-bit `x[rows, k]` times `n` columns of each of `matrices`.

    Attributes:
      epilogue: `epilogue(tile, extras)` starts whatever loads it needs, before the K loop. The `Store` that
        it returns is given a tile for each matrix, in `plan.layout`.
      weight_tiles: maps an output tile to each matrix's tile number. By default they are the same.
      norm: `[k]`, by which `x` is multiplied. The rows' sums of squares before that follow as one more tile,
        since the rest of an RMS norm commutes with the GEMM.
      matrix_ids: for a batch of GEMMs, the matrix that each takes from stacks of them, and then the batch's
        size. An id past the last gives zeros. `x` then has a batch axis, which may be 1 for a shared `x`.
      prefetch: arrays to bring into L2 for the next kernel.
    """

    x: Any
    matrices: Sequence[Matrix]
    n: int
    out_type: Any
    epilogue: SkinnyEpilogue
    extras: Any = None
    weight_tiles: WeightTiles = None
    norm: Any = None
    matrix_ids: Any = None
    prefetch: Any = None

    @property
    def shape(self) -> SkinnyShape:
        """As if every matrix were like the largest."""
        (rows, k), batch = self.x.shape[-2:], 0 if self.matrix_ids is None else len(self.matrix_ids) - 1

        def like(w: Matrix) -> SkinnyShape:
            form = (w.codes.shape[-2], w.group, False) if isinstance(w, PackedInts) else (16, None, w.k_minor)
            return SkinnyShape(rows, k, self.n, *form, len(self.matrices), self.norm is not None, batch)

        return max(map(like, self.matrices), key=lambda shape: shape.weight_bytes)

    def tiles_of(self, tile: SkinnyTile) -> Sequence[jax.Array]:
        return self.weight_tiles(tile) if self.weight_tiles else [tile.n] * len(self.matrices)

    def zeros(self, plan: SkinnyPlan) -> list[jax.Array]:
        return [mma_sync.zeros(plan.rows, plan.width)] * self.shape.accumulators

    def accumulate(
        self, acc: Sequence[jax.Array], x: jax.Array, norm: Any, chunks: Sequence[WeightChunk], order: Layout
    ) -> list[jax.Array]:
        """Adds one K chunk to the accumulators. An `x` of one row is in `ONE_ROW`, and is `spread`."""
        squares, one_row = [], self.x.shape[-2] == 1
        rows, one_row = (mma_sync.spread, False) if len(x) == 1 else (lambda x: x, one_row)
        if norm is not None:
            squares = [acc[-1] + mma_sync.sum_of_squares(rows(x), acc[-1].shape[2], order)]
            x = (x * norm).astype(x.dtype)
        x = rows(x)
        pairs = zip(acc, chunks, strict=False)
        sums = [mma_sync.multiply(y, w.values, x, order, w.scales, one_row=one_row) for y, w in pairs]
        return sums + squares

    def begin_epilogue(self, tile: SkinnyTile, scales_gmem: Sequence[Ref | None], extras_gmem: Any) -> Store:
        """`epilogue`, preceded by the factors that a quantised matrix's sums still lack."""
        factors = []
        for w, n, ref in zip(self.matrices, self.tiles_of(tile), scales_gmem, strict=True):
            quantized = isinstance(w, PackedInts)
            by_column = [tile.load(ref, n)] if quantized and w.group is None else []
            factors.append([1 / int_packing.unit(self.x.dtype), *by_column] if quantized else [])
        store = self.epilogue(tile, extras_gmem)

        def scale_and_store(out_gmem: Any, *sums: jax.Array) -> None:
            pairs = zip([*factors, []], sums, strict=False)
            store(out_gmem, *(functools.reduce(jnp.multiply, each, y) for each, y in pairs))

        return scale_and_store
