"""The gradient of an operand of the score function, without atomics, and so the same to the bit every run.

The scores that read one value of an operand lie along a row, a column or a diagonal. So a block walks such a
line of 64 × 64 tiles, through all batches and heads that share the value. At each it recomputes dS with two
GEMMs, and adds the tile of gradients to one in registers. XLA sums what is left, along the same lines.

It is bound by L2's bandwidth. There is no pipeline: several blocks share an SM, and hide each other's loads.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import target
from pallas_kernels.attention import softmax, tiles
from pallas_kernels.attention.block_mask import BlockMask
from pallas_kernels.attention.mods import BlockMods, Mods, first_of, for_kernel, queries_down
from pallas_kernels.attention.sm80 import tiles as sm80_tiles
from pallas_kernels.formulas.expressions import Expr
from pallas_kernels.primitives import masked, mma_tiles
from pallas_kernels.primitives.barriers import sync_threads
from pallas_kernels.primitives.block_map import Index
from pallas_kernels.primitives.indexing import broadcast_rows, divide, fori_loop
from pallas_kernels.primitives.layouts import SWIZZLE_COLUMNS, WGMMA, WGMMA_M, Ref
from pallas_kernels.primitives.wgmma import Tile, multiply_unrolled, wait_unrolled

type Line = Literal["row", "column", "diagonal", "point"]


class _GradientInputs(NamedTuple):
    arrays: Sequence[Ref]  # q, k, v and dout
    rows: Ref
    some: Ref  # whether a tile has any visible score
    operands: Sequence[Ref]
    first_row: Ref  # of tiles, from which a block of points counts


@dataclasses.dataclass(frozen=True)
class _GradientKernel:
    """One block. The output has `own` batches and heads, and a block sums over the others."""

    line: Line
    own: tuple[int, int]
    mods: Mods
    scale: float
    wrt: Expr
    element: int
    gmem: _GradientInputs
    out_gmem: Ref
    smem: Sequence[Ref]
    loaded: Ref | None  # TMA's barrier, on Hopper

    def _statistic(self, i: int, coords: tiles.Coords) -> jax.Array:
        window = self.gmem.rows.at[coords[0], coords[2], i, pl.ds(coords[1], WGMMA_M)]
        return plgpu.load(window, layout=tiles.ROWS, optimized=False)

    def _multiply(self) -> Sequence[jax.Array]:
        """The scores and dP, once the tiles have landed. Every warp has read those when this returns."""
        if self.loaded is None:
            sm80_tiles.wait_for_loads()
            q, k, v, dout = (mma_tiles.MmaTile(x, True) for x in self.smem)
            results = mma_tiles.multiply(q, k), mma_tiles.multiply(dout, v)
            sync_threads()
            return results
        plgpu.barrier_wait(self.loaded)
        q, k, v, dout = (Tile(x, True) for x in self.smem)
        results = wait_unrolled(multiply_unrolled(q, k), multiply_unrolled(dout, v))
        plgpu.commit_smem()
        return results

    def _terms(self, query: tiles.Coords, first_key: jax.Array) -> list[jax.Array]:
        """A tile of gradients. Along a row, `Σ p·dP` and the sum of `p` times the derivative follow."""
        (batch, queries, heads, _), (_, keys, kv_heads, _) = (x.shape for x in self.gmem.arrays[:2])
        key = query[0], first_key, divide(query[2], heads // kv_heads)[0]
        for each in zip(self.gmem.arrays, (query, key, key, query), self.smem, strict=True):
            sm80_tiles.load(*each) if self.loaded is None else tiles.load(*each, self.loaded)
        statistics = [self._statistic(i, query) for i in range(3)]
        scores, dp = self._multiply()

        firsts = first_of(query[1], queries, WGMMA_M, WGMMA_M), first_of(first_key, keys, WGMMA_M, WGMMA_M)
        indices = Index(query[0], batch), Index(query[2], heads), *firsts
        here = BlockMods(self.mods, self.gmem.operands, queries, keys, queries_down, indices)
        scores, dp = scores * self.scale, here.dropped(dp) * (1 / (1 - self.mods.dropout))
        row_max, log2_sum, delta = (broadcast_rows(x, scores) for x in statistics)
        p = softmax.recompute(here.masked(-jnp.inf, here.modified(scores), edges=True), row_max, log2_sum)
        pulled_back = functools.partial(here.pulled_back, scores, p, wrt=self.wrt, element=self.element)
        row_sums = [(p * dp).sum(1), pulled_back(p).sum(1)] if self.line == "row" else []
        return [pulled_back(p * (dp - delta)), *row_sums]

    def _walk(self, batch: Any, head: Any, extent: Sequence[Any], total: jax.Array) -> jax.Array:
        """Adds one head's tiles. `extent` has the row and the column of the first, and their number."""
        some, (top, left, count) = self.gmem.some, extent

        def step(i: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
            row, column = top + i * int(self.line != "row"), left + i * int(self.line != "column")

            def add() -> list[jax.Array]:
                return [*map(jnp.add, sums, self._terms((batch, row * WGMMA_M, head), column * WGMMA_M))]

            is_visible = some[batch * (some.shape[0] > 1), head * (some.shape[1] > 1), row, column] > 0
            return lax.cond(is_visible, add, lambda: sums)

        if self.line != "row":
            return fori_loop(0, jnp.int32(count), step, [total])[0]
        total, delta, slopes = fori_loop(0, jnp.int32(count), step, [total, *[tiles.zeros(WGMMA_M)] * 2])
        # A row of dS sums to about 0, and delta's rounding would swamp that. Here it can be taken out again.
        error = delta - self._statistic(3, (batch, top * WGMMA_M, head))
        return total - broadcast_rows(error * slopes * (1 / WGMMA_M), total)

    def run(self, lines: int) -> None:
        (batch, _, heads, _), (down, across) = self.gmem.arrays[0].shape, self.gmem.some.shape[2:]
        outer, number = divide(lax.axis_index("line"), lines)
        first, shared_heads = divide(outer, self.own[1]), heads // self.own[1]
        point = divide(number, across)
        top, left = jnp.maximum(down - 1 - number, 0), jnp.maximum(number - (down - 1), 0)
        extent = {
            "row": (number, 0, across),
            "column": (0, number, down),
            "diagonal": (top, left, jnp.minimum(down - top, across - left)),
            "point": (self.gmem.first_row[0] + point[0], point[1], 1),
        }[self.line]

        def walk(i: jax.Array, total: jax.Array) -> jax.Array:
            row, head = map(jnp.add, first, divide(i, shared_heads))
            return self._walk(row, head, extent, total)

        shared = jnp.int32(batch // self.own[0] * shared_heads)
        total = fori_loop(0, shared, walk, tiles.zeros(WGMMA_M, WGMMA_M))
        masked.store(self.out_gmem.at[first], point if self.line == "point" else (number, 0), total, WGMMA)


def _sum_diagonals(sums: jax.Array) -> jax.Array:
    """From a tile for each diagonal of tiles, `[..., tiles, 64, 64]`, the sum on each diagonal of scores."""
    *lead, count, size, _ = sums.shape
    unpadded = [(0, 0)] * len(lead)
    # With the rows reversed and one element longer than they are read, each diagonal becomes a column.
    flat = jnp.pad(sums[..., ::-1, :], [*unpadded, (0, 0), (0, 0), (0, size + 1)]).reshape(*lead, count, -1)
    halves = flat[..., : 2 * size * size].reshape(*lead, count, size, 2, size).sum(-3)
    parts = (jnp.pad(halves[..., i, :], [*unpadded, (i, 1 - i), (0, 0)]) for i in range(2))
    return functools.reduce(jnp.add, parts).reshape(*lead, -1)


def operand_gradient(
    arrays: Sequence[jax.Array],
    rows: jax.Array,
    mods: Mods,
    operands: Sequence[jax.Array],
    blocks: BlockMask | None,
    scale: float,
    wrt: Expr,
    element: int,
    shape: Sequence[int],
    is_diagonal: bool = False,
    first_query: jax.Array | int = 0,
) -> jax.Array:
    """The float32 gradient of an `element` of the value `wrt`, on four axes of `shape` like an operand.

    `arrays` are q, k, v and dout, and `rows` the statistics from `preprocess`. All masks must be in `mods`.
    If `shape` has both queries and keys, those may be a span of the queries, from a multiple of 64 on.
    """
    q, k, v, _ = arrays
    (_, queries, heads, _), keys, width = q.shape, k.shape[1], tiles.width_for(q, v)
    down, across = pl.cdiv(queries, WGMMA_M), pl.cdiv(keys, WGMMA_M)
    line: Line = "row" if shape[3] == 1 else "column" if shape[2] == 1 else "point"
    line = "diagonal" if is_diagonal else line
    points = pl.cdiv(shape[2], WGMMA_M) * across
    lines = {"row": down, "column": across, "diagonal": down + across - 1, "point": points}[line]
    # Lines alone would not fill the GPU, so XLA sums over the heads.
    own_batches, own_heads = shape[0], shape[1] if line == "point" else heads
    some = jnp.ones((1, 1, down, across)) if blocks is None else blocks.some

    def body(*refs: Any) -> None:
        _GradientKernel(line, (own_batches, own_heads), mods, scale, wrt, element, *refs).run(lines)

    first_row, has_tma = jnp.int32(first_query // WGMMA_M).reshape(1), target.current().is_hopper
    extents = shape[2:] if line == "point" else (lines * WGMMA_M, WGMMA_M)
    sums = target.launch(
        body,
        name="attention_operand_gradient",
        auto_barriers=False,
        approx_math=True,
        reduction_scratch_bytes=0,
        out_type=jax.ShapeDtypeStruct((own_batches, own_heads, *extents), jnp.float32),
        scratch_types=(
            [(tiles if has_tma else mma_tiles).buffers((), WGMMA_M, width, q.dtype)] * 4,
            plgpu.Barrier(num_arrivals=4 * width // SWIZZLE_COLUMNS) if has_tma else None,
        ),
        grid=(own_batches * own_heads * lines,),
        grid_names=("line",),
    )(_GradientInputs([*arrays], rows, jnp.asarray(some, jnp.int32), for_kernel(operands), first_row))

    if line != "point":
        sums = sums.reshape(own_batches, own_heads, lines, WGMMA_M, WGMMA_M)
    if line == "diagonal":
        sums = _sum_diagonals(sums)[:, :, None, down * WGMMA_M - queries :][..., : queries + keys - 1]
    elif line == "column":
        sums = sums.sum(3).reshape(own_batches, own_heads, 1, -1)[..., :keys]
    elif line == "row":
        sums = sums.sum(4).reshape(own_batches, own_heads, -1, 1)[:, :, :queries]
    return sums.sum([axis for axis, size in enumerate(shape) if size == 1], keepdims=True)
