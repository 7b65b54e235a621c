"""Loads from global memory at indices that each thread computes for itself."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith

from pallas_kernels import target
from pallas_kernels.primitives import ptx, registers
from pallas_kernels.primitives.layouts import Layout, Ref


def gather(
    ref: Ref,
    shape: tuple[int, ...],
    layout: Layout,
    index_map: Callable[..., Any],
    *scalars: jax.Array,
    broadcast_axis: int | None = None,
) -> jax.Array:
    """`ref[index_map(*index, *scalars)]` for each index of `shape`, with zeros beyond the matrix's edges.

    A thread's vector must map to adjacent elements, in whole vectors of a row. If `index_map` ignores
    `broadcast_axis`, a thread loads only once along it. Offsets are 32 bits wide, so `ref` must be small.
    """
    if target.current().interpreted:
        return ref[...].at[index_map(*jnp.indices(shape), *scalars)].get(mode="fill", fill_value=0)
    (rows, columns), kind = ref.shape, plgpu.ShapeDtypeStruct(shape, ref.dtype, layout)

    @ptx.inline(arg_types=(ptx.read_only(), *[ptx.SCALAR] * len(scalars)), return_type=kind)
    def read(_: Any, memref: ir.Value, *scalars: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        element, tiled = ir.MemRefType(memref.type).element_type, layout.to_mgpu()
        thread = next(iter(tiled.thread_idxs(shape)))
        own = [arith.index_castui(ir.IntegerType.get_signless(32), i) for i in thread]
        piece = ir.VectorType.get((min(tiled.vector_length, 16 // ref.dtype.itemsize),), element)

        def unsigned(value: Any) -> mgpu.FragmentedArray:
            return mgpu.FragmentedArray.splat(value, (), is_signed=False)

        @functools.cache
        def load(*offsets: int) -> ir.Value:
            index = (unsigned(i) + offset for i, offset in zip(own, offsets, strict=True))
            row, column = index_map(*index, *(unsigned(each.registers.item()) for each in scalars))
            inside, at = ((row < rows) & (column < columns)).registers.item(), row * columns + column
            first = mgpu.utils.getelementptr(mgpu.utils.memref_ptr(memref), [at.registers.item()], element)
            starts = range(0, tiled.vector_length, piece.shape[0])
            return mgpu.utils.vector_concat(
                [ptx.load(piece, mgpu.utils.getelementptr(first, [i], element), inside) for i in starts]
            )

        return registers.assemble(
            shape, layout, lambda *at: load(*(i * (axis != broadcast_axis) for axis, i in enumerate(at)))
        )

    return read(ref, *scalars)
