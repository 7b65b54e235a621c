"""`cp.async` gathers of rows into swizzled subtiles, which Hopper's TMA cannot do. All of it is for one warp.

A lane copies 16 bytes, so eight lanes copy one row of a subtile. The interpreter's copies end at once.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, vector

from pallas_kernels import target
from pallas_kernels.primitives import mma_sync, ptx
from pallas_kernels.primitives.layouts import WARP_SIZE, WARPS, Ref
from pallas_kernels.primitives.ptx import inline
from pallas_kernels.primitives.wgmma import PANEL_BYTES, SWIZZLED

CHUNK_BYTES = 16
CHUNKS = PANEL_BYTES // CHUNK_BYTES  # in a row, and also the rows after which the swizzle repeats
NO_ROW = -1


def _lane() -> ir.Value:
    return arith.andi(mgpu.thread_idx(), ptx.int32(WARP_SIZE - 1))


def lane_rows(rows_gmem: Ref | None, first: jax.Array, end: jax.Array) -> jax.Array:
    """For each lane, `rows[first + lane]` or that position itself, and `NO_ROW` from `end` on.

    It is typed as one scalar, since Pallas allows no arrays in a single warp's code.
    """
    if target.current().interpreted:
        positions = first + jnp.arange(WARP_SIZE, dtype=jnp.int32)
        rows = positions if rows_gmem is None else rows_gmem[...][positions]
        return jnp.where(positions < end, rows, NO_ROW)
    refs = [] if rows_gmem is None else [rows_gmem]
    result = plgpu.ShapeDtypeStruct((), first.dtype, ptx.SCALAR)

    @inline(arg_types=(ptx.SCALAR, ptx.SCALAR, *[ptx.read_only()] * len(refs)), return_type=result)
    def read(_: Any, first: Any, end: Any, *memrefs: ir.Value) -> mgpu.FragmentedArray:
        row = arith.addi(first.registers.item(), _lane())
        inside = arith.cmpi(arith.CmpIPredicate.slt, row, end.registers.item())
        for memref in memrefs:
            address = mgpu.utils.getelementptr(mgpu.utils.memref_ptr(memref), [row], row.type)
            row = vector.extract(ptx.load(ir.VectorType.get((1,), row.type), address, inside), [], [0])
        return mgpu.FragmentedArray.splat(arith.select(inside, row, ptx.int32(NO_ROW)), (), is_signed=True)

    return read(first, end, *refs)


def gather(x_gmem: Ref, rows: jax.Array, column: jax.Array, first: jax.Array, subtiles_smem: Ref) -> None:
    """Starts to fill a quarter of each subtile, from row `first` on, with `x[rows, column:]` or zeros.

    `rows` come from `lane_rows`.
    """
    subtiles, height, width = subtiles_smem.shape
    count = height // WARPS
    if target.current().interpreted:
        at = rows[:count, None], column + jnp.arange(subtiles * width, dtype=jnp.int32)[None]
        block = x_gmem[...].at[at].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        subtiles_smem[:, pl.ds(first, count)] = block.reshape(count, subtiles, width).swapaxes(0, 1)
        return

    @inline(arg_types=(ptx.read_only(), plgpu.RefType(SWIZZLED), *[ptx.SCALAR] * 3))
    def copy(_: Any, x: ir.Value, smem: ir.Value, *scalars: Any) -> None:
        rows, column, first = (scalar.registers.item() for scalar in scalars)
        i64, element = ir.IntegerType.get_signless(64), ir.MemRefType(x.type).element_type
        down, chunk = arith.divui(_lane(), ptx.int32(CHUNKS)), arith.remui(_lane(), ptx.int32(CHUNKS))
        own = arith.addi(column, arith.muli(chunk, ptx.int32(width // CHUNKS)))
        origin = mgpu.utils.getelementptr(mgpu.utils.memref_ptr(x), [own], element)
        ends = (ptx.int32(x_gmem.shape[1] - j * width) for j in range(subtiles))
        beyond = [arith.cmpi(arith.CmpIPredicate.sge, own, end) for end in ends]

        place = arith.addi(arith.muli(arith.addi(first, down), ptx.int32(CHUNKS)), arith.xori(chunk, down))
        base = arith.addi(ptx.shared_address(smem), arith.muli(place, ptx.int32(CHUNK_BYTES)))
        for i in range(0, count, WARP_SIZE // CHUNKS):
            row = mma_sync.shuffle(rows, arith.addi(down, ptx.int32(i)))
            missing = arith.cmpi(arith.CmpIPredicate.uge, row, ptx.int32(x_gmem.shape[0]))
            offset = arith.muli(arith.extui(i64, row), mgpu.c(x_gmem.shape[1], i64))
            source = mgpu.utils.getelementptr(origin, [offset], element)
            swizzled = arith.xori(base, ptx.int32(i % CHUNKS * CHUNK_BYTES))
            for j in range(subtiles):
                operands = f"[$0 + {(j * height + i) * PANEL_BYTES}], [$1 + {j * PANEL_BYTES}]"
                instruction = f"cp.async.cg.shared.global {operands}, {CHUNK_BYTES}, $2;"
                ptx.statement(instruction, "r,l,b", swizzled, source, arith.ori(missing, beyond[j]))

    copy(x_gmem, subtiles_smem, rows, column, first)


def commit_and_wait(pending: int) -> None:
    """Ends a group of this warp's copies. On return, tensor cores may read all but the last `pending`."""
    if target.current().interpreted:
        return plgpu.commit_smem()
    instructions = f"cp.async.commit_group; cp.async.wait_group {pending}; fence.proxy.async.shared::cta;"
    return inline()(lambda _: ptx.statement(instructions))()
