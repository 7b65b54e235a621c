"""`embed` reads rows of a table and `rows_add` adds to them. Each is the other's gradient."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.hijax import ShapedArray
from jaxtyping import Array, ArrayLike, Float, Integer

from pallas_kernels.rows_add import add as add_kernel
from pallas_kernels.rows_add import embed as embed_kernel
from pallas_kernels.rows_add.indexed import resolve
from pallas_kernels.target import Target
from xtrain_jax.ops import ordered_scatter
from xtrain_jax.ops.op import Apply, Arrays, Axes, Signature
from xtrain_jax.ops.rowwise import FLOATS, RowOp, float_dtype
from xtrain_jax.ops.rules import apply
from xtrain_jax.ops.sharding import on_shards

MOST_ROWS = 2**30  # The kernels count rows in 32 bits. Their offsets have 64.


class _Indexed(RowOp):
    """An op whose first two arguments are a table and indices into it, in either order."""

    own_backward = True

    def obstacle(self, target: Target, *avals: ShapedArray) -> str | None:
        counts = (a.shape[0] if a.dtype in FLOATS else a.size for a in avals[:2])
        return "it takes at most 2^30 rows" if max(counts) > MOST_ROWS else super().obstacle(target, *avals)


def _names(table: jax.Array | ShapedArray, ids: jax.Array | ShapedArray) -> tuple[Axes, Axes]:
    """Names for the axes of `ids`, and for those of one row."""
    return tuple(f"id{i}" for i in range(ids.ndim)), tuple(f"column{i}" for i in range(1, table.ndim))


def _on_batch(function: Callable[..., Arrays], args: Arrays, mapped: Sequence[bool], rank: int) -> Arrays:
    """`function` of each device's part of a batch, which every argument is given. Its result has `rank`."""
    size = len(args[list(mapped).index(True)])
    args = tuple(x if m else lax.broadcast(x, (size,)) for x, m in zip(args, mapped, strict=True))
    *inputs, output = (("batch", *[None] * (n - 1)) for n in (*(x.ndim for x in args), rank))
    return on_shards(function, lambda: Signature(inputs, [output]), args)


