"""`matmul.py`'s two grouped GEMMs on `cp.async` and `mma.sync`, for GPUs other than Hopper.

They are bound by the tensor cores. A block takes one tile of 128 × 256, and each of its two warpgroups half
of the columns. The left operand is shared, so each copies half of that, and its own part of the right one.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_kernels import target
from pallas_kernels.gemm.grouped import scheduler
from pallas_kernels.gemm.grouped.matmul import ALIGNED
from pallas_kernels.primitives import cp_async, mma_tiles
from pallas_kernels.primitives.barriers import emulation_scratch, sync_threads
from pallas_kernels.primitives.indexing import divide, fori_loop, padded
from pallas_kernels.primitives.layouts import SWIZZLE_COLUMNS, Ref
from pallas_kernels.primitives.mma_tiles import MmaTile, WarpGrid

WARPGROUPS = 2
SIDE, DEPTH = 128, SWIZZLE_COLUMNS  # of a warpgroup's square, and of a k step
HALF = SIDE // WARPGROUPS
GRID = WarpGrid.for_shape(SIDE, SIDE)
STAGE_BYTES = (1 + WARPGROUPS) * SIDE * DEPTH * 2
MAX_STAGES = 3

type Load = Callable[[jax.Array, Ref, Ref], None]  # from the first k of a step, into the operands' tiles
type Multiply = Callable[[jax.Array, Load], jax.Array]  # from the extent of k


def _launch(
    name: str, tile: Callable[..., None], inputs: Any, out: Any, down: int, k_minor: tuple[bool, bool]
) -> jax.Array:
    """Calls `tile(input refs, output ref, row of tiles, the warpgroup's first column, multiply)` on each."""
    stages = min(target.current().smem_bytes // STAGE_BYTES, MAX_STAGES)
    across = pl.cdiv(out.shape[-1], WARPGROUPS * SIDE)

    def body(inputs: Any, out_gmem: Ref, a_smem: Ref, b_smem: Ref, barrier: Ref | None) -> None:
        warpgroup, (row, column) = lax.axis_index("warpgroup"), divide(lax.axis_index("tile"), across)

        def multiply(depth: jax.Array, load: Load) -> jax.Array:
            steps = divide(depth + (DEPTH - 1), DEPTH)[0]

            def start(i: jax.Array) -> None:
                slot = divide(i, stages)[1]
                half = (slice(None), pl.ds(warpgroup * HALF, HALF)) if k_minor[0] else (pl.ds(warpgroup, 1),)
                stage = a_smem.at[slot, *half], b_smem.at[slot, warpgroup]
                pl.when(i < steps)(lambda: load(i * DEPTH, *stage))
                cp_async.commit_group()

            def step(i: jax.Array, acc: jax.Array) -> jax.Array:
                cp_async.wait_group(stages - 2)
                sync_threads(barrier)  # This stage has landed, and every warp is done with the one before.
                start(i + (stages - 1))
                slot = divide(i, stages)[1]
                a, b = map(MmaTile, (a_smem.at[slot], b_smem.at[slot, warpgroup]), k_minor)
                return mma_tiles.multiply(a, b, acc, GRID)

            for i in range(stages - 1):
                start(jnp.int32(i))
            return fori_loop(0, steps, step, GRID.zeros(SIDE, SIDE))

        tile(inputs, out_gmem, row, (column * WARPGROUPS + warpgroup) * SIDE, multiply)

    def buffers(is_k_minor: bool, *count: int) -> Any:
        rows, columns = (SIDE, DEPTH) if is_k_minor else (DEPTH, SIDE)
        return mma_tiles.buffers(count, rows, columns, inputs[0].dtype)

    stage_types = buffers(k_minor[0], stages), buffers(k_minor[1], stages, WARPGROUPS)
    return target.launch(
        body,
        name=name,
        auto_barriers=False,
        reduction_scratch_bytes=0,
        out_type=out,
        scratch_types=(*stage_types, emulation_scratch(arrivals=WARPGROUPS)),
        grid=(down * across,),
        grid_names=("tile",),
        num_threads=WARPGROUPS,
        thread_name="warpgroup",
    )(inputs)


def _own_half() -> jax.Array:
    return lax.axis_index("warpgroup") * HALF


def matmul(
    x: jax.Array, w: jax.Array, offsets: jax.Array, *, transposed: bool, dtype: DTypeLike
) -> jax.Array:
    """`x[offsets[i]:offsets[i + 1]] @ w[i]`, or `@ w[i].T`, and zeros elsewhere. No axis is empty."""
    columns, x, w = w.shape[2 - transposed], padded(x, ALIGNED), padded(w, ALIGNED, ALIGNED)
    rows = scheduler.all_tiles(offsets, len(x), SIDE)[:3]

    def tile(inputs: Any, out_gmem: Ref, i: jax.Array, column: jax.Array, multiply: Multiply) -> None:
        x_gmem, w_gmem, group, row, end = *inputs[:2], *(ref[i] for ref in inputs[2])

        def load(k: jax.Array, x_smem: Ref, w_smem: Ref) -> None:
            cp_async.copy_tile(x_gmem, row + _own_half(), x_smem, k, end)
            first, second = (column, k) if transposed else (k, column)
            cp_async.copy_tile(w_gmem.at[group], first, w_smem, second, jnp.int32(w.shape[1]))

        has_matrix = (group >= 0) & (group < len(w)) & (row < end)
        acc = multiply(has_matrix.astype(jnp.int32) * x.shape[1], load)
        mma_tiles.store(out_gmem, acc.astype(dtype), row, column, end, GRID)

    out = jax.ShapeDtypeStruct((len(x), w.shape[2 - transposed]), dtype)
    result = _launch("grouped_gemm_sm80", tile, (x, w, rows), out, len(rows[0]), (True, transposed))
    return result[:, :columns]


def weight_gradient(a: jax.Array, b: jax.Array, offsets: jax.Array, *, dtype: DTypeLike) -> jax.Array:
    """`a[rows].T @ b[rows]` for the rows `offsets[i]:offsets[i + 1]` of each group. No axis is empty."""
    m, n, count = a.shape[1], b.shape[1], len(offsets) - 1

    def tile(inputs: Any, out_gmem: Ref, i: jax.Array, column: jax.Array, multiply: Multiply) -> None:
        (a_gmem, b_gmem, offsets_gmem), (group, block) = inputs, divide(i, pl.cdiv(m, SIDE))
        first, end = offsets_gmem[group], offsets_gmem[group + 1]

        def load(k: jax.Array, a_smem: Ref, b_smem: Ref) -> None:
            cp_async.copy_tile(a_gmem, first + k, a_smem, block * SIDE + _own_half(), end)
            cp_async.copy_tile(b_gmem, first + k, b_smem, column, end)

        acc = multiply(end - first, load)
        mma_tiles.store(out_gmem.at[group], acc.astype(dtype), block * SIDE, column, jnp.int32(m), GRID)

    inputs = padded(a, ALIGNED), padded(b, ALIGNED), offsets
    out = jax.ShapeDtypeStruct((count, m, n + -n % ALIGNED), dtype)
    result = _launch("grouped_gemm_dw_sm80", tile, inputs, out, count * pl.cdiv(m, SIDE), (False, False))
    return result[..., :n]
