"""Times repeated calls by the wall clock."""

import time
from collections.abc import Callable, Sequence

import jax


def seconds_a_call(function: Callable, args: Sequence, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        outputs = function(*args)
    jax.block_until_ready(outputs)
    return (time.perf_counter() - start) / calls
