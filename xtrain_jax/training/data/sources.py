"""Text files, folders of them and JSON Lines, read a piece at a time so that memory stays flat."""

import codecs
import io
import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TextIO

TEXT_SUFFIXES = (".txt", ".text", ".md", ".rst")
RECORD_SUFFIXES = (".jsonl", ".ndjson")
ROLES = ("system", "developer", "user", "assistant", "tool")
MAX_RECORD = 1 << 24  # characters in one line of JSON
PIECE = 1 << 14  # characters; a longer document is tokenised in pieces, which run in parallel

# Tokenizers start a new token between a word and the space after it, so a cut there changes nothing.
_CUTS = (re.compile(r".*\w(?=\s)", re.DOTALL), re.compile(r".*\S(?=\s)", re.DOTALL))
_JSON_TYPES = {dict: "an object", list: "a list", str: "a string", bool: "a boolean", type(None): "null"}


class Piece(NamedTuple):
    """Some of a document's text, and whether the document starts or ends with it."""

    text: str
    starts: bool
    ends: bool


class Chat(NamedTuple):
    """A conversation with at least one reply. `where` names its file and line."""

    messages: list[dict[str, Any]]
    where: str


def _files_under(folder: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise error

    for parent, folders, names in folder.walk(on_error=refuse):
        is_run = {"run.json", "metrics.jsonl"} <= set(names)  # its own output is no text to train on
        folders[:] = [] if is_run else sorted(name for name in folders if not name.startswith("."))
        for name in [] if is_run else sorted(names):
            if not name.startswith(".") and name.lower().endswith(TEXT_SUFFIXES + RECORD_SUFFIXES):
                yield parent / name


def find_files(paths: Sequence[str | os.PathLike[str]]) -> list[Path]:
    """`paths`, with each folder replaced by the text and JSON Lines files under it, in order of name."""
    files = []
    try:
        for path in map(Path, paths):
            files += (found := list(_files_under(path)) if path.is_dir() else [path])
            if not found:
                suffixes = ", ".join(TEXT_SUFFIXES + RECORD_SUFFIXES)
                raise ValueError(f"{path} has no file that ends in {suffixes}. Name the files themselves.")
        for path in files:
            if path.stat() and not path.is_file():
                raise ValueError(f"{path} is not a regular file. Save its text to one, and name that.")
    except OSError as error:
        raise ValueError(f"cannot read {error.filename}: {error.strerror}. Name a text file.") from None
    return files


def builtin_text(folder: Path) -> Path:
    """A file in `folder` with the help topics that come with Python."""
    from pydoc_data.topics import topics  # half a megabyte, so only when needed

    text = "\n".join(topics.values()).encode()
    path = folder / f"python-help-topics-{len(text)}.txt"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        (partial := path.with_suffix(f".{os.getpid()}")).write_bytes(text)
        partial.replace(path)
    return path


def _pieces(blocks: Iterator[str]) -> Iterator[Piece]:
    """The document that `blocks` make up. Only its last piece may be empty."""
    held, starts = next(blocks, ""), True
    for block in blocks:
        if block.strip() or len(held) > MAX_RECORD:  # Blank lines that end a file stay with its last piece.
            cut = next((match.end() for pattern in _CUTS if (match := pattern.match(held))), 0)
            cut = cut if cut > len(held) - PIECE else len(held)
            yield Piece(held[:cut], starts, False)
            held, starts = held[cut:], False
        held += block
    yield Piece(held, starts, True)


def _text(file: TextIO) -> Iterator[Piece]:
    """One document, without the blank lines at either end, and with a final newline."""

    def blocks() -> Iterator[str]:
        line = 1
        while (block := file.readline(PIECE)).isspace():
            line += block.count("\n")
        block += file.read(PIECE - len(block))
        while block:
            if "\0" in block:
                line += block.partition("\0")[0].count("\n")
                raise UnicodeError(f"line {line} holds a NUL character")
            line += block.count("\n")
            yield block
            block = file.read(PIECE)

    for piece in _pieces(blocks()):
        if not piece.ends:
            yield piece
        elif piece.text:
            yield piece._replace(text=piece.text.rstrip() + "\n")


def _kind(value: Any) -> str:
    return _JSON_TYPES.get(type(value), "a number")


def _string(record: Any, field: str, where: str, advice: str = "") -> str:
    if not isinstance(record, dict):
        raise ValueError(f'{where} is {_kind(record)}, but must be an object with "{field}".')
    if field not in record:
        fields = ", ".join(json.dumps(name[:40], ensure_ascii=False) for name in list(record)[:8]) or "none"
        raise ValueError(f'{where} has no "{field}" field; it has {fields}.{advice}')
    if not isinstance(text := record[field], str):
        raise ValueError(f'{where} has {_kind(text)} as its "{field}", which must be a string.')
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = ascii(text[error.start])
        raise ValueError(f'{where} has half of a surrogate pair, {half}, in "{field}". Remove it.') from None
    return text


def _chat(messages: Any, where: str) -> Chat:
    if not isinstance(messages, list):
        raise ValueError(f'{where} has {_kind(messages)} as its "messages", which must be a list.')
    for number, message in enumerate(messages, 1):
        place = f"{where} message {number},"
        if (role := _string(message, "role", place)) not in ROLES:  # A misspelt reply would not be learnt.
            raise ValueError(f"{place} has the role {role[:40]!r}, which must be one of {', '.join(ROLES)}.")
        if "\0" in _string(message, "content", place):
            raise ValueError(f"{place} holds a NUL character. Remove it.")
    if not any(message["role"] == "assistant" for message in messages):
        raise ValueError(f'{where} has no message whose role is "assistant", so it has no reply to learn.')
    return Chat(messages, where)


def _records(path: Path, file: TextIO, field: str) -> Iterator[Piece | Chat]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD + 1), ""), 1):
        where = f"{path}, line {number},"
        if len(line) > MAX_RECORD and not line.endswith("\n"):
            raise ValueError(f"{where} is over the limit of {MAX_RECORD:,} characters a record. Split it.")
        if not (line := line.removeprefix("\ufeff").rstrip()):  # Files that were joined have a mark each.
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            if "\0" in line:
                raise UnicodeError(f"line {number} holds a NUL character") from None
            cause = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            raise ValueError(f"{where} is not JSON ({cause}). Each line must be one JSON object.") from None
        if isinstance(record, dict) and field not in record and "messages" in record:
            yield _chat(record["messages"], where)
        elif text := _string(record, field, where, ' Name one with --field, or give chats as "messages".'):
            yield from _pieces(text[start : start + PIECE] for start in range(0, len(text), PIECE))


