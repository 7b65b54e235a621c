"""How soon each contestant reaches AdamW's final held-out loss, in the set-up of `benchmarks.fp8_curves`.

Each recipe is trained at three rates, and its best counts. Muon's schedule is the shorter, so that its rate
has fallen by then too. PyTorch does not train: it is given the curve of the same recipe in our trainer, and
its own time for a step. With Muon, that is its step with AdamW, with Muon's time on the layers' matrices in
the place of AdamW's.
"""

import argparse
import dataclasses
import functools
import json
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import fp8_curves
from benchmarks.harness import report
from benchmarks.peers import torch_timer
from benchmarks.steps import turns
from xtrain_jax import training
from xtrain_jax.models.params import abstract_params, in_fp8_products, takes_weight_decay
from xtrain_jax.models.tokenizer import byte_tokenizer
from xtrain_jax.training import language_model, step
from xtrain_jax.training.data.batches import Batch
from xtrain_jax.training.task import compiled
from xtrain_jax.weights.fp8 import without_codes

EVERY = 50  # steps between held-out losses
RECORD = report.RESULTS.with_name("time_to_loss.json")
PLOT = report.DOCS.with_name("time_to_loss.svg")


class Recipe(NamedTuple):
    optimizer: str
    rates: tuple[float, ...]
    fp8: bool = False
    options: tuple = ()  # further arguments of the optimizer, as pairs


RECIPES = {
    "AdamW": Recipe("adamw", (3e-4, 7e-4, 1.5e-3)),
    "Muon": Recipe("muon", (7e-4, 1.5e-3, 3e-3)),
    "NorMuon, Polar Express, fp8": Recipe(
        "muon",
        (7e-4, 1.5e-3, 3e-3),
        fp8=True,
        options=(("ns_coeffs", "polar_express"), ("normuon_beta", 0.95)),
    ),
}
GOALS = {"torch.compile, AdamW": 2.0, "torch.compile, Muon": 1.4}
COLOURS = "#777", "#2b8a3e", "#1f6fb2", "#7048e8", "#d9480f"


