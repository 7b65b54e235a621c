"""`x.at[rows].add(values)` in plain JAX, but repeatable, summed in at least float32 and rounded once.

XLA's own scatter rounds to `x`'s dtype after every addition. On a CPU it adds in order, and on a GPU in
whatever order its atomics land. Here `rows` is 1-D and `values` has one row for each.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.primitives.indexed import normalize_indices
from xtrain_jax.dispatch.routing import spans_auto_mesh
from xtrain_jax.dispatch.sharding import mesh_of


def add_rows(x: jax.Array, rows: jax.Array, values: jax.Array) -> jax.Array:
    """The form that suits the platform. With `x` donated, each of them works in place on one device."""
    with jax.numpy_dtype_promotion("standard"):
        values = values.astype(jnp.result_type(x, values, jnp.float32))
    if spans_auto_mesh((x, rows, values)):
        return lax.platform_dependent(x, rows, values, cpu=_add_upcast, default=add_by_device)
    serial = _add_upcast if x.dtype == values.dtype else _add_at_first_occurrence
    return lax.platform_dependent(x, rows, values, cpu=serial, default=add_sorted)


def _add_upcast(x: jax.Array, rows: jax.Array, values: jax.Array) -> jax.Array:
    return x.astype(values.dtype).at[rows].add(values).astype(x.dtype)


def _add_at_first_occurrence(x: jax.Array, rows: jax.Array, values: jax.Array) -> jax.Array:
    """Upcasts only the rows that change. Each is summed at the first position that names it."""
    count = len(rows)
    first = jnp.full(len(x), count).at[rows].min(jnp.arange(count))
    slots = first.at[rows].get(mode="fill", fill_value=count)
    sums = x[rows].astype(values.dtype).at[slots].add(values)
    return x.at[rows].set(sums[slots].astype(x.dtype))


def add_sorted(x: jax.Array, rows: jax.Array, values: jax.Array) -> jax.Array:
    """Sorts by row and sums the duplicates by a segmented scan, so that no two writes go to one place."""
    keys, order = lax.sort_key_val(normalize_indices(rows, len(x)), lax.iota(rows.dtype, len(rows)))

    def combine(left: tuple[jax.Array, ...], right: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        same = lax.expand_dims(left[0] == right[0], range(1, x.ndim))
        return right[0], jnp.where(same, left[1] + right[1], right[1])

    _, sums = lax.associative_scan(combine, (keys, values[order]))
    ends = jnp.where(keys != jnp.append(keys[1:], len(x)), keys, len(x))
    return x.at[ends].set((x[keys].astype(sums.dtype) + sums).astype(x.dtype), unique_indices=True)


def add_by_device(x: jax.Array, rows: jax.Array, values: jax.Array) -> jax.Array:
    """For a mesh with Auto axes, over which XLA would gather all the values to sort them.

    How the arguments are split cannot be seen there, so each device takes an equal share of the values.
    """
    mesh = mesh_of((x, rows, values))
    axes = tuple(axis for axis in mesh.auto_axes if mesh.shape[axis] > 1)
    spare = -len(rows) % math.prod(mesh.shape[axis] for axis in axes)
    rows = jnp.pad(rows, (0, spare), constant_values=len(x))
    values = jnp.pad(values, [(0, spare)] + [(0, 0)] * (values.ndim - 1))

    @jax.shard_map(mesh=mesh, in_specs=jax.P(axes), out_specs=jax.P(), axis_names=set(axes))
    def sum_shares(rows: jax.Array, values: jax.Array) -> jax.Array:
        return lax.psum(add_sorted(jnp.zeros(x.shape, values.dtype), rows, values), axes)

    return (x.astype(values.dtype) + sum_shares(rows, values)).astype(x.dtype)
