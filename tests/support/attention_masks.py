"""Attention's masks, written out in full."""

import numpy as np


def seen(batch, queries, keys, *, is_causal=False, segment_ids=None, kv_lengths=None, window=None, **_):
    """Which keys each query sees, as `[batch, queries, keys]`."""
    lengths = np.full(batch, keys) if kv_lengths is None else kv_lengths
    ends = np.full(batch, keys) if queries == keys else lengths
    place = (ends[:, None] - np.arange(queries, 0, -1))[:, :, None]
    key = np.arange(keys)[None, None]
    mask = (key < lengths[:, None, None]) & (abs(place - key) < (window or np.inf))
    mask &= (key <= place) | (not is_causal)
    return mask if segment_ids is None else mask & (segment_ids[:, :, None] == segment_ids[:, None])


def documents(*rows):
    """Segment ids from each row's `(id, length)` pairs."""
    return np.int32([np.repeat(*np.transpose(row)) for row in rows])
