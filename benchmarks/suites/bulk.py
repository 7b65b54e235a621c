"""Many prompts through `xt.generate`, prefill included, beside transformers' continuous batching.

Each contestant has the GPU to itself, in a process of its own. It samples at temperature 1 from random
weights, with no stop token. Every round has new prompts, and the first, which compiles, is not counted.
With a checkout of commit 37e74b5 in the folder `RELEASED_CHECKOUT`, that is timed too, which takes an H200.
Run as a module, this records nothing.
"""

import functools
import json
import os
import pathlib
import statistics
import subprocess
import sys
from typing import NamedTuple

import numpy as np

from benchmarks.harness import report
from benchmarks.harness.case import Goal, share_of_copy, speedup
from xtrain_jax.models.params import count_params
from xtrain_jax.training.settings import PRESETS

ROOT = pathlib.Path(__file__).parents[2]
ROUNDS = 3
FIELDS = "vocab_size", "width", "layers", "heads", "kv_heads", "head_dim", "mlp_width", "qk_norm"
RELEASED = "commit 37e74b5"
PEERS = {"transformers": {}, "transformers compiled": dict(default_compile_level=1)}


class BulkWorkload(NamedTuple):
    model: str
    lengths: list[int]
    budgets: list[int]
    n: int = 1
    fp8_cache: bool = False


def _between(low: int, high: int, count: int, seed: int) -> list[int]:
    return np.random.default_rng(seed).integers(low, high, count, endpoint=True).tolist()


RAGGED = BulkWorkload("qwen3-0.6b", _between(100, 1024, 256, 0), _between(100, 1024, 256, 1))
WORKLOADS = {
    "256 requests of 100 to 1024 in and out": RAGGED,
    "the same, with an fp8 cache": RAGGED._replace(fp8_cache=True),
    "32 prompts of 1024, 8 samples of 256": BulkWorkload("qwen3-0.6b", [1024] * 32, [256] * 32, 8),
    "1 long prompt among 63 short": BulkWorkload("qwen3-0.6b", [2100] + [10] * 63, [64] * 64),
    "1000 requests of 20 to 400 in, 8 to 512 out": BulkWorkload(
        "llama-1b", _between(20, 400, 1000, 2), _between(8, 512, 1000, 3)
    ),
}


def cases():
    return ()


def _bytes(workload: BulkWorkload) -> int:
    """The least that decoding reads: at each step the weights, and the cache with each prompt once."""
    config, lengths, budgets = PRESETS[workload.model].model, *np.array(workload[1:3])
    slots = int((budgets * (lengths + workload.n * (budgets - 1) / 2)).sum())
    slot = 2 * config.layers * config.kv_heads * config.head_dim * (1 if workload.fp8_cache else 2)
    return slots * slot + 2 * int(budgets.max()) * count_params(config)


@functools.cache
def _timed(script: str, job: str, python: str = sys.executable, checkout: str = str(ROOT)) -> dict:
    process = subprocess.run(
        [python, "-P", ROOT / "benchmarks" / script],
        input=job,
        env=os.environ | dict(PYTHONPATH=checkout),
        capture_output=True,
        text=True,
    )
    if process.returncode:
        return dict(failure=process.stderr[-1500:])
    return json.loads(process.stdout.splitlines()[-1])


def row(name: str, workload: BulkWorkload) -> dict:
    """The peers have no fp8 cache. The release gets each prompt `n` times, and the largest budget for all."""
    config, (_, lengths, budgets, n, fp8_cache) = PRESETS[workload.model].model, workload
    draw = functools.partial(np.random.default_rng(0).integers, config.vocab_size)
    rounds = [[draw(size=length).tolist() for length in lengths] for _ in range(ROUNDS)]
    model, python = (
        {x: getattr(config, x) for x in FIELDS},
        os.environ.get("TRANSFORMERS_PYTHON", sys.executable),
    )

    def job(rounds: list = rounds, **more: dict) -> str:
        return json.dumps(dict(model=model, rounds=rounds, options=dict(max_tokens=budgets, n=n)) | more)

    results = {who: _timed("peers/torch_bulk.py", job(batching=x), python) for who, x in PEERS.items()}
    results["ours"] = _timed(
        "steps/ours_bulk.py", job(options=dict(max_tokens=budgets, n=n, fp8_cache=fp8_cache))
    )
    if checkout := os.environ.get("RELEASED_CHECKOUT"):
        padded = job([prompts * n for prompts in rounds], options=dict(max_tokens=max(budgets)))
        results[RELEASED] = _timed("steps/ours_bulk.py", padded, checkout=checkout)

    facts = dict(suite="bulk", group="Generation: many prompts", name=f"{workload.model}, {name}")
    facts |= dict(flops=0, bytes=_bytes(workload), tokens=n * sum(budgets))
    if failures := [f"{who}: {result['failure']}" for who, result in results.items() if "failure" in result]:
        facts["failure"] = "\n".join(failures)
    results = {who: result for who, result in results.items() if "failure" not in result}
    return facts | dict(
        correct=not failures and all(min(x["tokens"]) >= n * sum(budgets) for x in results.values()),
        us={who: round(statistics.median(x["seconds"][1:]) * 1e6) for who, x in results.items()},
        first_round_s={who: round(x["seconds"][0], 1) for who, x in results.items()},
    )


def rows() -> list[dict]:
    return [row(name, workload) for name, workload in WORKLOADS.items()]


def _over_release(row: dict) -> float:
    return speedup(row, RELEASED) if RELEASED in row["us"] else float("nan")


TARGETS = [
    Goal(
        "256 requests, qwen3-0.6b: share of copy bandwidth", 0.75, lambda rows, x: share_of_copy(rows[0], x)
    ),
    Goal("The same with an fp8 cache: speed over 37e74b5", 2.5, lambda rows, _: _over_release(rows[1])),
    Goal("32 prompts, 8 samples each: speed over 37e74b5", 2.5, lambda rows, _: _over_release(rows[2])),
    Goal(
        "Many prompts: least speed over transformers",
        1.0,
        lambda rows, _: min(speedup(x, who) for x in rows for who in PEERS),
    ),
]


if __name__ == "__main__":
    print(report.to_json(dict(suite="bulk", rows=rows())))
