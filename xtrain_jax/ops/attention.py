"""Scaled dot-product attention: our kernels on Hopper, cuDNN's forward pass on other GPUs, or plain JAX."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.hijax import ShapedArray
from jaxtyping import Array, Float, Integer

from pallas_kernels.attention import backward, forward, tiles
from pallas_kernels.attention import output_low_bits as low_bits
from pallas_kernels.formulas.dtypes import accumulation_dtype
from pallas_kernels.target import Target
from xtrain_jax.dispatch import routing
from xtrain_jax.dispatch.checks import float_dtype, not_hopper
from xtrain_jax.dispatch.op import Args, Arrays, Op, ShardingRule
from xtrain_jax.dispatch.precision import true_float32
from xtrain_jax.dispatch.primitive import apply
from xtrain_jax.dispatch.rowwise import WithBackwardKernel
from xtrain_jax.dispatch.sharding import mesh_of, pieces, spec_of

# Beyond this many scores a head, XLA's backward pass recomputes them, or a model would hold every layer's.
MAX_KEPT_SCORES = 512 * 512
QUERY_BLOCKS = 4  # XLA computes those in blocks of queries, so that a causal mask saves 3/8 of the work.
MIN_SCORES = 64 * 64  # With fewer scores a head, `auto` takes XLA.
ALIGNMENT = 8  # TMA needs a head size that is a multiple of this.


def wide_einsum(subscripts: str, x: jax.Array, y: jax.Array, *, rows: int) -> jax.Array:
    """`einsum` into at least float32, where `rows` queries share each key head."""
    dtype = accumulation_dtype(x.dtype)
    matmul = functools.partial(jnp.einsum, subscripts, preferred_element_type=dtype)
    exact = x.dtype == dtype and jax.config.jax_default_matmul_precision is None
    return true_float32(matmul, x, y, rows=rows) if exact else matmul(x, y)


@dataclasses.dataclass(frozen=True)
class Attention(WithBackwardKernel):
    """Takes `q`, `k`, `v`, `segment_ids` and `kv_lengths`. The last two are the `masks`, and may be None.

    The residuals are the log-sum-exp of each query's scores, and the low bits of the output.
    """

    name = "attention"
    row_rank = 3

    scale: float
    is_causal: bool
    window: int | None

    def _visible(self, queries: int, keys: int, rank: int, masks: Args) -> jax.Array:
        """Which keys each query sees, as `[*batch, queries, keys]` with batch axes of size 1 or whole."""
        (segment_ids, kv_lengths), shape = masks, (1,) * (rank - 3) + (queries, keys)
        query, key = (lax.broadcasted_iota(jnp.int32, shape, axis) for axis in (rank - 3, rank - 2))
        length = keys if kv_lengths is None else kv_lengths[..., None, None]
        distance = query - key if queries == keys else query + (length - queries) - key
        visible = key < length
        if self.is_causal:
            visible &= distance >= 0
        if self.window is not None:
            visible &= jnp.abs(distance) < self.window
        if segment_ids is not None:
            visible &= segment_ids[..., :, None] == segment_ids[..., None, :]
        return visible

    def _zero_unused(self, q: jax.Array, k: jax.Array, v: jax.Array, masks: Args) -> Arrays:
        """Zeroes the queries, keys and values that are masked entirely, since 0 · NaN would be NaN."""
        queries, keys = q.shape[-3], k.shape[-3]
        visible, padded = self._visible(queries, keys, q.ndim, masks), masks[1] is not None
        if padded or queries > keys:
            q = jnp.where(visible.any(-1)[..., None, None], q, 0)
        if padded or (queries < keys and self.window is not None):
            k, v = (jnp.where(visible.any(-2)[..., None, None], x, 0) for x in (k, v))
        return q, k, v

    def reference(self, q: jax.Array, k: jax.Array, v: jax.Array, *masks: Any) -> Arrays:
        is_long = q.shape[-3] * k.shape[-3] > MAX_KEPT_SCORES
        return ((self._attend_in_blocks if is_long else self._attend)(q, k, v, masks),)

    def _attend_in_blocks(self, q: jax.Array, k: jax.Array, v: jax.Array, masks: Args) -> jax.Array:
        queries, attend = q.shape[-3], jax.checkpoint(self._attend, static_argnums=4)
        # Blocks add their gradients of `k` and `v` in that dtype, and an Auto mesh may split the queries.
        if not self.is_causal or q.dtype.itemsize < 4 or routing.spans_auto_mesh(q):
            return attend(q, k, v, masks, None)
        size = math.ceil(queries / QUERY_BLOCKS)
        blocks = [attend(q, k, v, masks, (i, min(i + size, queries))) for i in range(0, queries, size)]
        return jnp.concatenate(blocks, -3)

    def _attend(
        self, q: jax.Array, k: jax.Array, v: jax.Array, masks: Args, span: tuple[int, int] | None = None
    ) -> jax.Array:
        """Attention of the queries in `span`, or of all. A `span` that ends early needs a causal mask."""
        visible = self._visible(q.shape[-3], k.shape[-3], k.ndim, masks)
        q, k, v = self._zero_unused(q, k, v, masks)
        if span:
            own, seen = slice(*span), slice(max(k.shape[-3] - q.shape[-3] + span[1], 0))
            q, visible = q[..., own, :, :], visible[..., own, seen]
            k, v = k[..., seen, :, :], v[..., seen, :, :]
        *batch, queries, heads, dim = q.shape
        kv_heads = k.shape[-2]
        matmul = functools.partial(wide_einsum, rows=queries * heads // kv_heads)

        q = q.reshape(*batch, queries, kv_heads, heads // kv_heads, dim)
        scores = matmul("...qhgd,...khd->...hgqk", q, k) * self.scale
        scores = jnp.where(visible[..., None, None, :, :], scores, -jnp.inf)
        # The finite floor gives a fully masked query probabilities of 0, where softmax would give NaN.
        row_max = lax.stop_gradient(scores).max(-1, keepdims=True, initial=jnp.finfo(scores.dtype).min)
        probs = jnp.exp(scores - row_max)
        row_sum = probs.sum(-1, keepdims=True)
        probs *= 1 / jnp.where(row_sum == 0, 1, row_sum)
        out = matmul("...hgqk,...khd->...qhgd", probs.astype(v.dtype), v)
        return out.reshape(*batch, queries, heads, v.shape[-1]).astype(v.dtype)

    def sharding_rule(self, *avals: ShapedArray) -> ShardingRule | None:
        q, k = avals[:2]
        batch = tuple(range(q.ndim - 3))
        query = (*batch, None, "heads", None)
        key = (*batch, None, "heads" if k.shape[-2] > 1 else None, None)
        masks = [(*batch, None)[: mask.ndim] for mask in avals[3:] if mask is not None]
        return ShardingRule([query, key, key, *masks], [query])

    def variants(self, target: Target) -> Sequence[Op]:
        return (self,) if target.is_hopper else (self, CudnnAttention(*dataclasses.astuple(self)))

    def unsupported_reason(self, target: Target, *avals: ShapedArray) -> str | None:
        q, _, v = avals[:3]
        if reason := not_hopper(target):
            return reason
        if q.dtype not in (jnp.bfloat16, jnp.float16):
            return "it takes bfloat16 or float16"
        if max(q.shape[-1], v.shape[-1]) > max(tiles.WIDTHS):
            return f"it takes heads of up to {max(tiles.WIDTHS)}"
        return None

    def slower_reason(self, *avals: ShapedArray) -> str | None:
        is_small = avals[0].shape[-3] * avals[1].shape[-3] < MIN_SCORES
        return "a head's scores do not fill one tile" if is_small else None

    def residual_types(self, *args: Any) -> Sequence[jax.ShapeDtypeStruct]:
        q, _, v, *_ = args
        lse, words = (*q.shape[:-3], q.shape[-2], q.shape[-3]), tiles.width_for(q, v) // low_bits.DIGITS
        return jax.ShapeDtypeStruct(lse, jnp.float32), jax.ShapeDtypeStruct((*lse, words), low_bits.DTYPE)

    def _launch(self, kernel: Callable[..., Arrays], args: Args, more: Arrays, like: Sequence[Any]) -> Arrays:
        """`kernel` on aligned heads. Its results are sliced to the shapes of `like`."""
        q, k, v, segment_ids, kv_lengths = args

        def aligned(x: jax.Array) -> jax.Array:
            padding = -x.shape[-1] % ALIGNMENT if x.ndim == 4 else 0
            return jnp.pad(x, [(0, 0)] * 3 + [(0, padding)]) if padding else x

        arrays = map(aligned, (*self._zero_unused(q, k, v, args[3:]), *more))
        results = kernel(*arrays, segment_ids=segment_ids, kv_lengths=kv_lengths, **dataclasses.asdict(self))
        return tuple(y[..., : x.shape[-1]] for x, y in zip(like, results, strict=False))

    def kernel(self, *args: Any, keep: bool = False) -> Arrays:
        like = *self.output_types(*args), *(self.residual_types(*args) if keep else ())
        return self._launch(functools.partial(forward.forward, residuals=keep), args, (), like)

    def backward_kernel(
        self, args: Args, saved: Arrays, cotangents: Arrays, wanted: Sequence[bool]
    ) -> Sequence[Any]:
        return self._launch(backward.backward, args, (*saved, *cotangents), args[:3])


class CudnnAttention(Attention):
    """cuDNN in the place of a kernel, which gives it forward mode, `vmap` and safety for arrays on a CPU."""

    provider = "cudnn"

    def unsupported_reason(self, target: Target, *avals: ShapedArray) -> str | None:
        q, k, v = avals[:3]
        (queries, _, dim), keys = q.shape[-3:], k.shape[-3]
        if any(mask is not None for mask in avals[3:]):
            needs = "inputs without segment_ids or kv_lengths"
        elif q.dtype not in (jnp.bfloat16, jnp.float16):
            needs = "bfloat16 or float16"
        elif dim % 8 or dim > 128 or v.shape[-1] != dim:
            needs = "one head size, a multiple of 8 up to 128"
        elif min(queries, keys) < 64 or queries % 2 or keys % 2 or q.size == 0:
            needs = "even numbers of queries and keys, from 64"
        elif self.is_causal and queries != keys:
            needs = "as many queries as keys to line up a causal mask"
        elif self.window is not None and not self.is_causal:
            needs = "a window to be causal"
        elif jax.default_backend() != "gpu" or target.capability < (8, 0):
            needs = "a GPU of sm_80 or later to be present"
        else:
            return None
        return f"its kernel needs Hopper (sm_90), and cuDNN needs {needs}"

    def fwd(self, args: Args, perturbed: Sequence[bool]) -> None:
        """cuDNN's backward pass is not repeatable, so that pass is left to XLA, and needs no residuals."""

    def bwd(self, args: Args, residuals: Args, cotangents: Args, wanted: Sequence[bool]) -> Sequence[Any]:
        return Attention(*dataclasses.astuple(self)).bwd(args, residuals, cotangents, wanted)

    def kernel(self, q: jax.Array, k: jax.Array, v: jax.Array, *masks: None) -> Arrays:
        window = (self.window - 1, 0) if self.window and self.window < k.shape[-3] else None
        options: Any = dict(scale=self.scale, is_causal=self.is_causal, local_window_size=window)
        return (jax.nn.dot_product_attention(q, k, v, implementation="cudnn", **options),)


