"""A transformer layer's products for a few tokens, each one launch with what comes before and after it.

They are bound by the weights' bytes, or by one trip to memory. So each loads its weights, its activations
and whatever its epilogue needs at once, and an RMS norm in front costs no pass of its own: its weights
scale the activations as they arrive, and its factor for each row scales the sums.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.formulas import activations
from pallas_kernels.formulas.int_packing import PackedInts
from pallas_kernels.gemm.skinny import matmul
from pallas_kernels.gemm.skinny.heuristics import WIDTHS
from pallas_kernels.gemm.skinny.problem import Dense, Site, SkinnyGemm
from pallas_kernels.primitives.indexing import divide, spread
from pallas_kernels.primitives.layouts import Ref
from pallas_kernels.rowwise import rope

_HALVES = rope.Rotation(offset=0, reads_adjacent=False, writes_adjacent=False)


@dataclasses.dataclass(frozen=True)
class SkinnyLinear:
    """`rms_norm(x, norm) @ w + bias`, where `norm` and `bias` may be None.

    Attributes:
      w: 16-bit floats `[k, outputs]`, or `[outputs, k]` if `k_minor`; or with `scales`, stored codes.
      group: how many inputs share a scale, or None for all.
    """

    x: Any
    w: Any
    outputs: int
    scales: Any = None
    norm: Any = None
    bias: Any = None
    ahead: Any = None
    eps: float = 0.0
    group: int | None = None
    k_minor: bool = False

    def product(
        self,
        out_type: Any,
        epilogue: Callable[[Site, Any], Callable[..., None]],
        extras: Any = None,
        pairs: Callable[[Site], Sequence[jax.Array]] | None = None,
    ) -> SkinnyGemm:
        """`epilogue` is as for a `Product`, with the results for a site's tile, or for its two `pairs`."""
        count = 2 if pairs else 1

        def normed_and_biased(site: Site, refs: Any) -> Callable[..., None]:
            (bias_gmem, extras_gmem), tiles = refs, pairs(site) if pairs else [site.tile]
            biases = [None if bias_gmem is None else site.load(bias_gmem, tile) for tile in tiles]
            store = epilogue(site, extras_gmem)

            def finish(out_gmem: Any, *sums: jax.Array) -> None:
                if self.norm is not None:
                    factor = lax.rsqrt(sums[-1] * (1 / self.x.shape[1]) + self.eps)
                    sums = tuple(y * factor for y in sums[:-1])
                store(
                    out_gmem,
                    *(y if b is None else y + b.astype(y.dtype) for y, b in zip(sums, biases, strict=True)),
                )

            return finish

        w = (
            Dense(self.w, self.k_minor)
            if self.scales is None
            else PackedInts(self.w, self.scales, self.group)
        )
        extras = None if self.bias is None else self.bias[None], extras
        sizes = self.x, [w] * count, self.outputs // count, out_type
        return SkinnyGemm(*sizes, normed_and_biased, extras, pairs, self.norm, ahead=self.ahead)


class HeadNorms(NamedTuple):
    """The weights of an RMS norm on each head of the queries, and of the keys."""

    q: Any
    k: Any


def project(linear: SkinnyLinear, residual: jax.Array | None) -> jax.Array:
    """`linear + residual`."""

    def epilogue(site: Site, residual_gmem: Ref) -> Callable[..., None]:
        old = None if residual_gmem is None else site.load(residual_gmem, site.tile)
        return lambda out_gmem, y: site.store(
            out_gmem, site.tile, y if old is None else y + old.astype(y.dtype)
        )

    out_type = jax.ShapeDtypeStruct((len(linear.x), linear.outputs), linear.x.dtype)
    return matmul.run("thin_project", linear.product(out_type, epilogue, residual))


def _dividing(distance: int) -> tuple[int, ...]:
    """The widths for pairs of columns that lie `distance` apart, which is a multiple of 16."""
    return tuple(width for width in WIDTHS if distance % width == 0)


