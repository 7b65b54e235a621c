"""Our step, as `xtrain train --micro-batches 4` compiles it."""

import functools

from benchmarks.steps import on_jax, ours, turns

trainer = functools.partial(ours.trainer, micro_batches=4)

if __name__ == "__main__":
    turns.serve(functools.partial(on_jax.stages, trainer))
