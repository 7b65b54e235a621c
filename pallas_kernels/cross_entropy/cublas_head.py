"""The head on a GPU whose GEMMs are cuBLAS's, where one pass stands in for the first GEMM's epilogue.

That pass is bound by memory. It reads a chunk's float32 logits once, and writes their exponentials.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import ArrayLike

from pallas_kernels import target
from pallas_kernels.cross_entropy.epilogues import LOWEST, ExpOutputs
from pallas_kernels.cross_entropy.head import FusedHead, LogitsGradient
from pallas_kernels.cross_entropy.logits import LogitTransform
from pallas_kernels.primitives import layouts, masked
from pallas_kernels.primitives.indexing import broadcast_along, divide, iota, padded
from pallas_kernels.primitives.layouts import WARP_SIZE, WARPS, Ref

LAYOUT = layouts.row_layout(WARP_SIZE, 4)  # A warp has a row to itself, so no sum crosses warps.
MAX_COLUMNS = 2048  # of a tile


def _dot(a: jax.Array, b: jax.Array, axes: tuple[int, int]) -> jax.Array:
    return lax.dot_general(a, b, ((axes[:1], axes[1:]), ((), ())), preferred_element_type=jnp.float32)


@dataclasses.dataclass(frozen=True)
class ExpPass:
    """As `ExpGemm`, for `products` that are already in memory."""

    products: jax.Array
    vocab: int
    labels: jax.Array
    transform: LogitTransform
    bias: jax.Array | None

    @property
    def _tile(self) -> tuple[int, int]:
        return WARPS, min(pl.next_power_of_2(max(self.vocab, 4 * WARP_SIZE)), MAX_COLUMNS)

    def allocate(self, *, with_exp_logits: bool) -> ExpOutputs:
        down, across = map(pl.cdiv, self.products.shape, self._tile)
        sums, tile_max = (lax.empty((across, down * WARPS), jnp.float32) for _ in range(2))
        exp_logits = lax.empty((1, *self.products.shape), jnp.bfloat16) if with_exp_logits else None
        return ExpOutputs(sums, tile_max, exp_logits)

    def _exponentiate(self, inputs: Any, outputs: Any, at: tuple[jax.Array, jax.Array]) -> None:
        (products_gmem, labels_gmem, *optional_gmem), shape = inputs, self._tile
        products = masked.load(products_gmem, at, shape, LAYOUT)
        spread = functools.partial(masked.load, index=at, shape=shape, layout=LAYOUT, broadcast=True)
        labels, (shifts, bias) = spread(labels_gmem), jax.tree.map(spread, optional_gmem)
        columns, first = iota(shape, 1, LAYOUT), at[1] * shape[1]
        counts = (columns != labels - first) & (columns < self.vocab - first)
        logits = jnp.where(counts, self.transform.logits(products, bias), jnp.float32("-inf"))
        tile_max = jnp.maximum(logits.max(1), LOWEST)
        shifts = broadcast_along(tile_max, shape, 0, LAYOUT) if shifts is None else shifts
        exp_logits = jnp.exp(logits - shifts)
        if outputs.exp_logits is not None:
            stored = self.transform.through_cap(exp_logits, logits).astype(jnp.bfloat16)
            masked.store(outputs.exp_logits.at[0], at, stored, LAYOUT)
        for ref, values in zip(outputs, (exp_logits.sum(1), tile_max), strict=False):
            masked.store_vector(ref.at[at[1], pl.ds(at[0] * WARPS, WARPS)], values, LAYOUT.reduce(1))

    def run(self, outputs: ExpOutputs, shifts: jax.Array | None, needed: ArrayLike = True) -> ExpOutputs:
        """Overwrites `outputs` for `exp(logits − shifts)`. Unless `needed`, the kernel ends at once."""
        refs, (across, rows) = jax.tree.map(target.ref_to, outputs), outputs.sums.shape

        def body(needed_gmem: Ref, inputs: Any, outputs: ExpOutputs) -> None:
            at = divide(lax.axis_index("tile"), across)
            pl.when(needed_gmem[0] > 0)(lambda: self._exponentiate(inputs, outputs, at))

        by_row = jax.tree.map(lambda x: x[:, None], (self.labels, shifts))
        bias = None if self.bias is None else padded(self.bias, 4)[None]
        target.launch(
            body,
            name="loss_exp_pass",
            auto_barriers=False,
            approx_math=True,
            out_type=(),
            grid=(across * rows // WARPS,),
            grid_names=("tile",),
        )(jnp.int32(needed)[None], (self.products, *by_row, bias), refs)
        return jax.tree.map(target.value_of, refs)


class CublasHead(FusedHead):
    """Both axes of `table` are aligned. Its gradient is summed in float32, by cuBLAS's own epilogue."""

    @classmethod
    def of(
        cls, table: jax.Array, bias: jax.Array | None, transform: LogitTransform, transposed: bool
    ) -> "CublasHead":
        return cls(padded(table, 8, 8), bias, transform, transposed, *table.shape[:: -1 if transposed else 1])

    def chunk_tokens(self, tokens: int) -> int:
        """A logit takes six bytes here, not two."""
        return max(super().chunk_tokens(tokens) // 2, 1024)

    def _exp_gemm(self, x: jax.Array, labels: jax.Array) -> Any:
        products = _dot(padded(x, 8), self.table, (1, int(not self.transposed)))
        return ExpPass(products, self.vocab, labels, self.transform, self.bias)

    def start(self, chunks: int) -> jax.Array:
        return jnp.zeros_like(self.table, jnp.float32)

    def _backward_gemms(self, d: LogitsGradient, x: jax.Array, acc: Any, wants_x: bool) -> tuple[Any, Any]:
        values, factors = d.values[0], d.factors[:, None]
        dx = _dot(values, self.table, (1, int(self.transposed)))[:, : self.d] * factors if wants_x else None
        if acc is None:
            return dx, None
        operands = values, padded((x.astype(jnp.float32) * factors).astype(jnp.bfloat16), 8)
        left, right = operands[:: -1 if self.transposed else 1]
        return dx, acc + _dot(left, right, (0, 0))

    def finish(self, acc: Any) -> jax.Array:
        return acc[: self.d, : self.vocab] if self.transposed else acc[: self.vocab, : self.d]
