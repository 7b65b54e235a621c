"""How a product is cut into tiles. `planning.py` picks the cut."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.experimental import pallas as pl

OUT_ROWS = 64


def tma_takes(array: Any) -> bool:
    """TMA addresses only rows that start at multiples of 16 bytes, and by 32-bit coordinates."""
    return array.shape[-1] * jnp.dtype(array.dtype).itemsize % 16 == 0 and max(array.shape) < 2**31


class Problem(NamedTuple):
    """`batch` products of `[m, n]` outputs, each summed over `steps` k steps of one panel's width."""

    batch: int
    m: int
    n: int
    steps: int


@dataclasses.dataclass(frozen=True)
class TileConfig:
    """One way to cut a product into tiles and to staff a block.

    Attributes:
      m, n: a block's output tile.
      consumers: the warpgroups that share a tile's rows.
      producers: the warpgroups that fill the stages. It divides `stages`.
      producer_warps: the warps of a lone producer that do, each on its own. It divides `stages`.
      cluster: the blocks, along m and n, that share their loads.
      splits: the pieces that the reduction is cut into, to make more tiles.
      band: how many clusters wide a band of tiles is.
      out_slots: the panels of shared memory that each consumer's output passes through.
      deferred: whether a tile is stored during the next one's steps, which takes registers to hold it.
      joined: whether a tile's splits are the blocks of one cluster, in place of `cluster`.
    """

    m: int
    n: int
    stages: int = 2
    consumers: int = 2
    producers: int = 1
    cluster: tuple[int, int] = (1, 1)
    splits: int = 1
    band: int = 8
    out_slots: int = 2
    deferred: bool = False
    joined: bool = False
    producer_warps: int = 1

    @property
    def accumulator(self) -> tuple[int, int]:
        return self.m // self.consumers, self.n

    @property
    def cluster_size(self) -> int:
        return self.splits if self.joined else self.cluster[0] * self.cluster[1]

    def steps_per_split(self, problem: Problem) -> int:
        return pl.cdiv(problem.steps, self.splits)

    def grid(self, problem: Problem) -> tuple[int, int, int, int]:
        """The jobs, one a cluster, by batch, split, row and column."""
        rows, columns = (
            pl.cdiv(problem.m, self.m * self.cluster[0]),
            pl.cdiv(problem.n, self.n * self.cluster[1]),
        )
        return problem.batch, 1 if self.joined else self.splits, rows, columns
