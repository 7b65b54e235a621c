"""How a quantised product is cut into tiles, and the rule that picks a cut from its shape.

The weights take the tensor cores' 64-row side, and the activations' rows the side that can be as narrow as
8. Sizes along the weights count blocks of 64: "outputs" are the axis that is kept, "inputs" the one summed.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.gemm import planning
from pallas_kernels.gemm.codes import BLOCK
from pallas_kernels.gemm.tensor_core import PANEL_BYTES
from pallas_kernels.gemm.tiling import OUT_ROWS, Problem, Tiling

FEW_ROWS = 32
BAND_ROWS = 2048

# Cycles of one multiprocessor, for one block of weights unless they say otherwise.
UNPACK_CYCLES = 80
UNPACK_LATENCY = 280  # which only other consumers can hide
CYCLES_PER_ROW = 2
JOIN_CYCLES = 700  # a tile, for summing across a cluster


class Shape(NamedTuple):
    """What the choice depends on. `parts` are those of the activations, `terms` the products for a block."""

    rows: int
    inputs: int
    outputs: int
    bits: int
    parts: int
    terms: int
    exact: bool  # whether the result is too wide for weights that are rounded to 16 bits
    transposed: bool


@dataclasses.dataclass(frozen=True)
class Plan:
    """One way to cut a quantised product.

    Attributes:
      rows: the activations' rows in a tile.
      consumers: the warpgroups that multiply.
      ways: how many of them form a team, which shares its outputs, each taking other inputs.
      blocks, panels: one consumer's outputs, and its inputs in one step.
      splits: the blocks of a cluster, which share a tile and each take other steps.
    """

    rows: int
    consumers: int
    ways: int = 1
    blocks: int = 1
    panels: int = 2
    splits: int = 1

    @property
    def teams(self) -> int:
        return self.consumers // self.ways

    @property
    def width(self) -> int:
        """A tile's outputs."""
        return self.teams * self.blocks

    @property
    def depth(self) -> int:
        """A step's inputs."""
        return self.ways * self.panels

    def place(self, member: jax.Array) -> tuple[jax.Array, jax.Array]:
        """A consumer's team, and its number within that."""
        return lax.div(member, jnp.int32(self.ways)), lax.rem(member, jnp.int32(self.ways))

    def problem(self, shape: Shape) -> Problem:
        """The main loop gives each consumer its own rows, so shared outputs count `ways` times."""
        outputs = pl.cdiv(shape.outputs, self.width) * self.width * self.ways * BLOCK
        return Problem(1, outputs, shape.rows, pl.cdiv(shape.inputs, self.depth))

    def stage_bytes(self, shape: Shape) -> int:
        """Of codes and activations."""
        return self.depth * (
            self.width * BLOCK * BLOCK * shape.bits // 8 + shape.parts * self.rows * PANEL_BYTES
        )

    def tiling(self, shape: Shape, scale_bytes: int, *, joined: bool) -> Tiling:
        """With as many stages as fit beside the epilogue's memory, given the bytes of a stage's scales."""
        sums = self.width * (self.ways + self.splits - 2) * BLOCK * self.rows * 4
        slot = self.teams * OUT_ROWS * PANEL_BYTES * (self.rows >= OUT_ROWS)
        room, stage = planning.SHARED_BYTES - sums - slot, self.stage_bytes(shape) + scale_bytes
        steps = pl.cdiv(self.problem(shape).steps, self.splits)
        stages = min(room // stage, planning.MOST_STAGES, max(steps, 2))
        return Tiling(
            self.consumers * self.blocks * BLOCK,
            self.rows,
            stages=stages,
            consumers=self.consumers,
            splits=self.splits,
            band=pl.cdiv(min(BAND_ROWS, shape.rows), self.rows),
            out_slots=1 + (room - stages * stage >= slot),
            joined=joined and self.splits > 1,
        )


def _plans(shape: Shape) -> Iterator[Plan]:
    rows = min(max(8, pl.next_power_of_2(shape.rows)), FEW_ROWS)
    # Weights in several parts take the registers of two consumers, and TMA takes 256 scales along a row.
    team = 2 if shape.terms > shape.parts else 4
    deepest = 4 if shape.transposed else 8
    for consumers, ways in (team, 1), (team - 1, 1), (team, 2), (team, team):
        panels = max(min(4, deepest // ways) // shape.parts, 1)
        for splits in (1, 2, 4) if ways == consumers else (1,):
            yield Plan(rows, consumers, ways, panels=panels, splits=splits)
    if shape.rows > FEW_ROWS and shape.exact:
        yield from (Plan(64, 2, panels=1), Plan(64, 2, ways=2, panels=1))
    elif shape.rows > FEW_ROWS:
        yield from (Plan(64, 4), Plan(64, 2), Plan(128, 2), Plan(256, 2, panels=1), Plan(192, 3, panels=1))
        yield from (Plan(64, 2, ways=2, splits=splits) for splits in (1, 2, 4))


def cycles(shape: Shape, plan: Plan, cores: int) -> float:
    problem, tiles = plan.problem(shape), pl.cdiv(shape.outputs, plan.width) * pl.cdiv(shape.rows, plan.rows)
    steps = pl.cdiv(problem.steps, plan.splits)
    if plan.splits > 1 and (tiles * plan.splits > cores or steps * (plan.splits - 1) >= problem.steps):
        return float("inf")  # A cluster sums only one tile, and none of its blocks may be idle.

    products = plan.rows * shape.terms * CYCLES_PER_ROW
    block = max(products + UNPACK_CYCLES / 4, UNPACK_CYCLES, UNPACK_LATENCY / plan.consumers)
    loads = plan.stage_bytes(shape) / planning.L2_BYTES_PER_CYCLE
    step = max(plan.width * plan.depth * block + loads / 8, loads, planning.LEAST_STEP_CYCLES)
    store = plan.width * BLOCK * plan.rows * 2 / planning.EPILOGUE_BYTES_PER_CYCLE
    tile = steps * step + store + planning.TILE_CYCLES + JOIN_CYCLES * (plan.splits > 1)
    return pl.cdiv(tiles * plan.splits, cores) * tile


@functools.lru_cache(maxsize=256)
def choose(shape: Shape, cores: int) -> Plan:
    return min(_plans(shape), key=lambda plan: cycles(shape, plan, cores))
