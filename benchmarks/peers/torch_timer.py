"""Times PyTorch in a process of its own, so that its CUDA libraries do not meet JAX's.

The figure is the device's time for a call, in bursts as long as those in which the harness times ours.
"""

import itertools
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

BURSTS, CALLS = 5, 5
CHAIN_SECONDS = 0.4  # for which a case with a state runs on end


def start(module: str, *args: object) -> Callable[[], float]:
    """Runs a module that will `serve`, until it is ready. What this returns gives the µs for one call."""
    command = [sys.executable, "-m", module, *map(str, args)]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    assert process.stdout is not None
    if not process.stdout.readline():
        raise subprocess.CalledProcessError(process.wait(), command)
    return lambda: float(process.communicate("\n")[0])


def serve(*forms: Callable[[], object], chained: bool = False) -> None:
    """Prints the time of whichever form of the work is the fastest."""
    import torch  # pyright: ignore[reportMissingImports]

    def burst(form, calls: int = CALLS) -> float:
        events = [torch.cuda.Event(enable_timing=True) for _ in range(calls + 1)]
        time.sleep(0.02)
        for event in events:  # Each call is queued while the last one runs, so the first is not timed.
            form()
            event.record()
        torch.cuda.synchronize()
        return statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(events)) * 1e3

    for form in forms:
        burst(form)
    print("ready", flush=True)
    input()  # until the GPU is free
    if chained:
        us, form = min(((burst(form), form) for form in forms), key=lambda pair: pair[0])
        print(
            statistics.median(burst(form, max(CALLS, round(CHAIN_SECONDS * 1e6 / us))) for _ in range(BURSTS))
        )
    else:
        print(min(statistics.median(burst(form) for _ in range(BURSTS)) for form in forms))
