"""Our step, as `xtrain train --fp8` compiles it."""

import dataclasses
import functools

from benchmarks.steps import on_jax, ours, turns


def trainer(config, settings) -> on_jax.Trainer:
    return ours.trainer(config, dataclasses.replace(settings, fp8=True))


if __name__ == "__main__":
    turns.serve(functools.partial(on_jax.stages, trainer))
