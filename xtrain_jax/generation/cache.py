"""The KV cache, with which a new token costs one position's work."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Integer

from xtrain_jax.generation.weights import with_prefetch_hints
from xtrain_jax.models.config import ModelConfig
from xtrain_jax.models.params import Params
from xtrain_jax.models.transformer import attention_setting, causal_attention, head_logits, run_layers
from xtrain_jax.ops.attention.decode import decode_attention

# Heads come before slots, as attention's GEMMs want them. XLA would otherwise transpose the whole cache.
type KeysValues = tuple[Float[Array, "batch kv_heads slots dim"], Float[Array, "batch kv_heads slots dim"]]
type Cache = list[KeysValues]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Prompts:
    """Attends within prompts that are padded at the end, where the causal mask hides it."""

    kv: KeysValues | None
    window: int | None = jax.tree.static()

    def positions(self, seq: int) -> jax.Array:
        return jnp.arange(seq)

    def attend(self, q: jax.Array, k: jax.Array, v: jax.Array) -> tuple[jax.Array, Self]:
        kv = k.swapaxes(1, 2), v.swapaxes(1, 2)
        return causal_attention(q, k, v, window=self.window), dataclasses.replace(self, kv=kv)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _NextToken:
    """Puts one token after the `lengths` slots that each row has filled, and attends to them all."""

    kv: KeysValues
    lengths: Integer[Array, " batch"]
    window: int | None = jax.tree.static()

    def positions(self, seq: int) -> jax.Array:
        return self.lengths[:, None]

    def attend(self, q: jax.Array, k: jax.Array, v: jax.Array) -> tuple[jax.Array, Self]:
        with attention_setting(q):
            out, *kv = decode_attention(q[:, 0], k[:, 0], v[:, 0], *self.kv, self.lengths, window=self.window)
        return out[:, None], dataclasses.replace(self, kv=tuple(kv))


def prefill(
    config: ModelConfig, params: Params, tokens: Integer[Array, "batch seq"], window: int | None = None
) -> Cache:
    """A cache with a slot for each of `tokens`. What padding leaves there is overwritten unseen."""
    contexts = [_Prompts(None, window)] * config.layers
    _, contexts, _ = run_layers(config, params, tokens, contexts, recompute=False, fp8=False)
    return [context.kv for context in contexts if context.kv]


def empty(config: ModelConfig, like: jax.Array, batch: int, slots: int) -> Cache:
    """A cache of no tokens, in the dtype of `like`."""
    zeros = jnp.zeros((batch, config.kv_heads, slots, config.head_dim), like.dtype)
    return [(zeros, zeros)] * config.layers


def extend(cache: Cache, slots: int) -> Cache:
    """`cache` with room for `slots` tokens a row."""
    return jax.tree.map(lambda x: jnp.pad(x, [(0, 0), (0, 0), (0, slots - x.shape[2]), (0, 0)]), cache)


def decode(
    config: ModelConfig,
    params: Params,
    cache: Cache,
    tokens: Integer[Array, " batch"],
    lengths: Integer[Array, " batch"],
    window: int | None = None,
) -> tuple[Float[Array, "batch vocab_size"], Cache]:
    """The logits, in at least float32, after each row's first `lengths` tokens and then its one of `tokens`.

    The cache gains those tokens, in place if it is donated or is carried by a loop.
    """
    params, contexts = with_prefetch_hints(params), [_NextToken(kv, lengths, window) for kv in cache]
    x, contexts, _ = run_layers(config, params, tokens[:, None], contexts, recompute=False, fp8=False)
    logits = head_logits(params, x[:, 0], jnp.promote_types(x.dtype, jnp.float32))
    return logits, [context.kv for context in contexts]
