"""`xt.matmul` in float32 and float64 against cuBLAS at the same accuracy, by the wall clock."""

import functools

import jax.numpy as jnp

from benchmarks.harness.case import Case, Goal, by_wall_clock, speedup
from benchmarks.suites.matmul import CUBLAS, operands, ours, plain
from xtrain_jax import implementation


def _wide_range(size):
    """Entries whose magnitudes span 2^±30 within each row, which the float16 split must refuse."""
    a, b = operands(size, size, size, dtype=jnp.float32)
    return a * jnp.exp2(30 * jnp.sin(1e3 * b)), b


def _case(size, data="normal", precision=None, dtype=jnp.float32, contestant=None):
    normal = functools.partial(operands, size, size, size, dtype=dtype)
    return Case(
        f"{dtype.__name__} {size}³, {data} data" + (f', precision="{precision}"' if precision else ""),
        normal if data == "normal" else functools.partial(_wide_range, size),
        {"ours": contestant or ours(precision=precision), "cuBLAS": plain(precision=precision or "highest")},
        compilers={"cuBLAS": CUBLAS},
        tolerance=1e-13 if dtype == jnp.float64 else 1e-3 if precision == "tensorfloat32" else 1e-5,
        flops=2 * size**3,
        wall_clock=True,
        x64=dtype == jnp.float64,
        group="float32 and float64 GEMMs",
    )


def _on_the_kernel(a, b):
    with implementation("pallas"):
        return ours()(a, b)


def cases():
    yield from (_case(size) for size in (64, 128, 256, 512, 1024, 2048, 4096, 8192))
    for size in 4096, 8192:
        yield _case(size, "wide-range")
        yield _case(size, precision="highest")
    yield _case(4096, precision="tensorfloat32")
    yield _case(2048, dtype=jnp.float64, contestant=_on_the_kernel)


reported = by_wall_clock


def _worst(*endings):
    return lambda rows, _: min(
        speedup(row) for row in rows if "float32 " in row["name"] and row["name"].endswith(endings)
    )


TARGETS = [
    Goal("float32 4096³ over cuBLAS, normal data", 4, _worst("4096³, normal data")),
    Goal("float32 8192³ over cuBLAS, normal data", 4, _worst("8192³, normal data")),
    Goal("float32 4096³ and 8192³ over cuBLAS, wide-range data", 2.3, _worst("wide-range data")),
    Goal('float32 4096³ and 8192³ over cuBLAS, "highest"', 2.3, _worst('"highest"')),
    Goal("float32 1024³ over cuBLAS", 1.8, _worst("1024³, normal data")),
    Goal("float32 over cuBLAS, worst of 64³ to 8192³", 1, _worst("normal data")),
]
