"""The gated delta rule's chunked form, as it is usually written in plain JAX."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

CHUNK = 64


def gated_delta_rule(q, k, v, g, beta, state):
    """Of whole chunks, or less than one. GEMMs take operands in `v`'s dtype; all else is in `state`'s."""
    (batch, seq, heads, _), dtype, scale = v.shape, v.dtype, q.shape[-1] ** -0.5
    size = min(seq, CHUNK)
    q, k = (jnp.repeat(x, heads // x.shape[2], 2) for x in (q, k))
    q, k, v, g, beta = (
        x.reshape(batch, seq // size, size, heads, -1).transpose(1, 0, 3, 2, 4) for x in (q, k, v, g, beta)
    )
    matmul = functools.partial(jnp.matmul, preferred_element_type=state.dtype)
    g = g.cumsum(-2)
    decay = jnp.exp(jnp.where(jnp.tri(size, dtype=bool), g - g.mT, -jnp.inf))
    t = jax.scipy.linalg.solve_triangular(
        jnp.tril(beta * matmul(k, k.mT) * decay, -1),
        jnp.eye(size, dtype=state.dtype)[None, None, None] * beta,
        lower=True,
        unit_diagonal=True,
    ).astype(dtype)

    def chunk(state, inputs):
        q, k, u, w, scores, g = inputs
        rounded, last = state.astype(dtype), g[..., -1:, :]
        delta = (u - matmul(w, rounded)).astype(dtype)
        out = scale * (matmul(q, rounded) * jnp.exp(g) + matmul(scores, delta))
        state = state * jnp.exp(last) + matmul((k * jnp.exp(last - g)).astype(dtype).mT, delta)
        return state, out.astype(dtype)

    inputs = q, k, t @ v, t @ (k * jnp.exp(g)).astype(dtype), (matmul(q, k.mT) * decay).astype(dtype), g
    state, out = lax.scan(chunk, state, inputs)
    return out.transpose(1, 0, 3, 2, 4).reshape(batch, seq, heads, -1), state
