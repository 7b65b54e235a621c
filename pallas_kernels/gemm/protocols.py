"""What a product plugs into the main loop: how a stage is filled and multiplied, and how a tile is stored."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Protocol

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
        """How many times filling a stage arrives on the barrier."""
        ...

    def fetch(
        self, gmem: Any, tiling: TileConfig, work: WorkTile, step: jax.Array
    ) -> Callable[[Ref, Ref], None]:
        """Does what it can before the stage is free. `fill(stage, barrier)`, returned, does the rest."""
        ...


class Epilogue(abc.ABC):
    """Turns one consumer's finished accumulator into output, in pieces that can leave one at a time.

    Its `arrays` are a pytree of kernel inputs. Its methods are given the same tree of refs, as `gmem`.
    """

    arrays: Any
    fetches: ClassVar[bool] = False  # whether a piece waits for loads, and so is best stored late
    finishers: ClassVar[int] = 0  # 1 for a warpgroup that runs `finish_tiles`

    @abc.abstractmethod
    def out_type(self, problem: Problem) -> Any: ...

    @abc.abstractmethod
    def scratch_type(self) -> Any:
        """Its shared memory and barriers, for all consumers, which its methods are given as `smem`."""

    def enter(self, smem: Any) -> None:
        """Runs once in each consumer, before any tile."""
        return None

    def begin(self, gmem: Any, work: WorkTile, member: jax.Array) -> Any:
        """Loads what `pieces` needs before the tile's first step, so that nobody waits for it."""
        return None

    @abc.abstractmethod
    def pieces(self, begun: Any, acc: jax.Array, work: WorkTile, member: jax.Array) -> Sequence[Any]:
        """What is to be stored, in registers. The tensor cores are idle meanwhile."""

    def fetch(self, gmem: Any, smem: Any, work: WorkTile, member: jax.Array, i: int) -> None:
        """Starts the loads of piece number `i`, once the piece before it has been stored."""
        return None

    @abc.abstractmethod
    def store(
        self, gmem: Any, out_gmem: Any, smem: Any, work: WorkTile, member: jax.Array, i: int, piece: Any
    ) -> None:
        """Stores piece number `i`. The pieces of a tile come in order."""

    def finish_tiles(self, gmem: Any, out_gmem: Any, smem: Any, each_work: Callable[..., Any]) -> None:
        """All that the finisher does. `each_work(visit, carry)` folds over this block's tiles."""
        raise NotImplementedError


class Multiply(Protocol):
    def __call__(self, acc: jax.Array, stages: Sequence[Ref], member: jax.Array, /) -> jax.Array:
        """Starts adding one stage of each loader to `acc`, the rows of consumer number `member`."""
        ...
