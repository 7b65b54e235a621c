"""How much of its arguments a program donates, which is known only once it is lowered.

A kernel that works in place makes XLA copy every argument that is not donated, and so doubles the traffic.
Plain JAX needs no copy either way.
"""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.hijax import ShapedArray
from jax.extend import core
from jax.extend.mlir import ir
from jax.interpreters import mlir

_DONATED = "tf.aliasing_output", "jax.buffer_donor"  # StableHLO's marks of an argument, paired or not


def _donated_elements(module: Any) -> int:
    main: Any = ir.SymbolTable(module.operation)["main"]
    marks = main.attributes["arg_attrs"] if "arg_attrs" in main.attributes else ()  # noqa: SIM401
    pairs = zip(main.type.inputs, map(ir.DictAttr, marks), strict=False)
    return sum(math.prod(kind.shape) for kind, own in pairs if any(name in own for name in _DONATED))


def _lower(context: mlir.LoweringRuleContext, *, elements: int) -> list[Any]:
    return [mlir.ir_constant(np.bool_(_donated_elements(context.module_context.module) >= elements))]


_donates = core.Primitive("donates")
_donates.def_abstract_eval(lambda elements: ShapedArray((), jnp.bool))
mlir.register_lowering(_donates, _lower)


def if_donated[T](elements: int, in_place: Callable[..., T], otherwise: Callable[..., T], *args: Any) -> T:
    """`in_place(*args)` if the whole program donates so many elements or more. XLA drops the other branch."""
    return lax.cond(_donates.bind(elements=elements), in_place, otherwise, *args)
