"""One token of the gated delta rule, which reads the state once and updates it in place. Memory bounds it.

The columns of a head's state are independent. A warp holds some of them whole in registers, so its sums over
the keys are shuffles, and there is no shared memory or barrier.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import target
from pallas_kernels.primitives import masked
from pallas_kernels.primitives.indexing import broadcast_along, divide, iota
from pallas_kernels.primitives.layouts import WARPS, Ref, tiled_layout

MAX_KEY_DIM = 256
ROW_LANES, COLUMN_LANES = 8, 4  # of a warp
VECTOR_BYTES = 8  # A warp then has one 32-byte sector of each row.


def step(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    g: jax.Array,
    beta: jax.Array,
    state: jax.Array,
    is_token: jax.Array | None,
    *,
    scale: float,
    norm_eps: float | None,
) -> tuple[jax.Array, jax.Array]:
    """The output, with the shape of `v`, and the next state. All is computed in the state's dtype.

    Args:
      q, k, v, g, beta: one token for each row of the batch. Their axes may be merged in any way.
      state: `[batch, heads, dk, dv]`.
      is_token: `[batch]`. A row that has none gives 0, and keeps its state.
      norm_eps: unless it is None, `q` and `k` are divided by `sqrt(sum(x²) + norm_eps)`.
    """
    batch, heads, dk, dv = state.shape
    group, dtype = batch * heads * dk // k.size, state.dtype
    vector = VECTOR_BYTES // dtype.itemsize
    shape = dk + -dk % ROW_LANES, WARPS * COLUMN_LANES * vector
    tiles = (ROW_LANES, shape[1]), (ROW_LANES, COLUMN_LANES * vector), (vector,)
    layout, strips = tiled_layout(tiles, (-4,), (-3, -2)), pl.cdiv(dv, shape[1])

    def over_keys(x: jax.Array) -> jax.Array:
        return broadcast_along(x.sum(0), shape, 1, layout)

    def body(tokens_gmem: Any, is_token_gmem: Ref, state_gmem: Ref, out_gmem: Ref) -> None:
        head, strip = divide(lax.axis_index("program"), strips)
        q_gmem, k_gmem, v_gmem, g_gmem, beta_gmem = tokens_gmem

        def spread(ref: Ref, column: Any) -> jax.Array:
            return masked.load(ref, (0, column), shape, layout, broadcast=True).astype(dtype)

        old = masked.load(state_gmem.at[head], (0, strip), shape, layout)
        q, k = (spread(ref.at[divide(head, group)[0]], 0) for ref in (q_gmem, k_gmem))
        v, decay, beta = spread(v_gmem.at[head], strip), jnp.exp(g_gmem[head]), beta_gmem[head]
        if dk == 1:  # which was broadcast
            q, k = (jnp.where(iota(shape, 0, layout) == 0, x, 0) for x in (q, k))
        if norm_eps is not None:
            q, k = (x * lax.rsqrt(over_keys(x * x) + norm_eps) for x in (q, k))
        decayed = decay * old
        new = decayed + k * (beta * (v - over_keys(k * decayed)))
        out = scale * over_keys(q * new)[:ROW_LANES]
        if is_token_gmem is not None:
            is_used = is_token_gmem[divide(head, heads)[0]] > 0
            new, out = jnp.where(is_used, new, old), jnp.where(is_used, out, 0)
        masked.store(state_gmem.at[head], (0, strip), new, layout)
        masked.store(out_gmem.at[head], (0, strip), out.astype(out_gmem.dtype), layout)  # its first row

    count, state_gmem = batch * heads, target.ref_to(state.reshape(-1, dk, dv))
    tokens = q.reshape(-1, dk, 1), k.reshape(-1, dk, 1), v.reshape(count, 1, dv), g.ravel(), beta.ravel()
    out = target.launch(
        body,
        name="gated_delta_rule_step",
        out_type=jax.ShapeDtypeStruct((count, 1, dv), v.dtype),
        grid=(count * strips,),
        grid_names=("program",),
        auto_barriers=False,
    )(tokens, None if is_token is None else is_token.astype(jnp.int32), state_gmem)
    return out.reshape(v.shape), target.value_of(state_gmem).reshape(state.shape)
