"""The ops under `linear_cross_entropy`, which compute a head's logits for one chunk of tokens at a time."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.hijax import ShapedArray

from pallas_kernels import target as targets
from pallas_kernels.cross_entropy.cublas_head import CublasHead
from pallas_kernels.cross_entropy.head import Fp8Head, FusedHead, Head, LossVjp, Wanted
from pallas_kernels.target import Target
from xtrain_jax.dispatch import precision as precisions
from xtrain_jax.dispatch.checks import too_old
from xtrain_jax.dispatch.op import Args, Arrays, Op, ShardingRule, describe, unsplit
from xtrain_jax.dispatch.primitive import apply
from xtrain_jax.dispatch.rowwise import broadcast_unmapped
from xtrain_jax.ops.cross_entropy.chunks import TokenChunks, saved, scaled
from xtrain_jax.ops.cross_entropy.reference import Fp8LogitsHead, HeadOptions, LogitsHead
from xtrain_jax.ops.cross_entropy.terms import terms, token_losses
from xtrain_jax.ops.layers import fp8
from xtrain_jax.ops.matmul import Matmul
from xtrain_jax.weights.fp8 import is_rounded, without_codes


@dataclasses.dataclass(frozen=True)
class _Chunked(Op):
    """An op of `x`, the table, a bias or None, the labels, and any further arrays of the labels' shape."""

    options: HeadOptions

    def _run(self, head: Head, chunks: TokenChunks, *args: Any) -> Arrays:
        """By default the scores."""
        return chunks.scan(lambda _, x, labels: (None, head.scores(x, labels)), None, (args[0], args[3]))[1]

    def _in_chunks(self, head: Head, *args: Any, is_reference: bool) -> Arrays:
        chunks = TokenChunks.of(args[0], self.options.chunk_tokens, head.chunk_tokens, is_reference)
        return self._run(head, chunks, *args)

    def reference(self, x: jax.Array, table: Any, bias: jax.Array | None, *per_token: Any) -> Arrays:
        table, kind = without_codes(table), Fp8LogitsHead if self.options.fp8 else LogitsHead
        head = kind(table, bias, self.options, Matmul.reference)
        return self._in_chunks(head, x, table, bias, *per_token, is_reference=True)

    def _stores_exponentials(self, x: Any, table: Any) -> bool:
        return x.dtype == table.dtype == jnp.bfloat16 and not self.options.with_mean

    def kernel(self, x: jax.Array, table: Any, bias: jax.Array | None, *per_token: Any) -> Arrays:
        values, options = without_codes(table), self.options
        fused = values, bias, options.transform, options.transposed
        if not self._stores_exponentials(x, table):
            head = LogitsHead(values, bias, options, Matmul.kernel)
        elif options.fp8:
            head = Fp8Head.of(*fused, table.codes if is_rounded(table) else None)
        else:
            head = (FusedHead if targets.current().is_hopper else CublasHead).of(*fused)
        return self._in_chunks(head, x, values, bias, *per_token, is_reference=False)

    def unsupported_reason(self, target: Target, x: ShapedArray, table: Any, *_: Any) -> str | None:
        if not (self.options.fp8 or target.is_hopper) and self._stores_exponentials(x, table):
            return too_old(target)
        if not self.options.fp8:
            return precisions.unsupported_reason(self.options.precision, target)
        if self.options.with_mean:
            return "in fp8 it takes label smoothing or a soft cap, but not both"
        suits = x.dtype == table.dtype == jnp.bfloat16
        return fp8.unsupported_reason(target, x) if suits else "in fp8 it takes bfloat16"

    def slower_reason(self, x: ShapedArray, table: Any, *_: Any) -> str | None:
        return self.options.slower_reason(x, without_codes(table))

    def sharding_rule(self, x: ShapedArray, table: Any, bias: Any, *per_token: Any) -> ShardingRule:
        tokens = tuple(range(x.ndim - 1))
        inputs = [(*tokens, None), *unsplit((table, bias)), *[tokens] * len(jax.tree.leaves(per_token))]
        return ShardingRule(inputs, [tokens] * (2 + self.options.with_mean))

    def describe(self, *avals: Any) -> str:
        operands = " @ ".join(describe(x) for x in avals[:2])
        return operands + "ᵀ" * (not self.options.transposed) + " in fp8" * self.options.fp8


