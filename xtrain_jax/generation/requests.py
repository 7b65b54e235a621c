"""What the host knows of each sample: its prompt, its seed, its tokens so far and why it ended."""

import bisect
import collections
import dataclasses
import functools
import hashlib
from collections.abc import Collection, Sequence
from typing import Literal

import numpy as np

from xtrain_jax.generation.pages import PageTable
from xtrain_jax.models.tokenizer import Tokenizer

type FinishReason = Literal["stop_token", "stop_string", "max_tokens", "context"]

_CONTEXT_TOKENS = 8


@dataclasses.dataclass(frozen=True)
class Completion:
    """What `generate` drew for one sample of a prompt.

    Attributes:
      tokens: the new ids, with the stop token or the token that completed a stop string.
      log_probs: with `details`, the model's for each token, as `xt.log_probs` gives them: at temperature 1,
        with no penalty or filter.
      finish_reason: `"stop_token"`, `"stop_string"`, `"max_tokens"` or `"context"`.
      text: with a `tokenizer`, the text up to the stop token or the stop string.
    """

    tokens: list[int]
    log_probs: list[float] | None
    finish_reason: FinishReason
    text: str | None


@dataclasses.dataclass(frozen=True, eq=False)
class Prefix:
    """Ids that are read into the cache after those of `parent`, which they begin with."""

    ids: np.ndarray
    parent: "Prefix | None" = None

    @property
    def start(self) -> int:
        """The first position that it adds."""
        return len(self.parent.ids) if self.parent else 0

    @property
    def chain(self) -> list["Prefix"]:
        """From the shortest of its ancestors to itself."""
        return [*(self.parent.chain if self.parent else ()), self]


@dataclasses.dataclass(eq=False)
class SampleRequest:
    """Its `pages` hold `cached` of its ids. The last is left for the decoding loop, as if it were drawn."""

    index: int
    prompt: np.ndarray
    budget: int
    out_of_budget: FinishReason
    seed: np.ndarray
    prefix: Prefix | None = None
    pages: PageTable = dataclasses.field(default_factory=dict)
    cached: int = 0
    tokens: list[int] = dataclasses.field(default_factory=list)
    log_probs: list[float] = dataclasses.field(default_factory=list)
    finish_reason: FinishReason | None = None

    @property
    def length(self) -> int:
        """The ids that must be cached before the next draw."""
        return len(self.prompt) + len(self.tokens) - 1

    @property
    def prefixes(self) -> list[Prefix]:
        return self.prefix.chain if self.prefix else []

    @property
    def left(self) -> int:
        return self.budget - len(self.tokens)

    @property
    def ids(self) -> np.ndarray:
        return np.concatenate([self.prompt, np.array(self.tokens, np.int32)])

    @property
    def next_id(self) -> int:
        drawn = self.cached - len(self.prompt)
        return self.prompt[self.cached] if drawn < 0 else self.tokens[drawn]


def seeds(keys: np.ndarray, prompts: Sequence[np.ndarray], n: int) -> list[np.ndarray]:
    """For each sample, a hash of its key's data, its prompt and its number.

    With one key for all, a prompt's repeats are numbered as further samples of it.
    """
    samples, found = collections.Counter(), []
    for i, prompt in enumerate(prompts):
        text = prompt.astype("<i4").tobytes()
        key, counter = (keys, text) if keys.ndim == 1 else (keys[i], i)
        for _ in range(n):
            data = np.array([*key, samples[counter]], "<u4").tobytes() + text
            found.append(np.frombuffer(hashlib.blake2b(data, digest_size=8).digest(), "<u4"))
            samples[counter] += 1
    return found


@dataclasses.dataclass(frozen=True)
class Endings:
    """When a request ends, and what it then gives."""

    stop_tokens: Collection[int]
    stop_strings: Sequence[str]
    tokenizer: Tokenizer | None
    has_log_probs: bool

    def _text(self, before: list[int], ids: list[int], *, special: bool) -> str:
        """They are decoded after some whole characters, since some decoders drop a space that comes first."""
        assert self.tokenizer is not None
        decode = functools.partial(self.tokenizer.decode, skip_special_tokens=not special)
        while (whole := decode(before + ids)).startswith("\ufffd") and before:
            before = before[1:]
        return whole[len(decode(before).rstrip("\ufffd")) :]

    def _stop_count(self, request: SampleRequest, old: int) -> int | None:
        """How many of its tokens it takes to complete a stop string, which the first `old` did not."""
        # A token has at least one byte, so the earlier ones need not be decoded again.
        first = max(old - max(len(stop.encode()) for stop in self.stop_strings), 0)
        before = (request.prompt[-_CONTEXT_TOKENS:].tolist() + request.tokens[:first])[-_CONTEXT_TOKENS:]

        def has_stop(count: int) -> bool:
            text = self._text(before, request.tokens[first:count], special=True)
            return any(stop in text for stop in self.stop_strings)

        count = len(request.tokens)
        return bisect.bisect_left(range(count), True, old, key=has_stop) if has_stop(count) else None

    def extend(self, request: SampleRequest, tokens: list[int], log_probs: list[float]) -> list[int]:
        """Gives `request` those of the tokens that come before its end, and returns them."""
        old = len(request.tokens)
        request.tokens += tokens
        request.log_probs += log_probs
        if self.stop_strings and (count := self._stop_count(request, old)) is not None:
            del request.tokens[count:], request.log_probs[count:]
            request.finish_reason = "stop_string"
        elif tokens[-1] in self.stop_tokens:
            request.finish_reason = "stop_token"
        elif not request.left:
            request.finish_reason = request.out_of_budget
        request.cached = request.length
        return request.tokens[old:]

    def completion(self, request: SampleRequest) -> Completion:
        tokens, reason, text = request.tokens, request.finish_reason or request.out_of_budget, None
        if self.tokenizer is not None:
            said = tokens[:-1] if reason == "stop_token" else tokens
            text = self._text(request.prompt[-_CONTEXT_TOKENS:].tolist(), said, special=False)
            text = text[: min((text.index(x) for x in self.stop_strings if x in text), default=None)]
        return Completion(tokens, request.log_probs if self.has_log_probs else None, reason, text)
