"""Reads a file a part at a time, so that memory stays flat. A file's suffix decides its format.

The datasets library's own readers pass JSON and CSV through type inference, which turns "007" into 7 and a
date into a timestamp. They also hold a JSON array whole, and give no line numbers. So those formats are read
by Python's json and csv, and Parquet and Arrow by pyarrow.
"""

import bz2
import codecs
import contextlib
import csv
import gzip
import io
import itertools
import json
import lzma
import re
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from xtrain_jax.models.hf.files import first_line

PROSE = (".md", ".rst")
TEXT = (".txt", ".text", *PROSE)
JSON_LINES = (".jsonl", ".ndjson")
DELIMITERS = {".csv": ",", ".tsv": "\t"}
TABLES = (".parquet", ".arrow", ".feather")
RECORDS = (*JSON_LINES, ".json", *DELIMITERS, *TABLES)
SHARDS = (".npy", ".bin")
SUFFIXES = (*TEXT, *RECORDS, *SHARDS)
MAX_RECORD_LENGTH = 1 << 24  # characters in one record of JSON, or one cell of CSV
BLOCK_LENGTH = 1 << 16  # characters that are read at once
SNIFFED_LENGTH = 1 << 10  # characters of a CSV header that decide whether spaces follow its delimiters
TABLE_ROWS = 64  # that are read at once; a row may be a whole book

_SPACE = re.compile(r"[\s\ufeff]*")  # Files that were joined have a byte-order mark each.

type Row = tuple[Any, str]  # a record, and its place for messages


def _zstd(file: BinaryIO) -> Any:
    import pyarrow

    return pyarrow.CompressedInputStream(file, "zstd")


DECOMPRESSORS = {".gz": gzip.open, ".zst": _zstd, ".zstd": _zstd, ".bz2": bz2.open, ".xz": lzma.open}


def suffix(path: str | Path) -> str:
    """The suffix that tells the format, which is the one before any for compression."""
    path = Path(str(path).lower())
    return path.with_suffix("").suffix if path.suffix in DECOMPRESSORS else path.suffix


def is_shard(path: Path) -> bool:
    return suffix(path) in SHARDS


def check_uncompressed(path: Path) -> None:
    if suffix(path) in (*TABLES, *SHARDS) and path.suffix.lower() in DECOMPRESSORS:
        raise ValueError(f"{path} must be read in place, which its compression prevents. Decompress it.")


def check_delimiter(delimiter: str) -> None:
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise ValueError(
            f"delimiter must be one character, such as ';'; got {delimiter!r}. For tabs, name the file .tsv."
        )


def damaged(path: Path, error: Exception) -> ValueError:
    return ValueError(f"cannot read {path}: {first_line(error)}. It may be damaged or cut short.")


def _decompressed(path: Path, raw: BinaryIO) -> Any:
    return DECOMPRESSORS.get(path.suffix.lower(), lambda file: file)(raw)


def _undecodable_line(path: Path, encoding: str) -> int:
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    with path.open("rb") as raw, _decompressed(path, raw) as file:
        try:
            while block := file.read(BLOCK_LENGTH):
                line += decoder.decode(block).count("\n")
        except UnicodeDecodeError as error:
            line += error.object[: error.start].decode(encoding, "replace").count("\n")
    return line


@contextlib.contextmanager
def _as_text(path: Path, raw: BinaryIO, encoding: str) -> Iterator[TextIO]:
    advice = "Name its encoding with --encoding, or give it the suffix of its format."
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)
    except LookupError:
        raise ValueError(f"encoding must name a text encoding, such as utf-8; got {encoding!r}.") from None
    file = io.TextIOWrapper(_decompressed(path, raw), encoding)
    try:
        yield file
    except UnicodeDecodeError as error:
        line = _undecodable_line(path, encoding)
        raise ValueError(f"{path}, line {line}, is not {encoding} ({error.reason}). {advice}") from None
    except UnicodeError as error:
        raise ValueError(f"{path} is not {encoding} text: {error}. {advice}") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise damaged(path, error) from None
    finally:
        file.close()


