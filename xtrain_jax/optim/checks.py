"""Checks of the optimizer's arguments."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from xtrain_jax.dispatch.checks import FLOATS


def _show(x: Any) -> str:
    return f"{x.dtype}{list(x.shape)}" if isinstance(x, jax.Array | np.ndarray) else repr(x)


def scalar(name: str, value: Any, *, low: float = -math.inf, below: float | None = None) -> None:
    """Refuses all but a real scalar. The bounds are checked where that needs nothing from a device."""
    numeric = isinstance(value, int | float | np.generic | np.ndarray | jax.Array)
    if not numeric or np.shape(value) or jnp.iscomplexobj(value):
        raise TypeError(f"{name} must be one real number, a Python float or a 0-d array; got {_show(value)}.")
    if isinstance(value, jax.Array):
        return
    if float(value) < low or (below is not None and float(value) >= below):
        bounds = f"at least {low}" + ("" if below is None else f" and below {below}")
        raise ValueError(f"{name} must be {bounds}; got {value}.")


def real(name: str, x: Any, *, trained: bool = False) -> None:
    """Refuses all but a real float array, which must have 16 bits or more if it is to be `trained`."""
    if isinstance(x, jax.Array) and (x.dtype in FLOATS if trained else jnp.issubdtype(x.dtype, jnp.floating)):
        return
    kind = "bfloat16, float16, float32 or float64" if trained else "a real float array"
    raise TypeError(f"{name} must be {kind}; got {_show(x)}. Cast it, or leave it out with None.")
