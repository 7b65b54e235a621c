"""Rounding a matrix so that its products stay right, which matters more than that its entries do.

A few of a transformer's inputs are thousands of times larger than the rest, so each weight's error counts
by the size of its input when scales are chosen. Given also how the inputs move together, rows are rounded
in turn, each making up for the errors before it, as in GPTQ.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from xtrain_jax.models.config import ModelConfig
from xtrain_jax.models.params import Layer, Params
from xtrain_jax.models.transformer import hidden_states
from xtrain_jax.models.weights import Observed
from xtrain_jax.weights.quantized import QuantizedArray, best_scales, nearest

REACHES = (0.85, 1.25, 12)  # where a group's extreme may land, as shares of the range: from, to, how many
BLOCK = 32  # rows whose errors reach the rest in one product
DAMPING = 0.2  # added to the diagonal of the inputs' correlations, which a short text gives only roughly


def input_grams(
    config: ModelConfig, params: Params, texts: Sequence[np.ndarray], *, diagonal: bool
) -> list[dict[str, jax.Array]]:
    """For each layer's matrices and router by name, `xᵀ·x` of their inputs as the model reads `texts`."""
    watches: list[dict[str, Observed]] = []

    def observed(w: Any) -> Observed:
        return Observed(w, jax.new_ref(jnp.zeros((len(w),) * (1 if diagonal else 2), jnp.float32)))

    def watch(layer: Layer) -> Layer:
        watches.append(own := {name: observed(w) for name, w in layer.matrices.items()})
        layer = dataclasses.replace(layer, **own)
        if layer.experts is None:
            return layer
        own["router"] = observed(layer.experts.router)
        return dataclasses.replace(layer, experts=dataclasses.replace(layer.experts, router=own["router"]))

    watched = dataclasses.replace(params, layers=tuple(map(watch, params.layers)))
    for tokens in texts:
        hidden_states(config, watched, jnp.asarray(tokens[None]))
    return [{name: jax.freeze(weight.gram) for name, weight in own.items()} for own in watches]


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


def _round_in_turn(w: jax.Array, steps: jax.Array, feedback: jax.Array, bits: int) -> jax.Array:
    """The integers of `w`, whose entries have the scales `steps`. The rows come in whole blocks."""
    product = functools.partial(jnp.matmul, precision="highest")

    def round_block(errors: jax.Array, start: jax.Array) -> tuple[jax.Array, jax.Array]:
        rows = functools.partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=BLOCK)
        into = rows(feedback, axis=1)

        def round_row(own: jax.Array, row: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
            i, exact, aim, step, shares = row
            integers = nearest((aim + product(shares, own)) / step, bits)
            return own.at[i].set(exact - integers * step), integers

        aims = rows(w) + product(into.T, errors)
        own, integers = lax.scan(
            round_row, jnp.zeros_like(aims), (jnp.arange(BLOCK), rows(w), aims, rows(steps), rows(into).T)
        )
        return lax.dynamic_update_slice_in_dim(errors, own, start, 0), integers

    return lax.scan(round_block, jnp.zeros_like(w), jnp.arange(0, len(w), BLOCK))[1].reshape(w.shape)


@functools.partial(jax.jit, static_argnames=("bits", "group_size"))
def quantize_for_inputs(
    w: Float[Array, "k n"], gram: Float[Array, "k *k"], *, bits: int, group_size: int | None
) -> QuantizedArray:
    """Quantises `w` to lower the error of `x @ w`, given `xᵀ·x` or its diagonal."""
    w, k = w.astype(jnp.float32), len(w)
    power = gram if gram.ndim == 1 else jnp.diag(gram)
    # An input that was always 0 may not be so on other text. One that overflowed tells nothing.
    power = jnp.where(jnp.isfinite(power).all() & power.any(), power + 1e-9 * power.max(), 1)
    scales = best_scales(w, bits, group_size, np.linspace(*REACHES) * (1 << bits - 1), power / power.max())
    steps = jnp.repeat(scales, group_size or k, axis=0)[:k]
    if gram.ndim == 1:
        integers = nearest(w / steps, bits)
    else:
        order, spare = jnp.argsort(-power), (0, -k % BLOCK)  # The largest first, while most rows can help.
        feedback = jnp.pad(_feedback(gram[order][:, order], power[order]), [spare, spare])
        rows = (jnp.pad(x[order], [spare, (0, 0)]) for x in (w, steps))
        integers = _round_in_turn(*rows, feedback=feedback, bits=bits)[jnp.argsort(order)]
    return QuantizedArray.from_integers(integers.astype(jnp.int8), scales, bits=bits, group_size=group_size)


@functools.partial(jax.jit, static_argnames=("bits", "group_size"))
def quantize_stack(
    stack: Float[Array, "count k n"], gram: Float[Array, "k *k"], *, bits: int, group_size: int | None
) -> QuantizedArray:
    """`quantize_for_inputs` of each matrix, one at a time, since it takes several float32 copies of each."""
    return lax.map(lambda w: quantize_for_inputs(w, gram, bits=bits, group_size=group_size), stack)
