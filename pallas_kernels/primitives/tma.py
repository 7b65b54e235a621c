"""TMA copies of swizzled subtiles, where the interpreter needs another form, and bulk prefetches into L2.

A prefetch changes no value, so it is safe whatever is still to be written.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith

from pallas_kernels import target
from pallas_kernels.primitives import masked, ptx
from pallas_kernels.primitives.indexing import padded
from pallas_kernels.primitives.layouts import SWIZZLE_COLUMNS, Ref
from pallas_kernels.primitives.ptx import READ, SCALAR, inline

type Copies = list[tuple[Ref, Ref]]  # each from global to shared memory

MAX_PREFETCH_BYTES = 6 << 20  # what memory can deliver while one kernel ends and the next starts


def cut(x: jax.Array) -> jax.Array:
    """`[..., rows, k]` with k padded and, on a GPU, split into subtiles, which is how `copies` reads it."""
    x = padded(x, SWIZZLE_COLUMNS)
    return x if target.current().interpreted else x.reshape(*x.shape[:-1], -1, SWIZZLE_COLUMNS)


def arrivals(subtiles: int) -> int:
    """How many `copies`, and so arrivals on their barrier, it takes to load so many subtiles."""
    return subtiles if target.current().interpreted else 1


def copies(x_gmem: Ref, rows: Sequence[Any], first: jax.Array, subtiles_smem: Ref) -> Copies:
    """The copies that fill `[subtiles, rows, 64]` from subtile `first` on. `rows` indexes the axes before k.

    One copy brings them all by swapping two axes. The interpreter cannot, and takes a copy for each.
    """
    count = subtiles_smem.shape[0]
    if target.current().interpreted:
        columns = (pl.ds((first + i) * SWIZZLE_COLUMNS, SWIZZLE_COLUMNS) for i in range(count))
        return [(x_gmem.at[*rows, each], subtiles_smem.at[i]) for i, each in enumerate(columns)]
    return [(x_gmem.at[*rows, pl.ds(first, count)], subtiles_smem.transpose((1, 0, 2)))]


def store(subtile_smem: Ref, out_gmem: Ref, matrix: Any, at: Sequence[Any], *, add: bool = False) -> None:
    """Starts to copy a subtile to block `at` of `out[matrix]`, or with `add`, to add it to that block."""
    if add and target.current().interpreted:  # The interpreter has no TMA reductions.
        block = masked.load(out_gmem.at[matrix], at, subtile_smem.shape, plgpu.Layout.WGMMA)
        return masked.store(out_gmem.at[matrix], at, block + subtile_smem[...], plgpu.Layout.WGMMA)
    window = (pl.ds(i * size, size) for i, size in zip(at, subtile_smem.shape, strict=True))
    window_gmem = out_gmem.at[matrix, *window]
    return plgpu.copy_smem_to_gmem(subtile_smem, window_gmem, reduction_op="add" if add else None)


def prefetch_weights(arrays_gmem: Any, block: jax.Array, count: int) -> None:
    """Prefetches part `block` of `count` of the first rows of the next kernel's weights, a pytree of arrays.

    Dependent launch would let that kernel prefetch for itself, but XLA's command buffers do not honour it.
    """
    sizes = [(ref, ref.size * ref.dtype.itemsize) for ref in jax.tree.leaves(arrays_gmem)]
    total = max(sum(size for _, size in sizes), MAX_PREFETCH_BYTES)
    for ref, size in sizes:
        if length := size * MAX_PREFETCH_BYTES // total // count // 16 * 16:
            prefetch_bulk(ref, block, length)


def prefetch_bulk(ref: Ref, index: jax.Array, size: int) -> None:
    """Prefetches span number `index` of a whole array that is cut into spans of `size` bytes.

    One thread of the program issues it as a bulk prefetch, so it does nothing before Hopper.
    """
    if target.current().interpreted or target.current().capability < (9, 0):
        return

    @inline(READ, SCALAR)
    def start(memref: ir.Value, index: ir.Value) -> None:
        first = arith.muli(arith.extsi(ptx.integer(64), index), ptx.int64(size))
        last = arith.minsi(arith.addi(first, ptx.int64(size)), ptx.int64(ref.size * ref.dtype.itemsize))
        first, last = (arith.andi(end, ptx.int64(-16)) for end in (first, last))
        has_bytes = arith.cmpi(arith.CmpIPredicate.slt, first, last)
        predicate = arith.andi(has_bytes, arith.cmpi(arith.CmpIPredicate.eq, mgpu.thread_idx(), ptx.int32(0)))
        address = mgpu.utils.getelementptr(ptx.pointer(memref), [first], ptx.integer(8))
        length = arith.trunci(ptx.integer(32), arith.subi(last, first))
        ptx.asm("@$2 cp.async.bulk.prefetch.L2.global [$0], $1;", "l,r,b", address, length, predicate)

    start(ref, jnp.int32(index))
