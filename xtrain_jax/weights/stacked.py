"""Stacks of matrices, one for each group or expert: plain or quantised, whole or split over devices."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from xtrain_jax.dispatch.checks import float_dtype
from xtrain_jax.weights.quantized import QuantizedArray, is_quantized

type Stack = jax.Array | QuantizedArray


def promoted(op: str, **arrays: Any) -> list[Any]:
    """The arrays in the dtype that they promote to. Quantised ones take no part, and stay as they are."""
    dtype = float_dtype(op, **{name: x for name, x in arrays.items() if not is_quantized(x)})
    return [x if is_quantized(x) else x.astype(dtype) for x in arrays.values()]


def replicated(x: jax.Array) -> jax.Array:
    sharding = jax.typeof(x).sharding
    return jax.reshard(x, sharding.update(spec=jax.P())) if any(sharding.spec) else x


def numbers(x: Stack) -> jax.Array:
    """The indices of `x`'s first axis, split as that is, so that each device can tell which it holds."""
    aval = jax.typeof(jax.tree.leaves(x)[0])
    sharding = aval.sharding.update(spec=jax.P(aval.sharding.spec.partitions[0]))
    return lax.broadcasted_iota(
        jnp.int32, aval.shape[:1], 0, out_sharding=sharding if any(sharding.spec) else None
    )


def first(numbers: jax.Array) -> jax.Array:
    """The first of a device's `numbers`, or 0 if it has none."""
    return numbers[:1].sum(dtype=jnp.int32)
