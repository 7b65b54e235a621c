"""Times each public function beside plain JAX: eager and jitted, alone and with gradients.

It runs on JAX's default device, a CPU too, by the wall clock, at sizes that no other benchmark has, and ends
with the cases that lose. It fails if a result or a gradient differs from plain JAX's, or if ours compiles
again for a shape that it has seen.
"""

import argparse
import functools
import json
import os
import sys

from benchmarks.every_function import timing
from benchmarks.harness import workers

# For the workers' glibc. Otherwise it returns memory to the system in some calls and not in others, and on a
# CPU the page faults that follow can take several times as long as the call.
KEEP_FREED_MEMORY = dict(MALLOC_ARENA_MAX="1", MALLOC_MMAP_MAX_="0", MALLOC_TRIM_THRESHOLD_=str(2**40))


def _shown(figures: dict) -> str:
    return f"{figures['us']} µs {figures['speedup']}×"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.every_function", description=__doc__)
    parser.add_argument("functions", nargs="*", help="by default all")
    parser.add_argument("--workers", type=int, default=min(workers.COUNT, 8), help="processes that compile")
    parser.add_argument(
        "--dtype", choices=timing.DTYPES.values(), help="by default float32 on a CPU and bfloat16 on a GPU"
    )
    options, rows = parser.parse_args(), {}
    if unknown := [name for name in options.functions if not timing.named(name)]:
        parser.error(f"no function {json.dumps(unknown)}; choose from {json.dumps([*timing.PAIRS])}")
    names = [x for name in options.functions for x in timing.named(name)] or timing.PAIRS
    cases = [(name, size) for name in names for size in ("small", "large")]
    os.environ.update(KEEP_FREED_MEMORY)
    print("Function", *timing.MODES, sep=" | ", flush=True)
    for i, row in workers.in_turns(functools.partial(timing.jobs, cases, options.dtype), options.workers):
        rows[name := ", ".join(cases[i])] = row
        print(name, *map(_shown, row.get("modes", ())), sep=" | ", flush=True)

    slow, count = timing.slow_cases(rows), sum(len(row.get("modes", ())) for row in rows.values())
    print(
        f"\n{len(slow)} of {count} cases take over {timing.LEAST_US} µs and are under {timing.LEAST_SPEEDUP}×"
    )
    for name, figures in slow:
        print(name, _shown(figures), sep=" | ")
    if failures := [f"{name}: {row['failure']}" for name, row in rows.items() if row["failure"]]:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
