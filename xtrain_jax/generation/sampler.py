"""From logits to tokens."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Integer, UInt32

_DIGIT_BITS = 4
_CHUNK = 128  # ids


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


def _categorical(key: jax.Array, scores: Float[Array, " vocab"]) -> jax.Array:
    """A draw from the softmax of `scores`, of which none is above 0: a chunk of ids, and then an id in it.

    Both are Gumbel-max draws. Noise for every id would take several times as long as reading the scores.
    """
    chunks = jnp.pad(scores, (0, -len(scores) % _CHUNK), constant_values=-jnp.inf).reshape(-1, _CHUNK)
    noise = jax.random.gumbel(key, (_CHUNK + len(chunks),), scores.dtype)
    chunk = lax.argmax(jnp.log(jnp.exp(chunks).sum(1)) + noise[_CHUNK:], 0, jnp.int32)
    return chunk * _CHUNK + lax.argmax(chunks[chunk] + noise[:_CHUNK], 0, jnp.int32)


class Penalties(NamedTuple):
    """They read `counts`: twice the number of times that a row drew each id, plus 1 if its prompt has it."""

    repetition: ArrayLike
    presence: ArrayLike
    frequency: ArrayLike

    @staticmethod
    def counts(prompt: np.ndarray, drawn: list[int], size: int) -> np.ndarray:
        counts = 2 * np.bincount(np.array(drawn, int), minlength=size).astype(np.int32)
        counts[prompt[prompt < size]] += 1  # once, however often an id repeats
        return counts

    @staticmethod
    def counted(counts: Integer[Array, "batch vocab"], tokens: Integer[Array, " batch"]) -> jax.Array:
        return counts + 2 * jax.nn.one_hot(tokens, counts.shape[1], dtype=counts.dtype)

    def apply(self, logits: Float[Array, "batch vocab"], counts: Integer[Array, "batch vocab"]) -> jax.Array:
        lowered = jnp.where(logits < 0, logits * self.repetition, logits / self.repetition)
        drawn = (counts >> 1).astype(logits.dtype)
        return (
            jnp.where(counts > 0, lowered, logits) - drawn * self.frequency - jnp.sign(drawn) * self.presence
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sampler:
    """Greedy if `temperature` is None. Only a new `top_k`, or an option turned on or off, compiles again.

    As in transformers, the penalties come first, then the temperature, top-k, top-p among those k, and min-p.
    Of tokens that tie, the lower id ranks higher, as in the greedy choice.
    """

    temperature: ArrayLike | None = None
    top_p: ArrayLike | None = None
    min_p: ArrayLike | None = None
    penalties: Penalties | None = None
    top_k: int | None = jax.tree.static(default=None)

    def draw(
        self,
        logits: Float[Array, "batch vocab"],
        seeds: UInt32[Array, "batch 2"],
        positions: Integer[Array, " batch"],
        counts: Integer[Array, "batch vocab"] | None = None,
    ) -> Integer[Array, " batch"]:
        """A token for each row. Its noise depends on the row's seed and position alone."""
        if self.penalties is not None and counts is not None:
            logits = self.penalties.apply(logits, counts)
        if self.temperature is None:
            return lax.argmax(logits, 1, jnp.int32)
        # With the maximum at 0, the smallest temperature cannot overflow upwards.
        smallest = jnp.finfo(logits.dtype).tiny
        scores = (logits - logits.max(-1, keepdims=True)) / jnp.maximum(self.temperature, smallest)
        if self.top_k is not None:
            ones = jnp.ones(scores.shape, jnp.int32)
            scores = _keep_top(scores, ones, min(self.top_k, scores.shape[-1]) - 1)
        if self.top_p is not None:
            weights = jnp.exp(scores)
            scores = _keep_top(scores, weights, self.top_p * weights.sum(-1, keepdims=True))
        if self.min_p is not None:
            scores = jnp.where(scores >= jnp.log(self.min_p), scores, -jnp.inf)
        # Under `vmap`, JAX's other generators take every row's bits from the first row's key.
        keys = jax.vmap(jax.random.fold_in)(jax.random.wrap_key_data(seeds, impl="threefry2x32"), positions)
        return jax.vmap(_categorical)(keys, scores)
