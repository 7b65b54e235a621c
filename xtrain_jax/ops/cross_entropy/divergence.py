"""The ops under `linear_kl_divergence`, which compute two heads' logits for one chunk of tokens at a time.

A token's scores are its divergence and each head's log-sum-exp, from which the parts of a split vocabulary
can be combined.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.hijax import ShapedArray

from pallas_kernels.cross_entropy.divergence import FusedDivergence
from pallas_kernels.cross_entropy.head import FusedHead, Wanted
from pallas_kernels.target import Target
from xtrain_jax.dispatch import precision as precisions
from xtrain_jax.dispatch.op import Args, Arrays, Op, ShardingRule, unsplit
from xtrain_jax.dispatch.primitive import apply
from xtrain_jax.dispatch.rowwise import broadcast_unmapped
from xtrain_jax.dispatch.sharding import on_shards
from xtrain_jax.ops.cross_entropy.chunks import TokenChunks, saved, scaled
from xtrain_jax.ops.cross_entropy.losses import splits_vocabulary
from xtrain_jax.ops.cross_entropy.reference import HeadOptions, LogitsHead
from xtrain_jax.ops.matmul import Matmul

type Pair[T] = tuple[T, T]  # the student's, and the teacher's


@dataclasses.dataclass(frozen=True)
class _LogitsDivergence:
    """The plain-JAX form of `FusedDivergence`, which also has the teacher's gradients."""

    heads: Sequence[LogitsHead]

    def chunk_tokens(self, tokens: int) -> int:
        return self.heads[0].chunk_tokens(tokens) // len(self.heads)

    def _scores_and_vjps(self, xs: Arrays) -> tuple[Arrays, Pair[Callable[..., Any]]]:
        """Each function takes the scores' cotangents to that of a head's logits before the cap."""
        logits = [head.logits(x) for head, x in zip(self.heads, xs, strict=True)]
        lses = [jax.nn.logsumexp(z, 1) for z in logits]
        log_q, log_p = (z - lse[:, None] for z, lse in zip(logits, lses, strict=True))
        p, log_ratio = jnp.exp(log_p), log_p - log_q
        kl = (p * log_ratio).sum(1)

        def of_student(d_kl: jax.Array, d_lse: jax.Array, _: jax.Array) -> jax.Array:
            d_logits = (d_kl + d_lse)[:, None] * jnp.exp(log_q) - d_kl[:, None] * p
            return self.heads[0].options.transform.through_cap(d_logits, logits[0])

        def of_teacher(d_kl: jax.Array, _: jax.Array, d_lse: jax.Array) -> jax.Array:
            d_logits = p * (d_kl[:, None] * log_ratio + (d_lse - d_kl * kl)[:, None])
            return self.heads[1].options.transform.through_cap(d_logits, logits[1])

        return (kl, *lses), (of_student, of_teacher)

    def scores(self, xs: Arrays) -> Arrays:
        return self._scores_and_vjps(xs)[0]

    def gradients(
        self, xs: Arrays, cotangents: Arrays, accs: Sequence[Any], wanted: Sequence[Wanted]
    ) -> tuple[Arrays, Sequence[Any], Sequence[Any]]:
        scores, vjps = self._scores_and_vjps(xs)
        gains = 1.0, 1 + scores[0]  # `p · |log(p / q) − kl|` is at most `1 + kl`.
        each = zip(self.heads, xs, vjps, accs, wanted, gains, strict=True)
        found = [head.pulled_back(x, None, vjp, cotangents, *rest) for head, x, vjp, *rest in each]
        return scores, [dx for dx, _, _ in found], [acc for _, acc, _ in found]


type _Heads = _LogitsDivergence | FusedDivergence


