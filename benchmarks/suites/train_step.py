"""A whole training step, beside the same model in plain JAX and under `torch.compile`.

All keep float32 weights and moments and compute in bfloat16. Each contestant of each shape is a process of
its own (benchmarks/steps). They all compile at once, so a first step is timed on a busy host, and then take
the card in turn.
"""

import contextlib
import dataclasses
import os
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from benchmarks import report
from benchmarks.case import Target, speedup
from benchmarks.steps import on_jax
from benchmarks.steps.turns import Contestant, Shape
from xtrain_jax.models.config import ModelConfig
from xtrain_jax.training.language_model import token_flops
from xtrain_jax.training.settings import PRESETS

CONTESTANTS = {"plain JAX": "plain_jax", "ours": "ours", "torch.compile": "torch_compile"}
GRADIENT_TOLERANCE = 5e-2  # two bfloat16 backward passes that round in different places
LOSS_TOLERANCE = 1e-2  # PyTorch has other random weights and tokens


def _shape(config: ModelConfig, batch_size: int, seq_len: int) -> Shape:
    return Shape(dataclasses.asdict(config), batch_size, seq_len)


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


def _row(name: str, results: Mapping[str, dict]) -> dict:
    config, settings = on_jax.setting(SHAPES[name])
    flops = settings.batch_size * settings.seq_len * token_flops(config, settings)
    row = dict(suite="train_step", group="Training step", name=name, flops=flops, bytes=0)
    if failures := [f"{who}: {result['failure']}" for who, result in results.items() if "failure" in result]:
        return row | dict(correct=False, failure="\n".join(failures))
    errors = _errors(results)
    correct = errors["ours"] <= GRADIENT_TOLERANCE and errors["torch.compile"] <= LOSS_TOLERANCE
    figures = {key: {who: round(r[key], 2) for who, r in results.items()} for key in ("us", "gib", "first_s")}
    return row | dict(correct=correct, error={who: float(f"{e:.2g}") for who, e in errors.items()}, **figures)


def cases():
    return []


def rows(names: Sequence[str] = tuple(SHAPES), turn: Callable = contextlib.nullcontext) -> list[dict]:
    """Each measurement is made inside `with turn():`, for a caller that shares the card."""
    with contextlib.ExitStack() as stack:
        cache = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        environment = os.environ | dict(
            XLA_PYTHON_CLIENT_PREALLOCATE="false",
            JAX_ENABLE_COMPILATION_CACHE="false",
            TORCHINDUCTOR_CACHE_DIR=cache,
            TORCHINDUCTOR_COMPILE_THREADS="4",
        )
        # Plain JAX goes first, because it holds on to the memory that its autotuning took.
        started = {
            (name, who): Contestant(module, SHAPES[name], environment)
            for who, module in CONTESTANTS.items()
            for name in names
        }
        for contestant in started.values():
            stack.callback(contestant.stop)
        results = {key: contestant.wait() for key, contestant in started.items()}
        for key, contestant in started.items():
            if "failure" not in results[key]:
                with turn():
                    results[key] = contestant.measure()
            print(*key, {k: x for k, x in results[key].items() if k != "gradients"}, file=sys.stderr)
    return [_row(name, {who: results[name, who] for who in CONTESTANTS}) for name in names]


def further_table(rows: Sequence[dict]) -> str:
    order = sorted(CONTESTANTS, key=lambda who: who != "ours")

    def cells(row: dict) -> list[str]:
        return [f"{row['gib'][who]:.1f} GiB, {row['first_s'][who]:.0f} s" for who in order]

    body = ([row["name"], *cells(row)] for row in rows if row["correct"])
    return "Peak memory, and the time to the end of the first step:\n\n" + report.table(
        ["Case", *order], body
    )


def _speed(number: int) -> Callable:
    return lambda rows, limits: speedup(rows[number])


def _memory(rows: Sequence[dict], limits: Mapping[str, float]) -> float:
    return min(
        min(gib for who, gib in r["gib"].items() if who != "ours") / r["gib"]["ours"] for r in rows[:3]
    )


def _first_step(rows: Sequence[dict], limits: Mapping[str, float]) -> float:
    return min(row["first_s"]["plain JAX"] / row["first_s"]["ours"] for row in rows[:3])


TARGETS = [
    *(
        Target(f"Training step, {name}: speed over the faster peer", goal, _speed(number))
        for number, (name, goal) in enumerate(zip(SHAPES, (1.4, 1.3, 1.15, 1.15, 1.15), strict=True))
    ),
    Target("Training step: the leaner peer's memory over ours, the worst of three models", 1 / 0.8, _memory),
    Target("First step, with compiling: plain JAX's time over ours, the worst of three", 1.0, _first_step),
]
