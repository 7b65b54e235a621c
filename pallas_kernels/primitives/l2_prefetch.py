"""Asks for the next kernel's weights to be brought into the L2 cache while this one runs.

Dependent launch would let that kernel ask for itself, but XLA's command buffers do not honour it. A prefetch
changes no value, so it is safe whatever is still to be written there.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith

from pallas_kernels import target
from pallas_kernels.primitives import ptx
from pallas_kernels.primitives.layouts import Ref
from pallas_kernels.primitives.ptx import inline

MOST_BYTES = 6 << 20  # what memory can deliver while one kernel ends and the next starts


def start(arrays_gmem: Any, block: jax.Array, count: int) -> None:
    """Requests the share of block number `block`, out of `count`, in the first rows of a pytree of arrays."""
    sizes = [(ref, ref.size * ref.dtype.itemsize) for ref in jax.tree.leaves(arrays_gmem)]
    total = max(sum(size for _, size in sizes), MOST_BYTES)
    for ref, size in sizes:
        if length := size * MOST_BYTES // total // count // 16 * 16:
            prefetch(ref, block, length)


def prefetch(ref: Ref, index: jax.Array, size: int) -> None:
    """Starts span number `index` of a whole array, cut into spans of `size` bytes, towards the L2 cache.

    It is only a hint, and does nothing before Hopper. One thread of the program asks.
    """
    if target.current().interpreted or target.current().capability < (9, 0):
        return

    @inline(arg_types=(ptx.read_only(), ptx.SCALAR))
    def start(_: Any, memref: ir.Value, index: mgpu.FragmentedArray) -> None:
        i8, i32, i64 = map(ir.IntegerType.get_signless, (8, 32, 64))
        first = arith.muli(arith.extsi(i64, index.registers.item()), mgpu.c(size, i64))
        last = arith.minsi(arith.addi(first, mgpu.c(size, i64)), mgpu.c(ref.size * ref.dtype.itemsize, i64))
        first, last = (arith.andi(end, mgpu.c(-16, i64)) for end in (first, last))
        asks = arith.andi(
            arith.cmpi(arith.CmpIPredicate.slt, first, last),
            arith.cmpi(arith.CmpIPredicate.eq, mgpu.thread_idx(), mgpu.c(0, i32)),
        )
        address = mgpu.utils.getelementptr(mgpu.utils.memref_ptr(memref), [first], i8)
        length = arith.trunci(i32, arith.subi(last, first))
        ptx.statement("@$2 cp.async.bulk.prefetch.L2.global [$0], $1;", "l,r,b", address, length, asks)

    start(ref, jnp.int32(index))
