"""The gated delta rule's two passes, as launches of its kernels.

Few heads would leave most SMs idle during a scan, so a long sequence is then cut into spans. A span's last
state is an affine function of its first, `Sᵀ M + B`. A scan from the identity with no values gives `M`, and
a scan from 0 gives `B`. Those give every span's first state, with no approximation, and the spans then run
side by side. The state's gradient has the transpose of the same `M`.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import target
from pallas_kernels.delta import chunks
from pallas_kernels.delta.chunks import CHUNK, Prepared
from pallas_kernels.delta.gradients import GradientInputs, gradients
from pallas_kernels.delta.prepare import prepare
from pallas_kernels.delta.scan import scan
from pallas_kernels.primitives.indexing import padded
from pallas_kernels.primitives.layouts import SWIZZLE_COLUMNS

MIN_SPANS = 4  # Spans take three scans in the place of one.


def count_spans(v: jax.Array) -> int:
    """As many as there are idle SMs for, but few enough that chaining them takes less time than a scan."""
    (batch, seq, heads, _), num_sms = v.shape, target.current().num_sms
    count = pl.cdiv(seq, CHUNK)
    spans = min(num_sms // (batch * heads * chunks.subtiles(v)), math.isqrt(count // 2))
    return pl.cdiv(count, pl.cdiv(count, spans)) if spans >= MIN_SPANS else 1


def _transitions(k: jax.Array, prepared: Prepared, spans: int) -> jax.Array:
    size = chunks.subtiles(k) * SWIZZLE_COLUMNS
    identity = lax.broadcast(jnp.eye(size, dtype=jnp.float32), (*prepared.t.shape[:2], spans))
    return scan(None, k, None, prepared, identity, spans=spans).last


def _chain(first: jax.Array | None, transitions: jax.Array, offsets: jax.Array, reverse: bool) -> jax.Array:
    """The state with which each span starts."""
    found = [jnp.zeros_like(offsets[:, :, :1]) if first is None else first]
    order = range(offsets.shape[2])[:: -1 if reverse else 1]
    for i in order[:-1]:
        moved = jnp.matmul(found[-1], transitions[:, :, i : i + 1], precision=lax.Precision.HIGHEST)
        found.append(moved + offsets[:, :, i : i + 1])
    return jnp.concatenate(found[:: order.step], 2)


def _to_scan(state: jax.Array | None) -> jax.Array | None:
    return None if state is None else padded(state.mT[:, :, None], SWIZZLE_COLUMNS, SWIZZLE_COLUMNS)


def _from_scan(state: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    return state.mT[..., : k.shape[-1], : v.shape[-1]]


class Residuals(NamedTuple):
    prepared: Prepared
    transitions: jax.Array | None  # of each span, if there are several
    starts: jax.Array | None


def forward(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    g: jax.Array,
    beta: jax.Array,
    state: jax.Array | None,
    *,
    scale: float,
    normalize_qk: bool,
    spans: int,
) -> tuple[jax.Array, jax.Array, Residuals]:
    """The outputs and the last state.

    `q`, `k` and `v` are `[batch, seq, heads, dim]`, not empty, of one 16-bit dtype. Head sizes are multiples
    of 8 up to `MAX_HEAD_SIZE`. The rest is float32, and a `state` of None is 0.
    """
    prepared, starts, transitions = prepare(q, k, g, beta, scale, normalize_qk), _to_scan(state), None
    if spans > 1:
        transitions = _transitions(k, prepared, spans)
        starts = _chain(starts, transitions, scan(None, k, v, prepared, None, spans=spans).last, False)
    last, out, _ = scan(q, k, v, prepared, starts, spans=spans, tokens=True)
    return out, _from_scan(last[:, :, -1], k, v), Residuals(prepared, transitions, starts)


def backward(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    residuals: Residuals,
    dout: jax.Array,
    dstate: jax.Array,
    *,
    scale: float,
    normalize_qk: bool,
) -> tuple[jax.Array, ...]:
    """The gradients of `forward`'s six arrays. It recomputes each chunk's state."""
    (prepared, transitions, starts), ends = residuals, _to_scan(dstate)
    spans = 1 if transitions is None else transitions.shape[2]
    if transitions is not None:
        offsets = scan(q, k, dout, prepared, None, spans=spans, reverse=True).last
        ends = _chain(ends, transitions.mT, offsets, True)
    _, u, states = scan(None, k, v, prepared, starts, spans=spans, tokens=True, states=True)
    first, dv, dstates = scan(q, k, dout, prepared, ends, spans=spans, reverse=True, tokens=True, states=True)
    inputs = GradientInputs(q, k, dout, dv, u, states, dstates)
    dq, dk, dg, dbeta = gradients(inputs, prepared.vectors, scale, normalize_qk)
    return dq, dk, dv, dg, dbeta, _from_scan(first[:, :, 0], k, v)
