"""`cp.async` copies into shared memory: tiles, a gather of rows, and staging that is private to a thread.

One warp gathers rows into swizzled subtiles, which Hopper's TMA cannot do. A lane copies 16 bytes, so eight
lanes copy one row of a subtile. In staging, a thread copies the very elements that it will read, so
`wait_group` is all the synchronisation that it needs.

In the interpreter a copy is complete when it is issued, so only a GPU shows a missing wait.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from pallas_kernels import target
from pallas_kernels.primitives import masked, ptx, warp
from pallas_kernels.primitives.layouts import WARP_SIZE, WARPGROUP_SIZE, WARPS, Layout, Ref
from pallas_kernels.primitives.ldmatrix import swizzled
from pallas_kernels.primitives.ptx import READ, SCALAR, WRITE, inline
from pallas_kernels.primitives.wgmma import SWIZZLE_BYTES, SWIZZLED

CHUNK_BYTES = 16
CHUNKS = SWIZZLE_BYTES // CHUNK_BYTES  # in a row, and also the rows after which the swizzle repeats
NO_ROW = -1
MIN_BYTES = 4  # of one copy, and so of a staged layout's vectors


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

    @inline(SCALAR, SCALAR, READ, returns=ptx.array((), first.dtype, SCALAR))
    def read(first: ir.Value, end: ir.Value, memref: ir.Value | None) -> ir.Value:
        row = arith.addi(first, _lane())
        inside = arith.cmpi(arith.CmpIPredicate.slt, row, end)
        if memref is not None:
            (row,) = ptx.elements(ptx.load(ptx.vector_type(1, jnp.int32), ptx.pointer(memref, row), inside))
        return arith.select(inside, row, ptx.int32(NO_ROW))

    return read(first, end, rows_gmem)


def gather_rows(
    x_gmem: Ref, rows: jax.Array, column: jax.Array, first: jax.Array, subtiles_smem: Ref
) -> None:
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

    @inline(READ, plgpu.RefType(SWIZZLED), SCALAR, SCALAR, SCALAR)
    def copy(x: ir.Value, smem: ir.Value, rows: ir.Value, column: ir.Value, first: ir.Value) -> None:
        down, chunk = arith.divui(_lane(), ptx.int32(CHUNKS)), arith.remui(_lane(), ptx.int32(CHUNKS))
        own = arith.addi(column, arith.muli(chunk, ptx.int32(width // CHUNKS)))
        origin, element = ptx.pointer(x, own), ir.MemRefType(x.type).element_type
        ends = (ptx.int32(x_gmem.shape[1] - j * width) for j in range(subtiles))
        beyond = [arith.cmpi(arith.CmpIPredicate.sge, own, end) for end in ends]

        place = arith.addi(arith.muli(arith.addi(first, down), ptx.int32(CHUNKS)), arith.xori(chunk, down))
        base = arith.addi(ptx.shared_address(smem), arith.muli(place, ptx.int32(CHUNK_BYTES)))
        for i in range(0, count, WARP_SIZE // CHUNKS):
            row = warp.shuffle(rows, arith.addi(down, ptx.int32(i)))
            missing = arith.cmpi(arith.CmpIPredicate.uge, row, ptx.int32(x_gmem.shape[0]))
            offset = arith.muli(arith.extui(ptx.integer(64), row), ptx.int64(x_gmem.shape[1]))
            source = mgpu.utils.getelementptr(origin, [offset], element)
            swizzled = arith.xori(base, ptx.int32(i % CHUNKS * CHUNK_BYTES))
            for j in range(subtiles):
                operands = f"[$0 + {(j * height + i) * SWIZZLE_BYTES}], [$1 + {j * SWIZZLE_BYTES}]"
                instruction = f"cp.async.cg.shared.global {operands}, {CHUNK_BYTES}, $2;"
                ptx.asm(instruction, "r,l,b", swizzled, source, arith.ori(missing, beyond[j]))

    copy(x_gmem, subtiles_smem, rows, column, first)


def commit_and_wait(pending: int) -> None:
    """Ends a group of this warp's copies. On return, tensor cores may read all but the last `pending`."""
    if target.current().interpreted:
        plgpu.commit_smem()
    ptx.execute(f"cp.async.commit_group; cp.async.wait_group {pending}; fence.proxy.async.shared::cta;")


