"""From documents to words: a word is a token's id, with two flags in its top bits."""

import dataclasses
import datetime
import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from xtrain_jax.models.tokenizer import Tokenizer, byte_tokenizer
from xtrain_jax.training.data.prefetch import prefetched
from xtrain_jax.training.data.sources import Chat, Piece

GROUP = 1 << 21  # characters that go to the tokenizer at once
# Some templates write today's date. With the real one, a run's data would differ when it is resumed.
TODAY = datetime.datetime(2025, 1, 1)
PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message.role + ':\\n' + message.content + (eos_token or '') + '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant:\\n' }}{% endif %}"
)


@dataclasses.dataclass(frozen=True)
class WordFormat:
    """`first` flags the first token of a document, and `given` a token that the model need not predict."""

    bits: int

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(f"<u{self.bits // 8}")

    @property
    def first(self) -> int:
        return 1 << self.bits - 1

    @property
    def given(self) -> int:
        return 1 << self.bits - 2


class Encoded(NamedTuple):
    """A chat or a piece of text. The words at `turn_ends` are to be learnt too, though flagged `given`."""

    words: np.ndarray
    is_chat: bool = False
    turn_ends: Sequence[int] = ()


@dataclasses.dataclass(frozen=True)
class _Rendered:
    """A chat as text. `replies` has the start and the end of each reply, in characters."""

    text: str
    replies: list[tuple[int, int]]


def with_chat_template(tokenizer: Tokenizer) -> Tokenizer:
    """`tokenizer`, with a plain template if it has none of its own."""
    if tokenizer.chat_template:
        return tokenizer
    return dataclasses.replace(tokenizer, chat_template=PLAIN_TEMPLATE)


def _render(tokenizer: Tokenizer, chat: Chat) -> _Rendered:
    """The replies go through the template between NULs, inside any space that it may trim."""

    def marked(message: dict[str, Any]) -> dict[str, Any]:
        text = message["content"]
        start = len(text) - len(text.lstrip())
        end = max(start, len(text.rstrip()))
        return message | {"content": "\0".join((text[:start], text[start:end], text[end:]))}

    messages = [marked(m) if m["role"] == "assistant" else m for m in chat.messages]
    try:
        text = tokenizer.render_chat(messages, add_generation_prompt=False, strftime_now=TODAY.strftime)
    except ValueError as error:
        raise ValueError(f"{chat.where} does not suit the chat template: {error}") from None
    parts = text.split("\0")
    if len(parts) != 1 + 2 * sum(m["role"] == "assistant" for m in messages):
        raise ValueError(
            f"{chat.where} has a reply that the chat template rewrites, so its tokens cannot be found. "
            'Give this record as "text".'
        )
    ends = list(itertools.accumulate(map(len, parts)))
    return _Rendered("".join(parts), list(zip(ends[:-1:2], ends[1::2], strict=True)))


class Encoder:
    """Tokenises on one thread, which the tokenizer spreads over all cores, while the caller's reads."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, backend = with_chat_template(tokenizer), tokenizer.backend
        definition = backend.to_str()
        self._is_bytes = definition == byte_tokenizer().backend.to_str()
        with tokenizer.encoding_errors():
            probe = backend.encode("a")
        self._opening = probe.ids[: sum(itertools.takewhile(bool, probe.special_tokens_mask))]
        self._closing = [] if tokenizer.eos_id is None else [tokenizer.eos_id]
        self._special = {i for i, token in backend.get_added_tokens_decoder().items() if token.special}
        self.format = WordFormat(16 if tokenizer.vocab_size <= WordFormat(16).given else 32)
        described = (definition, tokenizer.eos_id, self._tokenizer.chat_template)
        self.digest = hashlib.sha256(repr(described).encode()).hexdigest()[:16]

    def _groups(self, items: Iterable[Piece | Chat]) -> Iterator[list[Piece | _Rendered]]:
        group, size = [], 0
        for item in items:
            group.append(_render(self._tokenizer, item) if isinstance(item, Chat) else item)
            if (size := size + len(group[-1].text) + 64) >= GROUP:  # Even the shortest takes some memory.
                yield group
                group, size = [], 0
        yield group

    def _tokenise(self, group: list[Piece | _Rendered]) -> Iterable[tuple[Piece | _Rendered, Any]]:
        backend, has_chat = self._tokenizer.backend, any(isinstance(item, _Rendered) for item in group)
        if self._is_bytes and not has_chat:
            return zip(group, itertools.repeat(None))
        encode = backend.encode_batch if has_chat else backend.encode_batch_fast  # Only chats need offsets.
        with self._tokenizer.encoding_errors():
            return zip(group, encode([item.text for item in group], add_special_tokens=False), strict=True)

    def _text_words(self, piece: Piece, encoding: Any) -> np.ndarray:
        if encoding is None:
            words = np.frombuffer(piece.text.encode(), np.uint8).astype(self.format.dtype)
        else:
            ids = self._opening * piece.starts + encoding.ids + self._closing * piece.ends
            words = np.array(ids, self.format.dtype)
        if piece.starts:
            words[:1] |= self.format.first
        return words

    def _chat_words(self, chat: _Rendered, encoding: Any) -> Encoded:
        """The model learns each reply and the token after it, which ends the turn.

        If only white space lies between a reply and a special token, the turn runs on through that token.
        """
        ids = np.array(encoding.ids, self.format.dtype)
        starts, ends = np.array(encoding.offsets).reshape(-1, 2).T
        words, turn_ends = ids | self.format.given, []
        for start, end in chat.replies:
            after = int(np.searchsorted(starts, end))
            reply = slice(np.searchsorted(ends, start, "right"), after + 1)
            words[reply] = ids[reply]
            visible = (i for i in range(after, len(ids)) if chat.text[starts[i] : ends[i]].strip())
            if (last := next(visible, None)) is not None and ids[last] in self._special:
                turn_ends += range(after + 1, last + 1)
        words[:1] |= self.format.first
        return Encoded(words, is_chat=True, turn_ends=turn_ends)

    def words(self, items: Iterable[Piece | Chat]) -> Iterator[Encoded]:
        for group in prefetched(self._tokenise, self._groups(items), ahead=1):
            for item, encoding in group:
                if isinstance(item, Piece):
                    yield Encoded(self._text_words(item, encoding))
                else:
                    yield self._chat_words(item, encoding)
