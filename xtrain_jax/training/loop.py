"""The training loop: it starts or resumes a run in a folder, and keeps its metrics and checkpoints."""

import contextlib
import math
import os
import signal
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

import jax

from xtrain_jax.training import folder as folders
from xtrain_jax.training import memory, processes
from xtrain_jax.training.checkpoints import Checkpoints
from xtrain_jax.training.data.prefetch import prefetched
from xtrain_jax.training.metrics import Pending, Record, Recorder, Sums, peak_flops
from xtrain_jax.training.placement import Placement, put, shardings_of
from xtrain_jax.training.step import State
from xtrain_jax.training.task import Options, Programs, Task, compiled

STEPS_IN_FLIGHT = 2
SAVE_SECONDS = 300
SKIP_LIMIT = 10  # steps in a row
_SAVE = 1  # a vote for a checkpoint; a signal's number, which is larger, is a vote to stop after one


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM stopped the run, after it had saved `step`."""

    def __init__(self, signal_number: int, step: int) -> None:
        name = signal.Signals(signal_number).name
        super().__init__(f"Stopped by {name}. Step {step} is saved, and the same command resumes from it.")
        self.signal_number, self.step = signal_number, step


class _Log:
    """Writes and reports each record, and ends a run that has diverged."""

    def __init__(
        self, folder: Path, file: BinaryIO | None, steps: int, report: Callable[[Record], None]
    ) -> None:
        self._folder, self._file, self._steps, self._report = folder, file, steps, report
        self.skipped_in_a_row = 0

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(
                f"cannot write to {self._folder / folders.METRICS}: {error.strerror}. "
                "Mend that, and run the same command again."
            ) from None

    def add(self, records: Iterator[Record]) -> None:
        for record in records:
            line = record.to_json().encode() + b"\n"
            with self._writing():
                while self._file and line:  # A disk that is nearly full takes a part, and refuses the rest.
                    line = line[self._file.write(line) :]
            self._report(record)
            self.skipped_in_a_row = skipped = (self.skipped_in_a_row + 1) * record.skipped
            if skipped >= min(SKIP_LIMIT, self._steps):
                steps = f"steps {record.step - skipped + 1} to {record.step}"
                raise FloatingPointError(f"training diverged: the loss or gradient of {steps} is not finite.")
            if record.step == self._steps and not math.isfinite(record.held_out_loss or 0):
                raise FloatingPointError("training diverged: the last held-out loss is not finite.")

    def sync(self) -> None:
        """A checkpoint must not reach the disk before the lines that lead up to it."""
        with self._writing():
            if self._file:
                os.fsync(self._file.fileno())


def _run_steps(
    task: Task,
    options: Options,
    placement: Placement,
    programs: Programs,
    checkpoints: Checkpoints,
    log: _Log,
    start: int,
) -> State:
    with ThreadPoolExecutor(1) as compiler:  # XLA leaves this thread free to get the rest ready.
        step_due = compiler.submit(compiled, programs.lower_step())
        loss_due = compiler.submit(compiled, programs.lower_summed_loss()) if task.held_out else None
        state = checkpoints.restore(start, programs.state) if start else programs.first_state()
    advance, summed_loss = step_due.result(), loss_due and loss_due.result()
    memory.check_fit(placement, memory.held((programs.state, programs.frozen)), memory.working(advance))
    frozen, rows = put(task.frozen, shardings_of(programs.frozen)), shardings_of(programs.batch)
    held_out = [put(batch, rows) for batch in task.held_out]

    def evaluate(due: bool) -> Sums:
        return [summed_loss(state.compute_params, b, *frozen) for b in held_out if due and summed_loss]

    peak, numbers = peak_flops(placement.devices), range(start + 1, task.steps + 1)
    initial = jax.block_until_ready(evaluate(start == 0))
    recorder = Recorder(task.step_tokens, task.token_flops and peak and task.token_flops / peak)
    ballot, decision, saved_at = processes.Ballot(placement, STEPS_IN_FLIGHT), 0, time.monotonic()
    batches = prefetched(lambda number: put(task.batch(number), rows), numbers, ahead=STEPS_IN_FLIGHT)
    with processes.deferred_signals() as signals, contextlib.closing(batches):
        for number, batch in zip(numbers, batches, strict=True):
            state, (metrics, rate) = advance(state, batch, *frozen)
            is_last = number == task.steps
            sums = evaluate(is_last or number % options.eval_every == 0)
            recorder.add(Pending(number, metrics, rate, sums, initial if number == 1 else []))
            log.add(recorder.drain(keep=STEPS_IN_FLIGHT))
            checkpoints.check()

            if options.save_every:
                decision = max(decision, _SAVE * (number % options.save_every == 0))
            if is_time := not options.save_every and time.monotonic() - saved_at >= SAVE_SECONDS:
                saved_at = time.monotonic()
            decision = max(decision, ballot.cast(max([_SAVE * is_time, *signals])))
            if not (decision or is_last):
                continue
            log.add(recorder.drain(keep=0))
            if log.skipped_in_a_row and not is_last:
                continue  # These weights may be the cause, so the save waits for a good step.
            log.sync()
            checkpoints.save(number, state)
            if decision > _SAVE and not is_last:
                checkpoints.wait()
                raise Interrupted(decision, number)
            decision = 0
        checkpoints.wait()
    return state


def train(
    task: Task,
    folder: str | os.PathLike[str],
    options: Options | None = None,
    *,
    report: Callable[[Record], None] = lambda record: None,
    started: Callable[[int], None] = lambda step: None,
    finished: Callable[[State], None] = lambda state: None,
) -> State:
    """Trains to `task.steps`, from the folder's latest checkpoint if it has one.

    On the same hardware the bits are the same however often the run is stopped. After
    `jax.distributed.initialize`, every process calls this with the same arguments.

    Args:
      report: is given the `Record` of each step, in order.
      started: is given the step that the run starts after, once the folder is claimed.
      finished: is given the last state while the folder is still claimed, as for an export.

    Raises:
      ValueError: if the folder is another run's, is in use, or holds other files.
      MemoryError: if a step cannot fit on a device.
      FloatingPointError: after ten steps in a row that are not finite.
      Interrupted: on Ctrl-C or SIGTERM, after saving.
    """
    folder, options = Path(folder), options or Options()
    placement = options.placement()
    with contextlib.ExitStack() as stack:
        processes.require_same("their settings or data", [dict(task.identity), task.steps, repr(options)])
        with processes.together():
            is_first = jax.process_index() == 0
            file = stack.enter_context(folders.claim(folder, task.identity)) if is_first else None
        processes.require_same("the checkpoints that they see", start := folders.last_saved_step(folder))
        if start > task.steps:
            raise ValueError(
                f"{folder} is at step {start}, so steps must be at least that; got {task.steps}."
            )

        programs = Programs(task, placement, options.micro_batches)
        memory.check_fit(placement, held := memory.held((programs.state, programs.frozen)))
        if file:
            folders.rewind(file, start)
        started(start)
        with Checkpoints(folder / folders.CHECKPOINTS) as checkpoints, memory.explained(placement, held):
            if start == task.steps:
                state = checkpoints.restore(start, programs.state)
            else:
                log = _Log(folder, file, task.steps, report)
                try:
                    state = _run_steps(task, options, placement, programs, checkpoints, log, start)
                except FloatingPointError as error:
                    checkpoints.wait()
                    saved = folders.last_saved_step(folder)
                    intact = f" The checkpoint of step {saved} is intact." if saved else ""
                    advice = "Try a lower --learning-rate, in a new folder."
                    raise FloatingPointError(f"{error}{intact} {advice}") from None
        finished(state)
    return state
