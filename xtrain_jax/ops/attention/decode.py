"""Attention of one new token a row over a cache of keys and values, which it extends."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.hijax import ShapedArray
from jaxtyping import Array, Bool, Float, Integer

from pallas_kernels.attention import decode, score_grid
from pallas_kernels.attention.mods import Mods
from pallas_kernels.target import Target
from xtrain_jax.dispatch.checks import check_integers, float_dtype, not_hopper
from xtrain_jax.dispatch.op import Args, Arrays, ShardingRule
from xtrain_jax.dispatch.precision import wide_einsum
from xtrain_jax.dispatch.primitive import apply
from xtrain_jax.dispatch.rowwise import RowOp
from xtrain_jax.ops.attention.hoisting import broadcasting_axes
from xtrain_jax.ops.attention.op import Broadcasting, batched, unsupported_function
from xtrain_jax.ops.attention.options import MaskMod, ScoreMod, ScoreOptions, read_options, to_mods
from xtrain_jax.ops.attention.reference import Programmed

SINKS = 6  # its place among the arguments. It and those after it broadcast over the batch and the heads.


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
    """Takes `q`, `k`, `v`, `keys`, `values`, `lengths`, `sinks` or None, and the operands of `mods`.

    It gives the output, `keys` and `values`, and then the log-sum-exp if asked.
    """

    name = "decode_attention"
    row_rank = 2

    scale: float
    window: int | None
    mods: Mods = Mods()
    return_lse: bool = False
    ring: bool = False

    def reference(self, *args: Any) -> Arrays:
        q, k, v, keys, values, lengths, sinks, *operands = args
        (*batch, heads, _), (kv_heads, slots, _) = q.shape, keys.shape[-3:]
        filled, place = decode.filled_and_next(lengths, slots, ring=self.ring)
        groups = *batch, kv_heads, heads // kv_heads
        put = functools.partial(lax.dynamic_update_index_in_dim, axis=1)
        for _ in lengths.shape:
            put = jax.vmap(put)
        keys, values = put(keys, k, place), put(values, v, place)
        age = filled[..., None, None, None] - score_grid.positions(slots, -1, keys.ndim)
        visible = age >= 0 if self.window is None else (age >= 0) & (age < self.window)
        programmed = Programmed(self.mods, operands, score_grid.positions(1, -2, keys.ndim), visible)
        seen = programmed.visible
        seen = (seen.reshape(*groups, slots).any(-2, keepdims=True) if seen.shape[-3] > 1 else seen).mT
        if self.mods.mask is not None:
            q = jnp.where(programmed.visible.any(-1), q, 0)

        matmul = functools.partial(wide_einsum, rows=groups[-1])
        scores = matmul("...gd,...kd->...gk", *_for_scores(q.reshape(*groups, q.shape[-1]), keys, seen))
        probs, lse = programmed.softmax(scores.reshape(*batch, heads, 1, slots) * self.scale, sinks)
        # A probability of 0 would not stop a NaN.
        out = matmul(
            "...gk,...kd->...gd", probs.reshape(scores.shape).astype(q.dtype), jnp.where(seen, values, 0)
        )
        out = out.reshape(*batch, heads, v.shape[-1]).astype(q.dtype)
        return (out, keys, values, lse[..., 0])[: 3 + self.return_lse]

    def unsupported_reason(self, target: Target, *avals: ShapedArray) -> str | None:
        if avals[0].dtype.itemsize != 2:
            return "it takes bfloat16 or float16"
        if max(avals[0].shape[-1], avals[2].shape[-1]) > decode.MAX_HEAD_DIM:
            return f"it takes heads of up to {decode.MAX_HEAD_DIM}"
        if max(avals[5].size, avals[1].shape[-2]) > decode.MAX_GRID_ROWS:
            return f"it takes up to {decode.MAX_GRID_ROWS} rows and key heads"
        return not_hopper(target) or unsupported_function(self.mods)

    def operands(self, args: Args) -> Args:
        return *self.merged(args[:SINKS], args[0]), *Broadcasting(args[0].shape[:-2], args[SINKS:]).merged()

    def kernel(self, *args: Any) -> Arrays:
        q, k, v, keys, values, lengths, sinks, *operands = args
        q, new = q.reshape(*k.shape[:2], -1, k.shape[2]), (k[:, :, None], v[:, :, None])
        return decode.decode_attention(q, new, (keys, values), lengths, sinks, operands, **vars(self))

    def sharding_rule(self, *avals: ShapedArray) -> ShardingRule:
        # A lone key head's cache would come out as a sum over the devices, so then no head is split.
        heads = *range(avals[0].ndim - 2), "heads" if avals[1].shape[-2] > 1 else None
        token, cache = (*heads, None), (*heads, None, None)
        inputs = [token, token, token, cache, cache, heads[:-1], *broadcasting_axes(avals[SINKS:], heads)]
        return ShardingRule(inputs, [token, cache, cache, heads][: 3 + self.return_lse])

    def batch(self, args: Args, mapped: Sequence[bool]) -> Args:
        return batched(self, args, mapped, SINKS)


def _check(*args: jax.Array) -> None:
    q, k, v, keys, values, lengths = args
    names = "q", "k", "v", "keys", "values", "lengths"
    got = ", ".join(f"{name} {list(x.shape)}" for name, x in zip(names, args, strict=True))
    fits = (
        q.ndim == k.ndim == keys.ndim - 1 >= 2
        and keys.shape[:-1] == values.shape[:-1]
        and all(x.shape == (*cache.shape[:-2], cache.shape[-1]) for x, cache in ((k, keys), (v, values)))
        and q.shape[:-2] == k.shape[:-2] == lengths.shape
        and q.shape[-1] == k.shape[-1]
    )
    if not fits:
        raise ValueError(
            "decode_attention needs q [batch, heads, dim], k and v [batch, kv_heads, dim], keys and values "
            "[batch, kv_heads, slots, dim], and lengths [batch], where the values may have a dim of their "
            f"own; got {got}."
        )
    if not k.shape[-2] or q.shape[-2] % k.shape[-2]:
        raise ValueError(f"q's number of heads must be a multiple of k's; got {got}.")
    if not keys.shape[-2]:
        raise ValueError(f"keys and values need a slot for the new token; got {got}. Pad them.")
    check_integers("decode_attention", "lengths", lengths)


@functools.partial(jax.jit, static_argnames=("return_lse", "ring"))
def _decode(
    arrays: Arrays, lengths: jax.Array, options: ScoreOptions, return_lse: bool, ring: bool
) -> Arrays:
    dtype, slots = jnp.result_type(*arrays), arrays[-1].shape[-2]
    (q, *rest), lengths, window = (x.astype(dtype) for x in arrays), lengths.astype(jnp.int32), options.window

    def visible(batch: Sequence[jax.Array], query: jax.Array, key: jax.Array) -> Any:
        return None if window.traced is None else query - key < window.traced

    # A bias and a mask have no axis for the one query.
    bias, mask = (
        None if x is None else jnp.atleast_1d(x)[..., None, :] for x in (options.bias, options.mask)
    )
    options, (_, positions) = (
        options._replace(bias=bias, mask=mask),
        decode.filled_and_next(lengths, slots, ring=ring),
    )
    mods, operands = to_mods(options, q[..., None, :, :], slots, visible, positions)
    op = DecodeAttention(options.static_scale, window.static, mods, return_lse, ring)
    return apply(op, q, *rest, lengths, options.sinks_for(lengths.ndim, dtype), *operands)


def decode_attention(
    q: Float[Array, "*batch heads dim"],
    k: Float[Array, "*batch kv_heads dim"],
    v: Float[Array, "*batch kv_heads v_dim"],
    keys: Float[Array, "*batch kv_heads slots dim"],
    values: Float[Array, "*batch kv_heads slots v_dim"],
    lengths: Integer[Array, "*batch"],
    *,
    scale: float | Float[Array, ""] | None = None,
    window: int | Integer[Array, ""] | None = None,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    bias: Float[Array, "*#batch #heads #slots"] | None = None,
    mask: Bool[Array, "*#batch #heads #slots"] | None = None,
    soft_cap: float | Float[Array, ""] | None = None,
    sinks: Float[Array, "heads"] | None = None,
    dropout: float = 0.0,
    key: jax.Array | None = None,
    return_lse: bool = False,
    ring: bool = False,
) -> Arrays:
    """Puts each row's `k` and `v` in slot `lengths` of its cache, and attends `q` up to that slot.

    Returns the output, `[*batch, heads, v_dim]`, and the new `keys` and `values`, which are updated in place
    if they are donated or carried by a loop. Later slots may hold anything. As with
    `lax.dynamic_update_slice`, a length outside the cache is clipped to it.

    >>> token, cache = jnp.ones((1, 1)), jnp.array([[[3.0], [jnp.nan]]])
    >>> output, _, values = decode_attention(0 * token, token, token, cache, cache, 1)
    >>> output.item(), values.ravel().tolist()
    (2.0, [3.0, 1.0])

    The options are those of `attention`, for a query at position `lengths`. `window` is how many of the
    latest slots are seen, the new one included. With `return_lse`, a fourth result is `[*batch, heads]`.

    With `ring`, the cache is a ring buffer of the latest tokens. The new one takes slot `lengths % slots`,
    which is then the query's position, and sees every slot in use.
    """
    if ring and window is not None:
        raise ValueError(
            f"decode_attention: a ring's slots are its window; got window={window}. Leave it out."
        )
    _check(q, k, v, keys, values, lengths := jnp.asarray(lengths))
    options = read_options(
        q,
        float_dtype("decode_attention", q=q, k=k, v=v, keys=keys, values=values),
        (*q.shape[:-1], keys.shape[-2]),
        "[batch, heads, slots]",
        scale=scale,
        window=window,
        soft_cap=soft_cap,
        dropout=dropout,
        key=key,
        score_mod=score_mod,
        mask_mod=mask_mod,
        bias=bias,
        mask=mask,
        sinks=sinks,
    )
    return _decode((q, k, v, keys, values), lengths, options, return_lse, ring)
