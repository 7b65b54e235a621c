"""The heuristic that picks a grouped GEMM's tiling: the dense cost model, on groups of the mean size."""

import dataclasses
from collections.abc import Iterable

from jax.experimental import pallas as pl

from pallas_kernels import target
from pallas_kernels.gemm.sm90 import heuristics
from pallas_kernels.gemm.sm90.heuristics import Costs
from pallas_kernels.gemm.tile_config import Problem, TileConfig
from pallas_kernels.primitives.layouts import WARPS, WGMMA_M


def tile_rows(rows: int, groups: int) -> int:
    """A tile's rows. A second consumer is of no use to groups that one mostly covers."""
    return WGMMA_M if rows <= 48 * groups else 2 * WGMMA_M


def _cheapest(problem: Problem, costs: Costs, shapes: Iterable[TileConfig]) -> TileConfig:
    num_sms = target.current().num_sms
    tilings = (heuristics.complete(problem, costs, shape, num_sms) for shape in shapes)
    fitting = (t for t in tilings if t.stages >= 2)
    return min(fitting, key=lambda t: heuristics.cycles(problem, costs, t, num_sms))


def ragged_m(problem: Problem, groups: int, costs: Costs, rows: int, *, gathers: bool = False) -> TileConfig:
    """For groups that share `rows` rows. Neighbouring tiles may differ in group, so none multicast."""
    m = tile_rows(rows, groups)
    likely = problem._replace(m=m * max(pl.cdiv(rows + min(rows, groups) * m // 2, m), min(rows, groups)))
    consumers, warps = m // WGMMA_M, WARPS if gathers else 1
    # The number of tiles is a guess, so the model cannot be trusted to fill its last wave with narrower ones.
    widths = (
        n for n in (64, 128, 256, *[192] * (problem.n % 256 > 0)) if n % (costs.fragment_width or n) == 0
    )
    return _cheapest(
        likely, costs, (TileConfig(m, n, consumers=consumers, producer_warps=warps) for n in widths)
    )


def ragged_k(problem: Problem, costs: Costs, cluster: tuple[int, int] = (2, 1)) -> TileConfig:
    """`problem` has the mean number of steps, and `cluster` is the multicast that the loaders allow."""
    shapes = [
        TileConfig(64, 64, consumers=1),
        TileConfig(128, 128),
        TileConfig(128, 256),
        TileConfig(128 * cluster[1], 128 * cluster[0], cluster=cluster),  # The pair shares the longer side.
    ]
    return _cheapest(problem, costs, (dataclasses.replace(t, producer_warps=WARPS) for t in shapes))
