"""The ops under `linear_cross_entropy`, which compute a head's logits for one chunk of tokens at a time.

A loss needs two scores of each token: `target_logit`, the logit of its label, and `relative_lse`, the log of
`Σ exp(logit − target_logit)` over the other classes. The cross-entropy is `softplus(relative_lse)`, which has
no cancellation however confident the model is. A label outside the table has a `target_logit` of 0, so that
the scores of a vocabulary that is split over devices can be combined.
"""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.hijax import ShapedArray

from pallas_kernels.cross_entropy.head import Fp8Head, FusedHead, Head, LossVjp
from pallas_kernels.formulas.dtypes import accumulation_dtype
from pallas_kernels.target import Target
from xtrain_jax.dispatch import precision as precisions
from xtrain_jax.dispatch.checks import as_matrix
from xtrain_jax.dispatch.op import Args, Arrays, Op, ShardingRule, describe, unsplit
from xtrain_jax.dispatch.primitive import apply
from xtrain_jax.dispatch.rowwise import broadcast_unmapped
from xtrain_jax.ops.cross_entropy.reference import Fp8LogitsHead, HeadOptions, LogitsHead
from xtrain_jax.ops.layers import fp8
from xtrain_jax.ops.matmul import Matmul
from xtrain_jax.weights.fp8 import is_rounded, without_codes


def token_losses(relative_lse: jax.Array, target_logit: jax.Array, z_loss: float) -> jax.Array:
    losses = jax.nn.softplus(relative_lse)
    return losses + z_loss * jnp.square(target_logit + losses) if z_loss else losses


def _saved(gradient: jax.Array, like: jax.Array) -> jax.Array:
    """A gradient may yet be multiplied by a loss scale, before which float16 would flush it to zero."""
    return gradient.astype(jnp.float32 if like.dtype == jnp.float16 else like.dtype)


@dataclasses.dataclass(frozen=True)
class _Chunked(Op):
    """An op of `x`, the table, the labels, and any further arrays with a number for each token."""

    options: HeadOptions

    def _run(self, head: Head, scan: Callable[..., Any], *args: jax.Array) -> Arrays:
        """By default the scores. `scan(step, carry)` scans chunks of all the arguments but the table."""
        return scan(lambda _, x, labels, *given: (None, head.scores(x, labels)), None)[1]

    def _chunks(self, head: Head, x: jax.Array) -> tuple[int, int]:
        """The number of chunks and the tokens in each. XLA copies the logits unless 16 divides those."""
        tokens = math.prod(x.shape[:-1])
        limit = self.options.chunk_tokens or pl.cdiv(head.chunk_tokens(tokens), 16) * 16
        count = max(pl.cdiv(tokens, limit), 1)
        return count, tokens if count == 1 else min(pl.cdiv(tokens, 16 * count) * 16, limit)

    def _in_chunks(self, head: Head, wrap: Callable[..., Any], *args: jax.Array) -> Arrays:
        x, _, *per_token = args
        lead, tokens = x.shape[:-1], math.prod(x.shape[:-1])
        count, rows = self._chunks(head, x)

        # Chunks interleave, so that on a mesh with Auto axes each device has its share of every one.
        def cut(y: jax.Array) -> jax.Array:
            y = jnp.pad(y, [(0, rows * count - tokens)] + [(0, 0)] * (y.ndim - 1))
            return y.reshape(rows, count, *y.shape[1:]).swapaxes(0, 1)

        def join(y: jax.Array) -> jax.Array:
            return lax.collapse(y.swapaxes(0, 1), 0, 2)[:tokens].reshape(lead + y.shape[2:])

        def scan(step: Callable[..., Any], carry: Any) -> Any:
            chunks = [cut(y) for y in (as_matrix(x), *map(jnp.ravel, per_token))]
            carry, results = lax.scan(wrap(lambda carry, chunk: step(carry, *chunk)), carry, chunks)
            return carry, jax.tree.map(join, results)

        return self._run(head, scan, *args)

    def reference(self, x: jax.Array, table: Any, *per_token: jax.Array) -> Arrays:
        recomputed = functools.partial(jax.checkpoint, prevent_cse=False)  # for second derivatives
        table = without_codes(table)
        head = (Fp8LogitsHead if self.options.fp8 else LogitsHead)(table, self.options, Matmul.reference)
        return self._in_chunks(head, recomputed, x, table, *per_token)

    def kernel(self, x: jax.Array, table: Any, *per_token: jax.Array) -> Arrays:
        values, transposed = without_codes(table), self.options.transposed
        if not x.dtype == table.dtype == jnp.bfloat16:
            head = LogitsHead(values, self.options, Matmul.kernel)
        elif self.options.fp8:
            head = Fp8Head.of(values, transposed, table.codes if is_rounded(table) else None)
        else:
            head = FusedHead.of(values, transposed)
        return self._in_chunks(head, lambda step: step, x, values, *per_token)

    def unsupported_reason(self, target: Target, x: ShapedArray, table: Any, *_: ShapedArray) -> str | None:
        if self.options.fp8:
            suits = x.dtype == table.dtype == jnp.bfloat16
            return fp8.unsupported_reason(target, x) if suits else "in fp8 it takes bfloat16"
        return precisions.unsupported_reason(self.options.precision, target)

    def slower_reason(self, x: ShapedArray, table: Any, *_: ShapedArray) -> str | None:
        """As for the GEMM that gives the logits."""
        rows, dtype = (
            ShapedArray((math.prod(x.shape[:-1]), x.shape[-1]), x.dtype),
            accumulation_dtype(x.dtype),
        )
        matmul = Matmul((False, not self.options.transposed), self.options.precision, dtype)
        return matmul.slower_reason(rows, without_codes(table))

    def sharding_rule(self, x: ShapedArray, table: ShapedArray, *per_token: ShapedArray) -> ShardingRule:
        tokens = tuple(range(x.ndim - 1))
        return ShardingRule([(*tokens, None), *unsplit(table), *[tokens] * len(per_token)], [tokens, tokens])

    def describe(self, *avals: Any) -> str:
        operands = " @ ".join(describe(x) for x in avals[:2])
        return operands + "ᵀ" * (not self.options.transposed) + " in fp8" * self.options.fp8


