"""Attention in its several forms, and the gated delta rule with its convolution."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import xtrain_jax as xt
from benchmarks.every_function.pair import HEAD, CallPair, Pairs
from benchmarks.peers import attention_variants, plain_delta

PAIRS = Pairs()
DOCUMENTS, TAPS = 4, 4


def _plain_attention(q, k, v, **masks):
    is_cudnn = jax.default_backend() == "gpu" and q.dtype.itemsize == 2
    return jax.nn.dot_product_attention(q, k, v, implementation="cudnn" if is_cudnn else "xla", **masks)


def _qkv(s):
    return s.sequences(s.heads, s.kv_heads, s.kv_heads)


def _attention(s, **masks):
    both = (functools.partial(f, **masks) for f in (xt.attention, _plain_attention))
    return CallPair(*both, _qkv(s), 3)


PAIRS["attention"] = _attention
PAIRS["attention, causal"] = functools.partial(_attention, is_causal=True)


@PAIRS.add("attention, packed")
def _packed_attention(s):
    def plain(q, k, v, ids):
        return _plain_attention(q, k, v, mask=ids[:, None, :, None] == ids[:, None, None], is_causal=True)

    def ours(q, k, v, ids):
        return xt.attention(q, k, v, segment_ids=ids, is_causal=True)

    return CallPair(ours, plain, (*_qkv(s), s.ids(DOCUMENTS, 2, s.seq).sort()), 3)


@PAIRS.add("attention, score_mod")
def _programmed_attention(s):
    """ALiBi, which `jax.nn` takes as a bias."""

    def ours(q, k, v, slopes):
        return xt.attention(q, k, v, score_mod=attention_variants.alibi(jnp, slopes)[0], is_causal=True)

    def plain(q, k, v, slopes):
        bias = slopes[:, None, None] * (jnp.arange(s.seq) - jnp.arange(s.seq)[:, None])
        return _plain_attention(q, k, v, bias=bias[None].astype(q.dtype), is_causal=True)

    return CallPair(ours, plain, (*_qkv(s), *jax.device_put(attention_variants.slopes(2, s.seq, s.heads))), 3)


@PAIRS.add("decode_attention")
def _decode_attention(s):
    def plain(q, k, v, keys, values, lengths):
        rows = jnp.arange(len(q))
        keys, values = keys.at[rows, :, lengths].set(k), values.at[rows, :, lengths].set(v)
        mask = jnp.arange(keys.shape[2]) <= lengths[:, None, None, None]
        out = jax.nn.dot_product_attention(q[:, None], keys.swapaxes(1, 2), values.swapaxes(1, 2), mask=mask)
        return out[:, 0], keys, values

    token = (s.normal(2, heads, HEAD) for heads in (s.heads, s.kv_heads, s.kv_heads))
    cache = (s.normal(2, s.kv_heads, s.tokens, HEAD) for _ in range(2))
    return CallPair(xt.decode_attention, plain, (*token, *cache, s.ids(s.tokens, 2)), 0)


def _delta_inputs(s, seq):
    q, k = (s.normal(2, seq, s.kv_heads, HEAD, scale=HEAD**-0.5) for _ in range(2))
    g, beta = jax.device_put(list(s.rng.random((2, 2, seq, s.heads), np.float32)))
    return q, k, s.normal(2, seq, s.heads, HEAD), -g / 10, beta, s.wide(2, s.heads, HEAD, HEAD)


def _our_delta_rule(*args):
    return xt.gated_delta_rule(*args[:-1], initial_state=args[-1])


@PAIRS.add("gated_delta_rule")
def _gated_delta_rule(s):
    """The plain form is always jitted, or its `scan` would compile at every call."""
    return CallPair(_our_delta_rule, jax.jit(plain_delta.gated_delta_rule), _delta_inputs(s, s.seq), 6)


@PAIRS.add("gated_delta_rule, one token")
def _delta_rule_step(s):
    def plain(q, k, v, g, beta, state):
        q, k = (jnp.repeat(x[:, 0, :, :, None], s.heads // s.kv_heads, 1) for x in (q, k))
        state *= jnp.exp(g[:, 0, :, None, None])
        state += k * (beta[:, 0, :, None] * (v[:, 0] - (k * state).sum(2)))[:, :, None]
        return (HEAD**-0.5 * (q * state).sum(2))[:, None].astype(v.dtype), state

    return CallPair(_our_delta_rule, plain, _delta_inputs(s, 1), 0)


@PAIRS.add("causal_conv")
def _causal_conv(s):
    def plain(x, weight):
        padded = jnp.pad(x, [(0, 0), (TAPS - 1, 0), (0, 0)]).astype(jnp.float32)
        total = sum(padded[:, tap : tap + s.seq] * weight[tap] for tap in range(TAPS))
        return jax.nn.silu(total).astype(x.dtype), x[:, 1 - TAPS :]

    return CallPair(xt.causal_conv, plain, (s.normal(2, s.seq, s.width), s.normal(TAPS, s.width)), 2)
