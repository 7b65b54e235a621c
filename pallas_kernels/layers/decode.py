"""A transformer layer's skinny GEMMs for decoding, each fused with what comes before and after it.

They are bound by the weights' bytes, or by the latency of one load. So each loads its weights, its
activations and whatever its epilogue needs at once. An RMS norm in front costs no pass of its own: its
weights scale the activations as they arrive, and its factor for each row scales the sums.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from pallas_kernels.formulas.activations import Activation
from pallas_kernels.gemm.skinny import matmul, problem
from pallas_kernels.gemm.skinny.heuristics import ALL_WIDTHS
from pallas_kernels.gemm.skinny.links import ROW_LAYOUT, GemmLink, Link, RowLink
from pallas_kernels.gemm.skinny.problem import SkinnyEpilogue, SkinnyGemm, SkinnyTile, Store, WeightTiles
from pallas_kernels.primitives.block_map import map_elements
from pallas_kernels.primitives.indexing import broadcast_along
from pallas_kernels.primitives.layouts import Ref

type RunLink = Callable[[Link], Any] | None


@dataclasses.dataclass(frozen=True)
class SkinnyLinear:
    """`rms_norm(x, norm) @ w + bias`, where `norm` and `bias` may be None.

    `prefetch` are arrays to bring into L2 for the next kernel. Within a chain, `run_link` replaces a launch.
    """

    x: Any
    w: problem.Matrix
    outputs: int
    norm: Any = None
    bias: Any = None
    prefetch: Any = None
    eps: float = 0.0
    run_link: RunLink = None

    def run(self, name: str, gemm: SkinnyGemm, widths: tuple[int, ...] = ALL_WIDTHS) -> Any:
        return self.run_link(GemmLink(gemm, min(widths))) if self.run_link else matmul.run(name, gemm, widths)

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
    return linear.run("skinny_project", linear.gemm(out_type, epilogue, residual))


def norm_link(weight: jax.Array, eps: float, x: jax.Array, *residual: jax.Array) -> RowLink:
    """`rms_norm(x, weight)`, plus any `residual`, for a chain."""

    def normed(gain: jax.Array, *rows: jax.Array) -> jax.Array:
        *added, y = rows
        factor = lax.rsqrt((y * y).sum(1) * (1 / x.shape[1]) + eps)
        return sum(added, y * broadcast_along(factor, y.shape, 0, ROW_LAYOUT) * gain)

    return RowLink([weight[None], *residual, x], normed)


def widths_dividing(distance: int) -> tuple[int, ...]:
    """The tile widths for pairs of columns that lie `distance` apart, which is a multiple of 16."""
    return tuple(width for width in ALL_WIDTHS if distance % width == 0)


def activate(linear: SkinnyLinear, activation: Activation) -> jax.Array:
    """`activation` of `linear`, or of its two halves, each a multiple of 16 wide."""
    width, gated = linear.outputs // activation.parts, activation.parts == 2

    def pairs(tile: SkinnyTile) -> list[jax.Array]:
        return [tile.n, tile.n + width // tile.plan.width]

    def epilogue(tile: SkinnyTile, _: None) -> Store:
        def store(out_gmem: Ref, *parts: jax.Array) -> None:
            tile.store(out_gmem, tile.n, *map_elements(activation.forward, parts, tile.plan.layout))

        return store

    out_type = jax.ShapeDtypeStruct((len(linear.x), width), linear.x.dtype)
    gemm = linear.gemm(out_type, epilogue, pairs=pairs if gated else None)
    return linear.run("skinny_activation", gemm, widths_dividing(width) if gated else ALL_WIDTHS)
