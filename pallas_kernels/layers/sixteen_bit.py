"""The fused layers in bfloat16 or float16, forwards and backwards, on `[tokens, width]` arrays.

A bias may be None. With `keep`, a forward pass gives the backward pass's residuals after its outputs.
A matrix may be a `LowRankMatrix`, unless a norm is folded into it. Its gradient is then a pair.

An MLP's activation is the epilogue of the GEMM before it, and its gradient is that of the GEMM after it. The
pre-activations `z` are kept, as `[tokens, parts, width]`, and the backward pass recomputes the activation.
Where `keeps_derivative` says so, its derivative and its value are kept instead, which takes less energy.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.formulas.activations import Activation
from pallas_kernels.gemm.dense.gemm import DenseGemm
from pallas_kernels.gemm.dense.matmul import Operand, matmul
from pallas_kernels.gemm.epilogues.elementwise import Fragment, Subtile, in_strips, pad_to_subtiles
from pallas_kernels.gemm.epilogues.store import StoreEpilogue
from pallas_kernels.gemm.epilogues.warp_specialized import LAYOUT, WarpSpecializedEpilogue
from pallas_kernels.gemm.sm90.heuristics import Costs
from pallas_kernels.layers import epilogues, low_rank
from pallas_kernels.layers.low_rank import LowRankMatrix, is_low_rank
from pallas_kernels.primitives.block_map import map_elements
from pallas_kernels.primitives.indexing import broadcast_rows

type Arrays = Sequence[Array]
type Gradients = Sequence[Any]  # None for an absent bias
type AnyMatrix = Array | LowRankMatrix


def _unfolded(dfolded: Array, weight: Array, w: Array) -> tuple[Array, Array]:
    """The float32 gradients of `weight` and `w`, from that of `weight · w`."""
    dfolded = dfolded.astype(jnp.float32)
    dweight = (dfolded * w.astype(jnp.float32)).sum(1)
    return dweight, dfolded * broadcast_rows(weight.astype(jnp.float32), dfolded)


@dataclasses.dataclass(frozen=True)
class FoldedNorm:
    """`z = rms_norm(x, weight) @ w`, with no pass for the norm in either direction.

    That is `scale · (x @ (weight · w))`, so the weight goes into the matrix, and the scale into the epilogue.
    Backwards, the norm's gradient needs the sum of `dz · z` along each row, which is made where `dz` is.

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
    def gemm(self) -> DenseGemm:
        """`z` but for the `scale`."""
        folded = self.w.astype(jnp.float32) * self.weight.astype(jnp.float32)[:, None]
        return DenseGemm(self.x, folded.astype(self.w.dtype))

    def input_gradient(self, scaled: Array, sum_dz_z: Array, residual_grad: Array | None) -> Array:
        """The gradient of `x` plus any `residual_grad`, from `scale · dz` and its row sums against `z`."""
        subtiles = {"x": self.x} | ({} if residual_grad is None else {"residual_grad": residual_grad})

        def finish(fragment: Fragment) -> None:
            def combine(dx: Array, x: Array, *rest: Array) -> list[Array]:
                *added, weight = rest
                return [sum(added, dx * weight) - x * broadcast_rows(shrink, x)]

            shrink = fragment.rows("sum_dz_z") * fragment.rows("scale") * (1 / self.x.shape[1])
            weight = fragment.columns("weight", fragment.column)
            (dx,) = in_strips(combine, fragment.acc, *fragment.inputs, weight)
            fragment.write(dx, Subtile("dx", fragment.column))

        vectors = {"weight": pad_to_subtiles(self.weight), "sum_dz_z": sum_dz_z, "scale": self.scale}
        return DenseGemm(scaled, self.w, (False, True)).fused(
            "norm_gradient",
            finish,
            subtiles | vectors,
            {"dx": jax.ShapeDtypeStruct(self.x.shape, self.x.dtype)},
            reads=lambda column: [Subtile(name, column) for name in subtiles],
        )["dx"]

    def weight_gradients(self, scaled: Array) -> tuple[Array, Array]:
        """The gradients of `weight` and `w`, which both follow from that of `weight · w`."""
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
        self, scaled: Array, sum_dz_z: Array, residual_grad: Array | None, bias: Array | None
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
            dx = self.applied * self.input_gradient(scaled, sum_dz_z, None)
            dx = dx if residual_grad is None else residual_grad + dx
        return dx.astype(self.x.dtype), *self.weight_gradients(scaled), dbias


def _dgrad_gemm(x: Array | None, w: AnyMatrix, dy: Array) -> DenseGemm:
    return low_rank.dgrad(functools.partial(DenseGemm, transposed=(False, True)), x, w, dy)


def _dgrad(x: Array, w: AnyMatrix, dy: Array, added: Array | None = None) -> Array:
    if added is not None:
        return epilogues.linear(_dgrad_gemm(x, w, dy), None, added, measures=False)[0]
    if isinstance(w, LowRankMatrix):
        return _dgrad_gemm(x, w, dy).stored("dx")
    return matmul(Operand(dy[None], True), Operand(w[None], True), dy.dtype)[0]


def _wgrad(x: Array, w: AnyMatrix, dy: Array) -> Any:
    if isinstance(w, LowRankMatrix):
        return w.gradients(x, dy)
    return matmul(Operand(x[None], False), Operand(dy[None], False), x.dtype)[0]


