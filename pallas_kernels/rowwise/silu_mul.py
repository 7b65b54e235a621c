"""`silu(gate) · up (+ residual)` and its gradient, on 2-D arrays, in one memory-bound pass each.

16-bit results use the hardware's approximate `exp`, whose error is far below their rounding.
`gate_up` is either two arrays, or one that holds the gate in the first half of its columns.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from pallas_kernels import target
from pallas_kernels.formulas.activations import swiglu, swiglu_gradients
from pallas_kernels.formulas.dtypes import accumulation_dtype
from pallas_kernels.primitives.layouts import WARPGROUP_SIZE, Ref, vector_length
from pallas_kernels.rowwise.tiler import RowTile, RowTiler, choose_tiler


def _halves(refs: Sequence[Ref]) -> Sequence[Ref]:
    if len(refs) == 2:
        return refs
    width = refs[0].shape[1] // 2
    return refs[0].at[:, :width], refs[0].at[:, width:]


def _tiler(gate_up: Sequence[jax.Array], result: jax.Array | jax.ShapeDtypeStruct) -> RowTiler:
    arrays = (*gate_up, result)
    dtype = accumulation_dtype(*(x.dtype for x in arrays))
    longest = 4 if result.size < 8 * WARPGROUP_SIZE * target.current().num_sms else 8  # to use more SMs
    return choose_tiler(result.shape, vector_length(arrays, result.shape[1], longest), dtype, registers=24)


def forward(
    gate_up: Sequence[jax.Array], residual: jax.Array | None = None, *, dtype: jnp.dtype
) -> jax.Array:
    rows, columns = gate_up[0].shape
    result = jax.ShapeDtypeStruct((rows, columns * len(gate_up) // 2), dtype)

    def body(tile: RowTile, inputs: tuple[Sequence[Ref], Ref], y_gmem: Ref) -> None:
        gate_up_gmem, residual_gmem = inputs
        gate, up = map(tile.load, _halves(gate_up_gmem))
        extra = [] if residual is None else [tile.load(residual_gmem)]
        tile.store(y_gmem, sum(extra, swiglu(gate, up)))

    tiler, approximate = _tiler(gate_up, result), dtype.itemsize == 2
    return tiler.run(body, (gate_up, residual), result, name="silu_mul", approx_math=approximate)


def backward(gate_up: Sequence[jax.Array], cotangent: jax.Array) -> Sequence[jax.Array]:
    """The gradients of `gate_up`, in its form."""

    def body(tile: RowTile, inputs: tuple[Sequence[Ref], Ref], gradients_gmem: Sequence[Ref]) -> None:
        gate_up_gmem, cotangent_gmem = inputs
        gradients = swiglu_gradients(*map(tile.load, (*_halves(gate_up_gmem), cotangent_gmem)))
        for ref, gradient in zip(_halves(gradients_gmem), gradients, strict=True):
            tile.store(ref, gradient)

    tiler, approximate = _tiler(gate_up, cotangent), cotangent.dtype.itemsize == 2
    return tiler.run(body, (gate_up, cotangent), gate_up, name="silu_mul_backward", approx_math=approximate)
