"""A cache to start `cache.decode` from, for tests of the logits that it gives."""

import inspect

import jax
import jax.numpy as jnp

from xtrain_jax.generation import cache
from xtrain_jax.generation.prefill import PrefillPiece, prefill


def prefilled(config, params, tokens, lengths, slots):
    """Without pages, with each row's first `lengths` tokens and room for `slots`. It may be traced."""
    places, kinds = jnp.arange(tokens.shape[1]), cache.kinds(config, None)

    def row(ids, length):
        def in_slots(kind, new):
            slot = jnp.arange(size := min(slots, kind.slots))
            return new[:, slot + jnp.maximum(length - 1 - slot, 0) // size * size].swapaxes(1, 2)

        piece = PrefillPiece(ids, places, jnp.where(places < length, 0, -1))
        layers = zip(
            kinds, inspect.unwrap(prefill)(config, None, False, params, False, piece, None), strict=True
        )
        return [new if kind == cache.STATE else tuple(in_slots(kind, x) for x in new) for kind, new in layers]

    return jax.tree.map(lambda *rows: jnp.concatenate(rows), *map(row, tokens, lengths))
