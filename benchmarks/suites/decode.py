"""Generation through `xt.generate`, beside the same model's decoding loop in plain JAX.

A token's time is the difference between two calls, for 129 tokens and for one, over 128. The weights are
random, and tests/generation/test_generate.py holds what these kernels generate to the textbook's.
"""

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import xtrain_jax as xt
from benchmarks.harness.case import Case, Goal, normal, share_of_copy, speedup
from xtrain_jax.models.params import abstract_params
from xtrain_jax.models.quantization import GROUP_SIZES
from xtrain_jax.training.settings import PRESETS

TOKENS, CONTEXT, SLOTS = 128, 256, 512


def weights(config, bits: int = 16):
    """Quantised, they have the formats that `quantize_params` gives with `last_layer_bits=bits`."""
    shapes, tree = jax.tree.flatten(abstract_params(config))
    draw = jax.jit(normal, static_argnums=(1, 2))
    params = tree.unflatten(
        [draw(i, x.shape, jnp.bfloat16, 0.02 if x.ndim > 1 else 1.0) for i, x in enumerate(shapes)]
    )
    if bits == 16:
        return params

    def quantized(layer):
        matrices = {
            n: xt.quantize(w, bits=bits, group_size=GROUP_SIZES[bits]) for n, w in layer.matrices.items()
        }
        return dataclasses.replace(layer, **matrices)

    head = xt.quantize(params.embedding.T, bits=8, group_size=GROUP_SIZES[8])
    return dataclasses.replace(params, layers=tuple(map(quantized, params.layers)), head=head)


def _bytes(config, bits: int, batch: int, context: int) -> int:
    """What a step reads: the weights once, and the filled part of the cache."""
    params = jax.eval_shape(lambda: weights(config, bits))
    read = params if params.head is None else dataclasses.replace(params, embedding=None)
    slot = 2 * config.layers * config.kv_heads * config.head_dim * 2
    return (
        sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(read)) + batch * (context + TOKENS // 2) * slot
    )


def _us(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return (time.perf_counter() - start) * 1e6


def _median(measure: Callable[[], float]) -> Callable[[], float]:
    return lambda: statistics.median(measure() for _ in range(5))


def ours(config, bits=16, batch=1, context=CONTEXT, first=False, **options) -> Callable[[], float]:
    params = weights(config, bits)
    prompts = np.random.default_rng(0).integers(config.vocab_size, size=(batch, context + 1)).tolist()
    options = dict(temperature=0, key=jax.random.key(0)) | options

    def generate(count: int) -> None:
        assert all(
            len(row) == count for row in xt.generate(config, params, prompts, max_tokens=count, **options)
        )

    one, all_of_them = functools.partial(generate, 1), functools.partial(generate, 1 + TOKENS)
    all_of_them()
    return _median(lambda: _us(one) if first else (_us(all_of_them) - _us(one)) / TOKENS)


def _plain_step(config, params, place, state):
    def norm(x, weight):
        upcast = x.astype(jnp.float32)
        return (upcast * lax.rsqrt(jnp.mean(upcast**2) + config.norm_eps) * weight).astype(x.dtype)

    def rotate(x):
        pairs = config.head_dim // 2
        angle = place * config.rope_theta ** (-jnp.arange(pairs) / pairs)
        (a, b), cos, sin = jnp.split(x.astype(jnp.float32), 2, -1), jnp.cos(angle), jnp.sin(angle)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)

    x, kept = params.embedding[state[0]][None], []
    for layer, old in zip(params.layers, state[1], strict=True):
        qkv = (norm(x, layer.attention_norm) @ layer.qkv).reshape(1, 1, -1, config.head_dim)
        q, k, v = jnp.split(qkv, [config.heads, config.heads + config.kv_heads], 2)
        kept.append(
            [
                lax.dynamic_update_slice_in_dim(*pair, place, 1)
                for pair in zip(old, (rotate(k), v), strict=True)
            ]
        )
        mixed = jax.nn.dot_product_attention(rotate(q), *kept[-1], mask=jnp.arange(SLOTS) <= place)
        x += mixed.reshape(1, -1) @ layer.out
        gate, up = jnp.split(norm(x, layer.mlp_norm) @ layer.gate_up, 2, -1)
        x += (jax.nn.silu(gate) * up) @ layer.down
    return jnp.argmax(norm(x, params.final_norm)[0] @ params.embedding.T), kept


