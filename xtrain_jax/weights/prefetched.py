"""A matrix as the fused layers would have it for decoding."""

import dataclasses
from typing import Any

import jax

from xtrain_jax.ops.matmul import matmul
from xtrain_jax.weights.quantized import QuantizedArray


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Queued:
    """A weight for `linear`, `norm_qkv` and `norm_mlp`, with hints for their speed on few tokens.

    Attributes:
      matrix: `[in, out]`, or if `transposed` `[out, in]`, a plain one of which narrow tiles read quicker.
      following: a pytree of the arrays that the next product will read. This one may start to fetch them.
    """

    matrix: jax.Array | QuantizedArray
    following: Any = None
    transposed: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return self.matrix.shape[::-1] if self.transposed else self.matrix.shape

    def applied_to(self, x: jax.Array) -> jax.Array:
        return matmul(x, self.matrix, transpose_b=self.transposed)
