"""Brings several adjacent panels of the same rows into shared memory, as `[panels, rows, 64]`.

One copy brings them all by swapping two axes. The interpreter's TMA cannot, and takes a copy for each.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental import pallas as pl

from pallas_kernels import target
from pallas_kernels.formulas.int_packing import QUANT_BLOCK
from pallas_kernels.primitives.indexing import padded
from pallas_kernels.primitives.layouts import Ref

type Copies = list[tuple[Ref, Ref]]  # each from global to shared memory


def cut(x: jax.Array) -> jax.Array:
    """`[..., rows, k]` as `copies` reads it."""
    x = padded(x, QUANT_BLOCK)
    return x if target.current().interpreted else x.reshape(*x.shape[:-1], -1, QUANT_BLOCK)


def arrivals(panels: int) -> int:
    """How many `copies` bring so many panels."""
    return panels if target.current().interpreted else 1


def copies(x_gmem: Ref, rows: Sequence[Any], first: jax.Array, panels_smem: Ref) -> Copies:
    """Those that fill `panels_smem` from panel `first` on. `rows` indexes all the axes before k."""
    count = panels_smem.shape[0]
    if target.current().interpreted:
        columns = (pl.ds((first + i) * QUANT_BLOCK, QUANT_BLOCK) for i in range(count))
        return [(x_gmem.at[*rows, panel], panels_smem.at[i]) for i, panel in enumerate(columns)]
    return [(x_gmem.at[*rows, pl.ds(first, count)], panels_smem.transpose((1, 0, 2)))]
