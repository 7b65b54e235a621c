"""Where our training step's time goes: every kernel, XLA's too, summed by name."""

import argparse
import collections
import re

import jax
from jax.experimental.mosaic.gpu import profiler

from benchmarks.steps import on_jax, ours
from benchmarks.steps.turns import microseconds
from benchmarks.suites.train_step import SHAPES

PROFILED = 6  # steps in a row, of which the last is shown, since by then the card has throttled


class Steps(jax.stages.Wrapped):
    """Runs steps, and keeps the state."""

    def __init__(self, step, state, batch):
        self.step, self.state, self.batch = step, state, batch

    def __call__(self, count: int) -> None:
        for _ in range(count):
            self.state, _ = self.step(self.state, self.batch)
        jax.block_until_ready(self.state)

    def launches(self) -> list[tuple[str, float]]:
        """Each kernel of a step, and its milliseconds."""
        _, launches = profiler.Cupti(finalize=False).measure(self, aggregate=False)(PROFILED)
        return launches[-(len(launches) // PROFILED) :]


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
    setting = on_jax.setting(SHAPES[parser.parse_args().shape])
    trainer = ours.trainer(*setting)
    steps = Steps(trainer.compile(), *on_jax.random_start(*setting, trainer.start)())
    print(f"{microseconds(steps) / 1e3:8.2f} ms a step, in {on_jax.gibibytes(steps.step):.1f} GiB")
    show(steps.launches())


if __name__ == "__main__":
    main()
