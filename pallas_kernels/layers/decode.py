"""A transformer layer's skinny GEMMs for decoding, each fused with what comes before and after it.

They are bound by the weights' bytes, or by the latency of one load. So each loads its weights, its
activations and whatever its epilogue needs at once. An RMS norm in front costs no pass of its own: its
weights scale the activations as they arrive, and its factor for each row scales the sums.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.formulas import activations, angles
from pallas_kernels.gemm.skinny import matmul, problem
from pallas_kernels.gemm.skinny.heuristics import WIDTHS
from pallas_kernels.gemm.skinny.problem import SkinnyEpilogue, SkinnyGemm, SkinnyTile, Store, WeightTiles
from pallas_kernels.layers.epilogues import Halves
from pallas_kernels.primitives.indexing import broadcast_along, divide
from pallas_kernels.primitives.layouts import Ref

_ROTATION = angles.Rotation(offset=0, reads_adjacent=False, writes_adjacent=False)


@dataclasses.dataclass(frozen=True)
class SkinnyLinear:
    """`rms_norm(x, norm) @ w + bias`, where `norm` and `bias` may be None.

    `prefetch` are arrays to bring into L2 for the next kernel.
    """

    x: Any
    w: problem.Matrix
    outputs: int
    norm: Any = None
    bias: Any = None
    prefetch: Any = None
    eps: float = 0.0

    def gemm(
        self, out_type: Any, epilogue: SkinnyEpilogue, extras: Any = None, pairs: WeightTiles = None
    ) -> SkinnyGemm:
        """As for a `SkinnyGemm`, `epilogue` gets an output tile's result, or those of its two `pairs`."""

        def normed_and_biased(tile: SkinnyTile, refs: Any) -> Store:
            (bias_gmem, extras_gmem), ns = refs, pairs(tile) if pairs else [tile.n]
            biases = [None if bias_gmem is None else tile.load(bias_gmem, n) for n in ns]
            store = epilogue(tile, extras_gmem)

            def finish(out_gmem: Any, *sums: jax.Array) -> None:
                if self.norm is not None:
                    factor = lax.rsqrt(sums[-1] * (1 / self.x.shape[1]) + self.eps)
                    sums = tuple(y * factor for y in sums[:-1])
                ys = (y if b is None else y + b.astype(y.dtype) for y, b in zip(sums, biases, strict=True))
                store(out_gmem, *ys)

            return finish

        count = 2 if pairs else 1
        extras = None if self.bias is None else self.bias[None], extras
        operands = self.x, [self.w] * count, self.outputs // count, out_type
        return SkinnyGemm(*operands, normed_and_biased, extras, pairs, self.norm, prefetch=self.prefetch)


def project(linear: SkinnyLinear, residual: jax.Array | None) -> jax.Array:
    """`linear + residual`."""

    def epilogue(tile: SkinnyTile, residual_gmem: Ref) -> Store:
        old = None if residual_gmem is None else tile.load(residual_gmem, tile.n)
        return lambda out_gmem, y: tile.store(out_gmem, tile.n, y if old is None else y + old.astype(y.dtype))

    out_type = jax.ShapeDtypeStruct((len(linear.x), linear.outputs), linear.x.dtype)
    return matmul.run("skinny_project", linear.gemm(out_type, epilogue, residual))


def _widths_dividing(distance: int) -> tuple[int, ...]:
    """The tile widths for pairs of columns that lie `distance` apart, which is a multiple of 16."""
    return tuple(width for width in WIDTHS if distance % width == 0)


def swiglu(linear: SkinnyLinear) -> jax.Array:
    """`silu(gate) · up` of the two halves of `linear`, each a multiple of 16 wide."""
    half = linear.outputs // 2

    def pairs(tile: SkinnyTile) -> list[jax.Array]:
        return [tile.n, tile.n + half // tile.plan.width]

    def epilogue(tile: SkinnyTile, _: None) -> Store:
        return lambda out_gmem, gate, up: tile.store(out_gmem, tile.n, activations.swiglu(gate, up))

    out_type = jax.ShapeDtypeStruct((len(linear.x), half), linear.x.dtype)
    return matmul.run("skinny_swiglu", linear.gemm(out_type, epilogue, pairs=pairs), _widths_dividing(half))


def _normed_head(tile: SkinnyTile, halves: Halves, weights: Halves, eps: float) -> Halves:
    a, b = halves
    factor = lax.rsqrt((a * a + b * b).sum(1) * (0.5 / a.shape[1]) + eps)
    factor = broadcast_along(factor, a.shape, 0, tile.plan.layout)
    return [x * factor * w.astype(x.dtype) for x, w in zip(halves, weights, strict=True)]


def qkv(
    linear: SkinnyLinear, positions: jax.Array, table: jax.Array, norms: Any, *, kv_heads: int
) -> tuple[jax.Array, ...]:
    """The three parts of `linear`, as `[rows, heads · dim]`, with RoPE after `norms` on the first two.

    `norms` are None, or the weights of the RMS norms on the heads of `q` and of `k`. `table` is as
    `angles.split` makes it. Half a head is a multiple of 16 wide, and with `norms` one tile: 16, 32 or 64.
    """
    half, rows = table.shape[1], len(linear.x)
    heads = linear.outputs // (2 * half) - 2 * kv_heads
    counts, firsts = (heads, kv_heads, kv_heads), (0, heads, heads + kv_heads)

    def locate(tile: SkinnyTile) -> tuple[jax.Array, jax.Array]:
        """The head, and which of the tiles in its half."""
        return divide(tile.n, half // tile.plan.width)

    def pairs(tile: SkinnyTile) -> list[jax.Array]:
        head, within = locate(tile)
        return [(2 * head + i) * (half // tile.plan.width) + within for i in range(2)]

    def epilogue(tile: SkinnyTile, refs: Any) -> Store:
        (positions_gmem, table_gmem, norms_gmem), (head, within) = refs, locate(tile)
        token_positions = tile.load(positions_gmem, 0)
        frequencies = [tile.load(table_gmem.at[pl.ds(i, 1)], within) for i in range(3)]
        weights = [[tile.load(ref, i) for i in range(2)] for ref in norms_gmem]

        def store(out_gmem: Ref, part: int, halves: Halves) -> None:
            @pl.when((head >= firsts[part]) & (head < firsts[part] + counts[part]))
            def _() -> None:
                ys = halves
                if part < 2:
                    ys = _normed_head(tile, ys, weights[part], linear.eps) if weights else ys
                    ys = angles.rotate(ys[0], ys[1], *_ROTATION.cos_sin(token_positions, frequencies))
                for n, y in zip(pairs(tile), ys, strict=True):
                    tile.store(out_gmem, n - 2 * half // tile.plan.width * firsts[part], y)

        def store_any(outs: Sequence[Ref], *halves: jax.Array) -> None:
            for part, out_gmem in enumerate(outs):
                store(out_gmem, part, halves)

        return store_any

    out_type = tuple(jax.ShapeDtypeStruct((rows, count * 2 * half), linear.x.dtype) for count in counts)
    extras = positions[:, None], table, [weight[None] for weight in norms or ()]
    gemm = linear.gemm(out_type, epilogue, extras, pairs)
    return matmul.run("skinny_qkv", gemm, widths=(half,) if norms else _widths_dividing(half))
