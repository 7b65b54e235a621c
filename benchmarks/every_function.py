"""Times each op as users call it, beside plain JAX: eager and jitted, alone and with gradients.

It runs on JAX's default device, a CPU too, by the wall clock, at sizes that no other benchmark has. It fails
if a result differs from plain JAX's, or if an eager call compiles again for a shape that it has seen.
"""

import argparse
import functools
import json
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import xtrain_jax as xt
from benchmarks.harness import workers
from benchmarks.harness.clock import seconds_a_call
from benchmarks.suites import layers, loss, rowwise

MODES = ("eager", "jitted", "eager with gradients", "jitted with gradients")
ROUNDS = {"cpu": (15, 0.05), "gpu": (7, 0.01)}  # how many, and the seconds that each contestant has in one
HEAD, EXPERTS, TOP_K = 64, 8, 2


class ProblemSize(NamedTuple):
    tokens: int
    width: int
    vocab: int


SIZES = {
    "cpu": {"small": ProblemSize(24, 128, 300), "large": ProblemSize(1200, 640, 9000)},
    "gpu": {"small": ProblemSize(200, 384, 3000), "large": ProblemSize(6000, 2560, 70000)},
}


class CallPair(NamedTuple):
    """Gradients are taken in the first `moving` of `args`."""

    ours: Callable
    plain: Callable
    args: tuple
    moving: int


def _layer_norm(x, weight, bias):
    """In two passes, as ours, so that a large mean does not cancel the variance."""
    upcast = x.astype(jnp.float32)
    unit = (upcast - upcast.mean(-1, keepdims=True)) * lax.rsqrt(upcast.var(-1, keepdims=True) + 1e-5)
    return (unit * weight + bias).astype(x.dtype)


def _attention(q, k, v, **masks):
    is_cudnn = jax.default_backend() == "gpu" and "mask" not in masks
    return jax.nn.dot_product_attention(q, k, v, implementation="cudnn" if is_cudnn else "xla", **masks)


def _decode_attention(q, k, v, keys, values, lengths):
    rows = jnp.arange(len(q))
    keys, values = keys.at[rows, :, lengths].set(k), values.at[rows, :, lengths].set(v)
    mask = jnp.arange(keys.shape[2]) <= lengths[:, None, None, None]
    return _attention(q[:, None], keys.swapaxes(1, 2), values.swapaxes(1, 2), mask=mask)[:, 0], keys, values


