"""Our LoRA step. `shape.model` also has `settings`, with the `Settings` that choose the base."""

import dataclasses
import functools
import time
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

import xtrain_jax as xt
from benchmarks.steps import on_jax, turns
from xtrain_jax.models.params import map_weights
from xtrain_jax.models.quantization import GROUP_SIZES
from xtrain_jax.ops import repeatable
from xtrain_jax.training import Settings, init_state, language_model, lora, train_step
from xtrain_jax.training.task import compiled

RANK = 16
MAX_TIMED_TOKENS, MAX_RUN_TOKENS = 8192, 65536  # A longer step runs only once, or is only compiled.


def _base(config: xt.ModelConfig, settings: Settings, key: jax.Array) -> xt.Params:
    """Random weights, in the form in which a run holds its base."""
    params = xt.init_params(config, key, dtype=jnp.bfloat16)
    if bits := settings.bits:
        quantize = functools.partial(xt.quantize, bits=bits, group_size=GROUP_SIZES[bits])
        return map_weights(lambda layer, name, w: quantize(w), params)
    return lora.with_fp8_codes(params) if settings.fp8 else params


def stages(shape: turns.StepShape) -> Iterator[dict]:
    sizes = dict(shape.model)
    given = dict(batch_size=shape.batch_size, seq_len=shape.seq_len, **sizes.pop("settings"))
    config, settings = (
        xt.ModelConfig(**sizes),
        Settings(steps=1000, learning_rate=1e-4, lora_rank=RANK, **given),
    )
    optimizer, key = language_model.optimizer(settings), jax.random.key(0, impl="rbg")
    tokens = np.random.default_rng(0).integers(config.vocab_size, size=(shape.batch_size, shape.seq_len + 1))

    def loss(adapters, tokens, base):
        options = dict(reduction="sum", recompute=settings.recomputation, fp8=settings.fp8)
        inputs, labels = tokens[:, :-1], tokens[:, 1:]
        return xt.loss(config, xt.add_adapters(base, adapters), inputs, labels, **options), labels.size

    def step(state, inputs):
        return train_step(loss, optimizer, state, *inputs, compute_dtype=jnp.bfloat16)

    def start(layer):
        """Every layer is a copy of one, which is quick to make and as slow to read."""
        parts = layer.layers, xt.init_adapters(layer, key, rank=RANK)
        layers, adapters = (jax.tree.map(jnp.copy, part * config.layers) for part in parts)
        return init_state(optimizer, adapters), (
            jnp.asarray(tokens),
            dataclasses.replace(layer, layers=layers),
        )

    one_layer = functools.partial(_base, dataclasses.replace(config, layers=1), settings)
    make = repeatable.compile_for(lambda key: start(one_layer(key)), key)
    yield {}

    program = compiled(jax.jit(step, donate_argnums=0).lower(*make.out_info))
    result = dict(gib=on_jax.gibibytes(program))
    yield result

    if shape.seq_len <= MAX_RUN_TOKENS:
        steps, begun = on_jax.StepRunner(program, *jax.block_until_ready(make(key))), time.perf_counter()
        first = steps(1)
        result |= dict(
            us=(time.perf_counter() - begun) * 1e6, loss=float(first.loss), grad_norm=float(first.grad_norm)
        )
        yield result
        yield result | (dict(us=turns.microseconds(steps)) if shape.seq_len <= MAX_TIMED_TOKENS else {})
    else:
        yield from (result, result)


if __name__ == "__main__":
    turns.serve(stages)
