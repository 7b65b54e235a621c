"""Prefetches into the L2 cache. They change no value, so they are safe whatever is still to be written."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith

from pallas_kernels import target
from pallas_kernels.primitives import masked, ptx
from pallas_kernels.primitives.layouts import Layout, Ref
from pallas_kernels.primitives.ptx import inline

MAX_BYTES = 6 << 20  # what memory can deliver while one kernel ends and the next starts


def prefetch_weights(arrays_gmem: Any, block: jax.Array, count: int) -> None:
    """Prefetches part `block` of `count` of the first rows of the next kernel's weights, a pytree of arrays.

    Dependent launch would let that kernel prefetch for itself, but XLA's command buffers do not honour it.
    """
    sizes = [(ref, ref.size * ref.dtype.itemsize) for ref in jax.tree.leaves(arrays_gmem)]
    total = max(sum(size for _, size in sizes), MAX_BYTES)
    for ref, size in sizes:
        if length := size * MAX_BYTES // total // count // 16 * 16:
            prefetch_bulk(ref, block, length)


def prefetch_bulk(ref: Ref, index: jax.Array, size: int) -> None:
    """Prefetches span number `index` of a whole array that is cut into spans of `size` bytes.

    One thread of the program issues it as a bulk prefetch, so it does nothing before Hopper.
    """
    if target.current().interpreted or target.current().capability < (9, 0):
        return

    @inline(arg_types=(ptx.read_only(), ptx.SCALAR))
    def start(_: Any, memref: ir.Value, index: mgpu.FragmentedArray) -> None:
        i8, i32, i64 = map(ir.IntegerType.get_signless, (8, 32, 64))
        first = arith.muli(arith.extsi(i64, index.registers.item()), mgpu.c(size, i64))
        last = arith.minsi(arith.addi(first, mgpu.c(size, i64)), mgpu.c(ref.size * ref.dtype.itemsize, i64))
        first, last = (arith.andi(end, mgpu.c(-16, i64)) for end in (first, last))
        predicate = arith.andi(
            arith.cmpi(arith.CmpIPredicate.slt, first, last),
            arith.cmpi(arith.CmpIPredicate.eq, mgpu.thread_idx(), mgpu.c(0, i32)),
        )
        address = mgpu.utils.getelementptr(mgpu.utils.memref_ptr(memref), [first], i8)
        length = arith.trunci(i32, arith.subi(last, first))
        ptx.statement("@$2 cp.async.bulk.prefetch.L2.global [$0], $1;", "l,r,b", address, length, predicate)

    start(ref, jnp.int32(index))


def prefetch_block(ref: Ref, index: masked.Index, shape: tuple[int, ...], layout: Layout) -> None:
    """Prefetches what `masked.load` would read. Each thread issues its own vectors."""
    if target.current().interpreted:
        return

    @inline(arg_types=(ptx.read_only(), [ptx.SCALAR] * len(index)))
    def start(_: Any, memref: ir.Value, index: Any) -> None:
        for address, inside in masked.vectors(ref, memref, index, shape, layout):
            ptx.statement("@$1 prefetch.global.L2 [$0];", "l,b", address, inside)

    start(ref, list(index))
