"""Continuous batching: which requests run, their pages, and when the loop returns to the host."""

import collections
import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

from pallas_kernels.gemm.skinny.heuristics import MAX_ROWS as SKINNY_ROWS
from xtrain_jax.generation.budget import MemoryBudget
from xtrain_jax.generation.paged_cache import PagedCache
from xtrain_jax.generation.pages import PageTable
from xtrain_jax.generation.requests import Prefix, SampleRequest
from xtrain_jax.generation.sizes import bucket, row_bucket

SHARED_STEPS = 128  # With several requests, the most steps for which each reserves pages in advance.
MIN_STEPS_TO_SHRINK = 256


class Admission(NamedTuple):
    """A request or a shared prefix, whose pages hold the ids of `prefix.parent` and await the rest."""

    prefix: Prefix
    pages: PageTable


def _release(table: PageTable) -> None:
    for own in table.values():
        own.release()


class Scheduler:
    """Runs the waiting requests in order, as many at once as there are rows and pages for.

    When the pages run out, the latest requests are preempted, and prefilled again later.

    Attributes:
      held: the pages of the shared prefixes that are being read, or that the next request will need.
      rows: the batch size that the loop is compiled for.
    """

    def __init__(
        self, queue: Sequence[SampleRequest], cache: PagedCache, budget: MemoryBudget, prefill: bool
    ) -> None:
        self.waiting, self._cache, self._budget = collections.deque(queue), cache, budget
        self.running: list[SampleRequest] = []
        self.held: dict[Prefix, PageTable] = {}
        self.rows, self._prefill, self._has_grown = 0, prefill, False

    @property
    def has_work(self) -> bool:
        return bool(self.waiting) or any(x.finish_reason is None for x in self.running)

    def _reserve(self, table: PageTable, start: int, stop: int) -> bool:
        """If the pages or the rows' length fall short, it grows the cache, at most once for each `admit`."""
        if stop <= self._cache.tokens and all(own.reserve(start, stop) for own in table.values()):
            return True
        if self._has_grown:
            return False
        self._has_grown = True
        self._budget.grow([*self.running, *itertools.islice(self.waiting, 4 * self._budget.max_rows)])
        return self._reserve(table, start, stop)

    def keep_prefixes(self, wanted: Collection[Prefix] | None = None) -> None:
        """Releases the held prefixes, but for those `wanted`: by default, the next request's."""
        if wanted is None:
            wanted = self.waiting[0].prefixes if self.waiting else ()
        for prefix in [x for x in self.held if x not in wanted]:
            _release(self.held.pop(prefix))

    def _reserve_for_running(self, steps: int) -> None:
        """Finds pages for their next steps: from the held prefixes if need be, and then by preemption."""
        done = 0
        while done < len(self.running):
            x, is_crowded = self.running[done], len(self.running) > self._budget.rows
            if not is_crowded and self._reserve(x.pages, x.cached, x.length + min(x.left, steps)):
                done += 1
            elif self.held:
                self.keep_prefixes(())
            else:
                assert len(self.running) > 1, "One request fits, as was checked at the start."
                _release(self.running[-1].pages)
                self.waiting.appendleft(self.running.pop())

    def _try_to_admit(self, request: SampleRequest, steps: int) -> list[Admission]:
        """Reserves pages for its prefixes that are not yet held, and for itself. Empty if they do not fit."""
        parent = request.prefix
        ids = request.ids[: request.length if self._prefill else len(parent.ids) if parent else 0]
        new: dict[Prefix, PageTable] = {}
        for prefix in [*(x for x in request.prefixes if x not in self.held), whole := Prefix(ids, parent)]:
            new[prefix] = self._cache.fork(prefix.parent and (self.held | new)[prefix.parent])
            stop = request.length + min(request.left, steps) if prefix is whole else len(prefix.ids)
            if not self._reserve(new[prefix], prefix.start, stop) or len(self.running) >= self._budget.rows:
                for table in new.values():
                    _release(table)
                return []
        admitted = list(itertools.starmap(Admission, new.items()))
        request.pages, request.cached = new.pop(whole), len(ids)
        self.held |= new
        return admitted

    def _fit_rows(self) -> None:
        """Each number of rows compiles a loop, so it at least doubles, and shrinks only when mostly idle."""
        count = len(self.running)
        most = max(self._budget.rows, count)  # If the cache just grew, the next `admit` preempts the excess.
        if count > self.rows or self.rows > most:
            self.rows = min(bucket(count, 2 * self.rows) if self.rows else row_bucket(count), most)
        elif 4 * count <= self.rows and max(x.left for x in self.running) >= MIN_STEPS_TO_SHRINK:
            self.rows = min(max(row_bucket(count), SKINNY_ROWS), self.rows)

    def admit(self, steps: int) -> list[Admission]:
        """Frees the pages of the requests that ended, and finds pages for `steps` more of as many as fit."""
        for request in self.running:
            if request.finish_reason is not None:
                _release(request.pages)
        self.running, self._has_grown = [x for x in self.running if x.finish_reason is None], False
        self._reserve_for_running(steps)
        self._cache.copy_shared_pages([x.pages for x in self.running])
        admitted = []
        while self.waiting and len(self.running) < self._budget.rows:
            if not (new := self._try_to_admit(self.waiting[0], steps)):
                break
            admitted += new
            self.running.append(self.waiting.popleft())
        self._fit_rows()
        return admitted

    @property
    def batch(self) -> list[SampleRequest]:
        """The running requests in the order of their rows, which is that of attention's blocks.

        The longest come first, so that the last blocks are short. Those that share pages are adjacent.
        """
        kind, longest = next(iter(self._cache.pools)), collections.Counter()
        for x in self.running:
            first = x.pages[kind].pages[0]
            longest[first] = max(longest[first], x.cached)
        return sorted(self.running, key=lambda x: (-longest[(own := x.pages[kind].pages)[0]], own))

    def fewest(self, reports_finishes: bool) -> int:
        """The count of live rows at which the loop returns early, to refill or report the others."""
        if not (self.waiting or reports_finishes):
            return 0
        return max(len(self.running) - max(self.rows // 16, 1), 0)
