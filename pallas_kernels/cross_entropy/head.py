"""A bfloat16 head's scores and gradients for one chunk of tokens, in three products and no other pass.

The logits' gradient is a row's `exp(logit − shift)` times one factor, everywhere but at its label. So the
first product stores those powers, in bfloat16, which has float32's range. The label's entry is then patched,
and the factor is applied to the rows of `dx`, and to those of `x` on their way into the table's gradient.

The shift must be known before the logits are, and is the label's own logit. If another lies so far above
it that the powers might overflow, the first product runs again. The device decides that, not the host.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.cross_entropy.exp_epilogue import LEAST, Powers, Tiles
from pallas_kernels.cross_entropy.grad_accumulator import RunningTotal
from pallas_kernels.gemm.dense import matmul
from pallas_kernels.gemm.dense.gemm import DenseGemm
from pallas_kernels.gemm.dense.matmul import Operand

type Scores = tuple[jax.Array, ...]
type Slopes = Callable[[jax.Array, jax.Array], Scores]  # from the odds and `picked` to their cotangents

CHUNK_BYTES = 1.25e9
HEADROOM = 40  # nats by which a logit may exceed its shift
LEAST_FACTOR = 2.0**-40  # the other classes' share of a row's gradient, which keeps its label's entry finite


class Head(Protocol):
    """A table, and what is done with it to each chunk `x[rows, d]`. The scores are `(odds, picked)`."""

    def chunk_tokens(self, tokens: int) -> int:
        """How many of `tokens` a chunk should have at most."""
        ...

    def scores(self, x: jax.Array, labels: jax.Array) -> Scores: ...

    def start(self, chunks: int) -> Any:
        """The total of the table's gradient, before any of the `chunks` is added."""

    def gradients(
        self, x: jax.Array, labels: jax.Array, slopes: Slopes, total: Any, *, wants_x: bool, odds: Any
    ) -> tuple[Scores, jax.Array | None, Any]:
        """The scores, `dx`, and `total` with this chunk added, unless it is None. `odds` may be None too."""
        ...

    def finish(self, total: Any) -> jax.Array:
        """The table's gradient."""
        ...


def _aligned(matrix: jax.Array) -> jax.Array:
    """With rows that TMA takes."""
    return jnp.pad(matrix, [(0, 0), (0, matrix.shape[1] % 8 and -matrix.shape[1] % 64)])