def _total(scores: Arrays, coefficients: Args) -> jax.Array:
    return token_losses(scores, coefficients).sum(keepdims=True)


def _as_more_tokens(args: Args, mapped: Sequence[bool]) -> Args | None:
    """For `batch`: the arguments with the mapped axis among the tokens', unless the head is mapped too."""
    return None if mapped[1] or mapped[2] else broadcast_unmapped(args, mapped, shared=[1, 2])


@dataclasses.dataclass(frozen=True)
class TokenScores(_Chunked):
    """Each token's scores, from one GEMM. The backward pass takes three more."""

    name = "linear_cross_entropy"
    own_backward = True  # JAX's would sum the chunks' table gradients in the table's dtype.

    def bwd(self, args: Args, residuals: Args, cotangents: Args, wanted: Sequence[bool]) -> Sequence[Any]:
        op = _ScoresBackward(self.options, Wanted(*wanted[:3]))
        gradients = apply(op, *args, residuals[0], *cotangents)[-3:]
        return *(
            g.astype(x.dtype) if w else None for g, x, w in zip(gradients, args, wanted, strict=False)
        ), None

    def batch(self, args: Args, mapped: Sequence[bool]) -> Arrays | None:
        merged = _as_more_tokens(args, mapped)
        return merged and apply(self, *merged)


class WholeTokenScores(TokenScores):
    """For a table that has every label. If the head is frozen, the two passes take two GEMMs, and not three.

    A token's gradient is then a multiple of a vector that the forward pass can make while it has the logits.
    """

    def fwd(self, args: Args, perturbed: Sequence[bool]) -> tuple[Args, Args] | None:
        if perturbed[1] or perturbed[2] or self.options.with_mean or self.options.fp8:
            return None
        *scores, lse_grads, _, _ = apply(
            _ScoresWithLseGradients(self.options, Wanted(True, False, False)), *args
        )
        return tuple(scores), (scores[1], lse_grads)

    def bwd(self, args: Args, residuals: Args, cotangents: Args, wanted: Sequence[bool]) -> Sequence[Any]:
        if residuals[1].ndim < args[0].ndim:  # `fwd` gave None, so the residuals are the scores.
            return super().bwd(args, residuals, cotangents, wanted)
        (x, table, _, labels), (target_logit, lse_grads), (d_lse, d_target) = args, residuals, cotangents
        transform, axis = self.options.transform, int(self.options.transposed)
        d_product = transform.scaled(transform.through_cap(d_target, target_logit))
        rows = jnp.take(table, labels, axis, mode="clip")
        rows = jnp.moveaxis(rows, 0, -1) if axis else rows
        dx = d_lse[..., None] * lse_grads.astype(d_lse.dtype)
        dx += d_product[..., None] * rows.astype(d_lse.dtype)
        return dx.astype(x.dtype), None, None, None


@dataclasses.dataclass(frozen=True)
class Total(_Chunked):
    """`Σ token_losses` over one device's tokens, whose axes stay. The `LossCoefficients` follow the labels.

    Its cotangent is a single number. So under differentiation the forward pass makes the gradients from each
    chunk's logits while it has them, for three GEMMs in all, and the backward pass only scales them.
    """

    name = "linear_cross_entropy"
    own_backward = True

    def _run(self, head: Head, chunks: TokenChunks, *args: Any) -> Arrays:
        return (_total(super()._run(head, chunks, *args), args[4:]),)

    def sharding_rule(self, *avals: Any) -> ShardingRule:
        inputs, outputs = super().sharding_rule(*avals)
        return ShardingRule(inputs, outputs[:1])

    def fwd(self, args: Args, perturbed: Sequence[bool]) -> tuple[Args, Args]:
        found = apply(_TotalWithGradients(self.options, Wanted(*perturbed[:3])), *args)
        return found[:1], found[1:]

    def bwd(self, args: Args, residuals: Args, cotangents: Args, wanted: Sequence[bool]) -> Sequence[Any]:
        (*scores, dx, d_table, d_bias), scale = residuals, cotangents[0].squeeze()
        gradients: Args = dx, d_table, d_bias, None, *terms(scores)
        return [scaled(g, scale, x) if w else None for g, x, w in zip(gradients, args, wanted, strict=True)]

    def batch(self, args: Args, mapped: Sequence[bool]) -> Arrays | None:
        """Each slice has its own cotangent. A fourth GEMM costs less than a table gradient for each."""
        merged = _as_more_tokens(args, mapped)
        return merged and (jax.vmap(_total)(apply(TokenScores(self.options), *merged[:4]), merged[4:]),)


