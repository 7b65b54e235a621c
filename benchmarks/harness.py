"""Compiles cases in parallel processes, then checks and times them one process at a time."""

import importlib
import multiprocessing
import os
import statistics
import time
import traceback
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.experimental.mosaic.gpu import profiler

from benchmarks.case import Case

ROUNDS = 3  # The card throttles on power, so contestants take turns and each gets its median.
CALLS = 5


def load_suite(name: str):
    return importlib.import_module(name if "." in name else f"benchmarks.suites.{name}")


def _arguments(case: Case, name: str):
    prepare = case.prepare.get(name, lambda *args: args)
    return lambda: tuple(prepare(*case.inputs()))


def _compile(case: Case) -> dict:
    """Each contestant's executable, with the seconds that tracing and compiling it took."""
    compiled = {}
    for name, function in case.contestants.items():
        specs, start = jax.eval_shape(_arguments(case, name)), time.perf_counter()
        lowered = jax.jit(function, donate_argnums=(0,) if case.chained else ()).lower(*specs)
        compiled[name] = lowered.compile(case.compiler_options.get(name)), time.perf_counter() - start
    return compiled


@jax.jit
def _relative_error(got, want):
    wide = jnp.promote_types(want.dtype, jnp.float32)
    got, want = got.astype(wide).ravel(), want.astype(wide).ravel()
    return jnp.linalg.norm(got - want) / jnp.maximum(jnp.linalg.norm(want), jnp.finfo(wide).tiny)


def _kernel_times(executable, args) -> list[tuple[str, float]]:
    """Each kernel's name and median time in µs."""
    _, runs = profiler.Cupti(finalize=False).measure(executable, aggregate=False, iterations=CALLS)(*args)
    return [(calls[0][0], statistics.median(ms for _, ms in calls) * 1e3) for calls in zip(*runs, strict=True)]


def _wall_time(executable, args: list) -> float:
    """µs a call. `args[0]` is donated, and replaced as it goes."""
    args[0] = jax.block_until_ready(executable(*args))
    start = time.perf_counter()
    for _ in range(2 * CALLS):
        args[0] = executable(*args)
    jax.block_until_ready(args[0])
    return (time.perf_counter() - start) / (2 * CALLS) * 1e6


def _measure(case: Case, compiled: dict) -> dict:
    shared = case.inputs()
    want = jax.jit(case.reference)(*shared) if case.reference else None
    errors, arguments = {}, {}
    for name in sorted(compiled, key=lambda name: name == "ours"):
        args = list(case.prepare.get(name, lambda *args: args)(*shared))
        if case.chained:
            args[0] = jax.tree.map(jnp.copy, args[0])
        output = compiled[name][0](*args)
        got = case.compare.get(name, lambda output: output)(output)
        want = jax.tree.map(jnp.copy, got) if want is None else want
        pairs = zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True)
        errors[name] = max((float(_relative_error(*pair)) for pair in pairs), key=lambda e: (e != e, e))
        arguments[name] = [output, *args[1:]] if case.chained else args
    del shared, want, got, output, pairs

    samples, kernels = {name: [] for name in compiled}, {}
    for _ in range(ROUNDS):
        for name, (executable, _) in compiled.items():
            if case.chained:
                samples[name].append(_wall_time(executable, arguments[name]))
            else:
                kernels[name] = _kernel_times(executable, arguments[name])
                samples[name].append(sum(us for _, us in kernels[name]))
    return {
        "correct": all(error <= case.tolerance for error in errors.values()),
        "error": {name: float(f"{error:.2g}") for name, error in errors.items()},
        "us": {name: round(statistics.median(times) / case.repeats, 2) for name, times in samples.items()},
        "compile_s": {name: round(seconds, 1) for name, (_, seconds) in compiled.items()},
        "profile": {name: [(kernel[:60], round(us, 1)) for kernel, us in times[:12]] for name, times in kernels.items()},
    }


def _cases(suites: Sequence[str], match: str) -> list[tuple[str, Case]]:
    return [(suite, case) for suite in suites for case in load_suite(suite).cases() if match in case.name]


def _attempt(stage, case: Case, *args):
    """One case's failure is reported in its row, and does not cost the rest of the run."""
    try:
        with jax.enable_x64(case.x64):
            return stage(case, *args)
    except Exception:
        return {"correct": False, "failure": traceback.format_exc()[-1500:]}


def _warm_up(case: Case) -> dict:
    """Compiles the contestants, and by running them once, the small programs around them."""
    compiled = _compile(case)
    if not case.chained and case.bytes < 2**28:
        case.inputs()
    return compiled


def _worker(suites, match, indices, channel) -> None:
    cases = _cases(suites, match)
    compiled = {i: _attempt(_warm_up, cases[i][1]) for i in indices}
    channel.send("compiled")
    channel.recv()
    for i in indices:
        suite, case = cases[i]
        result = compiled[i] if "failure" in compiled[i] else _attempt(_measure, case, compiled[i])
        facts = dict(suite=suite, group=case.group, name=case.name, flops=case.flops, bytes=case.bytes)
        channel.send((i, facts | result))


def run(suites: Sequence[str], *, match: str = "", workers: int, patience: float = 120):
    """Yields a result row for each case, as it is measured. A worker silent for `patience` s is stopped."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.85"
    cases, context, started = _cases(suites, match), multiprocessing.get_context("spawn"), []
    for first in range(min(workers, len(cases))):
        indices, (ours, theirs) = range(first, len(cases), workers), context.Pipe()
        process = context.Process(target=_worker, args=(suites, match, indices, theirs), daemon=True)
        process.start()
        theirs.close()
        started.append((process, ours, indices))

    for _, channel, _ in started:
        channel.poll(None)
    for process, channel, indices in started:
        missing = set(indices)
        try:
            channel.recv()
            channel.send("measure")
            while missing and channel.poll(patience):
                i, row = channel.recv()
                missing.remove(i)
                yield i, row
        except (EOFError, BrokenPipeError):
            pass
        process.kill()  # frees its device memory for the next
        process.join()
        for i in sorted(missing):
            yield i, dict(suite=cases[i][0], name=cases[i][1].name, correct=False, failure="its process died or hung")
