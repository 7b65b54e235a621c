"""The training loop's speed as a share of the bare step's, with data loading, logging and checkpoints.

The loop runs twice `--steps` steps, with a checkpoint between the halves. The first half gives its steady
speed. What the second half takes beyond that is the cost of a checkpoint, which is then spread over the five
minutes between two. The bare step is the same program on one batch, timed before the loop and after it,
and the faster counts.
"""

import argparse
import dataclasses
import json
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import jax

from xtrain_jax import training
from xtrain_jax.training import folder, loop
from xtrain_jax.training.display import Display
from xtrain_jax.training.placement import Placement, put, shardings_of
from xtrain_jax.training.task import Programs, compiled

WARM_UP = 5  # steps


def bare_seconds(advance, state, batch, steps):
    for count in (WARM_UP, steps):
        start = time.perf_counter()
        for _ in range(count):
            state, metrics = advance(state, batch)
        jax.block_until_ready(metrics)
    return (time.perf_counter() - start) / steps


def loop_seconds(task, advance, out, half):
    """A steady step's seconds, a checkpoint's, whether that was written in time, and the last state."""
    ends, written, options = {}, [], training.Options(devices=1, save_every=half)
    with (
        Display(quiet=True).training("", task.steps) as (started, show),
        mock.patch.object(Programs, "lower_step"),
        mock.patch.object(loop, "compiled", return_value=advance),
    ):

        def report(record):
            ends[record.step] = time.perf_counter()
            show(record)
            if record.step == task.steps:
                written.append(folder.last_saved_step(out) == half)

        state = training.train(task, out, options, started=started, report=report)
    steady = (ends[half] - ends[WARM_UP]) / (half - WARM_UP)
    return steady, max(0, ends[task.steps] - ends[half] - half * steady), written[0], state


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training_loop", description=__doc__)
    parser.add_argument("files", nargs="*", help="by default Python's help topics")
    parser.add_argument("--model", default="smol-135m", help="a preset")
    parser.add_argument("--steps", type=int, default=100, help="in each half")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        model, settings = training.open_model(options.model, steps=2 * options.steps)
        corpus = training.load_corpus(options.files, model.tokenizer, seq_len=settings.seq_len, cache=scratch)
        task = training.make_task(model, settings, corpus, training.Options(devices=1))
        task = dataclasses.replace(task, held_out=())
        programs = Programs(task, Placement(jax.devices()[:1]))
        advance, state = compiled(programs.lower_step()), programs.first_state()
        batch = put(task.batch(1), shardings_of(programs.batch))
        before = bare_seconds(advance, state, batch, options.steps // 2)
        print(f"bare step: {1e3 * before:.2f} ms", file=sys.stderr)
        steady, checkpoint, written, state = loop_seconds(task, advance, Path(scratch, "run"), options.steps)
        print(f"in the loop: {1e3 * steady:.2f} ms, and {checkpoint:.2f} s a checkpoint", file=sys.stderr)
        after = bare_seconds(advance, state, batch, options.steps // 2)

    bare = min(before, after)
    results = dict(
        card=jax.devices()[0].device_kind,
        jax=jax.__version__,
        model=options.model,
        bare_step_ms=[round(1e3 * seconds, 3) for seconds in (before, after)],
        loop_step_ms=round(1e3 * steady, 3),
        checkpoint_seconds=round(checkpoint, 3),
        checkpoint_written_while_timed=written,
        share_of_bare_step=round(bare / steady * (1 - checkpoint / loop.SAVE_SECONDS), 4),
    )
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
