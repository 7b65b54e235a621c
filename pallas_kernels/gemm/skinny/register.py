"""The register-direct skinny GEMM, for small weights. It is bound by the latency of one load from memory.

Each warp loads its part straight into registers, with no TMA descriptor to fetch and no pipeline to set up.
The order of a sum is free, so a thread takes 16 adjacent elements along K: one 16-byte load of stored codes.
A block computes one tile, and its warpgroups each take a part of K (sliced-K).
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
from pallas_kernels.primitives import dequantize, masked, mma_sync, polling, tma
from pallas_kernels.primitives.indexed import gather
from pallas_kernels.primitives.indexing import divide
from pallas_kernels.primitives.layouts import WARPS, Layout, Ref
from pallas_kernels.primitives.mma_sync import ADJACENT, K_CHUNK, SUMS, WARP_K

type Loaded = Callable[[], WeightChunk]  # Codes are unpacked only for use, as they then take more registers.


class SkinnyRefs(NamedTuple):
    """The refs of a `SkinnyGemm`'s arrays. `norm` is `[1, k]`."""

    x: Ref
    norm: Ref
    matrices: Sequence[Any]
    prefetch: Any

    @staticmethod
    def of(gemm: SkinnyGemm) -> "SkinnyRefs":
        return SkinnyRefs(
            gemm.x, None if gemm.norm is None else gemm.norm[None], list(gemm.matrices), gemm.prefetch
        )

    @property
    def scales(self) -> list[Ref | None]:
        return [w.scales if isinstance(w, PackedInts) else None for w in self.matrices]


def load_codes(codes_gmem: Ref, width: int, n: jax.Array, chunk: jax.Array, layout: Layout) -> list[Any]:
    """Each plane of a K chunk of tile number `n`."""
    per_block, shape = QUANT_BLOCK // width, (WARPS, 1, width // 16, 256)
    block, within = divide(n, per_block)
    return [
        masked.load(codes_gmem, (chunk, block, plane * per_block + within, 0), shape, layout)
        for plane in range(int_packing.planes(codes_gmem))
    ]


def _load_weights(plan: SkinnyPlan, w: Matrix, n: jax.Array, chunk: jax.Array, dtype: Any) -> Loaded:
    if isinstance(w, Operand):
        values = masked.load(w.array, (n, chunk), (plan.width, K_CHUNK), ADJACENT)
        return lambda: WeightChunk(values)

    def index_map(warp: Any, _: Any, column: Any, n: Any, k: Any) -> Any:
        return (k + warp * WARP_K) // w.group, n * plan.width + column

    planes = load_codes(w.codes, plan.width, n, chunk, dequantize.STORED)
    shape = WARPS, plan.rows, plan.width
    scales = [
        gather(w.scales, shape, SUMS, index_map, n, chunk * K_CHUNK + k, broadcast_axis=1)
        for k in (range(0, WARP_K, math.gcd(w.group, WARP_K)) if w.group else ())
    ]
    return lambda: WeightChunk(dequantize.mma_operand(planes, dtype), scales)


def _window(gemm: SkinnyGemm, plan: SkinnyPlan, chunks: int) -> tuple[tuple[int, int], Layout]:
    """The shape and the layout in which so many K chunks of the activations are held."""
    rows, layout = (1, mma_sync.ONE_ROW) if gemm.shape.rows == 1 else (plan.rows, ADJACENT)
    return (rows, chunks * K_CHUNK), layout


