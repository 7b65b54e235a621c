"""`x @ w + bias + residual`, and the mean square of each row of it, which the next norm needs."""

import jax

from pallas_kernels.gemm.fused_epilogue import Panel, Piece, in_strips, whole_panels
from pallas_kernels.layers.product import Product


def linear(
    product: Product, bias: jax.Array | None, residual: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    _, rows, width, _ = product.problem

    def finish(piece: Piece) -> None:
        def added(*terms: jax.Array) -> list[jax.Array]:
            y = sum(terms[1:], terms[0])
            return [y, (y * y).sum(1)]

        shifts = [] if bias is None else [piece.columns("bias", piece.column)]
        y, squares = in_strips(added, piece.sums, *shifts, *piece.inputs)
        piece.write(y, Panel("y", piece.column))
        piece.write_rows("squares", squares)

    out = product.fused(
        "linear",
        finish,
        {"bias": None if bias is None else whole_panels(bias), "residual": residual},
        {"y": jax.ShapeDtypeStruct((rows, width), product.dtype), "squares": product.row_sums_type()},
        reads=lambda column: [] if residual is None else [Panel("residual", column)],
    )
    return out["y"], out["squares"].sum(0)[:rows] / width
