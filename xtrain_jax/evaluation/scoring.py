"""The log-likelihood of continuations, given their contexts.

Requests are packed into rows of one length, so one program serves them all. Those that differ only in their
last token, as the choices of a lettered question do, are read once. Only continuations get logits.
"""

from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.formulas.dtypes import accumulation_dtype
from xtrain_jax.models.config import ModelConfig, checked_ids
from xtrain_jax.models.params import Params
from xtrain_jax.models.transformer import head_logits, hidden_states
from xtrain_jax.weights.fp8 import without_codes

ROW_TOKENS = {"gpu": 8192, "cpu": 512}  # unless a request is longer
LOGIT_ROWS = 128  # that are held at once

type Ids = tuple[int, ...]


@jax.jit(static_argnums=0)
def _hidden(config: ModelConfig, params: Params, tokens: jax.Array, segment_ids: jax.Array) -> jax.Array:
    return hidden_states(config, params, tokens[None], segment_ids=segment_ids[None])[0]


@jax.jit(static_argnums=0)
def _scores(
    config: ModelConfig, params: Params, hidden: jax.Array, places: jax.Array, labels: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Each label's log-probability after its place, and whether it is the likeliest token there."""
    logits = head_logits(config, params, hidden[places], accumulation_dtype(hidden.dtype))
    log_probs = jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], 1)[:, 0]
    return log_probs, logits.argmax(1) == labels


def _rows(texts: Sequence[Ids], length: int) -> Iterator[list[Ids]]:
    """Each row takes the longest texts that are left, and then the shortest."""
    left = sorted(texts, key=len)
    low = 0
    while low < len(left):
        row, room = [], length
        while low < len(left) and len(left[low]) <= room:
            takes_longest = len(left[-1]) <= room
            row.append(left.pop() if takes_longest else left[low])
            low, room = low + (not takes_longest), room - len(row[-1])
        yield row


def score_continuations(
    config: ModelConfig,
    params: Params,
    requests: Sequence[tuple[Sequence[int], Sequence[int]]],
    on_finish: Callable[[int, tuple[float, bool]], object] = lambda index, score: None,
) -> list[tuple[float, bool]]:
    """For each context and continuation: its log-probability, and whether greedy decoding gives it."""
    readers: dict[Ids, list[int]] = {}
    for i, (context, continuation) in enumerate(requests):
        ids = checked_ids(f"request {i}", [*context, *continuation], config.vocab_size)
        if not len(context):
            raise ValueError(f"request {i} has an empty context. Give at least one token to continue from.")
        readers.setdefault(tuple(ids[:-1].tolist()), []).append(i)
    length = max(ROW_TOKENS.get(jax.default_backend(), 0), -(-max(map(len, readers), default=0) // 128) * 128)

    params, scores = without_codes(params), [(0.0, True)] * len(requests)
    for row in _rows(list(readers), length):
        sizes = list(map(len, row))
        spare = length - sum(sizes)
        tokens = np.array([token for text in row for token in text] + [0] * spare, np.int32)
        # Each token of padding is a document, so that it has a position which the model knows.
        segment_ids = np.repeat(np.arange(len(row) + spare, dtype=np.int32), sizes + [1] * spare)
        hidden = _hidden(config, params, tokens, segment_ids)

        ends = {
            i: end for text, end in zip(row, np.cumsum(sizes).tolist(), strict=True) for i in readers[text]
        }
        pairs = [
            pair for i, end in ends.items() for pair in enumerate(requests[i][1], end - len(requests[i][1]))
        ]
        pairs += [(0, 0)] * (LOGIT_ROWS - len(pairs) % LOGIT_ROWS)
        chunks = np.array(pairs, np.int32).reshape(-1, LOGIT_ROWS, 2)
        found = jax.device_get([_scores(config, params, hidden, *chunk.T) for chunk in chunks])
        bounds = np.cumsum([len(requests[i][1]) for i in ends])
        log_probs, are_greedy = (np.split(np.concatenate(x), bounds)[:-1] for x in zip(*found, strict=True))
        for i, own, is_greedy in zip(ends, log_probs, are_greedy, strict=True):
            if np.isnan(own).any():
                raise FloatingPointError(
                    "The model's logits are not finite. Check its weights, and use bfloat16, not float16."
                )
            scores[i] = float(own.sum(dtype=np.float64)), bool(is_greedy.all())
            on_finish(i, scores[i])
    return scores