def swiglu(linear: SkinnyLinear) -> jax.Array:
    """`silu(gate) · up` of the two halves of `linear`, each a multiple of 16 wide."""
    half = linear.outputs // 2

    def pairs(site: Site) -> list[jax.Array]:
        return [site.tile, site.tile + half // site.plan.width]

    def epilogue(site: Site, _: None) -> Callable[..., None]:
        return lambda out_gmem, gate, up: site.store(out_gmem, site.tile, activations.swiglu(gate, up))

    out_type = jax.ShapeDtypeStruct((len(linear.x), half), linear.x.dtype)
    return matmul.run("thin_swiglu", linear.product(out_type, epilogue, pairs=pairs), widths=_dividing(half))


def _normed_head(
    site: Site, halves: Sequence[jax.Array], weights: Sequence[jax.Array], eps: float
) -> list[Any]:
    a, b = halves
    factor = lax.rsqrt((a * a + b * b).sum(1) * (0.5 / a.shape[1]) + eps)
    factor = spread(factor, a.shape, 0, site.plan.layout)
    return [x * factor * w.astype(x.dtype) for x, w in zip(halves, weights, strict=True)]


def queries_keys_values(
    linear: SkinnyLinear,
    positions: jax.Array,
    table: jax.Array,
    norms: HeadNorms | None,
    *,
    kv_heads: int,
) -> tuple[jax.Array, ...]:
    """The three parts of `linear`, as `[rows, heads · dim]`, with RoPE after `norms` on the first two.

    Args:
      table: `[3, dim / 2]`, as `angles.split` makes it. Half a head is a multiple of 16 wide, and with
        `norms` it is one tile: 16, 32 or 64.
    """
    half, rows = table.shape[1], len(linear.x)
    heads = linear.outputs // (2 * half) - 2 * kv_heads
    counts, firsts = (heads, kv_heads, kv_heads), (0, heads, heads + kv_heads)

    def locate(site: Site) -> tuple[jax.Array, jax.Array]:
        """The head, and which of the tiles in its half."""
        return divide(site.tile, half // site.plan.width)

    def pairs(site: Site) -> list[jax.Array]:
        head, piece = locate(site)
        return [(2 * head + i) * (half // site.plan.width) + piece for i in range(2)]

    def epilogue(site: Site, refs: Any) -> Callable[..., None]:
        (positions_gmem, table_gmem, norms_gmem), (head, piece) = refs, locate(site)
        places = site.load(positions_gmem, 0)
        spectrum = [site.load(table_gmem.at[pl.ds(i, 1)], piece) for i in range(3)]
        weights = [[site.load(ref, i) for i in range(2)] for ref in norms_gmem or ()]

        def store(out_gmem: Ref, part: int, halves: Sequence[jax.Array]) -> None:
            @pl.when((head >= firsts[part]) & (head < firsts[part] + counts[part]))
            def _() -> None:
                ys = halves
                if part < 2:
                    ys = _normed_head(site, ys, weights[part], linear.eps) if weights else ys
                    ys = rope.rotate(ys[0], ys[1], *_HALVES.cos_sin(places, spectrum))
                for tile, y in zip(pairs(site), ys, strict=True):
                    site.store(out_gmem, tile - 2 * half // site.plan.width * firsts[part], y)

        def store_any(outs: Sequence[Ref], *halves: jax.Array) -> None:
            for part, out_gmem in enumerate(outs):
                store(out_gmem, part, halves)

        return store_any

    out_type = tuple(jax.ShapeDtypeStruct((rows, count * 2 * half), linear.x.dtype) for count in counts)
    extras = positions[:, None], table, norms and HeadNorms(*(weight[None] for weight in norms))
    product = linear.product(out_type, epilogue, extras, pairs)
    return matmul.run("thin_qkv", product, widths=(half,) if norms else _dividing(half))
