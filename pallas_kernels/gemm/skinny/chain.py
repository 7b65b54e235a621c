"""Several register-direct skinny GEMMs in one launch, each of which reads the results of those before it."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import target
from pallas_kernels.formulas.int_packing import PackedInts
from pallas_kernels.gemm.skinny import register
from pallas_kernels.gemm.skinny.heuristics import SkinnyPlan
from pallas_kernels.gemm.skinny.problem import SkinnyGemm, SkinnyTile
from pallas_kernels.gemm.skinny.reduce import SkinnyReduction
from pallas_kernels.primitives import masked, mma_sync, polling, ptx, tma
from pallas_kernels.primitives.mma_sync import ADJACENT, K_CHUNK


STAMPS = False


def _stamp(ref, block, slot):
    if STAMPS:
        ptx.on_scalars(".reg .b32 t; .reg .pred p; mov.u32 t, %tid.x; setp.eq.u32 p, t, 0; mov.u32 t, %globaltimer_lo; @p st.global.b32 [$0], t;", ref.at[pl.ds(block * 4 + slot, 1)])


def run(gemms: Sequence[SkinnyGemm], blanks: Sequence[jax.Array], warpgroups: int, prefetch: Any = None, when: Any = None, one=True) -> Any:
    """`blanks` stand for the results of all but the last, wherever a later one reads them."""
    rows = pl.cdiv(gemms[0].shape.rows, 8) * 8
    plans = [SkinnyPlan(rows, 16, pl.cdiv(g.shape.k, K_CHUNK * warpgroups), warpgroups, register_direct=True) for g in gemms]
    height, order = (1, mma_sync.ONE_ROW) if one else (rows, ADJACENT)
    counts = [pl.cdiv(g.n, 16) for g in gemms]
    firsts = [0, *itertools.accumulate(counts)]
    results = [target.ref_to(x) for x in blanks]
    operands = [(g.x, None if g.norm is None else g.norm[None], list(g.matrices), g.extras) for g in gemms]
    leaves, tree = jax.tree.flatten(operands)
    source = [next((i for i, b in enumerate(blanks) if b is x), None) for x in leaves]

    def body(given: Any, prefetch_gmem: Any, out_gmem: Any, fresh_gmem: Any, stamps: Any, reductions: Any) -> None:
        given = iter(given)
        refs = tree.unflatten([next(given) if i is None else polling.Polled(results[i]) for i in source])
        block, k_slice = register._axis_index("block"), register._axis_index("warpgroup")

        _stamp(stamps, block, 0)
        def stage(i: int) -> None:
            gemm, plan, (x_gmem, norm_gmem, matrices, extras_gmem) = gemms[i], plans[i], refs[i]
            tile = SkinnyTile(plan, jnp.int32(0), block - firsts[i])
            chunks = [k_slice * plan.depth + j for j in range(plan.depth)]
            pairs = list(zip(matrices, gemm.tiles_of(tile), strict=True))
            weights = [[register._load_weights(plan, w, n, c, gemm.x.dtype) for w, n in pairs] for c in chunks]
            norms = [None if norm_gmem is None else masked.load(norm_gmem, (0, c), (height, K_CHUNK), order, broadcast=True) for c in chunks]
            def ahead(moment):
                for (s, m, size), ref in zip(when or (), prefetch_gmem or ()):
                    if s % len(gemms) == i and m == moment:
                        tma.prefetch_bulk(ref, tile.n, min(size, ref.size * 2) // counts[i] // 16 * 16)
            ahead(0)
            scales = [w.scales if isinstance(w, PackedInts) else None for w in matrices]
            store = gemm.begin_epilogue(tile, scales, extras_gmem)
            x = polling.load(x_gmem, (0, k_slice), (height, plan.depth * K_CHUNK), order)
            if i == 0:
                mma_sync.hold_loads()
            _stamp(stamps, block, 1)
            ahead(1)
            acc = gemm.zeros(plan)
            for j in range(plan.depth):
                acc = gemm.accumulate(acc, x[:, j * K_CHUNK : (j + 1) * K_CHUNK], norms[j], weights[j], ADJACENT)

            acc = [*map(mma_sync.sum_of_rows, acc)] if one else acc

            def finish(*sums: jax.Array) -> None:
                _stamp(stamps, block, 2)
                store(results[i] if i < len(results) else out_gmem, *sums)
                _stamp(stamps, block, 3)
                if i < len(results):
                    tile.store(fresh_gmem[i], tile.n, lax.bitcast_convert_type(plgpu.layout_cast(jnp.full((rows, 16), -1, jnp.int16), plan.layout), jnp.bfloat16))

            reductions[i].reduce(plan, k_slice, jnp.int32(0), acc, finish)

        def from_stage(i: int) -> None:
            if i == len(gemms) - 1:
                return stage(i)
            return lax.cond(block < firsts[i + 1], functools.partial(stage, i), functools.partial(from_stage, i + 1))

        from_stage(0)

    out, fresh, stamps = target.launch(
        body,
        name="skinny_chain",
        auto_barriers=False,
        approx_math=True,
        out_type=[gemms[-1].out_type, [g.out_type for g in gemms[:-1]], jax.ShapeDtypeStruct((firsts[-1] * 4,), jnp.int32) if STAMPS else None],
        scratch_types=[[SkinnyReduction.scratch_type(p, g.shape.accumulators) for g, p in zip(gemms, plans, strict=True)]],
        grid=(firsts[-1],),
        grid_names=("block",),
        num_threads=warpgroups,
        thread_name="warpgroup",
    )([x for x, i in zip(leaves, source, strict=True) if i is None], prefetch)
    return [*map(target.value_of, results), out], fresh, stamps
