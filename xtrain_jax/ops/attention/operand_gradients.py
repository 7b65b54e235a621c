"""An operand's gradient. A kernel gives that of each value that a score reads, and XLA the rest."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.attention import score_grid
from pallas_kernels.attention.mods import Mods
from pallas_kernels.formulas.expressions import Expr
from pallas_kernels.primitives.layouts import WGMMA_M
from xtrain_jax.ops.attention.hoisting import repeatable

SPAN_VALUES = 2**25  # A table that both query and key index gets so many gradients added to it at a time.


def of(
    launch: Callable[..., jax.Array],
    mods: Mods,
    operands: Sequence[jax.Array],
    i: int,
    queries: int,
    keys: int,
) -> jax.Array:
    """In float32, for operand `i`. `launch` is `operand_gradient` from its argument `wrt` on."""
    operand, query = mods.operands[i], score_grid.positions(queries, 2, 4)
    arrays = [x.astype(jnp.float32) if j == i else x for j, x in enumerate(operands)]

    def of_values(x: Expr, shape: Sequence[int], **options: Any) -> jax.Array:
        parts = [launch(x, element, shape[:4], **options) for element in range(math.prod(x.shape))]
        return jnp.stack(parts, -1).reshape(shape)

    def read(x: Expr, query: jax.Array, arrays: Sequence[jax.Array], array: jax.Array) -> jax.Array:
        known = score_grid.inputs(mods, query, keys, (*arrays[:i], array, *arrays[i + 1 :]))
        return score_grid.on_grid(x, known, 4, repeatable)

    def of_span(x: Expr, query: jax.Array, arrays: Sequence[jax.Array]) -> jax.Array:
        values, pull_back = jax.vjp(functools.partial(read, x, query, arrays), arrays[i])
        return pull_back(of_values(x, values.shape, first_query=query.ravel()[0]))[0]

    def through(x: Expr) -> jax.Array:
        if x is operand:
            return of_values(x, arrays[i].shape, is_diagonal=mods.is_diagonal[i])
        values = jax.eval_shape(functools.partial(read, x), query, arrays, arrays[i])
        rows = pl.cdiv(SPAN_VALUES * queries, values.size * WGMMA_M) * WGMMA_M
        in_spans = min(values.shape[2:4]) > 1 and queries > rows
        rows = rows if in_spans else queries
        gradient = score_grid.by_spans(functools.partial(of_span, x), (query, arrays), queries, rows, 2)
        return gradient if arrays[i].shape[2] > 1 else gradient.sum(2, keepdims=True)

    return sum(map(through, mods.reads(operand)), jnp.zeros_like(arrays[i]))
