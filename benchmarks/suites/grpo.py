"""GRPO on the shape of Qwen3 0.6B: 8 prompts of 1024 tokens, each with 8 samples of 256.

The whole step's peer needs TRL, and generates with transformers. With vLLM, TRL is faster.
"""

import dataclasses
import math
from collections.abc import Mapping

from benchmarks.harness.case import Goal, speedup
from benchmarks.steps.turns import StepShape, compete
from xtrain_jax.models.config import ModelConfig
from xtrain_jax.training.settings import PRESETS

TOLERANCE = 2e-2  # on the two updates' gradient norms


def shape(form: str, model: ModelConfig = PRESETS["qwen3-0.6b"].model) -> StepShape:
    return StepShape(dataclasses.asdict(model) | dict(form=form, group=(8, 256)), 8, 1024)


def checked_row(name: str, results: Mapping[str, dict], tolerance: float) -> dict:
    """Each first gradient's norm must be within `tolerance` of ours."""
    row = dict(suite="grpo", group="GRPO", name=f"qwen3-0.6b, {name}", flops=0, bytes=0)
    if failures := [f"{who}: {result['failure']}" for who, result in results.items() if "failure" in result]:
        return row | dict(correct=False, failure="\n".join(failures))
    norms = [result["grad_norm"] for result in results.values()]
    correct = all(0 < norm < math.inf and abs(norm - norms[0]) <= tolerance * norms[0] for norm in norms)
    return row | dict(correct=correct, us={who: round(result["us"]) for who, result in results.items()})


def cases():
    return []


def rows() -> list[dict]:
    entries = {(form,): ("steps.ours_grpo", shape(form)) for form in ("update", "repeated", "step")}
    found = compete(entries | {("TRL",): ("peers.torch_trl", shape("step"))}, measuring=180)
    return [
        checked_row(
            "the update", {"ours": found["update",], "prompt repeated": found["repeated",]}, TOLERANCE
        ),
        # TRL has other weights and samples.
        checked_row("a whole step", {"ours": found["step",], "TRL": found["TRL",]}, math.inf),
    ]


TARGETS = [
    Goal("GRPO's update over one that repeats the prompt", 2, lambda rows, _: speedup(rows[0])),
    Goal("A whole GRPO step over TRL without vLLM", 5, lambda rows, _: speedup(rows[1])),
]
