"""The walk over a `[rows, width]` array in blocks, which the row-wise kernels share.

These kernels are bound by memory. A warpgroup holds a block in registers, loading all of it at once to keep
enough bytes in flight. `plan` shapes the block; `Walk.run` launches a body over all the blocks.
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

from pallas_kernels import blocks, lanes, target
from pallas_kernels.blocks import THREADS, Layout, Ref

WARPGROUPS = 4  # to a multiprocessor: the most that leaves each thread 128 registers


def accumulator(*arrays: Any) -> jnp.dtype:
    """The dtype to compute in: float32, or float64 if any of `arrays` is."""
    return jnp.result_type(jnp.float32, *(x.dtype for x in arrays))


def vector_length(arrays: Sequence[Any], *multiples: int) -> int:
    """The most elements that divide all `multiples` and fit a 16-byte access to any of `arrays`."""
    return math.gcd(*(16 // x.dtype.itemsize for x in arrays), *multiples)


@dataclasses.dataclass(frozen=True)
class Walk:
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
        return self.tiles[0] * THREADS // self.threads, self.tiles[1] * self.threads * self.vector

    @property
    def layout(self) -> Layout:
        return blocks.row_layout(self.threads, self.vector)

    @property
    def row_blocks(self) -> int:
        return pl.cdiv(self.rows, self.shape[0])

    @property
    def segments(self) -> int:
        return pl.cdiv(self.width, self.team * self.shape[1])

    def run(
        self, body: Callable[..., Any], inputs: Any, outputs: Any, *, parts: int = 1, **options: Any
    ) -> Any:
        """Calls `body(block, input_refs, output_refs)` on each block, once for each of `parts`.

        `inputs` is a pytree of arrays and `outputs` one of their types. `options` go to `target.launch`.
        """

        def program(inputs: Any, outputs: Any, scratch: Sequence[Ref]) -> None:
            rest, segment = _divmod(lax.axis_index("program"), self.segments)
            row, part = _divmod(rest, parts)
            column = segment * self.team + (lax.axis_index(lanes.WARPGROUP_AXIS) if self.team > 1 else 0)
            body(Block(self, row, column, part, scratch), inputs, outputs)

        return self._launch(program, inputs, outputs, self.row_blocks * parts, self.team, options)

    def run_and_sum(
        self, body: Callable[..., Any], inputs: Any, outputs: Any, *, count: int, **options: Any
    ) -> tuple[Any, list[jax.Array]]:
        """As `run`, but `body` returns `count` blocks, and each is summed over all rows to `[width]`.

        Each team takes a fixed share of the blocks and keeps its sums in registers, so the order is fixed
        and there is one small row of partial sums for each team to add at the end.
        """
        stack = max(1, min(WARPGROUPS // self.team, self.row_blocks))
        programs = min(
            pl.cdiv(self.row_blocks, stack), max(1, target.current().cores // max(1, self.segments))
        )
        teams, tile_rows = programs * stack, THREADS // self.threads

        def program(inputs: Any, all_outputs: Any, scratch: Sequence[Ref]) -> None:
            outputs, partials = all_outputs
            number, segment = _divmod(lax.axis_index("program"), self.segments)
            level, seat = _divmod(lax.axis_index(lanes.WARPGROUP_AXIS), self.team)
            team, column = level * programs + number, segment * self.team + seat

            def step(turn: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
                terms = body(Block(self, turn * teams + team, column, 0, scratch, teams), inputs, outputs)
                for row in range(0, self.shape[0], tile_rows):
                    sums = [s + term[row : row + tile_rows] for s, term in zip(sums, terms, strict=True)]
                return sums

            zeros = plgpu.layout_cast(jnp.zeros((tile_rows, self.shape[1]), self.dtype), self.layout)
            sums = lax.fori_loop(0, pl.cdiv(self.row_blocks, teams), step, [zeros] * count)
            for partial_gmem, total in zip(partials, sums, strict=True):
                blocks.store(partial_gmem, (team, column), total, self.layout)

        partial = jax.ShapeDtypeStruct((min(teams * tile_rows, self.rows), self.width), self.dtype)
        results, partials = self._launch(
            program, inputs, (outputs, [partial] * count), programs, stack * self.team, options
        )
        return results, [partial.sum(0) for partial in partials]

    def _launch(
        self,
        program: Callable[..., None],
        inputs: Any,
        outputs: Any,
        per_segment: int,
        warpgroups: int,
        options: Any,
    ) -> Any:
        if not per_segment * self.segments:
            return jax.tree.map(lambda y: jnp.zeros(y.shape, y.dtype), outputs)
        (arrays, in_tree), (types, out_tree) = jax.tree.flatten(inputs), jax.tree.flatten(outputs)

        def kernel(*refs: Ref) -> None:
            first, last = len(arrays), len(arrays) + len(types)
            program(in_tree.unflatten(refs[:first]), out_tree.unflatten(refs[first:last]), refs[last:])

        results = target.launch(
            kernel,
            out_type=[jax.ShapeDtypeStruct(y.shape, y.dtype) for y in types],
            scratch_types=lanes.sum_scratch(self.tiles[0], self.dtype, warpgroups),
            grid=(per_segment * self.segments,),  # one axis, as CUDA's other two stop at 65535
            grid_names=("program",),
            num_threads=warpgroups,
            thread_name=lanes.WARPGROUP_AXIS,
            **options,
        )(*arrays)
        return out_tree.unflatten(results)


@dataclasses.dataclass(frozen=True)
class Block:
    """One warpgroup's place in a `Walk`. Refs are `[rows, width]`, and beyond their edges are zeros."""

    walk: Walk
    row: jax.Array
    column: jax.Array
    part: jax.Array | int
    scratch: Sequence[Ref]
    stride: int = 0  # how many blocks down this warpgroup goes next, if it goes on

    def load(self, ref: Ref) -> jax.Array:
        return blocks.load(ref, (self.row, self.column), self.walk.shape, self.walk.layout).astype(
            self.walk.dtype
        )

    def prefetch(self, *refs: Ref | None) -> None:
        """Asks for this warpgroup's next block of each ref, so that memory stays busy while it computes."""
        for ref in refs:
            if self.stride and ref is not None:
                blocks.prefetch(ref, (self.row + self.stride, self.column), self.walk.shape, self.walk.layout)

    def broadcast(self, ref: Ref) -> jax.Array:
        """A `[1, width]` ref in every row, or a `[rows, 1]` one in every column, in the ref's dtype."""
        return blocks.load(ref, (self.row, self.column), self.walk.shape, self.walk.layout, broadcast=True)

    def store(self, ref: Ref, value: jax.Array) -> None:
        blocks.store(ref, (self.row, self.column), value.astype(ref.dtype), self.walk.layout)

    def row_sum(self, value: jax.Array) -> jax.Array:
        """Each row's sum over the team's segment, in every column."""
        return lanes.row_sum(value, self.walk.threads, self.walk.vector, self.walk.team, self.scratch)

    def inside(self, axis: int) -> jax.Array | int:
        """How many of the block's rows (axis 0) or columns (axis 1) lie inside the array."""
        extent, index = self.walk.shape[axis], (self.row, self.column)[axis]
        whole, rest = divmod((self.walk.rows, self.walk.width)[axis], extent)
        return jnp.where(index < whole, extent, jnp.where(index == whole, rest, 0)).astype(jnp.int32)

    def mask(self, axis: int, value: jax.Array, fill: float) -> jax.Array:
        """`value`, with `fill` in the rows (axis 0) or columns (axis 1) beyond the edge."""
        if axis == 1 and self.walk.width % (self.walk.team * self.walk.shape[1]) == 0:
            return value
        position = plgpu.layout_cast(lax.broadcasted_iota(jnp.int32, value.shape, axis), self.walk.layout)
        if axis == 1:  # No vector straddles the edge, so one predicate serves all its elements.
            position &= -self.walk.vector
        return jnp.where(position < self.inside(axis), value, fill)


