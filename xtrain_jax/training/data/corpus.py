"""A corpus: tokenised once into a cache, and from then on memory-mapped."""

import dataclasses
import fcntl
import hashlib
import json
import mmap
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from xtrain_jax.models.tokenizer import Tokenizer
from xtrain_jax.training.data import sources
from xtrain_jax.training.data.encoding import Encoded, Encoder, WordFormat

CACHE_FORMAT = 1

type Progress = Callable[[int, int], None]


@dataclasses.dataclass(frozen=True)
class Corpus:
    """Documents end to end, as the words of `encoding`.

    Attributes:
      source: where the text came from, for messages.
      digest: of the words, so it stays the same when a file is only moved or touched.
      has_chats: if so, padding makes each chat that fits in a sequence lie within one.
    """

    source: str
    seq_len: int
    format: WordFormat
    digest: str
    tokens: int
    documents: int
    has_chats: bool
    memory: mmap.mmap

    def rows(self, starts: Sequence[int]) -> np.ndarray:
        """The `seq_len + 1` words from each of `starts`."""
        words = np.frombuffer(self.memory, self.format.dtype)
        rows = np.stack([words[start : start + self.seq_len + 1] for start in starts])
        self.memory.madvise(mmap.MADV_DONTNEED)  # Pages once read would otherwise stay resident.
        return rows


def default_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "xtrain")


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def _read_all(
    files: list[Path], encoding: str, field: str, progress: Progress
) -> Iterator[sources.Piece | sources.Chat]:
    sizes = [path.stat().st_size for path in files]
    done, shown, total = 0, -1, sum(sizes)
    for path, size in zip(files, sizes, strict=True):
        for item, position in sources.read(path, encoding=encoding, field=field):
            if (now := done + position) >> 20 != shown >> 20:
                progress(shown := now, total)
            yield item
        done += size
    progress(total, total)


def _write(file: BinaryIO, documents: Iterator[Encoded], format: WordFormat, seq_len: int) -> dict[str, Any]:
    """Writes the words, and returns what a `Corpus` knows of them."""
    digest, tokens, count, has_chats, first = hashlib.sha256(), 0, 0, False, format.first

    def put(words: np.ndarray, turn_ends: Sequence[int] = ()) -> None:
        nonlocal tokens
        digest.update(words.data)  # Stored runs recorded it, so it leaves out what follows from the rest.
        for place in turn_ends:
            words[place] &= format.given - 1
        file.write(words.data)
        tokens += len(words)

    for words, is_chat, turn_ends in documents:
        if is_chat and len(words) > (room := -tokens % seq_len):
            put(np.full(room, format.given, format.dtype))
        put(words, turn_ends)
        has_chats |= is_chat
        count += bool(len(words) and words[0] >= first)
    if has_chats:
        put(np.full(-tokens % seq_len + 1, format.given, format.dtype))
    return dict(digest=digest.hexdigest()[:16], tokens=tokens, documents=count, has_chats=has_chats)


def _cached(index: Path, words: Path, stamp: str, seq_len: int, itemsize: int) -> dict[str, Any] | None:
    """What `_write` returned, if the entry is whole and was made from the files as they are now."""
    try:
        entry = json.loads(index.read_bytes())
        facts, size = entry["facts"], words.stat().st_size
        fits = entry["seq_len"] == seq_len or not facts["has_chats"]
        return facts if entry["stamp"] == stamp and fits and size == facts["tokens"] * itemsize else None
    except (FileNotFoundError, ValueError):
        return None


def load_corpus(
    paths: Sequence[str | os.PathLike[str]],
    tokenizer: Tokenizer,
    *,
    seq_len: int,
    encoding: str = "utf-8",
    field: str = "text",
    cache: str | os.PathLike[str] | None = None,
    progress: Progress = lambda done, total: None,
) -> Corpus:
    """The tokens of files and folders, or if there are none, of the help topics that come with Python.

    Args:
      field: where a line of JSON has its text. A line without it may have chat `messages`.
      cache: a folder, by default `~/.cache/xtrain`. An entry is made again when a file's size or times
        change, and takes the place of the old one.
      progress: is given the bytes read and their total, while there is tokenising to do.
    """
    folder = default_cache() if cache is None else Path(cache)
    names = [*map(str, paths[:3]), *[f"and {len(paths) - 3:,} more"] * (len(paths) > 3)]
    source, encoder = ", ".join(names) or "Python's help topics", Encoder(tokenizer)
    files = sources.find_files(paths)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        files = files or [sources.builtin_text(folder)]
        key = _digest(
            [
                CACHE_FORMAT,
                [os.path.abspath(path) for path in paths or files],
                encoding,
                field,
                encoder.digest,
            ]
        )
        index, words, partial = (folder / f"{key}.{suffix}" for suffix in ("json", "tokens", "partial"))
        with index.open("a", encoding="utf-8") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # Of several processes, one tokenises and the others wait.
            states = ((os.path.abspath(path), path.stat()) for path in files)
            stamp = _digest([(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in states])
            if not (facts := _cached(index, words, stamp, seq_len, encoder.format.dtype.itemsize)):
                lock.truncate(0)
                try:
                    with partial.open("wb", buffering=1 << 20) as file:
                        documents = encoder.words(_read_all(files, encoding, field, progress))
                        facts = _write(file, documents, encoder.format, seq_len)
                        file.flush()
                        os.fsync(file.fileno())
                    partial.replace(words)  # A run that has the old file mapped keeps it.
                finally:
                    partial.unlink(missing_ok=True)
                lock.write(json.dumps(dict(stamp=stamp, seq_len=seq_len, facts=facts)))
            if facts["tokens"] == 0:
                raise ValueError(f"{source} is empty. Name a file with text in it.")
            with words.open("rb") as file:
                memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise ValueError(
            f"cannot keep the tokens in {folder}: {error.strerror}. Give --cache another folder."
        ) from None
    return Corpus(source, seq_len, encoder.format, memory=memory, **facts)
