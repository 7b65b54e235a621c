"""Attention of one new token a row over a cache of keys and values, which it extends."""

import dataclasses
import functools
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.hijax import ShapedArray
from jaxtyping import Array, Bool, Float, Integer

from pallas_kernels.attention import decode, score_grid
from pallas_kernels.attention.decode_cache import FP8, filled_and_next, saturated
from pallas_kernels.attention.decode_plan import MIN_PAGE
from pallas_kernels.attention.mods import Mods
from pallas_kernels.target import Target
from xtrain_jax.dispatch import routing
from xtrain_jax.dispatch.checks import check_integers, float_dtype, too_old
from xtrain_jax.dispatch.op import Args, Arrays, ShardingRule
from xtrain_jax.dispatch.precision import wide_einsum
from xtrain_jax.dispatch.primitive import apply
from xtrain_jax.dispatch.rowwise import RowOp
from xtrain_jax.ops.attention.hoisting import broadcasting_axes
from xtrain_jax.ops.attention.op import Broadcasting, batched, unsupported_function
from xtrain_jax.ops.attention.options import MaskMod, ScoreMod, ScoreOptions, read_options, to_mods
from xtrain_jax.ops.attention.reference import Programmed

PAGES = 6
SINKS = 7  # its place among the arguments. It and those after it broadcast over the batch and the heads.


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


def take_slots(pool: jax.Array, places: jax.Array, size: int = 1) -> jax.Array:
    """`[batch, kv_heads, *rest, size, dim]` of a paged cache. `places` count runs of `size` slots."""
    heads, count = len(pool), pool.shape[1] * pool.shape[2] // size
    shape = len(places), heads, *places.shape[1:]
    places = jnp.clip(places, 0, count - 1)[:, None] + count * lax.broadcasted_iota(places.dtype, shape, 1)
    return pool.reshape(heads * count, size, pool.shape[3]).at[places].get(mode="promise_in_bounds")


def put_slots(pool: jax.Array, places: jax.Array, new: jax.Array) -> jax.Array:
    """A paged cache with `[tokens, kv_heads, dim]` in the slots at `places`, of which any may be outside it.

    The scatter is along the first axis of a flat view. Along any other, XLA would transpose the cache.
    """
    heads, count, places = len(pool), pool.shape[1] * pool.shape[2], places[:, None]
    inside = places + jnp.arange(heads, dtype=places.dtype)[None] * count
    outside = heads * count + jnp.arange(inside.size, dtype=places.dtype).reshape(inside.shape)
    flat = lax.collapse(pool, 0, 3).at[jnp.where((places >= 0) & (places < count), inside, outside)]
    return flat.set(new, mode="drop", unique_indices=True).reshape(pool.shape)


def _through_pages(pool: jax.Array, pages: jax.Array, place: jax.Array, new: jax.Array) -> Arrays:
    """The paged cache with each row's `new` at `place`, and its rows as `[batch, kv_heads, slots, dim]`."""
    column, slot = jnp.divmod(place, size := pool.shape[2])
    page = jnp.clip(jnp.take_along_axis(pages, column[:, None], 1)[:, 0], -1, pool.shape[1])
    pool = put_slots(pool, page * size + slot, new)
    return pool, lax.collapse(take_slots(pool, pages, size), 2, 4)


