"""Attention of one new token a row over a cache of keys and values, which it extends."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.hijax import ShapedArray
from jaxtyping import Array, Float, Integer

from pallas_kernels.attention import decode
from pallas_kernels.target import Target
from xtrain_jax.dispatch.checks import check_integers, float_dtype, not_hopper
from xtrain_jax.dispatch.op import Arrays, ShardingRule
from xtrain_jax.dispatch.primitive import apply
from xtrain_jax.dispatch.rowwise import RowOp
from xtrain_jax.ops.attention import scale_and_window, wide_einsum


@jax.custom_jvp
def _for_scores(q: jax.Array, keys: jax.Array, seen: jax.Array) -> Arrays:
    """`q` and `keys`, whose unseen slots are cleared only if either is differentiated.

    The mask drops the score of a NaN key, but `q`'s gradient is a sum over all the keys.
    """
    return q, keys


@_for_scores.defjvp
def _clear_unseen_keys(primals: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
    (q, keys, seen), (dq, dkeys, _) = primals, tangents
    return (q, jnp.where(seen, keys, 0)), (dq, jnp.where(seen, dkeys, 0))


@dataclasses.dataclass(frozen=True)
class DecodeAttention(RowOp):
    """Takes `q`, `k`, `v`, `keys`, `values` and `lengths`, and gives the output, `keys` and `values`."""

    name = "decode_attention"
    row_rank = 2

    scale: float
    window: int | None

    def reference(self, *args: jax.Array) -> Arrays:
        q, k, v, keys, values, lengths = args
        lengths = jnp.clip(lengths, 0, keys.shape[-2] - 1)
        put = functools.partial(lax.dynamic_update_index_in_dim, axis=1)
        for _ in lengths.shape:
            put = jax.vmap(put)
        keys, values = put(keys, k, lengths), put(values, v, lengths)
        slots = lax.broadcasted_iota(jnp.int32, (*lengths.shape, 1, keys.shape[-2], 1), keys.ndim - 2)
        age = lengths[..., None, None, None] - slots
        seen = age >= 0 if self.window is None else (age >= 0) & (age < self.window)

        grouped = q.reshape(*k.shape[:-1], q.shape[-2] // k.shape[-2], q.shape[-1])
        matmul = functools.partial(wide_einsum, rows=grouped.shape[-2])
        scores = matmul("...gd,...kd->...gk", *_for_scores(grouped, keys, seen)) * self.scale
        weights = jax.nn.softmax(jnp.where(seen.mT, scores, -jnp.inf)).astype(q.dtype)
        # A weight of 0 would not stop a NaN.
        mixed = matmul("...gk,...kd->...gd", weights, jnp.where(seen, values, 0))
        return mixed.reshape(q.shape).astype(q.dtype), keys, values

    def unsupported_reason(self, target: Target, *avals: ShapedArray) -> str | None:
        if avals[0].dtype.itemsize != 2:
            return "it takes bfloat16 or float16"
        if avals[0].shape[-1] > decode.MAX_HEAD_DIM:
            return f"it takes heads of up to {decode.MAX_HEAD_DIM}"
        if max(avals[-1].size, avals[1].shape[-2]) > decode.MAX_GRID_ROWS:
            return f"it takes up to {decode.MAX_GRID_ROWS} rows and key heads"
        return not_hopper(target)

    def kernel(self, *args: jax.Array) -> Arrays:
        q, k, v, keys, values, lengths = args
        q, new = q.reshape(*k.shape[:2], -1, k.shape[2]), (k[:, :, None], v[:, :, None])
        return decode.decode_attention(q, new, (keys, values), lengths, scale=self.scale, window=self.window)

    def sharding_rule(self, *avals: ShapedArray) -> ShardingRule:
        batch = tuple(range(avals[0].ndim - 2))
        query, token = (*batch, "heads", None), (*batch, "heads" if avals[1].shape[-2] > 1 else None, None)
        cache = (*token, None)
        if token[-2] is None:  # A lone key head's cache would come out as a sum over the devices.
            query = token
        return ShardingRule([query, token, token, cache, cache, batch], [query, cache, cache])


def _check(*args: jax.Array) -> None:
    q, k, v, keys, values, lengths = args
    names = "q", "k", "v", "keys", "values", "lengths"
    got = ", ".join(f"{name} {list(x.shape)}" for name, x in zip(names, args, strict=True))
    fits = (
        q.ndim == k.ndim == keys.ndim - 1 >= 2
        and k.shape == v.shape == (*keys.shape[:-2], keys.shape[-1])
        and keys.shape == values.shape
        and q.shape[:-2] == k.shape[:-2] == lengths.shape
        and q.shape[-1] == k.shape[-1]
    )
    if not fits:
        raise ValueError(
            "decode_attention needs q [batch, heads, dim], k and v [batch, kv_heads, dim], keys and values "
            f"[batch, kv_heads, slots, dim], and lengths [batch]; got {got}."
        )
    if not k.shape[-2] or q.shape[-2] % k.shape[-2]:
        raise ValueError(f"q's number of heads must be a multiple of k's; got {got}.")
    if not keys.shape[-2]:
        raise ValueError(f"keys and values need a slot for the new token; got {got}. Pad them.")
    check_integers("decode_attention", "lengths", lengths)


@functools.partial(jax.jit, static_argnames=("scale", "window"))
def decode_attention(
    q: Float[Array, "*batch heads dim"],
    k: Float[Array, "*batch kv_heads dim"],
    v: Float[Array, "*batch kv_heads dim"],
    keys: Float[Array, "*batch kv_heads slots dim"],
    values: Float[Array, "*batch kv_heads slots dim"],
    lengths: Integer[Array, "*batch"],
    *,
    scale: float | None = None,
    window: int | None = None,
) -> Arrays:
    """Puts each row's `k` and `v` in slot `lengths` of its cache, and attends `q` up to that slot.

    Returns the output, shaped as `q`, and the new `keys` and `values`, which are updated in place if they
    are donated or carried by a loop. Later slots may hold anything. As with `lax.dynamic_update_slice`, a
    length outside the cache is clipped to it.

    >>> token, cache = jnp.ones((1, 1)), jnp.array([[[3.0], [jnp.nan]]])
    >>> output, _, values = decode_attention(0 * token, token, token, cache, cache, 1)
    >>> output.item(), values.ravel().tolist()
    (2.0, [3.0, 1.0])

    Args:
      scale: a Python number, by default `1 / sqrt(dim)`.
      window: how many of the latest slots are seen, the new one included.
    """
    _check(q, k, v, keys, values, lengths)
    dtype = float_dtype("decode_attention", q=q, k=k, v=v, keys=keys, values=values)
    floats = (x.astype(dtype) for x in (q, k, v, keys, values))
    return apply(DecodeAttention(*scale_and_window(q, scale, window)), *floats, lengths.astype(jnp.int32))
