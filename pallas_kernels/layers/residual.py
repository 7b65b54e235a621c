"""`x @ w + bias + residual`, and the mean square of each row of it, which the next norm needs."""

import jax
import jax.numpy as jnp

from pallas_kernels.gemm.dense.gemm import DenseGemm
from pallas_kernels.gemm.epilogues.elementwise import Panel, Piece, in_strips, whole_panels


def linear(
    gemm: DenseGemm, bias: jax.Array | None, residual: jax.Array | None, *, measures: bool
) -> tuple[jax.Array, jax.Array]:
    """Unless the kernel `measures` the rows, XLA does, and only if something reads the result."""
    _, rows, width, _ = gemm.problem

    def added(*terms: jax.Array) -> list[jax.Array]:
        y = sum(terms[1:], terms[0])
        return [y, (y * y).sum(1)] if measures else [y]

    def finish(piece: Piece) -> None:
        shifts = [] if bias is None else [piece.columns("bias", piece.column)]
        y, *squares = in_strips(added, piece.sums, *shifts, *piece.inputs)
        piece.write(y, Panel("y", piece.column))
        if measures:
            piece.write_rows("squares", *squares)

    outputs = {"y": jax.ShapeDtypeStruct((rows, width), gemm.dtype)}
    out = gemm.fused(
        "linear",
        finish,
        {"bias": None if bias is None else whole_panels(bias), "residual": residual},
        outputs | {"squares": gemm.row_sums_type()} if measures else outputs,
        reads=lambda column: [] if residual is None else [Panel("residual", column)],
    )
    squares = out["squares"].sum(0)[:rows] if measures else jnp.square(out["y"].astype(jnp.float32)).sum(1)
    return out["y"], squares / width
