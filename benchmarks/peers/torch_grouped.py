"""Times PyTorch's grouped GEMM, in a process of its own so that its CUDA libraries do not meet JAX's.

The figure is the device's time for a call, in short bursts as the harness times ours, and for whichever
layout of the weights PyTorch is faster with.
"""

import itertools
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence

BURSTS, CALLS = 5, 5


def start(k: int, n: int, sizes: Sequence[int]) -> Callable[[], float]:
    """Loads PyTorch now. What it returns gives the µs for one GEMM."""
    command = [sys.executable, __file__, *map(str, (k, n, *sizes))]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    assert process.stdout is not None
    process.stdout.readline()
    return lambda: float(process.communicate("\n")[0])


def main(k: int, n: int, *sizes: int) -> None:
    import torch  # pyright: ignore[reportMissingImports]

    x, w = (
        torch.randn(s, dtype=torch.bfloat16, device="cuda") for s in ((sum(sizes), k), (len(sizes), k, n))
    )
    ends = torch.tensor(sizes, device="cuda").cumsum(0).int()

    def burst(w) -> float:
        events = [torch.cuda.Event(enable_timing=True) for _ in range(CALLS + 1)]
        time.sleep(0.02)
        for event in events:  # Each call is queued while the last one runs, so the first is not timed.
            torch._grouped_mm(x, w, offs=ends)
            event.record()
        torch.cuda.synchronize()
        return statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(events)) * 1e3

    layouts = w, w.mT.contiguous().mT
    for layout in layouts:
        burst(layout)
    print("ready", flush=True)
    input()  # until the GPU is free
    print(min(statistics.median(burst(layout) for _ in range(BURSTS)) for layout in layouts))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
