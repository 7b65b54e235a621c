"""A cache to start `cache.decode` from, for tests of the logits that it gives."""

import inspect

import jax.numpy as jnp

from xtrain_jax.generation.prefill import PrefillPiece, prefill
from xtrain_jax.generation.rows import CacheRows


def prefilled(config, params, tokens, lengths, slots):
    """With each row's first `lengths` tokens, and room for `slots`. It may be traced."""
    cache, places = CacheRows(config, params.embedding, None), jnp.arange(tokens.shape[1])
    cache.resize(len(tokens), slots, [])
    for row, (ids, length) in enumerate(zip(tokens, lengths, strict=True)):
        piece = PrefillPiece(ids, places, jnp.where(places < length, row, -1), jnp.full_like(places, length))
        cache.write(piece, inspect.unwrap(prefill)(config, None, params, False, piece, None))
    return cache.arrays
