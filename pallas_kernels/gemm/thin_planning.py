"""How a product with few rows is dealt out, and the rule that picks a deal from its shape."""

import dataclasses

from jax.experimental import pallas as pl

from pallas_kernels import blocks, target
from pallas_kernels.blocks import Layout
from pallas_kernels.gemm.warp_core import SLAB

MOST_ROWS = 16


@dataclasses.dataclass(frozen=True)
class Plan:
    """One way to deal out a thin product.

    Attributes:
      rows: the activations' rows in a tile, a multiple of 8.
      width: a tile's outputs: 16, 32 or 64.
      depth: the slabs of inputs that a warpgroup loads at once.
      ways: the warpgroups of a block that share a tile, each taking other inputs.
      teams: a block's tiles, which share the activations through its cache.
      splits: the blocks of a cluster, which share their tiles likewise.
    """

    rows: int
    width: int
    depth: int
    ways: int = 1
    teams: int = 1
    splits: int = 1

    @property
    def layout(self) -> Layout:
        """That of a finished tile."""
        return blocks.row_layout(16, self.width // 16)

    def turns(self, k: int) -> int:
        return pl.cdiv(k, SLAB * self.depth * self.ways * self.splits)


def choose(
    rows: int, k: int, n: int, *, bits: int, matrices: int = 1, jobs: int = 1, width: int | None = None
) -> Plan:
    """For `jobs` products of `matrices` weights `[k, n]` each. A `width` that is given is kept."""
    cores, slabs = target.current().cores, pl.cdiv(k, SLAB)
    rows = min(pl.cdiv(rows, 8) * 8, 32)
    filling = (w for w in (64, 32) if w * matrices <= 64 and jobs * n >= w * cores * 1.8)
    width = width or next(filling, 16)
    registers = width * matrices * bits // 16 + rows  # for one slab
    tiles = jobs * pl.cdiv(n, width)
    ways = max(1, min(4 if registers <= 72 else 2, slabs, 4 * cores // tiles))
    turns = pl.cdiv(slabs, ways * max(1, 72 // registers))
    return Plan(rows, width, pl.cdiv(slabs, ways * turns), ways)
