"""Our step, compiled as `xtrain train` compiles it, and so repeatable."""

import functools

import jax

from benchmarks.steps import on_jax, turns
from xtrain_jax.models.tokenizer import byte_tokenizer
from xtrain_jax.training import Model, init_state, language_model
from xtrain_jax.training.placement import Placement
from xtrain_jax.training.task import Programs, compiled


def trainer(config, settings, micro_batches=1) -> on_jax.Trainer:
    task = language_model.bare_task(Model(config, byte_tokenizer()), settings)
    return on_jax.Trainer(
        compile=lambda: compiled(Programs(task, Placement(jax.devices()[:1]), micro_batches).lower_step()),
        start=functools.partial(init_state, task.optimizer),
        loss=lambda result: result[0].loss,
        moments=lambda state: state.optimizer.mu,
    )


if __name__ == "__main__":
    turns.serve(functools.partial(on_jax.stages, trainer))