def _weighted_sum(losses: jax.Array, weights: jax.Array) -> jax.Array:
    return (losses.astype(weights.dtype) * weights).sum(keepdims=True)


@dataclasses.dataclass(frozen=True)
class Scores(_Chunked):
    """Each token's `relative_lse` and `target_logit`, from one GEMM. The backward pass takes three more."""

    name = "linear_cross_entropy"
    own_backward = True  # JAX's would sum the chunks' table gradients in the table's dtype.

    def bwd(self, args: Args, residuals: Args, cotangents: Args, wanted: Sequence[bool]) -> Sequence[Any]:
        op = _ScoresBackward(self.options, (wanted[0], wanted[1]))
        *_, dx, d_table = apply(op, *args, residuals[0], *cotangents)
        return dx.astype(args[0].dtype), d_table.astype(args[1].dtype), None

    def batch(self, args: Args, mapped: Sequence[bool]) -> Arrays | None:
        return None if mapped[1] else apply(self, *broadcast_unmapped(args, mapped, shared=[1]))


@dataclasses.dataclass(frozen=True)
class Total(_Chunked):
    """`Σ weights · token_losses` over one device's tokens, whose axes stay. `weights` is argument four.

    Its cotangent is a single number. So under differentiation the forward pass makes the gradients from each
    chunk's logits while it has them, for three GEMMs in all, and the backward pass only scales them.
    """

    name = "linear_cross_entropy"
    own_backward = True
    z_loss: float

    def _run(self, head: Head, scan: Callable[..., Any], *args: jax.Array) -> Arrays:
        return (_weighted_sum(token_losses(*super()._run(head, scan), z_loss=self.z_loss), args[3]),)

    def sharding_rule(self, *avals: ShapedArray) -> ShardingRule:
        inputs, outputs = super().sharding_rule(*avals)
        return ShardingRule(inputs, outputs[:1])

    def fwd(self, args: Args, perturbed: Sequence[bool]) -> tuple[Args, Args]:
        found = apply(_TotalWithGradients(self.options, (perturbed[0], perturbed[1]), self.z_loss), *args)
        return found[:1], found[1:]

    def bwd(self, args: Args, residuals: Args, cotangents: Args, wanted: Sequence[bool]) -> Sequence[Any]:
        (losses, dx, d_table), scale = residuals, cotangents[0].squeeze()

        def scaled(gradient: jax.Array, like: jax.Array) -> jax.Array:
            return (gradient.astype(scale.dtype) * scale).astype(like.dtype)  # XLA drops a constant 1.

        return scaled(dx, args[0]), scaled(d_table, args[1]), None, scaled(losses, args[3])

    def batch(self, args: Args, mapped: Sequence[bool]) -> Arrays | None:
        """Each slice has its own cotangent. A fourth GEMM costs less than a table gradient for each."""
        if mapped[1]:
            return None
        *scored, weights = broadcast_unmapped(args, mapped, shared=[1])
        losses = token_losses(*apply(Scores(self.options), *scored), z_loss=self.z_loss)
        return (jax.vmap(_weighted_sum)(losses, weights),)


