"""`embed` reads rows of a table and `rows_add` adds to them. Each is the other's gradient."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.hijax import ShapedArray
from jaxtyping import Array, ArrayLike, Float, Integer

from pallas_kernels.primitives.indexed import normalize_indices
from pallas_kernels.scatter import rows as kernels
from pallas_kernels.target import Target
from xtrain_jax.dispatch import routing
from xtrain_jax.dispatch.checks import FLOATS, broadcasts_to, check_integers, float_dtype, too_old
from xtrain_jax.dispatch.op import Args, Arrays, Op, ShardingRule
from xtrain_jax.dispatch.primitive import apply
from xtrain_jax.dispatch.rowwise import broadcast_unmapped
from xtrain_jax.dispatch.sharding import on_shards, spec_of
from xtrain_jax.ops.embedding import reference, sharded
from xtrain_jax.ops.embedding.sharded import axis_names

MAX_ROWS = 2**30  # The kernels count rows in 32 bits. Their offsets have 64.
_LARGE_TABLE = 2**20  # elements, below which XLA's own zero fill costs only its launch


class _Indexed(Op):
    """An op whose first two arguments are a table and indices into it, in either order."""

    own_backward = True

    def unsupported_reason(self, target: Target, *avals: ShapedArray) -> str | None:
        counts = (a.shape[0] if a.dtype in FLOATS else a.size for a in avals[:2])
        return "it takes at most 2^30 rows" if max(counts) > MAX_ROWS else too_old(target)


def _on_batch(function: Callable[..., Arrays], args: Arrays, mapped: Sequence[bool], out_ndim: int) -> Arrays:
    """`function` of each device's part of a batch. Unmapped arguments are broadcast."""
    args = broadcast_unmapped(args, mapped)
    *inputs, output = (("batch", *[None] * (n - 1)) for n in (*(x.ndim for x in args), out_ndim))
    return on_shards(function, lambda: ShardingRule(inputs, [output]), args)