def _unhoisted(x: ir.Value) -> ir.Value:
    """Or LLVM would compute a pointer into each array before the outermost loop, and spill it."""
    return ptx.asm("mov.b32 $0, $1;", "=r,r", x)[0]


def copy_tile(
    x_gmem: Ref, row: jax.Array, tile_smem: Ref, column: jax.Array | None = None, end: jax.Array | None = None
) -> None:
    """For a warpgroup: starts to fill a tile of `mma_tiles` with `x[row:end, column:]`, and then zeros.

    Rows of `x` are whole chunks of 16 bytes. With no `end`, the tile is one of those that `x` is cut into.
    """
    (subtiles, height, width), (rows, columns) = tile_smem.shape, x_gmem.shape
    bounds = row, jnp.int32(0 if column is None else column), jnp.int32(rows if end is None else end)
    if target.current().interpreted:
        down, across = row + jnp.arange(height)[:, None], bounds[1] + jnp.arange(subtiles * width)[None]
        block = x_gmem[...].at[jnp.where(down < bounds[2], down, rows), across].get(mode="fill", fill_value=0)
        tile_smem[...] = block.reshape(height, subtiles, width).swapaxes(0, 1)
        return

    @inline(READ, SCALAR, WRITE)
    def copy(x: ir.Value, bounds: Sequence[ir.Value], smem: ir.Value) -> None:
        stride, apart = (ir.MemRefType(each.type).get_strides_and_offset()[0][0] for each in (x, smem))
        top = warp.thread_offset((3, 4, 1), base=bounds[0])
        left = _unhoisted(warp.thread_offset((0, 3, width // CHUNKS), base=bounds[1]))
        offset = arith.muli(arith.extui(ptx.integer(64), top), ptx.int64(stride))
        source = ptx.pointer(x, arith.addi(offset, arith.extui(ptx.integer(64), left)))
        own = swizzled(warp.thread_offset((0, 7, CHUNK_BYTES)), SWIZZLE_BYTES)
        address, beyond = arith.addi(ptx.shared_address(smem), own), arith.CmpIPredicate.sge
        for i, j in itertools.product(range(0, height, WARPGROUP_SIZE // CHUNKS), range(subtiles)):
            outside = []
            if end is not None or rows % height:
                outside.append(arith.cmpi(beyond, ptx.int32(i), arith.subi(bounds[2], top)))
            if column is not None or columns < (j + 1) * width:
                outside.append(arith.cmpi(beyond, left, ptx.int32(columns - j * width)))
            start = mgpu.utils.getelementptr(source, [ptx.int64(i * stride + j * width)], ptx.integer(16))
            text = f"cp.async.cg.shared.global.L2::128B [$0 + {2 * j * apart + i * SWIZZLE_BYTES}], [$1], 16"
            if outside:
                ptx.asm(text + ", $2;", "r,l,b", address, start, functools.reduce(arith.ori, outside))
            else:
                ptx.asm(text + ";", "r,l", address, start)

    copy(x_gmem, bounds, tile_smem)


def copy_rows(x_gmem: Ref, x_smem: Ref) -> None:
    """For a warpgroup: starts `x_smem[...] = x_gmem[...]`, for aligned rows of 32 bits and 2 KiB in all."""
    if target.current().interpreted:
        x_smem[...] = x_gmem[...]
        return

    @inline(READ, WRITE)
    def copy(x: ir.Value, smem: ir.Value) -> None:
        own, length = _unhoisted(warp.thread_offset((0, 7, CHUNK_BYTES // 4))), ptx.int32(x_smem.shape[-1])
        stride = ptx.int32(ir.MemRefType(x.type).get_strides_and_offset()[0][0])
        source = ptx.pointer(
            x, arith.addi(arith.muli(arith.divui(own, length), stride), arith.remui(own, length))
        )
        inside = arith.cmpi(arith.CmpIPredicate.ult, own, ptx.int32(math.prod(x_smem.shape)))
        address = llvm.ptrtoint(ptx.integer(32), ptx.pointer(smem, own))
        ptx.asm("@$2 cp.async.cg.shared.global [$0], [$1], 16;", "r,l,b", address, source, inside)

    copy(x_gmem, x_smem)


def _thread_vectors(stage_smem: ir.Value, layout: Layout) -> Iterator[ir.Value]:
    """The addresses of this thread's vectors. A warp's are adjacent, so there are no bank conflicts."""
    kind, length = ir.MemRefType(stage_smem.type), layout.to_mgpu().vector_length
    thread = llvm.urem(mgpu.thread_idx(), ptx.int32(WARPGROUP_SIZE))
    unit = ir.VectorType.get((length,), kind.element_type)
    first = mgpu.utils.getelementptr(ptx.pointer(stage_smem), [thread], unit)
    for offset in range(0, math.prod(kind.shape) // length, WARPGROUP_SIZE):
        yield mgpu.utils.getelementptr(first, [offset], unit)


def copy_block(x_gmem: Ref, index: masked.Index, stage_smem: Ref, layout: Layout) -> None:
    """Starts `masked.load` of a block into `stage_smem`, in an order that only `read_block` knows."""
    if target.current().interpreted:
        stage_smem[...] = masked.load(x_gmem, index, stage_smem.shape, layout)
        return

    @inline(READ, SCALAR, WRITE)
    def start(memref: ir.Value, index: Any, stage: ir.Value) -> None:
        sources = masked.vectors(x_gmem, memref, index, stage_smem.shape, layout)
        size = layout.to_mgpu().vector_length * x_gmem.dtype.itemsize
        copy = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global [$0], [$1], {size}, $2;"
        for own, (source, inside) in zip(_thread_vectors(stage, layout), sources, strict=True):
            source_size = arith.select(inside, ptx.int32(size), ptx.int32(0))  # The rest is zero-filled.
            ptx.asm(copy, "r,l,r", llvm.ptrtoint(source_size.type, own), source, source_size)

    start(x_gmem, list(index), stage_smem)


def commit_group() -> None:
    ptx.execute("cp.async.commit_group;")


def wait_group(pending: int) -> None:
    """Waits for all but the last `pending` groups that this thread committed."""
    ptx.execute(f"cp.async.wait_group {pending};")


def wait_all() -> None:
    ptx.execute("cp.async.wait_all;")


def _upcast_bfloat16(words: ir.Value) -> ir.Value:
    """Pairs of bfloat16 as float32, in two instructions a pair where the compiler's cast takes three."""
    kind = ptx.vector_type(ir.VectorType(words.type).shape[0], jnp.float32)
    low, high = arith.shli(words, mgpu.c(16, words.type)), arith.andi(words, mgpu.c(-(2**16), words.type))
    return ptx.interleave(vector.bitcast(kind, low), vector.bitcast(kind, high))


def read_block(stage_smem: Ref, layout: Layout, dtype: jnp.dtype) -> jax.Array:
    """The staged block as `dtype`. The loads are volatile, or the compiler would merge rereads and spill."""
    if target.current().interpreted:
        return stage_smem[...].astype(dtype)
    upcast = stage_smem.dtype == jnp.bfloat16

    @inline(READ, returns=ptx.array(stage_smem.shape, jnp.float32 if upcast else stage_smem.dtype, layout))
    def read(stage: ir.Value) -> Iterator[ir.Value]:
        stored = ptx.vector_type(layout.to_mgpu().vector_length, stage_smem.dtype)
        size = mgpu.bytewidth(stored)
        for address in _thread_vectors(stage, layout):
            words = llvm.load(ptx.vector_type(size // 4, jnp.int32), address, alignment=size, volatile_=True)
            yield _upcast_bfloat16(words) if upcast else vector.bitcast(stored, words)

    return read(stage_smem).astype(dtype)
