"""An MLP's activation, which may be any elementwise function: its tracing, and its form as a single op."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.formulas import expressions
from pallas_kernels.formulas.activations import Activation
from pallas_kernels.formulas.dtypes import accumulation_dtype
from pallas_kernels.primitives import scalarize
from pallas_kernels.target import Target
from xtrain_jax.dispatch.op import Arrays, Op, ShardingRule, unsplit
from xtrain_jax.dispatch.primitive import apply
from xtrain_jax.dispatch.sharding import on_shards
from xtrain_jax.ops.silu_mul import silu_mul

type ActivationFunction = Callable[..., Any]

# A trace takes longer than a small eager call. Any other function may read Python state that has changed.
_STATELESS = frozenset(map(id, vars(jax.nn).values()))


def _required_arguments(function: ActivationFunction) -> int:
    parameters = inspect.signature(function).parameters.values()
    return sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)


def trace_activation(
    op: str, function: ActivationFunction, *, gated: bool, dtype: Any
) -> tuple[Activation, list[jax.Array]]:
    """The `activation` argument of `op`, whose GEMMs are in `dtype`; and the arrays that it captures."""
    if id(function) not in _STATELESS:
        return _trace(op, function, gated, dtype)
    context = jax.enable_x64.value, jax.sharding.get_abstract_mesh()
    activation, captured = _trace_once(op, function, gated, jnp.result_type(dtype), context)
    return activation, [*captured]


@functools.lru_cache(maxsize=64)
def _trace_once(op: str, function: ActivationFunction, gated: bool, dtype: Any, context: Hashable) -> Any:
    return _trace(op, function, gated, dtype)


def _trace(
    op: str, function: ActivationFunction, gated: bool, dtype: Any
) -> tuple[Activation, list[jax.Array]]:
    if not callable(function):
        raise TypeError(f"{op}: activation must be a function, such as jax.nn.gelu; got {function!r}.")
    takes_both = (required := _required_arguments(function)) == 2
    if required > 1 + gated:
        wanted = "one argument, or the gate and up" if gated else "one argument, as the layer has no gate"
        raise TypeError(f"{op}: activation must take {wanted}; got a function that needs {required}.")
    scalar = jax.ShapeDtypeStruct((), accumulation_dtype(jnp.result_type(dtype)))
    refusal = f"{op}: activation must be elementwise, a function from scalars to one scalar"

    def whole(gate: jax.Array, *up: jax.Array) -> jax.Array:
        result = function(gate, *up) if takes_both else function(gate)
        if not isinstance(result, int | float | np.generic | np.ndarray | jax.Array) or np.shape(result):
            got = jax.typeof(result).str_short() if isinstance(result, jax.Array) else type(result).__name__
            raise TypeError(f"it returns {got}.")
        result = jnp.asarray(result, scalar.dtype)
        return result * up[0] if up and not takes_both else result

    try:
        (output,), captured = expressions.trace(whole, *[scalar] * (1 + gated))
    except (TypeError, ValueError, IndexError) as error:
        raise TypeError(f"{refusal}. Called on a traced {scalar.dtype} scalar, {error}") from error
    for x in expressions.in_order([output]):  # Of a scalar, `z.mean()` would quietly be `z`.
        if x.params.get("axes") == () and any(y.params["index"] <= gated for y in expressions.inputs_of(x)):
            raise TypeError(f"{refusal}; got one with a {x.name}. Write the layer with xt.linear instead.")
    return Activation(output, 1 + gated, bool(captured)), captured


def _is_swiglu(activation: Activation) -> bool:
    return activation == trace_activation("", jax.nn.silu, gated=True, dtype=activation.output.dtype)[0]


@functools.lru_cache(maxsize=64)
def unsupported_reason(activation: Activation) -> str | None:
    """Why no epilogue can run `activation`, or None if one can."""
    if activation.captures:
        return "the activation captures an array; an epilogue takes only Python numbers"
    if _is_swiglu(activation):
        return None
    name = scalarize.unsupported(activation.output)  # First, since what it names may have no derivative.
    if name := name or next(filter(None, map(scalarize.unsupported, activation.backward_outputs)), None):
        return f"an epilogue cannot compute the activation's {name}"
    zeros = [np.zeros((), activation.output.dtype)] * (activation.parts + 1)
    *gradients, value = expressions.computed_now(lambda: activation.backward(*zeros))
    if not np.isfinite(np.asarray(value)) or np.any(gradients):
        return "the activation or its derivative is not finite at 0, with which tiles are padded"
    return None


@dataclasses.dataclass(frozen=True)
class Activate(Op):
    """Takes the activation's parts, in one array each or side by side in one, and the captured arrays."""

    name = "activation"
    activation: Activation

    def reference(self, arrays: Sequence[jax.Array], captured: Sequence[jax.Array]) -> Arrays:
        @jax.checkpoint  # Otherwise the residuals would be several arrays in float32.
        def activated(arrays: Sequence[jax.Array], captured: Sequence[jax.Array]) -> jax.Array:
            parts = arrays if len(arrays) == self.activation.parts else jnp.split(arrays[0], 2, -1)
            function = lambda *each: self.activation(*each, *captured)  # noqa: E731
            for _ in range(parts[0].ndim):
                function = jax.vmap(function)
            return function(*(x.astype(self.activation.output.dtype) for x in parts)).astype(parts[0].dtype)

        return (activated(arrays, captured),)

    def unsupported_reason(self, target: Target, *avals: Any) -> str | None:
        return unsupported_reason(self.activation)

    def sharding_rule(self, arrays: Sequence[Any], captured: Sequence[Any]) -> ShardingRule:
        axes = (*range(arrays[0].ndim - 1), "columns" if len(arrays) == self.activation.parts else None)
        return ShardingRule([*[axes] * len(arrays), *unsplit(captured)], [axes])


def activate(activation: Activation, arrays: Sequence[jax.Array], captured: Sequence[jax.Array]) -> jax.Array:
    """`activation` outside an epilogue. SwiGLU has a kernel of its own, and XLA fuses any other."""
    if _is_swiglu(activation):
        return silu_mul(*arrays)
    op, args = Activate(activation), (tuple(arrays), tuple(captured))
    if unsupported_reason(activation):  # Routed as an op, so that `explain` gives the reason.
        return apply(op, *args)[0]
    return on_shards(op.reference, lambda: op.sharding_rule(*args), args)[0]
