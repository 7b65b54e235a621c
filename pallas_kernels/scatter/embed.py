"""`table[ids]`: a memory-bound gather, in which each block moves one strip of a few rows."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.primitives import indexed
from pallas_kernels.primitives.indexed import Strips
from pallas_kernels.primitives.layouts import Ref

DEPTH = 4  # rows whose loads a thread has in flight


def embed(table: jax.Array, ids: jax.Array, fill: float) -> jax.Array:
    """Rows int32 `ids [count]` of `table [size, width]`, and rows of `fill` for the ids out of range."""
    size, width = table.shape
    strips = Strips.fit(width, table.dtype)
    height = DEPTH * strips.groups

    def body(table_gmem: Ref, ids_gmem: Ref, out_gmem: Ref) -> None:
        block, strip = strips.locate()
        position = block * height + strips.iota(height)
        rows = indexed.normalize_indices(indexed.take(ids_gmem, position, strips.per_row, fill=size), size)
        found = strips.load(table_gmem, rows, strip)
        strips.store(out_gmem, position, strip, jnp.where(strips.spread(rows == size), fill, found))

    out_type = jax.ShapeDtypeStruct((len(ids), width), table.dtype)
    return strips.launch(body, pl.cdiv(len(ids), height), name="embed", out_type=out_type)(table, ids)