@dataclasses.dataclass(frozen=True)
class DecodeAttention(RowOp):
    """Takes `q`, `k`, `v`, `keys`, `values`, `lengths`, `pages` and `sinks` or None, and `mods`' operands.

    It gives the output, `keys` and `values`, and then the log-sum-exp if asked. A row uses `capacity` slots.
    """

    name = "decode_attention"
    row_rank = 2

    capacity: int
    scale: float
    window: int | None
    mods: Mods = Mods()
    return_lse: bool = False
    ring: bool = False

    def reference(self, *args: Any) -> Arrays:
        q, k, v, keys, values, lengths, pages, sinks, *operands = args
        (*batch, heads, _), kv_heads, slots = q.shape, k.shape[-2], self.capacity
        filled, place = filled_and_next(lengths, slots, ring=self.ring)
        groups = *batch, kv_heads, heads // kv_heads
        put = functools.partial(lax.dynamic_update_index_in_dim, axis=1)
        for _ in lengths.shape:
            put = jax.vmap(put)

        def updated(cache: jax.Array, new: jax.Array) -> Arrays:
            """The cache, and the slots that the rows use. A token with no page is in those all the same."""
            new = saturated(new, cache.dtype)
            pool, rows = (None, cache) if pages is None else _through_pages(cache, pages, place, new)
            rows = put(rows, new, place)
            return rows if pool is None else pool, rows[..., :slots, :].astype(q.dtype)

        caches, (keys, values) = zip(updated(keys, k), updated(values, v), strict=True)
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
        return (out, *caches, lse[..., 0])[: 3 + self.return_lse]

    def unsupported_reason(self, target: Target, *avals: ShapedArray) -> str | None:
        if avals[0].dtype.itemsize != 2:
            return "it takes bfloat16 or float16"
        if max(avals[0].shape[-1], avals[2].shape[-1]) > decode.MAX_HEAD_DIM:
            return f"it takes heads of up to {decode.MAX_HEAD_DIM}"
        if max(avals[5].size, avals[1].shape[-2]) > decode.MAX_GRID_ROWS:
            return f"it takes up to {decode.MAX_GRID_ROWS} rows and key heads"
        if avals[PAGES] is not None and avals[3].shape[2] % MIN_PAGE:
            return f"it takes pages of a multiple of {MIN_PAGE} slots"
        if avals[3].dtype == FP8 and target.capability < (8, 9):
            return f"an fp8 cache needs sm_89 or later, and this GPU is {target}"
        return too_old(target) or unsupported_function(self.mods)

    def operands(self, args: Args) -> Args:
        rows = self.merged(args[:SINKS], args[0]) if args[PAGES] is None else args[:SINKS]
        return *rows, *Broadcasting(args[0].shape[:-2], args[SINKS:]).merged()

    def kernel(self, *args: Any) -> Arrays:
        q, k, v, keys, values, lengths, pages, sinks, *operands = args
        q, new = q.reshape(*k.shape[:2], -1, k.shape[2]), (k[:, :, None], v[:, :, None])
        return decode.decode_attention(q, new, (keys, values), lengths, pages, sinks, operands, **vars(self))

    def sharding_rule(self, *avals: ShapedArray) -> ShardingRule:
        # A lone key head's cache would come out as a sum over the devices, so then no head is split.
        heads = *range(avals[0].ndim - 2), "heads" if avals[1].shape[-2] > 1 else None
        cache, table = (*heads, None, None), []
        if avals[PAGES] is not None:  # Any row may use any page, so the rows are not split either.
            heads, cache, table = (None, heads[-1]), (heads[-1], None, None, None), [(None, None)]
        token, others = (*heads, None), broadcasting_axes(avals[SINKS:], heads)
        inputs = [token, token, token, cache, cache, heads[:-1], *table, *others]
        return ShardingRule(inputs, [token, cache, cache, heads][: 3 + self.return_lse])

    def batch(self, args: Args, mapped: Sequence[bool]) -> Args | None:
        return batched(self, args, mapped, SINKS) if args[PAGES] is None else None


def has_kernel(like: jax.Array, dim: int, fp8: bool = False) -> bool:
    """Whether a plain call takes the kernel, for heads of `dim` with the dtype and the mesh of `like`."""
    token, cache = (jax.ShapeDtypeStruct((1, 1, *slots, dim), like.dtype) for slots in ((), (1,)))
    cache = cache.update(dtype=FP8) if fp8 else cache
    args = token, token, token, cache, cache, jax.ShapeDtypeStruct((1,), jnp.int32), None, None
    route = routing.choose(DecodeAttention(1, 1.0, None), args, strict=False)
    return route.name != "xla" and not routing.spans_auto_mesh(like)


