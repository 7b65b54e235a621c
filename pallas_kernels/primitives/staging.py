"""`cp.async` staging of a block in shared memory, private to each thread.

A thread copies the very elements that it will read, so `wait_group` is all the synchronisation that it needs.
In the interpreter a copy is complete when it is issued, so only a GPU shows a missing wait.
"""

import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from pallas_kernels import target
from pallas_kernels.primitives import masked, ptx, registers
from pallas_kernels.primitives.layouts import WARPGROUP_SIZE, Layout, Ref
from pallas_kernels.primitives.ptx import inline

MIN_BYTES = 4  # of one copy, and so of a layout's vectors


def _thread_vectors(stage_smem: ir.Value, layout: Layout) -> Iterator[ir.Value]:
    """The addresses of this thread's vectors. A warp's are adjacent, so there are no bank conflicts."""
    kind, length = ir.MemRefType(stage_smem.type), layout.to_mgpu().vector_length
    thread = llvm.urem(mgpu.thread_idx(), ptx.int32(WARPGROUP_SIZE))
    unit = ir.VectorType.get((length,), kind.element_type)
    first = mgpu.utils.getelementptr(mgpu.utils.memref_ptr(stage_smem), [thread], unit)
    for offset in range(0, math.prod(kind.shape) // length, WARPGROUP_SIZE):
        yield mgpu.utils.getelementptr(first, [offset], unit)


def copy_block(x_gmem: Ref, index: masked.Index, stage_smem: Ref, layout: Layout) -> None:
    """Starts `masked.load` of a block into `stage_smem`, in an order that only `read_block` knows."""
    if target.current().interpreted:
        stage_smem[...] = masked.load(x_gmem, index, stage_smem.shape, layout)
        return

    @inline(arg_types=(ptx.read_only(), [ptx.SCALAR] * len(index), plgpu.RefType()))
    def start(_: Any, memref: ir.Value, index: Any, stage: ir.Value) -> None:
        sources = masked.vectors(x_gmem, memref, index, stage_smem.shape, layout)
        size = layout.to_mgpu().vector_length * x_gmem.dtype.itemsize
        copy = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global [$0], [$1], {size}, $2;"
        for own, (source, inside) in zip(_thread_vectors(stage, layout), sources, strict=True):
            source_size = arith.select(inside, ptx.int32(size), ptx.int32(0))  # The rest is zero-filled.
            ptx.statement(copy, "r,l,r", llvm.ptrtoint(source_size.type, own), source, source_size)

    start(x_gmem, list(index), stage_smem)


def _statement(instruction: str) -> None:
    if not target.current().interpreted:
        inline()(lambda _: ptx.statement(instruction))()


def commit_group() -> None:
    _statement("cp.async.commit_group;")


def wait_group(pending: int) -> None:
    """Waits for all but the last `pending` groups that this thread committed."""
    _statement(f"cp.async.wait_group {pending};")


def wait_all() -> None:
    _statement("cp.async.wait_all;")


def _upcast_bfloat16(words: ir.Value) -> ir.Value:
    """Pairs of bfloat16 as float32, in two instructions a pair where the compiler's cast takes three."""
    kind = ir.VectorType.get(ir.VectorType(words.type).shape, ir.F32Type.get())
    low, high = arith.shli(words, mgpu.c(16, words.type)), arith.andi(words, mgpu.c(-(2**16), words.type))
    return registers.alternate(vector.bitcast(kind, low), vector.bitcast(kind, high))


def read_block(stage_smem: Ref, layout: Layout, dtype: jnp.dtype) -> jax.Array:
    """The staged block as `dtype`. The loads are volatile, or the compiler would merge rereads and spill."""
    if target.current().interpreted:
        return stage_smem[...].astype(dtype)
    upcast = stage_smem.dtype == jnp.bfloat16
    loaded_dtype = jnp.dtype("float32") if upcast else stage_smem.dtype
    kind = plgpu.ShapeDtypeStruct(stage_smem.shape, loaded_dtype, layout)

    @inline(arg_types=(ptx.read_only(),), return_type=kind)
    def read(_: Any, stage: ir.Value) -> mgpu.FragmentedArray:
        stored = ir.VectorType.get((layout.to_mgpu().vector_length,), ir.MemRefType(stage.type).element_type)
        words = ir.VectorType.get((mgpu.bitwidth(stored) // 32,), ir.IntegerType.get_signless(32))
        pointers = _thread_vectors(stage, layout)
        loaded = (llvm.load(words, p, alignment=mgpu.bytewidth(stored), volatile_=True) for p in pointers)
        values = [_upcast_bfloat16(w) if upcast else vector.bitcast(stored, w) for w in loaded]
        return registers.fragments(values, kind.shape, layout)

    return read(stage_smem).astype(dtype)
