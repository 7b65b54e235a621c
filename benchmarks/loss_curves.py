"""Trains one model on a text with our step and with plain JAX's, from the same weights and batches.

It fails if the two losses are ever more than 1% apart, or if any op of our step is not a kernel. As a
control it also gives how far plain JAX drifts from itself when its first weights are nudged.
"""

import argparse
import dataclasses
import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from benchmarks.peers import plain_jax
from benchmarks.steps import ours
from xtrain_jax import ModelConfig, training
from xtrain_jax.models.tokenizer import byte_tokenizer
from xtrain_jax.training.task import explain_step

BOUND = 0.01
NUDGE = 1e-5
# The text is read as bytes, but the table is a real one's size, so that the loss takes it in several chunks.
CONFIG = ModelConfig(
    vocab_size=49152, width=512, layers=4, heads=8, kv_heads=4, head_dim=64, mlp_width=1536, qk_norm=True
)
# At three times this rate or more, the control alone has drifted by over 1%.
SETTINGS = training.Settings(steps=300, batch_size=8, seq_len=1024, learning_rate=1e-4, mask_documents=False)


def prepare(text: str, steps: int):
    """Compiles both steps, and returns what trains with them and gives the results."""
    settings, model = dataclasses.replace(SETTINGS, steps=steps), training.Model(CONFIG, byte_tokenizer())
    options = training.Options(devices=1)
    with tempfile.TemporaryDirectory() as cache:
        corpus = training.load_corpus([text], model.tokenizer, seq_len=settings.seq_len, cache=cache)
        task = training.make_task(model, settings, corpus, options)
        batches = [task.batch(number + 1) for number in range(steps)]
    trainers = [module.trainer(CONFIG, settings) for module in (ours, plain_jax)]
    with ThreadPoolExecutor() as pool:
        programs = pool.map(lambda trainer: trainer.compile(), trainers)
        params, random = jax.device_get(task.params()), np.random.default_rng(0)
    our_run, peer_run = zip(trainers, programs, strict=True)
    nudged = jax.tree.map(lambda x: x * (1 + NUDGE * random.standard_normal(x.shape, np.float32)), params)
    routes = {entry.op: entry.route for entry in explain_step(task, options)}

    def curve(trainer, step, params):
        state, losses = jax.jit(trainer.start)(params), []
        for batch in batches:
            state, result = step(state, batch)
            losses.append(trainer.loss(result))
        return np.array(jax.device_get(losses), np.float64)

    def results() -> dict:
        got, want, control = curve(*our_run, params), curve(*peer_run, params), curve(*peer_run, nudged)
        gaps = np.abs(got / want - 1)
        shown = sorted({0, *range(49, steps, 50), int(gaps.argmax())})
        return dict(
            card=jax.devices()[0].device_kind,
            routes=routes,
            ours_and_plain_jax={i + 1: [round(got[i], 4), round(want[i], 4)] for i in shown},
            mean_gap=round(gaps.mean(), 5),
            largest_gap=round(gaps.max(), 5),
            largest_gap_of_control=round(np.abs(control / want - 1).max(), 5),
            passed=bool(gaps.max() <= BOUND) and set(routes.values()) == {"pallas"},
        )

    return results


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.loss_curves", description=__doc__)
    parser.add_argument("text", help="a text file, of a megabyte or more")
    parser.add_argument("--steps", type=int, default=SETTINGS.steps)
    options = parser.parse_args()
    results = prepare(options.text, options.steps)()
    print(json.dumps(results, indent=2))
    sys.exit(not results["passed"])


if __name__ == "__main__":
    main()
