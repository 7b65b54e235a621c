"""Each kernel's work tiles and their order. Without `segment_ids` or `kv_lengths` they are constants."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import target
from pallas_kernels.attention import masks
from pallas_kernels.attention.masks import BlockRanges, CausalWindow, Integers, namespace
from pallas_kernels.primitives.layouts import WGMMA_M

LENGTH_CLASSES = 16  # the buckets into which tiles are sorted by cost
SHORT = 0.26  # A tile is short up to this fraction of the longest.
MARGIN = 1.5  # A tile starts at least this many times its cost before the end.
LAG = 2  # the steps by which a key block should trail the one before, whose term of dQ comes first
COPY_STEPS = 4  # what a copy of the keys and values costs, with the sum of its gradients
DOCUMENT = 512  # a guess at the length of a segment


class WorkList(NamedTuple):
    """`table` is `[batch or 1, blocks, fields]`, with the fields of a `WorkInfo` from `length` on."""

    order: np.ndarray
    table: Integers
    masks_later_steps: bool = True  # or else only a tile's first step ever needs a mask

    def arrays(self) -> tuple[jax.Array, jax.Array]:
        return jnp.asarray(self.order), jnp.asarray(self.table)


def _table(*fields: Integers) -> Integers:
    xp = namespace(*fields)
    return xp.stack(xp.broadcast_arrays(*fields), axis=-1).astype(np.int32)


def _in_order(costs: np.ndarray, heads: int, raster_width: int) -> np.ndarray:
    """The tiles as `head · blocks + block`, given what each block costs. A head's blocks stay in order.

    Heads go `raster_width` at a time, so that the running tiles share their columns in L2. But so that all
    SMs finish together, long tiles are brought forward, and the shortest are kept for last.
    """
    head, block = np.divmod(np.arange(heads * len(costs)), len(costs))
    tiles = np.lexsort((head, block, head // raster_width))
    block, num_sms, bucket = block[tiles], target.current().num_sms, costs.max() / LENGTH_CLASSES
    # Neighbours of much the same length move together, and no block counts as shorter than a later one.
    length = np.ceil(np.maximum.accumulate(costs[::-1])[::-1] / bucket)[block] * bucket
    is_short, end = length <= SHORT * costs.max(), costs.sum() * heads / num_sms
    start = np.minimum(np.cumsum(costs[block] * ~is_short) / num_sms, end - MARGIN * length)
    return tiles[np.argsort(np.where(is_short, 2 * end - length, start), kind="stable")].astype(np.int32)


def _key_ranges(
    mask: CausalWindow, query_tiles: np.ndarray, size: int, length: Integers, ids: jax.Array | None
) -> BlockRanges:
    """The key blocks of each tile, whose consumers hold `query_tiles`. Each has at least one."""
    top = query_tiles[None, :, 0] * WGMMA_M
    bottom = np.minimum(query_tiles[None, :, -1] * WGMMA_M + WGMMA_M, mask.queries) - 1
    ranges = masks.block_ranges(mask.keys_of(top, length), mask.keys_of(bottom, length), size, mask.keys)
    if ids is not None:
        rows = ids.reshape(len(ids), -1, WGMMA_M)[:, query_tiles].reshape(len(ids), len(query_tiles), -1)
        ranges = masks.within_segments(ranges, rows, ids.reshape(len(ids), -1, size))
    xp = namespace(*ranges)
    stop = xp.maximum(ranges.stop, 1)
    return ranges._replace(start=xp.minimum(ranges.start, stop - 1), stop=stop)


def for_forward(
    mask: CausalWindow,
    consumers: int,
    keys: int,
    batch: int,
    heads: int,
    kv_heads: int,
    kv_lengths: jax.Array | None,
    ids: jax.Array | None,
) -> WorkList:
    """For steps of `keys` keys. The order counts blocks from the last, which a causal mask makes longest."""
    row_tiles = pl.cdiv(mask.queries, WGMMA_M) * heads // kv_heads
    held = np.minimum(np.arange(row_tiles + -row_tiles % consumers), row_tiles - 1).reshape(-1, consumers)
    length = mask.keys if kv_lengths is None else kv_lengths[:, None]
    query_tiles = held // (heads // kv_heads)
    ranges = _key_ranges(mask, query_tiles, keys, length, ids)
    widest = _key_ranges(mask, query_tiles, keys, mask.keys, None)
    order = _in_order((widest.stop - widest.start)[0, ::-1] + 0.5, batch * kv_heads, raster_width=1)
    is_full = (widest.full_start <= widest.start) & (widest.full_stop >= widest.stop - 1)
    masks_later_steps = ids is not None or kv_lengths is not None or not is_full.all()
    return WorkList(order, _table(length, *ranges), masks_later_steps)


def _running_max(x: Integers) -> Integers:
    return lax.cummax(x, axis=1) if isinstance(x, jax.Array) else np.maximum.accumulate(x, axis=1)


def _query_ranges(
    mask: CausalWindow, queries: int, keys: int, length: Integers, ids: jax.Array | None
) -> tuple[BlockRanges, Integers, Integers]:
    """The query blocks of each key block, with the previous one's stop and the next one's start.

    The ranges are widened until they cover every query block and neither end ever moves back. The key blocks
    that visit a query block are then adjacent, and the neighbours' ends show which is first and last.
    """
    top, count = np.arange(0, mask.keys, keys)[None], pl.cdiv(mask.queries, queries)
    bounds = mask.queries_of(top, length), mask.queries_of(top + keys - 1, length)
    ranges = masks.block_ranges(*bounds, queries, mask.queries)
    ranges = ranges._replace(full_stop=ranges.full_stop * (top + keys <= length))
    if ids is not None:
        blocks = (ids.reshape(len(ids), -1, size)[:, :n] for size, n in ((keys, top.size), (queries, count)))
        ranges = masks.within_segments(ranges, *blocks)
    xp = namespace(*ranges)
    start = -_running_max(-xp.minimum(ranges.start, count - 1)[:, ::-1])[:, ::-1] * (top > 0)
    next_start = xp.pad(start[:, 1:], ((0, 0), (0, 1)), constant_values=count)
    stop = _running_max(xp.maximum(ranges.stop, xp.maximum(next_start, start + 1)))
    return ranges._replace(start=start, stop=stop), xp.pad(stop[:, :-1], ((0, 0), (1, 0))), next_start


def key_copies(mask: CausalWindow, queries: int, keys: int, batch: int, heads: int, kv_heads: int) -> int:
    """Into how many parts to split the heads that share a key head, so that no tile outlasts the rest."""
    ranges, group = _query_ranges(mask, queries, keys, mask.keys, None)[0], heads // kv_heads
    blocks = ranges.stop - ranges.start
    even = blocks.sum() * batch * heads / target.current().num_sms

    def steps(copies: int) -> float:
        return max(blocks.max() * group // copies, even) + COPY_STEPS * copies

    best = min((copies for copies in range(1, group + 1) if group % copies == 0), key=steps)
    return best if steps(best) < 0.8 * steps(1) else 1


def for_backward(
    mask: CausalWindow,
    queries: int,
    keys: int,
    batch: int,
    heads: int,
    kv_heads: int,
    kv_lengths: jax.Array | None,
    ids: jax.Array | None,
) -> WorkList:
    """For work tiles of `keys` keys, and steps of `queries` queries."""
    length = mask.keys if kv_lengths is None else kv_lengths[:, None]
    ranges, *neighbours = _query_ranges(mask, queries, keys, length, ids)
    widest, *_ = _query_ranges(mask, queries, keys, mask.keys, None)
    costs = (widest.stop - widest.start)[0] * (heads // kv_heads) + 1.0
    typical = costs.mean() if ids is None else min(costs.mean(), DOCUMENT / queries * heads / kv_heads)
    # Every SM starts a tile in the time of a typical one, so this many start during `LAG` steps.
    raster_width = max(round(LAG * target.current().num_sms / typical), 1)
    return WorkList(_in_order(costs, batch * kv_heads, raster_width), _table(length, *ranges, *neighbours))
