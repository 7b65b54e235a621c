"""Text to token ids and back, from a tokenizer.json."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from xtrain_jax.models.hf import atomic, tokenizer_files
from xtrain_jax.models.hf.files import Contents, Source, first_line, write_files

if TYPE_CHECKING:
    import tokenizers


@dataclasses.dataclass(frozen=True, eq=False)
class Tokenizer:
    """Made by `load_tokenizer`.

    Attributes:
      backend: the tokenizers library's own object.
      origin: where it came from, for messages.
      special_tokens: their text by role, such as `"eos_token"`.
      source_files: the files that it was loaded from. `save` keeps what the other fields leave unchanged.
    """

    backend: "tokenizers.Tokenizer"
    origin: str
    special_tokens: Mapping[str, str] = dataclasses.field(default_factory=dict)
    chat_template: str | None = None
    source_files: Contents = dataclasses.field(default_factory=dict, repr=False)

    @property
    def vocab_size(self) -> int:
        """One more than the largest id. A model's tables are often padded beyond it."""
        return max(self.backend.get_vocab().values(), default=-1) + 1

    @property
    def eos_id(self) -> int | None:
        token = self.special_tokens.get("eos_token")
        return None if token is None else self.backend.token_to_id(token)

    @contextlib.contextmanager
    def encoding_errors(self) -> Iterator[None]:
        """Around `backend`'s encoding, which fails on an unknown word if it has no token for one."""
        try:
            yield
        except Exception as error:  # The library raises nothing narrower.
            raise ValueError(
                f"The tokenizer of {self.origin} cannot encode the text ({first_line(error)}). "
                "Give it a token for unknown text, or use another."
            ) from None

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """The ids of `text`, by default with any that the tokenizer adds, such as Llama's first token."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(
                f"The text is not valid Unicode at character {error.start}. Give UTF-8."
            ) from None
        with self.encoding_errors():
            return self.backend.encode(text, add_special_tokens=add_special_tokens).ids

    def decode(self, ids: Iterable[int], *, skip_special_tokens: bool = True) -> str:
        """Ids that have no token, such as a model's padding rows, give no text."""
        ids = [int(token) for token in ids]
        if outside := [token for token in ids if not 0 <= token < 2**32]:
            raise ValueError(
                f"ids must be from 0 to {self.vocab_size - 1}; got {outside[0]}. Leave out ignored labels."
            )
        return self.backend.decode(ids, skip_special_tokens=skip_special_tokens)

    def render_chat(
        self, messages: Sequence[Mapping[str, Any]], *, add_generation_prompt: bool = True, **variables: Any
    ) -> str:
        """The text of messages like `{"role": "user", "content": "Hello"}`, by default up to the reply."""
        from xtrain_jax.models import chat

        if self.chat_template is None:
            raise ValueError(f"{self.origin} has no chat template. Give plain text, or use a chat model.")
        variables = {**self.special_tokens, "add_generation_prompt": add_generation_prompt, **variables}
        return chat.render(self.chat_template, self.origin, messages=messages, **variables)

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> list[int]:
        """The ids of `render_chat`. The template writes the special tokens, so none is added twice."""
        return self.encode(self.render_chat(messages, **options), add_special_tokens=False)

    def end_of_turn_ids(self) -> tuple[int, ...]:
        """The tokens with which the chat template ends a reply, within a chat and at its end.

        Each is the first added token or control character after the reply. No other token can be a stop
        token, because a reply may contain it.
        """
        added = {token.content for token in self.backend.get_added_tokens_decoder().values()}
        # Digits survive any escaping or change of case.
        texts = [f"90817263{i}" for i in range(5)]
        roles = ("system", "user", "assistant", "user", "assistant")
        messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]
        for chat in (messages[1:], messages, messages[1:3]):  # A template may refuse some of them.
            with contextlib.suppress(ValueError):
                rendered, ends = self.render_chat(chat, add_generation_prompt=False), []
                for reply in (texts[2], texts[4]):
                    after = rendered.partition(reply)[2].partition(texts[3])[0]
                    for token in self.encode(after, add_special_tokens=False):
                        text = self.decode([token], skip_special_tokens=False)
                        is_marker = self.backend.id_to_token(token) in added or not text.strip().isprintable()
                        if is_marker and text.strip() and text.strip() in after:  # The unknown token is not.
                            ends.append(token)
                            break
                return tuple(dict.fromkeys(ends))
        return ()

    def files(self) -> Contents:
        """What `save` writes, by file name."""
        return tokenizer_files.contents(
            self.source_files, self.backend, self.special_tokens, self.chat_template
        )

    def save(self, folder: Source) -> None:
        """Writes the files that `load_tokenizer` and transformers read, replacing an earlier tokenizer's."""
        with atomic.replacing(Path(folder).expanduser(), tokenizer_files.existing) as staging:
            write_files(staging, self.files())


class TextStream:
    """The text of tokens as they come. A character that is split across tokens waits until it is whole.

    >>> stream = TextStream(byte_tokenizer())
    >>> [stream.push([byte]) for byte in "né".encode()]
    ['n', '', 'é']
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int] = ()) -> None:
        # Tokens are decoded after those before them, since some decoders drop a space that comes first.
        self._tokenizer, self._before, self._waiting = tokenizer, list(prompt), []

    def _text(self) -> str:
        decode = self._tokenizer.decode
        return decode(self._before + self._waiting)[len(decode(self._before)) :]

    def push(self, ids: Iterable[int]) -> str:
        """The text that these tokens complete."""
        pieces = []
        for token in ids:
            self._waiting.append(token)
            if (text := self._text()) and not text.endswith("\ufffd"):
                pieces.append(self.flush())
        return "".join(pieces)

    def flush(self) -> str:
        """The text that is still waiting, with U+FFFD for an unfinished character."""
        text = self._text()
        self._before, self._waiting = self._waiting or self._before, []
        return text


def load_tokenizer(name_or_folder: Source) -> Tokenizer:
    """The tokenizer of a model, named as for `load_pretrained`, or the one in a tokenizer.json file."""
    backend, files = tokenizer_files.read(name_or_folder)
    template = tokenizer_files.chat_templates(files).get("default")
    return Tokenizer(backend, str(name_or_folder), tokenizer_files.special_tokens(files), template, files)


def byte_tokenizer() -> Tokenizer:
    """The tokenizer whose ids are the bytes of UTF-8.

    >>> byte_tokenizer().encode("né")
    [110, 195, 169]
    """
    import tokenizers

    # `ByteLevel` spells a printable byte as its Latin-1 character, and the others in order from U+0100.
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    substitutes = (letter for letter in letters if ord(letter) > 255)
    vocabulary = {chr(byte) if chr(byte) in letters else next(substitutes): byte for byte in range(256)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return Tokenizer(backend, "the byte tokenizer")