class ShardedAttention(Attention):
    """The XLA route for inputs split along a sequence or within a head, which XLA partitions by itself."""

    def variants(self, target: Target) -> Sequence[Op]:
        return (self,)

    def unsupported_reason(self, target: Target, *avals: ShapedArray) -> str | None:
        return "no kernel suits these inputs, which are split along a sequence or within a head"

    def sharding_rule(self, *avals: ShapedArray) -> None:
        return None

    def reference(self, q: jax.Array, k: jax.Array, v: jax.Array, *masks: Any) -> Arrays:
        *batch, queries, heads, dim = spec_of(q)
        dim = dim if q.shape[-1] == v.shape[-1] else None
        mesh = mesh_of((q, k, v))
        shardings = (jax.NamedSharding(mesh, jax.P(*batch, queries, heads, dim)),)
        attend: Any = jax.sharding.auto_axes(
            super().reference, axes=mesh.explicit_axes, out_sharding=shardings
        )
        return attend(q, k, v, *masks)


def _check(q: jax.Array, k: jax.Array, v: jax.Array) -> None:
    got = f"got q {list(q.shape)}, k {list(k.shape)} and v {list(v.shape)}"
    if not all(jnp.issubdtype(x.dtype, jnp.floating) for x in (q, k, v)):
        raise TypeError(f"q, k and v must be floats; got {q.dtype}, {k.dtype} and {v.dtype}. Cast them.")
    if min(q.ndim, k.ndim) < 3 or q.shape[:-3] != k.shape[:-3] or k.shape[:-1] != v.shape[:-1]:
        raise ValueError(
            "q, k and v must be [batch, seq, heads, dim] with one batch size, "
            f"and k and v alike in seq and heads; {got}."
        )
    if q.shape[-1] != k.shape[-1]:
        raise ValueError(f"q and k must have heads of one size; {got}.")
    if k.shape[-2] == 0 or q.shape[-2] % k.shape[-2]:
        raise ValueError(
            f"q's number of heads must be a multiple of k's, as [batch, seq, heads, dim]; {got}."
        )


