"""The rule that picks a grouped product's tiling: the dense products' model, on groups of the mean size."""

import dataclasses
from collections.abc import Iterable

from jax.experimental import pallas as pl

from pallas_kernels import target
from pallas_kernels.gemm.grouped import gather_loader
from pallas_kernels.gemm.sm90 import heuristics
from pallas_kernels.gemm.sm90.heuristics import Costs
from pallas_kernels.gemm.tile_config import OUT_ROWS, Problem, TileConfig


def height(rows: int, groups: int) -> int:
    """Of a tile. A second consumer is of no use to groups that one mostly covers."""
    return OUT_ROWS if rows <= 48 * groups else 2 * OUT_ROWS


def _cheapest(problem: Problem, costs: Costs, shapes: Iterable[TileConfig]) -> TileConfig:
    cores = target.current().num_sms
    tilings = (heuristics.complete(problem, costs, shape, cores) for shape in shapes)
    fitting = (t for t in tilings if t.stages >= 2)
    return min(fitting, key=lambda t: heuristics.cycles(problem, costs, t, cores))


def over_rows(problem: Problem, groups: int, costs: Costs, rows: int, *, gathers: bool = False) -> TileConfig:
    """For groups that share `rows` rows. Neighbouring tiles may differ in group, so none pair up."""
    m = height(rows, groups)
    likely = problem._replace(m=m * max(pl.cdiv(rows + min(rows, groups) * m // 2, m), min(rows, groups)))
    consumers, warps = m // OUT_ROWS, gather_loader.WARPS if gathers else 1
    # The number of tiles is a guess, so the model cannot be trusted to fill its last wave with narrower ones.
    widths = (n for n in (64, 128, 256, *[192] * (problem.n % 256 > 0)) if n % (costs.piece or n) == 0)
    return _cheapest(
        likely, costs, (TileConfig(m, n, consumers=consumers, producer_warps=warps) for n in widths)
    )


def over_sums(problem: Problem, costs: Costs, cluster: tuple[int, int] = (2, 1)) -> TileConfig:
    """`problem` has the mean number of steps, and `cluster` is the pairing that the loaders allow."""
    shapes = [
        TileConfig(64, 64, consumers=1),
        TileConfig(128, 128),
        TileConfig(128, 256),
        TileConfig(128 * cluster[1], 128 * cluster[0], cluster=cluster),  # The pair shares the longer side.
    ]
    return _cheapest(
        problem, costs, (dataclasses.replace(t, producer_warps=gather_loader.WARPS) for t in shapes)
    )
