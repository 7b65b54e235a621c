"""A matrix with layout and prefetch hints for decoding."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax.typing import DTypeLike

from xtrain_jax.weights.protocol import Matrix, dense
from xtrain_jax.weights.quantized import QuantizedArray


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Queued(Matrix):
    """A weight for `linear`, `norm_qkv` and `norm_mlp`, with hints for their speed on few tokens.

    Attributes:
      matrix: `[in, out]`, or if `transposed` `[out, in]`, in which narrow tiles read a plain matrix faster.
      following: a pytree of the arrays that the next GEMM will read. This one may prefetch them into L2.
    """

    matrix: jax.Array | QuantizedArray
    following: Any = None
    transposed: bool = jax.tree.static(default=False)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.matrix.shape[::-1] if self.transposed else self.matrix.shape

    def dense(self, dtype: DTypeLike) -> jax.Array:
        return dense(self.matrix, dtype).T if self.transposed else dense(self.matrix, dtype)

    def applied_to(self, x: jax.Array, matmul: Callable[..., jax.Array]) -> jax.Array:
        return matmul(x, self.matrix, transpose_b=self.transposed)
