"""An epilogue that does elementwise work on a GEMM's result, with further arrays in and out.

The accumulator is rounded to 16 bits at once, which frees the tensor cores. A function then finishes it
fragment by fragment during the next tile's k steps. A fragment's inputs are prefetched into L2, and arrive by
TMA in the slots of shared memory that its outputs leave through.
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

from pallas_kernels.gemm.epilogues.store import load_vector, slots_type
from pallas_kernels.gemm.protocols import Epilogue, EpilogueContext
from pallas_kernels.gemm.sm90.heuristics import Costs
from pallas_kernels.gemm.tile_config import Problem, TileConfig
from pallas_kernels.primitives import smem_tiles
from pallas_kernels.primitives.indexing import broadcast_rows, padded
from pallas_kernels.primitives.layouts import WGMMA_M, Ref

SUBTILE = WGMMA_M  # the rows and the columns that an epilogue finishes at a time
STRIP = 16


class Subtile(NamedTuple):
    """The fragment's rows, by block `column` of 64 columns, of an array `[m, n]` or `[m, parts, n]`."""

    name: str
    column: jax.Array | int
    part: int | None = None
    when: jax.Array | bool = True

    def window(self, gmem: Mapping[str, Ref], ctx: EpilogueContext) -> Ref:
        rows, part = pl.ds(ctx.row_block * SUBTILE, SUBTILE), () if self.part is None else (self.part,)
        return gmem[self.name].at[rows, *part, pl.ds(self.column * SUBTILE, SUBTILE)]


def pad_to_subtiles(x: jax.Array) -> jax.Array:
    """A vector padded as `ElementwiseEpilogue` reads it."""
    return padded(x, SUBTILE)


def load_subtile_vector(gmem: Ref, first: jax.Array | int, axis: int) -> jax.Array:
    """64 values of a padded vector. A subtile past its end is never stored, and gets the last 64."""
    return load_vector(gmem, jnp.minimum(first, gmem.shape[0] - SUBTILE), SUBTILE, axis)


def load_rows(gmem: Ref, ctx: EpilogueContext) -> jax.Array:
    """A consumer's 64 values of a padded vector `[m]`."""
    return load_subtile_vector(gmem, ctx.row_block * SUBTILE, 0)


def in_strips(function: Callable[..., Sequence[jax.Array]], *blocks: jax.Array) -> list[jax.Array]:
    """`function` of a few columns of `blocks` at a time, so that few of its float32 values are live at once.

    Its results are concatenated side by side, or if they are vectors, added.
    """
    strips = []
    for start in range(0, blocks[0].shape[1], STRIP):
        parts = lax.optimization_barrier([block[:, start : start + STRIP] for block in blocks])
        results = function(*(part.astype(jnp.float32) for part in parts))
        rounded = [y.astype(blocks[0].dtype) if y.ndim == 2 else y for y in results]
        strips.append(lax.optimization_barrier(rounded))
    each_result = zip(*strips, strict=True)
    return [jnp.concatenate(y, 1) if y[0].ndim == 2 else functools.reduce(jnp.add, y) for y in each_result]


@dataclasses.dataclass
class Fragment:
    """What a `finish` function is given: 64 rows of the result, by one or more subtiles.

    Attributes:
      acc: the result, in the epilogue's dtype. Beyond the array's edges it is 0.
      inputs: the subtiles that the epilogue's `reads` names.
      column: which fragment this is along the result's row.
      gmem: the refs of the epilogue's `arrays` and `outputs`, by name.
    """

    acc: jax.Array
    inputs: Sequence[jax.Array]
    column: jax.Array
    gmem: Mapping[str, Ref]
    ctx: EpilogueContext
    slots_smem: Ref
    staged: list[Sequence[Subtile]] = dataclasses.field(default_factory=list)

    def rows(self, name: str) -> jax.Array:
        """These rows' values from a vector `[m]`."""
        return load_rows(self.gmem[name], self.ctx)

    def columns(
        self,
        name: str,
        column: jax.Array | int,
        part: jax.Array | int | None = None,
        dtype: DTypeLike | None = jnp.float32,
    ) -> jax.Array:
        """A subtile's values from a vector `[n]` or `[parts, n]`, the same in each row.

        With None as the `dtype` they stay as they are stored, which in 16 bits takes half the registers.
        """
        ref = self.gmem[name] if part is None else self.gmem[name].at[part]
        values = load_subtile_vector(ref, column * SUBTILE, 1)
        return lax.broadcast_in_dim(values.astype(dtype or values.dtype), (SUBTILE, SUBTILE), (1,))

    def write(self, values: jax.Array, *places: Subtile) -> None:
        """Rounds a subtile's `values`, and stores them in the one of `places` whose `when` holds."""
        if not self.staged:  # The slots' last contents must have been read. This also syncs the warps.
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        smem_tiles.write(self.slots_smem.at[len(self.staged)], values.astype(self.slots_smem.dtype))
        self.staged.append(places)
        if len(self.staged) == self.slots_smem.shape[0]:
            self.flush()

    def flush(self) -> None:
        """Starts the copies of the staged subtiles, which share one fence."""

        def send(slot: int, place: Subtile) -> None:
            plgpu.copy_smem_to_gmem(self.slots_smem.at[slot], place.window(self.gmem, self.ctx))

        if self.staged:
            plgpu.commit_smem()  # TMA reads them next.
        for slot, places in enumerate(self.staged):
            for place in places:
                pl.when(place.when)(functools.partial(send, slot, place))
        self.staged.clear()

    def cond(self, condition: jax.Array, *branches: Callable[[], None]) -> None:
        """`lax.cond`, for two branches that `write`."""

        def flushed(branch: Callable[[], None]) -> None:
            branch()
            self.flush()

        self.flush()
        lax.cond(condition, *(functools.partial(flushed, branch) for branch in branches))

    def write_rows(self, name: str, values: jax.Array) -> None:
        """Stores a float32 for each row, such as a sum over the fragment, in an array `[fragments, m]`."""

        @pl.when(self.column < self.gmem[name].shape[0])
        def _() -> None:
            ref, first = self.gmem[name].at[self.column], self.ctx.row_block * SUBTILE
            pl.when(first < ref.shape[0])(lambda: ref.__setitem__(pl.ds(first, SUBTILE), values))


