"""Attention's forward pass on `mma.sync`. It is bound by the tensor cores and by shared memory's bandwidth.

A block is one warpgroup and takes one work tile. Each fragment of K and V that a warp loads serves its 16
rows of every row tile. V is copied during `Q·Kᵀ`, and the next K during the softmax and `P·V`. Two or more
blocks share an SM, so one's softmax overlaps another's GEMMs.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import target
from pallas_kernels.attention import persistent, softmax
from pallas_kernels.attention.forward import ForwardConfig, ForwardInputs, ForwardKernel, ForwardOptions
from pallas_kernels.attention.masks import RowMask
from pallas_kernels.attention.mods import Mods
from pallas_kernels.attention.persistent import WorkInfo
from pallas_kernels.attention.sm80 import tiles
from pallas_kernels.attention.tiles import Coords, width_for, zeros
from pallas_kernels.primitives import mma_tiles
from pallas_kernels.primitives.indexing import fori_loop
from pallas_kernels.primitives.layouts import SWIZZLE_COLUMNS, WGMMA_M
from pallas_kernels.primitives.mma_tiles import MmaTile

# By head size, for an SM with an A100's shared memory, and for one with less.
CONFIGS = {64: ForwardConfig(2, 64), 128: ForwardConfig(2, 64), 256: ForwardConfig(1, 64)}
SMALL_CONFIGS = CONFIGS | {128: ForwardConfig(1, 64)}


@dataclasses.dataclass(frozen=True)
class Sm80Forward(ForwardKernel):
    """Shared memory holds the row tiles, one above another, and one step's keys, values and segment ids."""

    @staticmethod
    def config_for(width: int, mods: Mods) -> ForwardConfig:
        """The large tiles leave no registers for a score function, a mask function or dropout."""
        is_large = target.current().smem_bytes >= target.A100.smem_bytes and mods == Mods()
        return (CONFIGS if is_large else SMALL_CONFIGS)[width]

    @classmethod
    def launch(cls, options: ForwardOptions, inputs: ForwardInputs, work: Any, out_types: Any) -> Any:
        config, (q, k, v, ids, *_) = options.config, inputs

        def body(gmem: ForwardInputs, work: Any, outputs: Any, smem: ForwardInputs) -> None:
            order, table, lists = work
            tile = persistent.work_of(lax.axis_index("block"), order, table, k.shape[2], reverse=True)
            cls(*options, lists, gmem, outputs, smem).run(tile)

        heights = config.row_tiles * WGMMA_M, config.keys, config.keys
        smem = ForwardInputs(*(mma_tiles.buffers((), rows, width_for(q, v), q.dtype) for rows in heights))
        smem = smem._replace(ids=None if ids is None else plgpu.SMEM((1, config.keys), jnp.int32))
        kernel = persistent.launch_blocks(body, 1, len(work[0]), [out_types], [smem], "attention")
        return kernel(inputs, work)[0]

    def _key_coords(self, work: WorkInfo, i: jax.Array) -> Coords:
        return work.batch, work.visit(self.lists, i).block * self.config.keys, work.head

    def _load_keys(self, work: WorkInfo, i: jax.Array) -> None:
        tiles.load(self.gmem.k, coords := self._key_coords(work, i), self.smem.k)
        if self.smem.ids is not None:
            tiles.load_ids(self.gmem.ids, coords, self.smem.ids.at[0])

    def run(self, work: WorkInfo) -> None:
        gmem, smem, count, steps = self.gmem, self.smem, self.config.row_tiles, work.stop - work.start
        places, are_own = zip(*(self._coords(work, i) for i in range(count)), strict=True)
        for i, coords in enumerate(places):
            tiles.load(gmem.q, coords, smem.q.at[:, pl.ds(i * WGMMA_M, WGMMA_M)])
        self._load_keys(work, jnp.int32(0))
        masks = [RowMask.at(self.mask.keys_of, work.length, gmem.ids, smem.ids, x) for x in places]
        masks = [mask._replace(hoists=False) for mask in masks]

        def step(i: jax.Array, carry: Any) -> Any:
            visit = work.visit(self.lists, i)
            mods = [self._mods_at(coords, visit) for coords in places]

            def apply_masks(scores: list[jax.Array]) -> list[jax.Array]:
                each = zip(mods, masks, scores, strict=True)
                return [self._masked(visit, here, mask, 0, x) for here, mask, x in each]

            tiles.wait_for_loads()  # K has landed, and every warp is done with V.
            tiles.load(gmem.v, self._key_coords(work, i), smem.v)
            scores = self._scaled(mma_tiles.multiply(MmaTile(smem.q, True), MmaTile(smem.k, True)))
            scores = [here.modified(x) for here, x in zip(mods, _row_tiles(scores), strict=True)]
            scores = lax.cond(visit.needs_mask, apply_masks, lambda x: x, scores)
            tiles.wait_for_loads()  # V has landed, and every warp is done with K and the ids.
            pl.when(i + 1 < steps)(lambda: self._load_keys(work, i + 1))

            update = functools.partial(softmax.update, factor=self._factor, dtype=smem.v.dtype)
            each = zip(scores, *carry, strict=True)
            ps, accs, states = zip(*(update(x, acc=acc, state=state) for x, acc, state in each), strict=True)
            p = jnp.concatenate([here.dropped(p) for here, p in zip(mods, ps, strict=True)])
            return _row_tiles(mma_tiles.multiply(p, MmaTile(smem.v, False), jnp.concatenate(accs))), [*states]

        start = [zeros(WGMMA_M, smem.v.shape[0] * SWIZZLE_COLUMNS)] * count, [softmax.empty(WGMMA_M)] * count
        accs, states = fori_loop(0, steps, step, start)
        for acc, state, coords, is_own in zip(accs, states, places, are_own, strict=True):
            factors = self._finalize(state, coords, is_own)
            pl.when(is_own)(functools.partial(self._store, acc, factors, coords))

    def _store(self, acc: jax.Array, factors: jax.Array, coords: Coords) -> None:
        tiles.store(self._output(acc, factors, coords), self.outputs.out, coords)


def _row_tiles(x: jax.Array) -> list[jax.Array]:
    return [x[i : i + WGMMA_M] for i in range(0, len(x), WGMMA_M)]