def prepare(recipe: Recipe, steps: int, batch: Batch) -> Callable[..., dict]:
    """Compiles once for all rates, and returns what trains at one."""
    changes = dict(steps=steps, warmup_steps=steps // 10, learning_rate=1.0, fp8=recipe.fp8)
    settings = dataclasses.replace(fp8_curves.SETTINGS, **changes)
    task = language_model.bare_task(training.Model(fp8_curves.CONFIG, byte_tokenizer()), settings)
    shared = dict(
        weight_decay=settings.weight_decay, mask=takes_weight_decay, max_grad_norm=settings.max_grad_norm
    )
    shared |= dict(compute_dtype=jnp.bfloat16, fp8=recipe.fp8 and in_fp8_products, **dict(recipe.options))

    def optimizer(peak):
        def rate(count):
            return peak * language_model.schedule(settings)(count)

        return language_model.OPTIMIZERS[recipe.optimizer](settings, learning_rate=rate, **shared)

    def advance(state, batch, peak):
        return step.train_step(task.loss, optimizer(peak), state, batch, compute_dtype=jnp.bfloat16)[0]

    def summed_loss(state, batch):
        return task.loss(without_codes(step.for_loss(state, jnp.bfloat16)), batch)

    start = jax.jit(lambda: step.init_state(optimizer(1.0), task.params()))
    types = jax.eval_shape(start), batch
    lowered = (
        jax.jit(advance, donate_argnums=0).lower(*types, np.float32(1)),
        jax.jit(summed_loss).lower(*types),
    )
    with ThreadPoolExecutor() as pool:
        advance, summed_loss = pool.map(compiled, lowered)

    def train(peak: float, held_out: list, trained_on: list) -> dict:
        state, curve, seconds = start(), {}, []
        for done in range(EVERY, len(trained_on) + 1, EVERY):
            began = time.perf_counter()
            for batch in trained_on[done - EVERY : done]:
                state = advance(state, batch, np.float32(peak))
            jax.block_until_ready(state)
            seconds.append(time.perf_counter() - began)
            total, count = np.sum(jax.device_get([summed_loss(state, batch) for batch in held_out]), 0)
            curve[done] = round(float(total / count), 4)
        print(recipe, peak, curve[len(trained_on)], file=sys.stderr)
        return dict(rate=peak, held_out=curve, step_ms=round(1e3 * float(np.median(seconds)) / EVERY, 3))

    return train


def torch_step_ms() -> dict[str, float]:
    config, settings = fp8_curves.CONFIG, fp8_curves.SETTINGS
    shape = turns.StepShape(dataclasses.asdict(config), settings.batch_size, settings.seq_len)
    sizes = [size for w in abstract_params(config).layers[0].matrices.values() for size in w.shape[::-1]]
    with ThreadPoolExecutor() as pool:
        start = functools.partial(pool.submit, torch_timer.start)
        timers = [
            start(f"benchmarks.peers.torch_{name}", config.layers, *sizes) for name in ("muon", "adamw")
        ]
    muon, adamw = (timer.result()() for timer in timers)
    (whole,) = turns.compete({("torch.compile",): ("peers.torch_compile", shape)}).values()
    if "failure" in whole:
        sys.exit(whole["failure"])
    return {"AdamW": whole["us"] / 1e3, "Muon": (whole["us"] + muon - adamw) / 1e3}


def contestants(record: dict) -> tuple[float, dict[str, list[tuple[float, float]]]]:
    """The loss to reach, and the seconds and losses of each contestant's best run."""

    def last(run: dict) -> float:
        return np.nan_to_num([*run["held_out"].values()][-1], nan=np.inf)

    def points(run: dict, step_ms: float) -> list[tuple[float, float]]:
        return [(int(done) * step_ms / 1e3, loss) for done, loss in run["held_out"].items()]

    goal = min(map(last, record["runs"]["AdamW"]))
    best = {
        name: min(runs, key=lambda run: (reached(points(run, 1), goal), last(run)))
        for name, runs in record["runs"].items()
    }
    theirs = {
        f"torch.compile, {name}": points(best[name], ms) for name, ms in record["torch_step_ms"].items()
    }
    return goal, theirs | {f"ours, {name}": points(run, run["step_ms"]) for name, run in best.items()}


def reached(points: list[tuple[float, float]], goal: float) -> float:
    return next((seconds for seconds, loss in points if loss <= goal), np.inf)


def plot(record: dict) -> str:
    """The curves near the loss to reach, as an SVG picture."""
    goal, curves = contestants(record)
    longest, low, high = max(curve[-1][0] for curve in curves.values()), goal - 0.5, goal + 2

    def at(seconds: float, loss: float) -> tuple[int, int]:
        return round(50 + 520 * seconds / longest), round(280 - 240 * (loss - low) / (high - low))

    text = fp8_curves.text
    marks = [text(310, 22, f"Held-out loss by seconds of training, on an {record['card']}")]
    marks += [text(at(seconds, low)[0], 300, f"{seconds:.0f}") for seconds in np.linspace(0, longest, 6)]
    for loss in np.arange(low, high + 0.1, 0.5):
        y = at(0, loss)[1]
        marks += [f'<path d="M50 {y}H570" stroke="#ddd"/>', text(42, y + 4, f"{loss:.2f}", "end")]
    for i, ((name, curve), colour) in enumerate(zip(curves.items(), COLOURS, strict=True)):
        points = " ".join("{},{}".format(*at(*point)) for point in curve if low <= point[1] <= high)
        marks += [f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>']
        marks += [
            text(570, 58 + 18 * i, f"{name}: {reached(curve, goal):.1f} s to {goal:.2f}", "end", colour)
        ]
    return fp8_curves.picture(marks)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.time_to_loss", description=__doc__)
    parser.add_argument("--plot", action="store_true", help="only draw the recorded curves again")
    parser.add_argument(
        "--muon-steps", type=int, default=1000, help=f"Muon's schedule; a multiple of {EVERY}"
    )
    if not (options := parser.parse_args()).plot:
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # PyTorch needs room too.
        record: dict = dict(torch_step_ms=torch_step_ms(), card=jax.devices()[0].device_kind, runs={})
        held_out, trained_on = jax.device_put(fp8_curves.batches())
        for name, recipe in RECIPES.items():
            steps = options.muon_steps if recipe.optimizer == "muon" else len(trained_on)
            train = prepare(recipe, steps, held_out[0])
            record["runs"][name] = [train(rate, held_out, trained_on[:steps]) for rate in recipe.rates]
            RECORD.write_text(json.dumps(record) + "\n")
    record = json.loads(RECORD.read_text())
    PLOT.write_text(plot(record))
    goal, curves = contestants(record)
    seconds = {name: reached(curve, goal) for name, curve in curves.items()}
    ours = min(value for name, value in seconds.items() if name not in GOALS)
    for name, bound in GOALS.items():
        print(f"{seconds[name] / ours:.2f} times sooner than {name}; the target is {bound}")


if __name__ == "__main__":
    main()
