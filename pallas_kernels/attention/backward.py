"""Attention's backward pass: dQ, dK and dV from one kernel and five GEMMs, the same to the bit every run.

A work tile is one block of keys and values, with dK and dV in registers. It visits the queries that see it,
from the last to the first, and the heads that share it. Each step recomputes Pᵀ from the log-sum-exp, and
adds a term to dQ in global memory. Neighbouring key blocks trail one another, so those terms come in order
and the queries are in L2. The kernels in `sm80/` and `sm90/` add the loads, the GEMMs and that sum.
"""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention import masks, softmax, tiles, work_order
from pallas_kernels.attention.backward_preprocess import Statistics
from pallas_kernels.attention.block_mask import BlockMask
from pallas_kernels.attention.masks import CausalWindow, RowMask
from pallas_kernels.attention.mods import BlockMods, Mods, first_of, for_kernel, keys_down
from pallas_kernels.attention.persistent import Visit, WorkInfo
from pallas_kernels.primitives.block_map import Index
from pallas_kernels.primitives.indexing import divide
from pallas_kernels.primitives.layouts import Ref


class BackwardConfig(NamedTuple):
    queries: int  # of one step
    keys: int  # of a work tile
    stages: int


class BackwardOptions(NamedTuple):
    mask: CausalWindow
    config: BackwardConfig
    scale: float
    mods: Mods


class BackwardInputs(NamedTuple):
    q: Ref
    k: Ref
    v: Ref
    dout: Ref
    stats: Ref
    ids: Ref | None = None
    operands: Sequence[Ref] = ()


class QueryBlock(NamedTuple):
    """A block of queries, where it lies, and its number among those of all heads."""

    visit: Visit
    coords: tiles.Coords
    tile: jax.Array


def statistic(stats_smem: Ref, i: int) -> jax.Array:
    """Row `i` of a step's `Statistics.rows`."""
    return plgpu.load(stats_smem.at[i], layout=tiles.COLUMNS, optimized=False)


def in_columns(values: jax.Array, like: jax.Array) -> jax.Array:
    return lax.broadcast_in_dim(values, like.shape, (1,))


@dataclasses.dataclass(frozen=True)
class BackwardKernel(abc.ABC):
    """What the warps of one thread block share. The first fields are the `BackwardOptions`."""

    mask: CausalWindow
    config: BackwardConfig
    scale: float
    mods: Mods
    lists: Ref | None
    gmem: BackwardInputs
    gradients: Any

    @staticmethod
    @abc.abstractmethod
    def config_for(width: int, mods: Mods) -> BackwardConfig: ...

    @classmethod
    @abc.abstractmethod
    def launch(
        cls,
        options: BackwardOptions,
        inputs: BackwardInputs,
        statistics: Statistics,
        work: Any,
        out_types: Any,
    ) -> Sequence[jax.Array]:
        """The three gradients, given the arrays of a `WorkList`."""

    @property
    def _group(self) -> int:
        return self.gmem.q.shape[2] // self.gmem.k.shape[2]

    def _steps(self, work: WorkInfo) -> jax.Array:
        return jnp.where(work.is_valid, (work.stop - work.start) * self._group, 0)

    def _step(self, work: WorkInfo, i: jax.Array) -> QueryBlock:
        back, in_group = divide(i, self._group)
        visit, head = work.visit(self.lists, back), work.head * self._group + in_group
        blocks = pl.cdiv(self.mask.queries, self.config.queries)
        tile = (work.batch * self.gmem.q.shape[2] + head) * blocks + visit.block
        return QueryBlock(visit, (work.batch, visit.block * self.config.queries, head), tile)

    @property
    def _dropout_scale(self) -> float:
        """The factor by which dropout scales what it keeps."""
        return 1 / (1 - self.mods.dropout)

    def _mods_at(self, coords: tiles.Coords, key: jax.Array, shape: tuple[int, int]) -> BlockMods:
        """For a part of a step's scores, which is `[keys, queries]` of that `shape`."""
        (batch, queries, heads, _), keys, (step, block, _) = self.gmem.q.shape, self.mask.keys, self.config
        firsts = first_of(coords[1], queries, step, shape[1]), first_of(key, keys, block, shape[0])
        indices = Index(coords[0], batch), Index(coords[2], heads), *firsts
        return BlockMods(self.mods, self.gmem.operands, queries, keys, keys_down, indices)

    def _masked(
        self, step: QueryBlock, here: BlockMods, mask: RowMask, slot: Any, fill: float, scores: jax.Array
    ) -> jax.Array:
        # Past the last query, q and dout are 0. That is harmless, unless a score function gives NaN.
        edges = not self.mods.is_linear and self.mask.queries % self.config.queries > 0
        overhangs = edges and step.coords[1] + scores.shape[1] > self.mask.queries

        def apply_mask(scores: jax.Array) -> jax.Array:
            return mask.apply(step.coords[1], slot, fill, here.masked(fill, scores, edges=edges))

        return lax.cond(step.visit.needs_mask | overhangs, apply_mask, lambda x: x, scores)

    def _through_mods(
        self, here: BlockMods, masked: Any, stats_smem: Ref, scores: jax.Array, dp: Callable[[], jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        """P and dS under any `mods`. `masked` takes a fill and scores. dS still lacks the scale."""

        def column(i: int) -> jax.Array:
            return in_columns(statistic(stats_smem, i), scores)

        scores *= self.scale
        p = softmax.recompute(masked(-jnp.inf, here.modified(scores)), column(0), column(1))
        ds = p * (here.dropped(dp()) * self._dropout_scale - column(2))
        return here.dropped(p), here.pulled_back(scores, p, ds)


def backward(
    kernel: type[BackwardKernel],
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    dout: jax.Array,
    statistics: Statistics,
    segment_ids: jax.Array | None = None,
    kv_lengths: jax.Array | None = None,
    *,
    scale: float,
    is_causal: bool,
    window: int | None = None,
    mods: Mods = Mods(),
    operands: Sequence[jax.Array] = (),
    blocks: BlockMask | None = None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The gradients of `q`, `k` and `v`, from `forward`'s arguments and `preprocess`. All must be finite."""
    (batch, _, heads, _), width = q.shape, tiles.width_for(q, v)
    config, mask = kernel.config_for(width, mods), CausalWindow.of(q, k, kv_lengths, is_causal, window)
    queries, keys, _ = config
    # Where few key heads would leave SMs idle, each copy of one serves a part of its query heads.
    copies = work_order.key_copies(mask, queries, keys, batch, heads, k.shape[2])
    dkv_dtype = jnp.float32 if copies > 1 else k.dtype
    k, v = (jnp.repeat(x, copies, 2) if copies > 1 else x for x in (k, v))
    ids = None if segment_ids is None else masks.padded_ids(segment_ids, max(queries, keys))
    work_list = work_order.for_backward(
        mask, queries, keys, batch, heads, k.shape[2], kv_lengths, ids, blocks
    )
    out_types = [*map(jax.ShapeDtypeStruct, (q.shape, k.shape, v.shape), (q.dtype, dkv_dtype, dkv_dtype))]
    options = BackwardOptions(mask, config, scale, mods)
    inputs = BackwardInputs(q, k, v, dout, statistics.rows, ids, for_kernel(operands))
    dq, dk, dv = kernel.launch(options, inputs, statistics, work_list.arrays(), out_types)
    if copies > 1:
        dk, dv = (x.reshape(*x.shape[:2], -1, copies, x.shape[3]).sum(3).astype(q.dtype) for x in (dk, dv))
    return dq, dk, dv
