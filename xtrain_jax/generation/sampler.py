"""From logits to tokens."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Integer, PRNGKeyArray

_DIGIT_BITS = 4


def _keep_top(scores: jax.Array, weights: jax.Array, allowed: ArrayLike) -> jax.Array:
    """`scores`, with −inf wherever the tokens that rank higher weigh more than `allowed`.

    No score may be above 0, and equal scores must have equal weights. Of those, the lower id ranks higher.
    This is a radix select, with no sort: the bits of a score's magnitude are in the order of its rank, so the
    threshold is found a digit at a time, by summing the weight above each value that the digit may take.
    """
    bits = jnp.finfo(scores.dtype).bits
    keys = lax.bitcast_convert_type(jnp.abs(scores), f"uint{bits}")
    digits = np.arange(1, 1 << _DIGIT_BITS, dtype=keys.dtype)
    threshold, weight_above = jnp.zeros_like(keys[:, :1]), jnp.zeros_like(weights[:, :1])
    for shift in reversed(range(0, bits, _DIGIT_BITS)):
        trials = threshold + (digits << shift)[None]
        above = jnp.where(keys[:, None] < trials[..., None], weights[:, None], 0).sum(-1)
        threshold = jnp.where(above <= allowed, trials, threshold).max(-1, keepdims=True)
        weight_above = jnp.where(above <= allowed, above, weight_above).max(-1, keepdims=True)
    tied = keys == threshold
    ties_before = (jnp.cumsum(tied, -1, jnp.int32) - 1).astype(weights.dtype)
    kept = (keys < threshold) | tied & (weight_above + ties_before * weights <= allowed)
    return jnp.where(kept, scores, -jnp.inf)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sampler:
    """Greedy if `key` is None. A new `temperature` or `top_p` compiles nothing.

    As in transformers, the temperature comes first, then top-k, then top-p among those k. Of tokens that tie,
    the lower id ranks higher, as in the greedy choice.
    """

    key: PRNGKeyArray | None
    temperature: ArrayLike = 1.0
    top_p: ArrayLike | None = None
    top_k: int | None = jax.tree.static(default=None)

    def draw(self, logits: Float[Array, "batch vocab"], step: ArrayLike) -> Integer[Array, " batch"]:
        """A token for each row. Its noise depends on the key, the step and the row's number alone."""
        if self.key is None:
            return lax.argmax(logits, 1, jnp.int32)
        # With the maximum at 0, the smallest temperature cannot overflow upwards.
        smallest = jnp.finfo(logits.dtype).tiny
        scores = (logits - logits.max(-1, keepdims=True)) / jnp.maximum(self.temperature, smallest)
        if self.top_k is not None:
            counts = jnp.ones(scores.shape, jnp.int32)
            scores = _keep_top(scores, counts, min(self.top_k, scores.shape[-1]) - 1)
        if self.top_p is not None:
            weights = jnp.exp(scores)
            scores = _keep_top(scores, weights, self.top_p * weights.sum(-1, keepdims=True))
        key = jax.random.fold_in(self.key, step)
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(len(logits)))
        return jax.vmap(jax.random.categorical)(keys, scores).astype(jnp.int32)
