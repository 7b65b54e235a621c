"""The walk over a `[rows, width]` array in blocks, which the row-wise kernels share.

These kernels are bound by memory. A warpgroup takes a block at a time, asking for all of it at once to keep
enough bytes in flight. `plan` shapes the block. `Walk.run` launches a program for each block, and `stream`
one for each multiprocessor.
"""

import dataclasses
import math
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

WARPGROUPS = 4  # to a multiprocessor: the most that leaves each thread 128 registers


def vector_length(arrays: Sequence[Any], *multiples: int) -> int:
    """The most elements that divide all `multiples` and fit a 16-byte access to any of `arrays`."""
    return math.gcd(*(16 // x.dtype.itemsize for x in arrays), *multiples)


@dataclasses.dataclass(frozen=True)
class RowTiler:
    """How an array is cut into blocks, and a block into threads.

    Attributes:
      threads: how many of a warpgroup's threads share a row.
      vector: how many adjacent elements a thread holds.
      tiles: how many rows a thread has a share of, and how many vectors in each.
      team: how many warpgroups sit side by side. Together they cover one segment of a row.
      dtype: what loads convert to.
    """

    rows: int
    width: int
    threads: int
    vector: int
    tiles: tuple[int, int]
    team: int
    dtype: jnp.dtype

    @property
    def shape(self) -> tuple[int, int]:
        return self.tiles[0] * WARPGROUP_SIZE // self.threads, self.tiles[1] * self.threads * self.vector

    @property
    def layout(self) -> Layout:
        return layouts.row_layout(self.threads, self.vector)

    @property
    def row_blocks(self) -> int:
        return pl.cdiv(self.rows, self.shape[0])

    @property
    def segments(self) -> int:
        return pl.cdiv(self.width, self.team * self.shape[1])

    @property
    def pieces(self) -> int:
        """Into how many a block is cut, of a vector to a thread. The interpreter pays dearly for each."""
        return math.gcd(self.tiles[1], 2) if target.current().interpreted else self.tiles[1]

    def run(
        self, body: Callable[..., Any], inputs: Any, outputs: Any, *, parts: int = 1, **options: Any
    ) -> Any:
        """Calls `body(block, input_refs, output_refs)` on each block, once for each of `parts`.

        `inputs` is a pytree of arrays and `outputs` one of their types. `options` go to `target.launch`.
        """

        def program(inputs: Any, outputs: Any, sum_scratch: Ref, _: Any) -> None:
            rest, segment = divide(lax.axis_index("program"), self.segments)
            row, part = divide(rest, parts)
            column = segment * self.team + (lax.axis_index("warpgroup") if self.team > 1 else 0)
            body(RowTile(self, row, column, part, sum_scratch), inputs, outputs)

        programs = self.row_blocks * parts
        return self.launch(program, inputs, outputs, (), programs=programs, warpgroups=self.team, **options)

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
        groups = inputs, outputs, warp.sum_scratch(self.tiles[0], self.dtype, warpgroups), scratch
        tree = jax.tree.structure(groups)
        results = target.launch(
            lambda *refs: program(*tree.unflatten(refs)),
            out_type=[jax.ShapeDtypeStruct(y.shape, y.dtype) for y in jax.tree.leaves(outputs)],
            scratch_types=jax.tree.leaves(groups[2:]),
            grid=(programs * self.segments,),  # one axis, as CUDA's other two stop at 65535
            grid_names=("program",),
            num_threads=warpgroups,
            thread_name="warpgroup",
            **options,
        )(*jax.tree.leaves(inputs))
        return jax.tree.structure(outputs).unflatten(results)


@dataclasses.dataclass(frozen=True)
class RowTile:
    """One warpgroup's place in a `RowTiler`. Refs are `[rows, width]`, and beyond their edges are zeros."""

    walk: RowTiler
    row: jax.Array
    column: jax.Array
    part: jax.Array | int
    sum_scratch: Ref

    def load(self, ref: Ref) -> jax.Array:
        block = masked.load(ref, (self.row, self.column), self.walk.shape, self.walk.layout)
        return block.astype(self.walk.dtype)

    def broadcast(self, ref: Ref) -> jax.Array:
        """A `[1, width]` ref in every row, or a `[rows, 1]` one in every column, in the ref's dtype."""
        return masked.load(ref, (self.row, self.column), self.walk.shape, self.walk.layout, broadcast=True)

    def store(self, ref: Ref, value: jax.Array) -> None:
        masked.store(ref, (self.row, self.column), value.astype(ref.dtype), self.walk.layout)

    def row_sums(self, values: Sequence[jax.Array]) -> Sequence[jax.Array]:
        """Of up to three blocks, each row's sum over the team's segment, in every column."""
        return warp.row_sums(values, self.walk.threads, self.walk.vector, self.walk.team, self.sum_scratch)

    def piece(self, number: jax.Array | int) -> "RowTile":
        """One of the `walk.pieces` that lie side by side in this block."""
        (down, across), pieces = self.walk.tiles, self.walk.pieces
        narrow = dataclasses.replace(self.walk, tiles=(down, across // pieces))
        return dataclasses.replace(self, walk=narrow, column=self.column * pieces + number)

    def inside(self, axis: int) -> jax.Array | int:
        """How many of the block's rows (axis 0) or columns (axis 1) lie inside the array."""
        extent, index = self.walk.shape[axis], (self.row, self.column)[axis]
        whole, rest = divmod((self.walk.rows, self.walk.width)[axis], extent)
        return jnp.where(index < whole, extent, jnp.where(index == whole, rest, 0)).astype(jnp.int32)

    def mask(self, axis: int, value: jax.Array) -> jax.Array:
        """`value`, with zeros in the rows (axis 0) or columns (axis 1) beyond the edge."""
        if axis == 1 and self.walk.width % (self.walk.team * self.walk.shape[1]) == 0:
            return value
        position = plgpu.layout_cast(lax.broadcasted_iota(jnp.int32, value.shape, axis), self.walk.layout)
        if axis == 1:  # No vector straddles the edge, so one predicate serves all its elements.
            position &= -self.walk.vector
        return jnp.where(position < self.inside(axis), value, 0)


def plan(
    shape: Sequence[int],
    vector: int,
    dtype: jnp.dtype,
    *,
    registers: int,
    row_registers: int = 0,
    thin: bool = True,
) -> RowTiler:
    """The walk that gives each thread about `registers` 32-bit registers' worth of `dtype` to a block.

    With `row_registers`, a team holds whole rows if it can do so within that many to a thread.
    With `thin`, a small array is spread thin, since all that counts there is how soon one thread finishes.
    """
    rows, width = shape
    words = vector * dtype.itemsize // 4
    vectors = max(1, width // vector)
    share = rows * vectors // (target.current().num_sms * WARPGROUPS * WARPGROUP_SIZE)
    budget = max(1, min(registers // words, share if thin else registers))

    team = 1
    if vectors <= WARPGROUP_SIZE * budget:
        # At least 64 adjacent bytes of float32 to a row; then the least padding; then the fewest rows.
        fewest = max(pl.cdiv(vectors, budget), min(vectors, pl.cdiv(16, words)))
        options = [2**i for i in range(WARPGROUP_SIZE.bit_length()) if 2**i >= fewest]
        threads = min(reversed(options), key=lambda threads: -vectors % threads)
        across = pl.cdiv(vectors, threads)
    else:
        threads, tiles = WARPGROUP_SIZE, pl.cdiv(vectors, WARPGROUP_SIZE)
        if tiles * words <= WARPGROUPS * row_registers:
            budget = max(budget, pl.cdiv(tiles, WARPGROUPS))
            team = pl.cdiv(tiles, budget)
        across = pl.cdiv(tiles, pl.cdiv(tiles, budget))
    down = max(1, min(budget // across, pl.cdiv(rows * threads, WARPGROUP_SIZE)))
    if target.current().interpreted:  # A team's threads, waiting on one another, can use up XLA's CPU pool.
        across, team = across * team, 1
    return RowTiler(rows, width, threads, vector, (down, across), team, dtype)
