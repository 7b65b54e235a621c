"""How a contestant's process compiles alongside the others, and then waits to have the card to itself.

It gets ready in two stages, because PyTorch's heads and XLA's autotuning do not all fit on the card at once.
"""

import json
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

WARM_UP, STEPS = 3, 10
_MARK = "contestant: "  # Libraries print too.


class Shape(NamedTuple):
    """A model with a tied head, in the names of `xt.ModelConfig`, and the batch of one step."""

    model: dict
    batch_size: int
    seq_len: int


def microseconds(steps: Callable[[int], object]) -> float:
    """The wall time of a step. `steps(count)` runs so many, and waits for the last."""
    steps(WARM_UP)
    start = time.perf_counter()
    steps(STEPS)
    return (time.perf_counter() - start) / STEPS * 1e6


def serve(stages: Callable[[Shape], Iterator[dict]]) -> None:
    """A contestant's side. It yields after each stage of getting ready, and then yields its results."""
    for message in stages(Shape(*json.loads(sys.argv[1]))):
        print(_MARK + json.dumps(message), flush=True)
        input()


class Contestant:
    """The other side. The process begins its first stage at once. `result` is its latest message."""

    def __init__(self, module: str, shape: Shape, environment: dict[str, str]) -> None:
        self.result: dict = {}
        self._errors = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-m", f"benchmarks.steps.{module}", json.dumps(shape)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            text=True,
            env=environment,
        )

    def go_on(self) -> None:
        if self._process.poll() is None:
            print(file=self._process.stdin, flush=True)

    def wait(self, patience: float) -> None:
        """For the end of a stage. A process that takes longer than `patience` seconds has failed."""
        watch = threading.Timer(patience, self._process.kill)
        watch.start()
        line = next((line for line in self._process.stdout or () if line.startswith(_MARK)), None)
        watch.cancel()
        if line is None:
            status, _ = self._process.wait(), self._errors.seek(0)
            self.result = dict(failure=f"status {status}: {self._errors.read()[-1500:]}")
        else:
            self.result = json.loads(line.removeprefix(_MARK))

    def stop(self) -> None:
        """Frees its memory."""
        self._process.kill()
        self._process.wait()