def _blocks(file: TextIO) -> Iterator[str]:
    line = 1
    for number, block in enumerate(iter(lambda: file.read(BLOCK_LENGTH), "")):
        if "\0" in block:
            line += block.partition("\0")[0].count("\n")
            raise UnicodeError(f"line {line} holds a NUL character")
        line += block.count("\n")
        if block := block if number else block.removeprefix("\ufeff"):
            yield block


def read_text(path: Path, raw: BinaryIO, encoding: str) -> Iterator[str]:
    """The parts of one document, without the blank lines at either end, and with a final newline."""
    with _as_text(path, raw, encoding) as file:
        space, has_begun = [], False  # White space waits until more text follows it.
        for block in _blocks(file):
            body = block.rstrip()
            if not has_begun and (blank := block.rfind("\n", 0, len(block) - len(block.lstrip())) + 1):
                space, block, body = [], block[blank:], body[blank:]
            if body:
                yield from space
                yield body
                space, has_begun = [], True
            if rest := block[len(body) :]:
                space.append(space[-1] if space[-1:] == [rest] else rest)  # Equal blocks share their memory.
        if has_begun:
            yield "\n"


def read_lines(path: Path, raw: BinaryIO, encoding: str) -> Iterator[Row]:
    """Those that are not blank. The whole text is held."""
    with _as_text(path, raw, encoding) as file:
        for number, line in enumerate("".join(_blocks(file)).split("\n"), 1):
            if (line := line.removeprefix("\ufeff")).strip():
                yield line, f"{path}, line {number},"


