"""The log-probabilities of several completions of one prompt, with that prompt computed once.

A row is the prompt, padded in front, and then each completion in a slot of its own. A slot begins with the
prompt's last token, so the head reads nothing but the slots.
"""

import dataclasses
import functools
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Integer

from pallas_kernels.formulas.dtypes import accumulation_dtype
from xtrain_jax.dispatch.checks import constant
from xtrain_jax.models.config import MixerConfig, ModelConfig
from xtrain_jax.models.layer import attention_setting, score_mod
from xtrain_jax.models.params import Params
from xtrain_jax.models.recompute import Recompute
from xtrain_jax.models.recurrent import Scan
from xtrain_jax.models.transformer import head_of, hidden_states, run_layers
from xtrain_jax.ops.attention.api import attention
from xtrain_jax.ops.cross_entropy.api import IGNORE_INDEX, linear_cross_entropy
from xtrain_jax.weights.fp8 import codes_as_leaves


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _SharedPrompt:
    """A token sees the `prefix` after its row's `padding`, and its own slot."""

    padding: Integer[Array, " batch"]
    prefix: int = jax.tree.static()
    slot: int = jax.tree.static()

    def _place(self, index: jax.Array) -> jax.Array:
        """Where the token would be, were its slot the first."""
        return jnp.where(index < self.prefix, index, self.prefix + (index - self.prefix) % self.slot)

    def positions(self, seq: int) -> jax.Array:
        return jnp.maximum(self._place(jnp.arange(seq, dtype=jnp.int32))[None] - self.padding[:, None], 0)

    def attend(self, mixer: MixerConfig, *qkv: jax.Array, **options: Any) -> tuple[jax.Array, Self]:
        def distance(batch: jax.Array, query: jax.Array, key: jax.Array) -> jax.Array:
            return self._place(query) - self._place(key)

        def sees(batch: jax.Array, head: jax.Array, query: jax.Array, key: jax.Array) -> jax.Array:
            in_own_slot = distance(batch, query, key) == query - key
            seen = (key >= self.padding[batch]) & ((key < self.prefix) | in_own_slot)
            return seen if mixer.window is None else seen & (distance(batch, query, key) < mixer.window)

        options |= dict(is_causal=True, mask_mod=sees, score_mod=score_mod(mixer, distance))
        with attention_setting(qkv[0]):
            return attention(*qkv, **options), self

    def recur(self, scan: Scan) -> tuple[jax.Array, Self]:
        raise AssertionError("A recurrent mixer's state cannot branch within a row.")


def _hidden_in_slots(
    config: ModelConfig,
    params: Params,
    prefixes: jax.Array,
    padding: jax.Array,
    slots: jax.Array,
    **options: Any,
) -> jax.Array:
    (batch, samples, slot), prefix = slots.shape, prefixes.shape[1]
    if len(config.attention_mixers) < config.layers:  # The prompt is repeated, after a document of padding.
        rows = jnp.concatenate([jnp.repeat(prefixes[:, None], samples, 1), slots], 2)
        ids = lax.broadcasted_iota(jnp.int32, rows.shape, 2) >= padding[:, None, None]
        return hidden_states(config, params, rows, segment_ids=ids.astype(jnp.int32), **options)[
            :, :, prefix:
        ]
    rows = jnp.concatenate([prefixes, lax.collapse(slots, 1)], 1)
    x, _, _ = run_layers(
        config, params, rows, [_SharedPrompt(padding, prefix, slot)] * config.layers, **options
    )
    return x[:, prefix:].reshape(batch, samples, slot, config.width)


@functools.partial(jax.jit, static_argnums=(0, 4, 5, 6))
def _log_probs(
    config: ModelConfig,
    params: Params,
    prompts: jax.Array,
    completions: jax.Array,
    temperature: float,
    recompute: bool | Recompute,
    fp8: bool,
) -> jax.Array:
    shifts = (prompts < 0).sum(1, dtype=jnp.int32)
    prompts = jnp.maximum(jax.vmap(jnp.roll)(prompts, shifts), 0)  # Their padding is now in front.
    last = jnp.broadcast_to(prompts[:, None, -1:], (*completions.shape[:2], 1))
    slots = jnp.concatenate([last, jnp.maximum(completions[..., :-1], 0)], 2)
    prefixes = jnp.roll(prompts, 1, 1)
    x = _hidden_in_slots(config, params, prefixes, shifts + 1, slots, recompute=recompute, fp8=fp8)
    head, transposed = head_of(params)
    return -linear_cross_entropy(
        x if temperature == 1 else (x.astype(accumulation_dtype(x.dtype)) / temperature).astype(x.dtype),
        head,
        jnp.where(completions < 0, IGNORE_INDEX, completions),
        soft_cap=config.logit_cap and config.logit_cap / temperature,
        transpose_table=transposed,
        reduction="none",
        fp8=fp8,
    )


def completion_log_probs(
    config: ModelConfig,
    params: Params,
    prompts: Integer[Array, "batch prompt"],
    completions: Integer[Array, "batch samples completion"],
    *,
    temperature: float = 1.0,
    recompute: bool | Recompute = False,
    fp8: bool = False,
) -> Float[Array, "batch samples completion"]:
    """The log-probability of each token of each completion, as `log_probs` gives it after its prompt.

    Pad both at the end with any negative number, for which the result is 0. Each prompt needs a token.
    It is computed once for all its completions, unless the model has recurrent mixers.

    Args:
      temperature: divides the logits, as it did when the completions were drawn.
      recompute, fp8: as for `loss`.
    """
    prompts, completions = jnp.asarray(prompts), jnp.asarray(completions)
    are_signed = all(jnp.issubdtype(x.dtype, jnp.signedinteger) for x in (prompts, completions))
    lengths = prompts.shape[1:] + completions.shape[2:]
    if not (
        are_signed and prompts.ndim == len(lengths) == 2 and len(prompts) == len(completions) and all(lengths)
    ):
        raise ValueError(
            "prompts must be signed integers [batch, tokens], and completions [batch, samples, tokens]; "
            f"got {prompts.dtype}{list(prompts.shape)} and {completions.dtype}{list(completions.shape)}."
        )
    if config.learnt_positions and config.context and sum(lengths) - 1 > config.context:
        raise ValueError(
            f"prompts and completions may read {config.context} positions, as many as the model has learnt; "
            f"got {lengths[0]} and {lengths[1]} tokens. Shorten them."
        )
    if not 0 < (temperature := constant("temperature", temperature)) < math.inf:
        raise ValueError(f"temperature must be positive and finite; got {temperature}.")
    ids = prompts.astype(jnp.int32), completions.astype(jnp.int32)
    return _log_probs(config, codes_as_leaves(params), *ids, temperature, recompute, fp8)
