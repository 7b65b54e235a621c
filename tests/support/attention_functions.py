"""Score functions and masks as researchers write them, one by one and in random compositions."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.support.programmed_attention import normal


class Variant(NamedTuple):
    """`options(**learnt)` gives the keywords of `attention`."""

    options: Callable[..., dict[str, Any]]
    learnt: dict[str, Any]


@jax.custom_jvp
def rough_gradient(x):
    """Its rule is not its derivative, so that a test sees which of the two is used."""
    return jnp.sin(x) + x


rough_gradient.defjvp(lambda x, dx: (rough_gradient(*x), dx[0] * jax.nn.sigmoid(x[0])))


@jax.custom_vjp
def damped_product(x, y):
    """Likewise."""
    return x * y


damped_product.defvjp(lambda x, y: (x * y, (x, y)), lambda xy, g: (g * xy[1] / 2, g * jnp.tanh(xy[0])))


def _gain(seed, *shape):
    return np.asarray(1 + 0.3 * normal(seed, *shape))


def score_functions(batch, queries, keys, heads):
    """By name: a function of one learnt array and a score's arguments, and that array."""
    rows = max(queries, keys) // 12 + 1
    return {
        "scalar": (lambda w, s, b, h, q, k: w * jnp.tanh(s / w), 2 * _gain(1)),
        "alibi": (lambda w, s, b, h, q, k: s - w[h] * abs(q - k), _gain(2, heads) / 64),
        "batch": (lambda w, s, b, h, q, k: jax.nn.softplus(s * w[b, h]), _gain(3, batch, heads)),
        "query": (lambda w, s, b, h, q, k: s * w[b, q], _gain(4, batch, queries)),
        "key": (lambda w, s, b, h, q, k: jax.nn.silu(s + w[h, k]), normal(5, heads, keys)),
        "diagonal": (lambda w, s, b, h, q, k: s + w[h, (q - k) // 4 % 17], normal(6, heads, 17)),
        "dense": (lambda w, s, b, h, q, k: s * w[k, b, q], _gain(7, keys, batch, queries)),
        "table": (
            lambda w, s, b, h, q, k: s + w[h, q // 12 - k // 12 + rows, q % 12 - k % 12 + 11],
            normal(8, heads, 2 * rows + 1, 23),
        ),
        "vector": (
            lambda w, s, b, h, q, k: s - ((w[q] - w[k]) ** 2).sum() / 4,
            normal(9, max(queries, keys), 2),
        ),
        "custom_jvp": (lambda w, s, b, h, q, k: rough_gradient(s * w[k]), _gain(10, keys)),
        "custom_vjp": (lambda w, s, b, h, q, k: damped_product(s, w[q, h]), _gain(11, queries, heads)),
        "cond": (
            lambda w, s, b, h, q, k: lax.cond((q + h) % 3 > k % 2, jnp.sin, lambda s: s * w[k], s),
            _gain(12, keys),
        ),
    }


def sorted_ids(batch, length):
    return np.sort(np.random.default_rng(0).integers(0, 4, (batch, length), np.int32))


def mask_functions(batch, queries, keys, heads):
    longest = max(queries, keys)
    ids, prefixes = jnp.asarray(sorted_ids(batch, longest)), jnp.arange(1, batch + 1) * keys // 5
    chosen = jnp.asarray(normal(0, heads, longest // 50 + 1, longest // 50 + 1) > 0.5)
    return {
        "causal": lambda b, h, q, k: q >= k,
        "prefix": lambda b, h, q, k: (q >= k) | (k < prefixes[b]),
        "documents": lambda b, h, q, k: ids[b, q] == ids[b, k],
        "band_by_head": lambda b, h, q, k: abs(q - k) <= (h + 1) * keys // 16,
        "neighbourhood": lambda b, h, q, k: (abs(q // 24 - k // 24) < 3) & (abs(q % 24 - k % 24) < 5),
        "chosen_blocks": lambda b, h, q, k: chosen[h, q // 50, k // 50],
        "gaps": lambda b, h, q, k: (q * 3 // queries != 1) & (k * 5 // keys % 2 == 1),
    }


def variants(batch, queries, keys, heads):
    """By name: each of the functions and each of the other options, alone or nearly."""
    sizes, window, key = (batch, queries, keys, heads), jnp.int32(keys // 4 + 1), jax.random.key(1)
    mask, sinks = normal(0, batch, 1, queries, keys) > 0, 3 * normal(1, heads)

    def scored(function, array):
        return Variant(lambda w: dict(score_mod=functools.partial(function, w), is_causal=True), {"w": array})

    return {
        **{name: scored(*each) for name, each in score_functions(*sizes).items()},
        **{
            name: Variant(functools.partial(dict, mask_mod=f), {})
            for name, f in mask_functions(*sizes).items()
        },
        "soft_cap": Variant(functools.partial(dict, soft_cap=2.0, is_causal=True), {}),
        "bias": Variant(functools.partial(dict, mask=mask), {"bias": normal(2, heads, queries, keys)}),
        "sinks": Variant(functools.partial(dict, window=keys // 4 + 1, return_lse=True), {"sinks": sinks}),
        "dropout": Variant(functools.partial(dict, dropout=0.25, key=key, is_causal=True), {}),
        "traced": Variant(
            functools.partial(dict, window=window), {"scale": np.float32(0.1), "soft_cap": np.float32(3)}
        ),
    }


VARIANTS = (
    *("scalar", "alibi", "batch", "query", "key", "diagonal", "dense", "table", "vector"),
    *("custom_jvp", "custom_vjp", "cond"),
    *("causal", "prefix", "documents", "band_by_head", "neighbourhood", "chosen_blocks", "gaps"),
    *("soft_cap", "bias", "sinks", "dropout", "traced"),
)


def composition(seed, batch, queries, keys, heads):
    """A `Variant` of up to two score functions, up to two masks, and a third of the other options."""
    random, sizes = np.random.default_rng(seed), (batch, queries, keys, heads)

    def some(functions):
        return {str(x): functions[x] for x in random.choice([*functions], random.integers(3), replace=False)}

    def sometimes(**options):
        return {name: x for name, x in options.items() if random.random() < 1 / 3}

    scores, masks = some(score_functions(*sizes)), some(mask_functions(*sizes))
    combine, window = random.choice([operator.and_, operator.or_]), keys // 2 + 1
    fixed = sometimes(
        is_causal=True,
        window=jnp.int32(window) if seed % 2 else window,
        kv_lengths=random.integers(keys // 2, keys + 1, batch, np.int32),
        segment_ids=sorted_ids(batch, keys) // 2 if queries == keys else None,
        mask=normal(seed, queries, keys) > -1,
        soft_cap=4.0,
        dropout=0.2,
        return_lse=True,
    )
    fixed["key"] = jax.random.key(seed)
    if masks:
        fixed["mask_mod"] = lambda *place: functools.reduce(combine, (f(*place) for f in masks.values()))
    bias = normal(seed, *random.choice([1, 0], 3) * (batch - 1, heads - 1, queries - 1) + 1, keys)
    learnt = sometimes(scale=np.float32(0.12), sinks=2 * normal(seed, heads), bias=bias)

    def options(**arrays):
        def score_mod(score, *place):
            for name, (function, _) in scores.items():
                score = function(arrays[name], score, *place)
            return score

        return fixed | {name: arrays[name] for name in learnt} | {"score_mod": score_mod if scores else None}

    return Variant(options, learnt | {name: array for name, (_, array) in scores.items()})
