"""Evaluates `Mods` in plain JAX, over `[*batch, heads, queries, keys]` or over spans of its queries."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.attention.mods import KEY, QUERY, Mods
from pallas_kernels.formulas import expressions
from pallas_kernels.formulas.expressions import Expr

_POSITION = jax.ShapeDtypeStruct((), jnp.int32)


def on_grid(output: Expr, known: Mapping[Expr, Any], rank: int, apply: Any = expressions.bind) -> jax.Array:
    """`output` at each point of a grid. The `known` values have its `rank` axes first, and broadcast."""
    used = [x for x in expressions.in_order([output], known.__contains__) if x in known]

    def safely(x: Expr, *args: Any) -> Any:
        # XLA would give ptxas `max(x, -x)`, whose negation it can lose in a second maximum: see `scalar_ops`.
        if x.name == "abs" and x.dtype == jnp.int32:
            return args[0] - 2 * jnp.minimum(args[0], 0)
        return apply(x, *args)

    def over(axis: int, values: Sequence[Any]) -> jax.Array:
        if axis == rank:
            return jnp.asarray(
                expressions.evaluate([output], dict(zip(used, values, strict=True)), safely)[0]
            )
        rest, axes = functools.partial(over, axis + 1), [None if len(x) == 1 else 0 for x in values]
        values = [x[0] if len(x) == 1 else x for x in values]
        return jax.vmap(rest, (axes,))(values) if 0 in axes else rest(values)[None]

    return over(0, [known[x] for x in used])


def positions(size: int, axis: int, rank: int) -> jax.Array:
    return lax.broadcasted_iota(
        jnp.int32, [size if i == axis % rank else 1 for i in range(rank)], axis % rank
    )


def _toeplitz(diagonals: jax.Array, axis: int, rows: int) -> jax.Array:
    """`[1, rows + keys − 1]`, at `axis`, as `[rows, keys]`. It is no gather, whose gradient would scatter."""
    before, count, after = diagonals.shape[:axis], diagonals.shape[axis + 1], diagonals.shape[axis + 2 :]
    padded = jnp.pad(diagonals, [(0, int(i == axis + 1)) for i in range(diagonals.ndim)])
    flat = jnp.broadcast_to(padded, (*before, rows, count + 1, *after)).reshape(*before, -1, *after)
    # Read with rows one element shorter, each starts one diagonal earlier.
    skewed = lax.slice_in_dim(flat, rows - 1, rows - 1 + rows * count, axis=axis)
    skewed = skewed.reshape(*before, rows, count, *after)
    return lax.slice_in_dim(skewed, 0, count - rows + 1, axis=axis + 1)


def inputs(mods: Mods, query: jax.Array, keys: int, operands: Sequence[jax.Array]) -> dict[Expr, jax.Array]:
    """For `on_grid`, all inputs but the score, for the consecutive positions `query`, `[..., rows, 1]`."""
    rank, rows = query.ndim, query.shape[-2]
    known = {expressions.placeholder(QUERY, _POSITION): query}
    known[expressions.placeholder(KEY, _POSITION)] = positions(keys, -1, rank)
    for x, is_diagonal, array in zip(mods.operands, mods.is_diagonal, operands, strict=True):
        if is_diagonal:
            first = array.shape[rank - 1] - keys - query.ravel()[-1]
            array = _toeplitz(
                lax.dynamic_slice_in_dim(array, first, rows + keys - 1, rank - 1), rank - 2, rows
            )
        known[x] = array
    return known


def by_spans(function: Callable[..., Any], args: Any, queries: int, rows: int, axis: int) -> Any:
    """`function(*args)` on `rows` queries at a time, one span after another, which bounds its memory.

    The leaves of `args` are cut along `axis` unless its size is 1, and the results are joined along it.
    """
    if queries <= rows:
        return function(*args)
    (leaves, tree), whole = jax.tree.flatten(args), queries - queries % rows

    def span(parts: Sequence[Any]) -> Any:
        return function(
            *tree.unflatten(x if part is None else part for x, part in zip(leaves, parts, strict=True))
        )

    def cut(start: int, stop: int) -> list[Any]:
        return [lax.slice_in_dim(x, start, stop, axis=axis) if x.shape[axis] > 1 else None for x in leaves]

    def stacked(x: jax.Array) -> jax.Array:
        return jnp.moveaxis(x.reshape(*x.shape[:axis], whole // rows, rows, *x.shape[axis + 1 :]), axis, 0)

    results = lax.map(span, jax.tree.map(stacked, cut(0, whole)))
    results = jax.tree.map(lambda x: lax.collapse(jnp.moveaxis(x, 0, axis), axis, axis + 2), results)
    if whole == queries:
        return results
    return jax.tree.map(lambda *both: jnp.concatenate(both, axis), results, span(cut(whole, queries)))
