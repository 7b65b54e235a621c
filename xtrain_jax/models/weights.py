"""The forms that a model's matrices take for LoRA and for calibration."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from xtrain_jax.ops.matmul import matmul
from xtrain_jax.weights.protocol import LowRankSum, Matrix, dense


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Adapted(LowRankSum):
    """The matrix `base + scale · a @ b`, kept in its parts so that the LoRA factors can be trained alone."""

    @functools.partial(jax.jit, static_argnames="dtype", inline=True)
    def dense(self, dtype: DTypeLike) -> jax.Array:
        """Merged in at least float32, and then rounded once."""
        wide = jnp.promote_types(dtype, jnp.float32)
        change = matmul(self.a.astype(wide), self.b.astype(wide))
        return (dense(self.base, wide) + self.scale * change).astype(dtype)

    def applied_to(self, x: jax.Array, matmul: Callable[..., jax.Array]) -> jax.Array:
        return matmul(x, self.dense(x.dtype))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CalibrationObserver(Matrix):
    """A matrix that adds `xᵀ·x` of each `x` that it multiplies to the float32 ref `gram`.

    If `gram` is a vector, it takes the diagonal alone.
    """

    base: Float[Array, "k n"]
    gram: Any

    def record(self, x: jax.Array) -> None:
        rows = x.reshape(-1, x.shape[-1])
        if self.gram.ndim == 1:
            self.gram[...] += jnp.square(rows.astype(jnp.float32)).sum(0)
        else:
            self.gram[...] += matmul(rows, rows, transpose_a=True, preferred_element_type=jnp.float32)

    def applied_to(self, x: jax.Array, matmul: Callable[..., jax.Array]) -> jax.Array:
        self.record(x)
        return matmul(x, self.base)
