"""GPT-2, Gemma 3 and gpt-oss: a step beside transformers compiled, and decoding beside plain JAX.

Steps are timed as in `train_step`, and tokens as in `decode`. The weights are random, and tests/models holds
these kernels to transformers. Run as a module, this times the steps that you name and records nothing.
That is also how to time Qwen3.5, whose peer needs flash-linear-attention.
"""

import argparse
import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.harness import report
from benchmarks.harness.case import Case, Goal, normal, speedup
from benchmarks.peers import plain_decoder
from benchmarks.steps.ours_from_json import config_from
from benchmarks.steps.turns import StepShape, compete
from benchmarks.suites import decode
from xtrain_jax.training import Settings
from xtrain_jax.training.language_model import token_flops

MODELS = {
    "gpt2": dict(model_type="gpt2", resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0),
    "gemma3-1b": dict(
        model_type="gemma3_text",
        vocab_size=262144,
        hidden_size=1152,
        intermediate_size=6912,
        num_attention_heads=4,
        num_key_value_heads=1,
        sliding_window=512,
    ),
    "gpt-oss-20b-4-layers": dict(
        model_type="gpt_oss",
        vocab_size=201088,
        hidden_size=2880,
        intermediate_size=2880,
        num_hidden_layers=4,
        num_attention_heads=64,
        num_local_experts=32,
    ),
    "qwen3.5-0.8b": dict(
        model_type="qwen3_5_text",
        vocab_size=248320,
        hidden_size=1024,
        intermediate_size=3584,
        num_hidden_layers=24,
        num_attention_heads=8,
        num_key_value_heads=2,
        linear_num_value_heads=16,
        tie_word_embeddings=True,
    ),
}
DECODED = ("gpt2", "gemma3-1b", "gpt-oss-20b-4-layers")
CUDNN, FLEX, FLA = "transformers, cuDNN", "transformers, FlexAttention", "transformers, FLA"
# The batch, and for each peer the windows (None for none) whose layers take FlexAttention in place of cuDNN.
STEPS = {
    "gpt2": ((16, 1024), {CUDNN: [], FLEX: [None]}),
    "gemma3-1b": ((4, 2048), {f"{CUDNN} and FlexAttention": [512], FLEX: [512, None]}),
    "gpt-oss-20b-4-layers": ((2, 4096), {FLEX: [128, None]}),
    "qwen3.5-0.8b": ((2, 4096), {FLA: []}),
}
# transformers at its fastest keeps these weights and moments in bfloat16.
LEAN_PEERS = ("gpt-oss-20b-4-layers", "qwen3.5-0.8b")
FLA_SECONDS = 420  # Its autotuning takes about three minutes.
LOSS_TOLERANCE = 0.15  # from a uniform guess, since the contestants have other random weights


def _plain(config) -> Callable[[], float]:
    @functools.partial(jax.jit, donate_argnums=1)
    def loop(params, cache):
        step = functools.partial(plain_decoder.step, config, params)
        return lax.fori_loop(decode.CONTEXT, decode.CONTEXT + decode.TOKENS, step, (jnp.int32(1), cache))[1]

    cache = [
        [normal(j, shape) for j in range(2)] for shape in plain_decoder.cache_shapes(config, decode.SLOTS)
    ]
    return decode.token_timer(loop, decode.weights(config), cache)


def cases():
    for name in DECODED:
        config = config_from(MODELS[name])
        foreign = {
            "ours": functools.partial(decode.ours, config),
            "plain JAX": functools.partial(_plain, config),
        }
        yield Case(
            f"{name}, a token", tuple, {}, tolerance=0, foreign=foreign, group="Decoding other families"
        )


def _step_row(name: str, suffix: str, results: dict[str, dict]) -> dict:
    config, (batch_size, seq_len) = config_from(MODELS[name]), STEPS[name][0]
    settings = Settings(steps=1, batch_size=batch_size, seq_len=seq_len, learning_rate=1.0)
    flops = batch_size * seq_len * token_flops(config, settings)
    row = dict(
        suite="families",
        group="Training other families",
        name=f"{name}, a step{suffix}",
        flops=flops,
        bytes=0,
    )
    if failures := [f"{who}: {result['failure']}" for who, result in results.items() if "failure" in result]:
        return row | dict(correct=False, failure="\n".join(failures))
    errors = {who: abs(r["loss"] / math.log(config.vocab_size) - 1) for who, r in results.items()}
    figures = {key: {who: round(r[key], 2) for who, r in results.items()} for key in ("us", "gib")}
    correct = all(error <= LOSS_TOLERANCE for error in errors.values())
    return row | dict(correct=correct, error={who: float(f"{e:.2g}") for who, e in errors.items()}, **figures)


def step_rows(name: str) -> list[dict]:
    """Our default step, and beside a peer in bfloat16 also ours in that."""
    (batch, peers), layers = STEPS[name], config_from(MODELS[name]).layers
    theirs = "bfloat16" if name in LEAN_PEERS else "float32"
    suffixes = {theirs: " with bfloat16 weights and moments"} | {"float32": ""}

    def shape(dtype: str, flex: Sequence = ()) -> StepShape:
        return StepShape(dict(settings=MODELS[name], layers=layers, flex=flex, dtype=dtype), *batch)

    entries = {(who,): ("peers.torch_transformers", shape(theirs, flex)) for who, flex in peers.items()}
    ours = {(dtype,): ("steps.ours_from_json", shape(dtype)) for dtype in suffixes}
    # FLA picks its kernels by timing them, so it has the GPU to itself.
    timed = (
        compete(entries, patience=FLA_SECONDS) | compete(ours) if FLA in peers else compete(entries | ours)
    )
    results = {who: timed[who,] for who in peers}
    return [
        _step_row(name, suffixes[dtype], results | {"ours": timed[dtype,]}) for dtype in reversed(suffixes)
    ]


def rows(names: Sequence[str] = DECODED) -> list[dict]:
    """One model at a time, since gpt-oss fills the GPU."""
    return [row for name in names for row in step_rows(name)]


def _speed(name: str) -> Callable:
    return lambda rows, _: min(speedup(row) for row in rows if row["name"] == name)


TARGETS = [
    *(
        Goal(f"Training step, {name}: speed over transformers compiled", goal, _speed(f"{name}, a step"))
        for name, goal in zip(DECODED, (1.3, 1.3, 1.5), strict=True)
    ),
    *(Goal(f"Decoding {name}: speed over plain JAX", 1.5, _speed(f"{name}, a token")) for name in DECODED),
]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.suites.families", description=__doc__)
    parser.add_argument("models", nargs="+", choices=MODELS)
    run = dict(suite="families", limits={}, rows=rows(parser.parse_args().models))
    print(report.to_json(run), report.tables(run), sep="\n")


if __name__ == "__main__":
    main()