def _undecodable_line(path: Path, encoding: str) -> int:
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    with path.open("rb") as file:
        try:
            while block := file.read(PIECE):
                line += decoder.decode(block).count("\n")
        except UnicodeDecodeError as error:
            line += error.object[: error.start].decode(encoding, "replace").count("\n")
    return line


def read(path: Path, *, encoding: str = "utf-8", field: str = "text") -> Iterator[tuple[Piece | Chat, int]]:
    """The documents of a file, each piece with the number of bytes read so far.

    A file that ends in .jsonl, .ndjson or .json has a document on each line, and any other is one document.
    """
    advice = "Name its encoding with --encoding."
    try:
        with path.open("rb") as raw, io.TextIOWrapper(raw, encoding) as file:
            if file.read(1) != "\ufeff":
                file.seek(0)
            has_records = path.suffix.lower() in (*RECORD_SUFFIXES, ".json")
            for item in _records(path, file, field) if has_records else _text(file):
                yield item, raw.tell()
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}. Name a text file.") from None
    except LookupError:
        raise ValueError(f"encoding must name a text encoding, such as utf-8; got {encoding!r}.") from None
    except UnicodeDecodeError as error:
        line = _undecodable_line(path, encoding)
        raise ValueError(f"{path}, line {line}, is not {encoding} ({error.reason}). {advice}") from None
    except UnicodeError as error:
        raise ValueError(f"{path} is not {encoding} text: {error}. {advice}") from None
