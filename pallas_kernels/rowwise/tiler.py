"""The row tiler, which cuts a `[rows, width]` array into tiles for the row-wise kernels.

These kernels are bound by memory. A warpgroup takes one tile at a time, and issues all of its loads at once
to keep enough bytes in flight. `choose_tiler` shapes the tile. `RowTiler.run` launches a program for each
tile, and `persistent.run` one for each SM.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import target
from pallas_kernels.primitives import layouts, masked, warp
from pallas_kernels.primitives.indexing import divide
from pallas_kernels.primitives.layouts import WARPGROUP_SIZE, Layout, Ref

WARPGROUPS_PER_SM = 4  # the most that leaves each thread 128 registers


def resident_threads() -> int:
    return target.current().num_sms * WARPGROUPS_PER_SM * WARPGROUP_SIZE


@dataclasses.dataclass(frozen=True)
class RowTiler:
    """How an array is cut into tiles, and a tile among a warpgroup's threads.

    Attributes:
      threads_per_row: how many of a warpgroup's threads share a row.
      vector: how many adjacent elements a thread holds.
      rows_per_thread, vectors_per_thread: how many rows a thread holds part of, and its vectors in each.
      warpgroups_per_row: how many tiles side by side make one segment of a row, which is reduced on chip.
      dtype: what loads convert to.
    """

    rows: int
    width: int
    threads_per_row: int
    vector: int
    rows_per_thread: int
    vectors_per_thread: int
    warpgroups_per_row: int
    dtype: jnp.dtype

    @property
    def shape(self) -> tuple[int, int]:
        rows = self.rows_per_thread * WARPGROUP_SIZE // self.threads_per_row
        return rows, self.vectors_per_thread * self.threads_per_row * self.vector

    @property
    def layout(self) -> Layout:
        return layouts.row_layout(self.threads_per_row, self.vector)

    @property
    def row_tiles(self) -> int:
        return pl.cdiv(self.rows, self.shape[0])

    @property
    def segment_width(self) -> int:
        return self.warpgroups_per_row * self.shape[1]

    @property
    def segments(self) -> int:
        return pl.cdiv(self.width, self.segment_width)

    def run(
        self, body: Callable[..., Any], inputs: Any, outputs: Any, *, splits: int = 1, **options: Any
    ) -> Any:
        """Calls `body(tile, input_refs, output_refs)` on each tile, in each of `splits` programs.

        `inputs` is a pytree of arrays and `outputs` one of their types. `options` go to `target.launch`.
        """
        warpgroups = self.warpgroups_per_row

        def program(inputs: Any, outputs: Any, sum_scratch: warp.SumScratch, _: Any) -> None:
            rest, segment = divide(lax.axis_index("program"), self.segments)
            row, split = divide(rest, splits)
            column = segment * warpgroups + (lax.axis_index("warpgroup") if warpgroups > 1 else 0)
            body(RowTile(self, row, column, split, sum_scratch), inputs, outputs)

        programs = self.row_tiles * splits
        return self.launch(program, inputs, outputs, (), programs=programs, warpgroups=warpgroups, **options)

    def launch(
        self,
        program: Callable[..., None],
        inputs: Any,
        outputs: Any,
        scratch: Any,
        *,
        programs: int,
        warpgroups: int,
        **options: Any,
    ) -> Any:
        """Runs `programs` of `program(inputs, outputs, sum_scratch, scratch)` for each segment, on refs."""
        if not programs * self.segments:
            return jax.tree.map(lambda y: jnp.zeros(y.shape, y.dtype), outputs)
        sum_scratch = warp.sum_scratch(self.rows_per_thread, self.dtype, warpgroups, self.warpgroups_per_row)
        (results,) = target.launch(
            program,
            out_type=[jax.tree.map(lambda y: jax.ShapeDtypeStruct(y.shape, y.dtype), outputs)],
            scratch_types=(sum_scratch, scratch),
            grid=(programs * self.segments,),  # one axis, as CUDA's other two stop at 65535
            grid_names=("program",),
            num_threads=warpgroups,
            thread_name="warpgroup",
            **options,
        )(inputs)
        return results


@dataclasses.dataclass(frozen=True)
class RowTile:
    """One warpgroup's tile. Refs are `[rows, width]`, and read as zeros beyond their edges."""

    tiler: RowTiler
    row: jax.Array
    column: jax.Array
    split: jax.Array | int
    sum_scratch: warp.SumScratch

    def load(self, ref: Ref) -> jax.Array:
        values = masked.load(ref, (self.row, self.column), self.tiler.shape, self.tiler.layout)
        return values.astype(self.tiler.dtype)

    def broadcast(self, ref: Ref) -> jax.Array:
        """A `[1, width]` ref in every row, or a `[rows, 1]` one in every column, in the ref's dtype."""
        return masked.load(ref, (self.row, self.column), self.tiler.shape, self.tiler.layout, broadcast=True)

    def load_weights(self, weights_gmem: Sequence[Ref]) -> list[jax.Array]:
        return [self.broadcast(ref).astype(self.tiler.dtype) for ref in weights_gmem]

    def store(self, ref: Ref, value: jax.Array) -> None:
        masked.store(ref, (self.row, self.column), value.astype(ref.dtype), self.tiler.layout)

    def row_sums(self, values: Sequence[jax.Array]) -> Sequence[jax.Array]:
        """Of up to three tiles, each row's sum over its segment, in every column."""
        t = self.tiler
        return warp.row_sums(values, t.threads_per_row, t.vector, t.warpgroups_per_row, self.sum_scratch)

    def subtile(self, number: jax.Array | int) -> "RowTile":
        """The columns of this tile that hold each thread's vector `number`."""
        column = self.column * self.tiler.vectors_per_thread + number
        narrow = dataclasses.replace(self.tiler, vectors_per_thread=1)
        return dataclasses.replace(self, tiler=narrow, column=column)

    def in_bounds(self, axis: int) -> jax.Array | int:
        """How many of the tile's rows (axis 0) or columns (axis 1) lie inside the array."""
        extent, index = self.tiler.shape[axis], (self.row, self.column)[axis]
        whole, rest = divmod((self.tiler.rows, self.tiler.width)[axis], extent)
        return jnp.where(index < whole, extent, jnp.where(index == whole, rest, 0)).astype(jnp.int32)

    def mask(self, axis: int, value: jax.Array) -> jax.Array:
        """`value`, with zeros in the rows (axis 0) or columns (axis 1) beyond the edge."""
        if axis == 1 and self.tiler.width % self.tiler.segment_width == 0:
            return value
        position = plgpu.layout_cast(lax.broadcasted_iota(jnp.int32, value.shape, axis), self.tiler.layout)
        if axis == 1:  # No vector straddles the edge, so one predicate serves all its elements.
            position &= -self.tiler.vector
        return jnp.where(position < self.in_bounds(axis), value, 0)


