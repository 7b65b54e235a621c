"""Many prompts through `xt.generate`, prefill included, beside transformers' continuous batching.

Each contestant has the GPU to itself, in a process of its own. It samples at temperature 1 from random
weights, with no stop token. Every round has new prompts, and the first, which compiles, is not counted.
With a checkout of commit 37e74b5 in the folder `RELEASED_CHECKOUT`, that is timed too, which takes an H200.
`TRANSFORMERS_PYTHON` names the Python that has transformers. Run as a module, this records nothing, and may
take only some workloads and contestants:

    python -m benchmarks.suites.bulk 0 1 2 --only ours "commit 37e74b5"
"""

import argparse
import functools
import json
import os
import pathlib
import statistics
import subprocess
import sys
from collections.abc import Collection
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
CONTESTANTS = "ours", RELEASED, *PEERS
TIMEOUT = 1800  # seconds, for all of one contestant's rounds
ALONE = {"qwen3-0.6b": 1.3, "smol-135m": 1.3, "llama-1b": 1.0}  # The goal for one prompt, over the release.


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
    "qwen3-0.6b, 256 requests of 100 to 1024 in and out": RAGGED,
    "qwen3-0.6b, the same, with an fp8 cache": RAGGED._replace(fp8_cache=True),
    "qwen3-0.6b, 32 prompts of 1024, 8 samples of 256": BulkWorkload(
        "qwen3-0.6b", [1024] * 32, [256] * 32, 8
    ),
    "qwen3-0.6b, 1 long prompt among 63 short": BulkWorkload("qwen3-0.6b", [2100] + [10] * 63, [64] * 64),
    "llama-1b, 1000 requests of 20 to 400 in, 8 to 512 out": BulkWorkload(
        "llama-1b", _between(20, 400, 1000, 2), _between(8, 512, 1000, 3)
    ),
    **{f"{model}, 1 prompt of 256, 512 out": BulkWorkload(model, [256], [512]) for model in ALONE},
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
def _timed(script: str, job: str, python: str, checkout: pathlib.Path, timeout: float) -> dict:
    try:
        process = subprocess.run(
            [python, "-P", ROOT / "benchmarks" / script],
            input=job,
            env=os.environ | dict(PYTHONPATH=str(checkout)),
            capture_output=True,
            text=True,
            timeout=timeout,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return dict(failure=str(error))
    if process.returncode:
        return dict(failure=f"{process.stderr[-1500:]}Exit status {process.returncode}.")
    return json.loads(process.stdout.splitlines()[-1])


def _released_checkout() -> pathlib.Path | None:
    if not (folder := os.environ.get("RELEASED_CHECKOUT")):
        return None
    if not pathlib.Path(folder, "xtrain_jax", "__init__.py").is_file():  # The installed one would be timed.
        sys.exit(f"RELEASED_CHECKOUT is {folder}, which has no xtrain_jax. Name a checkout of {RELEASED}.")
    return pathlib.Path(folder)


def _runs(workload: BulkWorkload) -> dict[str, tuple[str, str, str, pathlib.Path]]:
    """Each contestant's script, job, Python and checkout.

    The peers have no fp8 cache. The release gets each prompt `n` times, and the largest budget for all.
    """
    config, (_, lengths, budgets, n, fp8_cache) = PRESETS[workload.model].model, workload
    draw = functools.partial(np.random.default_rng(0).integers, config.vocab_size)
    rounds = [[draw(size=length).tolist() for length in lengths] for _ in range(ROUNDS)]
    model, options = {x: getattr(config, x) for x in FIELDS}, dict(max_tokens=budgets, n=n)

    def job(**changes: object) -> str:
        return json.dumps(dict(model=model, rounds=rounds, options=options) | changes)

    ours, python = "steps/ours_bulk.py", os.environ.get("TRANSFORMERS_PYTHON", sys.executable)
    runs = {"ours": (ours, job(options=options | dict(fp8_cache=fp8_cache)), sys.executable, ROOT)}
    if checkout := _released_checkout():
        padded = job(rounds=[prompts * n for prompts in rounds], options=dict(max_tokens=max(budgets)))
        runs[RELEASED] = ours, padded, sys.executable, checkout
    return runs | {who: ("peers/torch_bulk.py", job(batching=x), python, ROOT) for who, x in PEERS.items()}


def row(
    name: str, workload: BulkWorkload, only: Collection[str] = CONTESTANTS, timeout: float = TIMEOUT
) -> dict:
    results, tokens = {}, workload.n * sum(workload.budgets)
    for who, run in _runs(workload).items():
        if who in only:
            results[who] = _timed(*run, timeout)
            print(f"{name}: {who}", results[who], file=sys.stderr)

    facts: dict = dict(suite="bulk", group="Generation: many prompts", name=name)
    facts |= dict(flops=0, bytes=_bytes(workload), tokens=tokens)
    if failures := [f"{who}: {result['failure']}" for who, result in results.items() if "failure" in result]:
        facts["failure"] = "\n".join(failures)
    results = {who: result for who, result in results.items() if "failure" not in result}
    return facts | dict(
        correct=not failures and all(min(x["tokens"]) >= tokens for x in results.values()),
        us={who: round(statistics.median(x["seconds"][1:]) * 1e6) for who, x in results.items()},
        first_round_s={who: round(x["seconds"][0], 1) for who, x in results.items()},
        attention={who: x["attention"] for who, x in results.items() if "attention" in x},
    )


def rows() -> list[dict]:
    return [row(name, workload) for name, workload in WORKLOADS.items()]


def _over_release(row: dict) -> float:
    return speedup(row, RELEASED) if RELEASED in row["us"] else float("nan")


def _alone(model: str, goal: float) -> Goal:
    place = [(x.model, len(x.lengths)) for x in WORKLOADS.values()].index((model, 1))
    return Goal(f"1 prompt, {model}: speed over 37e74b5", goal, lambda rows, _: _over_release(rows[place]))


TARGETS = [
    Goal(
        "256 requests, qwen3-0.6b: share of copy bandwidth", 0.75, lambda rows, x: share_of_copy(rows[0], x)
    ),
    Goal("The same with an fp8 cache: speed over 37e74b5", 2.5, lambda rows, _: _over_release(rows[1])),
    Goal("32 prompts, 8 samples each: speed over 37e74b5", 2.5, lambda rows, _: _over_release(rows[2])),
    *(_alone(model, goal) for model, goal in ALONE.items()),
    Goal(
        "Many prompts: least speed over transformers",
        1.0,
        lambda rows, _: min(speedup(x, who) for x in rows for who in PEERS),
    ),
]


def main() -> None:
    names = list(WORKLOADS)
    listed = "\n".join(f"{i}: {name}" for i, name in enumerate(names))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", type=int, choices=range(len(names)), help=listed)
    parser.add_argument("--only", nargs="+", choices=CONTESTANTS, default=CONTESTANTS)
    parser.add_argument("--timeout", type=float, default=TIMEOUT, help="seconds for each contestant")
    options = parser.parse_args()
    if RELEASED in options.only and options.only is not CONTESTANTS and not _released_checkout():
        parser.error(f"Set RELEASED_CHECKOUT to a checkout of {RELEASED}.")
    chosen = [names[i] for i in options.workloads] or names
    timed = [row(name, WORKLOADS[name], options.only, options.timeout) for name in chosen]
    print(report.to_json(dict(suite="bulk", rows=timed)))


if __name__ == "__main__":
    main()