def _concatenate_tables(tables: jax.Array, ids: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A batch of tables as one long table, and each one's `ids` as rows of that."""
    batch, size, *row = tables.shape
    table = tables.reshape(batch * size, *row)
    rows = normalize_indices(_as_index("vmap", "ids", ids, len(table)), size)
    starts = size * lax.broadcasted_iota(rows.dtype, rows.shape, 0)
    return table, jnp.where(rows < size, starts + rows, len(table))


@dataclasses.dataclass(frozen=True)
class Embed(_Indexed):
    """`ids` come first so that they are not gathered if they and the table are split over one mesh axis."""

    name = "embed"
    nan_outside: bool

    @property
    def fill(self) -> float:
        return math.nan if self.nan_outside else 0.0

    def reference(self, ids: jax.Array, table: jax.Array) -> Arrays:
        if not len(table):
            return (jnp.full_like(table, self.fill, shape=ids.shape + table.shape[1:]),)
        return (table.at[ids].get(mode="fill", fill_value=self.fill),)

    def kernel(self, ids: jax.Array, table: jax.Array) -> Arrays:
        return (kernels.embed(table.reshape(len(table), -1), ids.ravel(), self.fill),)

    def sharding_rule(self, ids: ShapedArray, table: ShapedArray) -> ShardingRule:
        lead, row = axis_names(table, ids)
        return ShardingRule([lead, (None, *row)], [(*lead, *row)])

    def bwd(self, args: Args, residuals: Args, cotangents: Args, wanted: Sequence[bool]) -> Sequence[Any]:
        ids, table = args
        return None, *apply(RowsAdd(into_zeros=True), jnp.zeros_like(table), ids, *cotangents)

    def batch(self, args: Args, mapped: Sequence[bool]) -> Arrays:
        def look_up(ids: jax.Array, tables: jax.Array) -> Arrays:
            table, ids = _concatenate_tables(tables, ids)
            return apply(self, ids, table)

        if not mapped[1]:
            return apply(self, *args)
        ids, tables = args
        return _on_batch(look_up, args, mapped, ids.ndim - mapped[0] + tables.ndim - 1)


class _EmbedPassing(Embed):
    """Also gives the table itself, to whose cotangent the backward pass adds in place."""

    def reference(self, ids: jax.Array, table: jax.Array) -> Arrays:
        return *super().reference(ids, table), table

    def kernel(self, ids: jax.Array, table: jax.Array) -> Arrays:
        return *super().kernel(ids, table), table

    def sharding_rule(self, ids: ShapedArray, table: ShapedArray) -> ShardingRule:
        inputs, outputs = super().sharding_rule(ids, table)
        return ShardingRule(inputs, [*outputs, inputs[1]])

    def bwd(self, args: Args, residuals: Args, cotangents: Args, wanted: Sequence[bool]) -> Sequence[Any]:
        return None, *apply(RowsAdd(), cotangents[1], args[0], cotangents[0])

    def batch(self, args: Args, mapped: Sequence[bool]) -> Arrays:
        return *Embed(self.nan_outside).batch(args, mapped), broadcast_unmapped(args, mapped)[1]


class _SerialEmbed(Embed):
    """For a table of 32 bits or more on a CPU, where JAX's own gradient adds in order, just as ours does.

    That spares an eager `jax.grad` the expansion of a `Call` on every pass.
    """

    own_backward = False


@dataclasses.dataclass(frozen=True)
class RowsAdd(_Indexed):
    """`into_zeros` promises that `x` is zeros, so that the kernel may make its own."""

    name = "rows_add"
    into_zeros: bool = False

    def reference(self, x: jax.Array, rows: jax.Array, values: jax.Array) -> Arrays:
        if not x.size or not rows.size:
            return (x,)
        return (reference.add_rows(x, rows.ravel(), values.reshape(rows.size, *x.shape[1:])),)

    def kernel(self, x: jax.Array, rows: jax.Array, values: jax.Array) -> Arrays:
        flat, rows = x.reshape(len(x), -1), rows.ravel()
        if self.into_zeros and x.size >= _LARGE_TABLE:
            flat, rows = kernels.zeros((len(x), flat.shape[1]), x.dtype, rows)
        return (kernels.rows_add(flat, rows, values.reshape(rows.size, -1)),)

    def sharding_rule(self, x: ShapedArray, rows: ShapedArray, values: ShapedArray) -> ShardingRule:
        whole, (_, row) = (None,) * rows.ndim, axis_names(x, rows)
        return ShardingRule([(None, *row), whole, (*whole, *row)], [(None, *row)])

    def bwd(self, args: Args, residuals: Args, cotangents: Args, wanted: Sequence[bool]) -> Sequence[Any]:
        (_, rows, values), (dx,) = args, cotangents
        if not wanted[2]:
            return dx, None, None
        return dx, None, apply(Embed(nan_outside=False), rows, dx)[0].astype(values.dtype)

    def batch(self, args: Args, mapped: Sequence[bool]) -> Arrays:
        def add(xs: jax.Array, rows: jax.Array, values: jax.Array) -> Arrays:
            return (apply(self, *_concatenate_tables(xs, rows), values)[0].reshape(xs.shape),)

        return _on_batch(add, args, mapped, args[0].ndim + (not mapped[0]))


def _look_up(table: jax.Array, ids: jax.Array) -> jax.Array:
    if sharded.stays_split(table, ids):
        return sharded.embed(functools.partial(apply, Embed(nan_outside=False)), table, ids)
    kind = _SerialEmbed if routing.on_cpu() and table.dtype.itemsize >= 4 else Embed
    return apply(kind(nan_outside=True), ids, table)[0]


_look_up_with_float32_gradient = jax.custom_jvp(_look_up)


@_look_up_with_float32_gradient.defjvp
def _differentiate_in_float32(primals: Arrays, tangents: Arrays) -> tuple[jax.Array, jax.Array]:
    """Keeps each device's part of a 16-bit table's gradient in float32 until the parts have been summed."""
    table, ids = primals

    def upcast(table: jax.Array) -> jax.Array:
        return _look_up(table.astype(jnp.float32), ids).astype(table.dtype)

    return _look_up(table, ids), jax.jvp(upcast, (table,), tangents[:1])[1]


def _check_table(op: str, name: str, table: jax.Array) -> None:
    float_dtype(op, **{name: table})
    if table.ndim == 0:
        raise ValueError(
            f"{op}: {name} must have an axis of rows; got a scalar. Give it one with {name}[None]."
        )


def _as_index(op: str, name: str, ids: jax.Array, size: int) -> jax.Array:
    """`ids` in the narrowest dtype that counts `size` rows, with no id wrapped into range by the cast."""
    check_integers(op, name, ids)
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
    ids_axes, table_axes = (jax.typeof(x).manual_axis_type.varying for x in (ids, table))
    if table.dtype.itemsize < 4 and (any(spec_of(ids)) or ids_axes - table_axes):
        return _look_up_with_float32_gradient(table, ids)
    return _look_up(table, ids)


def tied_embed(table: jax.Array, ids: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`embed`; and `table` again, for a head that is tied to it.

    The rows' gradient is then added to the head's in place, where otherwise it takes a table of its own and
    a pass for the sum. It is for one device.
    """
    rows, table = apply(_EmbedPassing(nan_outside=True), _as_index("embed", "ids", ids, len(table)), table)
    return rows, table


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
    if not broadcasts_to(values.shape, shape):
        raise ValueError(
            f"rows_add: values must broadcast to rows.shape + x.shape[1:], which is {shape}; "
            f"got {values.shape}. Give one row of values for each entry of rows."
        )
    values = jnp.broadcast_to(values, shape)
    if len(x) and any((spec_of(x)[0], *spec_of(rows), *spec_of(values)[: rows.ndim])):
        return sharded.rows_add(functools.partial(apply, RowsAdd()), x, rows, values)
    return apply(RowsAdd(), x, rows, values)[0]
