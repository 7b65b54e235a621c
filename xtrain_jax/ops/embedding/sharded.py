"""`embed` and `rows_add` where Explicit mesh axes split the table's rows or the indices.

A `ShardingRule` alone cannot say this, since each device must know which of the rows it holds.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.hijax import ShapedArray

from pallas_kernels.primitives.indexed import normalize_indices
from xtrain_jax.dispatch.op import Arrays, Axes, ShardingRule
from xtrain_jax.dispatch.sharding import indices_along, mesh_of, on_shards, spec_of


def axis_names(table: jax.Array | ShapedArray, ids: jax.Array | ShapedArray) -> tuple[Axes, Axes]:
    """Names for the axes of `ids`, and for those of one row."""
    return tuple(f"id{i}" for i in range(ids.ndim)), tuple(f"column{i}" for i in range(1, table.ndim))


def _place(x: jax.Array, mesh: jax.sharding.AbstractMesh, entries: tuple[Any, ...]) -> jax.Array:
    return jax.reshard(x, jax.NamedSharding(mesh, jax.P(*entries)))


def _without_axes(entries: Sequence[Any], taken: Any) -> tuple[Any, ...]:
    """The `entries` of a spec, less those that use a mesh axis in `taken`."""
    axes = set(jax.tree.leaves(taken))
    return tuple(entry if axes.isdisjoint(jax.tree.leaves(entry)) else None for entry in entries)


def _in_shard(rows: jax.Array, held: jax.Array) -> jax.Array:
    """Resolved `rows` as rows of the shard that has those numbered `held`. The others are out of range."""
    return jnp.where(rows < held[0], len(held), rows - held[0])


def stays_split(table: jax.Array, ids: jax.Array) -> bool:
    """Whether the table's rows stay sharded. If the ids share their axis, the fewer are gathered."""
    split = spec_of(table)[:1]
    return bool(
        len(table) and any(split) and (ids.size < len(table) or any(_without_axes(split, spec_of(ids))))
    )


def embed(on_one_device: Callable[..., Arrays], table: jax.Array, ids: jax.Array) -> jax.Array:
    """Each device looks up the rows that it holds, with zeros for the others, and the results are summed."""
    mesh, (lead, row) = mesh_of((table, ids)), axis_names(table, ids)
    rule = ShardingRule([lead, ("table", *row), ("table",)], [(*lead, *row)])

    def look_up(rows: jax.Array, shard: jax.Array, held: jax.Array) -> Arrays:
        return on_one_device(_in_shard(rows, held), shard)

    rows, (table_split, *row_spec) = normalize_indices(ids, len(table)), spec_of(table)
    placed = _place(rows, mesh, _without_axes(spec_of(ids), table_split))
    (found,) = on_shards(look_up, lambda: rule, (placed, table, indices_along(table, 0, rows.dtype)))
    found = _place(found, mesh, spec_of(ids) + _without_axes(row_spec, spec_of(ids)))
    return jnp.where(lax.expand_dims(rows < len(table), range(ids.ndim, found.ndim)), found, jnp.nan)


def rows_add(
    on_one_device: Callable[..., Arrays], x: jax.Array, rows: jax.Array, values: jax.Array
) -> jax.Array:
    """Each device adds the values that it holds to the rows that it holds.

    Sharded values need an all-reduce, so they are summed into zeros of float32 or more, and `x` comes last.
    """
    mesh, (lead, row) = mesh_of((x, rows, values)), axis_names(x, rows)
    rule = ShardingRule([("table", *row), ("table",), lead, (*lead, *row)], [("table", *row)])
    split = _without_axes(spec_of(rows) if any(spec_of(rows)) else spec_of(values)[: rows.ndim], spec_of(x))
    rows = _place(normalize_indices(rows, len(x)), mesh, split)
    x, values = _place(x, mesh, spec_of(x)), _place(values, mesh, split + spec_of(x)[1:])

    def add(shard: jax.Array, held: jax.Array, rows: jax.Array, values: jax.Array) -> Arrays:
        return on_one_device(shard, _in_shard(rows, held), values)

    start = jnp.zeros_like(x, jnp.result_type(x, values, jnp.float32)) if any(split) else x
    (total,) = on_shards(add, lambda: rule, (start, indices_along(x, 0, rows.dtype), rows, values))
    return (x + total).astype(x.dtype) if any(split) else total
