"""The gather `table[ids]`, and `x[rows] += values` in place and in a fixed order. Memory bounds them.

The additions are sorted by row, and the sorted list is cut into chunks of equal length whatever the rows
are, so that skew cannot unbalance the work. That leaves a segmented reduction, in which a segment is all the
additions to one row. `_sum_chunks` finishes the segments that lie within one chunk, and `_fix_up` those that
span several. Every value is read once, and every row that changes is read, rounded and written once.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import target
from pallas_kernels.primitives import indexed
from pallas_kernels.primitives.indexed import OUT_OF_RANGE, Strips
from pallas_kernels.primitives.indexing import broadcast_along
from pallas_kernels.primitives.layouts import WARP_SIZE, Ref, vector_length
from pallas_kernels.rowwise.tiler import RowTile, choose_tiler
from pallas_kernels.scatter.sort import sort_rows

BLOCKS_PER_SM = 4  # as many as are resident at once: further chunks would only leave more segments to fix up
DEPTH = 8  # rows whose loads a thread has in flight
EMBED_DEPTH, FIXUP_DEPTH = 4, 16
MAX_FIXUPS = 8  # chunks that one block examines
MIN_CHUNK = 2 * DEPTH  # so that a thousand additions to one row are fixed up in one iteration


def embed(table: jax.Array, ids: jax.Array, fill: float) -> jax.Array:
    """Rows int32 `ids [count]` of `table [size, width]`, and rows of `fill` for the ids out of range."""
    size, width = table.shape
    strips = Strips.fit(width, table.dtype)
    height = EMBED_DEPTH * strips.groups

    def body(table_gmem: Ref, ids_gmem: Ref, out_gmem: Ref) -> None:
        block, strip = strips.locate()
        position = block * height + strips.iota(height)
        rows = indexed.normalize_indices(indexed.take(ids_gmem, position, strips.per_row, fill=size), size)
        found = strips.load(table_gmem, rows, strip)
        strips.store(out_gmem, position, strip, jnp.where(strips.spread(rows == size), fill, found))

    out_type = jax.ShapeDtypeStruct((len(ids), width), table.dtype)
    return strips.launch(body, pl.cdiv(len(ids), height), name="embed", out_type=out_type)(table, ids)


def rows_add(x: jax.Array, rows: jax.Array, values: jax.Array) -> jax.Array:
    """`x.at[rows].add(values)` for `x [size, width]`, int32 `rows [count]` and `values [count, width]`."""
    keys, order = sort_rows(rows, len(x), values)
    strips = Strips.fit(x.shape[1], max(x.dtype, values.dtype, key=lambda dtype: dtype.itemsize))
    chunks = max(target.current().num_sms * BLOCKS_PER_SM // strips.count, 1) * strips.groups
    length = max(pl.cdiv(len(rows), chunks * DEPTH) * DEPTH, MIN_CHUNK)

    x_gmem = target.ref_to(x)
    heads, tails = _sum_chunks(x_gmem, keys, order, values, strips, length)
    if len(rows) > length:
        _fix_up(x_gmem, keys, heads, tails, length)
    return target.value_of(x_gmem)


def zeros(shape: tuple[int, int], dtype: Any, rows: jax.Array) -> tuple[jax.Array, jax.Array]:
    """An array of zeros, which XLA writes at half this speed in 16 bits, and `rows`.

    Returning `rows` orders the sort after the zeros, which would evict what it prefetches.
    """
    flat = jax.ShapeDtypeStruct((1, shape[0] * shape[1]), dtype)
    tiler = choose_tiler(flat.shape, vector_length([flat], flat.size), jnp.dtype(jnp.float32), registers=32)

    def body(tile: RowTile, _: Ref, x_gmem: Ref) -> None:
        tile.store(x_gmem, jnp.zeros(tiler.shape, dtype))

    return lax.optimization_barrier((tiler.run(body, rows, flat, name="zeros").reshape(shape), rows))


def _sum_chunks(
    x_gmem: Ref, keys: jax.Array, order: jax.Array, values: jax.Array, strips: Strips, length: int
) -> tuple[jax.Array, jax.Array]:
    """Each group of threads sums one strip of one chunk. A segment's sum starts from its row of `x`.

    Returns two rows for each chunk. Its head is its part of any segment that it finishes but did not start,
    and its tail is its part of its last segment, if that continues.
    """
    dropped, groups, chunks = x_gmem.shape[0], strips.groups, pl.cdiv(len(keys), length)
    acc_dtype = jnp.result_type(x_gmem.dtype, values, jnp.float32)

    def body(keys_gmem: Ref, order_gmem: Ref, values_gmem: Ref, heads_gmem: Ref, tails_gmem: Ref) -> None:
        block, strip = strips.locate()
        chunk = block * groups + strips.iota(groups)

        def keys_at(position: jax.Array) -> jax.Array:
            return indexed.take(keys_gmem, position, strips.per_row, fill=dropped)

        carried_key = keys_at(chunk * length - 1)

        def step(i: jax.Array, total: jax.Array) -> jax.Array:
            around = jnp.concatenate([chunk * length + i * DEPTH + row for row in range(-1, DEPTH + 1)])
            nearby = keys_at(around)
            previous, key, following = (nearby[row * groups : (row + DEPTH) * groups] for row in range(3))
            source = indexed.take(order_gmem, around[groups:-groups], strips.per_row, fill=OUT_OF_RANGE)
            starts, ends = key != previous, key != following

            # Each row is used once, and should not evict the prefetched values.
            source = jnp.where(key == dropped, OUT_OF_RANGE, source)
            terms = strips.load(values_gmem, source, strip, evict_first=True)
            old = strips.load(x_gmem, jnp.where(starts, key, OUT_OF_RANGE), strip, evict_first=True)
            for at in (slice(row * groups, (row + 1) * groups) for row in range(DEPTH)):
                total = jnp.where(strips.spread(starts[at]), old[at].astype(acc_dtype), total)
                total += terms[at].astype(acc_dtype)
                whole = key[at] != carried_key
                finished = jnp.where(ends[at] & whole, key[at], OUT_OF_RANGE)
                strips.store(x_gmem, finished, strip, total.astype(x_gmem.dtype), evict_first=True)
                strips.store(heads_gmem, jnp.where(ends[at] & ~whole, chunk, OUT_OF_RANGE), strip, total)
            return total

        zeros = plgpu.layout_cast(jnp.zeros((groups, strips.columns), acc_dtype), strips.layout)
        tail = lax.fori_loop(0, jnp.int32(length // DEPTH), step, zeros)
        continues = keys_at((chunk + 1) * length - 1) == keys_at((chunk + 1) * length)
        strips.store(tails_gmem, jnp.where(continues, chunk, OUT_OF_RANGE), strip, tail)

    out_type = [jax.ShapeDtypeStruct((chunks, strips.width), acc_dtype)] * 2
    kernel = strips.launch(body, pl.cdiv(chunks, groups), name="rows_add", out_type=out_type)
    return kernel(keys, order, values)


def _fix_up(x_gmem: Ref, keys: jax.Array, heads: jax.Array, tails: jax.Array, length: int) -> None:
    """For each chunk with a head, adds to that the tails of the chunks that its segment spans before it.

    Strips are narrow here, so that the warps of a block can split the tails of a long segment. A block that
    finds nothing to do still occupies its SM for one memory latency, so it examines several chunks at once.
    """
    dropped, strips = x_gmem.shape[0], Strips.fit(x_gmem.shape[1], heads.dtype, max_threads=WARP_SIZE)
    window, edges = FIXUP_DEPTH * strips.groups, len(heads) - 1
    resident = target.current().num_sms * BLOCKS_PER_SM
    checks = min(pl.cdiv(edges * strips.count, resident), MAX_FIXUPS, edges)
    stride = pl.cdiv(edges, checks)  # Far apart, since short segments cluster.

    def body(keys_gmem: Ref, heads_gmem: Ref, tails_gmem: Ref) -> None:
        block, strip = strips.locate()

        def key_at(position: jax.Array) -> jax.Array:
            inside = jnp.clip(position, 0, len(keys) - 1)
            return jnp.where(inside == position, keys_gmem[inside], dropped)

        def has_head(chunk: jax.Array) -> jax.Array:
            before, key, after = (key_at(chunk * length + offset) for offset in (-1, 0, length))
            return (before == key) & (key != after) & (key != dropped)

        def fix_up(chunk: jax.Array) -> None:
            key, first_group = key_at(chunk * length), strips.iota(strips.groups) == 0

            def add_tails(carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
                end, total, _ = carry
                earlier = end - 1 - strips.iota(window)
                last_key = indexed.take(keys_gmem, (earlier + 1) * length - 1, strips.per_row, fill=dropped)
                more = key_at((end - window) * length - 1) == key
                parts = strips.load(tails_gmem, jnp.where(last_key == key, earlier, OUT_OF_RANGE), strip)
                for row in range(0, window, strips.groups):
                    total += parts[row : row + strips.groups]
                return end - window, total, more

            head = strips.load(heads_gmem, jnp.where(first_group, chunk, OUT_OF_RANGE), strip)
            _, totals, _ = lax.while_loop(lambda carry: carry[2], add_tails, (chunk, head, jnp.array(True)))
            total = broadcast_along(totals.sum(0), totals.shape, 1, strips.layout)
            strips.store(x_gmem, jnp.where(first_group, key, OUT_OF_RANGE), strip, total.astype(x_gmem.dtype))

        found = sum(jnp.where(has_head(1 + block + i * stride), jnp.int32(1 << i), 0) for i in range(checks))

        @pl.loop(0, jnp.where(found == 0, 0, jnp.int32(checks)))
        def _(i: jax.Array) -> None:
            pl.when((found >> i) & 1 == 1)(lambda: fix_up(1 + block + i * stride))

    # No thread reads what another writes, and barriers would make each read of a key wait for the last.
    strips.launch(body, stride, name="rows_add_fixup", auto_barriers=False)(keys, heads, tails)
