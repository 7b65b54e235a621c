"""What a thin product computes, whichever kernel runs it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels import blocks
from pallas_kernels.blocks import Layout, Ref
from pallas_kernels.gemm import codes, warp_core
from pallas_kernels.gemm.codes import Weights
from pallas_kernels.thin.planning import Plan, Shape


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Dense:
    """16-bit weights `[k, n]`, or `[n, k]` if `k_minor`. In a kernel they are a ref."""

    array: Any
    k_minor: bool = dataclasses.field(default=False, metadata={"static": True})


type Matrix = Dense | Weights


class Operand(NamedTuple):
    """A slab of a tile's weights in registers, as `warp_core.multiply` takes them."""

    values: jax.Array
    scales: Sequence[jax.Array] = ()


class Site(NamedTuple):
    """A tile of `plan.width` outputs, in product number `job`."""

    plan: Plan
    job: jax.Array
    tile: jax.Array

    def load(self, ref: Ref, tile: jax.Array | int) -> jax.Array:
        """A tile of `ref`, whose one row or column may stand for all."""
        return blocks.load(
            ref, (0, tile), (self.plan.rows, self.plan.width), self.plan.layout, broadcast=True
        )

    def store(self, ref: Ref, tile: jax.Array, y: jax.Array) -> None:
        blocks.store(ref, (0, tile), y.astype(ref.dtype), self.plan.layout)


@dataclasses.dataclass(frozen=True)
class Product:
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
    def shape(self) -> Shape:
        """As if every matrix were like the largest."""
        (rows, k), jobs = self.x.shape[-2:], 0 if self.jobs is None else len(self.jobs) - 1

        def like(w: Matrix) -> Shape:
            form = (16, None, w.k_minor) if isinstance(w, Dense) else (w.codes.shape[-2], w.group, False)
            return Shape(rows, k, self.n, *form, len(self.matrices), self.norm is not None, jobs)

        return max(map(like, self.matrices), key=lambda shape: shape.weight_bytes)

    def tiles_at(self, site: Site) -> Sequence[jax.Array]:
        return self.tiles(site) if self.tiles else [site.tile] * len(self.matrices)

    def zeros(self, plan: Plan) -> list[jax.Array]:
        return [warp_core.zeros(plan.rows, plan.width)] * self.shape.sums

    def add(
        self, sums: Sequence[jax.Array], x: jax.Array, norm: Any, operands: Sequence[Operand], order: Layout
    ) -> list[jax.Array]:
        """`sums` plus one slab's products."""
        squares, one_row = [], self.x.shape[-2] == 1
        if norm is not None:
            squares = [sums[-1] + warp_core.squares(x, sums[-1].shape[2], order)]
            x = (x * norm).astype(x.dtype)
        pairs = zip(sums, operands, strict=False)
        return [
            warp_core.multiply(y, w.values, x, order, w.scales, one_row=one_row) for y, w in pairs
        ] + squares

    def begin(self, site: Site, scales_gmem: Sequence[Ref | None], extras_gmem: Any) -> Callable[..., None]:
        """The epilogue, behind what a quantised matrix's sums are still to be multiplied by."""
        factors = []
        for w, tile, ref in zip(self.matrices, self.tiles_at(site), scales_gmem, strict=True):
            quantized = isinstance(w, Weights)
            by_column = [site.load(ref, tile)] if quantized and w.group is None else []
            factors.append([1 / codes.unit(self.x.dtype), *by_column] if quantized else [])
        store = self.epilogue(site, extras_gmem)

        def scale_and_store(out_gmem: Any, *sums: jax.Array) -> None:
            pairs = zip([*factors, []], sums, strict=False)
            store(out_gmem, *(functools.reduce(jnp.multiply, each, y) for each, y in pairs))

        return scale_and_store
