"""Attention with score and mask functions, and its backward pass, beside FlexAttention."""

import functools
import statistics

import jax
import jax.numpy as jnp

import xtrain_jax as xt
from benchmarks.harness.case import Case, Goal, speedup, worst
from benchmarks.peers import attention_variants
from benchmarks.suites.attention import TOLERANCE, arrays, flex_attention, ours, with_gradients

TUNED, UNTUNED = "Programmed attention with gradients", "Programmed attention with gradients, not tuned on"
TRACED = "Programmed attention with gradients, with a mask that changes at each call"
CAUSAL = "Causal attention with gradients, as a mask function"


def both_passes(variant, cotangent, q, k, v, *captured):
    def attend(q, k, v, *learnt):
        score_mod, mask_mod = variant.functions(jnp, *learnt, *captured[variant.learnt :])
        return xt.attention(q, k, v, score_mod=score_mod, mask_mod=mask_mod)

    out, pull = jax.vjp(attend, q, k, v, *captured[: variant.learnt])
    return out, pull(cotangent)


def on_xla(variant, *args):
    with xt.implementation("xla"):
        return both_passes(variant, *args)


def label(shape):
    return "{}×{}, {}/{} heads of {}".format(*shape)


def case(group, name, variant):
    return Case(
        f"{name}, {label(variant.shape)}",
        lambda: (*arrays(*variant.shape), *map(jnp.asarray, variant.arrays(*variant.shape))),
        {"ours": functools.partial(both_passes, variant)},
        TOLERANCE,
        reference=functools.partial(on_xla, variant),
        foreign=flex_attention(name),
        group=group,
    )


def causal(shape):
    forms = {"is_causal": ours, "ours": functools.partial(xt.attention, mask_mod=attention_variants.causal)}
    contestants = {name: functools.partial(with_gradients, form) for name, form in forms.items()}
    return Case(label(shape), functools.partial(arrays, *shape), contestants, TOLERANCE, group=CAUSAL)


def cases():
    return [
        *(case(TUNED, *each) for each in attention_variants.TUNED.items()),
        *(case(UNTUNED, *each) for each in attention_variants.UNTUNED.items()),
        *(case(TRACED, *each) for each in attention_variants.TRACED.items()),
        *map(causal, (attention_variants.LISTED, (8, 2048, 32, 8, 64))),
    ]


TARGETS = [
    Goal("Soft cap, ALiBi and prefix LM with backward, over FlexAttention at worst", 1.65, worst(TUNED)),
    Goal(
        "The same, in the geometric mean",
        2.0,
        lambda rows, _: statistics.geometric_mean(speedup(row) for row in rows if row["group"] == TUNED),
    ),
    Goal("Four other variants and shapes, over FlexAttention at worst", 1.5, worst(UNTUNED)),
    Goal("Causal attention as a mask function, over `is_causal` at worst", 0.9, worst(CAUSAL)),
]
