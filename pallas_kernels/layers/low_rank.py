"""The three GEMMs of a fused layer's matrix, if that has LoRA factors and a frozen base.

With `low = scale · x @ a` and `dlow = scale · dy @ bᵀ`:

    y = x @ base + low @ b        dx = dy @ baseᵀ + dlow @ aᵀ        da = xᵀ @ dlow        db = lowᵀ @ dy

Each second term is the last k step of the base's GEMM. The four others are bound by reading `x` or `dy`.
Where `low` or `dlow` is asked for twice it is by the very same call, which XLA runs once.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from pallas_kernels.gemm.dense import narrow, two_sided
from pallas_kernels.gemm.dense.gemm import DenseGemm
from pallas_kernels.gemm.fp8.quantize_rows import values_of
from pallas_kernels.primitives.indexing import padded

RANK_MULTIPLE = 8  # TMA takes rows of 16 bytes

type GemmMaker = Callable[[Any, Any], DenseGemm]  # from the rows and a plain matrix


class LowRankMatrix(NamedTuple):
    """`base + scale · a @ b`, whose rank is a multiple of 8."""

    base: Any
    a: jax.Array
    b: jax.Array
    scale: float

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.a), self.b.shape[1]

    def low_of(self, x: Any) -> tuple[jax.Array, jax.Array]:
        """`low`, and its transpose."""
        return narrow.matmul(values_of(x), self.a.T, scale=self.scale)

    def _of_cotangent(self, x: Any, dy: Any) -> tuple[jax.Array, jax.Array, jax.Array | None]:
        """`dlow`, its transpose, and unless `x` is None, `db`."""
        dy, low = values_of(dy), None if x is None else self.low_of(x)[1]
        if low is not None and two_sided.repays(dy, len(self.b)):
            db, dlow = two_sided.matmul(low, dy, self.b, scale=self.scale)
            return dlow, padded(dlow.T, RANK_MULTIPLE), db
        db = None if low is None else narrow.matmul(dy, low, transposed=True)[1][:, : self.shape[1]]
        return *narrow.matmul(dy, self.b, scale=self.scale), db

    def dlow_of(self, x: Any, dy: Any) -> jax.Array:
        return self._of_cotangent(x, dy)[0]

    def gradients(self, x: Any, dy: Any) -> tuple[jax.Array, Any]:
        """Of `a` and `b`."""
        _, dlow, db = self._of_cotangent(x, dy)
        return narrow.matmul(values_of(x), dlow, transposed=True)[0], db


def is_low_rank(w: Any) -> bool:
    return isinstance(w, LowRankMatrix)


def forward(make: GemmMaker, x: Any, w: Any) -> DenseGemm:
    """`x @ w`, which for a plain matrix is `make(x, w)`."""
    return make(x, w.base).plus_low_rank(w.low_of(x)[0], w.b) if is_low_rank(w) else make(x, w)


def dgrad(make: GemmMaker, x: Any, w: Any, dy: Any) -> DenseGemm:
    """`dy @ wᵀ`, which for a plain matrix is `make(dy, w)`. `x` is the forward pass's, or None."""
    return make(dy, w.base).plus_low_rank(w.dlow_of(x, dy), w.a.T) if is_low_rank(w) else make(dy, w)
