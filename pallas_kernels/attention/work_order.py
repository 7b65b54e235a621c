"""What each kernel's jobs are, and in which order they start. Without masks in arrays it is all constant."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import target
from pallas_kernels.attention import masks
from pallas_kernels.attention.masks import CausalWindow, Integers, Spans, namespace
from pallas_kernels.attention.tiles import SIDE

LENGTH_CLASSES = 16
SHORT = 0.26  # of the longest job
MARGIN = 1.5  # a job starts at least so many of its lengths before the end
LAG = 2  # the steps by which a key block should trail the one before, whose term of dQ comes first
COPY_STEPS = 4  # what a copy of the keys and values costs, with the sum of its gradients
DOCUMENT = 512  # a guess at the length of a segment


class Plan(NamedTuple):
    """`table` is `[batch or 1, blocks, fields]`, with the fields of a `Job` from `length` on."""

    order: np.ndarray
    table: Integers
    masks_later_steps: bool = True  # or else only a job's first step ever needs a mask

    def arrays(self) -> tuple[jax.Array, jax.Array]:
        return jnp.asarray(self.order), jnp.asarray(self.table)


def _table(*fields: Integers) -> Integers:
    xp = namespace(*fields)
    return xp.stack(xp.broadcast_arrays(*fields), axis=-1).astype(np.int32)


def _in_order(costs: np.ndarray, heads: int, abreast: int) -> np.ndarray:
    """The jobs as `head · blocks + block`, given what each block costs. A head's blocks stay in order.

    Heads go `abreast` at a time, so that the running jobs share their columns in L2. But so that the whole
    GPU ends together, long jobs are brought forward to start in good time, and the shortest kept for last.
    """
    head, block = np.divmod(np.arange(heads * len(costs)), len(costs))
    jobs = np.lexsort((head, block, head // abreast))
    block, cores, grain = block[jobs], target.current().num_sms, costs.max() / LENGTH_CLASSES
    # Neighbours of much the same length move together, and no block counts as shorter than a later one.
    length = np.ceil(np.maximum.accumulate(costs[::-1])[::-1] / grain)[block] * grain
    is_short, end = length <= SHORT * costs.max(), costs.sum() * heads / cores
    start = np.minimum(np.cumsum(costs[block] * ~is_short) / cores, end - MARGIN * length)
    return jobs[np.argsort(np.where(is_short, 2 * end - length, start), kind="stable")].astype(np.int32)


def _key_spans(
    band: CausalWindow, query_tiles: np.ndarray, size: int, length: Integers, ids: jax.Array | None
) -> Spans:
    """The key blocks of each job, whose consumers hold `query_tiles`. Every job has at least one."""
    top = query_tiles[None, :, 0] * SIDE
    bottom = np.minimum(query_tiles[None, :, -1] * SIDE + SIDE, band.queries) - 1
    spans = masks.spans(band.keys_of(top, length), band.keys_of(bottom, length), size, band.keys)
    if ids is not None:
        rows = ids.reshape(len(ids), -1, SIDE)[:, query_tiles].reshape(len(ids), len(query_tiles), -1)
        spans = masks.within_segments(spans, rows, ids.reshape(len(ids), -1, size))
    xp = namespace(*spans)
    stop = xp.maximum(spans.stop, 1)
    return spans._replace(start=xp.minimum(spans.start, stop - 1), stop=stop)


def for_forward(
    band: CausalWindow,
    consumers: int,
    keys: int,
    batch: int,
    heads: int,
    kv_heads: int,
    kv_lengths: jax.Array | None,
    ids: jax.Array | None,
) -> Plan:
    """For steps of so many `keys`. The order counts blocks from the last, a causal mask's longest."""
    units = pl.cdiv(band.queries, SIDE) * heads // kv_heads
    held = np.minimum(np.arange(units + -units % consumers), units - 1).reshape(-1, consumers)
    length = band.keys if kv_lengths is None else kv_lengths[:, None]
    spans, widest = (
        _key_spans(band, held // (heads // kv_heads), keys, *given)
        for given in ((length, ids), (band.keys, None))
    )
    order = _in_order((widest.stop - widest.start)[0, ::-1] + 0.5, batch * kv_heads, abreast=1)
    is_clear = (widest.clear_start <= widest.start) & (widest.clear_stop >= widest.stop - 1)
    return Plan(
        order, _table(length, *spans), ids is not None or kv_lengths is not None or not is_clear.all()
    )


def _running_max(x: Integers) -> Integers:
    return lax.cummax(x, axis=1) if isinstance(x, jax.Array) else np.maximum.accumulate(x, axis=1)


def _query_spans(
    band: CausalWindow, queries: int, keys: int, length: Integers, ids: jax.Array | None
) -> tuple[Spans, Integers, Integers]:
    """The query blocks of each key block, with the previous one's stop and the next one's start.

    The spans are widened until they cover every query block and neither end ever moves back. The key blocks
    that visit a query block are then adjacent, and the ends of the neighbours tell the first and the last.
    """
    top, count = np.arange(0, band.keys, keys)[None], pl.cdiv(band.queries, queries)
    spans = masks.spans(
        band.queries_of(top, length), band.queries_of(top + keys - 1, length), queries, band.queries
    )
    spans = spans._replace(clear_stop=spans.clear_stop * (top + keys <= length))
    if ids is not None:
        blocks = (ids.reshape(len(ids), -1, size)[:, :n] for size, n in ((keys, top.size), (queries, count)))
        spans = masks.within_segments(spans, *blocks)
    xp = namespace(*spans)
    start = -_running_max(-xp.minimum(spans.start, count - 1)[:, ::-1])[:, ::-1] * (top > 0)
    next_start = xp.pad(start[:, 1:], ((0, 0), (0, 1)), constant_values=count)
    stop = _running_max(xp.maximum(spans.stop, xp.maximum(next_start, start + 1)))
    return spans._replace(start=start, stop=stop), xp.pad(stop[:, :-1], ((0, 0), (1, 0))), next_start


def key_copies(band: CausalWindow, queries: int, keys: int, batch: int, heads: int, kv_heads: int) -> int:
    """Into how many parts to cut the heads that share a key head, so that no job outlasts all the rest."""
    spans, group = _query_spans(band, queries, keys, band.keys, None)[0], heads // kv_heads
    blocks = spans.stop - spans.start
    even = blocks.sum() * batch * heads / target.current().num_sms

    def steps(copies: int) -> float:
        return max(blocks.max() * group // copies, even) + COPY_STEPS * copies

    best = min((copies for copies in range(1, group + 1) if group % copies == 0), key=steps)
    return best if steps(best) < 0.8 * steps(1) else 1


def for_backward(
    band: CausalWindow,
    queries: int,
    keys: int,
    batch: int,
    heads: int,
    kv_heads: int,
    kv_lengths: jax.Array | None,
    ids: jax.Array | None,
) -> Plan:
    """For jobs of so many `keys`, and steps of so many `queries`."""
    length = band.keys if kv_lengths is None else kv_lengths[:, None]
    (spans, *neighbours), (widest, *_) = (
        _query_spans(band, queries, keys, *given) for given in ((length, ids), (band.keys, None))
    )
    costs = (widest.stop - widest.start)[0] * (heads // kv_heads) + 1.0
    typical = costs.mean() if ids is None else min(costs.mean(), DOCUMENT / queries * heads / kv_heads)
    # In the time of a typical job one starts on every core, so this many start during `LAG` steps.
    abreast = max(round(LAG * target.current().num_sms / typical), 1)
    return Plan(_in_order(costs, batch * kv_heads, abreast), _table(length, *spans, *neighbours))
