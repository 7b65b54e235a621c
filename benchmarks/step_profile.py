"""Where our training step's time goes: every kernel, XLA's too, summed by name."""

import argparse
import collections
import re

from jax.experimental.mosaic.gpu import profiler

from benchmarks.steps import on_jax, ours, ours_fp8
from benchmarks.steps.turns import microseconds
from benchmarks.suites.train_step import SHAPES

PROFILED = 6  # steps in a row, of which the last is shown, since by then the GPU has throttled


def launches(steps: on_jax.StepRunner) -> list[tuple[str, float]]:
    """Each kernel of a step, and its milliseconds."""
    _, timings = profiler.Cupti(finalize=False).measure(steps, aggregate=False)(PROFILED)
    return timings[-(len(timings) // PROFILED) :]


def show(launches: list[tuple[str, float]]) -> None:
    by_name = collections.defaultdict(list)
    for kernel, ms in launches:
        by_name[re.sub(r"_mosaic_gpu_kernel|(?<=fusion)_\d+$", "", kernel)[:70]].append(ms)
    print(f"{sum(ms for _, ms in launches):8.2f} ms {len(launches):5} kernels")
    for kernel, times in sorted(by_name.items(), key=lambda item: -sum(item[1])):
        print(f"{sum(times):8.2f} ms {len(times):5} × {1e3 * sum(times) / len(times):8.1f} µs  {kernel}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.step_profile", description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--fp8", action="store_true")
    options = parser.parse_args()
    setting = on_jax.setting(SHAPES[options.shape])
    trainer = (ours_fp8 if options.fp8 else ours).trainer(*setting)
    steps = on_jax.StepRunner(trainer.compile(), *on_jax.random_start(*setting, trainer.start)())
    print(f"{microseconds(steps) / 1e3:8.2f} ms a step, in {on_jax.gibibytes(steps.step):.1f} GiB")
    show(launches(steps))


if __name__ == "__main__":
    main()
