"""The GEMV for weights in small groups, whose scales would bound the register-direct kernel.

`mma.sync` takes eight rows. Here they hold eight segments of the one row, each within a group, so that every
sum has a scale of its own, and no thread loads or applies one twice. Each warpgroup loads all the codes of
its K slice at once, straight into registers, so the kernel is bound by the latency of one load.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.formulas import int_packing
from pallas_kernels.gemm.skinny import register
from pallas_kernels.gemm.skinny.heuristics import SkinnyPlan, SkinnyShape
from pallas_kernels.gemm.skinny.problem import SkinnyGemm, SkinnyTile
from pallas_kernels.gemm.skinny.register import SkinnyRefs
from pallas_kernels.primitives import dequantize, mma_sync
from pallas_kernels.primitives.indexed import gather
from pallas_kernels.primitives.layouts import WARPS, Ref
from pallas_kernels.primitives.mma_sync import ADJACENT, K_CHUNK, SUMS, WARP_K

SEGMENT = 32  # Row `r` holds segment `r % 2` of each warp's 64 elements, in chunk `r // 2` of a K tile.
CHUNKS = 4  # in a K tile
K_TILE = CHUNKS * K_CHUNK
MAX_FRAGMENTS = 4  # of 16 outputs by a K tile of one plane, each of which takes 20 of a thread's registers
MAX_WARPGROUPS = 4

type Deferred = Callable[[], list[jax.Array]]  # computes accumulators from loads that are already issued


def choose(shape: SkinnyShape, num_sms: int, widths: tuple[int, ...]) -> SkinnyPlan | None:
    """The narrowest tiles that take one wave of blocks, if their weights fit the registers."""
    if shape.rows > 1 or shape.batch or not shape.group or shape.group % SEGMENT or shape.k % 16:
        return None
    k_tiles = pl.cdiv(shape.k, K_TILE)
    depth = pl.cdiv(k_tiles, MAX_WARPGROUPS)
    for width in sorted(widths):
        plan = SkinnyPlan(
            8, width, depth, pl.cdiv(k_tiles, depth), pl.cdiv(shape.n, width * num_sms), register_direct=True
        )
        fragments = depth * shape.matrices * (width // 16) * (shape.bits // 4)
        if plan.warpgroups <= MAX_WARPGROUPS and fragments <= MAX_FRAGMENTS:
            return plan
    return None


def _load_segments(row_gmem: Ref, k_tile: jax.Array) -> jax.Array:
    """A K tile of `[1, k]` as `[8, K_CHUNK]`, where each row is zero outside its own segments."""

    def index_map(row: Any, k: Any, k_tile: Any) -> Any:
        # The other segments map to a second row, which is out of bounds and so reads as zeros.
        return (row ^ k // SEGMENT) & 1, k_tile * K_TILE + row // 2 * K_CHUNK + k

    return gather(row_gmem, (8, K_CHUNK), ADJACENT, index_map, k_tile)


def _load_scales(scales_gmem: Ref, group: int, width: int, n: jax.Array, k_tile: jax.Array) -> jax.Array:
    def index_map(warp: Any, row: Any, column: Any, n: Any, k_tile: Any) -> Any:
        segment = (k_tile * CHUNKS + row // 2) * (K_CHUNK // SEGMENT) + warp * (WARP_K // SEGMENT) + (row & 1)
        return segment // (group // SEGMENT), n * width + column

    return gather(scales_gmem, (WARPS, 8, width), SUMS, index_map, n, k_tile)


def _start_k_tile(gemm: SkinnyGemm, refs: SkinnyRefs, tile: SkinnyTile, k_tile: jax.Array) -> Deferred:
    width, dtype = tile.plan.width, gemm.x.dtype
    x, norm = _load_segments(refs.x, k_tile), None if refs.norm is None else _load_segments(refs.norm, k_tile)
    chunks = range(min(CHUNKS, pl.cdiv(refs.x.shape[1], K_CHUNK)))
    weights = list(zip(refs.matrices, gemm.tiles_of(tile), strict=True))
    codes = [
        [register.load_codes(w.codes, width, n, k_tile * CHUNKS + i, dequantize.COALESCED) for i in chunks]
        for w, n in weights
    ]
    squares = [] if norm is None else [mma_sync.sum_of_squares(x, width, ADJACENT)]
    rows = x if norm is None else (x * norm).astype(dtype)
    scales = [_load_scales(w.scales, w.group, width, n, k_tile) for w, n in weights]

    def multiply() -> list[jax.Array]:
        sums, zeros = [], mma_sync.zeros(8, width)
        chunk_of_row = plgpu.broadcasted_iota(jnp.int32, zeros.shape, 1, layout=SUMS) >> 1
        for w, planes_by_chunk, scale in zip(refs.matrices, codes, scales, strict=True):
            acc, mixed = zeros, int_packing.planes(w.codes) == 1
            for i, planes in enumerate(planes_by_chunk):
                stored = [dequantize.to_stored_layout(plane) for plane in planes]
                values = dequantize.mma_operand(stored, dtype, mixed=mixed)
                acc = jnp.where(chunk_of_row == i, mma_sync.multiply(zeros, values, rows, ADJACENT), acc)
            sums.append((mma_sync.unmix(acc) if mixed else acc) * scale)
        return sums + squares

    return multiply


def run(name: str, gemm: SkinnyGemm, plan: SkinnyPlan) -> Any:
    """`plan.depth` counts K tiles. Nothing is prefetched, which was measured to gain nothing here."""

    def start(refs: SkinnyRefs, tile: SkinnyTile, k_slice: jax.Array) -> Deferred:
        pending = [_start_k_tile(gemm, refs, tile, k_slice * plan.depth + i) for i in range(plan.depth)]

        def accumulate() -> list[jax.Array]:
            by_matrix = zip(*(multiply() for multiply in pending), strict=True)
            return [mma_sync.sum_of_rows(functools.reduce(jnp.add, each)) for each in by_matrix]

        return accumulate

    return register.launch(name, dataclasses.replace(gemm, prefetch=None), plan, start)
