"""The cache, with which a new token costs one position's work: keys and values, or a recurrent state.

The cache of a layer with a window is a ring buffer once it has that many slots: token `t` is in slot
`t % window`. Keys are stored rotated, so their order does not matter.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Integer, PyTree

from pallas_kernels.formulas.dtypes import accumulation_dtype
from xtrain_jax.generation.weights import with_prefetch_hints
from xtrain_jax.models.config import MixerConfig, ModelConfig
from xtrain_jax.models.layer import attention_setting, score_mod
from xtrain_jax.models.params import MATRICES, STACKS, Params, map_weights
from xtrain_jax.models.recurrent import RecurrentMixer, Scan
from xtrain_jax.models.transformer import head_logits, run_layers
from xtrain_jax.ops.attention.decode import decode_attention
from xtrain_jax.rewrite.chains import chained
from xtrain_jax.weights.protocol import LowRankSum, Matrix

# Heads come before slots, as attention's GEMMs want them. XLA would otherwise transpose the whole cache.
type KeysValues = tuple[Float[Array, "batch kv_heads slots dim"], Float[Array, "batch kv_heads slots dim"]]
type Cache = list[KeysValues | PyTree]  # for each layer
type PageTables = Mapping["CacheKind", Integer[Array, "batch width"]]

PAGE = 64  # slots
UNBOUNDED = 2**30


class CacheKind(NamedTuple):
    """The most slots that a layer keeps for a sequence, and the slots in a page."""

    slots: int
    page: int

    def pages(self, tokens: int) -> int:
        return -(-min(tokens, self.slots) // self.page)


STATE = CacheKind(1, 1)  # of a recurrent layer, which each token overwrites


def window_of(mixer: MixerConfig, window: int | None) -> int | None:
    """The narrower of the layer's and the caller's."""
    return min(filter(None, (mixer.window, window)), default=None)


def kinds(config: ModelConfig, window: int | None) -> tuple[CacheKind, ...]:
    """Of each layer."""
    return tuple(
        STATE if isinstance(mixer, RecurrentMixer) else CacheKind(window_of(mixer, window) or UNBOUNDED, PAGE)
        for mixer in config.layer_mixers
    )


def widest_dtype(params: Params) -> jnp.dtype:
    """Of the residual stream, and so of a cache. Norms, biases, LoRA factors and codes do not widen it."""
    dtypes = {x.dtype for x in (params.embedding, params.positions) if x is not None}

    def note(layer: int, name: str, w: Any) -> None:
        if isinstance(w, LowRankSum):
            note(layer, name, w.base)
        elif not isinstance(w, Matrix):
            dtypes.add(w.dtype)

    map_weights(note, params, MATRICES + STACKS)
    return jnp.result_type(*dtypes)


def empty(config: ModelConfig, like: jax.Array, batch: int, tokens: int, window: int | None = None) -> Cache:
    """A cache without pages, with room for so many `tokens` a row, in the dtype of `like`."""

    @functools.cache
    def of_layer(mixer: MixerConfig | RecurrentMixer) -> KeysValues | PyTree:
        if isinstance(mixer, RecurrentMixer):
            return mixer.empty_state(batch, like.dtype)
        shape = batch, config.kv_heads, min(tokens, window_of(mixer, window) or tokens), config.head_dim
        return (x := jnp.zeros(shape, like.dtype)), x

    return [of_layer(mixer) for mixer in config.layer_mixers]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _NextToken:
    """Puts one token after the `lengths` that each row has, and attends to them all."""

    kept: Any
    lengths: Integer[Array, " batch"]
    pages: Integer[Array, "batch width"] | None
    window: int | None = jax.tree.static()

    def positions(self, seq: int) -> jax.Array:
        return self.lengths[:, None]

    def attend(self, mixer: MixerConfig, *qkv: jax.Array, **options: Any) -> tuple[jax.Array, Self]:
        (q, k, v), (keys, values), lengths = (x[:, 0] for x in qkv), self.kept, self.lengths
        slots = keys.shape[2] * (1 if self.pages is None else self.pages.shape[1])
        if (window := window_of(mixer, self.window)) and window <= slots:
            slots = options["ring"] = window
        options |= dict(pages=self.pages)
        modified = score_mod(mixer, lambda batch, query, key: (query - key) % slots)
        with attention_setting(q):
            out, *kv = decode_attention(q, k, v, keys, values, lengths, score_mod=modified, **options)
        return out[:, None], dataclasses.replace(self, kept=tuple(kv))

    def recur(self, scan: Scan) -> tuple[jax.Array, Self]:
        out, state = scan(self.kept, segment_ids=None, lengths=None)
        return out, dataclasses.replace(self, kept=state)


def decode(
    config: ModelConfig,
    params: Params,
    cache: Cache,
    tokens: Integer[Array, " batch"],
    lengths: Integer[Array, " batch"],
    window: int | None = None,
    pages: PageTables | None = None,
) -> tuple[Float[Array, "batch vocab_size"], Cache]:
    """The logits, in at least float32, after each row's first `lengths` tokens and then its one of `tokens`.

    The cache gains those tokens, in place if it is donated or is carried by a loop. With `pages`, its keys
    and values are paged. A recurrent layer has a state for each row in any case.
    """
    tables = (pages[kind] if pages else None for kind in kinds(config, window))
    contexts = [_NextToken(kept, lengths, table, window) for kept, table in zip(cache, tables, strict=True)]
    params = with_prefetch_hints(params)
    x, contexts, _ = chained(
        lambda: run_layers(config, params, tokens[:, None], contexts, recompute=False, fp8=False)
    )
    logits = head_logits(config, params, x[:, 0], accumulation_dtype(x.dtype))
    return logits, [context.kept for context in contexts]
