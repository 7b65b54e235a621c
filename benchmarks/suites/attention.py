"""Causal attention with its backward pass, beside cuDNN and, where it is installed, tokamax."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import xtrain_jax as xt
from benchmarks.harness.case import Case, Goal, normal, speedup
from benchmarks.peers import tokamax_peer

# Batch, length, heads, key heads, head size.
LISTED = [(8, 2048, 16, 8, 128), (8, 2048, 32, 8, 64), (2, 8192, 32, 8, 128)]
OTHERS = [(16, 2048, 9, 3, 64), (4, 2048, 8, 4, 256)]
PACKED, DOCUMENT = (2, 8192, 16, 8, 128), 512
CAUSAL, DOCUMENTS = "Causal attention with gradients", "Attention with gradients, packed documents"
OTHER_HEADS = f"{CAUSAL}, other heads"
TOLERANCE = 1e-2  # a few roundings of bfloat16, in the weights and in the result


def ours(q, k, v, ids=None):
    return xt.attention(q, k, v, is_causal=True, segment_ids=ids)


def cudnn(q, k, v, mask=None):
    return jax.nn.dot_product_attention(q, k, v, mask=mask, is_causal=True, implementation="cudnn")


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
        {f.__name__: functools.partial(with_gradients, f) for f in (*peers, ours)},
        TOLERANCE,
        flops=14 * scores * heads * dim,
        group=group,
        **options,
    )


def causal(group, shape, peers):
    return case(group, shape, functools.partial(arrays, *shape), peers, shape[0] * shape[1] ** 2 / 2)


def packed():
    """Documents of 256 to 768 tokens. cuDNN is given the same mask ready made."""
    batch, length = PACKED[:2]
    sizes = np.random.default_rng(0).integers(DOCUMENT // 2, DOCUMENT * 3 // 2, (batch, length))
    ids = np.stack([np.searchsorted(ends, np.arange(length), "right") for ends in sizes.cumsum(1)])
    return case(
        DOCUMENTS,
        PACKED,
        lambda: (*arrays(*PACKED), jnp.asarray(ids, jnp.int32)),
        [cudnn],
        sum(float((np.bincount(row) ** 2).sum()) / 2 for row in ids),
        prepare={"cudnn": lambda *args: (*args[:-1], args[-1][:, None, :, None] == args[-1][:, None, None])},
    )


def cases():
    peers = [cudnn, tokamax] if tokamax_peer.INSTALLED else [cudnn]
    return [
        *(causal(CAUSAL, shape, peers) for shape in LISTED),
        packed(),
        *(causal(OTHER_HEADS, shape, [cudnn]) for shape in OTHERS),
    ]


def min_speedup(group):
    return lambda rows, _: min(speedup(row) for row in rows if row["group"] == group)


TARGETS = [
    Goal(
        "Attention with backward, over the faster peer on the worst of three shapes",
        1.1,
        min_speedup(CAUSAL),
    ),
    Goal(
        "Attention on documents of about 512 tokens packed into 8192, over cuDNN",
        2.0,
        min_speedup(DOCUMENTS),
    ),
]
