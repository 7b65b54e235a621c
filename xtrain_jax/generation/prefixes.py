"""Finding the prefixes that prompts share, with each other or with the last call's."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from xtrain_jax.generation.paged_cache import Contents, PagedCache
from xtrain_jax.generation.requests import Prefix, SampleRequest
from xtrain_jax.generation.sizes import MAX_STEPS

# A prefix that is not the whole of its prompts costs a pass of its own. So it must have so many tokens, and
# save so many over all its prompts.
MIN_SHARED, MIN_SAVED = 16, 512
MAX_DEPTH = 2  # of such prefixes within one another. Each holds pages of its own.


def _common_length(a: np.ndarray, b: np.ndarray) -> int:
    size = min(len(a), len(b))
    return int(np.append(a[:size] != b[:size], True).argmax())


def _rank(request: SampleRequest) -> tuple[int, ...]:
    """The longest go first, so that the last rows end together."""
    return -request.budget, -request.length, request.index


def queued(
    requests: Sequence[SampleRequest], root: Prefix | None, prefill: bool = True
) -> list[SampleRequest]:
    """Sets each request's `prefix`, and orders them so that those which share one are neighbours.

    In sorted order, a node of the prompts' trie is a range, which is split where neighbours share least.
    Without `prefill` each row reads its own prompt, so they share only `root`.
    """
    ordered = sorted(requests, key=lambda request: request.prompt[:-1].tobytes())
    texts = [request.prompt[:-1] for request in ordered]
    shared = np.array([_common_length(*pair) for pair in itertools.pairwise(texts)], int)
    differs = shared < [len(text) for text in texts[1:]]
    ranges, ranks = [(0, len(texts), root, ())], {}
    while ranges:
        first, stop, prefix, rank = ranges.pop()
        pairs, start = slice(first, stop - 1), len(prefix.ids) if prefix else 0
        length, others = int(shared[pairs].min(initial=len(texts[first]))), differs[pairs].sum()
        is_worth = (
            len(rank) < MAX_DEPTH and length - start >= MIN_SHARED and others * (length - start) >= MIN_SAVED
        )
        if prefill and (is_worth or (not others and stop - first > 1 and length > start)):
            prefix, rank = (
                Prefix(texts[first][:length], prefix),
                (*rank, min(map(_rank, ordered[first:stop]))),
            )
        if others:
            cuts = first + 1 + np.flatnonzero((shared[pairs] == length) & differs[pairs])
            ranges += [(*ends, prefix, rank) for ends in itertools.pairwise([first, *cuts, stop])]
            continue
        for request in ordered[first:stop]:
            request.prefix, ranks[request] = prefix, (*rank, _rank(request))
    return sorted(requests, key=ranks.__getitem__)


class PromptCache:
    """Keeps one prompt's cache from one call of `generate` to the next, as for the turns of a chat.

    Give each call the whole text. It reads only what follows the start that it shares with the last one.
    Another config, other weights, another `window` or another `fp8_cache` start afresh.

    Attributes:
      reused: how many of its prompt's tokens the last call did not have to read.
    """

    def __init__(self) -> None:
        self.reused = 0
        self._kept: tuple[np.ndarray, Contents, bool] | None = None
        self._settings, self._weights = None, []

    def _recall(self, settings: Any, params: Any, ids: np.ndarray) -> dict[Prefix, Contents]:
        """The prefix of `ids` that it holds for this model, if any, with its keys and values."""
        weights = jax.tree.leaves(params)
        settings = settings, jax.tree.structure(params)
        if settings != self._settings or not all(map(operator.is_, weights, self._weights)):
            self._kept, self._settings, self._weights = None, settings, weights
        self.reused = 0
        if self._kept is None:
            return {}
        held, row, can_rewind = self._kept
        if (length := _common_length(held, ids)) and (can_rewind or length == len(held)):
            self.reused = length
        return {Prefix(ids[:length]): row} if self.reused else {}

    def _update(self, cache: PagedCache, request: SampleRequest) -> None:
        """Copies the cache of `request` at its end if that can be rewound, and else before its reply.

        The next prompt may spell the reply differently, and a row runs on for some steps after its end.
        """
        if request.finish_reason is not None:
            is_due = cache.can_rewind(request.length + min(request.left, MAX_STEPS))
        else:
            is_due = request.cached == len(request.prompt) - 1
            is_due &= not cache.can_rewind(request.length + request.left)
        if is_due:
            length = min(request.cached, cache.tokens - 1)
            self._kept = request.ids[:length], cache.read(request.pages), cache.can_rewind(length)
