"""What the processes of one run must agree on: whether it starts, and when it saves or stops."""

import collections
import contextlib
import hashlib
import json
import signal
import threading
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from xtrain_jax.training.placement import Placement

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def _from_all(value: int) -> list[int]:
    if jax.process_count() == 1:
        return [value]
    return np.asarray(multihost_utils.process_allgather(np.int32(value))).tolist()


@contextlib.contextmanager
def together() -> Iterator[None]:
    """If the block fails in one process, it fails in all, which would otherwise wait for that one."""
    try:
        yield
    except Exception:
        _from_all(True)
        raise
    if any(failed := _from_all(False)):
        raise ValueError(f"process {failed.index(True)} could not go on, and its output says why.")


def require_same(what: str, value: Any) -> None:
    digests = _from_all(int.from_bytes(hashlib.sha256(json.dumps(value).encode()).digest()[:3]))
    if others := [i for i, digest in enumerate(digests) if digest != digests[0]]:
        raise ValueError(
            f"processes 0 and {others[0]} differ in {what}. Give all the same command, files and --out, "
            "on a file system that they share."
        )


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Gives a list to which Ctrl-C and SIGTERM are added, instead of ending the process."""
    received: list[int] = []
    with contextlib.ExitStack() as stack:
        for number in STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ():
            previous = signal.signal(number, lambda number, _: received.append(number))
            # None stands for a handler that was not set from Python.
            stack.callback(signal.signal, number, signal.SIG_DFL if previous is None else previous)
        yield received


class Ballot:
    """Gives every process the largest number that any has cast.

    Between processes the result comes `lag` casts late, so that waiting for it never idles a device.
    """

    def __init__(self, placement: Placement, lag: int) -> None:
        self._placement, self._lag = placement, lag
        self._pending: collections.deque[jax.Array] = collections.deque()

    def cast(self, vote: int) -> int:
        if jax.process_count() == 1:
            return vote
        votes = np.full(len(self._placement.devices), vote, np.int32)
        sharded = jax.make_array_from_callback(votes.shape, self._placement.rows(votes), votes.__getitem__)
        self._pending.append(sharded.max())
        return int(self._pending.popleft()) if len(self._pending) > self._lag else 0
