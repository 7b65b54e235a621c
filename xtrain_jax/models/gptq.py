"""Quantising a matrix to minimise the error of `x @ w`, which matters more than that of its entries.

Given the inputs' Gram matrix, rows are rounded one after another, each compensating for the errors before it,
as in GPTQ. A few of a transformer's inputs are thousands of times larger than the rest, so scales are chosen
with each row's error weighted by what it costs once the later rows have done so. A pass of block coordinate
descent then chooses each group's scale and integers again, given all the others.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import solve, solve_triangular
from jaxtyping import Array, Float

from pallas_kernels.primitives.indexing import padded
from xtrain_jax.weights.quantized import QuantizedArray, best_scales, nearest

REACHES = (0.85, 1.25, 12)  # where a group's extreme may land, as fractions of the range: from, to, how many
BLOCK = 32  # rows whose errors are propagated to the rest by one matmul
# It is added to the diagonal of the inputs' correlations, which differ from one text to the next. That is for
# one token to each input, and it falls with the root of their number, as the correlations' error does.
DAMPING = 3.0
MAX_REFINED_GROUP = 128  # A larger one gains little from a new scale.

_matmul = functools.partial(jnp.matmul, precision="highest")


def _scales(w: jax.Array, costs: jax.Array, bits: int, group_size: int | None) -> jax.Array:
    """`costs` are the roots of the weights of the rows' squared errors."""
    reaches = np.linspace(*REACHES) * (1 << bits - 1)
    return best_scales(w, bits, group_size, reaches, jnp.square(costs / costs.max()))


def _round_with_feedback(w: jax.Array, entry_scales: jax.Array, feedback: jax.Array, bits: int) -> jax.Array:
    """The integers of `w`, in whole blocks. Row i is rounded from `w[i] + feedback[:, i] @ errors`."""

    def round_block(errors: jax.Array, start: jax.Array) -> tuple[jax.Array, jax.Array]:
        rows = functools.partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=BLOCK)
        into = rows(feedback, axis=1)

        def round_row(own: jax.Array, row: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
            i, exact, target, scale, coupling = row
            integers = nearest((target + _matmul(coupling, own)) / scale, bits)
            return own.at[i].set(exact - integers * scale), integers

        targets = rows(w) + _matmul(into.T, errors)
        block = jnp.arange(BLOCK), rows(w), targets, rows(entry_scales), rows(into).T
        own, integers = lax.scan(round_row, jnp.zeros_like(targets), block)
        return lax.dynamic_update_slice_in_dim(errors, own, start, 0), integers

    return lax.scan(round_block, jnp.zeros_like(w), jnp.arange(0, len(w), BLOCK))[1].reshape(w.shape)


def _refined(
    w: jax.Array, integers: jax.Array, scales: jax.Array, correlations: jax.Array, size: jax.Array, bits: int
) -> tuple[jax.Array, jax.Array]:
    """Better integers and scales, a group at a time. `w`, `integers` and `size` are `[groups, rows, ·]`."""
    (groups, rows, _), columns = w.shape, jnp.arange(w.shape[2])

    def refine(errors: jax.Array, i: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        coupling = lax.dynamic_slice_in_dim(correlations, i * rows, rows)
        block = lax.dynamic_slice_in_dim(coupling, i * rows, rows, 1)
        change = solve(block, _matmul(coupling, lax.collapse(errors, 0, 2)), assume_a="pos")
        target = integers[i] * scales[i] + change / size[i]  # the best values, were they not rounded
        others = scales[i], _scales(target, size[i, :, 0], bits, None)
        candidates = jnp.stack([integers[i], *(nearest(target / scale, bits) for scale in others)])
        x, y = size[i][None] * candidates, (size[i] * target)[None]
        projected = _matmul(block[None], x)
        squares = (projected * x).sum(1)
        fitted = (projected * y).sum(1) / jnp.where(squares == 0, 1, squares)  # by least squares
        residuals = y - x * fitted[:, None]
        best = (residuals * _matmul(block[None], residuals)).sum(1).argmin(0)
        chosen, scale = candidates[best, :, columns].T, fitted[best, columns][None]
        return errors.at[i].set(size[i] * (w[i] - chosen * scale)), (chosen, scale)

    return lax.scan(refine, size * (w - integers * scales), jnp.arange(groups))[1]


@functools.partial(jax.jit, static_argnames=("bits", "group_size"))
def quantize_for_inputs(
    w: Float[Array, "*count k n"],
    gram: Float[Array, "k k"],
    pull: Float[Array, "k n"] | None = None,
    *,
    tokens: int,
    bits: int,
    group_size: int | None,
) -> QuantizedArray:
    """Quantises `w` so that `x @ w` changes little, given `xᵀ·x`; or by about `d`, given `pull = xᵀ·d`.

    `x` has so many `tokens`.
    """
    if w.ndim == 3:  # One matrix at a time, since each takes several float32 copies.
        options: Any = dict(tokens=tokens, bits=bits, group_size=group_size)
        return lax.map(lambda matrix: quantize_for_inputs(matrix, gram, **options), w)
    w, k = w.astype(jnp.float32), len(w)
    # An input that was always 0 may not be so on other text. One that overflowed tells nothing.
    is_usable = jnp.isfinite(gram).all() & gram.any()
    gram = jnp.where(is_usable, gram, jnp.eye(k, dtype=gram.dtype))
    size = jnp.sqrt(jnp.diag(gram) + 1e-9 * gram.max())
    # Inputs differ in size by thousands of times. Their correlations factor safely in float32.
    diagonal = 1 + DAMPING * jnp.sqrt(k / tokens)
    correlations = jnp.fill_diagonal(gram / jnp.outer(size, size), diagonal, inplace=False)
    order = jnp.argsort(-size)  # The largest first, while most rows can help.
    # Upper triangular, so that the i-th term of the loss `|rootᵀ·errors|²` involves only the rows up to i.
    root = size[order, None] * jnp.flip(jnp.linalg.cholesky(jnp.flip(correlations[order][:, order])))
    places = jnp.argsort(order)
    if pull is not None:  # by ridge regression
        halfway = solve_triangular(root, pull[order])
        change = solve_triangular(root, halfway, trans="T")[places]
        w += jnp.where(is_usable & jnp.isfinite(change).all(), change, 0)

    pivots, spare = jnp.diag(root), (0, -k % BLOCK)
    scales = _scales(w, pivots[places], bits, group_size)
    entry_scales = jnp.repeat(scales, group_size or k, axis=0)[:k]
    feedback = jnp.pad(jnp.triu(root / pivots[None], 1), [spare, spare])
    rows = (jnp.pad(x[order], [spare, (0, 0)]) for x in (w, entry_scales))
    integers = _round_with_feedback(*rows, feedback=feedback, bits=bits)[places]
    if (group := min(group_size or k, k)) <= MAX_REFINED_GROUP:
        filler = jnp.arange(k + -k % group) >= k  # rows of zeros, which are correlated with no others
        correlations = padded(correlations, group, group) + jnp.diag(filler.astype(w.dtype))
        size = jnp.pad(size / size.max(), (0, -k % group), mode="minimum").reshape(-1, group, 1)
        w, integers = (padded(x, group, 1).reshape(len(size), group, -1) for x in (w, integers))
        integers, scales = _refined(w, integers, scales[:, None], correlations, size, bits)
        integers, scales = lax.collapse(integers, 0, 2)[:k], scales[:, 0]
    return QuantizedArray.from_integers(integers.astype(jnp.int8), scales, bits=bits, group_size=group_size)
