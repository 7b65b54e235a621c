"""A patch of JAX 0.11's private code, which has no public way to dispatch a program with our ops quickly."""

import functools
from typing import Any

from jax._src import core, pjit
from jax._src.interpreters import partial_eval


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