def choose_tiler(
    shape: Sequence[int],
    vector: int,
    dtype: jnp.dtype,
    *,
    registers: int,
    row_registers: int = 0,
    fill_gpu: bool = True,
) -> RowTiler:
    """The tiler that gives each thread about `registers` 32-bit registers' worth of `dtype` in a tile.

    With `row_registers`, a segment is a whole row if that takes at most so many registers of each thread.
    With `fill_gpu`, a small array gets smaller tiles, since its time is the latency of one thread.
    """
    rows, width = shape
    words = vector * dtype.itemsize // 4
    vectors = max(1, width // vector)
    budget = max(1, min(registers // words, rows * vectors // resident_threads() if fill_gpu else registers))

    warpgroups = 1
    if vectors <= WARPGROUP_SIZE * budget:
        # At least 64 adjacent bytes of float32 to a row; then the least padding; then the fewest rows.
        min_threads = max(pl.cdiv(vectors, budget), min(vectors, pl.cdiv(16, words)))
        options = [2**i for i in range(WARPGROUP_SIZE.bit_length()) if 2**i >= min_threads]
        threads = min(reversed(options), key=lambda threads: -vectors % threads)
        vectors_per_thread = pl.cdiv(vectors, threads)
    else:
        threads, subtiles = WARPGROUP_SIZE, pl.cdiv(vectors, WARPGROUP_SIZE)
        if subtiles * words <= WARPGROUPS_PER_SM * row_registers:
            budget = max(budget, pl.cdiv(subtiles, WARPGROUPS_PER_SM))
            warpgroups = pl.cdiv(subtiles, budget)
        vectors_per_thread = pl.cdiv(subtiles, pl.cdiv(subtiles, budget))
    rows_per_thread = max(1, min(budget // vectors_per_thread, pl.cdiv(rows * threads, WARPGROUP_SIZE)))
    return RowTiler(rows, width, threads, vector, rows_per_thread, vectors_per_thread, warpgroups, dtype)
