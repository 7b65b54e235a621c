"""What a GEMM plugs into the main loop: how a stage is filled and multiplied, and how a tile is stored."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import jax

from pallas_kernels.gemm.tile_config import Problem, TileConfig
from pallas_kernels.gemm.tile_scheduler import WorkTile
from pallas_kernels.primitives.layouts import Ref


class Loader(Protocol):
    """Brings one k step of an operand into a stage."""

    @property
    def arrays(self) -> Any:
        """A pytree of kernel inputs. `fetch` is given the same tree of refs."""

    def stage_type(self, tiling: TileConfig) -> Any:
        """Its shared memory, with the stages along the first axis."""

    def arrivals(self, tiling: TileConfig) -> int:
        """How many times filling a stage arrives on its full barrier."""
        ...

    def fetch(
        self, gmem: Any, tiling: TileConfig, work: WorkTile, step: jax.Array
    ) -> Callable[[Ref, Ref], None]:
        """Does what it can before the stage is free. `fill(stage, barrier)`, returned, does the rest."""
        ...


class Multiply(Protocol):
    def __call__(self, acc: Any, stages: Sequence[Ref], consumer_index: jax.Array, /) -> Any:
        """Starts adding one stage of each loader to `acc`, which holds one consumer's rows."""
        ...


class EpilogueContext(NamedTuple):
    """The refs for an epilogue's `arrays`, `out_type` and `scratch_type`, and one consumer's tile."""

    gmem: Any
    out_gmem: Any
    smem: Any
    work: Any  # from the tile scheduler
    consumer_index: jax.Array
    consumers: int

    @property
    def row_block(self) -> jax.Array:
        """Which block of the output's rows the accumulator holds."""
        return self.work.m * self.consumers + self.consumer_index


class Epilogue(abc.ABC):
    """Stores one consumer's finished accumulator, in fragments that can leave one at a time."""

    arrays: Any  # a pytree of kernel inputs
    fetches: ClassVar[bool] = False  # whether a fragment waits for loads, and so is best stored late
    warpgroups: ClassVar[int] = 0  # 1 for a warpgroup of its own, which runs `run_warpgroup`

    @abc.abstractmethod
    def out_type(self, problem: Problem) -> Any: ...

    @abc.abstractmethod
    def scratch_type(self) -> Any:
        """Its shared memory and barriers, for all consumers."""

    def enter(self, smem: Any) -> None:
        """Runs once in each consumer, before any tile."""
        return None

    def preload(self, ctx: EpilogueContext) -> Any:
        """Loads what `fragments` needs before the tile's first k step, which hides the latency."""
        return None

    @abc.abstractmethod
    def fragments(self, ctx: EpilogueContext, acc: Any, preloaded: Any) -> Sequence[Any]:
        """What is to be stored, in registers. This consumer issues no MMAs meanwhile."""

    def fetch(self, ctx: EpilogueContext, i: int) -> None:
        """Starts the loads of fragment number `i`, once the one before it has been stored."""
        return None

    @abc.abstractmethod
    def store(self, ctx: EpilogueContext, i: int, fragment: Any) -> None:
        """Stores fragment number `i`. The fragments of a tile come in order."""

    def run_warpgroup(self, gmem: Any, out_gmem: Any, smem: Any, each_work: Callable[..., Any]) -> None:
        """All that the epilogue warpgroup does. `each_work(visit, carry)` folds over this block's tiles."""
        raise NotImplementedError
