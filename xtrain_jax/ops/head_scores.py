"""The ops under `linear_cross_entropy`, which make a head's logits for one chunk of tokens at a time.

Two scores say all that a loss needs of a token's logits: `picked`, the label's logit, and `odds`, the log of
`Σ exp(logit − picked)` over the other classes. The cross-entropy is `softplus(odds)`, with nothing to cancel
however sure the model is. A label outside the table has `picked` 0, so the tables of several devices combine.
"""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.hijax import ShapedArray

from pallas_kernels.fp8.head import Fp8Head
from pallas_kernels.loss import head as fused
from pallas_kernels.loss.head import Head, Slopes
from pallas_kernels.target import Target
from xtrain_jax.ops import fp8
from xtrain_jax.ops import precision as precisions
from xtrain_jax.ops.matmul import Matmul
from xtrain_jax.ops.op import Apply, Arrays, Op, Signature
from xtrain_jax.ops.rowwise import as_matrix


class Options(NamedTuple):
    transposed: bool  # whether the table is [d, vocab]
    chunk_tokens: int | None
    precision: precisions.Precision
    fp8: bool = False

    def table_axes[T](self, vocab: T, d: T) -> tuple[T, T]:
        """The two in the table's order. Given the table's own two, it gives them as `(vocab, d)`."""
        return (d, vocab) if self.transposed else (vocab, d)


def token_losses(odds: jax.Array, picked: jax.Array, z_loss: float) -> jax.Array:
    losses = jax.nn.softplus(odds)
    return losses + z_loss * jnp.square(picked + losses) if z_loss else losses


def _wide(*arrays: Any) -> jnp.dtype:
    return functools.reduce(jnp.promote_types, (x.dtype for x in arrays), jnp.dtype("float32"))


def _saved(gradient: jax.Array, like: jax.Array) -> jax.Array:
    """A gradient may yet be multiplied by a loss scale, before which float16 would flush it to zero."""
    return gradient.astype(jnp.float32 if like.dtype == jnp.float16 else like.dtype)


def _without_label(logits: jax.Array, label: jax.Array) -> Arrays:
    """One token's logits with the label's masked, and that logit. Indexing makes no pass over the others."""
    picked = logits.at[label].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    logits, picked = lax.optimization_barrier((logits, picked))  # Once read, they can change in place.
    return logits.at[label].set(jnp.finfo(logits.dtype).min, mode="drop", wrap_negative_indices=False), picked


