"""Checking the arguments of `generate`."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from xtrain_jax.models.config import ModelConfig, checked_ids
from xtrain_jax.models.tokenizer import Tokenizer

_OPTIONAL = {"top_k", "top_p", "min_p", "vocab_size", "window", "max_memory"}  # These may be None.


def check_prompts(config: ModelConfig, prompts: Sequence[Sequence[int]]) -> list[np.ndarray]:
    """The prompts as arrays, after refusing any that the model cannot read."""
    rows = [checked_ids(f"prompt {i}", prompt, config.vocab_size) for i, prompt in enumerate(prompts)]
    for i, row in enumerate(rows):
        name = f"prompt {i}" if len(rows) > 1 else "The prompt"
        if row.ndim != 1:
            raise ValueError(
                f"prompts must be lists of token ids, but prompt {i} has shape {list(row.shape)}. "
                "For one prompt, pass [ids]."
            )
        if not row.size:
            raise ValueError(f"{name} is empty. Give at least one token to continue from.")
        if config.context is not None and row.size > config.context:
            raise ValueError(
                f"{name} has {row.size} tokens, but the model's context is {config.context}. Shorten it."
            )
    return rows


def _is_count(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and int(value) >= 1


def check_options(
    *,
    max_tokens: int | Sequence[int],
    temperature: float,
    top_p: float | None = None,
    min_p: float | None = None,
    repetition_penalty: float = 1.0,
    presence_penalty: float = 0.0,
    frequency_penalty: float = 0.0,
    max_memory: float | None = None,
    **counts: int | None,
) -> None:
    """Refuses options of `generate` that make no sense."""
    for budget in np.array(max_tokens, object, ndmin=1).tolist():
        if not isinstance(budget, numbers.Integral) or not 0 <= int(budget) < 2**30:
            raise ValueError(f"max_tokens must be a whole number from 0 to {2**30 - 1}; got {budget!r}.")
    rules = [
        ("temperature", temperature, lambda x: 0 <= x < math.inf, "a finite number of at least 0"),
        ("top_p", top_p, lambda x: 0 < x <= 1, "above 0 and at most 1"),
        ("min_p", min_p, lambda x: 0 <= x <= 1, "from 0 to 1"),
        ("repetition_penalty", repetition_penalty, lambda x: 0 < x < math.inf, "finite and above 0"),
        ("presence_penalty", presence_penalty, math.isfinite, "a finite number"),
        ("frequency_penalty", frequency_penalty, math.isfinite, "a finite number"),
        ("max_memory", max_memory, lambda x: x > 0, "a number of bytes above 0"),
    ]
    rules += [(*count, _is_count, "a whole number of at least 1, or left out") for count in counts.items()]
    for name, value, holds, wanted in rules:
        if value is None and name in _OPTIONAL:
            continue
        if isinstance(value, list | tuple) or getattr(value, "ndim", 0):
            raise ValueError(f"{name} must be one number for all prompts; got {value!r:.80}. Split the call.")
        if not (isinstance(value, numbers.Real | np.generic | np.ndarray | jax.Array) and holds(value)):
            raise ValueError(f"{name} must be {wanted}; got {value!r}.")


def checked_budgets(max_tokens: int | Sequence[int], prompts: int) -> list[int]:
    if np.shape(max_tokens) not in ((), (prompts,)):
        raise ValueError(
            f"max_tokens must be one number, or one for each of the {prompts} prompts; "
            f"got {np.size(max_tokens)}."
        )
    return np.broadcast_to(max_tokens, prompts).tolist()


def checked_key_data(key: Any, temperature: float, prompts: int) -> np.ndarray:
    """The words of one key, or a row of them for each prompt."""
    if temperature == 0:
        return np.zeros(0, np.uint32)
    keys: Any = key if isinstance(key, list | tuple) and key else [key]
    kinds = jax.dtypes.prng_key, jnp.uint32
    if not all(
        isinstance(x, jax.Array) and any(jnp.issubdtype(x.dtype, kind) for kind in kinds) for x in keys
    ):
        raise ValueError(
            f"Sampling at temperature {temperature} needs a random key; got {key!r}. "
            "Pass key=jax.random.key(0), or temperature=0 for the likeliest tokens."
        )
    data = np.array([np.asarray(jax.random.key_data(x)) for x in keys])
    data = data if keys is key else data[0]
    if data.shape[:-1] not in ((), (prompts,)):
        raise ValueError(
            f"key must be one key, or one for each of the {prompts} prompts; "
            f"got {list(data.shape[:-1])} keys."
        )
    return data


def checked_stop_strings(strings: str | Sequence[str] | None, tokenizer: Tokenizer | None) -> Sequence[str]:
    strings = [strings] if isinstance(strings, str) else [] if strings is None else list(strings)
    if not all(isinstance(string, str) and string for string in strings):
        raise ValueError(f"stop_strings must be strings that are not empty; got {strings!r:.80}.")
    if strings and tokenizer is None:
        raise ValueError("stop_strings are looked for in the text. Pass the model's tokenizer as tokenizer=.")
    return strings