def _end_to_end(tables: jax.Array, ids: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A batch of tables as one long table, and each one's `ids` as rows of that."""
    batch, size, *row = tables.shape
    table = tables.reshape(batch * size, *row)
    rows = resolve(_as_index("vmap", "ids", ids, len(table)), size)
    return table, jnp.where(
        rows < size, rows + size * lax.broadcasted_iota(rows.dtype, rows.shape, 0), len(table)
    )


@dataclasses.dataclass(frozen=True)
class Embed(_Indexed):
    """`ids` come first so that, where they and the table are split over one mesh axis, they stay put."""

    name = "embed"
    nan_outside: bool

    @property
    def fill(self) -> float:
        return math.nan if self.nan_outside else 0.0

    def plain(self, ids: jax.Array, table: jax.Array) -> Arrays:
        if not len(table):
            return (jnp.full_like(table, self.fill, shape=ids.shape + table.shape[1:]),)
        return (table.at[ids].get(mode="fill", fill_value=self.fill),)

    def kernel(self, ids: jax.Array, table: jax.Array) -> Arrays:
        if not table.size or not ids.size:
            return self.plain(ids, table)
        rows = embed_kernel.embed(table.reshape(len(table), -1), ids.ravel(), self.fill)
        return (rows.reshape(ids.shape + table.shape[1:]),)

    def signature(self, ids: ShapedArray, table: ShapedArray) -> Signature:
        lead, row = _names(table, ids)
        return Signature([lead, (None, *row)], [(*lead, *row)])

    def backward(
        self, apply: Apply, args: Arrays, outputs: Arrays, cotangents: Arrays, wanted: Sequence[bool]
    ) -> Sequence[jax.Array | None]:
        ids, table = args
        return None, *apply(RowsAdd(), jnp.zeros_like(table), ids, *cotangents)

    def fold(self, apply: Apply, args: Arrays, mapped: Sequence[bool]) -> Arrays:
        def look_up(ids: jax.Array, tables: jax.Array) -> Arrays:
            table, ids = _end_to_end(tables, ids)
            return apply(self, ids, table)

        if not mapped[1]:
            return apply(self, *args)
        ids, tables = args
        return _on_batch(look_up, args, mapped, ids.ndim - mapped[0] + tables.ndim - 1)


@dataclasses.dataclass(frozen=True)
class RowsAdd(_Indexed):
    name = "rows_add"

    def plain(self, x: jax.Array, rows: jax.Array, values: jax.Array) -> Arrays:
        if not x.size or not rows.size:
            return (x,)
        return (ordered_scatter.add_rows(x, rows.ravel(), values.reshape(rows.size, *x.shape[1:])),)

    def kernel(self, x: jax.Array, rows: jax.Array, values: jax.Array) -> Arrays:
        if not x.size or not rows.size:
            return (x,)
        flat = add_kernel.rows_add(x.reshape(len(x), -1), rows.ravel(), values.reshape(rows.size, -1))
        return (flat.reshape(x.shape),)

    def signature(self, x: ShapedArray, rows: ShapedArray, values: ShapedArray) -> Signature:
        whole, (_, row) = (None,) * rows.ndim, _names(x, rows)
        return Signature([(None, *row), whole, (*whole, *row)], [(None, *row)])

    def backward(
        self, apply: Apply, args: Arrays, outputs: Arrays, cotangents: Arrays, wanted: Sequence[bool]
    ) -> Sequence[jax.Array | None]:
        (_, rows, values), (dx,) = args, cotangents
        return (
            dx,
            None,
            apply(Embed(nan_outside=False), rows, dx)[0].astype(values.dtype) if wanted[2] else None,
        )

    def fold(self, apply: Apply, args: Arrays, mapped: Sequence[bool]) -> Arrays:
        def add(xs: jax.Array, rows: jax.Array, values: jax.Array) -> Arrays:
            return (apply(self, *_end_to_end(xs, rows), values)[0].reshape(xs.shape),)

        return _on_batch(add, args, mapped, args[0].ndim + (not mapped[0]))


def _spec(x: jax.Array) -> tuple:
    return tuple(jax.typeof(x).sharding.spec)


def _apart(split: Any, array: jax.Array) -> Any:
    """The mesh axes in `split`, an entry of a spec, or None if `array` is split over one of them."""
    return split if set(jax.tree.leaves(split)).isdisjoint(jax.tree.leaves(_spec(array))) else None


def _row_numbers(table: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """Split like `table`, so that on each device it tells which rows are there."""
    sharding = jax.typeof(table).sharding.update(spec=jax.P(_spec(table)[0]))
    return lax.broadcasted_iota(dtype, table.shape[:1], 0, out_sharding=sharding)


def _in_shard(rows: jax.Array, held: jax.Array) -> jax.Array:
    """Resolved `rows` as rows of the shard that has those numbered `held`. The others are out of range."""
    return jnp.where(rows < held[0], len(held), rows - held[0])


def _embed_from_shards(table: jax.Array, ids: jax.Array) -> jax.Array:
    """Each device looks up the rows that it holds, and the results are summed."""
    lead, row = _names(table, ids)
    signature = Signature([lead, ("table", *row), ("table",)], [(*lead, *row)])
    rows = resolve(ids, len(table))

    def look_up(rows: jax.Array, shard: jax.Array, held: jax.Array) -> Arrays:
        return apply(Embed(nan_outside=False), _in_shard(rows, held), shard)

    (found,) = on_shards(look_up, lambda: signature, (rows, table, _row_numbers(table, rows.dtype)))
    return jnp.where(lax.expand_dims(rows < len(table), range(ids.ndim, found.ndim)), found, jnp.nan)


def _add_to_shards(x: jax.Array, rows: jax.Array, values: jax.Array) -> jax.Array:
    """Each device adds the values that it holds to the rows that it holds.

    Where the values are split the results are summed, so they start from wide zeros and `x` comes last.
    """
    mesh = next(mesh for a in (x, rows, values) if not (mesh := jax.typeof(a).sharding.mesh).empty)
    split = _spec(rows) if any(_spec(rows)) else _spec(values)[: rows.ndim]
    split = tuple(_apart(axes, x) for axes in split)
    x, rows, values = (
        jax.reshard(a, jax.NamedSharding(mesh, jax.P(*spec)))
        for a, spec in [(x, _spec(x)), (resolve(rows, len(x)), split), (values, split + _spec(x)[1:])]
    )
    lead, row = _names(x, rows)
    signature = Signature([("table", *row), ("table",), lead, (*lead, *row)], [("table", *row)])

    def add(shard: jax.Array, held: jax.Array, rows: jax.Array, values: jax.Array) -> Arrays:
        return apply(RowsAdd(), shard, _in_shard(rows, held), values)

    start = jnp.zeros_like(x, jnp.result_type(x, values, jnp.float32)) if any(split) else x
    (total,) = on_shards(add, lambda: signature, (start, _row_numbers(x, rows.dtype), rows, values))
    return (x + total).astype(x.dtype) if any(split) else total


def _check_table(op: str, name: str, table: jax.Array) -> None:
    float_dtype(op, **{name: table})
    if table.ndim == 0:
        raise ValueError(
            f"{op}: {name} must have an axis of rows; got a scalar. Give it one with {name}[None]."
        )


def _as_index(op: str, name: str, ids: jax.Array, size: int) -> jax.Array:
    """`ids` in the narrowest dtype that counts `size` rows, with no id wrapped into range by the cast."""
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(f"{op}: {name} must be integers; got {ids.dtype}. Cast with astype(jnp.int32).")
    dtype = jnp.dtype(jnp.int32 if size < 2**31 else jnp.int64)
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ValueError(f"{op}: {name} cannot count {size} rows in 32 bits. Turn on jax_enable_x64.")
    given, wanted = jnp.iinfo(ids.dtype), jnp.iinfo(dtype)
    if given.max > wanted.max:
        ids = jnp.clip(ids, *(jnp.array(end, ids.dtype) for end in (max(given.min, wanted.min), wanted.max)))
    return ids.astype(dtype)


@jax.jit
def embed(table: Float[Array, "size ..."], ids: Integer[ArrayLike, "..."]) -> Float[Array, "..."]:
    """`table[ids]`, whose gradient is `rows_add` into zeros: repeatable, and summed in at least float32.

    A negative id counts from the end. An id out of range gives a row of NaN and no gradient, as in
    `jnp.take`, where `table[ids]` would give the nearest row.

    >>> embed(jnp.array([[1.0, 2.0], [3.0, 4.0]]), jnp.array([1, -2, 2])).tolist()
    [[3.0, 4.0], [1.0, 2.0], [nan, nan]]
    """
    _check_table("embed", "table", table)
    ids = _as_index("embed", "ids", jnp.asarray(ids), len(table))
    if len(table) and _apart(_spec(table)[0], ids):
        return _embed_from_shards(table, ids)
    return apply(Embed(nan_outside=True), ids, table)[0]


@jax.jit
def rows_add(
    x: Float[Array, "size ..."], rows: Integer[ArrayLike, "..."], values: ArrayLike
) -> Float[Array, "size ..."]:
    """`x.at[rows].add(values)`, with repeated rows summed in a fixed order, so that the bits repeat.

    Sums run in the widest of float32 and the two dtypes, and are rounded once, to `x`'s. `values`
    broadcasts to `rows.shape + x.shape[1:]`. A negative row counts from the end, and the values of a row
    out of range are dropped. If `x` is donated, only the rows that are named are touched.

    >>> rows_add(jnp.zeros(3), jnp.array([0, 0, -1, 3]), jnp.array([1.0, 2.0, 4.0, 8.0])).tolist()
    [3.0, 0.0, 4.0]
    """
    _check_table("rows_add", "x", x)
    rows, values = _as_index("rows_add", "rows", jnp.asarray(rows), len(x)), jnp.asarray(values)
    if values.dtype not in FLOATS or jax.typeof(values).weak_type:
        values = values.astype(float_dtype("rows_add", x=x, values=values))
    shape = rows.shape + x.shape[1:]
    if values.ndim > len(shape) or any(
        n not in (1, m) for n, m in zip(values.shape[::-1], shape[::-1], strict=False)
    ):
        raise ValueError(
            f"rows_add: values must broadcast to rows.shape + x.shape[1:], which is {shape}; "
            f"got {values.shape}. Give one row of values for each entry of rows."
        )
    values = jnp.broadcast_to(values, shape)
    if len(x) and any((_spec(x)[0], *_spec(rows), *_spec(values)[: rows.ndim])):
        return _add_to_shards(x, rows, values)
    return apply(RowsAdd(), x, rows, values)[0]
