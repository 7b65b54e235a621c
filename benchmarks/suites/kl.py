"""`xt.linear_kl_divergence` with the student's gradients, beside XLA, `torch.compile` and Liger."""

import functools
import importlib.util

import jax
import jax.numpy as jnp

import xtrain_jax as xt
from benchmarks.harness.case import Case, Goal, normal, speedup
from benchmarks.peers import torch_timer

# Tokens, the student's width, the teacher's, and the vocabulary.
HEADS = {"qwen3-0.6b from 1.7b": (8192, 1024, 2048, 151936), "smol-135m from 360m": (16384, 576, 960, 49152)}
LIGER_GIB = 2.7  # PyTorch's peak on the first case, with Liger 0.8.7
PEERS = {"torch.compile": "torch", "Liger": "liger_kernel"}  # with the package that each needs


def plain(x, table, teacher_x, teacher_table):
    logits = x @ table.T, teacher_x @ teacher_table.T
    log_q, log_p = (jax.nn.log_softmax(z.astype(jnp.float32)) for z in logits)
    return (jnp.exp(log_p) * (log_p - log_q)).sum(-1).mean()


def case(name):
    tokens, *widths, vocab = HEADS[name]

    def inputs():
        heads = ((normal(d, (tokens, d)), normal(d + 1, (vocab, d), scale=d**-0.5)) for d in widths)
        return tuple(x for head in heads for x in head)

    start = functools.partial(torch_timer.start, "benchmarks.peers.torch_kl")
    losses = {"ours": xt.linear_kl_divergence, "XLA": plain}
    return Case(
        f"{name}: {tokens}×{widths[0]}×{vocab} from {widths[1]}",
        inputs,
        {who: jax.value_and_grad(loss, (0, 1)) for who, loss in losses.items()},
        tolerance=1e-2,  # XLA rounds the logits to bfloat16, as well as their gradient.
        foreign={
            peer: functools.partial(start, peer, *HEADS[name])
            for peer, package in PEERS.items()
            if importlib.util.find_spec(package)
        },
        flops=2 * tokens * vocab * (3 * widths[0] + widths[1]),
        group="KL divergence of two heads in bfloat16, with the student's gradients",
    )


def cases():
    return list(map(case, HEADS))


def _memory_of_liger_over_ours(rows, _):
    """Both count the inputs and the gradients."""
    tokens, d, teacher_d, vocab = next(iter(HEADS.values()))
    ours = rows[0]["temp_bytes"]["ours"] + 2 * (tokens + vocab) * (2 * d + teacher_d)
    return LIGER_GIB * 2**30 / ours


TARGETS = [
    Goal("KL divergence at 8192×151936, over the fastest peer", 1.25, lambda rows, _: speedup(rows[0])),
    Goal("Liger's memory for that divergence over ours", 1, _memory_of_liger_over_ours),
]
