"""Loads and stores a tile, which is rows of one head, as swizzled subtiles of 64 columns.

TMA reads zeros past the end of a head or a sequence and drops what is written there, so neither needs to fill
its last subtile.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.primitives import masked, smem_tiles
from pallas_kernels.primitives.indexing import divide
from pallas_kernels.primitives.layouts import SWIZZLE_COLUMNS, WGMMA, WGMMA_M, Ref
from pallas_kernels.primitives.wgmma import SWIZZLED

WIDTHS = (64, 128, 256)  # the head sizes that the kernels compute at
ROWS, COLUMNS = WGMMA.reduce(1), WGMMA.reduce(0)  # of vectors with an entry for each

type Coords = tuple[jax.Array, jax.Array, jax.Array]  # a batch, a first row and a head


def width_for(q: jax.Array, v: jax.Array) -> int:
    """The head size at which these are computed."""
    return pl.next_power_of_2(max(q.shape[-1], v.shape[-1], min(WIDTHS)))


def buffers(count: Sequence[int], rows: int, columns: int, dtype: DTypeLike) -> Any:
    """Shared memory for `count` tiles."""
    return plgpu.SMEM((*count, columns // SWIZZLE_COLUMNS, rows, SWIZZLE_COLUMNS), dtype, transforms=SWIZZLED)


def zeros(*shape: int) -> jax.Array:
    return plgpu.layout_cast(jnp.zeros(shape, jnp.float32), WGMMA if len(shape) == 2 else ROWS)


def window(gmem: Ref, coords: Coords, rows: int, subtile: jax.Array | int) -> Ref:
    """One subtile of `[batch, seq, heads, dim]`."""
    batch, row, head = coords
    column = row * 0 + subtile * SWIZZLE_COLUMNS  # Pallas lets a slice overhang only if its start is traced.
    return gmem.at[batch, pl.ds(row, rows), head, pl.ds(column, SWIZZLE_COLUMNS)]


def load(gmem: Ref, coords: Coords, smem: Ref, barrier: Ref, first: jax.Array | int = 0) -> None:
    """Starts copying a tile from subtile `first` on, with an arrival on `barrier` per subtile."""
    count, rows, _ = smem.shape
    for i in range(count):
        plgpu.copy_gmem_to_smem(window(gmem, coords, rows, first + i), smem.at[i], barrier)


def prefetch(gmem: Ref, coords: Coords, like: Ref) -> None:
    """Starts bringing a tile into L2."""
    for i in range(like.shape[0]):
        plgpu.async_prefetch(window(gmem, coords, like.shape[1], i))


def store(value: jax.Array, staging: Ref, gmem: Ref, coords: Coords, first: jax.Array | int = 0) -> None:
    """Starts storing a warpgroup's rows from subtile `first` on, as many at a time as `staging` has."""
    count, slots = value.shape[1] // SWIZZLE_COLUMNS, staging.shape[0]
    if gmem.dtype == jnp.float32:  # Partial sums, which are few, go straight from the registers.
        (batch, row, head), column = coords, divide(jnp.int32(first), count)[0]
        return masked.store(gmem.at[batch, :, head], (divide(row, WGMMA_M)[0], column), value, WGMMA)
    for start in range(0, count, slots):
        group = range(start, min(start + slots, count))
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # TMA must have read the previous contents.
        for i in group:
            columns = slice(i * SWIZZLE_COLUMNS, (i + 1) * SWIZZLE_COLUMNS)
            smem_tiles.write(staging.at[i - start], value[:, columns].astype(gmem.dtype))
        plgpu.commit_smem()  # TMA reads them next.
        for i in group:
            plgpu.copy_smem_to_gmem(staging.at[i - start], window(gmem, coords, WGMMA_M, first + i))


def in_registers(smem: Ref) -> jax.Array:
    """A tile of 64 rows as wgmma's left operand, which saves the bandwidth of shared memory."""
    return jnp.concatenate([smem_tiles.read(smem.at[i]) for i in range(smem.shape[0])], axis=1)
