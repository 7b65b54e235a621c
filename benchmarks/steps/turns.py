"""How a contestant's process compiles alongside the others, and then waits to have the card to itself."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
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


def serve(prepare: Callable[[Shape], Callable[[], dict]]) -> None:
    """A contestant's side. `prepare` compiles, keeping little on the card, and returns what measures."""
    measure = prepare(Shape(*json.loads(sys.argv[1])))
    print(_MARK + "{}", flush=True)
    input()
    print(_MARK + json.dumps(measure()), flush=True)


class Contestant:
    """The other side. The process starts to compile at once."""

    def __init__(self, module: str, shape: Shape, environment: dict[str, str]) -> None:
        self._errors = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-m", f"benchmarks.steps.{module}", json.dumps(shape)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            text=True,
            env=environment,
        )

    def wait(self) -> dict:
        """The process's next message. The first says that it is ready."""
        for line in self._process.stdout or ():
            if line.startswith(_MARK):
                return json.loads(line.removeprefix(_MARK))
        self._errors.seek(0)
        return dict(failure=self._errors.read()[-1500:])

    def measure(self) -> dict:
        """Afterwards the process is gone, and its memory free."""
        print(file=self._process.stdin, flush=True)
        result = self.wait()
        self.stop()
        return result

    def stop(self) -> None:
        self._process.kill()
        self._process.communicate()
        self._errors.close()
