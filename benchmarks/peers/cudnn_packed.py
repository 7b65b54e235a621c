"""Causal attention on documents in cuDNN's packed (ragged) layout, which `jax.nn` does not offer."""

import numpy as np
from jax._src.cudnn import fused_attention_stablehlo as cudnn


def layout(ids: np.ndarray, row_length: int) -> tuple[np.ndarray, np.ndarray]:
    """The lengths and offsets of the documents that start in each `row_length` tokens, padded with −1.

    cuDNN finds a document by its offset in the whole batch, so one may end in the next row. It sizes its grid
    and workspace for documents as long as a row, and none may be longer.
    """
    starts = np.flatnonzero(np.diff(ids, prepend=ids[:, :1] - 1))
    sizes, rows = np.diff(starts, append=ids.size), starts // row_length
    if sizes.max() > row_length:
        raise ValueError(f"A document of {sizes.max()} tokens does not fit rows of {row_length}.")
    places = np.arange(len(starts)) - np.searchsorted(rows, rows)
    lengths, offsets = np.full((2, ids.size // row_length, places.max() + 2), -1, np.int32)
    lengths[rows, places], offsets[rows, places] = sizes, starts % row_length
    return lengths[:, :-1], offsets


def attention(q, k, v, lengths, offsets):
    out = cudnn.dot_product_attention(
        *(x.reshape(len(lengths), -1, *x.shape[2:]) for x in (q, k, v)),
        q_seqlen=lengths,
        kv_seqlen=lengths,
        q_offsets=offsets,
        kv_offsets=offsets,
        scale=q.shape[-1] ** -0.5,
        mask_type=cudnn.MaskType.PADDING_CAUSAL,
    )
    return out.reshape(q.shape)
