"""Compiling so that XLA gives the same bits on every run, as our kernels always do.

By default XLA picks GPU algorithms by timing them, and some of those add in any order. One compiler option
stops both. An op cannot set that option, so whoever compiles has to.
"""

from collections.abc import Callable
from typing import Any

import jax

COMPILER_OPTIONS = {"xla_gpu_exclude_nondeterministic_ops": True}


def compile_for(function: Callable[..., Any], *args: Any, **jit_options: Any) -> jax.stages.Compiled:
    """`jax.jit(function, **jit_options)`, compiled for arguments like `args` so that it is repeatable."""
    return jax.jit(function, **jit_options).lower(*args).compile(COMPILER_OPTIONS)
