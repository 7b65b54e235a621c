"""The gated delta rule, which is Gated DeltaNet's linear attention."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Integer

from pallas_kernels.formulas.varying import vary_alike
from pallas_kernels.target import Target
from xtrain_jax.dispatch.checks import check_shapes, constant, float_dtype, wide_dtype
from xtrain_jax.dispatch.op import Args, Arrays, Op, ShardingRule
from xtrain_jax.dispatch.primitive import apply, explaining
from xtrain_jax.dispatch.rowwise import broadcast_unmapped
from xtrain_jax.dispatch.sharding import pieces
from xtrain_jax.ops.delta.chunked import ChunkedDeltaRule
from xtrain_jax.ops.delta.reference import TOTAL_DECAY, in_chunks, one_token
from xtrain_jax.ops.delta.segments import Segments, select
from xtrain_jax.ops.delta.step import DeltaRuleStep


@dataclasses.dataclass(frozen=True)
class GatedDeltaRule(Op):
    """Takes `q`, `k`, `v`, `g` and `beta`; then the state, the segment ids and the lengths, or None."""

    name = "gated_delta_rule"
    scale: float
    normalize_qk: bool
    in_chunks: Callable[[Arrays, jax.Array, float, bool], Arrays] = in_chunks

    def _inputs(self, args: Args) -> tuple[Arrays, jax.Array, Segments]:
        q, k, v, g, beta, state, *rest = args
        if state is None:
            zeros = jnp.zeros((*v.shape[:-3], v.shape[-2], k.shape[-1], v.shape[-1]), g.dtype)
            state = vary_alike([zeros, v])[0]
        return (q, k, v, jnp.where(g < TOTAL_DECAY, TOTAL_DECAY, g), beta), state, Segments(*rest)

    def _run(self, tokens: Arrays, state: jax.Array, is_used: jax.Array | None) -> Arrays:
        if not (seq := tokens[0].shape[-3]):
            return tokens[2], state
        tokens = tuple(select(is_used, x, 0) for x in tokens)
        out, state = (one_token if seq == 1 else self.in_chunks)(tokens, state, self.scale, self.normalize_qk)
        return select(is_used, out, 0), state

    def reference(self, *args: Any) -> Arrays:
        tokens, state, segments = self._inputs(args)
        return self._run(tokens, state, segments.is_token(tokens[0].shape[-3]))

    def variants(self, target: Target) -> Sequence[Op]:
        return DeltaRuleStep(self), ChunkedDeltaRule(self)

    def sharding_rule(self, *avals: Any) -> ShardingRule:
        batch = tuple(range(avals[0].ndim - 3))
        gates, state = (*batch, None, "heads"), (*batch, "heads", None, "dv")
        axes = (*gates, None), (*gates, None), (*gates, "dv"), gates, gates, state, (*batch, None), batch
        return ShardingRule([a for a, x in zip(axes, avals, strict=True) if x is not None], [axes[2], state])

    def batch(self, args: Args, mapped: Sequence[bool]) -> Args:
        return apply(self, *broadcast_unmapped(args, mapped))


class PackedDeltaRule(GatedDeltaRule):
    """With segment ids. A document starts with a total decay.

    A chunk's GEMMs would carry a NaN into its other documents, as 0 · NaN. So each pass skips a document
    whose inputs or cotangents are not all finite, and then fills its results with NaN.
    """

    own_backward = True

    def _forward(self, *args: Any) -> tuple[Arrays, jax.Array]:
        (q, k, v, g, beta), state, segments = self._inputs(args)
        tokens = q, k, v, select(segments.starts(), TOTAL_DECAY, g), beta
        skipped, is_token = segments.not_finite(tokens, state, 0), segments.is_token(q.shape[-3])
        out, state = self._run(tokens, select(skipped[..., 0], 0, state), select(is_token, ~skipped, False))
        out = select(select(is_token, skipped, False), jnp.nan, out)
        return (out, select(skipped[..., -1], jnp.nan, state)), skipped

    def reference(self, *args: Any) -> Arrays:
        return self._forward(*args)[0]

    def fwd(self, args: Args, perturbed: Sequence[bool]) -> tuple[Args, Args]:
        outputs, *residuals = jax.vjp(lambda *x: self._forward(*x, *args[6:]), *args[:6], has_aux=True)
        return apply(self, *args) if explaining.value else outputs, tuple(residuals)

    def bwd(self, args: Args, residuals: Args, cotangents: Args, wanted: Sequence[bool]) -> Sequence[Any]:
        (pull_back, skipped), (dout, dstate), segments = residuals, cotangents, Segments(*args[6:])
        skipped |= segments.not_finite((dout,), dstate, -1)
        *gradients, dstate = pull_back((select(skipped, 0, dout), select(skipped[..., -1], 0, dstate)))
        dstate = None if dstate is None else select(skipped[..., 0], jnp.nan, dstate)
        skipped = select(segments.is_token(skipped.shape[-1]), skipped, False)
        return *(select(skipped, jnp.nan, x) for x in gradients), dstate, None, None


def _check(tokens: Arrays, state: jax.Array | None, segments: Segments) -> None:
    op, (q, k, v, g, beta) = GatedDeltaRule.name, tokens
    if q.ndim < 3 or k.shape != q.shape or v.shape[:-2] != q.shape[:-2]:
        raise ValueError(
            f"{op}: q and k must be [batch, seq, key_heads, dk], and v [batch, seq, heads, dv]; "
            f"got q {q.shape}, k {k.shape} and v {v.shape}."
        )
    if k.shape[-2] == 0 or v.shape[-2] % k.shape[-2]:
        raise ValueError(
            f"{op}: v's number of heads must be a multiple of k's, as [batch, seq, heads, dim]; "
            f"got k {k.shape} and v {v.shape}."
        )
    reason, shape = f"k is {k.shape} and v {v.shape}", (*v.shape[:-3], v.shape[-2], k.shape[-1], v.shape[-1])
    check_shapes(op, reason, g=(g, v.shape[:-1]), beta=(beta, v.shape[:-1]), initial_state=(state, shape))
    segments.check(op, reason, v.shape[:-2])


@functools.partial(jax.jit, static_argnums=(3, 4))
def _gated_delta_rule(
    tokens: Arrays, state: jax.Array | None, segments: Segments, scale: float | None, normalize_qk: bool
) -> Arrays:
    _check(tokens, state, segments)
    q, k, v, g, beta = tokens
    dtype = float_dtype(GatedDeltaRule.name, q=q, k=k, v=v)
    wide = wide_dtype(GatedDeltaRule.name, q=q, k=k, v=v, g=g, beta=beta, initial_state=state)
    if k.shape[-2] % pieces(jax.typeof(v), -2):  # The devices outnumber the key heads, so each needs a copy.
        q, k = (jnp.repeat(x, v.shape[-2] // x.shape[-2], -2) for x in (q, k))
    kind = PackedDeltaRule if segments.segment_ids is not None and q.shape[-3] > 1 else GatedDeltaRule
    op = kind(max(k.shape[-1], 1) ** -0.5 if scale is None else scale, normalize_qk)
    rest = (None if x is None else x.astype(wide) for x in (g, beta, state))
    return apply(op, *(x.astype(dtype) for x in (q, k, v)), *rest, *segments)


def gated_delta_rule(
    q: Float[Array, "*batch seq key_heads dk"],
    k: Float[Array, "*batch seq key_heads dk"],
    v: Float[Array, "*batch seq heads dv"],
    g: Float[Array, "*batch seq heads"],
    beta: Float[Array, "*batch seq heads"],
    *,
    scale: float | None = None,
    initial_state: Float[Array, "*batch heads dk dv"] | None = None,
    segment_ids: Integer[Array, "*batch seq"] | None = None,
    lengths: Integer[Array, "*batch"] | None = None,
    normalize_qk: bool = False,
) -> tuple[Float[Array, "*batch seq heads dv"], Float[Array, "*batch heads dk dv"]]:
    """Each token's `out` and the last `S`: `S ← exp(g) S;  S ← S + beta k (v − Sᵀk)ᵀ;  out = scale Sᵀq`.

    Head `h` reads key head `h // (heads // key_heads)`. The output has the dtype that `q`, `k` and `v`
    promote to, and the state at least float32. One token is a decoding step, which updates a donated state
    in place. The recurrence is stable for `g ≤ 0`, which may be −∞, and `0 ≤ beta · |k|² ≤ 2`.

    A value replaces the one that its key had before:

    >>> k, v = jnp.ones((2, 1, 1)), jnp.array([3.0, 5.0]).reshape(2, 1, 1)
    >>> out, state = gated_delta_rule(k, k, v, jnp.zeros((2, 1)), jnp.ones((2, 1)))
    >>> out.ravel().tolist(), state.item()
    ([3.0, 5.0], 5.0)

    Args:
      scale: by default `1 / sqrt(dk)`.
      initial_state: that of a row's first document, by default 0.
      segment_ids: the state restarts from 0 wherever the id changes. A NaN stays in its own document.
      lengths: how many tokens of each row are valid, from the first. The rest give 0 and leave the state.
      normalize_qk: first divides `q` and `k` by `sqrt(sum(x²) + 1e-6)`, as Qwen3.5 does.
    """
    scale = None if scale is None else constant("scale", scale, "Multiply the output by it instead.")
    segments = Segments(*(None if x is None else jnp.asarray(x) for x in (segment_ids, lengths)))
    out, state = _gated_delta_rule((q, k, v, g, beta), initial_state, segments, scale, normalize_qk)
    return out, state
