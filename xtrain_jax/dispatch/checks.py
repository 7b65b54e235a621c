"""What ops ask of their arguments' dtypes, and of the GPU."""

import math

import jax
import jax.numpy as jnp
from jax.core import Tracer
from jax.typing import DTypeLike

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


def constant(name: str, value: float | jax.Array, way_out: str) -> float:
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


def too_old(target: Target) -> str | None:
    """Why `target` cannot run a memory-bound kernel, or None if it can."""
    return None if target.capability >= (8, 0) else f"it needs sm_80 or later, and this GPU is {target}"


def not_hopper(target: Target) -> str | None:
    """Why `target` cannot run a kernel that uses the tensor cores, or None if it can."""
    return None if target.is_hopper else f"it needs Hopper (sm_90), and this GPU is {target}"
