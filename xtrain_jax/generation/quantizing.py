"""Quantising a whole model, on text that it writes itself or on the caller's."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Integer

from xtrain_jax.generation import cache
from xtrain_jax.models.calibration import calibrated_layers
from xtrain_jax.models.config import ModelConfig, checked_ids
from xtrain_jax.models.hf.config_file import CONFIG
from xtrain_jax.models.params import MATRICES, STACKS, Params, map_weights
from xtrain_jax.models.quantization import GROUP_SIZES, dequantize_params, quantize_each
from xtrain_jax.weights.protocol import dense
from xtrain_jax.weights.quantized import quantize

ROWS, MAX_OWN_SEQ = 128, 128  # Many short texts differ more than a few long ones.
MAX_SEQ = 512  # of the caller's text
TOKENS_PER_INPUT = 12  # of the matrix that has the most inputs


@functools.partial(jax.jit, static_argnames=("config", "seq"))
def sample_text(
    config: ModelConfig, params: Params, first: Integer[Array, " rows"], seq: int
) -> Integer[Array, "rows seq"]:
    """Draws at temperature 1, past any stop token. Unlike `generate`, it can be traced."""

    def step(carry: Any, place: jax.Array) -> tuple[Any, jax.Array]:
        kept, tokens = carry
        logits, kept = cache.decode(config, params, kept, tokens, jnp.full_like(tokens, place))
        drawn = jax.random.categorical(jax.random.fold_in(jax.random.key(0), place), logits)
        return (kept, drawn.astype(tokens.dtype)), tokens

    like = params.embedding.astype(cache.widest_dtype(params))
    start = cache.empty(config, like, len(first), seq), first
    return lax.scan(step, start, jnp.arange(seq, dtype=jnp.int32))[1].T


def _own_text(config: ModelConfig, params: Params) -> jax.Array:
    """Rows begin with arbitrary ids, for variety. If the model has a first token, half begin with that."""
    first = np.random.RandomState(0).randint(config.vocab_size, size=ROWS, dtype=np.int32)
    bos = (config.source_files or {}).get(CONFIG, {}).get("bos_token_id")  # pyright: ignore[reportAttributeAccessIssue]
    if bos in range(config.vocab_size):
        first[::2] = bos
    inputs = max(config.width, *(w.shape[0] for layer in params.layers for w in layer.matrices.values()))
    seq = min(-(-TOKENS_PER_INPUT * inputs // (8 * ROWS)) * 8, MAX_OWN_SEQ, config.context or MAX_OWN_SEQ)
    return sample_text(config, params, first, seq)


def _in_rows(config: ModelConfig, tokens: Sequence[int]) -> jax.Array:
    """The start of the text fills up the last row."""
    ids = checked_ids("calibration", tokens, config.vocab_size).ravel()
    if not ids.size:
        raise ValueError("calibration is empty. Give the ids of a few thousand tokens of text, or None.")
    seq = min(ids.size, MAX_SEQ, config.context or MAX_SEQ)
    return jnp.asarray(np.resize(ids, (-(-ids.size // seq), seq)))


def quantize_params(
    config: ModelConfig,
    params: Params,
    *,
    bits: int = 4,
    group_size: int | Literal["auto"] | None = "auto",
    last_layer_bits: int = 8,
    head_bits: int | None = 8,
    calibration: Sequence[int] | None = None,
) -> Params:
    """The model with its matrices in int4 or int8. Norms, biases, routers and the embedding stay as they are.

    For int4 the model first writes up to 16,384 tokens. It then reads them a layer at a time, and each matrix
    is rounded so that its errors cancel on them, as in GPTQ, and make up for those of the layers before it.

    Args:
      group_size: how many weights of a column share a scale, or None for all. `"auto"` is 32 for int4 and
        128 for int8.
      last_layer_bits: for the last layer, if that is more than `bits`. No later one makes up for its errors.
      head_bits: for the head, which suffers most from rounding. A tied model gains a quantised copy of its
        embedding. None leaves the head a plain array.
      calibration: the ids of a few thousand tokens of text like that which the model will meet, in place of
        its own. Without them, int8 is simply rounded.
    """
    if bits not in GROUP_SIZES or head_bits not in (*GROUP_SIZES, None):
        raise ValueError(f"bits must be 4 or 8, and head_bits 4, 8 or None; got {bits!r} and {head_bits!r}.")
    if last_layer_bits not in GROUP_SIZES:
        raise ValueError(f"last_layer_bits must be 4 or 8; got {last_layer_bits!r}.")
    if (size := group_size) not in ("auto", None) and not (isinstance(size, int) and size >= 1):
        raise ValueError(f'group_size must be a whole number of at least 1, "auto" or None; got {size!r}.')
    tokens = None if calibration is None else _in_rows(config, calibration)
    params = dequantize_params(config, params)
    widths = [bits] * (config.layers - 1) + [max(bits, last_layer_bits)]
    formats: Any = [dict(bits=x, group_size=GROUP_SIZES[x] if size == "auto" else size) for x in widths]
    if tokens is None and bits == 8:
        layers = map_weights(
            lambda _, name, w: quantize_each(w, **formats[0]), params, MATRICES + STACKS
        ).layers
    else:
        tokens = _own_text(config, params) if tokens is None else tokens
        layers = calibrated_layers(config, params, tokens, formats)

    head = params.head
    if head_bits is not None:
        table = params.embedding if head is None else dense(head, params.embedding.dtype)
        head = quantize(table.T, bits=head_bits, group_size=GROUP_SIZES[head_bits])
    return dataclasses.replace(params, layers=layers, head=head)
