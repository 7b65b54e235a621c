"""Each kernel's work tiles and their order. They are constants unless a mask depends on an array."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import target
from pallas_kernels.attention import masks, persistent
from pallas_kernels.attention.block_mask import BlockMask, grouped
from pallas_kernels.attention.masks import BlockRanges, CausalWindow, Integers, namespace
from pallas_kernels.primitives.layouts import WGMMA_M

LENGTH_CLASSES = 16  # the buckets into which tiles are sorted by cost
SHORT = 0.26  # A tile is short up to this fraction of the longest.
MARGIN = 1.5  # A tile starts at least this many times its cost before the end.
LAG = 2  # the steps by which a key block should trail the one before, whose term of dQ comes first
COPY_STEPS = 4  # what a copy of the keys and values costs, with the sum of its gradients
DOCUMENT = 512  # a guess at the length of a segment


class WorkList(NamedTuple):
    """`table` is `[batch or 1, key heads or 1, blocks, fields]`, with those of a `WorkInfo` from `length` on.

    `lists` has the same first axes, and then each tile's visits.
    """

    order: Integers
    table: Integers
    lists: Integers | None = None
    masks_later_steps: bool = True  # or else only a tile's first step ever needs a mask

    def arrays(self) -> tuple[Any, ...]:
        return jax.tree.map(jnp.asarray, (self.order, self.table, self.lists))


def _table(*fields: Integers) -> Integers:
    xp = namespace(*fields)
    table = xp.stack(xp.broadcast_arrays(*fields), axis=-1).astype(np.int32)
    return table[:, None] if table.ndim == 3 else table


def _running_max(x: Integers) -> Integers:
    return lax.cummax(x, axis=x.ndim - 1) if isinstance(x, jax.Array) else np.maximum.accumulate(x, axis=-1)


def _indices(x: Integers) -> tuple[np.ndarray, ...]:
    return np.indices(x.shape, np.int32, sparse=True)


def _listed(some: Integers, full: Integers, keys: int, more: Integers = 0) -> tuple[Integers, ...]:
    """The table and the lists for tiles that visit the column blocks of `some`, and each one's mean count."""
    xp, count = namespace(some), some.sum(-1)
    entries = _indices(some)[3] << persistent.VISIT_BLOCK | ~full * (1 << persistent.VISIT_NEEDS_MASK) | more
    lists = xp.sort(xp.where(some, entries, np.iinfo(np.int32).max).astype(np.int32))
    return _table(keys, 0, count), lists, count.mean((0, 1))


