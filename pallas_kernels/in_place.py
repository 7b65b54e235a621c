"""Lets a kernel overwrite an array, inside `shard_map` too."""

from typing import Any

import jax
from jax.extend import core
from jax.interpreters import mlir

# The identity, typed as replicated. `lax.pcast` has no such cast, since in general it is unsound.
_forget_varying = core.Primitive("forget_varying")
_forget_varying.def_abstract_eval(lambda x: x.update(manual_axis_type=jax.sharding.ManualAxisType()))
mlir.register_lowering(_forget_varying, lambda _, x: [x])


def new_ref(x: jax.Array) -> Any:
    """`jax.new_ref(x)` for a kernel to write, under `jit`. `jax.freeze` gives the result.

    XLA hands the kernel `x`'s own buffer if nothing else needs it, and otherwise a copy. Pallas refuses a
    ref that varies over `shard_map`'s axes, so this one is typed as replicated, like a kernel's outputs.
    Whoever casts those back to varying must cast the frozen result too.
    """
    return jax.new_ref(_forget_varying.bind(x) if jax.typeof(x).manual_axis_type.varying else x)
