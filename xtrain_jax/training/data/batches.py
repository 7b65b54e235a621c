"""Sequences cut from a corpus: which are held out, and the order in which the others come.

The order is computed, not stored, so it takes no memory and a run can resume at any step.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int32

from xtrain_jax.ops.cross_entropy.api import IGNORE_INDEX
from xtrain_jax.training.data.corpus import Corpus

HELD_OUT_PART = 10  # one sequence in so many,
HELD_OUT_LIMIT = 512  # up to this many in all,
STRETCHES = 32  # from the ends of up to so many stretches of the corpus,
STRETCH_TOKENS = 1 << 21  # each at least this long


class Batch(NamedTuple):
    """Each label is the token that follows its place in `tokens`, or −100 where there is nothing to learn.

    `segment_ids` numbers the documents in each row, and is None if attention may cross between them.
    """

    tokens: Int32[np.ndarray, "batch seq"]
    labels: Int32[np.ndarray, "batch seq"]
    segment_ids: Int32[np.ndarray, "batch seq"] | None = None


def _mix(x: int) -> int:
    """SplitMix64's hash. NumPy's generators may change between versions, and a run's order must not."""
    x = (x + 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def shuffled(index: int, count: int, key: int) -> int:
    """Where a permutation of `range(count)` takes `index`.

    A Feistel network permutes the smallest square that holds the range, until the result falls inside it.
    """
    side = math.isqrt(count - 1) + 1
    while True:
        left, right = divmod(index, side)
        for turn in range(4):
            left, right = right, (left + _mix(key + 4 * right + turn)) % side
        if (index := left * side + right) < count:
            return index


@dataclasses.dataclass(frozen=True)
class Batches:
    """The batches of `size` sequences. Rows with nothing to learn fill each to a multiple of `multiple`."""

    corpus: Corpus
    size: int
    seed: int = 0
    multiple: int = 1
    mask_documents: bool = True

    def __post_init__(self) -> None:
        corpus = self.corpus
        if corpus.tokens <= 2 * corpus.seq_len:
            raise ValueError(
                f"{corpus.source} is too short: it has {corpus.tokens:,} tokens, and one sequence to train "
                f"on and one to hold out need {2 * corpus.seq_len + 1:,}. "
                "Give more text or a lower --seq-len."
            )

    def _stretches(self) -> tuple[int, int, int]:
        """How many there are, the sequences in each, and how many of those are held out."""
        sequences = (self.corpus.tokens - 1) // self.corpus.seq_len
        count = max(1, min(STRETCHES, self.corpus.tokens // STRETCH_TOKENS, sequences // HELD_OUT_PART))
        length = sequences // count
        return count, length, max(1, min(length // HELD_OUT_PART, HELD_OUT_LIMIT // count))

    def _batch(self, starts: Sequence[int]) -> Batch:
        format, rows = self.corpus.format, self.size + -self.size % self.multiple
        words = np.full((rows, self.corpus.seq_len + 1), format.given, format.dtype)
        words[: len(starts)] = self.corpus.rows(starts)
        ids = (words & format.given - 1).astype(np.int32)
        labels = np.where(words[:, 1:] >= format.given, np.int32(IGNORE_INDEX), ids[:, 1:])
        if self.corpus.documents == 1 or not self.mask_documents:
            return Batch(ids[:, :-1], labels)
        return Batch(ids[:, :-1], labels, np.cumsum(words[:, :-1] >= format.first, axis=1, dtype=np.int32))

    def training(self, step: int) -> Batch:
        """The batch of a step, counted from 1.

        Each epoch takes every sequence once, in a new order. It also cuts text at new places, for which one
        sequence of each stretch makes room.
        """
        stretches, length, held_out = self._stretches()
        shifts = length - held_out > 1 and not self.corpus.has_chats
        seq_len, each = self.corpus.seq_len, length - held_out - shifts

        def start(position: int) -> int:
            epoch, index = divmod(position, stretches * each)
            key = _mix(_mix(self.seed) + epoch)
            stretch, sequence = divmod(shuffled(index, stretches * each, key), each)
            return (stretch * length + sequence) * seq_len + shifts * (key % (seq_len + 1))

        return self._batch([start(position) for position in range((step - 1) * self.size, step * self.size)])

    def held_out(self, limit: int) -> list[Batch]:
        """Up to `limit` batches, spread evenly over the held-out sequences."""
        stretches, length, held_out = self._stretches()
        count = min(stretches * held_out, limit * self.size)
        places = (divmod(i * stretches * held_out // count, held_out) for i in range(count))
        starts = [((stretch + 1) * length - held_out + i) * self.corpus.seq_len for stretch, i in places]
        return [self._batch(starts[row : row + self.size]) for row in range(0, count, self.size)]