def _moe(x, weights, gate, up, down, ids):
    order, sizes = jnp.argsort(ids.ravel()), jnp.bincount(ids.ravel(), length=len(gate))
    rows, gemm = x[order // TOP_K], functools.partial(lax.ragged_dot, group_sizes=sizes)
    results = gemm(jax.nn.silu(gemm(rows, gate)) * gemm(rows, up), down)
    return (results[jnp.argsort(order)].reshape(*ids.shape, -1) * weights[..., None]).sum(1)


def _optax_step(tx, params, grads, state):
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state


def calls(size: ProblemSize, dtype) -> Iterator[tuple[str, CallPair]]:
    (tokens, d, vocab), rng = size, np.random.default_rng(0)

    def normal(*shape, dtype=dtype):
        return jnp.asarray(rng.standard_normal(shape, np.float32) / shape[-1] ** 0.25, dtype)

    def ids(below, *shape):
        return jnp.asarray(rng.integers(below, size=shape), jnp.int32)

    x, y, weight, w, table = (
        normal(tokens, d),
        normal(tokens, d),
        normal(d),
        normal(d, 2 * d),
        normal(vocab, d),
    )
    heads, labels, places = d // HEAD, ids(vocab, tokens), jnp.arange(tokens)
    q, k, v = (normal(2, tokens // 2, n, HEAD) for n in (heads, 2, 2))
    stacks, codes = [normal(EXPERTS, d, d) for _ in range(3)], xt.quantize(w)

    yield "matmul", CallPair(xt.matmul, jnp.matmul, (x, w), 2)
    yield "matmul, int4", CallPair(xt.matmul, lambda x, w: x @ w.dequantize(dtype), (x, codes), 1)
    yield "rms_norm", CallPair(xt.rms_norm, rowwise.rms_norm, (x, weight), 2)
    yield (
        "add_rms_norm",
        CallPair(xt.add_rms_norm, lambda x, y, w: rowwise.add_rms_norm(x, w, y), (x, y, weight), 3),
    )
    yield "layer_norm", CallPair(xt.layer_norm, _layer_norm, (x, weight, normal(d)), 3)
    yield "rope", CallPair(xt.rope, layers.plain_rope, (x.reshape(tokens, heads, HEAD), places), 1)
    yield "silu_mul", CallPair(xt.silu_mul, rowwise.silu_mul, (x, y), 2)
    yield "embed", CallPair(xt.embed, functools.partial(jnp.take, axis=0), (table, labels), 1)
    yield (
        "rows_add",
        CallPair(
            lambda x, values, rows: xt.rows_add(x, rows, values),
            lambda x, values, rows: x.at[rows].add(values),
            (table, x, labels),
            2,
        ),
    )
    yield (
        "attention",
        CallPair(*(functools.partial(f, is_causal=True) for f in (xt.attention, _attention)), (q, k, v), 3),
    )
    cache = (normal(2, 2, tokens, HEAD), normal(2, 2, tokens, HEAD), ids(tokens, 2))
    yield (
        "decode_attention",
        CallPair(xt.decode_attention, _decode_attention, (q[:, 0], k[:, 0], v[:, 0], *cache), 0),
    )
    plain_loss = functools.partial(loss.plain, transpose_table=False)
    yield "linear_cross_entropy", CallPair(xt.linear_cross_entropy, plain_loss, (x, table, labels), 2)
    yield "linear", CallPair(xt.linear, lambda x, w, bias: x @ w + bias, (x, w, normal(2 * d)), 3)
    yield "norm_mlp", CallPair(xt.norm_mlp, layers.plain_mlp, (x, weight, w, normal(d, d)), 4)
    yield "norm_qkv", CallPair(*layers.qkv_contestants(tokens, 2 * heads - 2, 1).values(), (x, weight, w), 3)
    total = normal(d, d, dtype=jnp.float32)
    yield (
        "accumulate_gradient",
        CallPair(
            xt.accumulate_gradient,
            lambda total, x, dy: total + jnp.matmul(x.T, dy, preferred_element_type=total.dtype),
            (total, x, y),
            0,
        ),
    )
    sizes = jnp.bincount(ids(EXPERTS, tokens), length=EXPERTS)
    yield "grouped_matmul", CallPair(xt.grouped_matmul, lax.ragged_dot, (x, stacks[0], sizes), 2)
    routed = (x, normal(tokens, TOP_K), *stacks, ids(EXPERTS, tokens, TOP_K))
    yield "moe", CallPair(lambda x, weights, *rest: xt.moe(x, rest[3], weights, *rest[:3]), _moe, routed, 5)

    tree, grads = ([normal(*a.shape, dtype=jnp.float32) for a in (table, w, weight)] for _ in range(2))
    clip = optax.clip_by_global_norm(1.0)
    ours, theirs = xt.adamw(1e-3, max_grad_norm=1.0), optax.chain(clip, optax.adamw(1e-3))
    yield "global_norm", CallPair(xt.global_norm, optax.tree.norm, (tree,), 1)
    yield (
        "clip_by_global_norm",
        CallPair(lambda g: xt.clip_by_global_norm(g, 1.0)[0], lambda g: clip.update(g, ())[0], (tree,), 1),
    )
    yield (
        "adamw",
        CallPair(
            lambda p, g, state, _: ours.step(p, g, state),
            lambda p, g, _, state: _optax_step(theirs, p, g, state),
            (tree, grads, ours.init(tree), theirs.init(tree)),
            0,
        ),
    )


def _in_mode(function: Callable, moving: int, mode: str) -> Callable:
    def with_gradients(*args):
        outputs, pull_back = jax.vjp(lambda *some: function(*some, *args[moving:]), *args[:moving])
        return outputs, pull_back(outputs)

    chosen = with_gradients if "gradients" in mode else function
    return jax.jit(chosen) if "jitted" in mode else chosen


def prepare(call: CallPair, mode: str, compilations: list) -> Callable[[], dict]:
    """Compiles and compares. Timed, the two take turns, and the speed-up is the median of the ratios."""
    both = [_in_mode(function, call.moving, mode) for function in (call.ours, call.plain)]
    got, want = (np.float64(jax.tree.leaves(function(*call.args))[0]) for function in both)
    agrees = bool(np.linalg.norm(got - want) < 2e-2 * np.linalg.norm(want))

    def measure() -> dict:
        count, seconds = ROUNDS[jax.default_backend()]
        compilations.clear()
        once = seconds_a_call(both[0], call.args, 1)
        recompiles = bool(compilations)
        counts = [max(1, round(seconds / each)) for each in (once, seconds_a_call(both[1], call.args, 1))]
        rounds = [[*map(seconds_a_call, both, [call.args] * 2, counts)] for _ in range(count)]
        return dict(
            us=round(statistics.median(ours for ours, _ in rounds) * 1e6),
            speedup=round(statistics.median(plain / ours for ours, plain in rounds), 2),
            correct=agrees and not recompiles,
        )

    return measure


def jobs(chosen: Sequence[str]) -> Iterator[workers.Job]:
    platform, compilations = jax.default_backend(), []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, seconds, **_: compilations.append(event) if "backend_compile" in event else None
    )

    def job(name: str, call: CallPair) -> Callable[[], dict]:
        modes = [prepare(call, m, compilations) for m in MODES if call.moving or "gradients" not in m]

        def measure() -> dict:
            results = [each() for each in modes]
            return dict(name=name, modes=results, correct=all(result["correct"] for result in results))

        return measure

    for label, size in SIZES[platform].items():
        for name, call in calls(size, jnp.float32 if platform == "cpu" else jnp.bfloat16):
            if not chosen or name in chosen:
                yield functools.partial(job, f"{name}, {label}", call)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.every_function", description=__doc__)
    parser.add_argument("functions", nargs="*", help="by default all")
    parser.add_argument("--workers", type=int, default=min(workers.COUNT, 8), help="processes that compile")
    options, wrong = parser.parse_args(), []
    print("Function", *MODES, sep=" | ")
    for _, row in workers.in_turns(functools.partial(jobs, options.functions), options.workers):
        name = row.get("name") or row["failure"]
        print(name, *(f"{m['us']} µs {m['speedup']}×" for m in row.get("modes", ())), sep=" | ", flush=True)
        wrong += [name] * (not row["correct"])
    if wrong:
        sys.exit(f"Wrong, failed or compiled again: {json.dumps(wrong)}")


if __name__ == "__main__":
    main()
