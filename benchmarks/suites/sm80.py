"""An A100's routes on the card at hand, beside FlashAttention-2, which uses the same instructions."""

import dataclasses
import functools
import importlib.util

import xtrain_jax as xt
from benchmarks.harness.case import Case, Goal, ratio, requiring, worst
from benchmarks.peers import torch_timer
from benchmarks.steps.turns import compete
from benchmarks.suites import attention, decode, train_step
from xtrain_jax.training.settings import PRESETS

CAUSAL, DOCUMENTS, STEP = (
    f"On sm_80's routes: {x}" for x in ("causal attention", "packed documents", "a step")
)
TOKEN = "On sm_80's routes: a token"
CONTESTANTS = train_step.CONTESTANTS | {
    "ours": "steps.ours_sm80",
    "torch.compile": "peers.torch_compile_flash",
    train_step.CHUNKED: train_step.LEANER[train_step.CHUNKED],
}


def on_sm_80(case: Case, group: str) -> Case:
    def ours(*args):
        with xt.architecture("sm_80"):
            return case.contestants["ours"](*args)

    return dataclasses.replace(case, contestants={**case.contestants, "ours": ours}, group=group)


def causal(shape) -> Case:
    """cuDNN only checks the result, since on Hopper it takes instructions that an A100 lacks."""
    flash = {"FlashAttention-2": functools.partial(torch_timer.start, "benchmarks.peers.torch_flash", *shape)}
    return dataclasses.replace(
        on_sm_80(attention.causal(CAUSAL, shape, []), CAUSAL),
        reference=functools.partial(attention.with_gradients, attention.cudnn),
        foreign=flash if importlib.util.find_spec("torch") else {},
    )


def int4_decoding() -> Case:
    config = PRESETS["llama-1b"].model

    def ours():
        with xt.architecture("sm_80"):
            measure = decode.ours(config, bits=4)

        def timer() -> float:
            with xt.architecture("sm_80"):
                return measure()

        return timer

    foreign = {"ours": ours, "plain JAX in bfloat16": functools.partial(decode.plain, config)}
    return Case("llama-1b, int4", tuple, {}, tolerance=0, foreign=foreign, group=TOKEN)


def cases():
    packed = attention.packed(cudnn_rows={})  # cuDNN's packed layout needs Hopper.
    return [*map(causal, attention.LISTED), on_sm_80(packed, DOCUMENTS), int4_decoding()]


def rows(names=train_step.MODELS) -> list[dict]:
    """Two peers use cuDNN, and so serve only to check the gradients and to compare memory."""
    shapes = train_step.SHAPES
    results = compete({(name, who): (x, shapes[name]) for who, x in CONTESTANTS.items() for name in names})
    found = [train_step.checked_row(name, {who: results[name, who] for who in CONTESTANTS}) for name in names]
    for row in found:
        for peer in "plain JAX", train_step.CHUNKED:
            row.get("us", {}).pop(peer, None)
    return [row | dict(suite="sm80", group=STEP) for row in found]


def further_table(rows) -> str:
    return train_step.further_table([row for row in rows if row["group"] == STEP])


def reported(row):
    return requiring(row, "us", attention.FLEX) if row["group"] == DOCUMENTS else row


TARGETS = [
    Goal("sm_80's attention with backward, over FlashAttention-2 on the worst of three", 1.0, worst(CAUSAL)),
    Goal("sm_80's attention on packed documents, over FlexAttention", 1.0, worst(DOCUMENTS)),
    Goal("sm_80's int4 decoding of llama-1b, over plain JAX in bfloat16", 2.0, worst(TOKEN)),
    Goal("sm_80's step, over torch.compile with FlashAttention-2 on the worst of three", 1.05, worst(STEP)),
    Goal(
        "sm_80's step: the leanest peer's memory over ours, the worst of three",
        1.0,
        worst(STEP, lambda row: ratio(row, "gib")),
    ),
]
