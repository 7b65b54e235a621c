"""RMSNorm in front of a product, with no pass of its own in either direction.

`z = (x · scale · weight) @ w` is `scale · (x @ (weight · w))`, where `scale` is a number for each row. So
the weight goes into the matrix, and the scale into the epilogue. Backwards, the norm's gradient needs the
sum of `dz · z` along each row, which is made where `dz` is.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.formulas.dtypes import accumulation_dtype
from pallas_kernels.gemm.dense.gemm import DenseGemm
from pallas_kernels.gemm.epilogues.elementwise import Panel, Piece, in_strips, whole_panels
from pallas_kernels.gemm.epilogues.store import Store
from pallas_kernels.gemm.sm90 import heuristics
from pallas_kernels.primitives.indexing import by_row


def fold(w: jax.Array, weight: jax.Array) -> jax.Array:
    """The matrix that a norm's input itself is multiplied by."""
    return (
        w.astype(accumulation_dtype(w.dtype)) * weight.astype(accumulation_dtype(w.dtype))[:, None]
    ).astype(w.dtype)


def unfolded(dfolded: jax.Array, weight: jax.Array, w: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The float32 gradients of `weight` and `w`, from that of their `fold`."""
    dfolded = dfolded.astype(jnp.float32)
    return (dfolded * w.astype(jnp.float32)).sum(1), dfolded * by_row(weight.astype(jnp.float32), dfolded)


@dataclasses.dataclass(frozen=True)
class FoldedNorm:
    """`rms_norm(x, weight) @ w`.

    Attributes:
      scale: the norm's factor for each row, padded to `whole_panels`.
      applied: None, or factors `[rows, 1]` that the norm's input was multiplied by to make `x`.
    """

    x: jax.Array
    scale: jax.Array
    weight: jax.Array
    w: jax.Array
    applied: jax.Array | None = None

    def in_range(self) -> "FoldedNorm":
        """For the backward pass. Float16 has too little range for `scale · dz`, so there `x` is scaled."""
        if self.x.dtype != jnp.float16:
            return self
        applied = self.scale[: len(self.x), None]
        unit = (self.x * applied).astype(self.x.dtype)
        return dataclasses.replace(self, x=unit, scale=jnp.ones_like(self.scale), applied=applied)

    @property
    def folded(self) -> jax.Array:
        return fold(self.w, self.weight)

    @property
    def product(self) -> DenseGemm:
        """`z`, but for the `scale`."""
        return DenseGemm(self.x, self.folded)

    def input_gradient(self, scaled: jax.Array, stretch: jax.Array, passed: jax.Array) -> jax.Array:
        """`passed` plus the gradient of `x`, from `scale · dz` and its padded row sums against `z`."""

        def finish(piece: Piece) -> None:
            def joined(dx: jax.Array, x: jax.Array, passed: jax.Array, weight: jax.Array) -> list[jax.Array]:
                return [dx * weight + passed - x * by_row(shrink, x)]

            shrink = piece.rows("stretch") * piece.rows("scale") * (1 / self.x.shape[1])
            (dx,) = in_strips(joined, piece.sums, *piece.inputs, piece.columns("weight", piece.column))
            piece.write(dx, Panel("dx", piece.column))

        product, weight = DenseGemm(scaled, self.w, (False, True)), whole_panels(self.weight)
        return product.fused(
            "norm_gradient",
            finish,
            {"x": self.x, "passed": passed, "weight": weight, "stretch": stretch, "scale": self.scale},
            {"dx": jax.ShapeDtypeStruct(self.x.shape, self.x.dtype)},
            reads=lambda column: [Panel("x", column), Panel("passed", column)],
        )["dx"]

    def weight_gradients(self, scaled: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The gradients of `weight` and `w`, which both follow from that of `folded`."""
        product, weight = DenseGemm(self.x, scaled, (True, False)), self.weight

        def finish(piece: Piece) -> None:
            dweight, dw = unfolded(piece.sums, piece.rows("weight"), *piece.inputs)
            piece.write(dw, Panel("dw", piece.column))
            piece.write_rows("dweight", dweight)

        tiling = heuristics.choose(product.problem, heuristics.Costs())
        if tiling.splits > 1:  # XLA adds the splits, and does the rest in the same pass.
            store = Store(jnp.float32, tiling)
            dweight, dw = unfolded(store.total(product.run("gemm_split", tiling, store))[0], weight, self.w)
        else:
            out = product.fused(
                "norm_weight_gradients",
                finish,
                {"w": self.w, "weight": whole_panels(weight)},
                {"dw": jax.ShapeDtypeStruct(self.w.shape, self.w.dtype), "dweight": product.row_sums_type()},
                reads=lambda column: [Panel("w", column)],
            )
            dweight, dw = out["dweight"].sum(0)[: len(weight)], out["dw"]
        return dweight.astype(self.weight.dtype), dw.astype(self.w.dtype)

    def gradients(
        self, scaled: jax.Array, stretch: jax.Array, passed: jax.Array, bias: jax.Array | None
    ) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array | None]:
        """Of `x`, `weight`, `w` and a `bias` that was added to `z`, and so counted in `stretch`."""
        dbias = None
        if bias is not None:
            dz = scaled.astype(jnp.float32)
            stretch -= whole_panels((dz * bias.astype(jnp.float32)[None]).sum(1))
            dbias = (dz / self.scale[: len(dz), None]).sum(0).astype(bias.dtype)
        if self.applied is None:
            dx = self.input_gradient(scaled, stretch, passed)
        else:
            dx = passed + self.applied * self.input_gradient(scaled, stretch, jnp.zeros_like(passed))
        return dx.astype(passed.dtype), *self.weight_gradients(scaled), dbias


def normed(x: jax.Array, mean_square: jax.Array, weight: jax.Array, w: jax.Array, eps: float) -> FoldedNorm:
    return FoldedNorm(x, whole_panels(lax.rsqrt(mean_square + eps)), weight, w)
