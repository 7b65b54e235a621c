"""The GPU's own limits, which other suites are measured against."""

import jax.numpy as jnp

from benchmarks.harness.case import Case, normal


def cases():
    yield Case(
        "copy 2 GiB",
        lambda: (normal(0, (2**29,), jnp.float32),),
        {"XLA": lambda x: x + 1},
        tolerance=0,
        bytes=2**32,
        group="Limits",
    )
