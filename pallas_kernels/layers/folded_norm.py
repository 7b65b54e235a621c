"""RMSNorm in front of a GEMM, with no pass of its own in either direction.

`z = (x · scale · weight) @ w` is `scale · (x @ (weight · w))`, where `scale` is a number for each row. So
the weight goes into the matrix, and the scale into the epilogue. Backwards, the norm's gradient needs the
sum of `dz · z` along each row, which is made where `dz` is.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.gemm.dense.gemm import DenseGemm
from pallas_kernels.gemm.epilogues.elementwise import Fragment, Subtile, in_strips, pad_to_subtiles
from pallas_kernels.gemm.epilogues.store import StoreEpilogue
from pallas_kernels.gemm.sm90.heuristics import Costs
from pallas_kernels.primitives.indexing import broadcast_rows


def _unfolded(dfolded: Array, weight: Array, w: Array) -> tuple[Array, Array]:
    """The float32 gradients of `weight` and `w`, from that of `weight · w`."""
    dfolded = dfolded.astype(jnp.float32)
    dweight = (dfolded * w.astype(jnp.float32)).sum(1)
    return dweight, dfolded * broadcast_rows(weight.astype(jnp.float32), dfolded)


@dataclasses.dataclass(frozen=True)
class FoldedNorm:
    """`rms_norm(x, weight) @ w`.

    Attributes:
      scale: the norm's factor for each row, through `pad_to_subtiles`.
      applied: None, or factors `[rows, 1]` that the norm's input was multiplied by to make `x`.
    """

    x: Array
    scale: Array
    weight: Array
    w: Array
    applied: Array | None = None

    def in_range(self) -> "FoldedNorm":
        """For the backward pass. Float16 has too little range for `scale · dz`, so there `x` is scaled."""
        if self.x.dtype != jnp.float16:
            return self
        applied = self.scale[: len(self.x), None]
        unit = (self.x * applied).astype(self.x.dtype)
        return dataclasses.replace(self, x=unit, scale=jnp.ones_like(self.scale), applied=applied)

    @property
    def folded(self) -> Array:
        """The matrix that `x` itself is multiplied by."""
        return (self.w.astype(jnp.float32) * self.weight.astype(jnp.float32)[:, None]).astype(self.w.dtype)

    def input_gradient(self, scaled: Array, sum_dz_z: Array, residual_grad: Array) -> Array:
        """`residual_grad` plus the gradient of `x`, from `scale · dz` and its padded row sums against `z`."""

        def finish(fragment: Fragment) -> None:
            def combine(dx: Array, x: Array, residual_grad: Array, weight: Array) -> list[Array]:
                return [dx * weight + residual_grad - x * broadcast_rows(shrink, x)]

            shrink = fragment.rows("sum_dz_z") * fragment.rows("scale") * (1 / self.x.shape[1])
            weight = fragment.columns("weight", fragment.column)
            (dx,) = in_strips(combine, fragment.acc, *fragment.inputs, weight)
            fragment.write(dx, Subtile("dx", fragment.column))

        vectors = {"weight": pad_to_subtiles(self.weight), "sum_dz_z": sum_dz_z, "scale": self.scale}
        return DenseGemm(scaled, self.w, (False, True)).fused(
            "norm_gradient",
            finish,
            {"x": self.x, "residual_grad": residual_grad, **vectors},
            {"dx": jax.ShapeDtypeStruct(self.x.shape, self.x.dtype)},
            reads=lambda column: [Subtile("x", column), Subtile("residual_grad", column)],
        )["dx"]

    def weight_gradients(self, scaled: Array) -> tuple[Array, Array]:
        """The gradients of `weight` and `w`, which both follow from that of `folded`."""
        gemm, weight = DenseGemm(self.x, scaled, (True, False)), self.weight

        def finish(fragment: Fragment) -> None:
            dweight, dw = _unfolded(fragment.acc, fragment.rows("weight"), *fragment.inputs)
            fragment.write(dw, Subtile("dw", fragment.column))
            fragment.write_rows("dweight", dweight)

        config = gemm.plan(Costs())
        if config.k_splits > 1:  # XLA adds the split-K partial sums, and does the rest in the same pass.
            dfolded = gemm.total("gemm_split", config, StoreEpilogue(jnp.float32))
            dweight, dw = _unfolded(dfolded, weight, self.w)
        else:
            out = gemm.fused(
                "norm_weight_gradients",
                finish,
                {"w": self.w, "weight": pad_to_subtiles(weight)},
                {"dw": jax.ShapeDtypeStruct(self.w.shape, self.w.dtype), "dweight": gemm.row_sums_type()},
                reads=lambda column: [Subtile("w", column)],
            )
            dweight, dw = out["dweight"].sum(0)[: len(weight)], out["dw"]
        return dweight.astype(self.weight.dtype), dw.astype(self.w.dtype)

    def gradients(
        self, scaled: Array, sum_dz_z: Array, residual_grad: Array, bias: Array | None
    ) -> tuple[Array, Array, Array, Array | None]:
        """Of `x`, `weight`, `w` and a `bias` that was added to `z`, and so counted in `sum_dz_z`."""
        dbias = None
        if bias is not None:
            dz = scaled.astype(jnp.float32)
            sum_dz_z -= pad_to_subtiles((dz * bias.astype(jnp.float32)[None]).sum(1))
            dbias = (dz / self.scale[: len(dz), None]).sum(0).astype(bias.dtype)
        if self.applied is None:
            dx = self.input_gradient(scaled, sum_dz_z, residual_grad)
        else:
            dunit = self.input_gradient(scaled, sum_dz_z, jnp.zeros_like(residual_grad))
            dx = residual_grad + self.applied * dunit
        return dx.astype(residual_grad.dtype), *self.weight_gradients(scaled), dbias
