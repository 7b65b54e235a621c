"""A loader that takes each row of a tile from a place of its own, which Hopper's TMA cannot.

One warp copies a whole stage with `cp.async`, 16 bytes to a lane and eight lanes to a panel's row. It then
waits for its copies, while the producer's other three warps fill the next stages.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from pallas_kernels import ptx, target
from pallas_kernels.blocks import Ref, inline
from pallas_kernels.gemm.groups import STEP
from pallas_kernels.gemm.loaders import PanelLoader
from pallas_kernels.gemm.tensor_core import PANEL_BYTES, SWIZZLED
from pallas_kernels.gemm.tiling import Tiling
from pallas_kernels.lanes import WARP

WARPS = 4
CHUNK_BYTES = 16
CHUNKS = PANEL_BYTES // CHUNK_BYTES  # to a row, and also the rows after which the swizzle repeats
NO_ROW = -1

_SCALAR = plgpu.Layout.WG_SPLAT(())
_INDEX = plgpu.ShapeDtypeStruct((), jnp.dtype("int32"), _SCALAR)


def _i32(value: int) -> ir.Value:
    return mgpu.c(value, ir.IntegerType.get_signless(32))


def _lane() -> ir.Value:
    return arith.andi(mgpu.thread_idx(), _i32(WARP - 1))


def _sources(rows_gmem: Ref | None, first: jax.Array, end: jax.Array, count: int) -> Any:
    """`rows[first:][:count]`, or those positions themselves, with `NO_ROW` from `end` on.

    Each lane holds `count / 32` adjacent ones, as scalars, since a warp's code may have no arrays.
    """
    if target.current().interpreted:
        positions = first + jnp.arange(count, dtype=jnp.int32)
        return jnp.where(
            positions < end, positions if rows_gmem is None else rows_gmem[...][positions], NO_ROW
        )
    each, refs = count // WARP, [] if rows_gmem is None else [rows_gmem]

    @inline(arg_types=(_SCALAR, _SCALAR, *[ptx.read_only()] * len(refs)), return_type=[_INDEX] * each)
    def read(_: Any, first: Any, end: Any, *memrefs: ir.Value) -> list[mgpu.FragmentedArray]:
        def source(position: ir.Value) -> mgpu.FragmentedArray:
            inside, row = arith.cmpi(arith.CmpIPredicate.slt, position, end.registers.item()), position
            for memref in memrefs:
                address = mgpu.utils.getelementptr(mgpu.utils.memref_ptr(memref), [position], position.type)
                row = vector.extract(
                    ptx.load(ir.VectorType.get((1,), position.type), address, inside), [], [0]
                )
            return mgpu.FragmentedArray.splat(arith.select(inside, row, _i32(NO_ROW)), (), is_signed=True)

        own = arith.addi(first.registers.item(), arith.muli(_lane(), _i32(each)))
        return [source(arith.addi(own, _i32(i))) for i in range(each)]

    return read(first, end, *refs)


def _copy(x_gmem: Ref, sources: Any, column: jax.Array, panels_smem: Ref) -> None:
    """Fills the panels from `x[sources, column:]`, with zeros outside `x`, for the tensor cores to read."""
    panels, rows, width = panels_smem.shape
    if target.current().interpreted:
        at = sources[:, None], column + jnp.arange(panels * width, dtype=jnp.int32)[None]
        block = x_gmem[...].at[at].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        panels_smem[...] = block.reshape(rows, panels, width).swapaxes(0, 1)
        return plgpu.commit_smem()
    run, itemsize = rows * CHUNKS // WARP, x_gmem.dtype.itemsize  # Each eight lanes take a run of rows.

    @inline(arg_types=(ptx.read_only(), [_SCALAR] * len(sources), _SCALAR, plgpu.RefType(SWIZZLED)))
    def copy(_: Any, x: ir.Value, sources: Sequence[Any], column: Any, smem: ir.Value) -> None:
        i32, i64 = ir.IntegerType.get_signless(32), ir.IntegerType.get_signless(64)
        team, chunk = arith.divui(_lane(), _i32(CHUNKS)), arith.remui(_lane(), _i32(CHUNKS))
        own = arith.addi(column.registers.item(), arith.muli(chunk, _i32(CHUNK_BYTES // itemsize)))
        origin = mgpu.utils.getelementptr(mgpu.utils.memref_ptr(x), [own], ir.MemRefType(x.type).element_type)
        base = llvm.ptrtoint(i32, mgpu.utils.memref_ptr(smem))
        base = arith.addi(base, arith.muli(team, _i32(run * PANEL_BYTES)))
        base = arith.addi(base, arith.muli(chunk, _i32(CHUNK_BYTES)))
        beyond = [
            arith.cmpi(arith.CmpIPredicate.sge, own, _i32(x_gmem.shape[1] - p * width)) for p in range(panels)
        ]

        for i in range(run):
            lane, held = divmod(i, len(sources))
            shuffle = f"shfl.sync.idx.b32 $0, $1, {lane}, {(WARP - CHUNKS) << 8 | WARP - 1}, -1;"
            row = llvm.inline_asm(
                i32, [sources[held].registers.item()], shuffle, "=r,r", has_side_effects=True
            )
            missing = arith.cmpi(arith.CmpIPredicate.uge, row, _i32(x_gmem.shape[0]))
            offset = arith.muli(arith.extui(i64, row), mgpu.c(x_gmem.shape[1], i64))
            source = mgpu.utils.getelementptr(origin, [offset], ir.MemRefType(x.type).element_type)
            swizzled = arith.xori(base, _i32(i % CHUNKS * CHUNK_BYTES))
            for p in range(panels):
                ends = f"[$0 + {(p * rows + i) * PANEL_BYTES}], [$1 + {p * PANEL_BYTES}]"
                instruction = f"cp.async.cg.shared.global.L2::256B {ends}, {CHUNK_BYTES}, $2;"
                ptx.statement(instruction, "r,l,b", swizzled, source, arith.ori(missing, beyond[p]))
        # Tensor cores read shared memory asynchronously, past what these copies have written.
        ptx.statement("cp.async.wait_all; fence.proxy.async.shared::cta;")

    return copy(x_gmem, sources, column, panels_smem)


@dataclasses.dataclass(frozen=True)
class GatherLoader(PanelLoader):
    """The operand `x[rows]` from a job's `row` to its `end`, and zeros after that or where `x` has no row.

    `arrays` are `x`, whose rows are multiples of 16 bytes, and int32 `rows` or None for all in order. The
    tiling needs `producer_warps=WARPS`, and since this loader waits, it should come after the other.
    """

    arrays: tuple[jax.Array, jax.Array | None]

    def arrivals(self, tiling: Tiling) -> int:
        return 1

    def fetch(self, gmem: Any, tiling: Tiling, work: Any, step: jax.Array) -> Callable[[Ref, Ref], None]:
        (x_gmem, rows_gmem), (count, rows, _) = gmem, self._panels(tiling)
        if self.k_minor:
            first, column = work.row, step * STEP
        else:
            first, column = work.row + step * STEP, getattr(work, self.side) * count * STEP
        sources = _sources(rows_gmem, first, work.end, rows)

        def fill(stage: Ref, barrier: Ref) -> None:
            _copy(x_gmem, sources, column, stage.at[0])
            plgpu.barrier_arrive(barrier)

        return fill