def _divmod(index: jax.Array, by: int) -> tuple[jax.Array, jax.Array]:
    return lax.div(index, jnp.int32(by)), lax.rem(index, jnp.int32(by))


def plan(
    shape: Sequence[int], vector: int, dtype: jnp.dtype, *, registers: int, row_registers: int = 0
) -> Walk:
    """The walk that gives each thread about `registers` 32-bit registers' worth of `dtype` to a block.

    With `row_registers`, a team holds whole rows if it can do so within that many to a thread.
    """
    rows, width = shape
    words = vector * dtype.itemsize // 4
    vectors = max(1, width // vector)
    # A small array is spread thin, since all that counts there is how soon one thread finishes.
    share = rows * vectors // (target.current().cores * WARPGROUPS * THREADS)
    budget = max(1, min(registers // words, share))

    team = 1
    if vectors <= THREADS * budget:
        # At least 64 adjacent bytes of float32 to a row; then the least padding; then the fewest rows.
        fewest = max(pl.cdiv(vectors, budget), min(vectors, pl.cdiv(16, words)))
        options = [2**i for i in range(THREADS.bit_length()) if 2**i >= fewest]
        threads = min(reversed(options), key=lambda threads: -vectors % threads)
        across = pl.cdiv(vectors, threads)
    else:
        threads, tiles = THREADS, pl.cdiv(vectors, THREADS)
        if tiles * words <= WARPGROUPS * row_registers:
            budget = max(budget, pl.cdiv(tiles, WARPGROUPS))
            team = pl.cdiv(tiles, budget)
        across = pl.cdiv(tiles, pl.cdiv(tiles, budget))
    down = max(1, min(budget // across, pl.cdiv(rows * threads, THREADS)))
    return Walk(rows, width, threads, vector, (down, across), team, dtype)
