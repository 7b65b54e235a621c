"""Where a row's packed documents start and its padding begins, for the ops that carry a state along it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from xtrain_jax.dispatch.checks import check_integers, check_shapes
from xtrain_jax.dispatch.op import Arrays


def select(flags: jax.Array | None, x: Any, otherwise: Any) -> jax.Array:
    """`jnp.where`, with flags for the first axes of the arrays. None is true everywhere."""
    if flags is None:
        return x
    rank = max(jnp.ndim(x), jnp.ndim(otherwise))
    return jnp.where(jnp.expand_dims(flags, range(flags.ndim, rank)), x, otherwise)


class Segments(NamedTuple):
    """`segment_ids`, as `[*batch, seq]`, and `lengths`, as `[*batch]`. A document is a run of equal ids."""

    segment_ids: Any
    lengths: Any

    def check(self, op: str, reason: str, shape: tuple[int, ...]) -> None:
        check_shapes(op, reason, segment_ids=(self.segment_ids, shape), lengths=(self.lengths, shape[:-1]))
        for name, x in self._asdict().items():
            if x is not None:
                check_integers(op, name, x)

    def is_token(self, seq: int) -> jax.Array | None:
        """False for padding, or None if there is none."""
        if self.lengths is None:
            return None
        lengths = self.lengths[..., None]
        return lax.broadcast_to_rank(jnp.arange(seq, dtype="int32"), lengths.ndim) < lengths

    def starts(self) -> jax.Array:
        """True at the first token of each document but a row's first, which continues the initial state."""
        ids = self.segment_ids
        changes = ids != jnp.concatenate([ids[..., :1], ids[..., :-1]], -1)
        return select(self.is_token(ids.shape[-1]), changes, False)

    def numbers(self) -> jax.Array:
        """Each token's document, counted from 0. Padding has the number of the last."""
        return jnp.cumsum(self.starts(), -1, "int32")

    def not_finite(self, tokens: Arrays, state: jax.Array, place: int) -> jax.Array:
        """True throughout each document with a NaN or ∞, counting `state` as part of the token at `place`."""
        numbers = self.numbers()
        axis, seq = numbers.ndim - 1, numbers.shape[-1]
        finite = jnp.stack([jnp.isfinite(x).all(range(axis + 1, x.ndim)) for x in tokens]).all(0)
        state = lax.optimization_barrier(lax.stop_gradient(state))  # XLA takes seconds to fold one of zeros.
        is_bad_state = ~jnp.isfinite(state).all(range(axis, state.ndim))[..., None]
        found = select(self.is_token(seq), ~finite, False) | is_bad_state & (numbers == numbers[..., [place]])
        before = lax.cummax(jnp.where(found, numbers, -1), axis)
        after = lax.cummin(jnp.where(found, numbers, seq), axis, reverse=True)
        return (before == numbers) | (after == numbers)
