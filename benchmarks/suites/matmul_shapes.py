"""`xt.matmul` in bfloat16 against XLA on awkward shapes: odd rows, few rows, and shapes drawn at random."""

import functools
import statistics

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness.case import Case, Goal, by_wall_clock, normal, speedup
from benchmarks.suites.matmul import CUBLAS, operands, ours, plain

ODD, SKINNY, RANDOM = "Rows that TMA refuses", "Skinny GEMMs", "Random shapes, forward and backward"
SEED = 2027


def random_shapes(seed):
    """40 shapes, half with sides uniform in 1 to 16384 and half log-uniform, in alternating dtypes."""
    random = np.random.default_rng(seed)
    sides = [*random.integers(1, 16385, (20, 3)), *np.rint(2 ** random.uniform(0, 14, (20, 3)))]
    return [(*map(int, shape), (jnp.bfloat16, jnp.float32)[i % 2]) for i, shape in enumerate(sides)]


def with_backward(matmul):
    def run(a, b, cotangent):
        out, pull = jax.vjp(matmul, a, b)
        return out, pull(cotangent)

    return run


def _is_large_float32(name, flops):
    """From 1024³, with both gradients. By the wall clock a smaller one would show only the host's time."""
    return name.startswith("float32") and flops >= 6 * 1024**3


def _case(group, m, k, n, dtype, backward=False):
    def inputs():
        return *operands(m, k, n, dtype=dtype), *[normal(2, (m, n), dtype)] * backward

    wrap = with_backward if backward else lambda matmul: matmul
    single = dtype == jnp.float32
    # At true float32 and this size cuBLAS is near the GPU's limit, so XLA's search is not waited for.
    peer = "cuBLAS" if single and m * k * n > 1e10 else "XLA"
    name, flops = (
        f"{dtype.__name__} {m}×{k}×{n}",
        0 if group == SKINNY else 2 * m * k * n * (1 + 2 * backward),
    )
    return Case(
        name,
        inputs,
        {"ours": wrap(ours()), peer: wrap(plain(precision="highest" if single else None))},
        compilers={"cuBLAS": CUBLAS},
        tolerance=1e-5 if single else 4e-3,
        flops=flops,
        wall_clock=_is_large_float32(name, flops),
        bytes=(group == SKINNY) * k * n * jnp.dtype(dtype).itemsize,
        group=group,
    )


def cases(seed=SEED):
    for shape in (4097, 4095, 4099), (8192, 768, 50257):
        yield _case(ODD, *shape, jnp.bfloat16)
    for dtype in jnp.bfloat16, jnp.float32:
        for shape in (1, 8192, 28672), (16, 14336, 4096), (64, 4096, 32768), (8, 4096, 50257):
            yield _case(SKINNY, *shape, dtype)
    for shape in random_shapes(seed):
        yield _case(RANDOM, *shape, backward=True)


def reported(row):
    return by_wall_clock(row) if _is_large_float32(row["name"], row["flops"]) else row


def _named(shape, rows, _):
    return next(speedup(row) for row in rows if shape in row["name"])


def _random(rows, longer_than=0):
    return [speedup(row) for row in rows if row["group"] == RANDOM and max(row["us"].values()) > longer_than]


TARGETS = [
    Goal("bfloat16 4097×4095×4099 over XLA", 3, functools.partial(_named, "4097×4095×4099")),
    Goal("bfloat16 8192×768×50257 over XLA", 2, functools.partial(_named, "8192×768×50257")),
    Goal(
        "40 random shapes over XLA, geometric mean",
        1.2,
        lambda rows, _: statistics.geometric_mean(_random(rows)),
    ),
    Goal("40 random shapes over XLA, worst above 10 µs", 0.85, lambda rows, _: min(_random(rows, 10))),
]
