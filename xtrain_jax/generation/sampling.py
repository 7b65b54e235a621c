"""Sampling from a model. There is no KV cache: each new token costs a forward pass over its context."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import PRNGKeyArray

from xtrain_jax.models.config import ModelConfig
from xtrain_jax.models.params import Params
from xtrain_jax.models.transformer import forward
from xtrain_jax.ops import repeatable


def sample(
    config: ModelConfig,
    params: Params,
    prompt: Sequence[int],
    key: PRNGKeyArray,
    *,
    max_tokens: int,
    context: int,
    temperature: float = 1.0,
    vocab_size: int | None = None,
) -> list[int]:
    """`max_tokens` token ids that continue `prompt`, each drawn given the `context` tokens before it.

    Args:
      temperature: divides the logits. 0 takes the likeliest token.
      vocab_size: only ids below it are drawn, for a model with more rows than its text has tokens.
    """
    vocab_size = config.vocab_size if vocab_size is None else min(vocab_size, config.vocab_size)
    if len(prompt) == 0 or not all(0 <= token < vocab_size for token in prompt):
        raise ValueError(f"prompt must be one or more token ids from 0 to {vocab_size - 1}; got {prompt}.")
    if max_tokens < 0 or context < 1 or not temperature >= 0:
        raise ValueError(
            "max_tokens and temperature must be at least 0, and context at least 1; "
            f"got {max_tokens}, {temperature} and {context}."
        )
    tokens = np.pad(np.fromiter(prompt, np.int32), (0, max_tokens))
    window = min(context, len(tokens))

    def draw(params: Params, key: PRNGKeyArray, place: jax.Array, tokens: jax.Array) -> jax.Array:
        # Until the window is full it ends in places not yet drawn, which the causal mask hides.
        start = jnp.maximum(place - window, 0)
        logits = forward(config, params, lax.dynamic_slice_in_dim(tokens, start, window)[None])
        logits = logits[0, place - start - 1, :vocab_size].astype(jnp.float32)
        noise = jax.random.gumbel(jax.random.fold_in(key, place), logits.shape, logits.dtype)
        return tokens.at[place].set(jnp.argmax(logits + temperature * noise).astype(tokens.dtype))

    def fill(params: Params, key: PRNGKeyArray, tokens: jax.Array) -> jax.Array:
        return lax.fori_loop(len(prompt), len(tokens), functools.partial(draw, params, key), tokens)

    return repeatable.compile_for(fill, params, key, tokens)(params, key, tokens)[len(prompt) :].tolist()
