"""The skinny QKV GEMM for decoding, with the heads' norms and RoPE in its epilogue.

With either of those, a block computes two tiles of a head, and so holds both elements of its RoPE pairs.
Heads that no two tiles hold are finished by a second launch.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.formulas import angles
from pallas_kernels.gemm.skinny.heuristics import WIDTHS
from pallas_kernels.gemm.skinny.problem import SkinnyTile, Store
from pallas_kernels.layers.decode import SkinnyLinear, widths_dividing
from pallas_kernels.layers.qkv.forward import finished_in_pass
from pallas_kernels.layers.qkv.heads import Heads, Pieces
from pallas_kernels.primitives.indexing import broadcast_along, divide
from pallas_kernels.primitives.layouts import Ref

_ROTATION = angles.Rotation(offset=0, reads_adjacent=False, writes_adjacent=False)


class Angles(NamedTuple):
    """In place of rotations, which would take a launch to compute. `table` is as `angles.split` makes it."""

    positions: jax.Array
    table: jax.Array

    def rotations(self) -> jax.Array:
        """As `Heads` has them."""
        return jnp.concatenate(_ROTATION.cos_sin(self.positions[:, None], [*self.table[:, None]]), 1)


def _tile_widths(dim: int, pairs: int, *, normed: bool, chained: bool) -> tuple[int, ...]:
    """Those with which the epilogue can finish such heads. A norm needs the whole head in its two tiles."""
    widths = (width for width in widths_dividing(math.gcd(pairs, dim // 2)) if chained or width in WIDTHS)
    return tuple(width for width in widths if 2 * width == dim or not normed)


def _normed_head(tile: SkinnyTile, halves: Pieces, weights: Pieces, eps: float) -> Pieces:
    a, b = halves
    factor = lax.rsqrt((a * a + b * b).sum(1) * (0.5 / a.shape[1]) + eps)
    factor = broadcast_along(factor, a.shape, 0, tile.plan.layout)
    return [x * factor * w.astype(x.dtype) for x, w in zip(halves, weights, strict=True)]


def _rotation(tile: SkinnyTile, refs: Any, n: jax.Array, pairs: int) -> Callable[[], Sequence[jax.Array]]:
    """A function for the cosines and sines of tile `n` of the pairs. It loads any `Angles` at once."""
    if isinstance(refs, Angles):
        positions = tile.load(refs.positions, 0)
        frequencies = [tile.load(refs.table.at[pl.ds(i, 1)], n) for i in range(3)]
        return lambda: _ROTATION.cos_sin(positions, frequencies)
    # Whole tiles, which would spill if they were held through the k loop.
    return lambda: [tile.load(refs, n + i * (pairs // tile.plan.width)) for i in range(2)]


def split_widths(counts: Sequence[int], dim: int) -> tuple[int, ...]:
    """Those with which no tile spans two of the parts that have so many heads."""
    return widths_dividing(dim * math.gcd(*counts))


def _out_types(linear: SkinnyLinear, counts: Sequence[int], dim: int) -> tuple[jax.ShapeDtypeStruct, ...]:
    return tuple(jax.ShapeDtypeStruct((len(linear.x), count * dim), linear.x.dtype) for count in counts)


def _split(linear: SkinnyLinear, counts: Sequence[int], dim: int) -> tuple[jax.Array, ...]:
    def epilogue(tile: SkinnyTile, _: None) -> Store:
        def store(outs: Sequence[Ref], y: jax.Array) -> None:
            n = tile.n
            for out_gmem in outs:
                tiles = out_gmem.shape[1] // tile.plan.width
                pl.when((n >= 0) & (n < tiles))(functools.partial(tile.store, out_gmem, n, y))
                n -= tiles

        return store

    gemm = linear.gemm(_out_types(linear, counts, dim), epilogue)
    return linear.run("skinny_qkv_split", gemm, split_widths(counts, dim))


def qkv(linear: SkinnyLinear, heads: Heads, by_position: Angles | None) -> tuple[jax.Array, ...]:
    """The three parts of `linear`, as `[rows, heads · dim]`, of which there must be `split_widths`."""
    counts, half = heads.counts, heads.dim // 2
    pairs = heads.pairs if by_position is None else by_position.table.shape[1]
    if not pairs and not heads.norms:
        return _split(linear, counts, heads.dim)
    if not (
        widths := _tile_widths(heads.dim, pairs, normed=bool(heads.norms), chained=bool(linear.run_link))
    ):
        raw, v = _split(linear, (counts[0] + counts[1], counts[2]), heads.dim)
        heads = heads if by_position is None else heads._replace(rotations=by_position.rotations())
        return *finished_in_pass(raw, heads), v
    out_type = _out_types(linear, counts, heads.dim)
    firsts, partial = (0, counts[0], counts[0] + counts[1]), 0 < pairs < half

    def locate(tile: SkinnyTile) -> tuple[jax.Array, jax.Array]:
        """The head, and which of its pairs of tiles. The rotated ones come first."""
        return divide(tile.n, half // tile.plan.width)

    def weight_tiles(tile: SkinnyTile) -> list[jax.Array]:
        (head, within), tiles, rotated = locate(tile), half // tile.plan.width, pairs // tile.plan.width
        if not partial:
            return [(2 * head + i) * tiles + within for i in range(2)]
        offsets = (jnp.where(within < rotated, *map(jnp.int32, x)) for x in ((0, rotated), (rotated, tiles)))
        return [2 * head * tiles + within + offset for offset in offsets]

    def epilogue(tile: SkinnyTile, refs: Any) -> Store:
        (rotation_gmem, norms_gmem), (head, within) = refs, locate(tile)
        cos_sin = _rotation(tile, rotation_gmem, within, pairs) if pairs else None
        weights = [[tile.load(ref, i) for i in range(2)] for ref in norms_gmem]

        def finished(part: int, ys: Pieces) -> Pieces:
            ys = _normed_head(tile, ys, weights[part], heads.eps) if weights else ys
            turned = angles.rotate(ys[0], ys[1], *cos_sin()) if cos_sin else ys
            if not partial:
                return turned
            return [
                jnp.where(within < pairs // tile.plan.width, *each) for each in zip(turned, ys, strict=True)
            ]

        def store(out_gmem: Ref, part: int, halves: Pieces) -> None:
            @pl.when((head >= firsts[part]) & (head < firsts[part] + counts[part]))
            def _() -> None:
                ys = finished(part, halves) if part < 2 else halves
                for n, y in zip(weight_tiles(tile), ys, strict=True):
                    tile.store(out_gmem, n - heads.dim // tile.plan.width * firsts[part], y)

        def store_any(outs: Sequence[Ref], *halves: jax.Array) -> None:
            for part, out_gmem in enumerate(outs):
                store(out_gmem, part, halves)

        return store_any

    rotation = (
        heads.rotations if by_position is None else Angles(by_position.positions[:, None], by_position.table)
    )
    extras = rotation, [weight[None] for weight in heads.norms or ()]
    return linear.run("skinny_qkv", linear.gemm(out_type, epilogue, extras, weight_tiles), widths)
