"""A whole training step, beside the same model in plain JAX and under `torch.compile`.

All keep float32 weights and moments and compute in bfloat16. Three shapes are also run in fp8, by our step
and by `torch.compile`. Each contestant of each shape is a process of its own (benchmarks/steps). They all
compile at once, and then take the GPU in turn.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from benchmarks.harness import report
from benchmarks.harness.case import Goal, speedup
from benchmarks.steps import on_jax
from benchmarks.steps.turns import StepShape, compete
from xtrain_jax.models.config import ModelConfig
from xtrain_jax.training.language_model import token_flops
from xtrain_jax.training.settings import PRESETS

CONTESTANTS = {"plain JAX": "peers.plain_jax", "ours": "steps.ours", "torch.compile": "peers.torch_compile"}
IN_FP8 = {"ours in fp8": "steps.ours_fp8", "torch.compile in fp8": "peers.torch_fp8"}
FP8_SHAPES = ("smol-135m", "qwen3-0.6b", "llama-1b")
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
        for name in ("smol-135m", "qwen3-0.6b", "llama-1b")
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


def _errors(results: Mapping[str, dict]) -> dict[str, float]:
    """From plain JAX: the largest in our gradients, and that in PyTorch's first loss."""
    want = results["plain JAX"]
    pairs = zip(results["ours"]["gradients"], want["gradients"], strict=True)
    return {
        "ours": float(np.max([np.linalg.norm(np.subtract(a, b)) / np.linalg.norm(b) for a, b in pairs])),
        "torch.compile": abs(results["torch.compile"]["loss"] / want["loss"] - 1),
    }


def checked_row(name: str, results: Mapping[str, dict], tolerance: float = GRADIENT_TOLERANCE) -> dict:
    config, settings = on_jax.setting(SHAPES[name])
    flops = settings.batch_size * settings.seq_len * token_flops(config, settings)
    row = dict(suite="train_step", group="Training step", name=name, flops=flops, bytes=0)
    if failures := [f"{who}: {result['failure']}" for who, result in results.items() if "failure" in result]:
        return row | dict(correct=False, failure="\n".join(failures))
    errors = _errors(results)
    correct = errors["ours"] <= tolerance and errors["torch.compile"] <= LOSS_TOLERANCE
    figures = {key: {who: round(r[key], 2) for who, r in results.items()} for key in ("us", "gib")}
    return row | dict(correct=correct, error={who: float(f"{e:.2g}") for who, e in errors.items()}, **figures)


def _fp8_row(name: str, results: Mapping[str, dict]) -> dict:
    """Checked as the other rows are, and then timed beside them."""
    checked = {who.removesuffix(" in fp8"): results[who] for who in IN_FP8}
    row = checked_row(name, checked | {"plain JAX": results["plain JAX"]}, FP8_GRADIENT_TOLERANCE)
    row |= dict(group="Training step in fp8", name=f"{name} in fp8")
    if "us" in row:
        peers = {f"{who} in bfloat16": results[who].get("us", math.nan) for who in CONTESTANTS}
        row["us"] = {"ours": row["us"]["ours"], "torch.compile in fp8": row["us"]["torch.compile"]}
        row["us"] |= {who: round(us, 2) for who, us in peers.items()}
    return row


def cases():
    return []


def rows(names: Sequence[str] = tuple(SHAPES)) -> list[dict]:
    results = compete(
        {
            (name, who): (module, SHAPES[name])
            for who, module in (CONTESTANTS | IN_FP8).items()
            for name in names
            if who in CONTESTANTS or name in FP8_SHAPES
        }
    )
    return [checked_row(name, {who: results[name, who] for who in CONTESTANTS}) for name in names] + [
        _fp8_row(name, {who: results[name, who] for who in CONTESTANTS | IN_FP8})
        for name in names
        if name in FP8_SHAPES
    ]


def further_table(rows: Sequence[dict]) -> str:
    order = sorted(CONTESTANTS, key=lambda who: who != "ours")
    body = ([row["name"], *(f"{row['gib'][who]:.1f} GiB" for who in order)] for row in rows if row["correct"])
    return "Peak memory:\n\n" + report.table(["Case", *order], body)


def _speed(number: int) -> Callable:
    return lambda rows, limits: speedup(rows[number])


def _memory(rows: Sequence[dict], limits: Mapping[str, float]) -> float:
    return min(
        min(gib for who, gib in r["gib"].items() if who != "ours") / r["gib"]["ours"] for r in rows[:3]
    )


def _fp8_speed(names: Sequence[str], *peers: str) -> Callable:
    """Over the fastest of `peers`, on the worst of the shapes."""
    wanted = [f"{name} in fp8" for name in names]
    return lambda rows, limits: min(speedup(r, peer) for r in rows if r["name"] in wanted for peer in peers)


_PEERS = ("plain JAX in bfloat16", "torch.compile in bfloat16")

TARGETS = [
    *(
        Goal(f"Training step, {name}: speed over the faster peer", goal, _speed(number))
        for number, (name, goal) in enumerate(zip(SHAPES, (1.4, 1.3, 1.15, 1.15, 1.15), strict=True))
    ),
    Goal("Training step: the leaner peer's memory over ours, the worst of three models", 1 / 0.8, _memory),
    *(
        Goal(f"fp8 step, {name}: speed over the faster bfloat16 peer", 1.7, _fp8_speed([name], *_PEERS))
        for name in FP8_SHAPES[1:]
    ),
    Goal(
        "fp8 step: speed over ours in bfloat16, the worst of three",
        1.0,
        _fp8_speed(FP8_SHAPES, "ours in bfloat16"),
    ),
    Goal(
        "fp8 step: speed over torch.compile in fp8, the worst of three",
        1.25,
        _fp8_speed(FP8_SHAPES, "torch.compile in fp8"),
    ),
]
