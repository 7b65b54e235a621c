"""Runs a thin product on the kernel that suits its size."""

from typing import Any

import jax
from jax.typing import DTypeLike

from pallas_kernels import target
from pallas_kernels.gemm.codes import Weights
from pallas_kernels.thin import direct, one_row, planning, streamed
from pallas_kernels.thin.planning import Plan
from pallas_kernels.thin.product import Product, Site


def run(
    name: str, product: Product, plan: Plan | None = None, widths: tuple[int, ...] = planning.WIDTHS
) -> Any:
    if not plan and (single := one_row.choose(product.shape, target.current().cores, widths)):
        return one_row.run(name, product, single)
    if product.tiles is None and all(
        isinstance(w, Weights) and w.codes.shape[-2] == 4 for w in product.matrices
    ):
        widths += planning.INT4_WIDTHS
    plan = plan or planning.choose(product.shape, target.current(), widths)
    return (direct if plan.direct else streamed).run(name, product, plan)


def matmul(x: jax.Array, w: Weights, outputs: int, dtype: DTypeLike) -> jax.Array:
    """For 16-bit `x` of at most `planning.MOST_ROWS` rows."""

    def epilogue(site: Site, _: None) -> Any:
        return lambda out_gmem, y: site.store(out_gmem, site.tile, y)

    out_type = jax.ShapeDtypeStruct((len(x), outputs), dtype)
    return run("thin_matmul", Product(x, [w], outputs, out_type, epilogue))
