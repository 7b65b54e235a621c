"""The cache of tokens.

An entry is one file: its flagged ids, JSON that describes them, that JSON's length, and a checksum of all.
It gets its name only when it is whole, so reading needs no lock and writes nothing.
"""

import functools
import hashlib
import importlib.metadata
import json
import mmap
import os
import struct
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from xtrain_jax.training.locks import file_lock

_FOOTER = struct.Struct("<QI")
_PACKAGE = Path(__file__).parents[2]
_ENCODER = ("training/data/*.py", "models/chat.py", "models/special_tokens.py", "models/tokenizer.py")

type Metadata = dict[str, Any]


class CacheEntry(NamedTuple):
    memory: mmap.mmap
    metadata: Metadata


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, default=repr).encode()).hexdigest()[:32]


@functools.cache
def encoder_version() -> str:
    """A digest of the code itself, so that no change can be forgotten, and of its libraries' versions."""
    code = [path.read_text("utf-8") for pattern in _ENCODER for path in sorted(_PACKAGE.glob(pattern))]
    return digest([code, *map(importlib.metadata.version, ("tokenizers", "jinja2"))])


def _state(path: Path) -> tuple[Any, ...]:
    state = path.stat()
    return os.path.abspath(path), state.st_size, state.st_mtime_ns, state.st_ctime_ns


def _checksum(file: BinaryIO, size: int) -> int:
    checksum = file.seek(0)
    while block := file.read(min(1 << 20, size - file.tell())):
        checksum = zlib.crc32(block, checksum)
    return checksum


def _read(path: Path, stamp: str) -> CacheEntry | None:
    """The entry, if it is whole and has this stamp."""
    try:
        with path.open("rb") as file:
            end = file.seek(-_FOOTER.size, os.SEEK_END)
            length, checksum = _FOOTER.unpack(file.read())
            file.seek(end - length)
            metadata = json.loads(file.read(min(length, 1 << 28)))
            if metadata["stamp"] == stamp and _checksum(file, end) == checksum:
                return CacheEntry(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), metadata)
    except (OSError, ValueError, KeyError, TypeError):
        pass
    return None


def entry(
    folder: Path, key: Any, files: list[list[Path]], seq_len: int, write: Callable[[BinaryIO], Metadata]
) -> CacheEntry:
    """The entry for `key`. `write` makes it anew if it is damaged, or if `files` or the encoder have changed.

    `files` has a list for each source. An entry with chats is padded for, and named after, one `seq_len`.
    """
    stamp = digest([encoder_version(), [list(map(_state, own)) for own in files]])
    name = digest(key)
    paths = folder / f"{name}.tokens", folder / f"{name}-{seq_len}.tokens"

    def found() -> CacheEntry | None:
        return _read(paths[0], stamp) or _read(paths[1], stamp)

    if warm := found():
        return warm
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # One process tokenises, and the others wait for it.
        with file_lock(folder / f"{name}.lock", wait=True):
            if warm := found():
                return warm
            partial = folder / f"{name}.partial"
            try:
                with partial.open("w+b", buffering=1 << 20) as file:
                    metadata = write(file) | {"stamp": stamp}
                    length = file.write(json.dumps(metadata).encode())
                    file.write(_FOOTER.pack(length, _checksum(file, file.tell())))
                    file.flush()
                    os.fsync(file.fileno())
                    memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                # A run that has the old file mapped keeps it.
                partial.replace(paths[1] if metadata.get("has_chats") else paths[0])
            finally:
                partial.unlink(missing_ok=True)
    except OSError as error:
        raise ValueError(
            f"cannot keep the tokens in {folder}: {error.strerror}. Give --cache another folder."
        ) from None
    return CacheEntry(memory, metadata)
