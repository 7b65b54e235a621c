"""From logits to tokens."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Integer, PRNGKeyArray


def _nucleus(scores: jax.Array, noisy: jax.Array, top_p: ArrayLike) -> jax.Array:
    """The highest `noisy` among the tokens that have at most `top_p` of the probability above them.

    Nothing is sorted. A winner with too much above it rules out every score up to its own, and the rest
    compete again. That takes `1 + ln(1 / top_p)` rounds at most, on average.
    """
    odds = jnp.exp(scores)
    allowed = top_p * odds.sum(-1, keepdims=True)

    def compete(floor: jax.Array) -> tuple[jax.Array, ...]:
        winner = lax.argmax(jnp.where(scores <= floor, -jnp.inf, noisy), 1, jnp.int32)
        score = jnp.take_along_axis(scores, winner[:, None], 1, mode="clip")
        outside = jnp.where(scores > score, odds, 0).sum(-1, keepdims=True) > allowed
        return winner, jnp.where(outside, score, floor), outside.any()

    first = compete(jnp.full_like(allowed, -jnp.inf))
    return lax.while_loop(lambda carry: carry[2], lambda carry: compete(carry[1]), first)[0]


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
            floor = lax.top_k(scores, min(self.top_k, scores.shape[-1]))[0][:, -1:]
            scores = jnp.where(scores < floor, -jnp.inf, scores)
        keys = jax.vmap(jax.random.fold_in, (None, 0))(
            jax.random.fold_in(self.key, step), jnp.arange(len(logits))
        )
        # With Gumbel noise added, the highest of any set of scores is a draw from that set's softmax.
        noisy = scores + jax.vmap(lambda key: jax.random.gumbel(key, scores.shape[1:], scores.dtype))(keys)
        return lax.argmax(noisy, 1, jnp.int32) if self.top_p is None else _nucleus(scores, noisy, self.top_p)
