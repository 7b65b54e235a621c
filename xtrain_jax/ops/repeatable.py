"""Compiling so that XLA and cuDNN give the same bits on every run, as our kernels always do.

By default XLA picks GPU algorithms by timing them, and lets cuDNN add attention's dQ in any order. One
compiler option stops both. An op cannot set that option or see it, so whoever compiles has to say so.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import jax

COMPILER_OPTIONS = {"xla_gpu_exclude_nondeterministic_ops": True}

_promised = jax.make_user_context(False)


def promise() -> contextlib.AbstractContextManager[None]:
    """Tells the ops traced inside the `with` block that they will be compiled with `COMPILER_OPTIONS`."""
    return _promised(True)


def is_promised() -> bool:
    return _promised.value


def compile_for(function: Callable[..., Any], *args: Any, **jit_options: Any) -> jax.stages.Compiled:
    """`jax.jit(function, **jit_options)`, compiled for arguments like `args` with the promise kept."""
    with promise():
        return jax.jit(function, **jit_options).lower(*args).compile(COMPILER_OPTIONS)
