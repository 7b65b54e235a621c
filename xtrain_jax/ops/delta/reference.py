"""The gated delta rule in plain JAX: for one token, and in chunks.

With `D[i, j]` the decay from token `j` to token `i` of a chunk, `d[i]` that from the chunk's start, and `S`
the state there, the recurrence unrolls to (Yang, Kautz and Hatamizadeh, "Gated Delta Networks", 2024)

    T = (I + strictly_lower(β · K Kᵀ · D))⁻¹
    Δ = T β V − (T β d K) S
    out = d · Q S + (Q Kᵀ · D) Δ
    S ← d[-1] · S + Kᵀ (D[-1] · Δ)

Only `Δ` and `S` need the chunk before. In subscripts, `i` and `j` are a chunk's tokens, `k` and `v` features,
and `g` the value heads that share a key head.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from xtrain_jax.dispatch.op import Arrays
from xtrain_jax.dispatch.precision import wide_einsum
from xtrain_jax.dispatch.routing import on_cpu

CHUNK = 64
# The backward pass recomputes one span of chunks at a time, which takes the room of several states a chunk.
MAX_SPANS, MIN_SPAN_CHUNKS = 8, 8
TOTAL_DECAY = -1e30  # stands for a log decay of −∞, which could not be multiplied by 0
NORM_EPS = 1e-6

_exact_matmul = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


def unit(x: jax.Array, dtype: jnp.dtype) -> jax.Array:
    x = x.astype(dtype)
    return x * lax.rsqrt((x * x).sum(-1, keepdims=True) + NORM_EPS)


def one_token(tokens: Arrays, state: jax.Array, scale: float, normalize_qk: bool) -> Arrays:
    """The recurrence itself, in the state's dtype. One pass reads the state, and a second updates it."""
    q, k, v, g, beta = (x.astype(state.dtype).squeeze(state.ndim - 3) for x in tokens)
    q, k = (unit(x, state.dtype) if normalize_qk else x for x in (q, k))
    q, k = (jnp.repeat(x, v.shape[-2] // x.shape[-2], -2) for x in (q, k))
    decay = jnp.exp(g)[..., None]
    read, recalled = decay[None] * (jnp.stack([q, k])[..., None] * state[None]).sum(-2)
    delta = beta[..., None] * (v - recalled)
    out = scale * (read + (q * k).sum(-1, keepdims=True) * delta)
    state = decay[..., None] * state + k[..., None] * delta[..., None, :]
    return out[..., None, :, :].astype(tokens[2].dtype), state


@jax.custom_jvp
def _inverse(a: jax.Array) -> jax.Array:
    """`(I + a)⁻¹` for a strictly lower `a`, by substitution. With repeated keys a power series overflows."""
    identity = jnp.zeros_like(a) + lax.broadcast_to_rank(jnp.eye(a.shape[-1], dtype=a.dtype), a.ndim)
    return lax.linalg.triangular_solve(a, identity, left_side=True, lower=True, unit_diagonal=True)


@_inverse.defjvp
def _inverse_jvp(primals: Arrays, tangents: Arrays) -> tuple[jax.Array, jax.Array]:
    inverse = _inverse(*primals)
    return inverse, -_exact_matmul(_exact_matmul(inverse, *tangents), inverse)


def _decays(g: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`D` and `d`. Each is summed over its own tokens: a difference of running sums would cancel."""
    lower = np.tri(g.shape[-1], dtype=bool)
    mask = np.expand_dims(lower, tuple(range(g.ndim - 1)))
    up_to = jnp.where(mask, g[..., None, :], 0)
    between = _exact_matmul(up_to, np.tril(lower, -1).astype(g.dtype))
    return jnp.where(mask, jnp.exp(between), 0), jnp.exp(up_to.sum(-1))


def _span(state: jax.Array, tokens: Arrays, scale: float, normalize_qk: bool) -> tuple[jax.Array, jax.Array]:
    """Several chunks, which are the first axis. GEMMs take operands in the dtype of `v`."""
    q, k, v, g, beta = tokens
    q, k = (unit(x, state.dtype).astype(v.dtype) if normalize_qk else x for x in (q, k))

    def gemm(subscripts: str, x: jax.Array, y: jax.Array) -> jax.Array:
        return wide_einsum(subscripts, x.astype(v.dtype), y.astype(v.dtype)).astype(state.dtype)

    between, from_start = _decays(g)
    qk, kk = (gemm("...ik,...jk->...ij", x, k)[..., None, :, :] * between for x in (q, k))
    weights = _inverse(jnp.tril(beta[..., None] * kk, -1)) * beta[..., None, :]
    u = gemm("...ij,...jv->...iv", weights, v)
    w = gemm("...gij,...jk->...gik", weights * from_start[..., None, :], k).astype(v.dtype)

    def chunk(state: jax.Array, inputs: Arrays) -> tuple[jax.Array, Arrays]:
        k, u, w, to_end, whole = inputs
        delta = u - gemm("...ik,...kv->...iv", w, state)
        written = gemm("...ik,...giv->...gkv", k, to_end[..., None] * delta)
        return whole[..., None, None] * state + written, (state.astype(v.dtype), delta.astype(v.dtype))

    state, (states, deltas) = lax.scan(chunk, state, (k, u, w, between[..., -1, :], from_start[..., -1]))
    out = from_start[..., None] * gemm("...ik,...gkv->...giv", q, states)
    return state, (scale * (out + gemm("...ij,...jv->...iv", qk, deltas))).astype(v.dtype)


def in_chunks(tokens: Arrays, state: jax.Array, scale: float, normalize_qk: bool) -> Arrays:
    """Any number of tokens. The backward pass keeps them, and one state for each span."""
    (*batch, seq, heads, dv), key_heads = tokens[2].shape, tokens[0].shape[-2]
    rank, groups, size = len(batch), (key_heads, heads // key_heads), min(seq, CHUNK)
    spans = min(MAX_SPANS, -(-seq // (size * MIN_SPAN_CHUNKS)))
    chunks = -(-seq // (size * spans))
    padded = spans * chunks * size

    def cut(x: jax.Array, heads: tuple[int, ...]) -> jax.Array:
        """To `[spans, chunks, *batch, *heads, size, ...]`. A token of zeros leaves the state as it is."""
        x = jnp.pad(x, [(0, padded - seq if axis == rank else 0) for axis in range(x.ndim)])
        x = x.reshape(*batch, spans, chunks, size, *heads, *x.shape[rank + 2 :])
        return jnp.moveaxis(x, (rank, rank + 1, rank + 2), (0, 1, rank + 2 + len(heads)))

    span = jax.checkpoint(
        functools.partial(_span, scale=scale, normalize_qk=normalize_qk), prevent_cse=not on_cpu()
    )
    inputs = tuple(cut(x, groups[:1] if i < 2 else groups) for i, x in enumerate(tokens))
    last, out = lax.scan(span, state.reshape(*batch, *groups, *state.shape[-2:]), inputs)
    out = jnp.moveaxis(out, (0, 1, rank + 4), (rank, rank + 1, rank + 2)).reshape(*batch, padded, heads, dv)
    return out[..., :seq, :, :], last.reshape(state.shape)
