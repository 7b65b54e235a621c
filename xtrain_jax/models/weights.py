"""The forms that the model's matrices `[in, out]` may take, beyond plain and quantised arrays."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from xtrain_jax.ops.matmul import matmul
from xtrain_jax.weights.prefetched import Queued
from xtrain_jax.weights.quantized import QuantizedArray


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Adapted:
    """The matrix `base + scale · a @ b`, kept in its parts so that the LoRA factors can be trained alone."""

    base: Float[Array, "k n"] | QuantizedArray
    a: Float[Array, "k rank"]
    b: Float[Array, "rank n"]
    scale: float = dataclasses.field(default=1.0, metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape

    def applied_to(self, x: jax.Array) -> jax.Array:
        """The factors are cast to `x`'s dtype, so they may be kept in float32."""
        low_rank = matmul(x, self.a.astype(x.dtype)) * self.scale
        return matmul(x, self.base) + matmul(low_rank, self.b.astype(x.dtype))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Observed:
    """A matrix that adds `xᵀ·x` of each `x` that it multiplies to the float32 ref `gram`.

    If `gram` is a vector, it takes the diagonal alone.
    """

    base: Float[Array, "k n"]
    gram: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape

    def record(self, x: jax.Array) -> None:
        rows = x.reshape(-1, x.shape[-1])
        if self.gram.ndim == 1:
            self.gram[...] += jnp.square(rows.astype(jnp.float32)).sum(0)
        else:
            self.gram[...] += matmul(rows, rows, transpose_a=True, preferred_element_type=jnp.float32)

    def applied_to(self, x: jax.Array) -> jax.Array:
        self.record(x)
        return matmul(x, self.base)


type Weight = jax.Array | QuantizedArray | Adapted | Observed | Queued


def is_weight(node: Any) -> bool:
    """For `is_leaf`, so that a walk over the params meets each matrix whole."""
    return isinstance(node, QuantizedArray | Adapted | Observed | Queued)


def dense(weight: jax.Array | QuantizedArray | Adapted, dtype: DTypeLike) -> jax.Array:
    """`weight` as a plain array: dequantised and merged in at least float32, and then rounded once."""
    if isinstance(weight, Adapted):
        wide = jnp.promote_types(dtype, jnp.float32)
        change = matmul(weight.a.astype(wide), weight.b.astype(wide))
        return (dense(weight.base, wide) + weight.scale * change).astype(dtype)
    return weight.dequantize(dtype) if isinstance(weight, QuantizedArray) else weight.astype(dtype)
