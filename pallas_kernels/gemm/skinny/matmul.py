"""Runs a skinny GEMM on the kernel that suits its size: GEMV, register-direct, pipelined or tiled."""

from typing import Any

import jax
from jax.typing import DTypeLike

from pallas_kernels import target
from pallas_kernels.formulas.int_packing import PackedInts
from pallas_kernels.gemm.skinny import gemv, heuristics, pipelined, register, tiled, tiled_heuristics
from pallas_kernels.gemm.skinny.problem import SkinnyGemm, SkinnyTile, Store


def run(name: str, gemm: SkinnyGemm, widths: tuple[int, ...] = heuristics.ALL_WIDTHS) -> Any:
    """`widths` are the tile widths that the epilogue allows."""
    if gemm.shape.rows > heuristics.MAX_ROWS:
        return tiled.run(name, gemm, tiled_heuristics.choose(gemm.shape, target.current().num_sms, widths))
    widths = tuple(width for width in widths if width in heuristics.WIDTHS)
    if plan := gemv.choose(gemm.shape, target.current().num_sms, widths):
        return gemv.run(name, gemm, plan)
    if not target.current().is_hopper:
        return register.run(name, gemm, heuristics.without_tma(gemm.shape, target.current(), widths))
    int4 = all(isinstance(w, PackedInts) and w.codes.shape[-2] == 4 for w in gemm.matrices)
    if int4 and gemm.weight_tiles is None:
        widths += heuristics.INT4_WIDTHS
    plan = heuristics.choose(gemm.shape, target.current().num_sms, widths)
    return (register if plan.register_direct else pipelined).run(name, gemm, plan)


def matmul(x: jax.Array, w: PackedInts, outputs: int, dtype: DTypeLike) -> jax.Array:
    """`x @ w[:, :outputs]`, for 16-bit `x` of at most `heuristics.MAX_ROWS` rows."""

    def epilogue(tile: SkinnyTile, _: None) -> Store:
        return lambda out_gmem, y: tile.store(out_gmem, tile.n, y)

    out_type = jax.ShapeDtypeStruct((len(x), outputs), dtype)
    return run("skinny_matmul", SkinnyGemm(x, [w], outputs, out_type, epilogue))
