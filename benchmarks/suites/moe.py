"""Grouped GEMMs against PyTorch and tokamax, and `xt.moe` against the GPU's dense rate and bandwidth."""

import functools
import importlib.util
import math

import jax
import jax.numpy as jnp
import numpy as np

import xtrain_jax as xt
from benchmarks.harness.case import Case, Goal, normal, share_of_copy, speedup, with_flags
from benchmarks.peers import tokamax_peer, torch_timer

FORWARD, BOTH = "Grouped GEMMs", "Grouped GEMMs with their gradients"
SUSTAINED, FEW = "Experts with their gradients, sustained", "int4 experts, few tokens"
ROWS, K, N, GROUPS = 65536, 2048, 1536, 64
TOKENS, DENSE = 32768, 8192
SHARES = {
    "drawn at random": np.full(GROUPS, 1 / GROUPS),
    "skewed": np.random.default_rng(0).dirichlet(np.ones(GROUPS)),
}
# The width, an expert's width, the experts, and how many of them a token takes.
COARSE, FINE, RESIDENT = (4096, 2048, 64, 4), (2048, 768, 128, 8), (6144, 2048, 64, 8)


def with_gradients(function):
    def both(cotangent, *args):
        y, pull_back = jax.vjp(function, *args)
        return y, *(gradient for gradient in pull_back(cotangent) if gradient.dtype != jax.dtypes.float0)

    return both