@dataclasses.dataclass(frozen=True)
class _Logits(Head):
    """A head of any dtype: a chunk's logits are written out, and plain JAX works between the products."""

    table: jax.Array
    options: Options
    multiply: Callable[..., Arrays]  # `Matmul.plain` or `Matmul.kernel`

    def chunk_tokens(self, tokens: int) -> int:
        """Enough to repay the pass over the table's gradient that each chunk makes."""
        vocab, d = self.options.table_axes(*self.table.shape)
        return max(min(2 * d, 2048), 256, 2**20 // vocab)

    def _product(self, a: jax.Array, b: jax.Array, transposed: tuple[bool, bool]) -> jax.Array:
        return self.multiply(Matmul(transposed, self.options.precision, _wide(a, b)), a, b)[0]

    def _logits(self, x: jax.Array) -> jax.Array:
        return self._product(x, self.table, (False, not self.options.transposed))

    def _spread(self, x: jax.Array, labels: jax.Array) -> tuple[Arrays, Callable[..., jax.Array]]:
        """The scores, and a function from their cotangents to that of the logits."""
        logits = self._logits(x)
        others, picked = jax.vmap(_without_label)(logits, labels)
        peak = lax.stop_gradient(others).max(1)
        powers = jnp.exp(others - peak[:, None])
        total = powers.sum(1)

        def pull(d_odds: jax.Array, d_picked: jax.Array) -> jax.Array:
            is_label = lax.broadcasted_iota(labels.dtype, logits.shape, 1) == labels[:, None]
            return jnp.where(is_label, (d_picked - d_odds)[:, None], powers * (d_odds / total)[:, None])

        return (jnp.log(total) + (peak - picked), picked), pull

    def scores(self, x: jax.Array, labels: jax.Array) -> Arrays:
        return self._spread(x, labels)[0]

    def start(self, chunks: int) -> jax.Array:
        return jnp.zeros_like(self.table, _wide(self.table))

    def gradients(
        self, x: jax.Array, labels: jax.Array, slopes: Slopes, total: Any, *, wants_x: bool, odds: Any
    ) -> tuple[Arrays, jax.Array | None, Any]:
        scores, pull = self._spread(x, labels)
        d_scores, dtype, lift = slopes(*scores), jnp.promote_types(x.dtype, self.table.dtype), 1
        if dtype == jnp.float16:  # whose narrow range is centred on the chunk's largest slope
            lift = 2**14 / lax.stop_gradient(jnp.nanmax(abs(jnp.stack(d_scores)), initial=1e-30))
        d_logits = pull(*(slope * lift for slope in d_scores)).astype(dtype)
        dx = self._product(d_logits, self.table, (False, self.options.transposed)) / lift if wants_x else None
        if total is not None:
            part = self._product(*self.options.table_axes(d_logits, x), (True, False))
            total += (part / lift).astype(total.dtype)
        return scores, dx, total

    def finish(self, total: jax.Array) -> jax.Array:
        return total


class _Fp8Logits(_Logits):
    """The plain-JAX form of `Fp8Head`."""

    def _logits(self, x: jax.Array) -> jax.Array:
        return fp8.product(x, self.table if self.options.transposed else self.table.T).astype(
            _wide(x, self.table)
        )

    def gradients(
        self, x: jax.Array, labels: jax.Array, slopes: Slopes, total: Any, *, wants_x: bool, odds: Any
    ) -> tuple[Arrays, jax.Array | None, Any]:
        (scores, pull), turn = (
            self._spread(x, labels),
            jnp.transpose if self.options.transposed else jnp.asarray,
        )
        d_odds, d_picked = slopes(*scores)
        dx, part = fp8.head_gradients(pull(d_odds, d_picked), d_picked - d_odds, x, turn(self.table))
        return scores, dx if wants_x else None, None if total is None else total + turn(part)


@dataclasses.dataclass(frozen=True)
class _Chunked(Op):
    """An op of `x`, the table, the labels, and any further arrays with a number for each token."""

    options: Options

    @abc.abstractmethod
    def _run(self, head: Head, scan: Callable[..., Any], *args: jax.Array) -> Arrays:
        """The outputs. `scan(step, carry)` is `lax.scan` over chunks of all the arguments but the table."""

    def _count(self, head: Head, x: jax.Array) -> int:
        tokens = math.prod(x.shape[:-1])
        return max(-(-tokens // (self.options.chunk_tokens or head.chunk_tokens(tokens))), 1)

    def _in_chunks(self, head: Head, wrap: Callable[..., Any], *args: jax.Array) -> Arrays:
        x, table, *per_token = args
        lead, tokens = x.shape[:-1], math.prod(x.shape[:-1])
        count = self._count(head, x)
        rows = -(-tokens // count)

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

    def plain(self, x: jax.Array, table: jax.Array, *per_token: jax.Array) -> Arrays:
        recomputed = functools.partial(jax.checkpoint, prevent_cse=False)  # for second derivatives
        head = (_Fp8Logits if self.options.fp8 else _Logits)(table, self.options, Matmul.plain)
        return self._in_chunks(head, recomputed, x, table, *per_token)

    def kernel(self, x: jax.Array, table: jax.Array, *per_token: jax.Array) -> Arrays:
        if x.dtype == table.dtype == jnp.bfloat16 and x.size:
            head = (Fp8Head if self.options.fp8 else fused.FusedHead).of(table, self.options.transposed)
        else:
            head = _Logits(table, self.options, Matmul.kernel)
        return self._in_chunks(head, lambda step: step, x, table, *per_token)

    def _logits_op(self, x: ShapedArray, table: ShapedArray) -> tuple[Matmul, ShapedArray]:
        rows = ShapedArray((math.prod(x.shape[:-1]), x.shape[-1]), x.dtype)
        return Matmul((False, not self.options.transposed), self.options.precision, _wide(x, table)), rows

    def obstacle(self, target: Target, x: ShapedArray, table: ShapedArray, *_: ShapedArray) -> str | None:
        if self.options.fp8:
            return (
                fp8.obstacle(target, x)
                if x.dtype == table.dtype == jnp.bfloat16
                else "in fp8 it takes bfloat16"
            )
        product, rows = self._logits_op(x, table)
        return product.obstacle(target, rows, table)

    def drawback(self, x: ShapedArray, table: ShapedArray, *_: ShapedArray) -> str | None:
        product, rows = self._logits_op(x, table)
        return product.drawback(rows, table)

    def signature(self, x: ShapedArray, table: ShapedArray, *per_token: ShapedArray) -> Signature:
        tokens = tuple(range(x.ndim - 1))
        return Signature([(*tokens, None), (None, None), *[tokens] * len(per_token)], [tokens, tokens])

    def describe(self, *avals: Any) -> str:
        return (
            " @ ".join(Op.describe(self, x) for x in avals[:2])
            + "ᵀ" * (not self.options.transposed)
            + " in fp8" * self.options.fp8
        )


def _scores(head: Head, scan: Callable[..., Any]) -> Arrays:
    return scan(lambda _, x, labels, *given: (None, head.scores(x, labels)), None)[1]


def _weighted_sum(losses: jax.Array, weights: jax.Array) -> jax.Array:
    return (losses.astype(weights.dtype) * weights).sum(keepdims=True)


def _as_more_tokens(args: Arrays, mapped: Sequence[bool]) -> list[jax.Array]:
    size = len(args[mapped.index(True)])
    return [y if mapped[i] or i == 1 else lax.broadcast(y, (size,)) for i, y in enumerate(args)]


@dataclasses.dataclass(frozen=True)
class Scores(_Chunked):
    """Each token's `odds` and `picked`, for one product. Its backward pass takes three more."""

    name = "linear_cross_entropy"
    own_backward = True  # JAX's would sum the chunks' table gradients in the table's dtype.

    def _run(self, head: Head, scan: Callable[..., Any], *args: jax.Array) -> Arrays:
        return _scores(head, scan)

    def backward(
        self, apply: Apply, args: Arrays, outputs: Arrays, cotangents: Arrays, wanted: Sequence[bool]
    ) -> Sequence[jax.Array | None]:
        op = _ScoresBackward(self.options, (wanted[0], wanted[1]))
        *_, dx, d_table = apply(op, *args, outputs[0], *cotangents)
        return dx.astype(args[0].dtype), d_table.astype(args[1].dtype), None

    def fold(self, apply: Apply, args: Arrays, mapped: Sequence[bool]) -> Arrays | None:
        return None if mapped[1] else apply(self, *_as_more_tokens(args, mapped))


@dataclasses.dataclass(frozen=True)
class Total(_Chunked):
    """`Σ weights · token_losses` over one device's tokens, whose axes stay. The weights are a fourth argument.

    Its cotangent is a single number. So under differentiation the forward pass makes the gradients from each
    chunk's logits while it has them, for three products in all, and the backward pass only scales them.
    """

    name = "linear_cross_entropy"
    own_backward = True
    z_loss: float

    def _run(self, head: Head, scan: Callable[..., Any], *args: jax.Array) -> Arrays:
        return (_weighted_sum(token_losses(*_scores(head, scan), z_loss=self.z_loss), args[3]),)

    def signature(self, *avals: ShapedArray) -> Signature:
        inputs, outputs = super().signature(*avals)
        return Signature(inputs, outputs[:1])

    def keeping(self, moving: Sequence[bool]) -> Op:
        return _TotalWithGradients(self.options, (moving[0], moving[1]), self.z_loss)

    def backward(
        self, apply: Apply, args: Arrays, outputs: Arrays, cotangents: Arrays, wanted: Sequence[bool]
    ) -> Sequence[jax.Array | None]:
        (_, losses, dx, d_table), scale = outputs, cotangents[0].squeeze()

        def scaled(gradient: jax.Array, like: jax.Array) -> jax.Array:
            return (gradient.astype(scale.dtype) * scale).astype(like.dtype)  # XLA drops a constant 1.

        return scaled(dx, args[0]), scaled(d_table, args[1]), None, scaled(losses, args[3])

    def fold(self, apply: Apply, args: Arrays, mapped: Sequence[bool]) -> Arrays | None:
        """Each slice has its own cotangent. A fourth product costs less than a table gradient for each."""
        if mapped[1]:
            return None
        *scored, weights = _as_more_tokens(args, mapped)
        losses = token_losses(*apply(Scores(self.options), *scored), z_loss=self.z_loss)
        return (jax.vmap(_weighted_sum)(losses, weights),)


@dataclasses.dataclass(frozen=True)
class _Gradients(_Chunked):
    """The two scores, and the gradients of `x` and the table. One that is not `wanted` is empty."""

    wanted: tuple[bool, bool]

    @abc.abstractmethod
    def _slopes(self, *given: jax.Array) -> tuple[Slopes, jax.Array | None]:
        """From a chunk of the further arguments, its `Slopes`, and its odds if they are known already."""

    def _run(self, head: Head, scan: Callable[..., Any], *args: jax.Array) -> Arrays:
        def step(total: Any, x: jax.Array, labels: jax.Array, *given: jax.Array) -> tuple[Any, Any]:
            slopes, odds = self._slopes(*given)
            scores, dx, total = head.gradients(x, labels, slopes, total, wants_x=self.wanted[0], odds=odds)
            return total, (scores, None if dx is None else _saved(dx, x))

        empty = args[0].ravel()[:0]
        if not any(self.wanted):
            return *_scores(head, scan), empty, empty
        total, (scores, dx) = scan(step, head.start(self._count(head, args[0])) if self.wanted[1] else None)
        d_table = empty if total is None else _saved(head.finish(total), args[1])
        return *scores, empty if dx is None else dx, d_table

    def signature(self, *avals: ShapedArray) -> Signature:
        inputs, scores = super().signature(*avals)
        return Signature(inputs, [*scores, *(inputs[i] if self.wanted[i] else (None,) for i in range(2))])


@dataclasses.dataclass(frozen=True)
class _ScoresBackward(_Gradients):
    """Its further arguments are the odds, and the cotangents of both scores."""

    name = "linear_cross_entropy backward"

    def _slopes(self, odds: jax.Array, *cotangents: jax.Array) -> tuple[Slopes, jax.Array]:
        return lambda *_: cotangents, odds


@dataclasses.dataclass(frozen=True)
class _TotalWithGradients(_Gradients):
    """`Total`, each token's loss, and the two gradients."""

    name = "linear_cross_entropy with gradients"
    z_loss: float

    def _slopes(self, weights: jax.Array) -> tuple[Slopes, None]:
        def slopes(*scores: jax.Array) -> Arrays:
            losses, pull = jax.vjp(functools.partial(token_losses, z_loss=self.z_loss), *scores)
            return pull(weights.astype(losses.dtype))

        return slopes, None

    def _run(self, head: Head, scan: Callable[..., Any], *args: jax.Array) -> Arrays:
        odds, picked, *gradients = super()._run(head, scan, *args)
        losses = token_losses(odds, picked, self.z_loss)
        return _weighted_sum(losses, args[3]), losses, *gradients
