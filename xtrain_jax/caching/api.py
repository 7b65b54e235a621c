"""`cache_programs`."""

import contextlib
import os
from pathlib import Path

import jax

from xtrain_jax.caching import kernels
from xtrain_jax.caching.store import ProgramStore, default_cache
from xtrain_jax.dispatch import jax_0_11

_open: set[contextlib.ExitStack] = set()  # A plain call drops its result, and collecting that would end it.


def cache_programs(folder: str | os.PathLike[str] | None = None) -> contextlib.AbstractContextManager[object]:
    """From now on, keeps lowered kernels and compiled programs on disk, so that a later run starts sooner.

    The commands call it. Your own code is still traced in every run, so an edit to it always takes effect.
    Used in a `with` statement, it ends with the block.

    Where `JAX_COMPILATION_CACHE_DIR` is set, JAX keeps the compiled programs there instead. Nothing is kept
    with `JAX_ENABLE_COMPILATION_CACHE=false`, or in a run of several processes.

    Args:
      folder: by default `~/.cache/xtrain`. Its `programs/` holds about 2 GiB at most, and may be deleted.
    """
    try:
        folder = folder or default_cache()
    except RuntimeError:  # The user has no home, as in some containers.
        return contextlib.nullcontext()
    _open.add(stack := contextlib.ExitStack())
    stack.callback(_open.remove, stack)
    if jax.config.values["jax_enable_compilation_cache"]:
        store = ProgramStore(Path(folder, "programs").expanduser().absolute())
        stack.enter_context(kernels.lowering_through(store))
        if not jax_0_11.has_own_cache():
            stack.enter_context(jax_0_11.compiling_through(store))
    return stack
