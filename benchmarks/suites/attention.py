"""Causal attention with its backward pass, beside cuDNN and, where installed, tokamax and FlexAttention."""

import functools
import importlib.util

import jax
import jax.numpy as jnp
import numpy as np

import xtrain_jax as xt
from benchmarks.harness.case import Case, Goal, normal, requiring, worst
from benchmarks.peers import attention_variants, cudnn_packed, tokamax_peer, torch_timer

# Batch, length, heads, key heads, head size.
LISTED = [(8, 2048, 16, 8, 128), (8, 2048, 32, 8, 64), (2, 8192, 32, 8, 128)]
OTHERS = [(16, 2048, 9, 3, 64), (4, 2048, 8, 4, 256)]
FLEX = "FlexAttention"
# By peer, the length of the rows that cuDNN is given: the batch's own, and some that just hold any document.
CUDNN_ROWS = {"cuDNN packed": 8192, "cuDNN packed in short rows": 1024}
CAUSAL, DOCUMENTS = "Causal attention with gradients", "Attention with gradients, packed documents"
OTHER_HEADS = f"{CAUSAL}, other heads"
TOLERANCE = 1e-2  # a few roundings of bfloat16, in the weights and in the result


def ours(q, k, v, ids=None):
    return xt.attention(q, k, v, is_causal=True, segment_ids=ids)


def cudnn(q, k, v, mask=None):
    return jax.nn.dot_product_attention(q, k, v, mask=mask, is_causal=True, implementation="cudnn")


def with_dense_mask(q, k, v, ids):
    return cudnn(q, k, v, ids[:, None, :, None] == ids[:, None, None])


def tokamax(q, k, v):
    return tokamax_peer.library().dot_product_attention(q, k, v, is_causal=True, implementation="mosaic")


def with_gradients(attend, cotangent, q, k, v, *masks):
    out, pull = jax.vjp(lambda *qkv: attend(*qkv, *masks), q, k, v)
    return out, pull(cotangent)


def arrays(batch, length, heads, kv_heads, dim):
    return tuple(normal(i, (batch, length, n, dim)) for i, n in enumerate((heads, heads, kv_heads, kv_heads)))


def case(group, shape, inputs, peers, scores, **options):
    """Seven GEMMs, each of `2 · dim` operations for each of a head's `scores`."""
    batch, length, heads, kv_heads, dim = shape
    return Case(
        f"{batch}×{length}, {heads}/{kv_heads} heads of {dim}",
        inputs,
        {name: functools.partial(with_gradients, f) for name, f in (peers | {"ours": ours}).items()},
        TOLERANCE,
        flops=14 * scores * heads * dim,
        group=group,
        **options,
    )


def causal(group, shape, peers):
    named = {f.__name__: f for f in peers}
    return case(group, shape, functools.partial(arrays, *shape), named, shape[0] * shape[1] ** 2 / 2)


def flex_attention(variant: str) -> dict:
    """For `Case.foreign`."""
    start = functools.partial(torch_timer.start, "benchmarks.peers.torch_flex", variant)
    return {FLEX: start} if importlib.util.find_spec("torch") else {}


def packed(cudnn_rows=CUDNN_ROWS):
    """The peers' offsets and block mask are made beforehand, and are not timed."""
    ((name, variant),) = attention_variants.PACKED.items()
    (ids,) = variant.arrays(*variant.shape)

    def with_layout(row_length, *args):
        return *args[:-1], *map(jnp.asarray, cudnn_packed.layout(ids, row_length))

    return case(
        DOCUMENTS,
        variant.shape,
        lambda: (*arrays(*variant.shape), jnp.asarray(ids)),
        dict.fromkeys(cudnn_rows, cudnn_packed.attention),
        sum(float((np.bincount(row) ** 2).sum()) / 2 for row in ids),
        reference=functools.partial(with_gradients, with_dense_mask),
        prepare={peer: functools.partial(with_layout, length) for peer, length in cudnn_rows.items()},
        foreign=flex_attention(name),
    )


def cases():
    peers = [cudnn, tokamax] if tokamax_peer.INSTALLED else [cudnn]
    return [
        *(causal(CAUSAL, shape, peers) for shape in LISTED),
        packed(),
        *(causal(OTHER_HEADS, shape, [cudnn]) for shape in OTHERS),
    ]


def reported(row):
    if row["group"] != DOCUMENTS:
        return row
    us = {"cuDNN with a dense mask" if who == "cudnn" else who: us for who, us in row["us"].items()}
    return requiring(row | dict(us=us), "us", *CUDNN_ROWS, FLEX)


TARGETS = [
    Goal("Attention with backward, over the faster peer on the worst of three shapes", 1.1, worst(CAUSAL)),
    Goal(
        "Attention on packed documents, over cuDNN's packed layout and FlexAttention", 1.1, worst(DOCUMENTS)
    ),
]
