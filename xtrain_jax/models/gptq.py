"""Quantising a matrix to minimise the error of `x @ w`, which matters more than that of its entries.

A few of a transformer's inputs are thousands of times larger than the rest, so scales are chosen with each
weight's error weighted by the size of its input. Given the inputs' whole Gram matrix, rows are also rounded
one after another, each compensating for the errors before it, as in GPTQ.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from xtrain_jax.weights.quantized import QuantizedArray, best_scales, nearest

REACHES = (0.85, 1.25, 12)  # where a group's extreme may land, as fractions of the range: from, to, how many
BLOCK = 32  # rows whose errors are propagated to the rest by one matmul
DAMPING = 0.2  # added to the diagonal of the inputs' correlations, which a short text gives only roughly


def _feedback(gram: jax.Array, power: jax.Array) -> jax.Array:
    """`F`, strictly upper triangular, such that row i is best rounded from `w[i] + F[:, i] @ errors`.

    With `gram = R·Rᵀ` and R upper triangular, the loss is `|Rᵀ·errors|²`, whose i-th term involves only
    the rows up to i. So `F` is R with each column divided by its diagonal entry.
    """
    size = jnp.sqrt(power)
    # Inputs differ in size by thousands of times. Their correlations factor safely in float32.
    correlations = jnp.fill_diagonal(gram / jnp.outer(size, size), 1 + DAMPING, inplace=False)
    root = size[:, None] * jnp.flip(jnp.linalg.cholesky(jnp.flip(correlations)))
    return jnp.triu(root / jnp.diag(root)[None], 1)


def _round_with_feedback(w: jax.Array, entry_scales: jax.Array, feedback: jax.Array, bits: int) -> jax.Array:
    """The integers of `w`, given the scale of each entry. The rows come in whole blocks."""
    matmul = functools.partial(jnp.matmul, precision="highest")

    def round_block(errors: jax.Array, start: jax.Array) -> tuple[jax.Array, jax.Array]:
        rows = functools.partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=BLOCK)
        into = rows(feedback, axis=1)

        def round_row(own: jax.Array, row: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
            i, exact, target, scale, coupling = row
            integers = nearest((target + matmul(coupling, own)) / scale, bits)
            return own.at[i].set(exact - integers * scale), integers

        targets = rows(w) + matmul(into.T, errors)
        block = jnp.arange(BLOCK), rows(w), targets, rows(entry_scales), rows(into).T
        own, integers = lax.scan(round_row, jnp.zeros_like(targets), block)
        return lax.dynamic_update_slice_in_dim(errors, own, start, 0), integers

    return lax.scan(round_block, jnp.zeros_like(w), jnp.arange(0, len(w), BLOCK))[1].reshape(w.shape)


@functools.partial(jax.jit, static_argnames=("bits", "group_size"))
def quantize_for_inputs(
    w: Float[Array, "*count k n"], gram: Float[Array, "k *k"], *, bits: int, group_size: int | None
) -> QuantizedArray:
    """Quantises `w` to lower the error of `x @ w`, given `xᵀ·x` or its diagonal."""
    if w.ndim == 3:  # One matrix at a time, since each takes several float32 copies.
        return lax.map(lambda matrix: quantize_for_inputs(matrix, gram, bits=bits, group_size=group_size), w)
    w, k = w.astype(jnp.float32), len(w)
    power = gram if gram.ndim == 1 else jnp.diag(gram)
    # An input that was always 0 may not be so on other text. One that overflowed tells nothing.
    power = jnp.where(jnp.isfinite(power).all() & power.any(), power + 1e-9 * power.max(), 1)
    scales = best_scales(w, bits, group_size, np.linspace(*REACHES) * (1 << bits - 1), power / power.max())
    entry_scales = jnp.repeat(scales, group_size or k, axis=0)[:k]
    if gram.ndim == 1:
        integers = nearest(w / entry_scales, bits)
    else:
        order, spare = jnp.argsort(-power), (0, -k % BLOCK)  # The largest first, while most rows can help.
        feedback = jnp.pad(_feedback(gram[order][:, order], power[order]), [spare, spare])
        rows = (jnp.pad(x[order], [spare, (0, 0)]) for x in (w, entry_scales))
        integers = _round_with_feedback(*rows, feedback=feedback, bits=bits)[jnp.argsort(order)]
    return QuantizedArray.from_integers(integers.astype(jnp.int8), scales, bits=bits, group_size=group_size)