def _padded(ids, experts):
    """For each expert the positions of its `ids`, padded with one out of range to as many as the most has."""
    positions = [np.flatnonzero(ids == expert) for expert in range(experts)]
    most = -(-max(map(len, positions)) // 8) * 8
    return np.stack([np.pad(p, (0, most - len(p)), constant_values=ids.size) for p in positions])


def _rows(x, positions):
    return x.astype(jnp.float32).at[positions].get(mode="fill", fill_value=0).astype(x.dtype)


def grouped_cases(kind):
    sizes = np.random.default_rng(0).multinomial(ROWS, SHARES[kind])
    name = f"{ROWS}×{K}×{N}, {GROUPS} groups {kind} ({sizes.min()} to {sizes.max()} rows)"

    def inputs():
        return normal(0, (ROWS, K)), normal(1, (GROUPS, K, N)), jnp.int32(sizes)

    def reference(x, w, _):
        positions = _padded(np.repeat(np.arange(GROUPS), sizes), GROUPS)
        return (_rows(x, positions) @ w).reshape(-1, N)[np.flatnonzero(positions < ROWS)]

    contestants = {"ours": xt.grouped_matmul}
    if tokamax_peer.INSTALLED:
        contestants["tokamax"] = lambda *args: tokamax_peer.library().ragged_dot(*args)
    torch = {"PyTorch": functools.partial(torch_timer.start, "benchmarks.peers.torch_grouped", K, N, *sizes)}
    yield Case(
        name,
        inputs,
        contestants,
        tolerance=4e-3,  # one rounding to bfloat16 on each side
        reference=reference,
        flops=2 * ROWS * K * N,
        foreign=torch if importlib.util.find_spec("torch") else {},
        group=FORWARD,
    )
    yield Case(
        f"{name}, with gradients",
        lambda: (normal(2, (ROWS, N)), *inputs()),
        {peer: with_gradients(function) for peer, function in contestants.items()},
        tolerance=4e-3,
        reference=with_gradients(reference),
        inexact=["tokamax"],  # 0.0.17 on JAX 0.11.2
        flops=6 * ROWS * K * N,
        group=BOTH,
    )


def routing(tokens, experts, top_k):
    """Distinct experts for each token, all equally likely."""
    return np.random.default_rng(0).random((tokens, experts)).argsort(1)[:, :top_k].astype(np.int32)


def _name(tokens, d, f, experts, top_k):
    return f"{tokens} token{'s' * (tokens > 1)}, {d}→{f}, top {top_k} of {experts}"


def _layer_inputs(ids, d, f, experts):
    stacks = (normal(i, (experts, k, n), scale=k**-0.5) for i, (k, n) in enumerate([(d, f), (d, f), (f, d)]))
    weights = jax.nn.softmax(normal(3, ids.shape, jnp.float32))
    return normal(4, (len(ids), d)), jnp.asarray(ids), weights, *stacks


def layer_case(d, f, experts, top_k):
    """Timed by the wall clock over a chain of calls, long enough for the GPU to reach its power limit."""
    ids = routing(TOKENS, experts, top_k)

    def reference(x, _, weights, gate, up, down):
        slots = _padded(ids.ravel(), experts)
        rows = _rows(x, slots // top_k)
        results = (jax.nn.silu(rows @ gate) * (rows @ up)) @ down * _rows(weights.ravel(), slots)[..., None]
        return jnp.zeros(x.shape, results.dtype).at[slots // top_k].add(results).astype(x.dtype)

    def inputs():
        args = normal(5, (TOKENS, d)), *_layer_inputs(ids, d, f, experts)
        return tuple(jnp.zeros_like(x) for x in args if x.dtype != jnp.int32), *args

    return Case(
        _name(TOKENS, d, f, experts, top_k),
        inputs,
        {"ours": lambda last_results, *args: with_gradients(xt.moe)(*args)},
        tolerance=1e-2,  # up to five roundings to bfloat16 on each side
        reference=lambda last_results, *args: with_gradients(reference)(*args),
        flops=18 * ids.size * d * f,
        chained=True,
        group=SUSTAINED,
    )


def dense_case():
    return Case(
        f"for comparison, a dense {DENSE}³ GEMM",
        lambda: tuple(normal(seed, (DENSE, DENSE)) for seed in range(3)),
        {"cuBLAS": lambda last_result, a, b: a @ b},
        compilers={"cuBLAS": with_flags(xla_gpu_enable_triton_gemm=False)},
        tolerance=0,
        flops=2 * DENSE**3,
        chained=True,
        group=SUSTAINED,
    )


def few_tokens_case(tokens, d, f, experts, top_k, group=64):
    """One token's experts are three times the size of the L2 cache, so no call finds them there."""
    ids = routing(tokens, experts, top_k)

    def stack(seed, k, n):
        codes = xt.quantize(jnp.zeros((k, n)), group_size=group).codes
        codes = jax.random.bits(
            jax.random.key(seed, impl="rbg"), (experts, *codes.shape), f"u{codes.itemsize}"
        ).view(codes.dtype)
        return xt.QuantizedArray(
            codes, normal(seed, (experts, k // group, n), jnp.float32, 0.2 * k**-0.5), group, (0, 0)
        )

    def inputs():
        return *_layer_inputs(ids, d, f, experts)[:3], stack(6, d, f), stack(7, d, f), stack(8, f, d)

    def reference(x, ids, weights, *stacks):
        def one(slot):
            row, expert = slot
            gate, up, down = (jax.tree.map(lambda leaf: leaf[expert], w).dequantize() for w in stacks)
            hidden = jax.nn.silu((row[:, None] * gate).sum(0)) * (row[:, None] * up).sum(0)
            return (hidden[:, None] * down).sum(0)

        results = jax.lax.map(one, (x.repeat(top_k, 0), ids.ravel()))
        return (results.reshape(*ids.shape, d) * weights[..., None]).sum(1)

    return Case(
        _name(tokens, d, f, experts, top_k) + f", groups of {group}",
        inputs,
        {"ours": xt.moe},
        tolerance=1e-2,
        reference=reference,
        bytes=len(np.unique(ids)) * 3 * (d * f // 2 + 4 * d * f // group),
        group=FEW,
    )


def cases():
    for kind in SHARES:
        yield from grouped_cases(kind)
    yield from (layer_case(*COARSE), layer_case(*FINE), dense_case())
    yield from (few_tokens_case(tokens, *RESIDENT) for tokens in (1, 2, 4, 8))


def _over(group, peer, rows, _):
    return min(speedup(row, peer) if peer in row["us"] else math.nan for row in rows if row["group"] == group)


def _share_of_dense(rows, _):
    rates = {row["name"]: row["flops"] / min(row["us"].values()) for row in rows if row["group"] == SUSTAINED}
    return rates[_name(TOKENS, *COARSE)] / rates[dense_case().name]


def _bandwidth(rows, limits):
    return min(share_of_copy(row, limits) for row in rows if row["group"] == FEW)


TARGETS = [
    Goal(
        "grouped_matmul over PyTorch, worse of two routings",
        0.97,
        functools.partial(_over, FORWARD, "PyTorch"),
    ),
    Goal(
        "grouped_matmul with gradients over tokamax, worse of two",
        2,
        functools.partial(_over, BOTH, "tokamax"),
    ),
    Goal("moe with gradients, 4096→2048, share of the sustained dense rate", 0.9, _share_of_dense),
    Goal("moe with int4 experts, 1 to 8 tokens, share of copy, worst", 0.8, _bandwidth),
]
