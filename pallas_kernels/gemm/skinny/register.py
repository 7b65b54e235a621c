"""The register-direct skinny GEMM, for small weights. It is bound by the latency of one load from memory.

Each warp loads its part straight into registers, with no TMA descriptor to fetch and no pipeline to set up.
The order of a sum is free, so a thread takes 16 adjacent elements along K: one 16-byte load of stored codes.
A block computes one tile, and its warpgroups take alternate K chunks (sliced-K).
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import target
from pallas_kernels.formulas import int_packing
from pallas_kernels.formulas.int_packing import QUANT_BLOCK, PackedInts
from pallas_kernels.gemm.dense.matmul import Operand
from pallas_kernels.gemm.skinny.heuristics import SkinnyPlan
from pallas_kernels.gemm.skinny.problem import Matrix, SkinnyGemm, SkinnyTile, WeightChunk
from pallas_kernels.gemm.skinny.reduce import SkinnyReduction
from pallas_kernels.primitives import dequantize, masked, tma
from pallas_kernels.primitives.indexed import gather
from pallas_kernels.primitives.indexing import divide
from pallas_kernels.primitives.layouts import WARPS, Layout, Ref
from pallas_kernels.primitives.mma_sync import ADJACENT, K_CHUNK, SUMS, WARP_K


class SkinnyRefs(NamedTuple):
    """The refs of a `SkinnyGemm`'s arrays. `norm` is `[1, k]`."""

    x: Ref
    norm: Ref
    matrices: Sequence[Any]
    prefetch: Any


def load_codes(codes_gmem: Ref, width: int, n: jax.Array, chunk: jax.Array, layout: Layout) -> list[Any]:
    """Each plane of a K chunk of tile number `n`."""
    per_block, shape = QUANT_BLOCK // width, (WARPS, 1, width // 16, 256)
    block, within = divide(n, per_block)
    return [
        masked.load(codes_gmem, (chunk, block, plane * per_block + within, 0), shape, layout)
        for plane in range(int_packing.planes(codes_gmem))
    ]


def _load_weights(plan: SkinnyPlan, w: Matrix, n: jax.Array, chunk: jax.Array, dtype: Any) -> WeightChunk:
    if isinstance(w, Operand):
        return WeightChunk(masked.load(w.array, (n, chunk), (plan.width, K_CHUNK), ADJACENT))

    def index_map(warp: Any, _: Any, column: Any, n: Any, k: Any) -> Any:
        return (k + warp * WARP_K) // w.group, n * plan.width + column

    planes = load_codes(w.codes, plan.width, n, chunk, dequantize.STORED)
    shape = WARPS, plan.rows, plan.width
    scales = [
        gather(w.scales, shape, SUMS, index_map, n, chunk * K_CHUNK + k, broadcast_axis=1)
        for k in (range(0, WARP_K, math.gcd(w.group, WARP_K)) if w.group else ())
    ]
    return WeightChunk(dequantize.mma_operand(planes, dtype), scales)


def _axis_index(axis: str) -> jax.Array:
    """Masked, so that the compiler knows its range and can fold each address into a base and a constant."""
    return lax.axis_index(axis) & pl.next_power_of_2(lax.axis_size(axis)) - 1


def launch(name: str, gemm: SkinnyGemm, plan: SkinnyPlan, start: Callable[..., Any]) -> Any:
    """Gives each K slice of each tile to a warpgroup, reduces their sums, and runs the epilogue.

    `start(refs, tile, k_slice)` may issue loads, and returns a function that computes the accumulators. The
    epilogue issues its own loads between the two.
    """

    def body(refs: SkinnyRefs, extras_gmem: Any, out_gmem: Any, reduction: SkinnyReduction) -> None:
        warpgroup, zero = _axis_index("warpgroup"), jnp.int32(0)
        n_index, k_slice = divide(warpgroup, plan.k_slices) if plan.warpgroups_n > 1 else (zero, warpgroup)
        tile = SkinnyTile(plan, zero, _axis_index("block") * plan.warpgroups_n + n_index)
        accumulate = start(refs, tile, k_slice)
        scales = [w.scales if isinstance(w, PackedInts) else None for w in refs.matrices]
        store = gemm.begin_epilogue(tile, scales, extras_gmem)
        reduction.reduce(plan, warpgroup, zero, accumulate(), functools.partial(store, out_gmem))

    kernel = target.launch(
        body,
        name=name,
        auto_barriers=False,
        approx_math=True,
        out_type=[gemm.out_type],
        scratch_types=[SkinnyReduction.scratch_type(plan, gemm.shape.accumulators)],
        grid=(pl.cdiv(gemm.n, plan.width * plan.warpgroups_n),),
        grid_names=("block",),
        num_threads=plan.warpgroups,
        thread_name="warpgroup",
    )
    norm = None if gemm.norm is None else gemm.norm[None]
    return kernel(SkinnyRefs(gemm.x, norm, list(gemm.matrices), gemm.prefetch), gemm.extras)[0]


def run(name: str, gemm: SkinnyGemm, plan: SkinnyPlan) -> Any:
    """Dense weights must be `k_minor`."""
    blocks, steps = pl.cdiv(gemm.n, plan.width), plan.steps(gemm.x.shape[1])

    def accumulate(refs: SkinnyRefs, tile: SkinnyTile, k_slice: jax.Array) -> list[jax.Array]:
        weights = list(zip(refs.matrices, gemm.tiles_of(tile), strict=True))

        def load(chunk: jax.Array) -> tuple[jax.Array, Any, list[WeightChunk]]:
            window = (0, chunk), (plan.rows, K_CHUNK), ADJACENT
            x = masked.load(refs.x, *window)
            norm = None if refs.norm is None else masked.load(refs.norm, *window, broadcast=True)
            return x, norm, [_load_weights(plan, w, n, chunk, x.dtype) for w, n in weights]

        def step(i: Any, acc: list[jax.Array]) -> list[jax.Array]:
            loaded = [load(k_slice + (i * plan.depth + j) * plan.k_slices) for j in range(plan.depth)]
            if steps == 1:  # The prefetch follows this kernel's last loads, so that it does not delay them.
                tma.prefetch_weights(refs.prefetch, tile.n, blocks)
            for each in loaded:
                acc = gemm.accumulate(acc, *each, ADJACENT)
            return acc

        if steps == 1:
            return step(0, gemm.zeros(plan))
        acc = lax.fori_loop(jnp.int32(0), jnp.int32(steps), step, gemm.zeros(plan))
        tma.prefetch_weights(refs.prefetch, tile.n, blocks)
        return acc

    return launch(name, gemm, plan, lambda *args: functools.partial(accumulate, *args))
