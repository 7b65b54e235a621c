"""TMA copies of swizzled subtiles, where the interpreter's TMA needs another form than the GPU's."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import target
from pallas_kernels.primitives import masked
from pallas_kernels.primitives.indexing import padded
from pallas_kernels.primitives.layouts import SWIZZLE_COLUMNS, Ref

type Copies = list[tuple[Ref, Ref]]  # each from global to shared memory


def cut(x: jax.Array) -> jax.Array:
    """`[..., rows, k]` as `copies` reads it."""
    x = padded(x, SWIZZLE_COLUMNS)
    return x if target.current().interpreted else x.reshape(*x.shape[:-1], -1, SWIZZLE_COLUMNS)


def arrivals(subtiles: int) -> int:
    """How many `copies` bring so many subtiles."""
    return subtiles if target.current().interpreted else 1


def copies(x_gmem: Ref, rows: Sequence[Any], first: jax.Array, subtiles_smem: Ref) -> Copies:
    """Those that fill `[subtiles, rows, 64]` from subtile `first` on. `rows` indexes all the axes before k.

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
    return plgpu.copy_smem_to_gmem(
        subtile_smem, out_gmem.at[matrix, *window], reduction_op="add" if add else None
    )
