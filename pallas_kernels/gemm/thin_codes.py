"""int4 and int8 weights for a thin product. One 16-byte load is a thread's share of 16 outputs by 64 inputs.

The integers are multiplied as they are and each group's sum is scaled, which is exact.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith

from pallas_kernels import blocks, ptx, target
from pallas_kernels.blocks import Ref
from pallas_kernels.gemm import codes, thin, warp_core
from pallas_kernels.gemm.codes import BLOCK
from pallas_kernels.gemm.thin_planning import Plan
from pallas_kernels.gemm.warp_core import OPERAND, SLAB, SUMS, WARPS

# Of `[blocks of k, 1, squares of n, 256]`: a warp to a block, and a lane to a row of a square's matrix.
_STORED = warp_core.layout(((WARPS, 1, 1, 256), (64,), (8,)), (-6,), (-2, -3))


def _integers(planes: Sequence[jax.Array], dtype: Any) -> jax.Array:
    """`[outputs, SLAB]`, in `codes.unit`s."""
    if target.current().interpreted:
        return codes.unpack_planes(planes).T.astype(dtype) * codes.unit(dtype)
    shape = (16 * planes[0].shape[2], SLAB)

    @blocks.inline(
        arg_types=([_STORED] * len(planes),), return_type=plgpu.ShapeDtypeStruct(shape, dtype, OPERAND)
    )
    def unpack(_: Any, values: list[mgpu.FragmentedArray]) -> mgpu.FragmentedArray:
        squares = zip(*(map(warp_core.words, value.registers.flat) for value in values), strict=True)
        floats = [[codes.to_floats(w, dtype) for w in zip(*square, strict=True)] for square in squares]

        def row(n: int, _: int) -> ir.Value:
            pairs = [nibbles[2 * half + n // 8 % 2] for half in (0, 1) for nibbles in floats[n // 16]]
            return warp_core.from_words([warp_core.words(pair)[0] for pair in pairs], dtype)

        return warp_core.assemble(shape, OPERAND, row)

    return unpack(list(planes))


@dataclasses.dataclass(frozen=True)
class Columns:
    """Tile number `tile` of a matrix's outputs, as a `thin.Matrix`. A `group` is a multiple of 16."""

    codes_gmem: Ref
    scales_gmem: Ref
    group: int | None
    tile: jax.Array

    @property
    def _run(self) -> int:
        """How many of a warp's inputs are sure to share a scale."""
        return math.gcd(self.group or BLOCK, BLOCK)

    def _codes(self, plan: Plan, slab: jax.Array) -> list[jax.Array]:
        count, shape = jnp.int32(BLOCK // plan.width), (WARPS, 1, plan.width // 16, 256)
        block, piece = lax.div(self.tile, count), lax.rem(self.tile, count)
        return [
            blocks.load(self.codes_gmem, (slab, block, plane * count + piece, 0), shape, _STORED)
            for plane in range(codes.planes(self.codes_gmem))
        ]

    def _scales(self, plan: Plan, k: jax.Array | int) -> jax.Array:
        """For each warp's sums, those at its first input plus `k`, and zeros beyond the edges."""
        shape, (groups, n) = (WARPS, plan.rows, plan.width), self.scales_gmem.shape
        group = self.group or SLAB
        if target.current().interpreted:
            at = ((k + warp * BLOCK) // group for warp in range(WARPS))
            lines = [blocks.load(self.scales_gmem, (i, self.tile), (1, plan.width), None) for i in at]
            return jnp.broadcast_to(jnp.stack(lines), shape)

        @blocks.inline(
            arg_types=(ptx.read_only(), *[plgpu.Layout.WG_SPLAT(())] * 2),
            return_type=plgpu.ShapeDtypeStruct(shape, jnp.dtype("float32"), SUMS),
        )
        def read(_: Any, memref: ir.Value, *starts: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
            i32, i64, f32 = ir.IntegerType.get_signless(32), ir.IntegerType.get_signless(64), ir.F32Type.get()
            warp, _, lane = (
                arith.index_castui(i32, i) for i in next(iter(SUMS.to_mgpu().thread_idxs(shape)))
            )
            k, first = (start.registers.item() for start in starts)
            line = arith.divui(arith.addi(k, arith.muli(warp, mgpu.c(BLOCK, i32))), mgpu.c(group, i32))
            inside = arith.andi(
                arith.cmpi(arith.CmpIPredicate.ult, line, mgpu.c(groups, i32)),
                arith.cmpi(arith.CmpIPredicate.ult, first, mgpu.c(n, i32)),
            )
            offset = arith.muli(arith.extui(i64, line), mgpu.c(n, i64))
            offset = arith.addi(offset, arith.extui(i64, arith.addi(first, lane)))
            address = mgpu.utils.getelementptr(mgpu.utils.memref_ptr(memref), [offset], f32)
            loaded = {
                i: ptx.load(ir.VectorType.get((1,), f32), mgpu.utils.getelementptr(address, [i], f32), inside)
                for i in range(0, plan.width, 8)
            }
            return warp_core.assemble(shape, SUMS, lambda *at: loaded[at[2]])

        return read(self.scales_gmem, jnp.int32(k), self.tile * plan.width)

    def zeros(self, plan: Plan) -> jax.Array:
        return warp_core.zeros(plan.rows, plan.width)

    def fetch(self, plan: Plan, slabs: Sequence[jax.Array]) -> Any:
        stored = [self._codes(plan, slab) for slab in slabs]
        if self.group is None:
            return stored, self._scales(plan, 0)
        return stored, [[self._scales(plan, s * SLAB + k) for k in range(0, BLOCK, self._run)] for s in slabs]

    def multiply(self, sums: jax.Array, fetched: Any, xs: Sequence[jax.Array]) -> jax.Array:
        (stored, scales), dtype, zeros = fetched, xs[0].dtype, warp_core.zeros(*sums.shape[1:])
        worth = 1 / codes.unit(dtype)
        if self.group is None:
            total = zeros
            for planes, x in zip(stored, xs, strict=True):
                total = warp_core.multiply(total, _integers(planes, dtype), x)
            return sums + total * (scales * worth)
        for planes, x, of_runs in zip(stored, xs, scales, strict=True):
            integers = _integers(planes, dtype)
            for run, scale in enumerate(of_runs):
                sums += warp_core.multiply(zeros, integers, self._only(x, run)) * (scale * worth)
        return sums

    def _only(self, x: jax.Array, run: int) -> jax.Array:
        """`x` with zeros but for one run in each block. An instruction always sums over a whole block."""
        if self._run == BLOCK:
            return x
        k = plgpu.broadcasted_iota(jnp.int32, x.shape, 1, layout=OPERAND)
        return jnp.where(k & BLOCK - self._run == run * self._run, x, 0)


def matmul(
    x: jax.Array, stored: jax.Array, scales: jax.Array, group: int | None, out: Any, plan: Plan
) -> jax.Array:
    """The product with one tile of rows, of the shape and dtype of `out`."""

    def body(site: thin.Site, x_gmem: Ref, codes_gmem: Ref, scales_gmem: Ref, out_gmem: Ref) -> None:
        def store(y: jax.Array) -> None:
            blocks.store(out_gmem, (0, site.tile), y.astype(out.dtype), plan.layout)

        w = [Columns(codes_gmem, scales_gmem, group, site.tile)]
        site.finish(site.accumulate(w, site.fetch(w), lambda slab: site.load(x_gmem, 0, slab)), store)

    name = f"thin_int{stored.shape[2]}_{plan.rows}x{plan.width}"
    return thin.launch(body, plan, name=name, k=x.shape[1], n=out.shape[1], out_type=out)(x, stored, scales)
