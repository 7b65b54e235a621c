"""From logits to tokens."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Integer, PRNGKeyArray

_DIGIT_BITS = 4


def _best(scores: jax.Array, weights: ArrayLike, allowed: ArrayLike) -> jax.Array:
    """`scores`, with −inf for each whose betters weigh more than `allowed`. None may be above 0.

    Nothing is sorted. The bits of a score's magnitude are in the order of its rank, so those of the last
    to be kept are found a digit at a time, by weighing what lies above each value that the digit may take.
    """
    bits = jnp.finfo(scores.dtype).bits
    depth = lax.bitcast_convert_type(jnp.abs(scores), f"uint{bits}")
    digits, limit = np.arange(1, 1 << _DIGIT_BITS, dtype=depth.dtype), jnp.zeros_like(depth[:, :1])
    for shift in reversed(range(0, bits, _DIGIT_BITS)):
        trials = limit + (digits << shift)[None]
        above = jnp.where(depth[:, None] < trials[..., None], weights, 0).sum(-1)
        limit = jnp.where(above <= allowed, trials, limit).max(-1, keepdims=True)
    return jnp.where(depth <= limit, scores, -jnp.inf)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sampler:
    """Greedy if `key` is None. A new `temperature` or `top_p` compiles nothing.

    As in transformers, the temperature comes first, then top-k, then top-p among those k. Tokens that tie
    with the last one kept are kept too.
    """

    key: PRNGKeyArray | None
    temperature: ArrayLike = 1.0
    top_p: ArrayLike | None = None
    top_k: int | None = dataclasses.field(default=None, metadata={"static": True})

    def draw(self, logits: Float[Array, "batch vocab"], step: ArrayLike) -> Integer[Array, " batch"]:
        """A token for each row. Its noise depends on the key, the step and the row's number alone."""
        if self.key is None:
            return lax.argmax(logits, 1, jnp.int32)
        # With the peak at 0, the smallest temperature cannot overflow upwards.
        coldest = jnp.finfo(logits.dtype).tiny
        scores = (logits - logits.max(-1, keepdims=True)) / jnp.maximum(self.temperature, coldest)
        if self.top_k is not None:
            scores = _best(scores, 1, min(self.top_k, scores.shape[-1]) - 1)
        if self.top_p is not None:
            odds = jnp.exp(scores)
            scores = _best(scores, odds[:, None], self.top_p * odds.sum(-1, keepdims=True))
        keys = jax.vmap(jax.random.fold_in, (None, 0))(
            jax.random.fold_in(self.key, step), jnp.arange(len(logits))
        )
        return jax.vmap(jax.random.categorical)(keys, scores).astype(jnp.int32)
