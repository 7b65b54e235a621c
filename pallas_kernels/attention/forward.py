"""Attention's forward pass, with an online softmax: the scores never leave the registers.

A row tile is 64 queries of one head. A work tile packs adjacent row tiles of the heads that share a key head,
heads first, so that they need nearly the same keys. It visits those from the last back. The kernels in
`sm80/` and `sm90/` add the loads and the GEMMs.
"""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.attention import masks, output_low_bits, softmax, tiles, work_order
from pallas_kernels.attention.block_mask import BlockMask
from pallas_kernels.attention.masks import CausalWindow, RowMask
from pallas_kernels.attention.mods import BlockMods, Mods, first_of, for_kernel, queries_down
from pallas_kernels.attention.persistent import Visit, WorkInfo
from pallas_kernels.attention.softmax import LOG2_E, MIN_SCALE, SoftmaxState
from pallas_kernels.primitives import masked
from pallas_kernels.primitives.block_map import Index
from pallas_kernels.primitives.indexing import divide
from pallas_kernels.primitives.layouts import WGMMA, WGMMA_M, Ref


class ForwardConfig(NamedTuple):
    row_tiles: int  # of a work tile
    keys: int  # of one step
    stages: int = 1
    query_stages: int = 1
    q_in_registers: bool = False


class ForwardOptions(NamedTuple):
    mask: CausalWindow
    config: ForwardConfig
    scale: float
    mods: Mods
    masks_later_steps: bool


class ForwardInputs(NamedTuple):
    q: Ref
    k: Ref
    v: Ref
    ids: Ref | None = None
    sinks: Ref | None = None
    operands: Sequence[Ref] = ()


class ForwardOutputs(NamedTuple):
    out: Ref
    stats: Ref
    low_bits: Ref | None


@dataclasses.dataclass(frozen=True)
class ForwardKernel(abc.ABC):
    """What the warps of one thread block share. The first fields are the `ForwardOptions`."""

    mask: CausalWindow
    config: ForwardConfig
    scale: float
    mods: Mods
    masks_later_steps: bool
    lists: Ref | None
    gmem: ForwardInputs
    outputs: ForwardOutputs
    smem: ForwardInputs

    @staticmethod
    @abc.abstractmethod
    def config_for(width: int, mods: Mods) -> ForwardConfig: ...

    @classmethod
    @abc.abstractmethod
    def launch(cls, options: ForwardOptions, inputs: ForwardInputs, work: Any, out_types: Any) -> Any:
        """The `ForwardOutputs`, given the arrays of a `WorkList`."""

    def _coords(self, work: WorkInfo, i: jax.Array | int) -> tuple[tiles.Coords, jax.Array]:
        """Where row tile `i` lies, and whether to store it: past the end, it repeats the last."""
        group = self.gmem.q.shape[2] // self.gmem.k.shape[2]
        row_tile = work.block * self.config.row_tiles + i
        row_tiles = pl.cdiv(self.mask.queries, WGMMA_M) * group
        tile, head = divide(jnp.minimum(row_tile, row_tiles - 1), group)
        return (work.batch, tile * WGMMA_M, work.head * group + head), work.is_valid & (row_tile < row_tiles)

    @property
    def _factor(self) -> float | None:
        """Only a scale that is positive, in float32 too, can wait until after the mask and the maximum."""
        return LOG2_E * self.scale if self.scale > MIN_SCALE and self.mods.score is None else None

    def _scaled(self, scores: jax.Array) -> jax.Array:
        return scores if self._factor else scores * self.scale

    def _mods_at(self, coords: tiles.Coords, visit: Visit) -> BlockMods:
        (batch, queries, heads, _), keys, step = self.gmem.q.shape, self.mask.keys, self.config.keys
        firsts = (
            first_of(coords[1], queries, WGMMA_M, WGMMA_M),
            first_of(visit.block * step, keys, step, step),
        )
        indices = Index(coords[0], batch), Index(coords[2], heads), *firsts
        return BlockMods(self.mods, self.gmem.operands, queries, keys, queries_down, indices)

    def _masked(
        self, visit: Visit, here: BlockMods, mask: RowMask, slot: Any, scores: jax.Array
    ) -> jax.Array:
        return mask.apply(visit.block * self.config.keys, slot, -jnp.inf, here.masked(-jnp.inf, scores))

    def _finalize(self, state: SoftmaxState, coords: tiles.Coords, is_own: jax.Array) -> jax.Array:
        """Stores a row tile's log-sum-exp, and gives the factors for its rows."""
        sink = None if self.gmem.sinks is None else self.gmem.sinks[coords[0], coords[2]]
        factors, *stats = softmax.finalize(state, self._factor, sink)

        @pl.when(is_own)
        def _() -> None:
            for i, term in enumerate(stats):
                self.outputs.stats[coords[0], coords[2], i, pl.ds(coords[1], WGMMA_M)] = term

        return factors * (1 / (1 - self.mods.dropout))

    def _output(self, acc: jax.Array, factors: jax.Array, coords: tiles.Coords) -> jax.Array:
        """A row tile's output in float32, whose low bits this stores."""
        out = softmax.scale_rows(acc, factors)
        if self.outputs.low_bits is not None:
            (batch, row, head), words = coords, output_low_bits.pack(out, self.outputs.out.dtype)
            masked.store(self.outputs.low_bits.at[batch, head], (divide(row, WGMMA_M)[0], 0), words, WGMMA)
        return out


def forward(
    kernel: type[ForwardKernel],
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    segment_ids: jax.Array | None = None,
    kv_lengths: jax.Array | None = None,
    *,
    scale: float,
    is_causal: bool,
    window: int | None = None,
    sinks: jax.Array | None = None,
    mods: Mods = Mods(),
    operands: Sequence[jax.Array] = (),
    blocks: BlockMask | None = None,
    residuals: bool = False,
) -> tuple[jax.Array, ...]:
    """The output, and the two terms of each query's log-sum-exp, as `[batch, heads, 2, queries]`.

    With `residuals`, the `output_low_bits` follow, as `[batch, heads, queries, words]`.

    The arrays are `[batch, seq, heads, dim]`, not empty, of one 16-bit dtype. Head sizes are multiples of 8
    up to 256. `kv_lengths` is int32 from 0 to the number of keys. Values that no query sees must be finite.
    `sinks` is `[batch, heads]`. A mask in `mods` must be the only one, and `blocks` its summary.
    """
    (batch, queries, heads, _), width = q.shape, tiles.width_for(q, v)
    config, mask = kernel.config_for(width, mods), CausalWindow.of(q, k, kv_lengths, is_causal, window)
    ids = None if segment_ids is None else masks.padded_ids(segment_ids, config.keys)
    work_list = work_order.for_forward(
        mask, config.row_tiles, config.keys, batch, heads, k.shape[2], kv_lengths, ids, blocks
    )
    words = (batch, heads, queries, width // output_low_bits.DIGITS)
    out_types = ForwardOutputs(
        jax.ShapeDtypeStruct((batch, queries, heads, v.shape[-1]), v.dtype),
        jax.ShapeDtypeStruct((batch, heads, 2, queries + -queries % WGMMA_M), jnp.float32),
        jax.ShapeDtypeStruct(words, output_low_bits.DTYPE) if residuals else None,
    )
    options = ForwardOptions(mask, config, scale, mods, work_list.masks_later_steps)
    inputs = ForwardInputs(q, k, v, ids, sinks, for_kernel(operands))
    out, stats, low_bits = kernel.launch(options, inputs, work_list.arrays(), out_types)
    return (out, stats[..., :queries], low_bits)[: 2 + residuals]
