"""The host's account of the cache's pages: which are free, and which each sequence holds.

Sequences that begin alike hold the same pages. A shared page is copy-on-write.
"""

import dataclasses
import heapq
from collections.abc import Iterable
from typing import Self

import numpy as np

from xtrain_jax.generation.cache import CacheKind


@dataclasses.dataclass
class PagePool:
    """The pages of one kind of layer. A number stands for a page in each of those layers.

    The lowest free page is taken first. Unless the pool `is_shared`, it serves one sequence at a time, whose
    pages are then in order.
    """

    kind: CacheKind
    is_shared: bool
    ref_counts: list[int] = dataclasses.field(default_factory=list)
    free: list[int] = dataclasses.field(default_factory=list)

    def __len__(self) -> int:
        return len(self.ref_counts)

    def grow(self, size: int) -> None:
        self.free += range(len(self), size)
        self.ref_counts += [0] * (size - len(self))

    def take(self) -> int:
        page = heapq.heappop(self.free)
        self.ref_counts[page] = 1
        return page

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.ref_counts[page] -= 1
            if not self.ref_counts[page]:
                heapq.heappush(self.free, page)


@dataclasses.dataclass
class PageList:
    """One sequence's pages in a pool. Each of `copies` is a source and a target, not yet copied."""

    pool: PagePool
    pages: list[int] = dataclasses.field(default_factory=list)
    copies: list[tuple[int, int]] = dataclasses.field(default_factory=list)

    def fork(self) -> Self:
        for page in self.pages:
            self.pool.ref_counts[page] += 1
        return dataclasses.replace(self, pages=[*self.pages], copies=[])

    def release(self) -> None:
        self.pool.release(self.pages)
        self.pages, self.copies = [], []

    def _columns(self, start: int, stop: int) -> Iterable[int]:
        """The indices in `pages` that these tokens fall in, which in a ring buffer may wrap around."""
        slots, page = self.pool.kind
        if stop <= slots:
            return range(start // page, -(-stop // page)) if start < stop else ()
        return np.unique(np.arange(max(start, stop - slots), stop) % slots // page).tolist()

    def reserve(self, start: int, stop: int) -> bool:
        """Gives it pages of its own for the tokens from `start` to `stop`, unless the pool runs out."""
        pool, pages = self.pool, self.pages
        for column in self._columns(start, stop):
            if column < len(pages) and (pool.ref_counts[pages[column]] == 1 or not pool.is_shared):
                continue
            if not pool.free:
                return False
            if column == len(pages):
                pages.append(pool.take())
                continue
            shared, pages[column] = pages[column], pool.take()
            pool.release([shared])
            self.copies.append((shared, pages[column]))
        return True

    def places(self, positions: np.ndarray) -> np.ndarray:
        """The pool's slot of each token of a run, or −1 if it has no page or a later one overwrites it."""
        slots, page = self.pool.kind
        columns, offsets = np.divmod(positions % slots, page)
        pages = np.array([*self.pages, -1])[np.minimum(columns, len(self.pages))]
        return np.where((pages < 0) | (positions <= positions[-1] - slots), -1, pages * page + offsets)


type PageTable = dict[CacheKind, PageList]
