"""Gets jobs ready in parallel processes, and then lets one process at a time measure its own."""

import contextlib
import multiprocessing
import os
from collections.abc import Callable, Iterable, Iterator

type Job = Callable[[], Callable[[], dict]]  # gets ready, and returns what measures

COUNT = min(os.cpu_count() or 1, 16)
PATIENCE = 120  # seconds of silence while measuring, after which a worker has hung
LOST = dict(correct=False, failure="its process died or hung")


def _work(jobs: Callable[[], Iterable[Job]], counter, channel) -> None:
    ready = {}
    for i, job in enumerate(jobs()):
        with counter.get_lock():
            is_free = counter.value == i
            counter.value += is_free
        if is_free:
            ready[i] = job()
    channel.send(len(ready))
    channel.recv()
    for i, measure in ready.items():
        channel.send((i, measure()))


def in_turns(jobs: Callable[[], Iterable[Job]], count: int) -> Iterator[tuple[int, dict]]:
    """Each job's number and result, or `LOST` if its process dies or hangs. Every process calls `jobs`."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.85"
    context = multiprocessing.get_context("spawn")
    counter, started, done = context.Value("i", 0), [], set()
    for _ in range(count):
        ours, theirs = context.Pipe()
        process = context.Process(target=_work, args=(jobs, counter, theirs), daemon=True)
        process.start()
        theirs.close()
        started.append((process, ours))

    for _, channel in started:
        channel.poll(None)
    for process, channel in started:
        with contextlib.suppress(EOFError, ConnectionError):
            left = channel.recv()
            channel.send("measure")
            while left and channel.poll(PATIENCE):
                (i, result), left = channel.recv(), left - 1
                done.add(i)
                yield i, result
        process.kill()  # frees its device memory for the next
        process.join()
    yield from ((i, LOST) for i in range(max(counter.value, 1)) if i not in done)
