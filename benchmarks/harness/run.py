"""Compiles, checks and times the cases of suites."""

import collections
import dataclasses
import functools
import importlib
import statistics
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic.gpu import profiler

from benchmarks.harness import workers
from benchmarks.harness.case import Case
from benchmarks.harness.clock import seconds_a_call
from benchmarks.peers.torch_timer import CHAIN_SECONDS

# The GPU throttles on power, which favours whoever goes first. So contestants take turns, in an order that
# reverses each round, and the first round only brings the GPU to its working state.
ROUNDS = 5
CALLS = 5
QUEUE_SECONDS = 0.1


@dataclasses.dataclass
class CompiledCase:
    """All that a case runs, compiled, and the seconds that tracing and compiling took for each contestant."""

    inputs: Callable
    reference: Callable | None
    contestants: dict = dataclasses.field(default_factory=dict)
    seconds: dict = dataclasses.field(default_factory=dict)
    foreign: dict = dataclasses.field(default_factory=dict)


def load_suite(name: str):
    return importlib.import_module(name if "." in name else f"benchmarks.suites.{name}")


def _arguments(case: Case, name: str):
    prepare = case.prepare.get(name, lambda *args: args)
    return lambda: tuple(prepare(*case.inputs()))


def _relative_error(got, want):
    dtype = jnp.promote_types(want.dtype, jnp.float32)
    got, want = got.astype(dtype).ravel(), want.astype(dtype).ravel()
    return jnp.linalg.norm(got - want) / jnp.maximum(jnp.linalg.norm(want), jnp.finfo(dtype).tiny)


@functools.cache
def _error_program(*types):
    return jax.jit(_relative_error).lower(*(jax.ShapeDtypeStruct(*one) for one in types)).compile()


def _error_programs(got, want):
    for pair in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        yield _error_program(*((x.shape, x.dtype) for x in pair)), pair


def _ahead(function, *specs):
    """Compiles a step of the set-up now, while other processes do too. Big trees are quicker eagerly."""
    if len(jax.tree.leaves((specs, jax.eval_shape(function, *specs)))) > 32:
        return function
    return jax.jit(function).lower(*specs).compile()


def _compile(case: Case) -> CompiledCase:
    shared = jax.eval_shape(case.inputs)
    programs = CompiledCase(_ahead(case.inputs), case.reference and _ahead(case.reference, *shared))
    want = case.reference and jax.eval_shape(case.reference, *shared)
    for name in sorted(case.contestants, key=lambda name: name == "ours"):
        specs, start = jax.eval_shape(_arguments(case, name)), time.perf_counter()
        lowered = jax.jit(case.contestants[name], donate_argnums=(0,) if case.chained else ()).lower(*specs)
        programs.contestants[name] = case.compilers.get(name, jax.stages.Lowered.compile)(lowered)
        programs.seconds[name] = round(time.perf_counter() - start, 1)
        got = jax.eval_shape(case.compare.get(name, lambda output: output), lowered.out_info)
        want = got if want is None else want
        list(_error_programs(got, want))
    return programs


def _get_ready(case: Case) -> CompiledCase:
    """A peer outside JAX compiles for as long as our side does, so the two do it at once."""
    began = time.perf_counter()
    with ThreadPoolExecutor(1) as pool:
        foreign = {name: pool.submit(start) for name, start in case.foreign.items()}
        programs = _compile(case)
    programs.foreign = {name: timer.result() for name, timer in foreign.items()}
    print(f"{case.name}: ready in {time.perf_counter() - began:.0f} s", programs.seconds, file=sys.stderr)
    return programs


class _Calls(jax.stages.Wrapped):
    """For the profiler, which calls twice: one call to warm up, then `CALLS` of them as one."""

    def __init__(self, executable):
        self.executable, self.counts = executable, iter((1, CALLS))

    def __call__(self, *args):
        return [self.executable(*args) for _ in range(next(self.counts))]


def _kernel_times(executable, args) -> list[tuple[str, float]]:
    """Each kernel's name and median time in µs. Kernels that may overlap finish in any order."""
    _, launches = profiler.Cupti(finalize=False).measure(_Calls(executable), aggregate=False)(*args)
    by_name = collections.defaultdict(list)
    for name, ms in launches:
        by_name[name].append(ms * 1e3)
    medians = {name: np.median(np.reshape(us, (CALLS, -1)), 0) for name, us in by_name.items()}
    return [(name, float(us)) for name, each in medians.items() for us in each]


