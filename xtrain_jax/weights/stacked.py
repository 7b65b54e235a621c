"""Stacks of matrices, one for each group or expert: plain or quantised, whole or split over devices."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from pallas_kernels.formulas import int_packing
from pallas_kernels.gemm.quantized import matmul
from xtrain_jax.dispatch.checks import float_dtype
from xtrain_jax.dispatch.op import Axes
from xtrain_jax.weights.quantized import QuantizedArray

type Stack = jax.Array | QuantizedArray


def is_quantized(w: Any) -> bool:
    return isinstance(w, QuantizedArray)


def floats(w: Stack, dtype: DTypeLike) -> jax.Array:
    """`w` itself, or if it is quantised, its weights in `dtype`."""
    return w.dequantize(dtype) if isinstance(w, QuantizedArray) else w


def is_readable(w: Any) -> bool:
    """Whether kernels can take `w` as it is stored."""
    return not is_quantized(w) or (w.group_size or 0) % matmul.SMALLEST_GROUP == 0


def for_kernels(w: Stack) -> Any:
    if isinstance(w, QuantizedArray):
        return int_packing.PackedInts(w.codes, w.scales.astype(jnp.float32), w.group_size)
    return w


def promoted(op: str, **arrays: Any) -> list[Any]:
    """The arrays in the dtype that they promote to. Quantised ones take no part, and stay as they are."""
    dtype = float_dtype(op, **{name: x for name, x in arrays.items() if not is_quantized(x)})
    return [x if is_quantized(x) else x.astype(dtype) for x in arrays.values()]


def describe(w: Any) -> str:
    return (f"int{w.bits}" if is_quantized(w) else w.dtype.name) + str(list(w.shape))


def axes(w: Stack, rows: Hashable, columns: Hashable) -> list[Axes]:
    """For a `ShardingRule`, the axes of each leaf. A quantised matrix must be whole on its device."""
    if is_quantized(w):
        return [("group", *[None] * (leaf.ndim - 1)) for leaf in jax.tree.leaves(w)]
    return [("group", rows, columns)]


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
