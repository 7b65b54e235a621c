"""Runs a warpgroup of an interpreted kernel an equation at a time.

Its program is thousands of equations, mostly callbacks and the indices for them, and XLA would take longer
to compile it than Python takes to run it. NumPy moves data and does the arithmetic of integers. XLA does the
rest, by a program for each operation and shape, which all kernels share.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jaxlib import xla_client

MAX_WARPGROUPS = 64  # that wait at once, on all devices

type Step = Callable[..., Sequence[Any]]  # from an equation's operands to its results

_preparing = threading.RLock()  # A block's warpgroups share one program: the first prepares it for all.
_prepared: weakref.WeakKeyDictionary[core.Jaxpr, Step] = weakref.WeakKeyDictionary()

_ON_INTEGERS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "sign": np.sign,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}


def _broadcast(x: Any, *, shape: Any, broadcast_dimensions: Any, **_: Any) -> np.ndarray:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    x = x.transpose(np.argsort(broadcast_dimensions)) if x.ndim > 1 else x
    return np.broadcast_to(x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _reshape(x: Any, *, new_sizes: Any, dimensions: Any, **_: Any) -> np.ndarray:
    return (x.transpose(dimensions) if dimensions else x).reshape(new_sizes)


def _slice(x: Any, *, start_indices: Any, limit_indices: Any, strides: Any, **_: Any) -> np.ndarray:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _select(which: Any, *cases: Any, **_: Any) -> np.ndarray:
    return cases[int(which)] if not which.ndim else np.choose(which, cases)


_MOVES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *xs, dimension, **_: np.concatenate(xs, dimension),
    "reshape": _reshape,
    "select_n": _select,
    "slice": _slice,
    "squeeze": lambda x, *, dimensions, **_: np.squeeze(x, dimensions),
    "transpose": lambda x, *, permutation, **_: x.transpose(permutation),
}


@functools.cache
def _device() -> Any:
    """Not one of JAX's own, whose threads may all be held by the callbacks that wait for warpgroups."""
    return xla_client.make_cpu_client(asynchronous=False, num_devices=MAX_WARPGROUPS).devices()[0]


def _is_key(aval: Any) -> bool:
    return not isinstance(aval.dtype, np.dtype)


@functools.lru_cache(maxsize=4096)
def _on_xla(primitive: Any, params: Any, avals: Any, x64: bool) -> Step:
    """`x64` is the caller's mode, which only the cache needs to be told."""

    @functools.cache  # Many equations are in branches that are never taken.
    def compiled() -> Any:
        def bind(*args: Any) -> Any:
            results = primitive.bind(*args, **primitive.get_bind_params(dict(params)))
            return results if primitive.multiple_results else [results]

        with jax.default_device(_device()):
            return jax.jit(bind).trace(*(jax.ShapeDtypeStruct(*each) for each in avals)).lower().compile()

    def step(*args: Any) -> Sequence[Any]:
        with _preparing:
            program = compiled()
        return [x if _is_key(x) else np.asarray(x) for x in program(*args)]

    return step


def call_back(callback: Callable[..., Any], *args: Any) -> list[np.ndarray]:
    """Copies both ways, since the interpreter's memory may keep an argument, or be viewed by a result."""
    return [np.array(x) for x in callback(*map(np.array, args))]


def _while(cond_jaxpr: Any, body_jaxpr: Any, cond_nconsts: int, body_nconsts: int) -> Step:
    cond, body, consts = _closed(cond_jaxpr), _closed(body_jaxpr), cond_nconsts + body_nconsts

    def step(*args: Any) -> Sequence[Any]:
        carry = args[consts:]
        while cond(*args[:cond_nconsts], *carry)[0]:
            carry = body(*args[cond_nconsts:consts], *carry)
        return carry

    return step


def _scan(equation: Any) -> Step:
    params = equation.params
    body, length = _closed(params["jaxpr"]), params["length"]
    consts, carried, _ = (len(part) for part in params["ft_in"].unpack())

    def step(*args: Any) -> Sequence[Any]:
        carry, xs = args[consts : consts + carried], args[consts + carried :]
        ys = [np.empty(y.aval.shape, y.aval.dtype) for y in equation.outvars[carried:]]
        for i in range(length)[:: -1 if params["reverse"] else 1]:
            results = body(*args[:consts], *carry, *(x[i] for x in xs))
            carry = results[:carried]
            for y, result in zip(ys, results[carried:], strict=True):
                y[i] = result
        return [*carry, *ys]

    return step


def _step(equation: Any) -> Step:
    name, params = equation.primitive.name, equation.params
    avals = [x.aval for x in (*equation.invars, *equation.outvars)]
    match name:
        case "io_callback":
            return functools.partial(call_back, params["callback"])
        case "jit":
            return _closed(params["jaxpr"])
        case "cond":
            branches = [_closed(branch) for branch in params["branches"]]
            return lambda which, *args: branches[which](*args)
        case "while":
            return _while(**params)
        case "scan":
            return _scan(equation)
    has_keys = any(map(_is_key, avals))
    if name in _MOVES and not has_keys:
        move = functools.partial(_MOVES[name], **params)
        return lambda *args: [move(*args)]
    if not has_keys and all(aval.dtype.kind in "biu" for aval in avals):
        if name == "convert_element_type":
            return lambda x: [x.astype(avals[-1].dtype)]
        if name in _ON_INTEGERS and avals[-1].dtype in (bool, avals[0].dtype):
            return lambda *args: [_ON_INTEGERS[name](*args)]
    operands = tuple((x.aval.shape, x.aval.dtype) for x in equation.invars)
    on_xla = _on_xla(equation.primitive, tuple(params.items()), operands, jax.enable_x64.value)
    if name in ("div", "rem") and avals[-1].dtype.kind in "iu" and not avals[-1].shape:
        operation = np.floor_divide if name == "div" else np.remainder  # as XLA's, on positive numbers
        return lambda x, y: [operation(x, y)] if x >= 0 and y > 0 else on_xla(x, y)
    return on_xla


def _closed(jaxpr: Any) -> Step:
    return functools.partial(_open(jaxpr.jaxpr), *map(np.asarray, jaxpr.consts))


def _open(jaxpr: core.Jaxpr) -> Step:
    """The program as a function of its constants and arguments. Each value has a slot in a list."""
    if jaxpr in _prepared:
        return _prepared[jaxpr]
    slots = {var: slot for slot, var in enumerate([*jaxpr.constvars, *jaxpr.invars])}
    count, rest = len(slots), []

    def slot(atom: Any) -> int:
        if isinstance(atom, core.Literal):
            rest.append(np.asarray(atom.val, atom.aval.dtype))  # pyright: ignore[reportAttributeAccessIssue]
            return count + len(rest) - 1
        if atom not in slots:
            slots[atom] = count + len(rest)
            rest.append(None)
        return slots[atom]

    steps = [(_step(each), [*map(slot, each.invars)], [*map(slot, each.outvars)]) for each in jaxpr.eqns]
    outputs = [*map(slot, jaxpr.outvars)]

    def program(*args: Any) -> Sequence[Any]:
        values = [*args, *rest]
        for step, operands, results in steps:
            for i, value in zip(results, step(*[values[i] for i in operands]), strict=True):
                values[i] = value
        return [values[i] for i in outputs]

    _prepared[jaxpr] = program
    return program


def run(jaxpr: Any, consts: Sequence[Any], *args: Any) -> Sequence[Any]:
    """`jax.core.eval_jaxpr`, on NumPy arrays."""
    with _preparing:
        program = _open(jaxpr.jaxpr)
    return program(*map(np.asarray, (*consts, *args)))
