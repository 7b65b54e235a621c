"""The training loop. It reads each step's results some steps late, so the device never waits for the host."""

import collections
import functools
import math
import time
from collections.abc import Callable
from typing import NamedTuple

import jax

from xtrain_jax.models import transformer
from xtrain_jax.models.config import ModelConfig
from xtrain_jax.ops import repeatable
from xtrain_jax.ops.linear_cross_entropy import IGNORE_INDEX
from xtrain_jax.training import data, step
from xtrain_jax.training.settings import Settings

STEPS_IN_FLIGHT = 4
STEPS_TIMED = 50  # `tokens_per_second` is over so many of the latest


class Record(NamedTuple):
    """One step, counted from 1. Losses are in nats a token, and `held_out_loss` is from after the update."""

    step: int
    loss: float
    grad_norm: float
    learning_rate: float
    tokens_per_second: int
    held_out_loss: float | None


class _Recorder:
    """Turns results that are still on the device into `Record`s, oldest first."""

    def __init__(self, settings: Settings, held_out_tokens: int, report: Callable[[Record], None]) -> None:
        self._step_tokens = settings.batch_size * settings.seq_len
        self._held_out_tokens = held_out_tokens
        self._report = report
        self._pending: collections.deque[tuple[int, step.Metrics, list[jax.Array]]] = collections.deque()
        self._times = collections.deque([time.perf_counter()], maxlen=STEPS_TIMED + 1)

    def add(self, number: int, metrics: step.Metrics, held_out_sums: list[jax.Array]) -> None:
        self._pending.append((number, *jax.copy_to_host_async((metrics, held_out_sums))))

    def drain(self, *, keep: int) -> None:
        while len(self._pending) > keep:
            number, metrics, sums = self._pending.popleft()
            loss, grad_norm, rate = map(float, metrics)
            held_out = sum(map(float, sums)) / self._held_out_tokens
            if not math.isfinite(loss + grad_norm + held_out):
                raise FloatingPointError(
                    f"training diverged at step {number}: a loss or the gradient is not finite. "
                    "Try a lower --learning-rate."
                )
            self._times.append(time.perf_counter())
            speed = self._step_tokens * (len(self._times) - 1) / (self._times[-1] - self._times[0])
            self._report(Record(number, loss, grad_norm, rate, round(speed), held_out if sums else None))


def train(
    config: ModelConfig, settings: Settings, corpus: data.Corpus, report: Callable[[Record], None]
) -> step.State:
    """Trains a fresh model on the default device, and hands `report` the `Record` of each step in order.

    The same arguments give the same bits on the same hardware. Raises `FloatingPointError` on diverging.
    """
    if config.vocab_size < data.BYTE_VALUES:
        raise ValueError(
            f"vocab_size must be at least {data.BYTE_VALUES} to hold bytes; got {config.vocab_size}."
        )
    data.check_length(corpus, settings)

    state, batch = step.abstract_arguments(config, settings)
    advance = repeatable.compile_for(
        functools.partial(step.train_step, config, settings), state, batch, donate_argnums=0
    )
    summed_loss = repeatable.compile_for(
        functools.partial(transformer.loss, config, reduction="sum"), state.compute_params, *batch
    )
    held_out = data.held_out_batches(corpus, settings)
    held_out_tokens = sum(int((batch.labels != IGNORE_INDEX).sum()) for batch in held_out)
    held_out, state = jax.device_put(held_out), step.init_state(config, settings, step.compute_dtype())

    recorder = _Recorder(settings, held_out_tokens, report)
    for number in range(1, settings.steps + 1):
        state, metrics = advance(state, data.training_batch(corpus, settings, number))
        due = number % settings.eval_every == 0 or number == settings.steps
        recorder.add(
            number, metrics, [summed_loss(state.compute_params, *batch) for batch in held_out if due]
        )
        recorder.drain(keep=STEPS_IN_FLIGHT)
    recorder.drain(keep=0)
    return state
