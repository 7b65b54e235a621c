"""Text to token ids and back, from a tokenizer.json."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from xtrain_jax.models.hf.files import Source, first_line, locate, read_json, write_json

if TYPE_CHECKING:
    import tokenizers

TOKENIZER, SETTINGS = "tokenizer.json", "tokenizer_config.json"
SPECIAL_TOKENS, TEMPLATE = "special_tokens_map.json", "chat_template.jinja"
FILES = (TOKENIZER, SETTINGS, SPECIAL_TOKENS, TEMPLATE)


@dataclasses.dataclass(frozen=True, eq=False)
class Tokenizer:
    """Made by `load_tokenizer`.

    Attributes:
      backend: the tokenizers library's own object.
      origin: where it came from, for messages.
      special_tokens: their text by role, such as `"eos_token"`.
    """

    backend: "tokenizers.Tokenizer"
    origin: str
    special_tokens: Mapping[str, str] = dataclasses.field(default_factory=dict)
    chat_template: str | None = None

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

    def save(self, folder: Source) -> None:
        """Writes the files that `load_tokenizer` and transformers read."""
        folder = Path(folder).expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        (folder / TOKENIZER).write_text(self.backend.to_str(), encoding="utf-8")
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
        write_json(folder / SETTINGS, {**settings, **self.special_tokens})
        (folder / SPECIAL_TOKENS).unlink(missing_ok=True)  # An earlier tokenizer's would still be read.
        if self.chat_template is None:
            (folder / TEMPLATE).unlink(missing_ok=True)
        else:
            (folder / TEMPLATE).write_text(self.chat_template, encoding="utf-8")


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


def _special_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """Each is spelled as its text, or as an object with that `content`."""
    texts = {
        role: given.get("content") if isinstance(given, dict) else given for role, given in settings.items()
    }
    return {role: text for role, text in texts.items() if role.endswith("_token") and isinstance(text, str)}


def _chat_template(folder: Path, settings: dict[str, Any]) -> str | None:
    if (path := folder / TEMPLATE).is_file():
        try:
            return path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError:
            raise ValueError(f"{path} is not UTF-8 text. Download it again.") from None
    given = settings.get("chat_template")
    for choice in given if isinstance(given, list) else [{"name": "default", "template": given}]:
        match choice:
            case {"name": "default", "template": str(template)}:
                return template
    return None


def load_tokenizer(name_or_folder: Source) -> Tokenizer:
    """The tokenizer of a model, named as for `load_pretrained`, or the one in a tokenizer.json file."""
    import tokenizers

    if not (path := Path(name_or_folder).expanduser()).is_file():
        path = locate(name_or_folder, FILES) / TOKENIZER
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing. Save the model's tokenizer there, as a {TOKENIZER}.")
    definition = path.read_bytes()
    try:
        backend = tokenizers.Tokenizer.from_str(definition.decode("utf-8-sig"))
    except Exception as error:  # The library raises nothing narrower.
        raise ValueError(f"{path} is not a tokenizer ({first_line(error)}). Download it again.") from None
    # A file may ask for either, which would silently change a prompt.
    backend.no_truncation()
    backend.no_padding()
    older, settings = (read_json(path.parent / name, optional=True) for name in (SPECIAL_TOKENS, SETTINGS))
    special_tokens = _special_tokens(older) | _special_tokens(settings)
    return Tokenizer(backend, str(name_or_folder), special_tokens, _chat_template(path.parent, settings))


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