def _check_mask(name: str, mask: jax.Array, shape: tuple[int, ...], axes: str) -> None:
    if mask.shape != shape or not jnp.issubdtype(mask.dtype, jnp.integer):
        raise ValueError(
            f"{name} must be integers of shape {axes} = {list(shape)}; got {mask.dtype}{list(mask.shape)}."
        )


def scale_and_window(q: jax.Array, scale: float | None, window: int | None) -> tuple[float, int | None]:
    """Both as Python numbers, since NumPy's unsigned ones would wrap. The window fits int32."""
    if window is not None and not (isinstance(window, numbers.Integral) and window >= 1):
        raise ValueError(
            f"window counts the query's own position, so it must be an integer of at least 1; got {window!r}."
        )
    factor = max(q.shape[-1], 1) ** -0.5 if scale is None else scale
    return float(factor), window and min(int(window), 2**31 - 1)


@functools.partial(jax.jit, static_argnames=("scale", "is_causal", "window"))
def attention(
    q: Float[Array, "*batch queries heads dim"],
    k: Float[Array, "*batch keys kv_heads dim"],
    v: Float[Array, "*batch keys kv_heads v_dim"],
    *,
    scale: float | None = None,
    is_causal: bool = False,
    segment_ids: Integer[Array, "*batch keys"] | None = None,
    kv_lengths: Integer[Array, "*batch"] | None = None,
    window: int | None = None,
) -> Float[Array, "*batch queries heads v_dim"]:
    """`softmax(scale · q·kᵀ) · v` over the keys that each query sees, with sums in at least float32.

    Query head `h` reads key head `h // (heads // kv_heads)`. With as many queries as keys, query `i` lines
    up with key `i`, as in `jax.nn`. Otherwise the last query lines up with the last valid key, as a KV cache
    needs, where PyTorch and `jax.nn` line up the first with the first. A query that sees no key gives 0, and
    NaN in a key or value that no query sees reaches no output or gradient.

    >>> v = jnp.array([1.0, 2.0, 3.0]).reshape(1, 3, 1, 1)
    >>> attention(jnp.zeros((1, 1, 1, 1)), v, v, is_causal=True).item()
    2.0

    Args:
      scale: a Python number, by default `1 / sqrt(dim)`.
      is_causal: a query sees no later key.
      segment_ids: a query sees only keys with its own id. It needs as many queries as keys.
      kv_lengths: how many keys of each row are valid, from the first. It masks no query: one past the
        valid keys attends to those of them that the other masks allow.
      window: a query sees only keys fewer than `window` places away, so 1 is its own alone.
    """
    _check(q, k, v)
    if segment_ids is not None:
        if q.shape[-3] != k.shape[-3]:
            raise ValueError(
                f"segment_ids needs as many queries as keys; got {q.shape[-3]} and {k.shape[-3]}."
            )
        _check_mask("segment_ids", segment_ids, k.shape[:-2], "[batch, seq]")
    if kv_lengths is not None:
        _check_mask("kv_lengths", kv_lengths, k.shape[:-3], "[batch]")

    scale, window = scale_and_window(q, scale, window)
    op, dtype = Attention(scale, is_causal, window), float_dtype("attention", q=q, k=k, v=v)
    lengths = None if kv_lengths is None else jnp.clip(kv_lengths.astype(jnp.int32), 0, k.shape[-3])
    args = (*(x.astype(dtype) for x in (q, k, v)), segment_ids, lengths)
    is_split = any(pieces(jax.typeof(x), axis) > 1 for x in (q, k, v) for axis in (-3, -1))
    if is_split and routing.choose(op, args).name == "xla":
        op = ShardedAttention(scale, is_causal, window)
    return apply(op, *args)[0]
