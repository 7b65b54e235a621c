"""The three GEMMs of a fused layer's matrix, if that has LoRA factors and a frozen base.

With `low = scale · x @ a` and `dlow = scale · dy @ bᵀ`:

    y = x @ base + low @ b        dx = dy @ baseᵀ + dlow @ aᵀ        da = xᵀ @ dlow        db = lowᵀ @ dy

Each second term is the last k step of the base's GEMM. The four others are bound by reading `x` or `dy`.
Where `low` or `dlow` is asked for twice it is by the very same call, which XLA runs once.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from pallas_kernels.gemm.dense import narrow
from pallas_kernels.gemm.dense.gemm import DenseGemm
from pallas_kernels.gemm.fp8.quantize_rows import values_of
from pallas_kernels.primitives.indexing import padded

RANK_MULTIPLE = 8  # TMA takes rows of 16 bytes

type GemmMaker = Callable[[Any, Any], DenseGemm]  # from the rows and a plain matrix


class LowRankMatrix(NamedTuple):
    """`base + scale · a @ b`, whose rank is a multiple of 8. `low` is the forward pass's, if it was kept."""

    base: Any
    a: jax.Array
    b: jax.Array
    scale: float
    low: jax.Array | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.a), self.b.shape[1]

    def low_of(self, x: Any) -> tuple[jax.Array, jax.Array]:
        """`low`, and its transpose."""
        if self.low is not None:
            return self.low, padded(self.low.T, RANK_MULTIPLE)
        return narrow.matmul(values_of(x), self.a.T, scale=self.scale)

    def dlow_of(self, dy: Any) -> tuple[jax.Array, jax.Array]:
        return narrow.matmul(values_of(dy), self.b, scale=self.scale)

    def gradients(self, x: Any, dy: Any) -> tuple[jax.Array, jax.Array]:
        """Of `a` and `b`."""
        da, _ = narrow.matmul(values_of(x), self.dlow_of(dy)[1], transposed=True)
        _, db = narrow.matmul(values_of(dy), self.low_of(x)[1], transposed=True)
        return da, db[:, : self.shape[1]]


def is_low_rank(w: Any) -> bool:
    return isinstance(w, LowRankMatrix)


def forward(make: GemmMaker, x: Any, w: Any) -> DenseGemm:
    """`x @ w`, which for a plain matrix is `make(x, w)`."""
    return make(x, w.base).plus_low_rank(w.low_of(x)[0], w.b) if is_low_rank(w) else make(x, w)


def dgrad(make: GemmMaker, dy: Any, w: Any) -> DenseGemm:
    """`dy @ wᵀ`, which for a plain matrix is `make(dy, w)`."""
    return make(dy, w.base).plus_low_rank(w.dlow_of(dy)[0], w.a.T) if is_low_rank(w) else make(dy, w)
