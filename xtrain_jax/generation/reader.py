"""Reading prompts into the cache: a shared prefix once, short prompts packed and long ones chunked."""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from xtrain_jax.generation.cache import STATE
from xtrain_jax.generation.paged_cache import Contents, PagedCache
from xtrain_jax.generation.pages import PageTable
from xtrain_jax.generation.prefill import PrefillPiece
from xtrain_jax.generation.requests import Prefix
from xtrain_jax.generation.scheduler import Admission
from xtrain_jax.generation.sizes import bucket

MIN_PIECE = 32
MIN_SPLIT_PIECE = 2048  # A smaller piece does not fill a GPU.
# The most tokens in a pass. On a CPU attention computes the scores that it masks, so more would be slower.
MAX_PIECE, CPU_MAX_PIECE = 8192, 512


class _Part(NamedTuple):
    pages: PageTable
    ids: np.ndarray


def _bins(parts: Sequence[_Part], size: int) -> list[list[_Part]]:
    """First-fit decreasing."""
    bins, room = [], []
    for part in sorted(parts, key=lambda part: -len(part.ids)):
        if (i := next((i for i, free in enumerate(room) if free >= len(part.ids)), len(bins))) == len(bins):
            bins.append([])
            room.append(size)
        bins[i].append(part)
        room[i] -= len(part.ids)
    return bins


def _pieces(parts: Sequence[_Part], size: int) -> list[list[_Part]]:
    """Pieces come in sizes a factor of 4 apart, so one that is mostly padding becomes smaller ones."""
    pieces = []
    for piece in _bins(parts, size):
        fits = len(piece[0].ids) <= size // 4 and size // 4 >= MIN_SPLIT_PIECE
        smaller = _pieces(piece, size // 4) if fits else []
        pieces += smaller if 0 < len(smaller) < 4 else [piece]
    return pieces


def _piece(parts: Sequence[_Part], start: int, size: int) -> PrefillPiece:
    columns = [np.broadcast_arrays(x.ids, start + np.arange(len(x.ids)), i) for i, x in enumerate(parts)]
    padding = np.tile([[0], [0], [-1]], size - sum(len(part.ids) for part in parts))
    return PrefillPiece(*np.concatenate([*columns, padding], 1, dtype=np.int32))


class PromptReader:
    """`prefill(packed, piece, past)` is the model's pass. The `saved` prefixes need none."""

    def __init__(
        self, cache: PagedCache, prefill: Callable[..., Contents], saved: Mapping[Prefix, Contents]
    ) -> None:
        self._cache, self._prefill, self._saved, self._is_first = cache, prefill, saved, True
        self._max_piece = CPU_MAX_PIECE if jax.default_backend() == "cpu" else MAX_PIECE
        self._is_recurrent = STATE in cache.pools

    def _run(self, parts: Sequence[_Part], start: int, past: Contents | None) -> None:
        """A call's first piece, often its only one, is padded least. Later ones come in fewer sizes."""
        count, size = sum(len(part.ids) for part in parts), self._max_piece
        if is_first := self._is_first and past is None:
            size = min(size, bucket(count, MIN_PIECE))
        while not is_first and size // 4 >= max(count, self._max_piece // 16, MIN_PIECE):
            size //= 4
        packed, self._is_first = len(parts) > 1 or not (is_first or self._is_recurrent), False
        contents = self._prefill(packed or past is not None, _piece(parts, start, size), past)
        self._cache.write([(pages, start + np.arange(len(ids))) for pages, ids in parts], contents)

    def _read_parts(self, parts: Sequence[_Part], start: int, past: Contents | None) -> None:
        """They all follow the `start` tokens of `past`. Long ones are chunked, and short ones packed."""
        size = self._max_piece
        for pages, ids in (part for part in parts if len(part.ids) > size):
            for i in range(0, len(ids), size):
                self._run(
                    [_Part(pages, ids[i : i + size])], start + i, self._cache.read(pages) if i else past
                )
        short = [part for part in parts if len(part.ids) <= size]
        pieces = _bins(short, 0 if self._is_recurrent else size)
        if len(pieces) > 1 or not self._is_first:
            pieces = [smaller for piece in pieces for smaller in _pieces(piece, size)]
        for piece in pieces:
            self._run(piece, start, past)

    def read(self, admitted: Sequence[Admission], held: Mapping[Prefix, PageTable]) -> None:
        """Fills their pages. A prefix comes before those that continue it, as they copy its last page."""
        levels = collections.defaultdict(list)
        for admission in admitted:
            levels[len(admission.prefix.chain)].append(admission)
        for _, level in sorted(levels.items()):
            self._cache.copy_shared_pages([pages for _, pages in level])
            children = collections.defaultdict(list)
            for prefix, pages in level:
                if prefix in self._saved:
                    self._cache.restore(pages, len(prefix.ids), self._saved[prefix])
                elif len(prefix.ids) > prefix.start:
                    children[prefix.parent].append(_Part(pages, prefix.ids[prefix.start :]))
            for parent, parts in children.items():
                self._read_parts(
                    parts, len(parent.ids) if parent else 0, parent and self._cache.read(held[parent])
                )
