"""The gated delta rule's two passes, as launches of its kernels.

Few heads would leave most SMs idle during a scan, so a long sequence is then cut into spans. A span's last
state is an affine function of its first, `Sᵀ M + B`. A scan from the identity with no values gives `M`, and
a scan from 0 gives `B`. Those give every span's first state, with no approximation, and the spans then run
side by side. The state's gradient has the transpose of the same `M`.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import target
from pallas_kernels.delta import chunks
from pallas_kernels.delta.chunks import CHUNK, Prepared
from pallas_kernels.delta.gradients import ChunkOperands, gradients
from pallas_kernels.delta.prepare import prepare
from pallas_kernels.delta.scan import Scan, ScanInputs, ScanOutputs, run_scans
from pallas_kernels.primitives.indexing import padded
from pallas_kernels.primitives.layouts import SWIZZLE_COLUMNS

MIN_SPANS = 4  # Spans take three scans in the place of one.


def count_spans(v: Any, scans: int = 1) -> int:
    """As many as there are idle SMs for, but few enough that chaining them takes less time than a scan."""
    (batch, seq, heads, _), num_sms = v.shape, target.current().num_sms
    count = pl.cdiv(seq, CHUNK)
    spans = min(num_sms // (scans * batch * heads * chunks.subtiles(v)), math.isqrt(count // 2))
    return pl.cdiv(count, pl.cdiv(count, spans)) if spans >= MIN_SPANS else 1


def _transitions(inputs: ScanInputs, spans: int) -> jax.Array:
    """Each span's `M`."""
    size = chunks.subtiles(inputs.k) * SWIZZLE_COLUMNS
    identity = lax.broadcast(jnp.eye(size, dtype=jnp.float32), (*inputs.t.shape[:2], spans))
    return run_scans(Scan(inputs._replace(q=None, x=None), identity), spans=spans)[0].last


def _chained(scan: Scan, transitions: jax.Array, offsets: jax.Array) -> Scan:
    """`scan`, which has the first span's initial state, with every span's."""
    found: list[Any] = [scan.initial]
    order = range(transitions.shape[2])[:: -1 if scan.reverse else 1]
    for i in order[:-1]:
        transition = transitions[:, :, i : i + 1]
        moved = jnp.matmul(found[-1], transition.mT if scan.reverse else transition, precision="highest")
        found.append(moved + offsets[:, :, i : i + 1])
    return dataclasses.replace(scan, initial=jnp.concatenate(found[:: order.step], 2))


def _in_spans(*scans: Scan, states: bool) -> list[ScanOutputs]:
    """Runs scans of whole sequences, whose initial states are `[batch, heads, dk, dv]`, for their tokens."""
    starts = (padded(scan.initial.mT[:, :, None], SWIZZLE_COLUMNS, SWIZZLE_COLUMNS) for scan in scans)  # pyright: ignore[reportOptionalMemberAccess]
    scans = tuple(dataclasses.replace(scan, initial=x) for scan, x in zip(scans, starts, strict=True))
    if (spans := count_spans(scans[0].inputs.x, len(scans))) > 1:
        transitions = _transitions(scans[0].inputs, spans)
        from_zero = (
            Scan(x.inputs if x.reverse else x.inputs._replace(q=None), None, x.reverse) for x in scans
        )
        offsets = run_scans(*from_zero, spans=spans)
        scans = tuple(_chained(scan, transitions, x.last) for scan, x in zip(scans, offsets, strict=True))
    return run_scans(*scans, spans=spans, tokens=True, states=states)


def _like(state: jax.Array, scanned: jax.Array) -> jax.Array:
    return scanned.mT[..., : state.shape[-2], : state.shape[-1]]


def forward(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    g: jax.Array,
    beta: jax.Array,
    state: jax.Array,
    *,
    scale: float,
    norm_eps: float | None,
) -> tuple[jax.Array, jax.Array, Prepared]:
    """The outputs, the last state and the residuals. With a `norm_eps`, `q` and `k` are normalised.

    `q`, `k` and `v` are `[batch, seq, heads, dim]`, not empty, of one 16-bit dtype. Head sizes are multiples
    of 8 up to `MAX_HEAD_SIZE`. The rest is float32.
    """
    prepared = prepare(q, k, g, beta, scale, norm_eps)
    ((last, out, _),) = _in_spans(Scan(ScanInputs(q, k, v, *prepared), state), states=False)
    return out, _like(state, last[:, :, -1]), prepared


def backward(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    state: jax.Array,
    prepared: Prepared,
    dout: jax.Array,
    dstate: jax.Array,
    *,
    scale: float,
    norm_eps: float | None,
    starts_at_zero: bool,
) -> tuple[jax.Array, ...]:
    """The gradients of `forward`'s six arrays. It recomputes each chunk's state."""
    scans = (
        Scan(ScanInputs(q, k, dout, *prepared), dstate, True),
        Scan(ScanInputs(None, k, v, *prepared), state),
    )
    (first, dv, dstates), (last, u, states) = _in_spans(*scans, states=True)
    inputs = ChunkOperands(q, k, dout, dv, u, states, dstates)
    # All that a state from 0 holds came through 16-bit operands, so rounding it again loses little.
    last_product = None if starts_at_zero else (_like(state, last[:, :, -1]) * dstate).sum((2, 3))
    dq, dk, dg, dbeta = gradients(inputs, prepared.vectors, last_product, scale, norm_eps is not None)
    return dq, dk, dv, dg, dbeta, _like(state, first[:, :, 0])
