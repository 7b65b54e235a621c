"""An epilogue that does elementwise work on a product, with further arrays in and out.

The accumulator is rounded to 16 bits at once, which frees the tensor cores. A function then finishes it
piece by piece during the next tile's steps. A piece's inputs arrive by TMA in the slots of shared memory
that its outputs leave through, and wait in L2 meanwhile.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.gemm.epilogues.store import vector
from pallas_kernels.gemm.protocols import Epilogue
from pallas_kernels.gemm.tile_config import Problem, TileConfig
from pallas_kernels.gemm.tile_scheduler import WorkTile
from pallas_kernels.primitives import smem_tiles, wgmma
from pallas_kernels.primitives.indexing import by_row, padded
from pallas_kernels.primitives.layouts import WGMMA_M, Ref

SUBTILE = WGMMA_M  # the rows and the columns that an epilogue finishes at a time
STRIP = 16


class Panel(NamedTuple):
    """The piece's rows, by block `column` of 64 columns, of an array `[m, n]` or `[m, parts, n]`."""

    name: str
    column: jax.Array | int
    part: int | None = None
    when: jax.Array | bool = True


def whole_panels(x: jax.Array) -> jax.Array:
    """A vector padded as `ElementwiseEpilogue` reads it."""
    return padded(x, SUBTILE)


def panel_values(gmem: Ref, first: jax.Array | int, axis: int) -> jax.Array:
    """64 values of a vector of `whole_panels`. A panel past its end is never stored, and gets the last."""
    return vector(gmem, jnp.minimum(first, gmem.shape[0] - SUBTILE), SUBTILE, axis)


def in_strips(function: Callable[..., Sequence[jax.Array]], *blocks: jax.Array) -> list[jax.Array]:
    """`function` of a few columns of `blocks` at a time, so that few of its float32 values are live at once.

    Its results are joined side by side, or if they are vectors, added.
    """
    strips = []
    for start in range(0, blocks[0].shape[1], STRIP):
        parts = lax.optimization_barrier([block[:, start : start + STRIP] for block in blocks])
        results = function(*(part.astype(jnp.float32) for part in parts))
        strips.append(
            lax.optimization_barrier([y.astype(blocks[0].dtype) if y.ndim == 2 else y for y in results])
        )
    joined = zip(*strips, strict=True)
    return [jnp.concatenate(y, 1) if y[0].ndim == 2 else functools.reduce(jnp.add, y) for y in joined]


def _scaled(acc: jax.Array, *factors: jax.Array) -> jax.Array:
    return acc * by_row(factors[0], acc) if factors else acc


@dataclasses.dataclass
class Piece:
    """What a finishing function is given: 64 rows of the product, by one or more panels.

    Attributes:
      sums: the product, in the epilogue's dtype. Beyond the array's edges it is 0.
      inputs: the panels that `Fused.reads` names.
      column: which piece of the product's row this is.
    """

    sums: jax.Array
    inputs: Sequence[jax.Array]
    column: jax.Array
    epilogue: "ElementwiseEpilogue"
    gmem: Mapping[str, Ref]
    slots_smem: Ref
    work: WorkTile
    member: jax.Array
    staged: list[Sequence[Panel]] = dataclasses.field(default_factory=list)

    def rows(self, name: str) -> jax.Array:
        """These rows' values from a vector `[m]`."""
        return self.epilogue.rows(self.gmem[name], self.work, self.member)

    def columns(self, name: str, column: jax.Array | int, part: int | None = None) -> jax.Array:
        """A panel's values from a vector `[n]` or `[parts, n]`, in float32 and the same in each row."""
        ref = self.gmem[name] if part is None else self.gmem[name].at[part]
        values = panel_values(ref, column * SUBTILE, 1)
        return lax.broadcast_in_dim(values.astype(jnp.float32), (SUBTILE, SUBTILE), (1,))

    def write(self, panel: jax.Array, *places: Panel) -> None:
        """Rounds a panel, and stores it in the one of `places` whose `when` holds."""
        if not self.staged:  # The slots' last contents must have been read. This also aligns the warps.
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        smem_tiles.write(self.slots_smem.at[len(self.staged)], panel.astype(self.slots_smem.dtype))
        self.staged.append(places)
        if len(self.staged) == self.slots_smem.shape[0]:
            self.flush()

    def flush(self) -> None:
        """Sends the staged panels, which share one fence."""
        if self.staged:
            plgpu.commit_smem()  # TMA reads them next.
        for slot, places in enumerate(self.staged):
            for place in places:
                ends = self.slots_smem.at[slot], self.gmem[place.name]
                pl.when(place.when)(
                    functools.partial(self.epilogue.send, *ends, place, self.work, self.member)
                )
        self.staged.clear()

    def either(self, condition: jax.Array, *branches: Callable[[], None]) -> None:
        """Runs the first of two branches if `condition` holds, and else the second."""

        def whole(branch: Callable[[], None]) -> None:
            branch()
            self.flush()

        self.flush()
        lax.cond(condition, *(functools.partial(whole, branch) for branch in branches))

    def write_rows(self, name: str, values: jax.Array) -> None:
        """Stores a float32 for each row, such as a sum over the piece, in an array `[pieces, m]`."""
        ref = self.gmem[name]
        pl.when(self.column < ref.shape[0])(
            lambda: self.epilogue.send_rows(values, ref.at[self.column], self.work, self.member)
        )


