"""The three fp8 products of `y = x @ w`, alone and behind a norm.

Each array is rounded once, and its codes serve both of its products. A backward pass asks again for the codes
that the forward pass made, by the very same call, and so XLA keeps those unless the layer is recomputed.
"""

from typing import Any, NamedTuple

import jax
from jax.typing import DTypeLike

from pallas_kernels.fp8 import scaling
from pallas_kernels.fp8.product import Fp8Product
from pallas_kernels.fp8.rows import quantized, swiglu, swiglu_gradient
from pallas_kernels.fp8.scaling import Rows
from pallas_kernels.fp8.turning import turned
from pallas_kernels.gemm.fused_epilogue import whole_panels
from pallas_kernels.layers.normed import Normed, fold, unfolded


class Weights(NamedTuple):
    """A matrix's one scale, and its codes as `[outputs, inputs]` and as `[inputs, outputs]`."""

    scale: jax.Array
    turned: jax.Array
    straight: jax.Array

    def forwards(self, x: Rows, dtype: DTypeLike, *factors: jax.Array) -> Fp8Product:
        """`x @ self`, with its rows times any further `factors`."""
        return Fp8Product(x.codes, self.turned, factors=(x.scales, self.scale, *factors), result_dtype=dtype)

    def backwards(self, dy: Rows, dtype: DTypeLike) -> Fp8Product:
        """`dy @ self.T`."""
        return Fp8Product(dy.codes, self.straight, factors=(dy.scales, self.scale), result_dtype=dtype)


@jax.jit
def weights(w: jax.Array, norm_weight: jax.Array | None = None) -> Weights:
    """Of `w`, or of `fold(w, norm_weight)`, which is never stored."""
    peak = scaling.peak_of(w if norm_weight is None else fold(w, norm_weight))
    return Weights._make(turned(w, norm_weight, peak, also_straight=True))


def over_tokens(a: Rows, b: Rows, dtype: DTypeLike) -> Fp8Product:
    """`a.T @ b`, for which only `b` is copied."""
    scale, codes = turned(b.codes, *scaling.token_weights(a, b))
    return Fp8Product(a.codes, codes, transposed=(True, True), factors=(scale,), result_dtype=dtype)


def weight_gradient(x: Rows, dy: Rows, dtype: DTypeLike) -> jax.Array:
    swapped = scaling.takes_weights(x, dy)
    a, b = (dy, x) if swapped else (x, dy)
    return over_tokens(a, b, dtype).stored("dw", transposed=swapped)


def product(x: jax.Array | Rows, w: jax.Array) -> Fp8Product:
    return weights(w).forwards(quantized(x), w.dtype)


def gradients(x: jax.Array | Rows, w: jax.Array, dy: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Of `x` and `w`."""
    rows = quantized(dy)
    return weights(w).backwards(rows, w.dtype).stored("dx"), weight_gradient(quantized(x), rows, w.dtype)


class Fp8Normed(Normed):
    """What is rounded is `x` itself and the folded matrix. A `scaled` gradient may be `Rows` already."""

    @property
    def product(self) -> Fp8Product:
        return weights(self.w, self.weight).forwards(quantized(self.x), self.x.dtype)

    def pulled(self, scaled: jax.Array | Rows) -> tuple[Fp8Product, None]:
        return weights(self.w, self.weight).backwards(quantized(scaled), self.x.dtype), None

    def weight_gradients(self, scaled: jax.Array | Rows) -> tuple[jax.Array, jax.Array]:
        dfolded = weight_gradient(quantized(self.x), quantized(scaled), self.w.dtype)
        dweight, dw = unfolded(dfolded, self.weight, self.w)
        return dweight, dw.astype(self.w.dtype)


def mlp(norm: Normed, down: jax.Array) -> tuple[Fp8Product, jax.Array]:
    """A SwiGLU network's second product, ready to run, and the result of its first."""
    first = weights(norm.w, norm.weight).forwards(quantized(norm.x), norm.x.dtype, norm.scale)
    gate_up = first.stored("gate_up")
    return product(swiglu(gate_up), down), gate_up


def mlp_gradients(
    norm: Normed, gate_up: jax.Array, down: jax.Array, dy: jax.Array
) -> tuple[Any, jax.Array, jax.Array]:
    """What `Normed.gradients` takes, the gradient of `gate_up` and its row sums; and that of `down`."""
    dhidden, ddown = gradients(swiglu(gate_up), down, dy)
    scaled, stretch = swiglu_gradient(gate_up, dhidden, norm.scale)
    return scaled, whole_panels(stretch), ddown
