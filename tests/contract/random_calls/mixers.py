"""Random calls of the ops that mix tokens: attention, the gated delta rule and its convolution."""

import math

import jax.numpy as jnp
import numpy as np

from tests.contract.random_calls.draw import Form, call
from tests.contract.random_calls.gemms import ACTIVATIONS


def distance_penalty(slopes):
    return lambda score, batch, head, query, key: score - slopes[head] * jnp.log1p(abs(query - key) / 64)


def wavy(score, batch, head, query, key):
    return score + jnp.sin(score + (batch + head) % 3) / 2


def stripes(batch, head, query, key):
    return (batch + head + query + key) % 3 > 0


def blocks(batch, head, query, key):
    """Whole tiles are hidden."""
    return (query // 96 + key // 80) % 3 != 1


def score_options(draw, batch, heads, *positions):
    """Those that attention and decoding share. Half of the calls have none that programs the scores."""
    options = dict(scale=draw.maybe(draw.one_of(0.05, -0.1)), return_lse=draw.maybe(True, 0.2))
    shape = draw.broadcast(*batch, heads, *positions)
    learnt = Form(distance_penalty, distance_penalty, (draw.normal(heads, std=0.5, dtype=draw.wide),))
    programmed = dict(
        soft_cap=draw.maybe(2.0),
        sinks=draw.maybe(draw.vector(heads)),
        bias=draw.maybe(draw.normal(*shape, dtype=draw.one_of(draw.dtype, draw.wide))),
        mask=draw.maybe(draw.booleans(*draw.broadcast(*batch, heads, *positions)), 0.2),
        score_mod=draw.maybe(draw.one_of(wavy, learnt)),
        mask_mod=draw.maybe(draw.one_of(stripes, blocks)),
    )
    return options | (draw.maybe(programmed, 0.5) or {})


def window(draw, most):
    """A number, or an array."""
    size = draw.size(max(most, 1), max(most, 1), least=1)
    return draw.maybe(draw.one_of(size, size, draw.integers(low=size, below=size + 1)))


def attention(draw):
    draw.prefer("bfloat16", "float16")
    batch, (heads, kv_heads), dim = draw.batch(), draw.heads(), draw.head_size()
    keys, v_dim = draw.size(280, 16384), draw.maybe(draw.head_size(), 0.2) or dim
    queries = keys if draw.chance(0.7) else draw.size(280, 16384)
    draw.budget(*batch, heads, queries, keys)
    draw.budget(*batch, heads, max(queries, keys), max(dim, v_dim))
    dropout = dict(dropout=0.2, dropout_mask=draw.booleans(*draw.broadcast(*batch, heads, queries, keys)))
    return call(
        "attention",
        draw.normal(*batch, queries, heads, dim),
        *(draw.normal(*batch, keys, kv_heads, x) for x in (dim, v_dim)),
        is_causal=draw.chance(0.6),
        segment_ids=draw.maybe(draw.segment_ids(*batch, keys)) if queries == keys else None,
        kv_lengths=draw.maybe(draw.integers(*batch, below=keys + 1)),
        window=window(draw, keys),
        **score_options(draw, batch, heads, queries, keys),
        **(draw.maybe(dropout, 0.08) or {}),
    )


def decode_attention(draw):
    draw.prefer("bfloat16", "float16")
    (heads, kv_heads), dim, is_fp8 = draw.heads(), draw.head_size(), draw.chance(0.2)
    dims, draw.has_gradients = (
        (dim, draw.maybe(draw.head_size(), 0.2) or dim),
        not is_fp8 and draw.chance(0.1),
    )
    if draw.chance(0.5):
        batch, width, page = (
            (draw.size(3, 256),),
            draw.size(4, 128, least=1),
            draw.size(128, 512, multiple=64, least=1),
        )
        slots, count = width * page, batch[0] * width + draw.randint(1, 3)
        cache = kv_heads, count, page
        pages = draw.array(
            (*batch, width), "int32", lambda rng, s: rng.permutation(count)[: math.prod(s)].reshape(s)
        )
    else:
        batch, slots, pages = draw.batch(256), draw.size(600, 32768, least=1), None
        cache = *batch, kv_heads, slots
    draw.budget(*batch, heads, slots, max(dims) // (4 if draw.scale == "small" else 1))
    ring = draw.maybe(draw.one_of(True, draw.randint(1, slots)), 0.2)
    options = score_options(draw, batch, heads, slots if isinstance(ring, bool | None) else ring)
    if not isinstance(ring, bool | None):  # The textbook's have an entry for every slot.
        options |= dict(bias=None, mask=None)
    stored = "float8_e4m3fn" if is_fp8 else draw.dtype
    return call(
        "decode_attention",
        draw.normal(*batch, heads, dim),
        *(draw.normal(*batch, kv_heads, x, then=lambda x: np.asarray(x).astype(stored)) for x in dims),
        *(draw.normal(*cache, x, dtype=stored) for x in dims),
        draw.integers(*batch, below=slots * (3 if ring else 1)),
        pages=pages,
        ring=ring,
        window=None if ring else window(draw, slots),
        **options,
    )


def documents(draw, batch, seq):
    ids, lengths = draw.segment_ids(*batch, seq), draw.integers(*batch, below=seq + 1)
    return dict(segment_ids=draw.maybe(ids), lengths=draw.maybe(lengths))


def gated_delta_rule(draw):
    draw.prefer("bfloat16", "bfloat16", "float16")
    batch, (heads, key_heads), dk, dv = draw.batch(), draw.heads(), draw.head_size(), draw.head_size()
    seq, normalize_qk = 1 if draw.chance(0.15) else draw.size(200, 16384), draw.chance(0.5)
    draw.budget(*batch, seq, heads, dk, dv // (16 if draw.scale == "small" else 2))  # the textbook's states
    rate = draw.one_of(0.001, 0.05, 1.0)

    def stable(k):
        return k if normalize_qk else k / np.maximum(1, np.linalg.norm(k, axis=-1, keepdims=True))

    return call(
        "gated_delta_rule",
        draw.normal(*batch, seq, key_heads, dk),
        draw.normal(*batch, seq, key_heads, dk, then=stable),
        draw.normal(*batch, seq, heads, dv),
        draw.normal(*batch, seq, heads, dtype=draw.wide, then=lambda x: -rate * x * x),
        draw.normal(
            *batch, seq, heads, dtype=draw.one_of(draw.dtype, draw.wide), then=lambda x: 1 / (1 + x * x)
        ),
        initial_state=draw.maybe(draw.normal(*batch, heads, dk, dv, dtype=draw.wide), 0.5),
        normalize_qk=normalize_qk,
        scale=draw.maybe(0.7, 0.5),
        **documents(draw, batch, seq),
    )


def causal_conv(draw):
    batch, seq, channels, width = (
        draw.batch(),
        draw.size(70, 8192),
        draw.width(small=300),
        draw.one_of(1, 2, 3, 4, 4, 4, 9),
    )
    draw.budget(*batch, seq, channels, width)
    unit = draw.one_of(1, 64)
    cuts = {draw.randint(0, channels) // unit * unit for _ in range(2)} - {0, channels}
    return call(
        "causal_conv",
        draw.normal(*batch, seq, channels),
        draw.normal(width, channels, std=width**-0.5),
        *[draw.normal(channels)] * draw.chance(0.5),
        activation=draw.maybe(draw.choice(ACTIVATIONS)),
        initial_state=draw.maybe(draw.normal(*batch, width - 1, channels), 0.5),
        dtype=draw.maybe(draw.dtype),
        split=draw.maybe(tuple(sorted(cuts)) or None),
        **documents(draw, batch, seq),
    )
