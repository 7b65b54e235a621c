"""The model's pass over a piece: parts of one or more prompts, packed into one row."""

import dataclasses
import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Integer

from pallas_kernels.attention.decode_cache import FP8, saturated
from xtrain_jax.generation.cache import window_of
from xtrain_jax.models.config import MixerConfig, ModelConfig
from xtrain_jax.models.layer import attention_setting, causal_attention, score_mod
from xtrain_jax.models.params import Params
from xtrain_jax.models.recurrent import Scan
from xtrain_jax.models.transformer import run_layers
from xtrain_jax.ops import repeatable
from xtrain_jax.ops.attention.api import attention

_NEVER = 2**30  # The position of an empty slot, which no query reaches.


class PrefillPiece(NamedTuple):
    """For each token: its place in its prompt, and the number of its part.

    Padding comes last, as part −1. Every part begins at the same position.
    """

    tokens: Integer[Array, " seq"]
    positions: Integer[Array, " seq"]
    parts: Integer[Array, " seq"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PieceContext:
    """A token sees those before it in its own part. All parts see `kept`, a copy from the cache."""

    kept: Any
    piece: PrefillPiece
    packed: bool = jax.tree.static()
    window: int | None = jax.tree.static()
    fp8: bool = jax.tree.static()

    def positions(self, seq: int) -> jax.Array:
        return self.piece.positions

    def _attend_to_past(self, mixer: MixerConfig, *qkv: jax.Array, **options: Any) -> jax.Array:
        (_, positions, parts), slots = self.piece, self.kept[0].shape[1]
        slot, start, window = jnp.arange(slots), positions[0], window_of(mixer, self.window)
        held = jnp.where(slot < start, slot + (start - 1 - slot) // slots * slots, _NEVER)
        key_positions, key_parts = jnp.concatenate([held, positions]), jnp.pad(parts, (slots, 0))

        def distance(batch: jax.Array, query: jax.Array, key: jax.Array) -> jax.Array:
            return positions[query] - key_positions[key]

        def visible(batch: jax.Array, head: jax.Array, query: jax.Array, key: jax.Array) -> jax.Array:
            age = distance(batch, query, key)
            return (
                ((key < slots) | (parts[query] == key_parts[key])) & (age >= 0) & (age < (window or _NEVER))
            )

        k, v = (
            jnp.concatenate([old.astype(x.dtype), x], 1) for old, x in zip(self.kept, qkv[1:], strict=True)
        )
        with attention_setting(qkv[0]):
            return attention(qkv[0], k, v, mask_mod=visible, score_mod=score_mod(mixer, distance), **options)

    def attend(self, mixer: MixerConfig, *qkv: jax.Array, **options: Any) -> tuple[jax.Array, Self]:
        q, *stored = qkv
        if self.fp8:  # Attention sees what later pieces and steps will, however the prompt is divided.
            stored = lax.optimization_barrier([saturated(x, FP8) for x in stored])
            qkv = q, *(x.astype(q.dtype) for x in stored)
        if self.kept is None:
            ids = self.piece.parts[None] if self.packed else None
            out = causal_attention(
                mixer, *qkv, segment_ids=ids, window=window_of(mixer, self.window), **options
            )
        else:
            out = self._attend_to_past(mixer, *qkv, **options)
        return out, dataclasses.replace(self, kept=tuple(stored))

    def recur(self, scan: Scan) -> tuple[jax.Array, Self]:
        out, state = scan(self.kept, segment_ids=None, lengths=(self.piece.parts >= 0).sum(keepdims=True))
        return out, dataclasses.replace(self, kept=state)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 4), compiler_options=repeatable.COMPILER_OPTIONS)
def prefill(
    config: ModelConfig,
    window: int | None,
    fp8_cache: bool,
    params: Params,
    packed: bool,
    piece: PrefillPiece,
    past: list[Any] | None,
) -> list[Any]:
    """For each layer, the keys and values as `[1, seq, kv_heads, dim]`, or the state after the last token.

    `past` is the like of the tokens that come before every part. A piece may have several parts only if
    `packed`, and if no layer is recurrent, since such a layer gives one state a row.
    """
    contexts = [
        PieceContext(kept, piece, packed, window, fp8_cache) for kept in past or [None] * config.layers
    ]
    _, contexts, _ = run_layers(config, params, piece.tokens[None], contexts, recompute=False, fp8=False)
    return [context.kept for context in contexts]
