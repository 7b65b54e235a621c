"""The mesh axes over which a value varies inside `shard_map`."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import lax


def varying(x: Any) -> frozenset[str]:
    return jax.typeof(x).manual_axis_type.varying


def vary(x: Any, axes: frozenset[str]) -> Any:
    missing = tuple(sorted(axes - varying(x)))
    return lax.pcast(x, missing, to="varying") if missing else x


def vary_alike(args: Sequence[Any]) -> tuple[Any, ...]:
    """Casts all arguments to vary over the same axes, as JAX's primitives need.

    The cast transposes to a `psum`, which is what sums a replicated weight's gradient, once.
    """
    everywhere = frozenset().union(*map(varying, args))
    return tuple(vary(x, everywhere) for x in args)
