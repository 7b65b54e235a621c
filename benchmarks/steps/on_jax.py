"""What the steps on JAX share: the start, the data, and the way that they are measured."""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness.case import normal
from benchmarks.steps.turns import StepShape, microseconds
from xtrain_jax.models.config import ModelConfig
from xtrain_jax.models.params import INIT_SCALE, abstract_params
from xtrain_jax.training import Settings, memory
from xtrain_jax.training.data.batches import Batch

SAMPLE = 2**14  # elements of each gradient that is compared


class Trainer(NamedTuple):
    """`compile()` gives a step from `(state, batch)` to the next state, donated, and the loss's tree.

    `start` makes a state of weights, `loss` finds the loss in that tree, and `moments` the first moments.
    """

    compile: Callable[[], Any]
    start: Callable
    loss: Callable
    moments: Callable


def setting(shape: StepShape, **options: Any) -> tuple[ModelConfig, Settings]:
    settings = Settings(
        steps=1000, batch_size=shape.batch_size, seq_len=shape.seq_len, learning_rate=1e-4, **options
    )
    return ModelConfig(**shape.model), settings


def random_start(config: ModelConfig, settings: Settings, start: Callable) -> Callable[[], tuple]:
    """Compiles now what makes a state and a batch later. Every vector of weights is ones."""
    shapes, structure = jax.tree.flatten(abstract_params(config))
    shapes = [x.update(dtype=jnp.dtype(settings.weight_dtype)) for x in shapes]
    matrices = {
        shape: jax.jit(functools.partial(normal, shape=shape, dtype=settings.weight_dtype, scale=INIT_SCALE))
        .lower(0)
        .compile()
        for shape in {x.shape for x in shapes if x.ndim > 1}
    }
    start = jax.jit(start, donate_argnums=0).lower(structure.unflatten(shapes)).compile()
    size = (settings.batch_size, settings.seq_len + 1)
    tokens = np.random.default_rng(0).integers(config.vocab_size, size=size, dtype=np.int32)

    def make() -> tuple:
        weights = [
            matrices[x.shape](i) if x.ndim > 1 else np.ones(x.shape, x.dtype) for i, x in enumerate(shapes)
        ]
        weights, batch = jax.device_put((structure.unflatten(weights), Batch(tokens[:, :-1], tokens[:, 1:])))
        return jax.block_until_ready((start(weights), batch))

    return make


def gibibytes(step: Any) -> float:
    """XLA's arguments and temporaries."""
    return (step.memory_analysis().argument_size_in_bytes + memory.working(step)) / 2**30


class StepRunner(jax.stages.Wrapped):
    """Runs so many steps, keeps the state, and gives the last one's other result."""

    def __init__(self, step: Any, state: Any, batch: Batch) -> None:
        self.step, self.state, self.batch = step, state, batch

    def __call__(self, count: int) -> Any:
        result = None
        for _ in range(count):
            self.state, result = self.step(self.state, self.batch)
        return jax.block_until_ready(result)


def measured(trainer: Trainer, make: Callable[[], tuple], samples: Callable) -> Iterator[dict]:
    """A contestant's stages. `make()` gives a state and a batch, and `samples` picks from the moments."""
    yield {}

    begun = time.perf_counter()
    step = trainer.compile()
    compiling = time.perf_counter() - begun
    yield {}

    steps, begun = StepRunner(step, *make()), time.perf_counter()
    loss = float(trainer.loss(steps(1)))
    yield dict(first_s=compiling + time.perf_counter() - begun)

    gradients = samples(
        trainer.moments(steps.state)
    )  # After one step, the moments are the clipped gradients.
    yield dict(
        us=microseconds(steps), gib=gibibytes(step), compile_s=compiling, loss=loss, gradients=gradients
    )


def _samples(mu: Any) -> list[list[float]]:
    """The first layer's gradient has crossed every other layer."""
    return [
        np.array(x).ravel()[:SAMPLE].tolist() for x in (mu.layers[0].qkv, mu.layers[-1].out, mu.final_norm)
    ]


def stages(
    make_trainer: Callable[[ModelConfig, Settings], Trainer], shape: StepShape, **options: Any
) -> Iterator[dict]:
    """`options` are further `Settings`."""
    trainer = make_trainer(*(given := setting(shape, **options)))
    return measured(trainer, random_start(*given, trainer.start), _samples)
