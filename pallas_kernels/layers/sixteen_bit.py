"""The fused layers in bfloat16 or float16, forwards and backwards, on `[tokens, width]` arrays.

A bias may be None. With `keep`, a forward pass gives the backward pass's residuals after its outputs.

SwiGLU is the epilogue of the GEMM before it, and its gradient is that of the GEMM after it. The gate and `up`
are kept side by side, as `[tokens, 2, width]`. The backward pass has both at hand, and recomputes SwiGLU.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from pallas_kernels.formulas.activations import swiglu, swiglu_gradients
from pallas_kernels.gemm.dense.gemm import DenseGemm
from pallas_kernels.gemm.dense.matmul import Operand, matmul
from pallas_kernels.gemm.epilogues.elementwise import SUBTILE, pad_to_subtiles
from pallas_kernels.gemm.epilogues.warp_specialized import WarpSpecializedEpilogue
from pallas_kernels.gemm.sm90.heuristics import Costs
from pallas_kernels.layers import epilogues
from pallas_kernels.layers import qkv as qkv_forward
from pallas_kernels.layers import qkv_backward as qkv_pass
from pallas_kernels.layers.folded_norm import FoldedNorm
from pallas_kernels.layers.qkv import Heads

type Arrays = Sequence[jax.Array]
type Gradients = Sequence[jax.Array | None]  # None for an absent bias


def _wgrad(x: jax.Array, dy: jax.Array) -> jax.Array:
    return matmul(Operand(x[None], False), Operand(dy[None], False), x.dtype)[0]


def norm(x: jax.Array, mean_square: jax.Array, weight: jax.Array, w: jax.Array, eps: float) -> FoldedNorm:
    """`rms_norm(x, weight) @ w`, for the functions below to start from."""
    return FoldedNorm(x, pad_to_subtiles(lax.rsqrt(mean_square + eps)), weight, w)


def linear(x: jax.Array, w: jax.Array, bias: Any, added: Any) -> Arrays:
    """`x @ w + bias + added`, and the mean square of each row."""
    return epilogues.linear(DenseGemm(x, w), bias, added, measures=True)


def linear_backward(x: jax.Array, w: jax.Array, dy: jax.Array) -> Arrays:
    """The gradients of `x` and `w`."""
    return matmul(Operand(dy[None], True), Operand(w[None], True), dy.dtype)[0], _wgrad(x, dy)


def mlp(norm: FoldedNorm, down: jax.Array, bias: Any, down_bias: Any, *, keep: bool) -> Arrays:
    """`x + swiglu(norm + bias) @ down + down_bias`, and the mean square of each row."""
    (tokens, depth), width, dtype = norm.x.shape, norm.w.shape[1] // 2, norm.x.dtype
    outputs = {"hidden": jax.ShapeDtypeStruct((tokens, width), dtype)}
    if keep:
        outputs["gate_up"] = jax.ShapeDtypeStruct((tokens, 2, width), dtype)
    biases = None if bias is None else jax.vmap(pad_to_subtiles)(bias.reshape(2, width))
    gemm = DenseGemm(norm.x, norm.folded.reshape(depth, 2, width))
    inputs = {"row_scale": norm.scale, "bias": biases}
    out = gemm.fused("swiglu", epilogues.finish_swiglu, inputs, outputs, width=2)
    hidden, *residuals = (out[name].reshape(tokens, -1) for name in outputs)
    return *linear(hidden, down, down_bias, norm.x), *residuals


def mlp_backward(
    norm: FoldedNorm, down: jax.Array, bias: Any, gate_up: jax.Array, dy: jax.Array
) -> Gradients:
    """The gradients of the norm's `x`, `weight` and `w`, of `bias` and of `down`."""
    norm, gemm, tokens, width = norm.in_range(), DenseGemm(dy, down, (False, True)), len(dy), len(down)

    def finish(dhidden: jax.Array, gate: jax.Array, up: jax.Array) -> list[jax.Array]:
        dgate, dup = swiglu_gradients(gate, up, dhidden)
        return [dgate, dup, swiglu(gate, up), (dgate * gate + dup * up).sum(1)]

    outputs = [jax.ShapeDtypeStruct((tokens, parts, width), dy.dtype) for parts in (2, 1)]
    epilogue = WarpSpecializedEpilogue(finish, (norm.scale, [gate_up.reshape(tokens, 2, width)]), outputs)
    config = gemm.plan(Costs(fragment_width=SUBTILE, warp_specialized=True))
    (dz, hidden), sum_dz_z = gemm.run("swiglu_gradient", config, epilogue)
    ddown = _wgrad(hidden.reshape(tokens, -1), dy)
    return *norm.gradients(dz.reshape(tokens, -1), sum_dz_z.sum(0), dy, bias), ddown


def qkv(norm: FoldedNorm, bias: Any, heads: Heads, *, keep: bool) -> Arrays:
    """`q`, `k` and `v` as matrices."""
    return qkv_forward.forward(DenseGemm(norm.x, norm.folded), norm.scale, bias, heads, keep=keep)


def qkv_backward(
    norm: FoldedNorm, bias: Any, heads: Heads, saved: Arrays, dqkv: Arrays, dx: jax.Array
) -> Gradients:
    """`dx` plus the gradient of the norm's `x`; and those of its `weight` and `w`, `bias` and q/k norm."""
    norm = norm.in_range()
    dz, sum_dz_z, dnorms = qkv_pass.backward(dqkv, saved, norm.scale, heads)
    return *norm.gradients(dz, sum_dz_z, dx, bias), *dnorms
