"""A bulk TMA reduction into global memory, which Pallas lacks.

The reduction is of float32 blocks of 64 × 64 in fragment order, the order of a warpgroup's registers in
`Layout.WGMMA`, so that threads move 16 bytes at a time with no bank conflicts. The interpreter's order is
row-major, and its reduction is synchronous.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith

from pallas_kernels import target
from pallas_kernels.primitives import ptx
from pallas_kernels.primitives.layouts import WARPGROUP_SIZE, WGMMA_M, Ref
from pallas_kernels.primitives.ptx import ELECT_ONE, listed, on_scalars, warpgroup_thread
from pallas_kernels.primitives.registers import elements, float_block

BLOCK = (WGMMA_M, WGMMA_M)
FLOATS = math.prod(BLOCK) // WARPGROUP_SIZE  # of a block in each thread
LAYOUT = plgpu.Layout.WGMMA


def _own_floats(memref: ir.Value) -> ir.Value:
    first = arith.muli(warpgroup_thread(), ptx.int32(4))
    return mgpu.utils.getelementptr(mgpu.utils.memref_ptr(memref), [first], ir.F32Type.get())


def store_fragments(smem: Ref, block: jax.Array) -> None:
    """For a warpgroup: stores a block to shared memory."""
    if target.current().interpreted:
        smem[...] = block
        return

    @ptx.inline(arg_types=(plgpu.RefType(), LAYOUT))
    def write(_: Any, memref: ir.Value, block: mgpu.FragmentedArray) -> None:
        stores = (
            f"st.shared.v4.f32 [$0+{4 * WARPGROUP_SIZE * i}], {listed(1 + i, 4)};"
            for i in range(0, FLOATS, 4)
        )
        floats = (x for pair in block.registers.flat for x in elements(pair))
        ptx.statement("".join(stores), "r" + ",f" * FLOATS, _own_floats(memref), *floats)

    write(smem, block)


def load_fragments(gmem: Ref) -> jax.Array:
    """For a warpgroup: loads a block from global memory, past L1, where it may be stale."""
    if target.current().interpreted:
        return gmem[...]

    @ptx.inline(arg_types=(ptx.read_only(),), return_type=plgpu.ShapeDtypeStruct(BLOCK, gmem.dtype, LAYOUT))
    def read(_: Any, memref: ir.Value) -> mgpu.FragmentedArray:
        loads = (
            f"ld.relaxed.gpu.global.v4.f32 {listed(i, 4)}, [${FLOATS}+{4 * WARPGROUP_SIZE * i}];"
            for i in range(0, FLOATS, 4)
        )
        return float_block(BLOCK, "".join(loads), "l", _own_floats(memref))

    return read(gmem)


def reduce_add(smem: Ref, gmem: Ref, is_first: jax.Array) -> None:
    """For a warp: starts adding `smem` to `gmem`, or if `is_first` copying it, and waits until it is read."""
    if target.current().interpreted:
        gmem[...] = jnp.where(is_first, 0, gmem[...]) + smem[...]
        return
    operands = f"[$0], [at], {4 * math.prod(smem.shape)};"
    on_scalars(
        f"{ELECT_ONE} .reg .pred first, later; .reg .b32 at; cvt.u32.u64 at, $1;"
        "setp.ne.and.b32 first|later, $2, 0, one;"
        f"@first cp.async.bulk.global.shared::cta.bulk_group {operands}"
        f"@later cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 {operands}"
        "cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;",
        gmem,
        smem,
        is_first.astype(jnp.int32),
    )
