"""Runs a thin product on the kernel that suits its size."""

from typing import Any

import jax
from jax.typing import DTypeLike

from pallas_kernels import target
from pallas_kernels.formulas.int_packing import PackedInts
from pallas_kernels.gemm.skinny import gemv, heuristics, pipelined, register
from pallas_kernels.gemm.skinny.heuristics import SkinnyPlan
from pallas_kernels.gemm.skinny.problem import Site, SkinnyGemm


def run(
    name: str,
    product: SkinnyGemm,
    plan: SkinnyPlan | None = None,
    widths: tuple[int, ...] = heuristics.WIDTHS,
) -> Any:
    if not plan and (single := gemv.choose(product.shape, target.current().num_sms, widths)):
        return gemv.run(name, product, single)
    if product.tiles is None and all(
        isinstance(w, PackedInts) and w.codes.shape[-2] == 4 for w in product.matrices
    ):
        widths += heuristics.INT4_WIDTHS
    plan = plan or heuristics.choose(product.shape, target.current(), widths)
    return (register if plan.direct else pipelined).run(name, product, plan)


def matmul(x: jax.Array, w: PackedInts, outputs: int, dtype: DTypeLike) -> jax.Array:
    """For 16-bit `x` of at most `planning.MOST_ROWS` rows."""

    def epilogue(site: Site, _: None) -> Any:
        return lambda out_gmem, y: site.store(out_gmem, site.tile, y)

    out_type = jax.ShapeDtypeStruct((len(x), outputs), dtype)
    return run("thin_matmul", SkinnyGemm(x, [w], outputs, out_type, epilogue))
