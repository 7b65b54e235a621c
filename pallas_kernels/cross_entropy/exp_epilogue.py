"""The product `x · tableᵀ`, whose epilogue exponentiates the logits so that they are never stored.

It is bound by the tensor cores, which wait for each tile's exponentials. A tile leaves its rows' sums and
largest logits, in which each row's label and the columns past the vocabulary take no part.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

from pallas_kernels import target
from pallas_kernels.gemm.dense.gemm import DenseGemm
from pallas_kernels.gemm.epilogues.elementwise import SUBTILE
from pallas_kernels.gemm.epilogues.store import Store, store_panel, vector, whole_tiles
from pallas_kernels.gemm.protocols import Epilogue
from pallas_kernels.gemm.sm90 import heuristics
from pallas_kernels.gemm.tile_config import Problem, TileConfig
from pallas_kernels.gemm.tile_scheduler import SwizzledScheduler, WorkTile
from pallas_kernels.primitives import ptx
from pallas_kernels.primitives.indexing import by_row
from pallas_kernels.primitives.layouts import Ref
from pallas_kernels.primitives.ptx import inline

LEAST = float(jnp.finfo(jnp.float32).min)


class Tiles(NamedTuple):
    """What the tiles leave.

    Attributes:
      sums, peaks: float32 `[tiles, rows]`, with the rows padded to whole tiles.
      powers: bfloat16 `[1, rows, vocab]`, with each row padded with zeros to whole panels.
    """

    sums: jax.Array
    peaks: jax.Array
    powers: jax.Array | None


def _any_in_warp(rows: jax.Array) -> jax.Array:
    """Whether any of a warp's rows is true. Warps may differ, so no barrier may depend on it."""
    if target.current().interpreted:
        return rows.any()

    @inline(
        arg_types=(plgpu.Layout.WGMMA.reduce(1),),
        return_type=plgpu.ShapeDtypeStruct((), jnp.dtype(bool), ptx.SCALAR),
    )
    def vote(_: Any, values: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        bit = ir.IntegerType.get_signless(1)
        own = arith.ori(*(llvm.bitcast(bit, register) for register in values.registers.flat))
        found = llvm.inline_asm(bit, [own], "vote.sync.any.pred $0, $1, -1;", "=b,b", has_side_effects=True)
        return mgpu.FragmentedArray.splat(found, (), is_signed=False)

    return vote(rows)


@dataclasses.dataclass(frozen=True)
class _Exponentiate(Epilogue):
    """`arrays` are the labels, the shifts, and `Tiles` of refs. With no shifts, a tile's are its peaks."""

    tiling: TileConfig
    vocab: int
    arrays: tuple[jax.Array, jax.Array | None, Tiles]

    def out_type(self, problem: Problem) -> None:
        return None

    def scratch_type(self) -> Any:
        return Store(jnp.bfloat16, self.tiling).scratch_type()

    def _block(self, work: WorkTile, member: jax.Array) -> jax.Array:
        return work.m * self.tiling.consumers + member

    def begin(self, gmem: Any, work: WorkTile, member: jax.Array) -> Any:
        return jax.tree.map(
            lambda ref: vector(ref, self._block(work, member) * SUBTILE, SUBTILE, 0), gmem[:2]
        )

    def _masked(self, logits: jax.Array, labels: jax.Array, work: WorkTile) -> jax.Array:
        """Masking costs as much as all the rest, and most warps have nothing to mask in most tiles."""
        width = self.tiling.n
        places, room = labels - work.n * width, self.vocab - work.n * width

        def mask(logits: jax.Array) -> jax.Array:
            columns = plgpu.broadcasted_iota(jnp.int32, logits.shape, 1, layout=plgpu.Layout.WGMMA)
            counts = (columns != by_row(places, logits)) & (columns < room)
            return jnp.where(counts, logits, jnp.float32("-inf"))

        needed = _any_in_warp((places >= 0) & (places < width)) | (room < width)
        return lax.cond(needed, mask, lambda logits: logits, logits)

    def pieces(self, begun: Any, acc: jax.Array, work: WorkTile, member: jax.Array) -> list[Any]:
        labels, shifts = begun
        logits = self._masked(acc, labels, work)
        peaks = jnp.maximum(logits.max(1), LEAST)
        powers = jnp.exp(logits - by_row(peaks if shifts is None else shifts, logits))
        statistics = powers.sum(1), peaks
        if shifts is None:
            return [(None, statistics)]
        panels = (powers[:, i : i + SUBTILE].astype(jnp.bfloat16) for i in range(0, self.tiling.n, SUBTILE))
        return [(panel, () if i else statistics) for i, panel in enumerate(panels)]

    def store(
        self, gmem: Any, out_gmem: None, smem: Ref, work: WorkTile, member: jax.Array, i: int, piece: Any
    ) -> None:
        (panel, statistics), block, tiles_gmem = piece, self._block(work, member), gmem[2]
        if panel is not None:
            at = block, work.n * (self.tiling.n // SUBTILE) + i
            store_panel(tiles_gmem.powers, smem.at[member], work.batch, at, i, panel)
        for ref, values in zip(tiles_gmem, statistics, strict=False):
            ref[work.n, pl.ds(block * SUBTILE, SUBTILE)] = values


@dataclasses.dataclass(frozen=True)
class _AllOrNone(SwizzledScheduler):
    """Every tile if `arrays[0]` is 1, and none if it is 0."""

    arrays: Any = None

    def count(self, gmem: Any) -> Any:
        return gmem[0] * self.most


@dataclasses.dataclass(frozen=True)
class Powers:
    """The kernel for the logits that are the first `vocab` columns of `product`."""

    product: DenseGemm
    vocab: int
    labels: jax.Array

    @property
    def _tiling(self) -> TileConfig:
        return self.product.plan(heuristics.Costs(piece=SUBTILE))

    def blank(self, *, with_powers: bool) -> Tiles:
        t, problem = self._tiling, self.product.problem
        *_, down, across = t.grid(problem)
        sums, peaks = (lax.empty((across, down * t.cluster[0] * t.m), jnp.float32) for _ in range(2))
        shape = (1, problem.m, problem.n + -problem.n % SUBTILE)
        return Tiles(sums, peaks, lax.empty(shape, jnp.bfloat16) if with_powers else None)

    def fill(self, tiles: Tiles, shifts: jax.Array | None, needed: jax.Array | bool = True) -> Tiles:
        """`tiles` overwritten for `exp(logits − shifts)`. Unless `needed`, the kernel ends at once."""
        t, refs = self._tiling, jax.tree.map(target.ref_to, tiles)
        epilogue = _Exponentiate(t, self.vocab, (*jax.tree.map(whole_tiles, (self.labels, shifts)), refs))
        schedule = _AllOrNone(self.product.problem, t, jnp.int32(needed)[None])
        self.product.run("loss_sums" if shifts is None else "loss_powers", t, epilogue, schedule)
        return jax.tree.map(target.value_of, refs)