def _balanced(d_odds: jax.Array, d_label: jax.Array, sums: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each row's factor, and the entry that gives `d_label` when multiplied by it.

    The label's term is most of a gradient, so the factor is nudged to make up for that entry's rounding.
    """
    factors = d_odds / jnp.maximum(sums, jnp.finfo(jnp.float32).tiny)
    least = abs(d_label) * LEAST_FACTOR / jnp.maximum(sums, 1)
    factors = jnp.where(abs(factors) < least, least, factors)
    entries = lax.reduce_precision(jnp.where(factors == 0, 0, d_label / factors), 8, 7)
    return jnp.where(entries == 0, factors, d_label / entries), entries.astype(jnp.bfloat16)


def _without_overflow(kernel: Powers, guesses: jax.Array) -> tuple[Tiles, jax.Array]:
    """The tiles, and their shifts: the `guesses`, or in a row where that proves too low, its peak."""

    def attempt(_: Any, carry: tuple[Tiles, jax.Array, jax.Array]) -> tuple[Tiles, jax.Array, jax.Array]:
        tiles, shifts, _ = carry
        tiles = kernel.fill(*carry)
        peaks = tiles.peaks[:, : len(shifts)].max(0)
        low = peaks - shifts > HEADROOM
        return tiles, jnp.where(low, peaks, shifts), low.any()

    # A loop, so that the kernel is compiled once.
    return lax.fori_loop(0, 2, attempt, (kernel.blank(with_powers=True), guesses, jnp.bool(True)))[:2]


def _plus(total: RunningTotal | jax.Array, a: jax.Array, b: jax.Array) -> RunningTotal | jax.Array:
    """`total` with `aᵀ·b` added, less the padding of the powers."""
    if isinstance(total, RunningTotal):
        return total.plus(DenseGemm(a, b, (True, False)))
    product = matmul.matmul(Operand(a[None], False), Operand(b[None], False), jnp.bfloat16)
    return product[0, : total.shape[0], : total.shape[1]]


@dataclasses.dataclass(frozen=True)
class FusedHead(Head):
    """`table` is `[vocab, d]`, or if `transposed` `[d, vocab]`, and aligned."""

    table: jax.Array
    transposed: bool
    vocab: int
    d: int

    @classmethod
    def of(cls, table: jax.Array, transposed: bool) -> "FusedHead":
        return cls(_aligned(table), transposed, *table.shape[:: -1 if transposed else 1])

    def chunk_tokens(self, tokens: int) -> int:
        """Each chunk makes a pass over the table's gradient, which its products hide from 2048 tokens up."""
        fitting = int(CHUNK_BYTES / 2 / self.vocab) // 128 * 128
        return max(min(fitting, max(-(-tokens // 4), 2048, 2**25 // self.vocab)), 1024)

    def _powers(self, x: jax.Array, labels: jax.Array) -> Powers:
        return Powers(DenseGemm(_aligned(x), self.table, (False, not self.transposed)), self.vocab, labels)

    def _picked(self, x: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The labels' logits, and which labels are in the table."""
        held = (labels >= 0) & (labels < self.vocab)
        return jnp.where(held, self._logits_at(x, labels), 0), held

    def _logits_at(self, x: jax.Array, labels: jax.Array) -> jax.Array:
        rows = jnp.take(self.table, labels, axis=int(self.transposed), mode="clip")
        rows = (rows.T if self.transposed else rows)[:, : self.d]
        return (x.astype(jnp.float32) * rows.astype(jnp.float32)).sum(1)

    def scores(self, x: jax.Array, labels: jax.Array) -> Scores:
        kernel, (picked, _) = self._powers(x, labels), self._picked(x, labels)
        tiles = kernel.fill(kernel.blank(with_powers=False), None)
        sums, peaks = tiles.sums[:, : len(x)], tiles.peaks[:, : len(x)]
        peak = peaks.max(0)
        return jnp.log((sums * jnp.exp(peaks - peak[None])).sum(0)) + (peak - picked), picked

    def start(self, chunks: int) -> RunningTotal | jax.Array:
        """A lone chunk's product is the whole gradient, and takes this array's place."""
        return RunningTotal.empty(*self.table.shape, products=chunks) if chunks > 1 else self.table

    def gradients(
        self, x: jax.Array, labels: jax.Array, slopes: Slopes, total: Any, *, wants_x: bool, odds: Any
    ) -> tuple[Scores, jax.Array | None, Any]:
        kernel, (picked, held) = self._powers(x, labels), self._picked(x, labels)
        if odds is None:
            tiles, shifts = _without_overflow(kernel, picked)
        else:
            shifts = jnp.maximum(picked + odds, LEAST)
            tiles = kernel.fill(kernel.blank(with_powers=True), shifts)

        sums = tiles.sums[:, : len(x)].sum(0)
        scores = jnp.log(sums) + (shifts - picked), picked
        d_odds, d_picked = slopes(*scores)
        factors, entries = _balanced(d_odds, jnp.where(held, d_picked - d_odds, 0), sums)
        assert tiles.powers is not None
        places = tiles.powers.at[0, jnp.arange(len(x)), labels]
        powers = places.set(entries, mode="drop", wrap_negative_indices=False, unique_indices=True)
        return scores, *self._pulled(powers, factors, x, total, wants_x=wants_x, entries=entries, sums=sums)

    def _pulled(
        self, powers: jax.Array, factors: jax.Array, x: jax.Array, total: Any, *, wants_x: bool, **known: Any
    ) -> tuple[jax.Array | None, Any]:
        """`dx` and the next `total`, from the logits' gradient, whose `entries` and `sums` are `known`."""
        dx = None
        if wants_x:
            dx = matmul.matmul(Operand(powers, True), Operand(self.table[None], self.transposed), jnp.float32)
            dx = dx[0, :, : self.d] * factors[:, None]
        if total is not None:
            scaled = _aligned((x.astype(jnp.float32) * factors[:, None]).astype(jnp.bfloat16))
            total = _plus(total, *(powers[0], scaled)[:: -1 if self.transposed else 1])
        return dx, total

    def finish(self, total: RunningTotal | jax.Array) -> jax.Array:
        whole = total.result if isinstance(total, RunningTotal) else total
        return whole[:, : self.vocab if self.transposed else self.d]
