"""SwiGLU as the epilogue of the GEMM before it, and its gradient as that of the GEMM after it.

The gate and the value that it gates are kept side by side, as `[tokens, 2, width]`. Their product is not
kept: the backward pass has both at hand, and makes it again.
"""

import jax
import jax.numpy as jnp

from pallas_kernels.formulas.activations import swiglu, swiglu_gradients
from pallas_kernels.gemm.dense.gemm import DenseGemm
from pallas_kernels.gemm.epilogues.elementwise import SUBTILE, Fragment, Subtile, pad_to_subtiles
from pallas_kernels.gemm.epilogues.warp_specialized import WarpSpecializedEpilogue
from pallas_kernels.gemm.sm90.heuristics import Costs
from pallas_kernels.layers.folded_norm import FoldedNorm


def finish_forward(fragment: Fragment) -> None:
    """Writes "hidden" and, if there is such an output, "gate_up". There may be an input "bias"."""
    halves = [fragment.acc[:, :SUBTILE], fragment.acc[:, SUBTILE:]]
    for part, half in enumerate(halves):
        if "bias" in fragment.gmem:
            bias = fragment.columns("bias", fragment.column, part)
            halves[part] = (half.astype(jnp.float32) + bias).astype(half.dtype)
        if "gate_up" in fragment.gmem:
            fragment.write(halves[part], Subtile("gate_up", fragment.column, part))
    gate, up = (half.astype(jnp.float32) for half in halves)
    fragment.write(swiglu(gate, up), Subtile("hidden", fragment.column))


def reads_backward(column: jax.Array) -> list[Subtile]:
    return [Subtile("gate_up", column, part) for part in range(2)]


def _gradients(dhidden: jax.Array, gate: jax.Array, up: jax.Array) -> list[jax.Array]:
    dgate, dup = swiglu_gradients(gate, up, dhidden)
    return [dgate, dup, swiglu(gate, up), (dgate * gate + dup * up).sum(1)]


def forward(norm: FoldedNorm, bias: jax.Array | None, *, keep: bool) -> list[jax.Array]:
    """The hidden values and, to `keep` for the backward pass, the GEMM's result."""
    (tokens, depth), width, dtype = norm.x.shape, norm.w.shape[1] // 2, norm.x.dtype
    outputs = {"hidden": jax.ShapeDtypeStruct((tokens, width), dtype)}
    if keep:
        outputs["gate_up"] = jax.ShapeDtypeStruct((tokens, 2, width), dtype)
    biases = None if bias is None else jax.vmap(pad_to_subtiles)(bias.reshape(2, width))
    out = DenseGemm(norm.x, norm.folded.reshape(depth, 2, width)).fused(
        "swiglu",
        finish_forward,
        {"scale": norm.scale, "bias": biases},
        outputs,
        width=2,
        row_scale="scale",
    )
    return [out[name].reshape(tokens, -1) for name in outputs]


def backward(
    dy: jax.Array, down: jax.Array, gate_up: jax.Array, scale: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The hidden values, and for `FoldedNorm.gradients`, the gradient of `gate_up` and its row sums."""
    gemm, tokens, width = DenseGemm(dy, down, (False, True)), len(dy), len(down)
    outputs = [jax.ShapeDtypeStruct((tokens, parts, width), dy.dtype) for parts in (2, 1)]
    tiling = gemm.plan(Costs(fragment_width=SUBTILE, warp_specialized=True))
    epilogue = WarpSpecializedEpilogue(
        tiling, _gradients, (scale, [gate_up.reshape(tokens, 2, width)]), outputs
    )
    (dgate_up, hidden), sum_dz_z = gemm.run("swiglu_gradient", tiling, epilogue)
    return hidden.reshape(tokens, -1), dgate_up.reshape(tokens, -1), sum_dz_z.sum(0)