@dataclasses.dataclass(frozen=True)
class _TwoHeads(Op):
    """An op of `x`, the table, the teacher's two, and any further arrays with a number for each token."""

    options: Pair[HeadOptions]
    name = "linear_kl_divergence"

    @property
    def _wants_teacher(self) -> bool:
        return False

    def _run(self, pair: _Heads, chunks: TokenChunks, args: Args) -> Arrays:
        """By default the scores."""
        return chunks.scan(lambda _, *xs: (None, pair.scores(xs)), None, args[:4:2])[1]

    def _in_chunks(self, pair: _Heads, args: Args, *, is_reference: bool) -> Arrays:
        chunks = TokenChunks.of(args[0], self.options[0].chunk_tokens, pair.chunk_tokens, is_reference)
        return self._run(pair, chunks, args)

    def _with_logits(self, args: Args, multiply: Callable[..., Arrays]) -> _LogitsDivergence:
        each = zip(args[1:4:2], self.options, strict=True)
        return _LogitsDivergence([LogitsHead(table, None, own, multiply) for table, own in each])

    def reference(self, *args: jax.Array) -> Arrays:
        return self._in_chunks(self._with_logits(args, Matmul.reference), args, is_reference=True)

    def kernel(self, *args: jax.Array) -> Arrays:
        if self._wants_teacher or any(x.dtype != jnp.bfloat16 for x in args[:4]):
            return self._in_chunks(self._with_logits(args, Matmul.kernel), args, is_reference=False)
        each = zip(args[1:4:2], self.options, strict=True)
        heads = [FusedHead.of(table, None, own.transform, own.transposed) for table, own in each]
        return self._in_chunks(FusedDivergence(heads), args, is_reference=False)

    def unsupported_reason(self, target: Target, *avals: ShapedArray) -> str | None:
        return precisions.unsupported_reason(self.options[0].precision, target)

    def slower_reason(self, *avals: ShapedArray) -> str | None:
        return self.options[0].slower_reason(*avals[:2]) or self.options[1].slower_reason(*avals[2:4])

    def sharding_rule(self, *avals: ShapedArray) -> ShardingRule:
        tokens = tuple(range(avals[0].ndim - 1))
        head = [(*tokens, None), *unsplit(avals[1])]
        return ShardingRule([*head, *head, *[tokens] * len(avals[4:])], [tokens] * 3)

    def _mapped_scores(self, args: Args, mapped: Sequence[bool]) -> Arrays | None:
        """The scores with the mapped axis among the tokens', unless a table is mapped."""
        if mapped[1] or mapped[3]:
            return None
        return apply(_Divergences(self.options), *broadcast_unmapped(args, mapped, shared=[1, 3])[:4])


@dataclasses.dataclass(frozen=True)
class _DivergenceGradients(_TwoHeads):
    """The scores, and given their cotangents the four gradients. One that is not `wanted` is empty."""

    wanted: tuple[bool, ...]
    name = "linear_kl_divergence with gradients"

    @property
    def _wants_teacher(self) -> bool:
        return any(self.wanted[2:])

    def _run(self, pair: _Heads, chunks: TokenChunks, args: Args) -> Arrays:
        wanted = [Wanted(*self.wanted[i : i + 2], bias=False) for i in (0, 2)]

        def step(accs: Sequence[Any], xs: Arrays, cotangents: Arrays) -> tuple[Sequence[Any], Any]:
            scores, dxs, accs = pair.gradients(xs, cotangents, accs, wanted)
            return accs, (
                scores,
                [None if dx is None else saved(dx, x) for dx, x in zip(dxs, xs, strict=True)],
            )

        accs = [
            head.start(chunks.count) if x.table else None for head, x in zip(pair.heads, wanted, strict=True)
        ]
        accs, (scores, dxs) = chunks.scan(step, accs, (args[:4:2], args[4:]))
        empty, gradients = args[0].ravel()[:0], []
        for head, table, dx, acc in zip(pair.heads, args[1:4:2], dxs, accs, strict=True):
            gradients += empty if dx is None else dx, empty if acc is None else saved(head.finish(acc), table)
        return *scores, *gradients

    def sharding_rule(self, *avals: ShapedArray) -> ShardingRule:
        inputs, scores = super().sharding_rule(*avals)
        return ShardingRule(inputs, [*scores, *(inputs[i] if self.wanted[i] else (None,) for i in range(4))])


