"""Variants of attention, written once for us and for FlexAttention. `xp` is `jax.numpy` or `torch`."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Variant(NamedTuple):
    """`functions(xp, *arrays)` gives `score_mod` and `mask_mod`. If `learnt`, the first array is."""

    shape: tuple[int, int, int, int, int]  # batch, length, heads, key heads, head size
    functions: Callable
    arrays: Callable[..., tuple] = lambda *shape: ()
    learnt: bool = False


def causal(batch, head, query, key):
    return query >= key


def soft_cap(xp):
    return lambda score, batch, head, query, key: 30 * xp.tanh(score / 30), causal


def alibi(xp, slopes):
    return lambda score, batch, head, query, key: score + slopes[head] * (key - query), causal


def slopes(batch, length, heads, *_):
    return (np.float32(2 ** (-8 * np.arange(1, heads + 1) / heads)),)


def prefix(xp):
    return None, lambda batch, head, query, key: (query >= key) | (key < 1024)


def relative_bias(xp, table):
    def score_mod(score, batch, head, query, key):
        return score + table[head, xp.clip(key - query, -128, 128) + 128]

    return score_mod, None


def table(batch, length, heads, *_):
    return (np.random.default_rng(0).standard_normal((heads, 257), np.float32),)


def neighbourhood(xp):
    def mask_mod(batch, head, query, key):
        return (abs(query // 96 - key // 96) <= 6) & (abs(query % 96 - key % 96) <= 6)

    return None, mask_mod


def capped_window(xp):
    def mask_mod(batch, head, query, key):
        return (query >= key) & (query - key < 1024)

    return lambda score, batch, head, query, key: 50 * xp.tanh(score / 50), mask_mod


def prefixed_documents(xp, starts):
    """`starts` has where each token's document starts. Its first 256 tokens see one another."""

    def mask_mod(batch, head, query, key):
        start = starts[batch, query]
        return (start == starts[batch, key]) & ((query >= key) | (key < start + 256))

    return None, mask_mod


def document_starts(batch, length, *_):
    sizes = np.random.default_rng(0).integers(1024, 3072, (batch, math.ceil(length / 1024)))
    starts = sizes.cumsum(1) - sizes
    return (np.int32([row[np.searchsorted(row, np.arange(length), "right") - 1] for row in starts]),)


def documents(xp, ids):
    return None, lambda batch, head, query, key: (ids[batch, query] == ids[batch, key]) & (query >= key)


def document_ids(batch, length, *_):
    """Documents of 256 to 768 tokens."""
    sizes = np.random.default_rng(0).integers(256, 768, (batch, length))
    return (np.int32([np.searchsorted(ends, np.arange(length), "right") for ends in sizes.cumsum(1)]),)


def dilated_alibi(xp, slopes):
    def mask_mod(batch, head, query, key):
        return (abs(query - key) <= 768) & ((query - key) % 3 == 0)

    return lambda score, batch, head, query, key: score - slopes[head] * abs(key - query), mask_mod


LISTED = (4, 4096, 16, 8, 128)
TUNED = {
    "soft cap": Variant(LISTED, soft_cap),
    "ALiBi": Variant(LISTED, alibi, slopes),
    "prefix LM": Variant(LISTED, prefix),
}
UNTUNED = {
    "learnt relative bias": Variant((8, 2048, 12, 12, 64), relative_bias, table, learnt=True),
    "13×13 neighbourhood of 96×96": Variant((2, 9216, 8, 8, 64), neighbourhood),
    "soft cap in a window of 1024": Variant((2, 8192, 8, 4, 256), capped_window),
    "ALiBi in a dilated window": Variant((3, 5000, 20, 4, 128), dilated_alibi, slopes),
}
TRACED = {"documents with prefixes": Variant((2, 8192, 32, 8, 128), prefixed_documents, document_starts)}
PACKED = {"packed documents": Variant((2, 8192, 16, 8, 128), documents, document_ids)}
