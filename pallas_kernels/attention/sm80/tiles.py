"""Loads a tile, which is rows of one head, by `cp.async`, and stores one from registers.

As with TMA, a load gives zeros past the end of a head or a sequence, and a store drops what lies there.
"""

import jax
from jax.experimental import pallas as pl

from pallas_kernels.attention.tiles import Coords
from pallas_kernels.primitives import cp_async, masked
from pallas_kernels.primitives.barriers import sync_threads
from pallas_kernels.primitives.indexing import divide
from pallas_kernels.primitives.layouts import WGMMA, Layout, Ref


def load(gmem: Ref, coords: Coords, smem: Ref) -> None:
    """For a warpgroup: starts copying a tile of `[batch, seq, heads, dim]`."""
    batch, row, head = coords
    cp_async.copy_tile(gmem.at[batch, :, head], row, smem)


def load_ids(ids_gmem: Ref | None, coords: Coords, ids_smem: Ref) -> None:
    """For a warpgroup: starts copying the segment ids of a step's columns, if there are any."""
    if ids_gmem is not None:
        cp_async.copy_rows(ids_gmem.at[coords[0], pl.ds(coords[1], ids_smem.shape[0])], ids_smem)


def wait_for_loads(barrier: Ref | None = None) -> None:
    """Until every thread's copies have landed. It is also a barrier for the whole block."""
    cp_async.wait_all()
    sync_threads(barrier)


def store(value: jax.Array, gmem: Ref, coords: Coords, layout: Layout = WGMMA) -> None:
    """For a warpgroup: rounds and stores rows that start at a multiple of their number."""
    batch, row, head = coords
    masked.store(gmem.at[batch, :, head], (divide(row, len(value))[0], 0), value.astype(gmem.dtype), layout)