def _wall_time(executable, args: list) -> float:
    """µs a call, over a chain long enough to hide the first call's dispatch. `args[0]` is donated."""
    start = time.perf_counter()
    args[0] = jax.block_until_ready(executable(*args))
    calls = max(10, round(CHAIN_SECONDS / (time.perf_counter() - start)))
    start = time.perf_counter()
    for _ in range(calls):
        args[0] = executable(*args)
    jax.block_until_ready(args[0])
    return (time.perf_counter() - start) / calls * 1e6


def _queued_time(executable, args, seconds: float = 0) -> float:
    """µs a call by the wall clock, over at least `CALLS` and about `seconds`."""
    calls = round(seconds / seconds_a_call(executable, args, 1)) if seconds else 0
    return seconds_a_call(executable, args, max(CALLS, calls)) * 1e6


def _check(case: Case, programs: CompiledCase) -> tuple[dict, dict]:
    """Each contestant's largest error, and the arguments to time it on."""
    shared = programs.inputs()
    want = programs.reference and programs.reference(*shared)
    errors, arguments = {}, {}
    for name, executable in programs.contestants.items():
        args = list(case.prepare.get(name, lambda *args: args)(*shared))
        if case.chained:
            args[0] = jax.device_put(args[0], may_alias=False)
        output = executable(*args)
        got = case.compare.get(name, lambda output: output)(output)
        want = got if want is None else want
        errors[name] = float(np.max([program(*pair) for program, pair in _error_programs(got, want)]))
        arguments[name] = [output, *args[1:]] if case.chained else args
    return errors, arguments


def _measure(case: Case, programs: CompiledCase) -> dict:
    errors, arguments = _check(case, programs)
    samples, kernels = {name: [] for name in errors}, {}
    for number in range(ROUNDS):
        for name, executable in list(programs.contestants.items())[:: (-1) ** number]:
            if case.chained:
                samples[name].append(_wall_time(executable, arguments[name]))
            elif case.wall_clock:
                samples[name].append(_queued_time(executable, arguments[name], QUEUE_SECONDS))
            else:
                kernels[name] = _kernel_times(executable, arguments[name])
                samples[name].append(sum(us for _, us in kernels[name]))
    wall = {name: round(_queued_time(programs.contestants[name], arguments[name])) for name in kernels}
    samples |= {name: [timer()] * ROUNDS for name, timer in programs.foreign.items()}
    return {
        "correct": all(error <= case.tolerance or name in case.inexact for name, error in errors.items()),
        "inexact": [name for name in case.inexact if errors.get(name, 0) > case.tolerance],
        "error": {name: float(f"{error:.2g}") for name, error in errors.items()},
        "us": {
            name: round(statistics.median(times[1:]) / case.repeats, 2) for name, times in samples.items()
        },
        "wall_us": wall,
        "compile_s": programs.seconds,
        "temp_bytes": {
            name: e.memory_analysis().temp_size_in_bytes for name, e in programs.contestants.items()
        },
        "profile": {
            name: [(kernel[:60], round(us, 1)) for kernel, us in times[:12]]
            for name, times in kernels.items()
        },
    }


def _attempt(stage, case: Case, *args):
    """One case's failure is reported in its row, and does not cost the rest of the run."""
    try:
        with jax.enable_x64(case.x64):
            return stage(case, *args)
    except Exception:
        return {"correct": False, "failure": traceback.format_exc()[-1500:]}


def _facts(suite: str, case: Case) -> dict:
    return dict(suite=suite, group=case.group, name=case.name, flops=case.flops, bytes=case.bytes)


def _job(case: Case) -> Callable[[], dict]:
    programs = _attempt(_get_ready, case)
    return lambda: programs if isinstance(programs, dict) else _attempt(_measure, case, programs)


def _jobs(suite: str) -> list[workers.Job]:
    return [functools.partial(_job, case) for case in load_suite(suite).cases()]


def run(suite: str, processes: int) -> list[dict]:
    """Each case's row of results, and then the `rows` of a suite that has a driver of its own."""
    module = load_suite(suite)
    cases = list(module.cases())
    rows = [_facts(suite, case) | workers.LOST for case in cases]
    if cases:
        for i, result in workers.in_turns(functools.partial(_jobs, suite), min(processes, len(cases))):
            rows[i] = _facts(suite, cases[i]) | result
            print(cases[i].name, result.get("us") or result["failure"], file=sys.stderr)
    return rows + (module.rows() if hasattr(module, "rows") else [])
