"""Rotary embeddings of `[tokens, heads, dim]` arrays, in one pass that can also split or join the heads.

A block is a few tokens by the pairs of one head. A warpgroup works out its sines and cosines once and turns
several heads with them, having started the loads of all. The columns that do not turn are copied as bits.
"""

import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels import target
from pallas_kernels.formulas.angles import Rotation, rotate
from pallas_kernels.primitives import layouts, masked, warp
from pallas_kernels.primitives.layouts import WARPGROUP_SIZE, Ref
from pallas_kernels.rowwise.tiler import WARPGROUPS, RowTile, RowTiler, plan, vector_length

_REGISTERS = 32  # of loaded heads, to a thread


def _load(block: RowTile, ref: Ref, stretch: int = 1) -> jax.Array:
    """The block's share of a `ref` of any width, in vectors `stretch` times the walk's."""
    walk = block.walk
    tile = walk.threads * walk.vector * stretch
    shape = (walk.shape[0], tile * pl.cdiv(ref.shape[1], walk.segments * tile))
    return masked.load(
        ref, (block.row, block.column), shape, layouts.row_layout(walk.threads, walk.vector * stretch)
    )


def _store(block: RowTile, ref: Ref, value: jax.Array, stretch: int = 1) -> None:
    layout = layouts.row_layout(block.walk.threads, block.walk.vector * stretch)
    masked.store(ref, (block.row, block.column), value, layout)


def _columns(head: Ref, *edges: int) -> list[Ref]:
    return [head.at[:, start:stop] for start, stop in itertools.pairwise(edges) if stop > start]


def _turned_columns(head: Ref, offset: int, pairs: int, adjacent: bool) -> list[Ref]:
    return _columns(head, *range(offset, offset + 2 * pairs + 1, 2 * pairs if adjacent else pairs))


def _turn_heads(
    block: RowTile, heads: Sequence[tuple[Ref, Ref]], positions_gmem: Ref, table_gmem: Ref, rotation: Rotation
) -> None:
    """Turns each `[tokens, dim]` source into its destination."""
    walk, offset, pairs = block.walk, rotation.offset, table_gmem.shape[-1]
    reads, writes = 1 + rotation.reads_adjacent, 1 + rotation.writes_adjacent

    def kept(head: Ref) -> list[Ref]:
        return _columns(head, 0, offset) + _columns(head, offset + 2 * pairs, head.shape[1])

    loaded = [
        [_load(block, ref, reads) for ref in _turned_columns(source, offset, pairs, rotation.reads_adjacent)]
        for source, _ in heads
    ]
    copies = [
        (ref, _load(block, part))
        for source, to in heads
        for part, ref in zip(kept(source), kept(to), strict=True)
    ]
    cos, sin = rotation.cos_sin(
        block.broadcast(positions_gmem), [block.broadcast(table_gmem.at[i]) for i in range(3)]
    )

    for values, (_, destination) in zip(loaded, heads, strict=True):
        a, b = warp.unzip(values[0], walk.threads, walk.vector) if rotation.reads_adjacent else values
        turned = rotate(a, b, cos, sin)
        if rotation.writes_adjacent:
            turned = [warp.interleave(*turned, walk.threads, walk.vector)]
        refs = _turned_columns(destination, offset, pairs, rotation.writes_adjacent)
        for ref, value in zip(refs, turned, strict=True):
            _store(block, ref, value, writes)
    for ref, value in copies:
        _store(block, ref, value)


def _copy_heads(block: RowTile, heads: Sequence[tuple[Ref, Ref]]) -> None:
    for destination, value in [(destination, _load(block, source)) for source, destination in heads]:
        _store(block, destination, value)


def _plan(x: jax.Array, counts: Sequence[int], table: jax.Array, rotation: Rotation) -> tuple[RowTiler, int]:
    """The walk over one head, and how many heads a warpgroup takes together."""
    (tokens, _, dim), pairs = x.shape, table.shape[1]
    if rotation.reads_adjacent or rotation.writes_adjacent:
        vector = max(1, vector_length([x], 2 * pairs, rotation.offset, dim) // 2)
    else:
        vector = vector_length([x], pairs, rotation.offset, dim)
    # One vector of pairs to a thread, but threads enough that none holds more than eight of a head.
    walk = plan((tokens, max(pairs, pl.cdiv(dim, 8 * vector) * vector)), vector, table.dtype, registers=1)

    head_registers = pl.cdiv(dim * x.dtype.itemsize, 4 * walk.threads * walk.segments)
    share = tokens * sum(counts) * walk.threads // (target.current().num_sms * WARPGROUPS * WARPGROUP_SIZE)
    most = max(1, min(_REGISTERS // head_registers, share, 4))
    return walk, max(n for n in range(1, most + 1) if math.gcd(*counts) % n == 0)


def rope(
    sources: Sequence[jax.Array],
    positions: jax.Array,
    table: jax.Array,
    rotation: Rotation,
    *,
    counts: Sequence[int],
) -> Sequence[jax.Array]:
    """Turns runs of `counts` heads, except a third run, which is copied. `table` is from `angles`.

    One source is split into an array for each run, and a source for each run is joined into one array.
    """
    (tokens, _, dim), dtype = sources[0].shape, sources[0].dtype
    outputs = [
        jax.ShapeDtypeStruct((tokens, n, dim), dtype)
        for n in (counts if len(sources) == 1 else [sum(counts)])
    ]
    walk, together = _plan(sources[0], counts, table, rotation)
    starts = [0, *itertools.accumulate(counts)]

    def body(block: RowTile, inputs: tuple[Sequence[Ref], Ref, Ref], outputs_gmem: Sequence[Ref]) -> None:
        sources_gmem, positions_gmem, table_gmem = inputs
        first = block.part * together

        def head(refs: Sequence[Ref], run: int, i: int) -> Ref:
            return refs[0].at[:, first + i] if len(refs) == 1 else refs[run].at[:, first + i - starts[run]]

        def process(run: int) -> None:
            heads = [(head(sources_gmem, run, i), head(outputs_gmem, run, i)) for i in range(together)]
            if run == 2:
                _copy_heads(block, heads)
            else:
                _turn_heads(block, heads, positions_gmem, table_gmem, rotation)

        for run, (start, stop) in enumerate(itertools.pairwise(starts)):
            pl.when((start <= first) & (first < stop))(lambda run=run: process(run))

    inputs = (sources, positions[:, None], table[:, None])
    # The angle is within a few turns of zero, where the hardware's sine is as good as the library's.
    approximate = table.dtype == jnp.float32
    return walk.run(
        body, inputs, outputs, parts=sum(counts) // together, name="rope", approx_math=approximate
    )
