"""A folder of programs, each one file, that many processes may use at once.

An entry gets its name only when it is whole, and ends with a checksum, so there are no locks. A program can
always be made again: one that is damaged, or that cannot be read or written, is only a miss.
"""

import contextlib
import functools
import hashlib
import os
import platform
import tempfile
import zlib
from pathlib import Path

import jax
import numpy as np

MAX_BYTES = 2 << 30
_SUFFIX, _CHECKSUM_BYTES = ".program", 4


def default_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "xtrain")


@functools.cache
def _installation() -> str:
    """The user, the versions of JAX and CUDA's libraries, and the CPU, for which a kernel has code too."""
    site = Path(jax.__file__).parents[1]
    wheels = sorted(path.name for name in ("jax", "nvidia") for path in site.glob(f"{name}*.dist-info"))
    instructions = (np.show_config(mode="dicts") or {}).get("SIMD Extensions")
    return repr([os.getuid(), jax.__version__, wheels, platform.machine(), instructions])


def is_distributed() -> bool:
    """XLA shares out its autotuning among a run's processes, and would wait for one that found a program."""
    return jax.process_count() > 1


def _checksum(value: bytes) -> bytes:
    return zlib.crc32(value).to_bytes(_CHECKSUM_BYTES)


class ProgramStore:
    """Once it holds about `MAX_BYTES`, the entries that were used longest ago are removed."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._bytes_until_eviction = 0

    def _path(self, key: str) -> Path:
        return self.folder / (hashlib.sha256((_installation() + key).encode()).hexdigest() + _SUFFIX)

    def get(self, key: str) -> bytes | None:
        """A program is code that will run, so a file that another user owns is not read."""
        if is_distributed():
            return None
        with contextlib.suppress(OSError), self._path(key).open("rb") as file:
            data = file.read() if os.fstat(file.fileno()).st_uid == os.getuid() else b""
            if data[-_CHECKSUM_BYTES:] == _checksum(value := data[:-_CHECKSUM_BYTES]):
                with contextlib.suppress(OSError):
                    os.utime(file.fileno())
                return value
        return None

    def put(self, key: str, value: bytes) -> None:
        if is_distributed():
            return
        with contextlib.suppress(OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(suffix=_SUFFIX, dir=self.folder, delete_on_close=False) as file:
                file.write(value + _checksum(value))
                file.close()
                os.replace(file.name, self._path(key))
        self._bytes_until_eviction -= len(value)
        if self._bytes_until_eviction < 0:  # Listing the folder for each entry would take quadratic time.
            self._bytes_until_eviction = MAX_BYTES // 8
            with contextlib.suppress(OSError):
                self._evict()

    def _evict(self) -> None:
        entries = []
        for path in self.folder.glob(f"*{_SUFFIX}"):
            with contextlib.suppress(OSError):
                entries.append((path.stat(), path))
        total = 0
        for state, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
            if (total := total + state.st_size) > MAX_BYTES:
                with contextlib.suppress(OSError):
                    path.unlink()