def _in_order(costs: Integers, heads: int, raster_width: int) -> Integers:
    """The tiles as `head · blocks + block`, given what each block costs. A head's blocks stay in order.

    Heads go `raster_width` at a time, so that the running tiles share their columns in L2. But so that all
    SMs finish together, long tiles are brought forward, and the shortest are kept for last.
    """
    head, block = np.divmod(np.arange(heads * len(costs)), len(costs))
    tiles = np.lexsort((head, block, head // raster_width))
    block, num_sms, bucket = block[tiles], target.current().num_sms, costs.max() / LENGTH_CLASSES
    # Neighbours of much the same length move together, and no block counts as shorter than a later one.
    xp = namespace(costs)
    length = xp.ceil(_running_max(costs[::-1])[::-1] / bucket)[block] * bucket
    is_short, end = length <= SHORT * costs.max(), costs.sum() * heads / num_sms
    # XLA's running sum rounds in another order, and so might fall.
    start = xp.minimum(_running_max(xp.cumsum(costs[block] * ~is_short)) / num_sms, end - MARGIN * length)
    return xp.asarray(tiles, np.int32)[xp.argsort(xp.where(is_short, 2 * end - length, start), stable=True)]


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
    blocks: BlockMask | None = None,
) -> WorkList:
    """For steps of `keys` keys. The order counts blocks from the last, which a causal mask makes longest."""
    row_tiles = pl.cdiv(mask.queries, WGMMA_M) * heads // kv_heads
    held = np.minimum(np.arange(row_tiles + -row_tiles % consumers), row_tiles - 1).reshape(-1, consumers)
    length = mask.keys if kv_lengths is None else kv_lengths[:, None]
    query_tiles, in_group = np.divmod(held, heads // kv_heads)
    if blocks is not None:

        def of_tiles(x: Integers, reduction: str) -> Integers:
            x = grouped(x, 3, keys // WGMMA_M, reduction)
            x = x.reshape(len(x), min(x.shape[1], kv_heads), -1, *x.shape[2:])
            return getattr(x[:, :, in_group % x.shape[2], query_tiles], reduction)(3)

        some = of_tiles(blocks.some, "any")
        some |= ~some.any(3, keepdims=True) & (_indices(some)[3] == 0)  # Each tile needs a step.
        table, lists, costs = _listed(some, of_tiles(blocks.full, "all"), mask.keys)
        return WorkList(_in_order(costs[::-1] + 0.5, batch * kv_heads, raster_width=1), table, lists)
    ranges = _key_ranges(mask, query_tiles, keys, length, ids)
    widest = _key_ranges(mask, query_tiles, keys, mask.keys, None)
    order = _in_order((widest.stop - widest.start)[0, ::-1] + 0.5, batch * kv_heads, raster_width=1)
    is_full = (widest.full_start <= widest.start) & (widest.full_stop >= widest.stop - 1)
    masks_later_steps = ids is not None or kv_lengths is not None or not is_full.all()
    return WorkList(order, _table(length, *ranges), None, masks_later_steps)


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


def _query_lists(mask: CausalWindow, queries: int, keys: int, kv_heads: int, blocks: BlockMask) -> Any:
    """`_listed` for key blocks. Each visits some query block, and some key block visits each of those."""

    def of_tiles(x: Integers, reduction: str) -> Integers:
        for axis, size in enumerate((1, max(x.shape[1] // kv_heads, 1), queries // WGMMA_M, keys // WGMMA_M)):
            x = grouped(x, axis, size, reduction)
        return x.mT

    some = of_tiles(blocks.some, "any")
    (key, query), (down, across) = _indices(some)[2:], some.shape[2:]
    some |= ~some.any(3, keepdims=True) & (query == key * across // down)
    some |= ~some.any(2, keepdims=True) & (key == query * down // across)
    count = some.cumsum(2)
    order = count - 1 << persistent.VISIT_RANK | (count == count[:, :, -1:]) * (1 << persistent.VISIT_IS_LAST)
    return _listed(some, of_tiles(blocks.full, "all"), mask.keys, order)


def for_backward(
    mask: CausalWindow,
    queries: int,
    keys: int,
    batch: int,
    heads: int,
    kv_heads: int,
    kv_lengths: jax.Array | None,
    ids: jax.Array | None,
    blocks: BlockMask | None = None,
) -> WorkList:
    """For work tiles of `keys` keys, and steps of `queries` queries."""
    length = mask.keys if kv_lengths is None else kv_lengths[:, None]
    ranges, *neighbours = _query_ranges(mask, queries, keys, length, ids)
    widest, *_ = _query_ranges(mask, queries, keys, mask.keys, None)
    table, lists, steps = _table(length, *ranges, *neighbours), None, (widest.stop - widest.start)[0]
    if blocks is not None:
        table, lists, steps = _query_lists(mask, queries, keys, kv_heads, blocks)
    costs = steps * (heads // kv_heads) + 1.0
    guess = min(DOCUMENT, mask.queries) / queries * heads / kv_heads
    typical = (
        guess if isinstance(costs, jax.Array) else costs.mean() if ids is None else min(costs.mean(), guess)
    )
    # Every SM starts a tile in the time of a typical one, so this many start during `LAG` steps.
    raster_width = max(round(LAG * target.current().num_sms / typical), 1)
    return WorkList(_in_order(costs, batch * kv_heads, raster_width), table, lists)
