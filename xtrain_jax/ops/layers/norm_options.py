"""From the norm that a caller asks of a fused layer to the arguments that the layer's op takes.

A layer's op applies RMSNorm under a gain, or no norm. Any other norm is a pass of its own in front of it.
"""

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.formulas.dtypes import accumulation_dtype
from xtrain_jax.dispatch.checks import check_shapes
from xtrain_jax.ops.layers.layer import gemm_dtype
from xtrain_jax.ops.layers.stream import Parts, mean_square
from xtrain_jax.ops.norm import pre_norm
from xtrain_jax.weights.protocol import LowRankSum

type Norm = Literal["rms", "layer"] | None


class LayerInput(NamedTuple):
    """What a layer's op takes in place of the caller's `x` and norm.

    Attributes:
      x: what the op reads.
      mean_square: of each token of `x`, or None if the op applies no norm.
      gain: that of the op's RMSNorm, or None likewise.
      passed_on: None if `x` is the caller's. Otherwise the caller's `x`, to be used from here on, so that
        its gradient is added in the norm's backward kernel.
    """

    x: jax.Array
    mean_square: jax.Array | None
    gain: jax.Array | None
    passed_on: jax.Array | None


def layer_input(
    op: str,
    stream: Parts,
    w: Any,
    norm_weight: jax.Array | None,
    norm: Norm,
    norm_bias: jax.Array | None,
    norm_offset: float,
    eps: float,
    *,
    fp8: bool,
    may_fuse: bool = True,
) -> LayerInput:
    """Checks the norm's options for the layer `op`, whose first matrix is `w`, and runs any pass for it."""
    x = stream[0]
    if norm not in ("rms", "layer", None):
        raise ValueError(f'{op}: norm must be "rms", "layer" or None; got {norm!r}.')
    if norm is None:
        if norm_weight is not None or norm_bias is not None or norm_offset:
            raise ValueError(
                f"{op}: with norm=None there is no norm_weight, norm_bias or norm_offset; got one. "
                'Pass None as norm_weight and leave out the others, or pass norm="rms".'
            )
        return LayerInput(x, None, None, None)

    width = x.shape[-1:]
    check_shapes(op, f"x is {x.shape}", norm_weight=(norm_weight, width), norm_bias=(norm_bias, width))
    if norm_weight is None and norm_offset:
        raise ValueError(f"{op}: norm_offset is added to norm_weight, which is None. Leave it out.")
    gain = jnp.ones(width, jnp.float32) if norm_weight is None else norm_weight
    if norm_offset:
        gain = gain.astype(accumulation_dtype(gain.dtype)) + norm_offset
    # In 16 bits the gain is folded into the matrix. For a frozen one, that pass costs more than the norm's.
    if norm == "rms" and norm_bias is None and may_fuse and (fp8 or not isinstance(w, LowRankSum)):
        return LayerInput(x, mean_square(*stream), gain, None)
    normed, x = pre_norm(x, gain, norm_bias, eps=eps, subtract_mean=norm == "layer", dtype=gemm_dtype(x, w))
    return LayerInput(normed, None, None, x)
