"""A persistent kernel on the row tiler: one program stays on each SM, and loops over tiles of rows.

This suits the gradients of weights. The weights are loaded into registers once, and their gradients are
summed there in a fixed order. That leaves no registers for rows in flight, or even for the current row. So
`cp.async` copies rows ahead into shared memory, which the body reads as often as it likes.

Where there is room for only one stage, the next tile is prefetched into the L2 cache. Where there is room
for none, the body rereads from the L1 cache.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import target
from pallas_kernels.primitives import cp_async, masked
from pallas_kernels.primitives.indexing import divide
from pallas_kernels.primitives.layouts import WARPGROUP_SIZE, Ref
from pallas_kernels.rowwise.tiler import WARPGROUPS_PER_SM, RowTile, RowTiler

type Readers = Mapping[str, Callable[[], jax.Array]]

_MAX_STAGES = 2  # With a third, programs get further out of step and memory is slower.
_RESERVED_SMEM = 7 * 1024  # bytes, for the reductions across a row


def _stages(tiler: RowTiler, rows: Mapping[str, jax.Array], warpgroups: int) -> int:
    """How many tiles of each array a warpgroup stages in shared memory, which may be none."""
    sizes = [x.dtype.itemsize for x in rows.values()]
    fit = (target.current().smem_bytes - _RESERVED_SMEM) // (warpgroups * math.prod(tiler.shape) * sum(sizes))
    return min(_MAX_STAGES, fit) if tiler.vector * min(sizes) >= cp_async.MIN_BYTES else 0


def _most_warpgroups(tiler: RowTiler, rows: Mapping[str, jax.Array], results: int) -> int:
    """Half as many have twice the registers, which a third result needs, and so do inputs with no stage.

    Hopper keeps the count with which its speed was measured.
    """
    fits = results <= 2 and _stages(tiler, rows, WARPGROUPS_PER_SM) > 0
    return WARPGROUPS_PER_SM if fits or target.current().is_hopper else WARPGROUPS_PER_SM // 2


def sum_rows(arrays: Sequence[jax.Array]) -> Sequence[jax.Array]:
    """Each array's sum over its first axis, in one reduction so that XLA makes one launch of it."""
    zeros = [jnp.zeros((), x.dtype) for x in arrays]
    return arrays and lax.reduce(list(arrays), zeros, functools.partial(jax.tree.map, lax.add), (0,))


def run(
    tiler: RowTiler,
    body: Callable[..., Sequence[jax.Array]],
    rows: Mapping[str, jax.Array],
    weights: Sequence[jax.Array],
    per_row: Mapping[str, jax.Array],
    outputs: Any,
    *,
    sums: int,
    name: str,
) -> tuple[Any, Sequence[jax.Array]]:
    """Calls `body(tile, readers, weights, per_row, output_refs)` on each tile.

    Args:
      body: gets a function that reads the tile for each of `rows`, and the other inputs as tiles. It
        returns `sums` tiles.
      rows, weights, per_row: arrays of `[rows, width]`, `[width]` and `[rows, 1]`.
      outputs: a pytree of their types.

    Returns:
      The outputs, and what `body` returned, summed over all rows to `[width]`.
    """
    # A program's warpgroups are a grid of `warpgroups_m` row tiles by `warpgroups_n` tiles of a segment.
    sms, warpgroups_n = max(1, target.current().num_sms // max(1, tiler.segments)), tiler.warpgroups_per_row
    most = _most_warpgroups(tiler, rows, len(jax.tree.leaves(outputs)) + sums)
    warpgroups_m = max(1, min(most // warpgroups_n, pl.cdiv(tiler.row_tiles, sms)))
    programs, warpgroups = min(sms, pl.cdiv(tiler.row_tiles, warpgroups_m)), warpgroups_m * warpgroups_n
    stride, acc_rows = programs * warpgroups_m, WARPGROUP_SIZE // tiler.threads_per_row
    stages = _stages(tiler, rows, warpgroups)

    def program(inputs: Any, results: Any, sum_scratch: Any, rows_smem: Mapping[str, Ref]) -> None:
        (rows_gmem, weights_gmem, per_row_gmem), (outputs_gmem, partials_gmem) = inputs, results
        warpgroup = lax.axis_index("warpgroup")
        number, segment = divide(lax.axis_index("program"), tiler.segments)
        m, n = divide(warpgroup, warpgroups_n)
        first_row, column = m * programs + number, segment * warpgroups_n + n

        def tile_at(iteration: Any) -> RowTile:
            return RowTile(tiler, jnp.int32(iteration) * stride + first_row, column, 0, sum_scratch)

        def stage(key: str, iteration: Any) -> Ref:
            return rows_smem[key].at[divide(jnp.int32(iteration), stages)[1], warpgroup]

        def start_copies(iteration: Any) -> None:
            for key, x_gmem in rows_gmem.items():
                index = tile_at(iteration).row, column
                cp_async.copy_block(x_gmem, index, stage(key, iteration), tiler.layout)
            cp_async.commit_group()

        def read(iteration: jax.Array, key: str) -> jax.Array:
            if stages:
                return cp_async.read_block(stage(key, iteration), tiler.layout, tiler.dtype)
            return tile_at(iteration).load(rows_gmem[key])

        for iteration in range(stages - 1):
            start_copies(iteration)
        held_weights = tile_at(0).load_weights(weights_gmem)

        def step(iteration: jax.Array, accs: list[jax.Array]) -> list[jax.Array]:
            tile, readers = tile_at(iteration), {key: functools.partial(read, iteration, key) for key in rows}
            if stages:
                start_copies(iteration + stages - 1)  # into the stage that the last iteration finished with
            if stages < 2:
                for x_gmem in rows_gmem.values():
                    masked.prefetch(x_gmem, (tile.row + stride, column), tiler.shape, tiler.layout)
            cp_async.wait_group(max(stages - 1, 0))  # for this iteration's tile
            row_values = jax.tree.map(tile.broadcast, per_row_gmem)
            terms = body(tile, readers, held_weights, row_values, outputs_gmem)
            for row in range(0, tiler.shape[0], acc_rows):
                accs = [acc + term[row : row + acc_rows] for acc, term in zip(accs, terms, strict=True)]
            return accs

        zeros = plgpu.layout_cast(jnp.zeros((acc_rows, tiler.shape[1]), tiler.dtype), tiler.layout)
        accs = lax.fori_loop(0, pl.cdiv(tiler.row_tiles, stride), step, [zeros] * sums)
        cp_async.wait_all()  # The last copies, beyond the edge, may still be writing zeros.
        for partial_gmem, acc in zip(partials_gmem, accs, strict=True):
            masked.store(partial_gmem, (first_row, column), acc, tiler.layout)

    partial = jax.ShapeDtypeStruct((min(stride * acc_rows, tiler.rows), tiler.width), tiler.dtype)
    smem = {key: plgpu.SMEM((stages, warpgroups, *tiler.shape), x.dtype) for key, x in rows.items() if stages}
    inputs, out_types = (rows, [weight[None] for weight in weights], per_row), (outputs, [partial] * sums)
    results, partials = tiler.launch(
        program, inputs, out_types, smem, programs=programs, warpgroups=warpgroups, name=name
    )
    if acc_rows > 1 and partial.shape[0] == stride * acc_rows >= 1024:
        # XLA parallelises a reduction over columns, and narrow rows have too few to fill the GPU.
        partials = lax.optimization_barrier(sum_rows([x.reshape(stride, acc_rows, -1) for x in partials]))
    return results, sum_rows(partials)
