"""From logits to tokens."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Integer, PRNGKeyArray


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

    def _floor(self, scores: jax.Array) -> jax.Array:
        """The lowest score of each row that may be drawn."""
        if self.top_k is None:
            ranked = jnp.sort(scores, descending=True, stable=False)
        else:
            ranked = lax.top_k(scores, min(self.top_k, scores.shape[-1]))[0]
        if self.top_p is not None:
            odds = jax.nn.softmax(ranked)
            ranked = jnp.where(jnp.cumsum(odds, -1) - odds <= self.top_p, ranked, jnp.inf)
        return ranked.min(-1, keepdims=True)

    def draw(self, logits: Float[Array, "batch vocab"], step: ArrayLike) -> Integer[Array, " batch"]:
        """A token for each row. Its noise depends on the key, the step and the row's number alone."""
        if self.key is None:
            return lax.argmax(logits, 1, jnp.int32)
        # With the peak at 0, the smallest temperature cannot overflow upwards.
        coldest = jnp.finfo(logits.dtype).tiny
        scores = (logits - logits.max(-1, keepdims=True)) / jnp.maximum(self.temperature, coldest)
        if self.top_k is not None or self.top_p is not None:
            scores = jnp.where(scores >= self._floor(scores), scores, -jnp.inf)
        keys = jax.vmap(jax.random.fold_in, (None, 0))(
            jax.random.fold_in(self.key, step), jnp.arange(len(logits))
        )
        return jax.vmap(jax.random.categorical)(keys, scores).astype(jnp.int32)