@dataclasses.dataclass(frozen=True)
class _Divergences(_TwoHeads):
    """Each token's scores. The backward pass computes both heads' logits again."""

    own_backward = True  # JAX's would sum the chunks' table gradients in the table's dtype.

    def bwd(self, args: Args, residuals: Args, cotangents: Args, wanted: Sequence[bool]) -> Sequence[Any]:
        gradients = apply(_DivergenceGradients(self.options, tuple(wanted)), *args, *cotangents)[3:]
        return [g.astype(x.dtype) if w else None for g, x, w in zip(gradients, args, wanted, strict=True)]

    def batch(self, args: Args, mapped: Sequence[bool]) -> Arrays | None:
        return self._mapped_scores(args, mapped)


def _total(kl: jax.Array, weights: jax.Array) -> jax.Array:
    return (kl * weights).sum(keepdims=True)


@dataclasses.dataclass(frozen=True)
class _TotalDivergence(_TwoHeads):
    """The weighted sum over one device's tokens. As in `Total`, the forward pass makes the gradients."""

    own_backward = True

    def _run(self, pair: _Heads, chunks: TokenChunks, args: Args) -> Arrays:
        return (_total(super()._run(pair, chunks, args)[0], args[4]),)

    def sharding_rule(self, *avals: ShapedArray) -> ShardingRule:
        inputs, outputs = super().sharding_rule(*avals)
        return ShardingRule(inputs, outputs[:1])

    def fwd(self, args: Args, perturbed: Sequence[bool]) -> tuple[Args, Args]:
        op, zeros = _DivergenceGradients(self.options, tuple(perturbed[:4])), jnp.zeros_like(args[4])
        kl, _, _, *gradients = apply(op, *args, zeros, zeros)
        return (_total(kl, args[4]),), (*gradients, kl)

    def bwd(self, args: Args, residuals: Args, cotangents: Args, wanted: Sequence[bool]) -> Sequence[Any]:
        scale = cotangents[0].squeeze()
        return [scaled(g, scale, x) if w else None for g, x, w in zip(residuals, args, wanted, strict=True)]

    def batch(self, args: Args, mapped: Sequence[bool]) -> Arrays | None:
        scores = self._mapped_scores(args, mapped)
        return scores and (jax.vmap(_total, (0, 0 if mapped[4] else None))(scores[0], args[4]),)


def _over_split_vocabulary(options: Pair[HeadOptions], args: Arrays) -> jax.Array:
    """The chain rule: the divergence within each device's classes, plus that of the devices' shares."""

    def on_one_device(*shards: jax.Array) -> Arrays:
        return tuple(y[..., None] for y in apply(_Divergences(options), *shards))

    tokens = tuple(range(args[0].ndim - 1))
    inputs = [axes for own in options for axes in ((*tokens, None), own.table_axes("vocab", None))]
    within, *lses = on_shards(on_one_device, lambda: ShardingRule(inputs, [(*tokens, "vocab")] * 3), args)
    log_q, log_p = map(functools.partial(jax.nn.log_softmax, axis=-1), lses)
    return (jnp.exp(log_p) * (within + log_p - log_q)).sum(-1)


def divergences(options: Pair[HeadOptions], summed: bool, args: Arrays, weights: jax.Array) -> jax.Array:
    """Each token's weighted divergence, or if `summed` their total."""
    if splits_vocabulary(options[0], *args[:2]):
        weighted = weights * _over_split_vocabulary(options, args)
    elif summed:
        (weighted,) = apply(_TotalDivergence(options), *args, weights)
    else:
        weighted = weights * apply(_Divergences(options), *args)[0]
    return weighted.sum() if summed else weighted
