"""A whole training step, beside the same model in plain JAX and under `torch.compile`.

All keep float32 weights and moments and compute in bfloat16. Three shapes are also run in fp8, by our step
and by `torch.compile`, and in micro-batches. Each contestant of each shape is a process of its own
(benchmarks/steps). They compile at once, and then take the GPU in turn.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from benchmarks.harness import report
from benchmarks.harness.case import Goal, ratio, requiring, speedup, worst
from benchmarks.steps import on_jax
from benchmarks.steps.turns import StepShape, compete
from xtrain_jax.models.config import ModelConfig
from xtrain_jax.training.language_model import token_flops
from xtrain_jax.training.settings import PRESETS

STEP, FP8_STEP, SPLIT_STEP = (f"Training step{x}" for x in ("", " in fp8", " in four micro-batches"))
CHUNKED, SPLIT = "torch.compile with a chunked loss", "ours in micro-batches"
CONTESTANTS = {"plain JAX": "peers.plain_jax", "ours": "steps.ours", "torch.compile": "peers.torch_compile"}
IN_FP8 = {"ours in fp8": "steps.ours_fp8", "torch.compile in fp8": "peers.torch_fp8"}
LEANER = {CHUNKED: "peers.torch_chunked", SPLIT: "steps.ours_micro_batches"}
PEERS = ("plain JAX", "torch.compile", CHUNKED)
MODELS = ("smol-135m", "qwen3-0.6b", "llama-1b")
# Random weights amplify fp8's noise: in narrow models of these depths the first layer's gradient is off by
# 0.2 to 0.5. An unrelated one would be off by 1.4.
FP8_GRADIENT_TOLERANCE = 0.7
GRADIENT_TOLERANCE = 5e-2  # two bfloat16 backward passes that round in different places
LOSS_TOLERANCE = 1e-2  # PyTorch has other random weights and tokens


def _shape(config: ModelConfig, batch_size: int, seq_len: int) -> StepShape:
    return StepShape(dataclasses.asdict(config), batch_size, seq_len)


SHAPES = {
    **{
        name: _shape(PRESETS[name].model, PRESETS[name].settings.batch_size, PRESETS[name].settings.seq_len)
        for name in MODELS
    },
    # Nothing was tuned on these two.
    "smol-360m, 16 × 1024": _shape(
        ModelConfig(
            vocab_size=49152, width=960, layers=32, heads=15, kv_heads=5, head_dim=64, mlp_width=2560
        ),
        16,
        1024,
    ),
    "qwen2.5-0.5b, 2 × 8192": _shape(
        ModelConfig(
            vocab_size=151936,
            width=896,
            layers=24,
            heads=14,
            kv_heads=2,
            head_dim=64,
            mlp_width=4864,
            qkv_bias=True,
        ),
        2,
        8192,
    ),
}


def _error(result: dict, want: dict) -> float:
    """The largest in the gradients or, for PyTorch, that in the first loss."""
    if "gradients" not in result:
        return abs(result["loss"] / want["loss"] - 1)
    pairs = zip(result["gradients"], want["gradients"], strict=True)
    return float(np.max([np.linalg.norm(np.subtract(a, b)) / np.linalg.norm(b) for a, b in pairs]))


def checked_row(
    name: str,
    results: Mapping[str, dict],
    tolerance: float = GRADIENT_TOLERANCE,
    reference: str = "plain JAX",
) -> dict:
    config, settings = on_jax.setting(SHAPES[name])
    flops = settings.batch_size * settings.seq_len * token_flops(config, settings)
    row = dict(suite="train_step", group=STEP, name=name, flops=flops, bytes=0)
    if failures := [f"{who}: {result['failure']}" for who, result in results.items() if "failure" in result]:
        return row | dict(correct=False, failure="\n".join(failures))
    errors = {who: _error(result, results[reference]) for who, result in results.items() if who != reference}
    correct = all(e <= (tolerance if who == "ours" else LOSS_TOLERANCE) for who, e in errors.items())
    figures = {key: {who: round(r[key], 2) for who, r in results.items()} for key in ("us", "gib")}
    return row | dict(correct=correct, error={who: float(f"{e:.2g}") for who, e in errors.items()}, **figures)


def _fp8_row(name: str, results: Mapping[str, dict]) -> dict:
    """Checked as the other rows are, and then timed beside them."""
    checked = {who.removesuffix(" in fp8"): results[who] for who in IN_FP8}
    row = checked_row(name, checked | {"plain JAX": results["plain JAX"]}, FP8_GRADIENT_TOLERANCE)
    row |= dict(group=FP8_STEP, name=f"{name} in fp8")
    if "us" in row:
        peers = {f"{who} in bfloat16": results[who].get("us", math.nan) for who in ("ours", *PEERS)}
        row["us"] = {"ours": row["us"]["ours"], "torch.compile in fp8": row["us"]["torch.compile"]}
        row["us"] |= {who: round(us, 2) for who, us in peers.items()}
    return row


def _split_row(name: str, results: Mapping[str, dict]) -> dict:
    pair = {"ours": results[SPLIT], "ours in one": results["ours"]}
    row = checked_row(name, pair, reference="ours in one")
    return row | dict(group=SPLIT_STEP, name=f"{name} in micro-batches")


def cases():
    return []


def rows(names: Sequence[str] = tuple(SHAPES)) -> list[dict]:
    results = {name: {} for name in names}
    for contestants in CONTESTANTS | IN_FP8, LEANER:  # Each process holds some of the GPU's memory.
        entries = {
            (name, who): (module, SHAPES[name])
            for who, module in contestants.items()
            for name in names
            if who in ("ours", *PEERS) or name in MODELS
        }
        for (name, who), result in compete(entries).items():
            results[name][who] = result
    return [
        *(checked_row(name, {who: results[name][who] for who in ("ours", *PEERS)}) for name in names),
        *(row(name, results[name]) for row in (_fp8_row, _split_row) for name in names if name in MODELS),
    ]


def reported(row: dict) -> dict:
    if row["group"] == FP8_STEP:  # Its peer in PyTorch is in fp8 too.
        names = {"torch.compile": "torch.compile in fp8"}
        return row | dict(gib={names.get(who, who): gib for who, gib in row["gib"].items()})
    return requiring(row, "gib", CHUNKED) if row["group"] == STEP else row


def further_table(rows: Sequence[dict]) -> str:
    return report.memory_table("Peak memory", rows)


def _over_bfloat16_peers(row: dict) -> float:
    return speedup(row, *(peer for who in PEERS if (peer := f"{who} in bfloat16") in row["us"]))


def _fp8(figure: Callable[[dict], float], *names: str) -> Callable:
    return worst(FP8_STEP, figure, [f"{name} in fp8" for name in names])


def _fp8_memory(rows: Sequence[dict], limits: Mapping[str, float]) -> float:
    gib = {row["name"]: row["gib"] for row in rows}
    return np.min([gib[name][who] / gib[f"{name} in fp8"]["ours"] for name in MODELS[1:] for who in PEERS])


TARGETS = [
    *(
        Goal(f"Training step, {name}: speed over the fastest peer", goal, worst(STEP, names=[name]))
        for name, goal in zip(SHAPES, (1.4, 1.3, 1.2, 1.15, 1.15), strict=True)
    ),
    Goal(
        "Training step: speed in four micro-batches over that in one, the worst of three",
        0.97,
        worst(SPLIT_STEP),
    ),
    Goal(
        "Training step: the leanest peer's memory over ours, the worst of three",
        1 / 0.8,
        worst(STEP, lambda row: ratio(row, "gib"), MODELS),
    ),
    *(
        Goal(
            f"fp8 step, {name}: speed over the fastest bfloat16 peer", goal, _fp8(_over_bfloat16_peers, name)
        )
        for name, goal in zip(MODELS[1:], (1.85, 1.9), strict=True)
    ),
    Goal("fp8 step: the same, on the worse of those two", 2, _fp8(_over_bfloat16_peers, *MODELS[1:])),
    Goal("fp8 step: the leanest bfloat16 peer's memory over ours, the worse of those two", 1, _fp8_memory),
    Goal(
        "fp8 step: speed over ours in bfloat16, the worst of three",
        1.0,
        _fp8(lambda row: speedup(row, "ours in bfloat16"), *MODELS),
    ),
    Goal(
        "fp8 step: speed over torch.compile in fp8, the worst of three",
        1.25,
        _fp8(lambda row: speedup(row, "torch.compile in fp8"), *MODELS),
    ),
]
