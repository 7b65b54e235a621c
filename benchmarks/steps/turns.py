"""How a contestant's process compiles alongside the others, and then waits to have the GPU to itself.

It gets ready in two stages, because PyTorch's heads and XLA's autotuning do not all fit on the GPU at once.
Its turn has two more: the first step, and the timed ones.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

WARM_UP, STEPS = 3, 10
LOSS_CHUNK = 1024  # tokens, for the peers that chunk their loss
COMPILING_SECONDS, MEASURING_SECONDS = 240, 30  # after which a contestant has hung
_MARK = "contestant: "  # Libraries print too.


class StepShape(NamedTuple):
    """A model and the batch of one step.

    `model` has the fields of an `xt.ModelConfig` with a tied head, or the name and sizes of a user's model.
    """

    model: dict
    batch_size: int
    seq_len: int


def microseconds(steps: Callable[[int], object]) -> float:
    """The wall time of a step. `steps(count)` runs so many, and waits for the last."""
    steps(WARM_UP)
    start = time.perf_counter()
    steps(STEPS)
    return (time.perf_counter() - start) / STEPS * 1e6


def serve(stages: Callable[[StepShape], Iterator[dict]]) -> None:
    """A contestant's side. It yields what it has measured after each stage."""
    for message in stages(StepShape(*json.loads(sys.argv[1]))):
        print(_MARK + json.dumps(message), flush=True)
        input()


class Contestant:
    """The other side. The process begins its first stage at once. `result` is its latest message."""

    def __init__(self, module: str, shape: StepShape, environment: dict[str, str]) -> None:
        self.result: dict = {}
        self._errors = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-m", f"benchmarks.{module}", json.dumps(shape)],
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


def compete(
    entries: Mapping[tuple, tuple[str, StepShape]],
    *,
    first_step_only: bool = False,
    patience: float = COMPILING_SECONDS,
    measuring: float = MEASURING_SECONDS,
) -> dict[tuple, dict]:
    """Each entry's results. Put plain JAX first, since it holds on to the memory that its autotuning took.

    `patience` is the seconds that each of the two stages of compiling may take, and `measuring` those of
    each of the others.
    """
    with contextlib.ExitStack() as stack:
        environment = os.environ | dict(
            XLA_PYTHON_CLIENT_PREALLOCATE="false",
            JAX_ENABLE_COMPILATION_CACHE="false",
            TORCHINDUCTOR_CACHE_DIR=stack.enter_context(
                tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
            ),
            TORCHINDUCTOR_COMPILE_THREADS="4",
        )
        contestants = {key: Contestant(*entry, environment) for key, entry in entries.items()}
        for contestant in contestants.values():
            stack.callback(contestant.stop)
        for contestant in contestants.values():
            contestant.wait(patience)
        for contestant in contestants.values():
            contestant.go_on()
        for contestant in contestants.values():
            contestant.wait(patience)
        for key, contestant in contestants.items():
            for _ in range(1 if first_step_only else 2):
                contestant.go_on()
                contestant.wait(measuring)
            contestant.stop()
            print(
                *key,
                {name: x for name, x in contestant.result.items() if name != "gradients"},
                file=sys.stderr,
            )
    return {key: contestant.result for key, contestant in contestants.items()}
