"""`embed` reads rows of a table and `rows_add` adds to them. Each is the other's gradient."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Integer

from xtrain_jax.ops.op import Arrays, Op
from xtrain_jax.ops.rules import apply


@dataclasses.dataclass(frozen=True)
class Embed(Op):
    name = "embed"

    def plain(self, table: jax.Array, ids: jax.Array) -> Arrays:
        spec = jax.P(*jax.typeof(ids).sharding.spec, *jax.typeof(table).sharding.spec[1:])
        sharding = jax.typeof(ids).sharding.update(spec=spec) if any(spec) else None
        return (table.at[ids].get(mode="fill", out_sharding=sharding),)


@dataclasses.dataclass(frozen=True)
class RowsAdd(Op):
    name = "rows_add"

    def plain(self, x: jax.Array, rows: jax.Array, values: jax.Array) -> Arrays:
        wide = jnp.result_type(x, values, jnp.float32)
        return (x.astype(wide).at[rows].add(values.astype(wide)).astype(x.dtype),)


def _check(table_name: str, table: jax.Array, index_name: str, index: jax.Array) -> None:
    if table.ndim == 0 or not jnp.issubdtype(table.dtype, jnp.floating):
        raise TypeError(f"{table_name} must be a float array of rows; got {table.dtype}{list(table.shape)}.")
    if not jnp.issubdtype(index.dtype, jnp.integer):
        raise TypeError(f"{index_name} must be integers; got {index.dtype}. Cast it with astype(jnp.int32).")


@jax.jit
def embed(table: Float[Array, "size *row"], ids: Integer[Array, "..."]) -> Float[Array, "..."]:
    """`table[ids]`, with NaN for an id out of range."""
    _check("table", table, "ids", ids)
    return apply(Embed(), table, ids)[0]


@jax.jit
def rows_add(
    x: Float[Array, "size *row"], rows: Integer[Array, "..."], values: Float[Array, "..."]
) -> Float[Array, "size *row"]:
    """`x.at[rows].add(values)`, summed in at least float32."""
    _check("x", x, "rows", rows)
    return apply(RowsAdd(), x, rows, jnp.broadcast_to(values, rows.shape + x.shape[1:]))[0]