class RegisterStep(NamedTuple):
    """A warpgroup's weights and norm for one `part` of K, which is `plan.depth` chunks long."""

    gemm: SkinnyGemm
    plan: SkinnyPlan
    part: jax.Array
    weights: Sequence[Sequence[Loaded]]
    norms: Sequence[jax.Array | None]

    @staticmethod
    def load(
        gemm: SkinnyGemm, plan: SkinnyPlan, refs: SkinnyRefs, n: jax.Array, part: jax.Array
    ) -> "RegisterStep":
        tile = SkinnyTile(plan, jnp.int32(0), n)
        matrices = list(zip(refs.matrices, gemm.tiles_of(tile), strict=True))
        chunks, window = [part * plan.depth + i for i in range(plan.depth)], _window(gemm, plan, 1)
        weights = [[_load_weights(plan, w, n, chunk, gemm.x.dtype) for w, n in matrices] for chunk in chunks]
        norms = [
            None if refs.norm is None else masked.load(refs.norm, (0, chunk), *window, broadcast=True)
            for chunk in chunks
        ]
        return RegisterStep(gemm, plan, part, weights, norms)

    def load_input(self, x_gmem: Any) -> jax.Array:
        return polling.load(x_gmem, (0, self.part), *_window(self.gemm, self.plan, self.plan.depth))

    def accumulate(self, acc: list[jax.Array], x: jax.Array) -> list[jax.Array]:
        """In the smallest tile, alternate chunks have their own sums, so that fewer MMAs wait on others."""
        is_smallest = (self.plan.rows, self.plan.width) == (8, 16)
        sums = [acc, self.gemm.zeros(self.plan)] if is_smallest and self.plan.depth > 1 else [acc]
        for i, (norm, loaded) in enumerate(zip(self.norms, self.weights, strict=True)):
            chunk, weights = x[:, i * K_CHUNK : (i + 1) * K_CHUNK], [w() for w in loaded]
            sums[i % len(sums)] = self.gemm.accumulate(sums[i % len(sums)], chunk, norm, weights, ADJACENT)
        return [functools.reduce(jnp.add, each) for each in zip(*sums, strict=True)]


def row_sums(gemm: SkinnyGemm, acc: list[jax.Array]) -> list[jax.Array]:
    """The accumulators after the last step, since a single row is `spread` over eight."""
    return [*map(mma_sync.sum_of_rows, acc)] if gemm.shape.rows == 1 else acc


def axis_index(axis: str) -> jax.Array:
    """Masked, so that the compiler knows its range and can fold each address into a base and a constant."""
    return lax.axis_index(axis) & pl.next_power_of_2(lax.axis_size(axis)) - 1


def launch(name: str, gemm: SkinnyGemm, plan: SkinnyPlan, start: Callable[..., Any]) -> Any:
    """Gives each K slice of each tile to a warpgroup, reduces their sums, and runs the epilogue.

    `start(refs, tile, k_slice)` may issue loads, and returns a function that computes the accumulators. The
    epilogue issues its own loads between the two.
    """

    def body(refs: SkinnyRefs, extras_gmem: Any, out_gmem: Any, reduction: SkinnyReduction) -> None:
        warpgroup, zero = axis_index("warpgroup"), jnp.int32(0)
        n_index, k_slice = divide(warpgroup, plan.k_slices) if plan.warpgroups_n > 1 else (zero, warpgroup)
        tile = SkinnyTile(plan, zero, axis_index("block") * plan.warpgroups_n + n_index)
        accumulate = start(refs, tile, k_slice)
        store = gemm.begin_epilogue(tile, refs.scales, extras_gmem)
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
    return kernel(SkinnyRefs.of(gemm), gemm.extras)[0]


def run(name: str, gemm: SkinnyGemm, plan: SkinnyPlan) -> Any:
    """Dense weights must be `k_minor`."""
    blocks, steps = pl.cdiv(gemm.n, plan.width), plan.steps(gemm.x.shape[1])

    def accumulate(refs: SkinnyRefs, tile: SkinnyTile, k_slice: jax.Array) -> list[jax.Array]:
        def step(i: Any, acc: list[jax.Array]) -> list[jax.Array]:
            loaded = RegisterStep.load(gemm, plan, refs, tile.n, i * plan.k_slices + k_slice)
            x = loaded.load_input(refs.x)
            if steps == 1:  # The prefetch follows this kernel's last loads, so that it does not delay them.
                tma.prefetch_weights(refs.prefetch, tile.n, blocks)
            return loaded.accumulate(acc, x)

        if steps == 1:
            return row_sums(gemm, step(0, gemm.zeros(plan)))
        acc = lax.fori_loop(jnp.int32(0), jnp.int32(steps), step, gemm.zeros(plan))
        tma.prefetch_weights(refs.prefetch, tile.n, blocks)
        return row_sums(gemm, acc)

    return launch(name, gemm, plan, lambda *args: functools.partial(accumulate, *args))
