"""The forms that a layer's matrix `[in, out]` may take, and the one place where a layer applies one."""

from typing import Protocol, runtime_checkable

import jax
from jax import lax

from pallas_kernels.formulas.fp8_scaling import RoundedMatrix
from xtrain_jax.ops.matmul import matmul
from xtrain_jax.weights.fp8 import without_codes
from xtrain_jax.weights.quantized import QuantizedArray


@runtime_checkable
class Matrix(Protocol):
    """A pytree that stands for a matrix and multiplies in its own way, as LoRA's factors do."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def applied_to(self, x: jax.Array) -> jax.Array:
        """`x @ self`."""
        ...


type Weight = jax.Array | QuantizedArray | RoundedMatrix | Matrix


def project(x: jax.Array, weight: Weight, bias: jax.Array | None = None) -> jax.Array:
    """`x @ weight + bias`, in the product's dtype."""
    y = weight.applied_to(x) if isinstance(weight, Matrix) else matmul(x, without_codes(weight))
    return y if bias is None else (y + lax.broadcast_to_rank(bias, y.ndim)).astype(y.dtype)
