"""The QKV layer's GEMMs, forwards and backwards, on `[tokens, width]` arrays.

The gradients come as those of `x`, the norm's weight, `w`, the bias, and any weights of the q/k norms.
"""

from typing import Any, cast

import jax.numpy as jnp
from jax import Array

from pallas_kernels.gemm.dense.gemm import Concatenated, DenseGemm
from pallas_kernels.gemm.epilogues.elementwise import SUBTILE
from pallas_kernels.gemm.epilogues.store import StoreEpilogue
from pallas_kernels.gemm.sm90.heuristics import Costs
from pallas_kernels.layers import epilogues
from pallas_kernels.layers.fp8 import Fp8Norm
from pallas_kernels.layers.low_rank import is_low_rank
from pallas_kernels.layers.qkv import backward, forward
from pallas_kernels.layers.qkv.heads import Heads
from pallas_kernels.layers.sixteen_bit import Arrays, Gradients, NoNorm, Projection

MIN_TOKENS_PER_COLUMN = 8  # With fewer, a pass over the gradients costs less than one over a float32 wgrad.


def qkv(norm: Projection | Fp8Norm, bias: Any, heads: Heads, *, keep: bool) -> Arrays:
    """`q`, `k` and `v` as matrices. With `keep`, the backward pass's residuals follow."""
    return forward.qkv(norm.gemm, None if isinstance(norm, Fp8Norm) else norm.scale, bias, heads, keep=keep)


def _weight_gradients(x: Array, dz: Concatenated, bias: Any) -> tuple[Array, Array | None]:
    """Of `w` and a `bias`. A column of ones beside `x` has the GEMM sum the columns of `dz` as well."""
    tokens, d = x.shape
    if bias is None or d % SUBTILE or tokens < MIN_TOKENS_PER_COLUMN * d:
        dbias = None if bias is None else jnp.concatenate([dy.sum(0, dtype=jnp.float32) for dy in dz.parts])
        return DenseGemm(x, dz, (True, False)).stored("qkv_wgrad"), dbias
    gemm = DenseGemm(Concatenated([x, jnp.ones((tokens, 8), x.dtype)]), dz, (True, False))
    both = gemm.total("qkv_wgrad", gemm.plan(Costs(out_bytes=4)), StoreEpilogue(jnp.float32))
    return both[:d], both[d]


def _without_a_pass(projection: NoNorm, bias: Any, dqkv: Arrays, dx: Array | None) -> Gradients:
    """Both GEMMs read the three gradients where they are."""
    dz = Concatenated(dqkv)
    dgrad = DenseGemm(dz, cast(Array, projection.w), (False, True))
    dx = dgrad.stored("qkv_dgrad") if dx is None else epilogues.linear(dgrad, None, dx, measures=False)[0]
    return dx, None, *_weight_gradients(projection.x, dz, bias)


def qkv_backward(
    norm: Projection | Fp8Norm, bias: Any, heads: Heads, saved: Arrays, dqkv: Arrays, dx: Array | None
) -> Gradients:
    """`saved` is what `qkv` gave. `dx`, unless it is None, is added to the gradient of `x`."""
    if isinstance(norm, Fp8Norm):
        if bias is None and backward.suits_fp8(heads) and not is_low_rank(norm.w):
            codes, dnorms = backward.backward_fp8(dqkv, saved[3:], heads)
            return *norm.gradients(codes, dx), None, *dnorms
        dz, _, dbias, dnorms = backward.backward(dqkv, saved, None, bias, heads)
        return *norm.gradients(dz, dx), dbias, *dnorms
    are_whole = heads.is_plain and not any(dy.shape[1] % SUBTILE for dy in dqkv)
    if isinstance(norm, NoNorm) and are_whole and not is_low_rank(norm.w):
        return _without_a_pass(norm, bias, dqkv, dx)
    norm = norm.in_range()
    dz, sum_dz_z, dbias, dnorms = backward.backward(dqkv, saved, norm.scale, bias, heads)
    return *norm.gradients(dz, sum_dz_z, dx, None)[:3], dbias, *dnorms
