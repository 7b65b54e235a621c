"""RoPE of `[tokens, heads, dim]` arrays, in one memory-bound pass that can also split or concatenate heads.

A tile is a few tokens by the pairs of one head. A warpgroup computes its sines and cosines once and rotates
several heads with them, having issued the loads of all. Columns that are not rotated are copied as bits.
"""

import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.formulas.angles import Rotation, rotate
from pallas_kernels.primitives import layouts, masked, warp
from pallas_kernels.primitives.layouts import Ref, vector_length
from pallas_kernels.rowwise.tiler import RowTile, RowTiler, choose_tiler, resident_threads

_HEAD_REGISTERS = 32  # of loaded heads, to a thread


def _load(tile: RowTile, ref: Ref, factor: int = 1) -> jax.Array:
    """The tile's part of a `ref` of any width, in vectors of `factor` times the tiler's length."""
    tiler = tile.tiler
    step = tiler.threads_per_row * tiler.vector * factor
    shape = (tiler.shape[0], step * pl.cdiv(ref.shape[1], tiler.segments * step))
    layout = layouts.row_layout(tiler.threads_per_row, tiler.vector * factor)
    return masked.load(ref, (tile.row, tile.column), shape, layout)


def _store(tile: RowTile, ref: Ref, value: jax.Array, factor: int = 1) -> None:
    layout = layouts.row_layout(tile.tiler.threads_per_row, tile.tiler.vector * factor)
    masked.store(ref, (tile.row, tile.column), value, layout)


def _columns(head: Ref, *edges: int) -> list[Ref]:
    return [head.at[:, start:stop] for start, stop in itertools.pairwise(edges) if stop > start]


def _rotated_columns(head: Ref, offset: int, pairs: int, adjacent: bool) -> list[Ref]:
    return _columns(head, *range(offset, offset + 2 * pairs + 1, 2 * pairs if adjacent else pairs))


def _rotate_heads(
    tile: RowTile, heads: Sequence[tuple[Ref, Ref]], positions_gmem: Ref, table_gmem: Ref, rotation: Rotation
) -> None:
    """Rotates each `[tokens, dim]` source into its destination."""
    tiler, offset, pairs = tile.tiler, rotation.offset, table_gmem.shape[-1]
    reads, writes = 1 + rotation.reads_adjacent, 1 + rotation.writes_adjacent

    def unrotated(head: Ref) -> list[Ref]:
        return _columns(head, 0, offset) + _columns(head, offset + 2 * pairs, head.shape[1])

    loaded = [
        [_load(tile, ref, reads) for ref in _rotated_columns(source, offset, pairs, rotation.reads_adjacent)]
        for source, _ in heads
    ]
    copies = [
        (ref, _load(tile, part))
        for source, to in heads
        for part, ref in zip(unrotated(source), unrotated(to), strict=True)
    ]
    positions = tile.broadcast(positions_gmem)
    cos, sin = rotation.cos_sin(positions, [tile.broadcast(table_gmem.at[i]) for i in range(3)])

    for values, (_, destination) in zip(loaded, heads, strict=True):
        if rotation.reads_adjacent:
            values = warp.unzip(values[0], tiler.threads_per_row, tiler.vector)
        rotated = rotate(values[0], values[1], cos, sin)
        if rotation.writes_adjacent:
            rotated = [warp.interleave(*rotated, tiler.threads_per_row, tiler.vector)]
        refs = _rotated_columns(destination, offset, pairs, rotation.writes_adjacent)
        for ref, value in zip(refs, rotated, strict=True):
            _store(tile, ref, value, writes)
    for ref, value in copies:
        _store(tile, ref, value)


def _tiler(x: jax.Array, counts: Sequence[int], table: jax.Array, rotation: Rotation) -> tuple[RowTiler, int]:
    """The tiler of one head, and how many heads a warpgroup takes at once."""
    (tokens, _, dim), pairs = x.shape, table.shape[1]
    if rotation.reads_adjacent or rotation.writes_adjacent:
        vector = max(1, vector_length([x], 2 * pairs, rotation.offset, dim) // 2)
    else:
        vector = vector_length([x], pairs, rotation.offset, dim)
    # One vector of pairs to a thread, but threads enough that none holds more than eight of a head.
    width = max(pairs, pl.cdiv(dim, 8 * vector) * vector)
    tiler = choose_tiler((tokens, width), vector, table.dtype, registers=1)

    head_registers = pl.cdiv(dim * x.dtype.itemsize, 4 * tiler.threads_per_row * tiler.segments)
    fills_gpu = tokens * sum(counts) * tiler.threads_per_row // resident_threads()
    max_heads = max(1, min(_HEAD_REGISTERS // head_registers, fills_gpu, 4))
    return tiler, max(n for n in range(1, max_heads + 1) if math.gcd(*counts) % n == 0)


def rope(
    sources: Sequence[jax.Array],
    positions: jax.Array,
    table: jax.Array,
    rotation: Rotation,
    *,
    counts: Sequence[int],
) -> Sequence[jax.Array]:
    """Rotates groups of `counts` heads, but copies a third group (V). `table` is from `angles`.

    One source is split into an array for each group, and a source for each group is concatenated into one.
    """
    (tokens, _, dim), dtype = sources[0].shape, sources[0].dtype
    output_heads = counts if len(sources) == 1 else [sum(counts)]
    outputs = [jax.ShapeDtypeStruct((tokens, n, dim), dtype) for n in output_heads]
    tiler, tile_heads = _tiler(sources[0], counts, table, rotation)
    starts = [0, *itertools.accumulate(counts)]

    def body(tile: RowTile, inputs: tuple[Sequence[Ref], Ref, Ref], outputs_gmem: Sequence[Ref]) -> None:
        sources_gmem, positions_gmem, table_gmem = inputs
        first = tile.split * tile_heads

        def head(refs: Sequence[Ref], group: int, i: int) -> Ref:
            h = first + i
            return refs[0].at[:, h] if len(refs) == 1 else refs[group].at[:, h - starts[group]]

        def process(group: int) -> None:
            heads = [(head(sources_gmem, group, i), head(outputs_gmem, group, i)) for i in range(tile_heads)]
            if group == 2:
                for to, value in [(to, _load(tile, source)) for source, to in heads]:
                    _store(tile, to, value)
            else:
                _rotate_heads(tile, heads, positions_gmem, table_gmem, rotation)

        for group, (start, stop) in enumerate(itertools.pairwise(starts)):
            pl.when((start <= first) & (first < stop))(lambda group=group: process(group))

    inputs, splits = (sources, positions[:, None], table[:, None]), sum(counts) // tile_heads
    # The angle is within a few times 2π, where the hardware's sine is as good as the library's.
    approximate = table.dtype == jnp.float32
    return tiler.run(body, inputs, outputs, splits=splits, name="rope", approx_math=approximate)