def _check(*args: jax.Array, pages: jax.Array | None) -> None:
    q, k, v, keys, values, lengths = args
    named = zip(("q", "k", "v", "keys", "values", "lengths", "pages"), (*args, pages), strict=True)
    got = ", ".join(f"{name} {list(x.shape)}" for name, x in named if x is not None)
    heads = keys.shape[:-2] if pages is None else (*pages.shape[:-1], *keys.shape[:-3])
    fits = (
        q.ndim == k.ndim >= 2
        and (pages is None or (pages.ndim, keys.ndim) == (2, 4))
        and keys.shape[:-1] == values.shape[:-1]
        and all(x.shape == (*heads, *cache.shape[-1:]) for x, cache in ((k, keys), (v, values)))
        and q.shape[:-2] == k.shape[:-2] == lengths.shape
        and q.shape[-1] == k.shape[-1]
    )
    if not fits:
        cache = "[batch, kv_heads, slots, dim]"
        cache = cache if pages is None else "[kv_heads, pages, slots, dim], pages [batch, width]"
        raise ValueError(
            "decode_attention needs q [batch, heads, dim], k and v [batch, kv_heads, dim], keys and values "
            f"{cache}, and lengths [batch], where the values may have a dim of their own; got {got}."
        )
    if not k.shape[-2] or q.shape[-2] % k.shape[-2]:
        raise ValueError(f"q's number of heads must be a multiple of k's; got {got}.")
    if not keys.shape[-2] or (pages is not None and not keys.shape[1] * pages.shape[1]):
        raise ValueError(f"keys and values need a slot for the new token; got {got}. Pad them.")
    if (keys.dtype == FP8) != (values.dtype == FP8):
        raise TypeError(f"keys and values must both be fp8, or neither; got {keys.dtype} and {values.dtype}.")
    check_integers("decode_attention", "lengths", lengths)
    if pages is not None:
        check_integers("decode_attention", "pages", pages)


def _capacity(slots: int, ring: bool | int) -> int:
    if isinstance(ring, bool | np.bool):
        return slots
    if not (isinstance(ring, numbers.Integral) and 1 <= ring <= slots):
        raise ValueError(f"ring must be True, False or from 1 to a row's {slots} slots; got {ring!r}.")
    return int(ring)


@functools.partial(jax.jit, static_argnames=("dtype", "slots", "return_lse", "ring"))
def _decode(
    arrays: Arrays, integers: Any, options: ScoreOptions, dtype: Any, slots: int, return_lse: bool, ring: bool
) -> Arrays:
    q, *rest = (x if i > 2 and x.dtype == FP8 else x.astype(dtype) for i, x in enumerate(arrays))
    (lengths, pages), window = jax.tree.map(lambda x: x.astype(jnp.int32), integers), options.window

    def visible(batch: Sequence[jax.Array], query: jax.Array, key: jax.Array) -> Any:
        return None if window.traced is None else query - key < window.traced

    # A bias and a mask have no axis for the one query.
    bias, mask = (
        None if x is None else jnp.atleast_1d(x)[..., None, :] for x in (options.bias, options.mask)
    )
    options, (_, positions) = (
        options._replace(bias=bias, mask=mask),
        filled_and_next(lengths, slots, ring=ring),
    )
    mods, operands = to_mods(options, q[..., None, :, :], slots, visible, positions)
    op = DecodeAttention(slots, options.static_scale, window.static, mods, return_lse, ring)
    return apply(op, q, *rest, lengths, pages, options.sinks_for(lengths.ndim, dtype), *operands)


def decode_attention(
    q: Float[Array, "*batch heads dim"],
    k: Float[Array, "*batch kv_heads dim"],
    v: Float[Array, "*batch kv_heads v_dim"],
    keys: Float[Array, "*batch kv_heads slots dim"],
    values: Float[Array, "*batch kv_heads slots v_dim"],
    lengths: Integer[Array, "*batch"],
    *,
    pages: Integer[Array, "batch width"] | None = None,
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
    ring: bool | int = False,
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
    which is then the query's position, and sees every slot in use. A number gives the ring's slots.

    With `pages`, `keys` and `values` are `[kv_heads, pages, slots, dim]`, and a row's slots are those of the
    pages that it lists, end to end. Rows may share pages, but not one that takes a token. A token whose page
    is −1 is not stored.

    `keys` and `values` may be `float8_e4m3fn`. `k` and `v` are then rounded to that, and clipped to ±448.
    """
    if ring and window is not None:
        raise ValueError(
            f"decode_attention: a ring's slots are its window; got window={window}. Leave it out."
        )
    lengths, pages = jnp.asarray(lengths), None if pages is None else jnp.asarray(pages)
    _check(q, k, v, keys, values, lengths, pages=pages)
    slots = _capacity(keys.shape[-2] * (1 if pages is None else pages.shape[1]), ring)
    caches: Any = {} if keys.dtype == FP8 else dict(keys=keys, values=values)
    dtype = float_dtype("decode_attention", q=q, k=k, v=v, **caches)
    options = read_options(
        q,
        dtype,
        (*q.shape[:-1], slots),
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
    return _decode((q, k, v, keys, values), (lengths, pages), options, dtype, slots, return_lse, bool(ring))
