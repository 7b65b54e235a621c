"""Flagged ids, and the files that hold them. A flagged id is a token's id with two flags in its top bits."""

import dataclasses
import functools
import hashlib
import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from xtrain_jax.training.data.formats import damaged

DOCUMENT_START = 1 << 31  # the first token of a document
NO_LOSS = 1 << 30  # a token that is context, and no label
PADDING = NO_LOSS
TOKEN_DTYPES = ("uint8", "uint16", "uint32", "int16", "int32", "int64")
_MAX_16_BIT_VOCAB = 1 << 14  # A vocabulary of at most so many is stored in 16 bits, flags included.
_SCAN_TOKENS = 1 << 22  # tokens at once
_MIN_WIDTH_CHECK = 256  # Fewer ids than this may alternate by chance.


def stored_dtype(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size <= _MAX_16_BIT_VOCAB else "<u4")


def stored(flagged: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return flagged if dtype.itemsize == 4 else (flagged | flagged >> 16).astype(dtype)


def _copied(memory: mmap.mmap, dtype: np.dtype, offset: int, start: int, stop: int) -> np.ndarray:
    values = np.frombuffer(memory, dtype, stop - start, offset + start * dtype.itemsize).copy()
    memory.madvise(mmap.MADV_DONTNEED)  # Pages once read would otherwise stay resident.
    return values


@dataclasses.dataclass(frozen=True)
class CachedTokens:
    memory: mmap.mmap
    dtype: np.dtype
    tokens: int

    def read(self, start: int, stop: int) -> np.ndarray:
        flagged = _copied(self.memory, self.dtype, 0, start, stop).astype(np.uint32, copy=False)
        return flagged if self.dtype.itemsize == 4 else flagged % _MAX_16_BIT_VOCAB | flagged >> 14 << 30


@dataclasses.dataclass(frozen=True)
class Shard:
    """A file of token ids that is mapped where it lies. A document ends with `eos_id`, or with a row.

    The file is mapped for each read, since a corpus may have more shards than a process has descriptors.
    """

    path: Path
    eos_id: int | None
    token_dtype: str | None

    @functools.cached_property
    def _layout(self) -> tuple[np.dtype, int, tuple[int, ...]]:
        """The dtype, the size of the header, and the shape."""
        if self.path.suffix.lower() == ".npy":
            try:
                array = np.lib.format.open_memmap(self.path, "r")
            except (ValueError, EOFError) as error:
                raise damaged(self.path, error) from None
            if array.dtype.kind not in "iu" or array.ndim not in (1, 2) or not array.flags.c_contiguous:
                raise ValueError(
                    f"{self.path} must hold whole numbers in one or two axes, in C order; "
                    f"got {array.dtype} of shape {array.shape}."
                )
            return array.dtype, array.offset, array.shape
        if self.token_dtype not in TOKEN_DTYPES:
            raise ValueError(
                f"{self.path} does not say what type its tokens have. Give --token-dtype one of "
                f"{', '.join(TOKEN_DTYPES)}{f'; got {self.token_dtype}' if self.token_dtype else ''}."
            )
        dtype = np.dtype(self.token_dtype).newbyteorder("<")
        count, rest = divmod(self.path.stat().st_size, dtype.itemsize)
        if rest:
            raise ValueError(
                f"{self.path} is no whole number of {self.token_dtype} tokens. Check --token-dtype."
            )
        return dtype, 0, (count,)

    @functools.cached_property
    def tokens(self) -> int:
        return int(np.prod(self._layout[2]))

    def _ids(self, start: int, stop: int) -> np.ndarray:
        with self.path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as memory:
            return _copied(memory, *self._layout[:2], start, stop)

    def read(self, start: int, stop: int) -> np.ndarray:
        before = min(start, 1)
        flagged, row = self._ids(start - before, stop).astype(np.uint32), self._layout[2][-1]
        flagged[1:][flagged[:-1] == self.eos_id] |= DOCUMENT_START
        flagged[before + -start % row :: row] |= DOCUMENT_START
        return flagged[before:]

    def _ranges(self) -> Iterator[tuple[int, int]]:
        return (
            (start, min(start + _SCAN_TOKENS, self.tokens)) for start in range(0, self.tokens, _SCAN_TOKENS)
        )

    def _check_width(self, ids: np.ndarray, vocab_size: int) -> None:
        """Ids that are read at half their width are all in the vocabulary, but every other is a top half."""
        if self.path.suffix.lower() != ".bin" or len(ids) < _MIN_WIDTH_CHECK:
            return
        if ids[1::2].max() <= (vocab_size - 1) >> max(16, 8 * ids.itemsize) < ids[::2].max():
            raise ValueError(
                f"Every other id of {self.path} is 0 or nearly so when read as {self.token_dtype}. "
                "Give a wider --token-dtype."
            )

    def scan(self, vocab_size: int) -> dict[str, Any]:
        """Its digest, number of documents and largest id. An id that the tokenizer lacks is refused."""
        digest, documents, largest_id = hashlib.sha256(), 0, 0
        for start, stop in self._ranges():
            ids = self._ids(start, stop)
            if ids.min() < 0 or (largest_id := max(largest_id, int(ids.max()))) >= vocab_size:
                place = int(np.flatnonzero((ids < 0) | (ids >= vocab_size))[0])
                raise ValueError(
                    f"{self.path} has the id {ids[place]} at place {start + place:,}, but the tokenizer has "
                    f"{vocab_size:,} tokens. Check --tokenizer and --token-dtype; a .bin may have no header."
                )
            if not start:
                self._check_width(ids, vocab_size)
            flagged = self.read(start, stop)
            digest.update(stored(flagged, stored_dtype(vocab_size)).data)
            documents += int(np.count_nonzero(flagged >= DOCUMENT_START))
        return dict(digest=digest.hexdigest()[:16], documents=documents, largest_id=largest_id)


type Segment = CachedTokens | Shard