@dataclasses.dataclass(frozen=True)
class ElementwiseEpilogue(Epilogue):
    """For an unsplit product of one matrix, with 64 rows to a consumer.

    Arrays that move as panels are in `dtype`, with rows that TMA takes. Vectors, and the last axis of
    what `Piece.write_rows` fills, are padded to `whole_panels`.

    Attributes:
      finish: computes and writes one piece, which is `width` panels wide.
      reads: from a piece's column, the panels that it needs: at most `tiling.out_slots`.
      early: done in float32 before the rounding, given the values of the vectors `early_rows`. By default
        it multiplies by the one vector, if there is one.
    """

    tiling: TileConfig
    dtype: DTypeLike
    finish: Callable[[Piece], None]
    arrays: Mapping[str, jax.Array]
    outputs: Mapping[str, jax.ShapeDtypeStruct]
    reads: Callable[[Any], Sequence[Panel]] = lambda column: ()
    width: int = 1
    early_rows: Sequence[str] = ()
    early: Callable[..., jax.Array] = _scaled

    @property
    def fetches(self) -> bool:  # pyright: ignore[reportIncompatibleVariableOverride]
        return bool(self.reads(0))

    @property
    def _count(self) -> int:
        return self.tiling.n // (self.width * SUBTILE)

    def out_type(self, problem: Problem) -> dict[str, jax.ShapeDtypeStruct]:
        return dict(self.outputs)

    def scratch_type(self) -> Any:
        t = self.tiling
        slots = plgpu.SMEM(
            (t.consumers, t.out_slots, SUBTILE, SUBTILE), self.dtype, transforms=wgmma.SWIZZLED
        )
        return slots, plgpu.Barrier(num_arrivals=max(len(self.reads(0)), 1), num_barriers=t.consumers)

    def first_row(self, work: WorkTile, member: jax.Array) -> jax.Array:
        return (work.m * self.tiling.consumers + member) * SUBTILE

    def window(self, gmem: Ref, panel: Panel, work: WorkTile, member: jax.Array) -> Ref:
        part = () if panel.part is None else (panel.part,)
        return gmem.at[
            pl.ds(self.first_row(work, member), SUBTILE), *part, pl.ds(panel.column * SUBTILE, SUBTILE)
        ]

    def rows(self, gmem: Ref, work: WorkTile, member: jax.Array) -> jax.Array:
        return panel_values(gmem, self.first_row(work, member), 0)

    def send(self, smem: Ref, gmem: Ref, panel: Panel, work: WorkTile, member: jax.Array) -> None:
        plgpu.copy_smem_to_gmem(smem, self.window(gmem, panel, work, member))

    def send_rows(self, values: jax.Array, gmem: Ref, work: WorkTile, member: jax.Array) -> None:
        first = self.first_row(work, member)
        pl.when(first < gmem.shape[0])(lambda: gmem.__setitem__(pl.ds(first, SUBTILE), values))

    def _windows(self, gmem: Mapping[str, Ref], work: WorkTile, member: jax.Array, i: int) -> list[Ref]:
        return [self.window(gmem[p.name], p, work, member) for p in self.reads(work.n * self._count + i)]

    def _prefetch(self, gmem: Mapping[str, Ref], work: WorkTile, member: jax.Array, i: int) -> None:
        for window in self._windows(gmem, work, member, i):
            plgpu.async_prefetch(window)

    def begin(self, gmem: Mapping[str, Ref], work: WorkTile, member: jax.Array) -> list[jax.Array]:
        self._prefetch(gmem, work, member, 0)
        return [self.rows(gmem[name], work, member) for name in self.early_rows]

    def pieces(
        self, begun: Sequence[jax.Array], acc: jax.Array, work: WorkTile, member: jax.Array
    ) -> list[Any]:
        acc, width = self.early(acc, *begun).astype(self.dtype), self.width * SUBTILE
        return [acc[:, i * width : (i + 1) * width] for i in range(self._count)]

    def fetch(self, gmem: Mapping[str, Ref], smem: Any, work: WorkTile, member: jax.Array, i: int) -> None:
        slots_smem, arrived = smem
        if self.fetches:  # The last piece must have left the slots.
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        for slot, window in enumerate(self._windows(gmem, work, member, i)):
            plgpu.copy_gmem_to_smem(window, slots_smem.at[member, slot], arrived.at[member])
        if i + 1 < self._count:
            self._prefetch(gmem, work, member, i + 1)

    def store(
        self, gmem: Any, out_gmem: Any, smem: Any, work: WorkTile, member: jax.Array, i: int, piece: jax.Array
    ) -> None:
        slots_smem, arrived = smem[0].at[member], smem[1].at[member]
        if self.fetches:
            plgpu.barrier_wait(arrived)
        inputs = [smem_tiles.read(slots_smem.at[slot]) for slot in range(len(self.reads(0)))]
        column = work.n * self._count + i
        piece = lax.optimization_barrier(piece)  # Or the work on it is hoisted out of the steps, and spills.
        self.finish(given := Piece(piece, inputs, column, self, gmem | out_gmem, slots_smem, work, member))
        given.flush()
