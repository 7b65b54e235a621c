"""What a run needs of JAX's private code, from 0.11 on: quick dispatch, and the program cache's hooks."""

import contextlib
import functools
import re
import types
from collections.abc import Iterator
from typing import Any

import jax
from jax._src import compilation_cache, config, core, pjit
from jax._src.interpreters import mlir, partial_eval


@functools.cache
def patch_dispatch() -> None:
    """JAX 0.11 dispatches a jitted function that holds a `HiPrim` from Python, at 100 µs or more a call.

    Expanded beforehand, as later versions do it, the same program is dispatched from C++.
    """
    run = pjit._run_python_pjit

    def run_expanded(call: Any, *args: Any) -> Any:
        jaxpr = call.params["jaxpr"]
        ends = (*jaxpr.in_avals, *jaxpr.out_avals)
        if jaxpr.is_high and core.trace_state_clean() and not any(aval.is_high for aval in ends):
            call = call._replace(params=call.params | {"jaxpr": partial_eval.lower_jaxpr2(jaxpr)})
        return run(call, *args)

    pjit._run_python_pjit = run_expanded


def has_own_cache() -> bool:
    """Whether the user has given JAX a folder for its own persistent compilation cache."""
    is_store = isinstance(compilation_cache._cache, types.SimpleNamespace)
    return bool(jax.config.values["jax_compilation_cache_dir"]) and not is_store


@contextlib.contextmanager
def compiling_through(store: Any) -> Iterator[None]:
    """Makes a `ProgramStore` JAX's persistent compilation cache, which has no public way to take another.

    JAX's own writes a file in place and never replaces one. So a killed process or a full disk leaves an
    entry that misses, with a warning, in every later run.
    """
    settings = {
        "jax_compilation_cache_dir": str(store.folder),
        "jax_persistent_cache_min_compile_time_secs": 0,
        "jax_persistent_cache_enable_xla_caches": "none",  # XLA would write those to the folder itself.
    }
    before = {name: jax.config.values[name] for name in settings}, compilation_cache._cache

    def switch(values: dict[str, Any], cache: Any) -> None:
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()
        compilation_cache._cache = cache

    switch(settings, types.SimpleNamespace(get=store.get, put=store.put, _path=store.folder))
    try:
        yield
    finally:
        switch(*before)


def lowering_settings() -> list[Any]:
    """What decides a lowering besides the function: the contexts that `jit` keys on, and JAX's flags.

    Those for caching and logging are left out, so that the folder can be moved and its hits logged.
    """
    unused = core.AxisEnv, jax.sharding.AbstractMesh, jax.Device  # by a kernel, which sees one device
    contexts = [x for x in config.trace_context() if not isinstance(x, unused)]
    flags = {name: x for name, x in sorted(jax.config.values.items()) if not isinstance(x, unused)}
    return [contexts, {name: x for name, x in flags.items() if not re.search("_cache|^jax_log", name)}]


def lower_for_cuda(traced: jax.stages.Traced) -> jax.stages.Lowered:
    """With its constants inside it, as `jax.export` has them, where `jit` would make large ones arguments."""
    parameters = mlir.LoweringParameters(hoist_constants_as_args=False)
    return traced.lower(lowering_platforms=("cuda",), _private_parameters=parameters)