def _json(path: Path, file: TextIO) -> Iterator[Row]:
    """Values that follow one another, as in JSON Lines, and the items of those that are arrays."""
    decode, blocks = json.JSONDecoder().raw_decode, _blocks(file)
    text, start, line, in_array, expects_comma = "", 0, 1, False, False

    def advance(end: int) -> None:
        nonlocal start, line
        line, start = line + text.count("\n", start, end), end

    def read_more() -> bool:
        """At least doubles what is held, so that a long record is parsed only a few times."""
        nonlocal text, start
        more = "".join(itertools.islice(blocks, 1 + (len(text) - start) // BLOCK_LENGTH))
        text, start = (text[start:] + more, 0) if more else (text, start)
        return bool(more)

    while True:
        advance(_SPACE.match(text, start).end())  # pyright: ignore[reportOptionalMemberAccess]
        if start == len(text):
            if read_more():
                continue
            if in_array:
                raise ValueError(f"{path} ends inside a JSON array. It may be cut short.")
            return
        where, letter = f"{path}, line {line},", text[start]
        if letter == ("]" if in_array else "[") or (letter == "," and expects_comma):
            start, in_array, expects_comma = start + 1, letter != "]", False
            continue
        try:
            record, end = decode(text, start)
        except (ValueError, RecursionError) as error:
            # The record may only be incomplete, unless a line of it ends after the error.
            position = getattr(error, "pos", len(text))
            if text.find("\n", position) < 0 and len(text) - start <= MAX_RECORD_LENGTH and read_more():
                continue
            if (end := len(text)) - start <= MAX_RECORD_LENGTH:
                cause = error
                if isinstance(error, json.JSONDecodeError):
                    lines = text.count("\n", start, position)
                    cause = f"{error.msg}: line {line + lines}, column {error.colno}"
                raise ValueError(f"{where} is not JSON ({cause}). Each record must be one object.") from None
            record = None
        if end - start > MAX_RECORD_LENGTH:
            raise ValueError(
                f"{where} is over the limit of {MAX_RECORD_LENGTH:,} characters a record. Split it."
            )
        yield record, where
        advance(end)
        expects_comma = in_array


def _csv_reader(file: TextIO, delimiter: str) -> Any:
    """Spaces after a delimiter belong to the cell, unless the header has some too."""
    check_delimiter(delimiter)
    csv.field_size_limit(MAX_RECORD_LENGTH)
    lines = iter(lambda: file.readline(MAX_RECORD_LENGTH + 1), "")
    lines, ahead = itertools.tee(itertools.chain([next(lines, "").removeprefix("\ufeff")], lines))
    header = next((line for line in ahead if line.strip(delimiter + '" \t\r\n')), "")
    header = header[:SNIFFED_LENGTH].replace(delimiter, ",")  # The sniffer knows only ASCII delimiters.
    is_spaced = "," in header and csv.Sniffer().sniff(header, ",").skipinitialspace
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)


def _csv(path: Path, file: TextIO, delimiter: str) -> Iterator[Row]:
    names, line = [], 1
    try:
        reader = _csv_reader(file, delimiter)
        for cells in reader:
            where, line = f"{path}, line {line},", reader.line_num + 1
            if not any(map(str.strip, cells)):
                continue
            if not names:
                names = [name.strip() for name in cells]
                if "\0" in "".join(names):
                    raise UnicodeError("its header holds a NUL character")
                if len(names) == 1 and re.search(r"[,;\t|]", names[0]):
                    raise ValueError(
                        f"{where} has only the column {names[0][:80]!r}. Give --delimiter, "
                        "or for tabs, name the file .tsv."
                    )
                if twice := [name for name in names if name and names.count(name) > 1]:
                    raise ValueError(f'{where} has two columns named "{twice[0]}". Rename one.')
            elif len(cells) < len(names) or any(cells[len(names) :]):
                raise ValueError(
                    f"{where} has {len(cells)} cells, but the header has {len(names)}. "
                    f"Quote the cells that hold a {delimiter!r}, name another with --delimiter, "
                    "or remove any lines above the header."
                )
            else:
                yield dict(zip(names, cells, strict=False)), where
    except csv.Error as error:
        raise ValueError(
            f"{path}, line {line}, is not valid CSV ({error}). Check its quotes, and --delimiter."
        ) from None


def _as_json(value: Any, kind: Any) -> Any:
    """A table's value as JSON would have it. A struct has the fields of all rows, null where one had none."""
    if isinstance(value, list) and hasattr(kind, "key_type"):  # a map
        return {key: _as_json(item, kind.item_type) for key, item in value}
    if isinstance(value, list):
        item_kind = kind.value_type
        return [_as_json(item, item_kind) for item in value]
    if isinstance(value, dict):
        return {x: _as_json(item, kind.field(x).type) for x, item in value.items() if item is not None}
    return json.loads(value) if value and getattr(kind, "extension_name", "") == "arrow.json" else value


def _table(path: Path, raw: BinaryIO, wanted: Collection[str] | None) -> Iterator[Row]:
    """Only the `wanted` columns are read, or if that is None, all. The others are there by name, as `...`."""
    import pyarrow.parquet

    def is_wanted(name: str) -> bool:
        return wanted is None or name in wanted

    try:
        if suffix(path) == ".parquet":
            file = pyarrow.parquet.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)
            schema = file.schema_arrow
            names = list(filter(is_wanted, schema.names)) or schema.names[:1]
            batches = file.iter_batches(TABLE_ROWS, columns=names, use_threads=False)
        else:
            try:
                schema = (batches := pyarrow.ipc.open_stream(raw)).schema
            except (pyarrow.ArrowInvalid, OSError):  # Arrow has a file format too, with the same suffix.
                schema = (file := pyarrow.ipc.open_file(raw)).schema
                batches = map(file.get_batch, range(file.num_record_batches))
        others, numbers = dict.fromkeys(schema.names, ...), itertools.count(1)
        kinds = {field.name: field.type for field in schema if is_wanted(field.name)}
        nested = [name for name, kind in kinds.items() if not str(kind).endswith("string")]
        for batch in batches:
            for start in range(0, len(batch), TABLE_ROWS):
                part = batch.slice(start, TABLE_ROWS)
                for row in part.select(list(kinds)).to_pylist() or [{}] * len(part):
                    for name in nested:
                        row[name] = _as_json(row[name], kinds[name])
                    yield others | row, f"{path}, row {next(numbers)},"
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise damaged(path, error) from None


def read_records(
    path: Path, raw: BinaryIO, encoding: str, wanted: Collection[str] | None, delimiter: str | None = None
) -> Iterator[Row]:
    if suffix(path) in TABLES:
        yield from _table(path, raw, wanted)
        return
    with _as_text(path, raw, encoding) as file:
        if suffix(path) in DELIMITERS:
            yield from _csv(path, file, delimiter or DELIMITERS[suffix(path)])
        else:
            yield from _json(path, file)
