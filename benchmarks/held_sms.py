"""Times GEMMs on one GPU while a kernel on another stream holds 16 SMs, as NCCL's does on a mesh.

Each case runs with the static tile schedule of one device and with the dynamic one of a mesh. It fails if
their bits differ, or if with the SMs held the dynamic 8192³ GEMM takes over 1.25 times as long as the static
one does on a free GPU. It needs CuPy, whose kernels run in the same CUDA context as JAX's.
"""

import contextlib
import dataclasses
import functools
import importlib
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping

import jax
import jax.numpy as jnp

import xtrain_jax as xt
from benchmarks.harness.case import normal
from benchmarks.harness.clock import seconds_a_call
from pallas_kernels import target

HELD_SMS = 16
MAX_SLOWDOWN = 1.25
ROUNDS = 7  # The first only warms up.
BURST_SECONDS = 0.012  # of calls on a free GPU, which is too short for it to throttle
HOLD_SECONDS = 4 * BURST_SECONDS

_HOLDER = """
extern "C" __global__ void hold(int* started, unsigned long long nanoseconds) {
  unsigned long long start, now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
  if (threadIdx.x == 0) atomicAdd(started, 1);
  do {
    __nanosleep(2000);
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  } while (now - start < nanoseconds);
}
"""


class Holder:
    """A kernel whose blocks each take all of an SM's shared memory, and end after `HOLD_SECONDS`."""

    def __init__(self):
        self.cupy = importlib.import_module("cupy")
        self.kernel = self.cupy.RawKernel(_HOLDER, "hold")
        self.kernel.max_dynamic_shared_size_bytes = self.smem_bytes = target.current().smem_bytes
        self.stream = self.cupy.cuda.Stream(non_blocking=True)

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        """Raises unless the SMs were held from the start of the `with` block to its end."""
        started = self.cupy.zeros(1, "int32")
        self.cupy.cuda.Device().synchronize()
        args = started, self.cupy.uint64(HOLD_SECONDS * 1e9)
        self.kernel((HELD_SMS,), (32,), args, shared_mem=self.smem_bytes, stream=self.stream)
        while int(started.get()[0]) < HELD_SMS:
            pass
        yield
        if self.stream.done:
            raise RuntimeError("The SMs were released before the timed calls ended.")
        self.stream.synchronize()


def _both_passes(function: Callable) -> Callable:
    def program(*args):
        output, pull_back = jax.vjp(function, *args)
        return output, [x for x in pull_back(output) if x.dtype != jax.dtypes.float0]

    return program


def _normals(*shapes: tuple[int, ...]) -> list[jax.Array]:
    return [normal(seed, shape, scale=0.05) for seed, shape in enumerate(shapes)]


def _ids(shape: tuple[int, ...], count: int) -> jax.Array:
    return jax.random.randint(jax.random.key(0), shape, 0, count)


def _routed_tokens() -> list[jax.Array]:
    x, weights, *stacks = _normals((16384, 2048), (16384, 4), *[(16, 2048, 768)] * 2, (16, 768, 2048))
    return [x, _ids(weights.shape, 16), weights.astype(jnp.float32), *stacks]


LARGE = "matmul 8192×8192×8192"
# Each has a function, and what makes its arguments.
CASES = {
    LARGE: (xt.matmul, lambda: _normals((8192, 8192), (8192, 8192))),
    "matmul 8192×4096×14336": (xt.matmul, lambda: _normals((8192, 4096), (4096, 14336))),
    "matmul 16384×1024×6144": (xt.matmul, lambda: _normals((16384, 1024), (1024, 6144))),
    "fp8 linear 8192×8192×8192": (
        functools.partial(xt.linear, fp8=True),
        lambda: _normals((8192, 8192), (8192, 8192)),
    ),
    "norm_mlp 8192×2048×8192, both passes": (
        _both_passes(xt.norm_mlp),
        lambda: _normals((8192, 2048), (2048,), (2048, 16384), (8192, 2048)),
    ),
    "loss 8192×2048×32768, both passes": (
        _both_passes(xt.linear_cross_entropy),
        lambda: [*_normals((8192, 2048), (32768, 2048)), _ids((8192,), 32768)],
    ),
    "moe 16384×2048×768, 4 of 16, both passes": (_both_passes(xt.moe), _routed_tokens),
}


def lower(name: str, *, shares_sms: bool) -> jax.stages.Lowered:
    function, inputs = CASES[name]
    with target.assume(dataclasses.replace(target.current(), shares_sms=shares_sms)):
        return jax.jit(function).trace(*jax.eval_shape(inputs)).lower(lowering_platforms=("cuda",))


def measure(
    holder: Holder, executables: Mapping[str, Callable], args: list
) -> dict[str, tuple[float, float]]:
    """Each schedule's µs on a free GPU and with the SMs held. Raises if their outputs differ."""
    want, *others = (jax.tree.leaves(executable(*args)) for executable in executables.values())
    if not all(jnp.array_equal(x, y) for got in others for x, y in zip(got, want, strict=True)):
        raise RuntimeError("The schedules give different bits.")
    # By the wall clock, since the profiler would wait for the holder.
    calls = max(round(BURST_SECONDS / seconds_a_call(next(iter(executables.values())), args, 3)), 1)
    free, held = ({name: [] for name in executables} for _ in range(2))
    for number in range(ROUNDS):
        for name, executable in list(executables.items())[:: (-1) ** number]:
            time.sleep(HOLD_SECONDS / 2)  # Both bursts follow a rest.
            free[name].append(seconds_a_call(executable, args, calls))
            time.sleep(HOLD_SECONDS / 2)
            with holder.holding():
                held[name].append(seconds_a_call(executable, args, calls))
    return {
        name: (statistics.median(free[name][1:]) * 1e6, statistics.median(held[name][1:]) * 1e6)
        for name in free
    }


def main() -> None:
    holder, slowdowns = Holder(), {}
    print("| Case | Static | Static, held | Dynamic | Dynamic, held |\n|---|---|---|---|---|")
    for name, (_, inputs) in CASES.items():
        executables = {
            kind: lower(name, shares_sms=kind == "dynamic").compile() for kind in ("static", "dynamic")
        }
        base, *others = (us for pair in measure(holder, executables, inputs()).values() for us in pair)
        print(f"| {name} | {base:.0f} µs |", *(f"{us / base:.2f}× |" for us in others), flush=True)
        slowdowns[name] = others[-1] / base
    sys.exit(slowdowns[LARGE] > MAX_SLOWDOWN)


if __name__ == "__main__":
    main()
