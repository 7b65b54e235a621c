"""What a GEMM plugs into the main loop: how a stage is filled and multiplied, and how a tile is stored."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import jax

from pallas_kernels.gemm.tile_config import Problem, TileConfig
from pallas_kernels.gemm.tile_scheduler import WorkTile
from pallas_kernels.primitives.layouts import SWIZZLE_COLUMNS, Ref

# `multiply(acc, stages, consumer_index)` starts adding a stage of each loader to one consumer's accumulator.
type Multiply = Callable[[Any, Sequence[Ref], jax.Array], Any]
type Fill = Callable[[Ref, Ref], None]  # takes a free stage and its full barrier


class Loader(Protocol):
    """Brings one k step of an operand into a stage."""

    @property
    def arrays(self) -> Any:
        """A pytree of kernel inputs. `fetch` is given the same tree of refs."""

    def stage_type(self, config: TileConfig) -> Any:
        """Its shared memory, with the stages along the first axis."""

    def arrivals(self, config: TileConfig) -> int:
        """How many times filling a stage arrives on its full barrier."""
        ...

    def fetch(self, gmem: Any, config: TileConfig, work: WorkTile, step: jax.Array) -> Fill:
        """Does what it can before the stage is free. The `Fill` does the rest."""
        ...


class EpilogueContext(NamedTuple):
    """The refs for an epilogue's `arrays`, `out_type` and `scratch_type`, and one consumer's tile."""

    gmem: Any
    out_gmem: Any
    smem: Any
    config: TileConfig
    consumer_index: jax.Array
    work: Any = None  # from the tile scheduler

    @property
    def row_block(self) -> jax.Array:
        """Which block of the output's rows the accumulator holds."""
        return self.work.m * self.config.consumers + self.consumer_index

    def column_block(self, i: int, width: int = SWIZZLE_COLUMNS) -> jax.Array:
        """Which of the output's blocks of `width` columns is the tile's number `i`."""
        return self.work.n * (self.config.n // width) + i

    @property
    def own_smem(self) -> Any:
        """This consumer's part of the scratch, whose first axis counts consumers."""
        return self.smem.at[self.consumer_index]


class Epilogue:
    """Stores one consumer's finished accumulator, in fragments that can leave one at a time."""

    arrays: Any  # a pytree of kernel inputs
    fetches: ClassVar[bool] = False  # whether a fragment waits for loads, and so is best stored late
    warpgroups: ClassVar[int] = 0  # 1 for a warpgroup of its own, which runs `run_warpgroup`

    def out_type(self, problem: Problem, config: TileConfig) -> Any:
        """By default there is no output, and the epilogue writes to refs among its `arrays`."""

    def scratch_type(self, config: TileConfig) -> Any:
        """Its shared memory and barriers, for all consumers."""

    def enter(self, smem: Any) -> None:
        """Runs once in each consumer, before any tile."""

    def preload(self, ctx: EpilogueContext) -> Any:
        """Loads what `fragments` needs before the tile's first k step, which hides the latency."""

    def fragments(self, ctx: EpilogueContext, acc: Any, preloaded: Any) -> Sequence[Any]:
        """What is to be stored, in registers. This consumer issues no MMAs meanwhile."""
        return [(acc, preloaded)]

    def fetch(self, ctx: EpilogueContext, i: int) -> None:
        """Starts the loads of fragment number `i`, once the one before it has been stored."""

    def store(self, ctx: EpilogueContext, i: int, fragment: Any) -> None:
        """Stores fragment number `i`. The fragments of a tile come in order."""
        raise NotImplementedError

    def run_warpgroup(self, ctx: EpilogueContext, each_work: Callable[..., Any]) -> None:
        """All that the epilogue warpgroup does. `each_work(visit, carry)` folds over this block's tiles."""
        raise NotImplementedError
