"""A float32 matrix in global memory, held in two bfloat16 arrays of its shape, its `halves`.

A thread's floats lie where it would store its bfloat16 results, so it moves them 16 bytes at a time. In the
interpreter, each half has 16 bits of every float.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir

from pallas_kernels import target
from pallas_kernels.primitives import masked, ptx
from pallas_kernels.primitives.layouts import Ref
from pallas_kernels.primitives.masked import Index
from pallas_kernels.primitives.registers import elements, fragments

ALIGNMENT = 32  # It must divide the number of columns, since floats are permuted within that many.
# Both give a thread the same rows, with 2 and with 8 adjacent columns.
WGMMA, WIDE = plgpu.Layout.WGMMA, plgpu.Layout.WGMMA_UPCAST_4X


def _accesses(
    halves: Sequence[Ref], memrefs: Sequence[ir.Value], at: Any, registers: np.ndarray, shape: tuple[int, ...]
) -> Iterator[tuple[np.ndarray, ir.Value, ir.Value]]:
    """A view of each two `registers` that move together, their address, and whether it is in the array."""
    groups = registers.reshape(-1, len(halves), 2, 2)  # 32 columns, half, register, row
    for half, (ref, memref) in enumerate(zip(halves, memrefs, strict=True)):
        for i, (address, inside) in enumerate(masked.vectors(ref, memref, at, shape, WIDE)):
            yield groups[i // 2, half, :, i % 2], address, inside


def load(halves: Sequence[Ref], at: Index, shape: tuple[int, ...]) -> jax.Array:
    """Block number `at`, in `Layout.WGMMA`."""
    if target.current().interpreted:
        bits = jnp.stack([masked.load(half, at, shape, WGMMA) for half in halves], -1)
        return lax.bitcast_convert_type(bits, jnp.float32)

    @ptx.inline(
        arg_types=([ptx.read_only()] * 2, [ptx.SCALAR] * 2),
        return_type=plgpu.ShapeDtypeStruct(shape, jnp.dtype("float32"), WGMMA),
    )
    def read(_: Any, memrefs: Any, at: Any) -> mgpu.FragmentedArray:
        registers = np.empty(mgpu.WGMMA_LAYOUT.registers_shape(shape), object)
        for pair, address, inside in _accesses(halves, memrefs, at, registers, shape):
            floats = ptx.load(ir.VectorType.get((4,), ir.F32Type.get()), address, inside)
            pair[0], pair[1] = (mgpu.utils.vector_slice(floats, slice(i, i + 2)) for i in (0, 2))
        return fragments(list(registers.flat), shape, WGMMA)

    return read(list(halves), list(at))


def store(halves: Sequence[Ref], at: Index, block: jax.Array, *, add: bool) -> None:
    """Sets block number `at`, or adds to it. Each float has one writer, so the order of addition is fixed."""
    if target.current().interpreted:
        bits = lax.bitcast_convert_type(block + load(halves, at, block.shape) if add else block, jnp.bfloat16)
        for i, half in enumerate(halves):
            masked.store(half, at, bits[..., i], WGMMA)
        return

    @ptx.inline(arg_types=([plgpu.RefType()] * 2, [ptx.SCALAR] * 2, WGMMA))
    def write(_: Any, memrefs: Any, at: Any, value: mgpu.FragmentedArray) -> None:
        instruction = f"@$1 {'red.global.add' if add else 'st.global'}.v4.f32 [$0], {{$2, $3, $4, $5}};"
        for pair, *place in _accesses(halves, memrefs, at, value.registers, block.shape):
            floats = (x for register in pair for x in elements(register))
            ptx.statement(instruction, "l,b,f,f,f,f", *place, *floats)

    write(list(halves), list(at), block)
