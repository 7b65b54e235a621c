"""Checks of the optimizer's arguments."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.leaves import FLOATS


def scalar(name: str, value: Any, *, low: float = -math.inf, below: float | None = None) -> None:
    """Refuses all but a real scalar. The bounds are checked where that needs nothing from a device."""
    numeric = isinstance(value, int | float | np.generic | np.ndarray | jax.Array)
    if not numeric or np.shape(value) or jnp.iscomplexobj(value):
        got = f"{value.dtype}{list(value.shape)}" if hasattr(value, "shape") else repr(value)
        raise TypeError(f"{name} must be one real number, as a Python float or an array of shape (); got {got}.")
    if not isinstance(value, jax.Array) and not (low <= value and (below is None or value < below)):
        bounds = f"at least {low}" + ("" if below is None else f" and below {below}")
        raise ValueError(f"{name} must be {bounds}; got {value}.")


def real(name: str, x: jax.Array) -> jax.Array:
    """`x`, which must have a real float dtype."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(
            f"{name} must be a real float array; got {x.dtype}{list(x.shape)}. "
            "Cast it, or put None in its place to leave it out."
        )
    return x


def parameter(name: str, x: jax.Array) -> None:
    """Refuses a dtype that AdamW cannot train."""
    if x.dtype not in FLOATS:
        raise TypeError(
            f"{name} must be bfloat16, float16, float32 or float64; got {x.dtype}{list(x.shape)}. "
            "Cast it, or put None in its place to leave it out."
        )
