"""Keeps a special token that is spelt inside a message as text, so that no message can forge a turn."""

import copy
import functools
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import tokenizers

THINK_TAGS = ("<think>", "</think>")  # A reply may hold these, as one way to give its reasoning.
_FIRST_ALIAS = 0xF0000  # of Unicode's private use


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Prefers the longest, as the tokenizers library does."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


class SpecialTokens:
    """A tokenizer's special tokens.

    To tell the template's tokens from a message's, the chat is rendered a second time with the latter
    `blanked`. The text is then encoded by a copy of the tokenizer that knows each special token only by an
    alias of the same length.
    """

    def __init__(self, backend: "tokenizers.Tokenizer") -> None:
        self._backend = backend
        self.by_id = {i: token for i, token in backend.get_added_tokens_decoder().items() if token.special}
        spellings = [token.content for token in self.by_id.values()]
        self.pattern = any_of(spellings)
        self.spellings = tuple(spellings)
        self._aliases = {text: chr(_FIRST_ALIAS + i) * len(text) for i, text in enumerate(sorted(spellings))}

    @functools.cached_property
    def safe_cuts(self) -> re.Pattern[str]:
        """Matches the special tokens before which a text may be cut, with no change to its tokens."""
        added = [token.content for token in self._backend.get_added_tokens_decoder().values()]
        inner = {match[0] for text in added for match in self.pattern.finditer(text, 1)}
        plain = (x for x in self.by_id.values() if not (x.lstrip or x.normalized or x.single_word))
        return any_of({token.content for token in plain} - inner)

    def are_spelt_in(self, value: Any) -> bool:
        """Whether any string or key of JSON data has a special token."""
        values, texts = [value], []
        for item in values:
            if isinstance(item, str):
                texts.append(item)
            elif isinstance(item, dict):
                values += item
                values += item.values()
            elif isinstance(item, list | tuple):
                values += item
        return self.pattern.search("\0".join(texts)) is not None

    def blanked(self, value: Any, keep: tuple[str, ...] = ()) -> Any:
        """JSON data with other text, of the same length even when escaped, for each special token."""
        if isinstance(value, str):
            return self.pattern.sub(
                lambda m: m[0] if m[0] in keep else re.sub(r"[^\"'\\\n]", "x", m[0]), value
            )
        if isinstance(value, dict):
            keep = THINK_TAGS if value.get("role") == "assistant" else ()
            return {self.blanked(key): self.blanked(item, keep) for key, item in value.items()}
        return [self.blanked(item, keep) for item in value] if isinstance(value, list | tuple) else value

    def aliased(self, text: str, blanked: str) -> str:
        """`text`, with an alias for each special token that the rendering of the `blanked` chat has too."""
        if len(text) != len(blanked) or any(alias in text for alias in self._aliases.values()):
            raise ValueError(
                "A message spells a special token, which cannot be told from the template's own. Remove it."
            )
        parts, end = [], 0
        for match in self.pattern.finditer(blanked):
            parts += text[end : match.start()], self._aliases[match[0]]
            end = match.end()
        return "".join(parts) + text[end:]

    @functools.cached_property
    def _with_aliases(self) -> tuple["tokenizers.Tokenizer", dict[int, int]]:
        """The copy of the tokenizer, and the id that each alias stands for."""
        import tokenizers

        backend, ids = copy.deepcopy(self._backend), {}
        backend.encode_special_tokens = True
        options = ("lstrip", "rstrip", "normalized")
        backend.add_tokens(
            [
                tokenizers.AddedToken(self._aliases[token.content], **{x: getattr(token, x) for x in options})
                for token in self.by_id.values()
            ]
        )
        for i, token in self.by_id.items():
            ids[backend.token_to_id(self._aliases[token.content])] = i
        return backend, ids

    def encode(self, aliased: str) -> tuple[list[int], list[tuple[int, int]]]:
        """The ids of an `aliased` text, and their offsets."""
        backend, originals = self._with_aliases
        encoding, ids, offsets = backend.encode(aliased, add_special_tokens=False), [], []
        for i, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            own = [originals.get(i, i)]
            if i in self.by_id and self.by_id[i].content in aliased[start:end]:
                # A Unigram model has the special tokens among its pieces, and finds them by itself.
                own = [part.id for letter in self.by_id[i].content for part in backend.model.tokenize(letter)]
            ids += own
            offsets += [(start, end)] * len(own)
        return ids, offsets
