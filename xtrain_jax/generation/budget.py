"""How many pages and rows a call takes, within the memory that it may use."""

import heapq
import math
from collections.abc import Sequence

from pallas_kernels.gemm.skinny.heuristics import MAX_ROWS as SKINNY_ROWS
from xtrain_jax.generation.cache import UNBOUNDED, CacheKind
from xtrain_jax.generation.paged_cache import PagedCache
from xtrain_jax.generation.requests import SampleRequest
from xtrain_jax.generation.sizes import bucket, rounded_down, row_bucket

MIN_TOKENS = 256  # that the cache has room for in each row
# Each size of the cache compiles a loop, so it grows in large steps. Within its budget, each request gets
# room to double, or for `ROOM` more tokens, or for its row's share of `ROOM_ALONE`, whichever is most.
ROOM_ALONE, ROOM = 4096, 1024


def _end(request: SampleRequest, ahead: float) -> int:
    """Its length after `ahead` more tokens or after doubling, whichever is more, but within its budget."""
    return request.length + int(min(request.left, max(ahead, request.length)))


class MemoryBudget:
    """Grows `cache` within `memory` bytes, and always leaves room for any one request to end.

    Attributes:
      max_rows: the most rows that the call has a use for.
      spare: the bytes that no requests could need.
    """

    def __init__(
        self, queue: Sequence[SampleRequest], cache: PagedCache, max_rows: int, memory: float, slots: float
    ) -> None:
        """A step may cover `slots` over all its rows, filled or not."""
        self._cache, self._slots = cache, slots
        # With more rows than this, the longest request would still end last.
        useful = -(-sum(x.budget for x in queue) // max(x.budget for x in queue))
        self.max_rows = min(max_rows, row_bucket(min(len(queue), max(useful, SKINNY_ROWS))))

        longest = max(queue, key=lambda x: x.length + x.left)
        tokens = bucket(longest.length + longest.left, MIN_TOKENS)
        self._depth = max(len(x.prefixes) for x in queue) * cache.is_shared
        row = {kind: kind.pages(tokens) for kind in cache.pools}
        # A shared prefix adds its last page, or all of a ring that its request then overwrites.
        self._least = {
            kind: size + self._depth * (1 if kind.slots >= tokens else size) for kind, size in row.items()
        }
        self._memory = memory - cache.bytes_for(row)  # Prefill reads a copy of the tokens before its piece.
        if (needed := cache.bytes_for(self._least) + cache.bytes_for(row)) > memory:
            raise MemoryError(
                f"A prompt of {len(longest.prompt):,} tokens with {longest.budget:,} more needs "
                f"{needed / 2**20:,.2f} MiB for a cache of {tokens:,} tokens and a copy of it, "
                f"but {memory / 2**20:,.2f} MiB may be used. Lower max_tokens, shorten the prompt, or free "
                "some memory and raise any max_memory."
            )
        most = {kind: self._wanted(kind, queue, math.inf) for kind in row}
        self.spare = self._memory - cache.bytes_for(most)

    @property
    def rows(self) -> int:
        """The most that a step may have now."""
        return int(max(min(self.max_rows, self._slots / max(self._cache.tokens, 1)), 1))

    def _wanted(self, kind: CacheKind, queue: Sequence[SampleRequest], ahead: float) -> int:
        """Enough pages for whichever of the requests run together."""
        if not self._cache.is_shared:
            return kind.pages(bucket(_end(queue[0], ahead), MIN_TOKENS))

        def pages(start: int, stop: int) -> int:
            return kind.pages(stop) - (start // kind.page if kind.slots == UNBOUNDED else 0)

        own = (pages(len(x.prefix.ids) if x.prefix else 0, _end(x, ahead)) for x in queue)
        prefixes = (pages(x.start, len(x.ids)) for x in {x for request in queue for x in request.prefixes})
        total = sum(heapq.nlargest(self.max_rows, own)) + sum(
            heapq.nlargest(self.max_rows * self._depth, prefixes)
        )
        return bucket(max(total, self.max_rows * kind.pages(MIN_TOKENS)), 1)

    def grow(self, queue: Sequence[SampleRequest]) -> None:
        """For the requests that run or soon will. If memory is short, each pool gets a like share."""
        cache, ahead = self._cache, max(ROOM, ROOM_ALONE / self.max_rows)
        wanted = {kind: self._wanted(kind, queue, ahead) for kind in cache.pools}
        assured = {kind: max(len(pool), self._least[kind]) for kind, pool in cache.pools.items()}
        more = {kind: max(wanted[kind] - assured[kind], 0) for kind in wanted}
        share = (self._memory - cache.bytes_for(assured)) / max(cache.bytes_for(more), 1)
        pages = {}
        for kind, pool in cache.pools.items():
            allowed = wanted[kind] if share >= 1 else rounded_down(assured[kind] + int(share * more[kind]))
            pages[kind] = max(len(pool), min(wanted[kind], max(allowed, assured[kind])))
        cache.grow(max(cache.tokens, bucket(max(_end(x, ahead) for x in queue), MIN_TOKENS)), pages)
