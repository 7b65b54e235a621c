"""Runs a Pallas kernel of your own on the CPU, with race detection."""

import contextlib
import logging
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import target


class KernelError(RuntimeError):
    """A kernel did something illegal in the interpreter, or the compiler refused it."""


def _cause(error: Exception) -> str:
    """The last exception in the callback's traceback, which XLA hands back as text."""
    return re.split(r"^\w*(?:Error|Exception): ", str(error), flags=re.MULTILINE)[-1].strip()


@contextlib.contextmanager
def _without_logged_errors() -> Iterator[None]:
    """JAX logs a traceback for each failing callback, which the `KernelError` says in a line."""
    logger = logging.getLogger("jax")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)


def interpret(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, with every `plgpu.kernel` that it launches run by Pallas's interpreter.

    Memory that was never written reads as NaN. The interpreter checks neither layouts nor the size of
    shared memory, which `lower_for_hopper` does, and a kernel that deadlocks hangs it.

    Raises:
        KernelError: on a race, an access out of bounds or a misused barrier. Later calls are unaffected.
    """
    from xtrain_jax.testing import jax_patches

    jax_patches.patch_interpreter()
    cpu = jax.local_devices(backend="cpu")[0]
    params = plgpu.InterpretGPUParams(detect_races=True)
    try:
        with (
            _without_logged_errors(),
            jax.default_device(cpu),
            target.assume(target.INTERPRETER),
            plgpu.force_gpu_interpret_mode(params),
        ):
            outputs = jax.block_until_ready(jax.jit(function)(*jax.device_put(args, cpu)))
            jax.effects_barrier()
    except jax.errors.JaxRuntimeError as error:
        jax_patches.reset_interpreter()
        raise KernelError(_cause(error)) from error
    return outputs
