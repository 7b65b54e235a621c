"""What a thin product computes, whichever kernel runs it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.formulas import int_packing
from pallas_kernels.formulas.int_packing import PackedInts
from pallas_kernels.gemm.skinny.heuristics import SkinnyPlan, SkinnyShape
from pallas_kernels.primitives import masked, mma_sync
from pallas_kernels.primitives.layouts import Layout, Ref


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Dense:
    """16-bit weights `[k, n]`, or `[n, k]` if `k_minor`. In a kernel they are a ref."""

    array: Any
    k_minor: bool = dataclasses.field(default=False, metadata={"static": True})


type Matrix = Dense | PackedInts


class Operand(NamedTuple):
    """A slab of a tile's weights in registers, as `warp_core.multiply` takes them."""

    values: jax.Array
    scales: Sequence[jax.Array] = ()


class Site(NamedTuple):
    """A tile of `plan.width` outputs, in product number `job`."""

    plan: SkinnyPlan
    job: jax.Array
    tile: jax.Array

    def load(self, ref: Ref, tile: jax.Array | int) -> jax.Array:
        """A tile of `ref`, whose one row or column may stand for all."""
        return masked.load(
            ref, (0, tile), (self.plan.rows, self.plan.width), self.plan.layout, broadcast=True
        )

    def store(self, ref: Ref, tile: jax.Array, y: jax.Array) -> None:
        masked.store(ref, (0, tile), y.astype(ref.dtype), self.plan.layout)


@dataclasses.dataclass(frozen=True)
class SkinnyGemm:
    """16-bit `x[rows, k]` times `n` outputs of each of `matrices`.

    Attributes:
      epilogue: `epilogue(site, extras)` starts whatever loads it needs, before the product. It returns a
        function of the output's refs and of each matrix's float32 tile, which is in `plan.layout`.
      tiles: gives each matrix's tile from the site's. By default they are the same.
      norm: `[k]`, by which `x` is multiplied. The rows' sums of squares before that follow as one more tile,
        since the rest of an RMS norm commutes with the product.
      jobs: for several products, the matrix that each takes from stacks of them, and then their number. One
        past the last matrix gives zeros. `x` has a first axis too, of one for each job or one for all.
      ahead: arrays to bring into the cache for the next kernel.
    """

    x: Any
    matrices: Sequence[Matrix]
    n: int
    out_type: Any
    epilogue: Callable[[Site, Any], Callable[..., None]]
    extras: Any = None
    tiles: Callable[[Site], Sequence[jax.Array]] | None = None
    norm: Any = None
    jobs: Any = None
    ahead: Any = None

    @property
    def shape(self) -> SkinnyShape:
        """As if every matrix were like the largest."""
        (rows, k), jobs = self.x.shape[-2:], 0 if self.jobs is None else len(self.jobs) - 1

        def like(w: Matrix) -> SkinnyShape:
            form = (16, None, w.k_minor) if isinstance(w, Dense) else (w.codes.shape[-2], w.group, False)
            return SkinnyShape(rows, k, self.n, *form, len(self.matrices), self.norm is not None, jobs)

        return max(map(like, self.matrices), key=lambda shape: shape.weight_bytes)

    def tiles_at(self, site: Site) -> Sequence[jax.Array]:
        return self.tiles(site) if self.tiles else [site.tile] * len(self.matrices)

    def zeros(self, plan: SkinnyPlan) -> list[jax.Array]:
        return [mma_sync.zeros(plan.rows, plan.width)] * self.shape.sums

    def add(
        self, sums: Sequence[jax.Array], x: jax.Array, norm: Any, operands: Sequence[Operand], order: Layout
    ) -> list[jax.Array]:
        """`sums` plus one slab's products."""
        squares, one_row = [], self.x.shape[-2] == 1
        if norm is not None:
            squares = [sums[-1] + mma_sync.squares(x, sums[-1].shape[2], order)]
            x = (x * norm).astype(x.dtype)
        pairs = zip(sums, operands, strict=False)
        return [
            mma_sync.multiply(y, w.values, x, order, w.scales, one_row=one_row) for y, w in pairs
        ] + squares

    def begin(self, site: Site, scales_gmem: Sequence[Ref | None], extras_gmem: Any) -> Callable[..., None]:
        """The epilogue, behind what a quantised matrix's sums are still to be multiplied by."""
        factors = []
        for w, tile, ref in zip(self.matrices, self.tiles_at(site), scales_gmem, strict=True):
            quantized = isinstance(w, PackedInts)
            by_column = [site.load(ref, tile)] if quantized and w.group is None else []
            factors.append([1 / int_packing.unit(self.x.dtype), *by_column] if quantized else [])
        store = self.epilogue(site, extras_gmem)

        def scale_and_store(out_gmem: Any, *sums: jax.Array) -> None:
            pairs = zip([*factors, []], sums, strict=False)
            store(out_gmem, *(functools.reduce(jnp.multiply, each, y) for each, y in pairs))

        return scale_and_store
