"""The gradient of the log decay `g`, which XLA makes from the sums that the gradients' kernel stores."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.delta.chunks import CHUNK


class TokenSums(NamedTuple):
    """Gradients, as `[batch, heads, chunks, CHUNK]`. The middle two are terms of that of a chunk's decay."""

    summed_log_decay: jax.Array
    written: jax.Array
    kept: jax.Array
    beta: jax.Array


def _end_products(sums: TokenSums, resets: jax.Array, last: jax.Array | None) -> jax.Array:
    """`⟨S, dS⟩` at each chunk's end, which is the gradient of the chunk's whole log decay.

    From 16-bit states it has the error of a rounding of all that the state keeps. It is also `last`, the
    same product after the last token, plus the later chunks' gradients, where the roundings of what they
    write do not cancel. Each chunk takes the form with the smaller terms, but none across a total decay.
    """
    direct = (sums.written + sums.kept).sum(-1)
    if last is None:
        return direct
    steps = jnp.concatenate([sums.summed_log_decay.sum(-1)[..., 1:], last[..., None]], -1)
    written = jnp.where(resets[..., -1] < 0, jnp.square(sums.written).sum(-1), jnp.inf)
    from_last, written = (lax.cumsum(x, 2, reverse=True) for x in (steps, written))
    return jnp.where(written < jnp.square(sums.kept).sum(-1), from_last, direct)


def log_decay_gradient(sums: TokenSums, resets: jax.Array, last: jax.Array | None) -> jax.Array:
    """A token's `g` is in the running sums from it to the next total decay, and in its chunk's whole decay.

    `last` is each head's `⟨S, dS⟩` after the last token, if that is to be used.
    """
    dsums, dend = sums.summed_log_decay, _end_products(sums, resets, last)
    position = jnp.arange(CHUNK, dtype=jnp.float32).reshape(1, 1, 1, CHUNK)
    dsums += jnp.where(position == CHUNK - 1, dend[..., None], 0)
    for distance in (1 << step for step in range(CHUNK.bit_length() - 1)):
        later, its_reset = (jnp.roll(x, -distance, -1) for x in (dsums, resets))
        dsums += jnp.where((position < CHUNK - distance) & (its_reset == resets), later, 0)
    return jnp.where(resets < position, dsums, 0)