def plain(config) -> Callable[[], float]:
    """A bare loop of a fixed length, greedy, with no stop tokens and nothing sent to the host."""

    @functools.partial(jax.jit, donate_argnums=1)
    def loop(params, cache):
        step = functools.partial(_plain_step, config, params)
        return lax.fori_loop(CONTEXT, CONTEXT + TOKENS, step, (jnp.int32(1), cache))[1]

    params, shape = weights(config), (1, SLOTS, config.kv_heads, config.head_dim)
    cache = [[normal(2 * i + j, shape) for j in range(2)] for i in range(config.layers)]
    return token_timer(loop, params, cache)


def token_timer(loop: Callable, params, cache: list) -> Callable[[], float]:
    """For `loop(params, cache)`, which runs `TOKENS` steps and gives the cache."""

    def run() -> None:
        cache[:] = jax.block_until_ready(loop(params, cache))

    run()
    return _median(lambda: _us(run) / TOKENS)


def _case(name: str, group: str, model: str, peer: bool = False, **setting) -> Case:
    config = PRESETS[model].model
    foreign = {"ours": functools.partial(ours, config, **setting)}
    foreign |= {"plain JAX": functools.partial(plain, config)} if peer else {}
    sizes = setting.get("bits", 16), setting.get("batch", 1), setting.get("context", CONTEXT)
    read = 0 if "first" in setting else _bytes(config, *sizes)
    return Case(f"{model}, {name}", tuple, {}, tolerance=0, bytes=read, foreign=foreign, group=group)


def cases():
    each, first = f"Generation: a token, after {CONTEXT}", "Generation: the first token"
    yield _case("bfloat16", each, "llama-1b", peer=True)
    yield _case("int4", each, "llama-1b", bits=4)
    yield _case("bfloat16", each, "smol-135m", peer=True)
    yield _case("32 rows after 4096", each, "llama-1b", batch=32, context=4096)
    yield _case("int8", each, "llama-1b", bits=8)
    yield _case("streamed, top-p 0.9", each, "llama-1b", temperature=1.0, top_p=0.9, on_tokens=len)
    yield _case("bfloat16", each, "qwen3-0.6b")
    yield _case("32 rows", each, "qwen3-0.6b", batch=32)
    yield _case("33 rows", each, "qwen3-0.6b", batch=33)
    yield _case(f"first token after {CONTEXT}", first, "llama-1b", first=True)


def _step_of(rows, name: str) -> float:
    return next((row["us"]["ours"] for row in rows if row["name"] == name), float("nan"))


TARGETS = [
    Goal("Decoding llama-1b in bfloat16: speed over plain JAX", 1.5, lambda rows, _: speedup(rows[0])),
    Goal(
        "Decoding llama-1b in int4: speed over plain JAX in bfloat16",
        3.0,
        lambda rows, _: rows[0]["us"]["plain JAX"] / rows[1]["us"]["ours"],
    ),
    Goal("Decoding smol-135m in bfloat16: speed over plain JAX", 3.25, lambda rows, _: speedup(rows[2])),
    Goal(
        "Decoding llama-1b, 32 rows after 4096 tokens: share of copy bandwidth",
        0.8,
        lambda rows, limits: share_of_copy(rows[3], limits),
    ),
    Goal(
        "Decoding qwen3-0.6b: share of copy bandwidth",
        0.507,
        lambda rows, limits: share_of_copy(rows[6], limits),
    ),
    Goal(
        "Decoding qwen3-0.6b: tokens a second with 33 rows, over those with 32",
        0.95,
        lambda rows, _: (
            33 / 32 * _step_of(rows, "qwen3-0.6b, 32 rows") / _step_of(rows, "qwen3-0.6b, 33 rows")
        ),
    ),
]
