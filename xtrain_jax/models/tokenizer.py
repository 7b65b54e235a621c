"""Text to token ids and back, from a tokenizer.json."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from xtrain_jax.models.hf import atomic, tokenizer_files
from xtrain_jax.models.hf.files import Contents, Source, first_line, write_files
from xtrain_jax.models.special_tokens import SpecialTokens

if TYPE_CHECKING:
    import tokenizers

    from xtrain_jax.models.chat import Message, Rendering

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


def _with_reasoning_fields(message: "Message") -> "Message":
    """Templates read a message's reasoning under different names."""
    for field in REASONING_FIELDS:
        if (reasoning := message.get(field)) is not None:
            return {"thinking": reasoning, **message, "reasoning_content": reasoning}
    return message


@dataclasses.dataclass(frozen=True, eq=False)
class Tokenizer:
    """Made by `load_tokenizer`.

    Attributes:
      backend: the tokenizers library's own object.
      origin: where it came from, for messages.
      special_tokens: their text by role, such as `"eos_token"`.
      chat_template: the default template.
      named_templates: the others, by default those of `source_files`. One named `"tool_use"` is the default
        for a chat with tools.
      source_files: the files that it was loaded from. `save` keeps what the other fields leave unchanged.
    """

    backend: "tokenizers.Tokenizer"
    origin: str
    special_tokens: Mapping[str, str] = dataclasses.field(default_factory=dict)
    chat_template: str | None = None
    source_files: Contents = dataclasses.field(default_factory=dict, repr=False)
    named_templates: Mapping[str, str] | None = None

    @property
    def vocab_size(self) -> int:
        """One more than the largest id. A model's tables are often padded beyond it."""
        return max(self.backend.get_vocab().values(), default=-1) + 1

    @property
    def eos_id(self) -> int | None:
        token = self.special_tokens.get("eos_token")
        return None if token is None else self.backend.token_to_id(token)

    @functools.cached_property
    def special(self) -> SpecialTokens:
        return SpecialTokens(self.backend)

    @functools.cached_property
    def affixes(self) -> tuple[list[int], list[int]]:
        """The ids that the tokenizer adds before a text, and those that it adds after one."""
        import tokenizers

        probe = tokenizers.Encoding()
        probe.pad(1, pad_id=(text := 2**32 - 1))
        ids = self.backend.post_process(probe).ids
        return ids[: ids.index(text)], ids[ids.index(text) + 1 :]

    @functools.cached_property
    def templates(self) -> dict[str, str]:
        """All the chat templates, by name."""
        named = self.named_templates
        named = tokenizer_files.chat_templates(self.source_files) if named is None else named
        return {name: x for name, x in {**named, "default": self.chat_template}.items() if x is not None}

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
        """The ids of `text`, by default with any that the tokenizer adds, such as Llama's first token.

        Those that the text already begins or ends with are not added again.
        """
        if not isinstance(text, str):
            raise TypeError(f"text must be one string; got {type(text).__name__}. Encode each text alone.")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(
                f"The text is not valid Unicode at character {error.start}. Give UTF-8."
            ) from None
        with self.encoding_errors():
            ids = self.backend.encode(text, add_special_tokens=False).ids
        before, after = self.affixes if add_special_tokens else ([], [])
        return before * (ids[: len(before)] != before) + ids + after * (ids[-len(after) :] != after)

    def decode(self, ids: Iterable[int], *, skip_special_tokens: bool = True) -> str:
        """Ids that have no token, such as a model's padding rows, give no text."""
        try:
            ids = [int(token) for token in ids]
        except TypeError:
            raise TypeError(
                f"ids must be one list of token ids; got {ids!r:.60}. Decode each list alone."
            ) from None
        if outside := [token for token in ids if not 0 <= token < 2**32]:
            raise ValueError(
                f"ids must be from 0 to {self.vocab_size - 1}; got {outside[0]}. Leave out ignored labels."
            )
        return self.backend.decode(ids, skip_special_tokens=skip_special_tokens)

    def spelling(self, ids: Iterable[int]) -> str:
        """The tokens as the vocabulary spells them, which for special tokens is their text."""
        return "".join(self.backend.id_to_token(token) or "" for token in ids)

    def _template(self, name: str | None, has_tools: bool) -> str:
        templates = self.templates
        name = name or ("tool_use" if has_tools and "tool_use" in templates else "default")
        if name in templates:
            return templates[name]
        if templates:
            raise ValueError(
                f"{self.origin} has no chat template named {name}, but has {', '.join(templates)}."
            )
        raise ValueError(f"{self.origin} has no chat template. Give plain text, or use a chat model.")

    def trace_chat(
        self, messages: Sequence["Message"], *, template: str | None = None, **variables: Any
    ) -> "Rendering":
        """The text of `render_chat`, with the part of it that each message gave."""
        from xtrain_jax.models import chat

        listed = list(messages)
        if not all(isinstance(message, Mapping) for message in listed):
            raise TypeError(
                f'messages must be a list like [{{"role": "user", "content": "Hi"}}]; got {messages!r:.60}.'
            )
        source = self._template(template, variables.get("tools") is not None)
        variables = {**self.special_tokens, "add_generation_prompt": True, **variables}
        return chat.render(source, self.origin, list(map(_with_reasoning_fields, listed)), **variables)

    def render_chat(
        self, messages: Sequence[Mapping[str, Any]], *, add_generation_prompt: bool = True, **variables: Any
    ) -> str:
        """The text of messages like `{"role": "user", "content": "Hello"}`, by default up to the reply.

        `template` names one of `templates`. Other keywords, such as `tools` or `enable_thinking`, go to
        the template.
        """
        return self.trace_chat(messages, add_generation_prompt=add_generation_prompt, **variables).text

    def aliased_chat(self, text: str, messages: Sequence["Message"], **options: Any) -> str | None:
        """What `special.encode` needs for the chat's `text`, or None if no message spells a special token."""
        given = {"messages": messages} | {x: options[x] for x in ("tools", "documents") if x in options}
        if not self.special.are_spelt_in(given):
            return None
        return self.special.aliased(text, self.render_chat(**options | self.special.blanked(given)))

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> list[int]:
        """The ids of `render_chat`. Only the template writes special tokens: one in a message stays text."""
        text = self.render_chat(messages, **options)
        ids = self.encode(text, add_special_tokens=False)
        aliased = self.aliased_chat(text, messages, **options)
        return ids if aliased is None else self.special.encode(aliased)[0]

    def _markers(self, text: str) -> list[int]:
        """The added tokens and control characters of `text`."""
        added, markers = self.backend.get_added_tokens_decoder(), []
        for token in self.encode(text, add_special_tokens=False):
            own = self.decode([token], skip_special_tokens=False).strip()
            if (token in added or not own.isprintable()) and own and own in text:  # The unknown token is not.
                markers.append(token)
        return markers

    def end_of_turn_ids(self) -> tuple[int, ...]:
        """The tokens with which the chat template ends a reply: within a chat, at its end, and after a call.

        Each is an added token or a control character. No other can be a stop token, because a reply may
        contain it. Nor can one that also ends a reply's reasoning.
        """
        # Digits survive any escaping or change of case.
        texts = [f"90817263{i}" for i in range(6)]
        roles = ("system", "user", "assistant", "user", "assistant")
        messages = [{"role": role, "content": text} for role, text in zip(roles, texts[:5], strict=True)]
        call = {"type": "function", "function": {"name": "f", "arguments": {"x": texts[2]}}}

        def markers(chat: Sequence["Message"], start: str, stop: str) -> list[int]:
            try:
                text = self.render_chat(chat, add_generation_prompt=False)
            except ValueError:  # A template may refuse some chats.
                return []
            return self._markers(text.partition(start)[2].partition(stop)[0])

        for chat in (messages[1:], messages, messages[1:3]):
            if ends := markers(chat, texts[2], texts[3])[:1] + markers(chat, texts[4], texts[3])[:1]:
                break
        question, reply = messages[1:3]
        after_call = markers([question, reply | {"content": "", "tool_calls": [call]}], texts[2], texts[3])
        if not set(after_call) & set(ends):
            ends += after_call[-1:]
        inner = markers([question, reply | {"reasoning_content": texts[5]}], texts[5], texts[2])
        return tuple(dict.fromkeys([token for token in ends if token not in inner] or ends))

    def files(self) -> Contents:
        """What `save` writes, by file name."""
        return tokenizer_files.contents(self.source_files, self.backend, self.special_tokens, self.templates)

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
