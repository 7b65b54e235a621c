"""What ops and optimizers ask of their arguments, and of the GPU."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.typing import DTypeLike

from pallas_kernels.formulas.dtypes import accumulation_dtype
from pallas_kernels.target import Target
from xtrain_jax.dispatch.op import Arrays

FLOATS = tuple(map(jnp.dtype, ("bfloat16", "float16", "float32", "float64")))


def float_dtype(op: str, dtype: DTypeLike | None = None, /, **arrays: jax.Array | None) -> jnp.dtype:
    """`dtype`, or by default what `arrays` promote to. Raises unless both are among `FLOATS`."""
    given = {name: x for name, x in arrays.items() if x is not None}
    promoted = jnp.result_type(*given.values())
    if promoted not in FLOATS:
        got = ", ".join(f"{name} of {x.dtype}" for name, x in given.items())
        raise TypeError(f"{op} takes bfloat16, float16, float32 or float64; got {got}. Cast with astype.")
    if dtype is not None and jnp.dtype(dtype) not in FLOATS:
        raise TypeError(f"{op}: dtype must be bfloat16, float16, float32 or float64; got {jnp.dtype(dtype)}.")
    return jnp.dtype(promoted if dtype is None else jax.dtypes.canonicalize_dtype(dtype))


def wide_dtype(op: str, /, **arrays: jax.Array | None) -> jnp.dtype:
    """The dtype in which `arrays` are summed. They may mix dtypes even under strict promotion."""
    with jax.numpy_dtype_promotion("standard"):
        return accumulation_dtype(float_dtype(op, **arrays))


def constant(name: str, value: float | jax.Array, way_out: str = "Pass a Python float.") -> float:
    """An option that is compiled into the kernel, as a Python float."""
    if isinstance(value, Tracer):
        raise TypeError(f"{name} must be a constant; got a traced {value.dtype}. {way_out}")
    return float(value)


def as_floats(*arrays: jax.Array | None) -> Arrays:
    """The arrays that are not None. Integer and weakly typed ones take the dtype that all promote to."""
    given = [x for x in arrays if x is not None]
    dtype = jnp.result_type(*given)
    return tuple(x if x.dtype in FLOATS and not jax.typeof(x).weak_type else x.astype(dtype) for x in given)


def as_matrix(x: jax.Array) -> jax.Array:
    """`x` with its leading axes merged into one."""
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def check_shapes(op: str, reason: str, **arguments: tuple[Any, tuple[int, ...]]) -> None:
    """Each argument is an array, or None, and the shape that it must have."""
    for name, (x, shape) in arguments.items():
        if x is not None and x.shape != shape:
            raise ValueError(f"{op}: {name} must have shape {shape}, as {reason}; got {x.shape}.")


def check_integers(op: str, name: str, x: jax.Array) -> None:
    if not jnp.issubdtype(x.dtype, jnp.integer):
        raise TypeError(f"{op}: {name} must be integers; got {x.dtype}. Cast with astype(jnp.int32).")


def broadcasts_to(shape: tuple[int, ...], whole: tuple[int, ...]) -> bool:
    sizes = zip(reversed(shape), reversed(whole), strict=False)
    return len(shape) <= len(whole) and all(given in (1, size) for given, size in sizes)


def _show(x: Any) -> str:
    return f"{x.dtype}{list(x.shape)}" if isinstance(x, jax.Array | np.ndarray) else repr(x)


def check_scalar(name: str, value: Any, *, low: float = -math.inf, below: float | None = None) -> None:
    """Refuses all but a real scalar. The bounds are checked where that needs nothing from a device."""
    numeric = isinstance(value, int | float | np.generic | np.ndarray | jax.Array)
    if not numeric or np.shape(value) or jnp.iscomplexobj(value):
        raise TypeError(f"{name} must be one real number, a Python float or a 0-d array; got {_show(value)}.")
    if isinstance(value, jax.Array):
        return
    if float(value) < low or (below is not None and float(value) >= below):
        bounds = f"at least {low}" + ("" if below is None else f" and below {below}")
        raise ValueError(f"{name} must be {bounds}; got {value}.")


def check_real(name: str, x: Any, *, trained: bool = False) -> None:
    """Refuses all but a real float array, which must have 16 bits or more if it is to be `trained`."""
    if isinstance(x, jax.Array) and (x.dtype in FLOATS if trained else jnp.issubdtype(x.dtype, jnp.floating)):
        return
    kind = "bfloat16, float16, float32 or float64" if trained else "a real float array"
    raise TypeError(f"{name} must be {kind}; got {_show(x)}. Cast it, or leave it out with None.")


def too_old(target: Target) -> str | None:
    """Why `target` cannot run a memory-bound kernel, or None if it can."""
    return None if target.capability >= (8, 0) else f"it needs sm_80 or later, and this GPU is {target}"


def not_hopper(target: Target) -> str | None:
    """Why `target` cannot run a kernel that uses the tensor cores, or None if it can."""
    return None if target.is_hopper else f"it needs Hopper (sm_90), and this GPU is {target}"