@dataclasses.dataclass(frozen=True)
class _ChunkedGradients(_Chunked):
    """The scores, and the gradients of `x`, the table and the bias. One that is not `wanted` is empty."""

    wanted: Wanted

    @abc.abstractmethod
    def _loss_vjp(self, *given: Any) -> tuple[LossVjp, jax.Array | None]:
        """From a chunk of the further arguments, its `LossVjp`, and its `relative_lse` if that is known."""

    def _run(self, head: Head, chunks: TokenChunks, *args: Any) -> Arrays:
        def step(totals: Any, x: jax.Array, labels: jax.Array, *given: Any) -> tuple[Any, Any]:
            loss_vjp, relative_lse = self._loss_vjp(*given)
            scores, dx, acc, d_bias = head.gradients(
                x, labels, loss_vjp, totals[0], self.wanted, relative_lse
            )
            d_bias = None if d_bias is None else totals[1] + d_bias
            return (acc, d_bias), (scores, None if dx is None else saved(dx, x))

        x, table, bias = args[:3]
        empty = x.ravel()[:0]
        if not any(self.wanted):
            return *super()._run(head, chunks, *args), empty, empty, empty
        acc = head.start(chunks.count) if self.wanted.table else None
        totals = acc, jnp.zeros_like(bias) if self.wanted.bias else None
        (acc, d_bias), (scores, dx) = chunks.scan(step, totals, (x, *args[3:]))
        d_table = None if acc is None else saved(head.finish(acc), table)
        return *scores, *(empty if gradient is None else gradient for gradient in (dx, d_table, d_bias))

    def sharding_rule(self, *avals: Any) -> ShardingRule:
        inputs, scores = super().sharding_rule(*avals)
        gradients = [inputs[i] if self.wanted[i] else (None,) for i in range(2)]
        return ShardingRule(inputs, [*scores, *gradients, (None,)])


@dataclasses.dataclass(frozen=True)
class _ScoresBackward(_ChunkedGradients):
    """Its further arguments are `relative_lse` and the cotangents of the scores."""

    name = "linear_cross_entropy backward"

    def _loss_vjp(self, relative_lse: jax.Array, *cotangents: jax.Array) -> tuple[LossVjp, jax.Array]:
        # A row that pads a chunk has no true `relative_lse`. Under a huge one, its exponentials are all 0.
        return lambda _: cotangents, jnp.where(cotangents[0] == 0, 1e35, relative_lse)


@dataclasses.dataclass(frozen=True)
class _ScoresWithLseGradients(_ChunkedGradients):
    """The scores, and the gradient of each token's `relative_lse`."""

    name = "linear_cross_entropy with gradients"

    def _loss_vjp(self, *_: Any) -> tuple[LossVjp, None]:
        # A token whose label is so far ahead has no gradient to speak of, and computing it would overflow.
        return lambda scores: ((scores[0] > -60).astype(scores[0].dtype), jnp.zeros_like(scores[1])), None


@dataclasses.dataclass(frozen=True)
class _TotalWithGradients(_ChunkedGradients):
    """`Total`, the scores and the gradients."""

    name = "linear_cross_entropy with gradients"

    def _loss_vjp(self, *coefficients: jax.Array | None) -> tuple[LossVjp, None]:
        return jax.grad(lambda scores: token_losses(scores, coefficients).sum()), None

    def _run(self, head: Head, chunks: TokenChunks, *args: Any) -> Arrays:
        results = super()._run(head, chunks, *args)
        return _total(results[:-3], args[4:]), *results

    def sharding_rule(self, *avals: Any) -> ShardingRule:
        inputs, outputs = super().sharding_rule(*avals)
        return ShardingRule(inputs, [outputs[0], *outputs])
