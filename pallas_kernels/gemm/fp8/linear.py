"""The three fp8 GEMMs of `y = x @ w`.

Each array is rounded once, and its codes serve both of its GEMMs. A backward pass asks again for the codes
that the forward pass made, by the very same call, and so XLA keeps those unless the layer is recomputed.
"""

import jax
from jax.typing import DTypeLike

from pallas_kernels.formulas import fp8_scaling
from pallas_kernels.formulas.fp8_scaling import Fp8Matrix, Fp8Rows
from pallas_kernels.gemm.fp8.matmul import Fp8Gemm
from pallas_kernels.gemm.fp8.quantize_rows import quantize
from pallas_kernels.rowwise import cast_transpose

# Each operand is either yet to be rounded, or is its codes.
type RowsOrCodes = jax.Array | Fp8Rows
type MatrixOrCodes = jax.Array | Fp8Matrix


def codes_of(w: MatrixOrCodes) -> Fp8Matrix:
    return w if isinstance(w, Fp8Matrix) else cast_transpose.quantize_matrix(w)


def gemm(x: RowsOrCodes, w: MatrixOrCodes, dtype: DTypeLike) -> Fp8Gemm:
    """`x @ w`."""
    rows, w = quantize(x), codes_of(w)
    return Fp8Gemm(rows.codes, w.transposed, factors=(rows.scales, w.scale), result_dtype=dtype)


def dgrad(dy: RowsOrCodes, w: MatrixOrCodes, dtype: DTypeLike) -> Fp8Gemm:
    """`dy @ w.T`."""
    rows, w = quantize(dy), codes_of(w)
    return Fp8Gemm(rows.codes, w.row_major, factors=(rows.scales, w.scale), result_dtype=dtype)


def wgrad(a: Fp8Rows, b: Fp8Rows, dtype: DTypeLike) -> Fp8Gemm:
    """`a.T @ b`, a sum over the tokens, for which only `b` is copied."""
    scale, codes = cast_transpose.rescale_rows(b, a.scales)
    return Fp8Gemm(a.codes, codes, transposed=(True, True), factors=(scale,), result_dtype=dtype)


def gradients(
    x: RowsOrCodes, w: MatrixOrCodes, dy: RowsOrCodes, dtype: DTypeLike
) -> tuple[jax.Array, jax.Array]:
    """Of `x` and `w`."""
    dy_rows: Fp8Rows = quantize(dy)
    dx, x_rows = dgrad(dy_rows, w, dtype).stored("dx"), quantize(x)
    swapped = fp8_scaling.takes_weights(x_rows, dy_rows)
    a, b = (dy_rows, x_rows) if swapped else (x_rows, dy_rows)
    return dx, wgrad(a, b, dtype).stored("dw", transposed=swapped)