@dataclasses.dataclass(frozen=True)
class ElementwiseEpilogue(Epilogue):
    """For a GEMM with no batch and no split-K, with 64 rows to a consumer.

    Arrays that move as subtiles are in `dtype`, with rows that TMA takes. Vectors, and the last axis of
    what `Fragment.write_rows` fills, are padded as by `pad_to_subtiles`.

    Attributes:
      finish: computes and writes one fragment, which is `width` subtiles wide.
      arrays: the inputs. One named "row_scale" multiplies the rows in float32, before the rounding.
      reads: from a fragment's column, the subtiles that it needs: at most the config's `out_slots`.
      extra_registers: what `finish` needs beyond a plain store's.
    """

    dtype: DTypeLike
    finish: Callable[[Fragment], None]
    arrays: Mapping[str, jax.Array | None]
    outputs: Mapping[str, jax.ShapeDtypeStruct]
    reads: Callable[[Any], Sequence[Subtile]] = lambda column: ()
    width: int = 1
    extra_registers: int = 0

    @property
    def costs(self) -> Costs:
        slots = max(len(self.reads(0)), 2)
        return Costs(fragment_width=self.width * SUBTILE, slots=slots, extra_registers=self.extra_registers)

    @property
    def fetches(self) -> bool:  # pyright: ignore[reportIncompatibleVariableOverride]
        return bool(self.reads(0))

    def out_type(self, problem: Problem, config: TileConfig) -> dict[str, jax.ShapeDtypeStruct]:
        return dict(self.outputs)

    def scratch_type(self, config: TileConfig) -> Any:
        arrived = plgpu.Barrier(num_arrivals=max(len(self.reads(0)), 1), num_barriers=config.consumers)
        return slots_type(config, self.dtype), arrived

    def _windows(self, ctx: EpilogueContext, i: int) -> list[Ref]:
        places = self.reads(ctx.column_block(i, self.width * SUBTILE))
        return [place.window(ctx.gmem, ctx) for place in places]

    def _prefetch(self, ctx: EpilogueContext, i: int) -> None:
        for window in self._windows(ctx, i):
            plgpu.async_prefetch(window)

    def preload(self, ctx: EpilogueContext) -> jax.Array | None:
        self._prefetch(ctx, 0)
        return None if (ref := ctx.gmem.get("row_scale")) is None else load_rows(ref, ctx)

    def fragments(self, ctx: EpilogueContext, acc: jax.Array, preloaded: Any) -> list[jax.Array]:
        acc = (acc if preloaded is None else acc * broadcast_rows(preloaded, acc)).astype(self.dtype)
        width = self.width * SUBTILE
        return [acc[:, i : i + width] for i in range(0, ctx.config.n, width)]

    def fetch(self, ctx: EpilogueContext, i: int) -> None:
        (slots_smem, arrived), own = ctx.smem, ctx.consumer_index
        if self.fetches:  # The last fragment must have left the slots.
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        for slot, window in enumerate(self._windows(ctx, i)):
            plgpu.copy_gmem_to_smem(window, slots_smem.at[own, slot], arrived.at[own])
        if (i + 1) * self.width * SUBTILE < ctx.config.n:
            self._prefetch(ctx, i + 1)

    def store(self, ctx: EpilogueContext, i: int, fragment: jax.Array) -> None:
        slots_smem, arrived = (ref.at[ctx.consumer_index] for ref in ctx.smem)
        if self.fetches:
            plgpu.barrier_wait(arrived)
        inputs = [smem_tiles.read(slots_smem.at[slot]) for slot in range(len(self.reads(0)))]
        column = ctx.column_block(i, self.width * SUBTILE)
        acc = lax.optimization_barrier(fragment)  # Or the work on it is hoisted out of the loop, and spills.
        self.finish(given := Fragment(acc, inputs, column, ctx.gmem | ctx.out_gmem, ctx, slots_smem))
        given.flush()