@dataclasses.dataclass(frozen=True)
class _ChunkedGradients(_Chunked):
    """The two scores, and the gradients of `x` and the table. One that is not `wanted` is empty."""

    wanted: tuple[bool, bool]

    @abc.abstractmethod
    def _loss_vjp(self, *given: jax.Array) -> tuple[LossVjp, jax.Array | None]:
        """From a chunk of the further arguments, its `LossVjp`, and its `relative_lse` if that is known."""

    def _run(self, head: Head, scan: Callable[..., Any], *args: jax.Array) -> Arrays:
        def step(acc: Any, x: jax.Array, labels: jax.Array, *given: jax.Array) -> tuple[Any, Any]:
            loss_vjp, relative_lse = self._loss_vjp(*given)
            scores, dx, acc = head.gradients(
                x, labels, loss_vjp, acc, wants_x=self.wanted[0], known_lse=relative_lse
            )
            return acc, (scores, None if dx is None else _saved(dx, x))

        empty = args[0].ravel()[:0]
        if not any(self.wanted):
            return *super()._run(head, scan), empty, empty
        acc, (scores, dx) = scan(step, head.start(self._chunks(head, args[0])[0]) if self.wanted[1] else None)
        d_table = empty if acc is None else _saved(head.finish(acc), args[1])
        return *scores, empty if dx is None else dx, d_table

    def sharding_rule(self, *avals: ShapedArray) -> ShardingRule:
        inputs, scores = super().sharding_rule(*avals)
        return ShardingRule(inputs, [*scores, *(inputs[i] if self.wanted[i] else (None,) for i in range(2))])


@dataclasses.dataclass(frozen=True)
class _ScoresBackward(_ChunkedGradients):
    """Its further arguments are `relative_lse` and the cotangents of both scores."""

    name = "linear_cross_entropy backward"

    def _loss_vjp(self, relative_lse: jax.Array, *cotangents: jax.Array) -> tuple[LossVjp, jax.Array]:
        return lambda *_: cotangents, relative_lse


@dataclasses.dataclass(frozen=True)
class _TotalWithGradients(_ChunkedGradients):
    """`Total`, each token's loss, and the two gradients."""

    name = "linear_cross_entropy with gradients"
    z_loss: float

    def _loss_vjp(self, weights: jax.Array) -> tuple[LossVjp, None]:
        def loss_vjp(*scores: jax.Array) -> Arrays:
            losses, pull_back = jax.vjp(functools.partial(token_losses, z_loss=self.z_loss), *scores)
            return pull_back(weights.astype(losses.dtype))

        return loss_vjp, None

    def _run(self, head: Head, scan: Callable[..., Any], *args: jax.Array) -> Arrays:
        relative_lse, target_logit, *gradients = super()._run(head, scan, *args)
        losses = token_losses(relative_lse, target_logit, self.z_loss)
        return _weighted_sum(losses, args[3]), losses, *gradients
