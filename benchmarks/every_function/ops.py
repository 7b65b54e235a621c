"""The GEMMs, row-wise ops, look-ups, fused layers, heads and experts."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

import xtrain_jax as xt
from benchmarks.every_function.pair import HEAD, CallPair, Pairs
from benchmarks.suites import kl, layers, loss, rowwise
from xtrain_jax.models.experts import Routing

PAIRS = Pairs()
EXPERTS, TOP_K = 8, 2


@PAIRS.add("matmul")
def _matmul(s):
    return CallPair(xt.matmul, jnp.matmul, (s.rows(), s.matrix(2 * s.width)), 2)


@PAIRS.add("matmul, batched")
def _batched_matmul(s):
    """The scores of a ViT's heads."""
    return CallPair(xt.matmul, jnp.matmul, (s.normal(s.gemms, 197, HEAD), s.normal(s.gemms, HEAD, 197)), 2)


@PAIRS.add("rms_norm")
def _rms_norm(s):
    return CallPair(xt.rms_norm, rowwise.rms_norm, (s.rows(), s.gain()), 2)


@PAIRS.add("add_rms_norm")
def _add_rms_norm(s):
    args = s.rows(), s.rows(), s.gain()
    return CallPair(xt.add_rms_norm, lambda x, y, weight: rowwise.add_rms_norm(x, weight, y), args, 3)


@PAIRS.add("gated_rms_norm")
def _gated_rms_norm(s):
    def plain(x, gate, weight):
        return rowwise.silu_mul(gate, layers.plain_norm(x, weight))

    return CallPair(xt.gated_rms_norm, plain, (*s.sequences(s.heads, s.heads), s.normal(HEAD)), 3)


@PAIRS.add("layer_norm")
def _layer_norm(s):
    def plain(x, weight, bias):
        """In two passes, as ours, so that a large mean does not cancel the variance."""
        upcast = x.astype(jnp.float32)
        unit = (upcast - upcast.mean(-1, keepdims=True)) * lax.rsqrt(upcast.var(-1, keepdims=True) + 1e-5)
        return (unit * weight + bias).astype(x.dtype)

    return CallPair(xt.layer_norm, plain, (s.rows(), s.gain(), s.gain()), 3)


@PAIRS.add("rope")
def _rope(s):
    return CallPair(xt.rope, layers.plain_rope, (s.normal(s.tokens, s.heads, HEAD), s.ids(2048, s.tokens)), 1)


@PAIRS.add("rope_qkv")
def _rope_qkv(s):
    def plain(qkv, positions):
        q, k, v = jnp.split(qkv, [s.heads, s.heads + s.kv_heads], 1)
        return layers.plain_rope(q, positions), layers.plain_rope(k, positions), v

    args = s.normal(s.tokens, s.heads + 2 * s.kv_heads, HEAD), s.ids(2048, s.tokens)
    return CallPair(functools.partial(xt.rope_qkv, kv_heads=s.kv_heads), plain, args, 1)


@PAIRS.add("silu_mul")
def _silu_mul(s):
    return CallPair(xt.silu_mul, rowwise.silu_mul, (s.rows(), s.rows()), 2)


@PAIRS.add("embed")
def _embed(s):
    return CallPair(xt.embed, functools.partial(jnp.take, axis=0), (s.table(), s.labels()), 1)


@PAIRS.add("rows_add")
def _rows_add(s):
    return CallPair(
        lambda x, values, rows: xt.rows_add(x, rows, values),
        lambda x, values, rows: x.at[rows].add(values),
        (s.table(), s.rows(), s.labels()),
        2,
    )


@PAIRS.add("linear")
def _linear(s):
    args = s.rows(), s.matrix(2 * s.width), s.normal(2 * s.width)
    return CallPair(xt.linear, lambda x, w, bias: x @ w + bias, args, 3)


@PAIRS.add("norm_mlp")
def _norm_mlp(s):
    args = s.rows(), s.gain(), s.matrix(2 * s.width), s.matrix(s.width)
    return CallPair(xt.norm_mlp, layers.plain_mlp, args, 4)


@PAIRS.add("norm_qkv")
def _norm_qkv(s):
    args = s.rows(), s.gain(), s.matrix((s.heads + 2 * s.kv_heads) * HEAD)
    return CallPair(*layers.qkv_contestants(s.tokens, s.heads, s.kv_heads).values(), args, 3)


@PAIRS.add("accumulate_gradient")
def _accumulate_gradient(s):
    def plain(total, x, dy):
        return total + jnp.matmul(x.T, dy, preferred_element_type=total.dtype)

    return CallPair(xt.accumulate_gradient, plain, (s.wide(s.width, s.width), s.rows(), s.rows()), 0)


@PAIRS.add("linear_cross_entropy")
def _linear_cross_entropy(s):
    plain = functools.partial(loss.plain, transpose_table=False)
    return CallPair(xt.linear_cross_entropy, plain, (s.rows(), s.table(), s.labels()), 2)


@PAIRS.add("linear_kl_divergence")
def _linear_kl_divergence(s):
    return CallPair(xt.linear_kl_divergence, kl.plain, (s.rows(), s.table(), s.rows(), s.table()), 2)


@PAIRS.add("grouped_matmul")
def _grouped_matmul(s):
    sizes = jnp.bincount(s.ids(EXPERTS, s.tokens), length=EXPERTS)
    return CallPair(xt.grouped_matmul, lax.ragged_dot, (s.rows(), s.matrix(EXPERTS, s.width // 2), sizes), 2)


@PAIRS.add("moe")
def _moe(s):
    def plain(x, weights, gate, up, down, ids):
        order, sizes = jnp.argsort(ids.ravel()), jnp.bincount(ids.ravel(), length=len(gate))
        rows, gemm = x[order // TOP_K], functools.partial(lax.ragged_dot, group_sizes=sizes)
        results = gemm(jax.nn.silu(gemm(rows, gate)) * gemm(rows, up), down)
        return (results[jnp.argsort(order)].reshape(*ids.shape, -1) * weights[..., None]).sum(1)

    gate, up, down = (s.matrix(EXPERTS, s.width // 2) for _ in range(3))
    args = s.rows(), s.normal(s.tokens, TOP_K), gate, up, down.mT, s.ids(EXPERTS, s.tokens, TOP_K)
    return CallPair(lambda x, weights, *rest: xt.moe(x, rest[3], weights, *rest[:3]), plain, args, 5)


@PAIRS.add("top_k_router")
def _top_k_router(s):
    def plain(logits):
        probabilities = jax.nn.softmax(logits)
        weights, ids = lax.top_k(probabilities, TOP_K)
        return ids, weights / weights.sum(-1, keepdims=True), probabilities

    return CallPair(lambda logits: xt.top_k_router(logits, TOP_K), plain, (s.wide(s.tokens, 8 * EXPERTS),), 1)


@PAIRS.add("load_balancing_loss")
def _load_balancing_loss(s):
    def ours(probabilities, ids, weights):
        return xt.load_balancing_loss(Routing(ids, weights, probabilities))

    def plain(probabilities, ids, _):
        shares = jnp.bincount(ids.ravel(), length=probabilities.shape[1]) / len(ids)
        return len(shares) * (shares * probabilities.mean(0)).sum()

    ids, weights, probabilities = xt.top_k_router(s.wide(s.tokens, 8 * EXPERTS), TOP_K)
    return CallPair(ours, plain, (probabilities, ids, weights), 1)
