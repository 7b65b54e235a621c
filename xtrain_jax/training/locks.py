"""Locks between processes, on local and network file systems."""

import contextlib
from pathlib import Path

import filelock


def file_lock(path: Path, *, wait: bool) -> contextlib.AbstractContextManager[object]:
    """An exclusive lock. Unless `wait` is set, entering it raises `TimeoutError` while another has it.

    It is an `flock`, or where there is none, as on some Lustre mounts, a file that names its owner. `path`
    must serve no other purpose, because on SMB a locked file cannot be read through another descriptor.
    """
    return filelock.FileLock(path, timeout=-1 if wait else 0)