@dataclasses.dataclass(frozen=True)
class NoNorm:
    """`z = x @ w`, in the place of a `FoldedNorm`. It has no `scale`, and needs no row sums."""

    x: Array
    w: AnyMatrix
    scale: None = None

    def in_range(self) -> "NoNorm":
        return self

    @property
    def gemm(self) -> DenseGemm:
        return low_rank.forward(DenseGemm, self.x, self.w)

    def gradients(
        self, dz: Array, sum_dz_z: Any, residual_grad: Array | None, bias: Array | None
    ) -> tuple[Array, None, Any, Array | None]:
        """As `FoldedNorm.gradients`. A caller that sums the columns of `dz` itself passes no `bias`."""
        dbias = None if bias is None else dz.sum(0, dtype=jnp.float32)
        return _dgrad(self.x, self.w, dz, residual_grad), None, _wgrad(self.x, self.w, dz), dbias


type Projection = FoldedNorm | NoNorm


def norm(x: Array, mean_square: Any, weight: Array | None, w: Any, eps: float) -> Projection:
    """`rms_norm(x, weight) @ w`, or `x @ w` with no `weight`, for the functions below to start from."""
    if weight is None:
        return NoNorm(x, w)
    return FoldedNorm(x, pad_to_subtiles(lax.rsqrt(mean_square + eps)), weight, w)


def linear(x: Array, w: Any, bias: Any, added: Any, *, measures: bool) -> Arrays:
    """`x @ w + bias + added` and, if it `measures`, the mean square of each row."""
    if bias is None and added is None and not measures and not is_low_rank(w):
        return [matmul(Operand(x[None], True), Operand(w[None], False), x.dtype)[0]]
    return epilogues.linear(low_rank.forward(DenseGemm, x, w), bias, added, measures=measures)[: 1 + measures]


def linear_backward(x: Array, w: AnyMatrix, dy: Array) -> Gradients:
    """The gradients of `x` and `w`."""
    return _dgrad(x, w, dy), _wgrad(x, w, dy)


def keeps_derivative(activation: Activation, *, folds_norm: bool, has_low_rank: bool) -> bool:
    """Whether `mlp` keeps the activation's derivative and value, and not `z`.

    That takes the memory of the value, but the backward epilogue only multiplies. With a gate, that is worth
    it only for LoRA on `down`, which would read a recomputed value twice. A folded norm needs `z`, and a
    `custom_vjp` need not be linear in its cotangent.
    """
    return (activation.parts == 1 or has_low_rank) and not folds_norm and not activation.has_custom_vjp


def _keeps_derivative(norm: Projection, activation: Activation, down: AnyMatrix) -> bool:
    return keeps_derivative(activation, folds_norm=norm.scale is not None, has_low_rank=is_low_rank(down))


def mlp(
    norm: Projection, bias: Any, activation: Activation, down: Any, *added: Any, measures: bool, keep: bool
) -> Arrays:
    """`linear` of `activation(norm + bias)` and `down`, with the bias and the residual that are `added`."""
    kept = ("derivative" if _keeps_derivative(norm, activation, down) else "z") if keep else None
    hidden, *residuals = epilogues.activated(norm.gemm, norm.scale, bias, activation, down.shape[0], kept)
    return *linear(hidden, down, *added, measures=measures), *residuals, *[hidden] * (kept == "derivative")


def mlp_backward(
    norm: Projection, bias: Any, activation: Activation, down: Any, saved: Arrays, dy: Array, added: Any
) -> Gradients:
    """The gradients of the norm's `x` (plus any `added`), `weight` and `w`, of `bias` and of `down`."""
    norm, tokens, width = norm.in_range(), len(dy), down.shape[0]
    if _keeps_derivative(norm, activation, down):
        derivative, hidden = saved[-2:]
        dz, dbias = epilogues.times(_dgrad_gemm(hidden, down, dy), derivative, sums=bias is not None)
        return *cast(NoNorm, norm).gradients(dz, None, added, None)[:3], dbias, _wgrad(hidden, down, dy)
    # A folded norm's gradient needs the rows' sums. Otherwise the columns' are the bias's gradient.
    summed = "rows" if norm.scale is not None else None if bias is None else "columns"

    def finish(dhidden: Array, *z: Array) -> list[Array]:
        results = map_elements(activation.backward, [*z, dhidden], LAYOUT)
        if summed != "rows":
            return results
        return [*results, functools.reduce(jnp.add, map(jnp.multiply, results, z)).sum(1)]

    outputs = [jax.ShapeDtypeStruct((tokens, parts, width), dy.dtype) for parts in (activation.parts, 1)]
    epilogue = WarpSpecializedEpilogue(
        finish, (norm.scale, [saved[-1].reshape(outputs[0].shape)]), outputs, summed
    )
    gemm = _dgrad_gemm(None, down, dy)
    (dz, hidden), sums = gemm.run("activation_gradient", gemm.plan(epilogue.costs), epilogue)
    ddown, sums = _wgrad(hidden.reshape(tokens, -1), down, dy), sums.sum(0) if summed else sums
    *gradients, dbias = norm.gradients(dz.reshape(tokens, -1), sums, added, bias)
    return *gradients, sums[:, :width].ravel() if summed == "columns" else dbias, ddown
