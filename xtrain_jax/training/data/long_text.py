"""Gives a long document the tokens of the whole, while the tokenizer sees only windows of it.

Each window begins with the end of the text before it. The tokens near a window's edges may differ from the
whole text's, so two windows are joined in the middle of their overlap, at a token on which they agree.
"""

import functools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from xtrain_jax.models.tokenizer import Tokenizer

CHUNK_LENGTH = 1 << 15  # characters; the chunks of a document are tokenised in parallel
OVERLAP = 384
_MAX_SHIFT = 256  # In a run of one character, the overlap may grow by this much to begin where a token does.
_RUN = re.compile(r"(.{1,16}?)\1+.{0,16}", re.DOTALL)


class Chunk(NamedTuple):
    """Some of a document's text. `overlap` is the end of the text before it, and empty for the first."""

    overlap: str
    text: str
    ends: bool


def chunks(parts: Iterable[str]) -> Iterator[Chunk]:
    """The document that `parts` make up. An empty one has no chunks."""
    held, overlap = "", ""
    for part in parts:
        held, start = held + part, 0
        while len(held) - start > CHUNK_LENGTH + OVERLAP:
            yield Chunk(overlap, text := held[start : start + CHUNK_LENGTH], False)
            overlap, start = text[-OVERLAP:], start + CHUNK_LENGTH
        held = held[start:]
    if held:
        yield Chunk(overlap, held, True)


class Joiner:
    """Holds the latest window of one document. Its first `_skip` ids have already been given out."""

    def __init__(self, tokenizer: Tokenizer, text: str, ids: list[int]) -> None:
        self._encode = functools.partial(tokenizer.encode, add_special_tokens=False)
        self._is_unigram = type(tokenizer.backend.model).__name__ == "Unigram"
        self._text, self._ids, self._skip, self._waiting = text, ids, 0, ""

    def _can_join_in(self, overlap: str, ids: list[int]) -> bool:
        if not ids:  # The tokenizer may drop white space at the ends of a text, but not between words.
            return self._encode(f"a{overlap}a") == self._encode(f"a{overlap[:1]}a")
        if self._is_unigram and 2 < len(ids) < len(overlap):  # It divides a run by the whole run's length.
            return not (_RUN.fullmatch(overlap[: OVERLAP // 2]) or _RUN.fullmatch(overlap[-OVERLAP // 2 :]))
        return True

    def _join(
        self, overlap: str, text: str, overlap_ids: list[int], window_ids: Callable[[], list[int]]
    ) -> list[int] | None:
        """Moves on to the next window if the overlap shows that the two agree, and gives the ids before."""
        if not self._can_join_in(overlap, overlap_ids):
            return None
        middle = len(overlap_ids) // 2
        end = len(self._ids) - len(overlap_ids[middle:])
        if end < self._skip or self._ids[end:] != overlap_ids[middle:]:
            return None
        if (ids := window_ids())[: middle + 1] != overlap_ids[: middle + 1] and overlap_ids:
            return None
        settled = self._ids[self._skip : end]
        self._text, self._ids, self._skip, self._waiting = overlap + text, ids, middle, ""
        return settled

    def add(self, chunk: Chunk, overlap_ids: list[int], window_ids: list[int]) -> list[int]:
        """The ids that are final after `chunk`, given those of its overlap and of its whole window."""
        if not self._waiting:
            settled = self._join(chunk.overlap, chunk.text, overlap_ids, lambda: window_ids)
            if settled is not None:
                return settled
        self._waiting += chunk.text
        if 2 * len(self._waiting) < len(self._text) and not chunk.ends:  # This keeps the time near linear.
            return []
        for length in range(OVERLAP, OVERLAP + _MAX_SHIFT):
            overlap = self._text[-length:]
            encode_window = functools.partial(self._encode, overlap + self._waiting)
            settled = self._join(overlap, self._waiting, self._encode(overlap), encode_window)
            if settled is not None:
                return settled
        self._text, self._waiting = self._text + self._waiting, ""
        self._ids = self._encode(self._text)
        return []

    def rest(self) -> list[int]:
        return self._ids[self._skip :]
