"""16-bit weights for a thin product, stored either way round."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import llvm

from pallas_kernels import blocks, target
from pallas_kernels.blocks import Layout, Ref
from pallas_kernels.gemm import warp_core
from pallas_kernels.gemm.thin_planning import Plan
from pallas_kernels.gemm.warp_core import OPERAND, SLAB


def _by_rows(width: int) -> Layout:
    """Of `[SLAB, width]`: a thread has the same 16 inputs as in an operand, for an eighth of the outputs."""
    return warp_core.layout(((SLAB, width), (64, width), (16, width // 8)), (-6,), (-3, -4))


def _transposed(w: jax.Array) -> jax.Array:
    """From `_by_rows` to an operand, within each thread."""
    if target.current().interpreted:
        return w.T
    shape, layout = w.shape[::-1], warp_core.operand_layout(w.shape[1] // 8)

    @blocks.inline(
        arg_types=(_by_rows(shape[0]),), return_type=plgpu.ShapeDtypeStruct(shape, w.dtype, layout)
    )
    def turn(_: Any, value: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        rows = [warp_core.words(register) for register in warp_core.registers(value).values()]

        def column(n: int, _: int) -> ir.Value:
            halves = f"prmt.b32 $0, $1, $2, {0x7632 if n % 2 else 0x5410};"
            pairs = ([rows[k][n // 2], rows[k + 1][n // 2]] for k in range(0, 16, 2))
            return warp_core.from_words(
                [llvm.inline_asm(p[0].type, p, halves, "=r,r,r") for p in pairs], w.dtype
            )

        return warp_core.assemble(shape, layout, column)

    return turn(w)


@dataclasses.dataclass(frozen=True)
class Columns:
    """Tile number `tile` of the outputs of `[k, n]`, or of `[n, k]` if `k_minor`, as a `thin.Matrix`."""

    w_gmem: Ref
    tile: jax.Array
    k_minor: bool = False

    def _adjacent(self, width: int) -> int:
        return 1 if self.k_minor else width // 8

    def zeros(self, plan: Plan) -> jax.Array:
        return warp_core.zeros(plan.rows, plan.width, self._adjacent(plan.width))

    def fetch(self, plan: Plan, slabs: Sequence[jax.Array]) -> list[jax.Array]:
        if self.k_minor:
            return [blocks.load(self.w_gmem, (self.tile, s), (plan.width, SLAB), OPERAND) for s in slabs]
        return [
            blocks.load(self.w_gmem, (s, self.tile), (SLAB, plan.width), _by_rows(plan.width)) for s in slabs
        ]

    def multiply(self, sums: jax.Array, fetched: list[jax.Array], xs: Sequence[jax.Array]) -> jax.Array:
        for w, x in zip(fetched, xs, strict=True):
            operand = w if self.k_minor else _transposed(w)
            sums = warp_core.multiply(sums, operand, x, self._adjacent(sums.shape[2]))
        return sums
