"""`xt.linear_cross_entropy` against XLA's GEMM and optax's loss, whole and in chunks, on three heads."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax

import xtrain_jax as xt
from benchmarks.harness import report
from benchmarks.harness.case import Case, Goal, normal, ratio, requiring, speedup
from benchmarks.peers.chunked_loss import in_chunks

CHUNKED = "XLA in chunks"

# Tokens a step, width and vocabulary.
HEADS = {
    "qwen3-0.6b": (16384, 1024, 151936),
    "smol-135m": (32768, 576, 49152),
    "llama-1b": (16384, 2048, 128256),
}


def inputs(tokens, d, vocab, transposed=False):
    table = normal(1, (d, vocab) if transposed else (vocab, d), scale=0.02)
    return normal(0, (tokens, d)), table, jax.random.randint(jax.random.key(2), (tokens,), 0, vocab)


def plain(x, table, labels, *, transpose_table):
    logits = (x @ (table if transpose_table else table.T)).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def case(model, *, transposed=False, gradients=True):
    tokens, d, vocab = HEADS[model]
    ours, whole = (functools.partial(f, transpose_table=transposed) for f in (xt.linear_cross_entropy, plain))
    losses = {"ours": ours, "XLA": whole, CHUNKED: in_chunks(whole)}

    def beyond_chance(output):
        """A random model's loss is nearly `ln vocab`, which would hide an error in the rest."""
        loss, *rest = jax.tree.leaves(output)
        return loss - math.log(vocab), *rest

    return Case(
        f"{model} {tokens}×{d}×{vocab}"
        + ", table [d, vocab]" * transposed
        + ", no gradients" * (not gradients),
        functools.partial(inputs, tokens, d, vocab, transposed),
        {who: jax.value_and_grad(loss, (0, 1)) if gradients else loss for who, loss in losses.items()},
        compare=dict.fromkeys(losses, beyond_chance),
        tolerance=6e-3,  # two roundings to bfloat16 on each side
        flops=(6 if gradients else 2) * tokens * d * vocab,
        group="Linear + cross-entropy in bfloat16, with both gradients unless it says otherwise",
    )


def cases():
    yield case("qwen3-0.6b")
    yield case("qwen3-0.6b", transposed=True)
    yield case("qwen3-0.6b", gradients=False)
    yield case("smol-135m")
    yield case("llama-1b")


def reported(row):
    return requiring(row, "temp_bytes", CHUNKED)


def further_table(rows):
    return report.memory_table("Temporary memory", rows, "temp_bytes", 2**30)


def worse_layout(figure):
    def of(rows, _):
        return np.min([figure(r) for r in rows if "qwen3" in r["name"] and "no gradients" not in r["name"]])

    return of


TARGETS = [
    Goal("The loss at 16384×1024×151936 over XLA, in the worse layout", 1.3, worse_layout(speedup)),
    Goal(
        "The temporary memory of that loss in XLA, in chunks, over ours",
        1,
        worse_layout(lambda row: ratio(row, "temp_bytes")),
    ),
]
