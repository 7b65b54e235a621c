"""Our GRPO step, from the parts that the loop runs: whole, or its update alone on random completions.

The `form` is "step", "update", or "repeated", an update in which each completion has a copy of its prompt.
"""

import dataclasses
import functools
import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import xtrain_jax as xt
from benchmarks.steps import on_jax, turns
from benchmarks.steps.grpo_work import GrpoWork, reward, word_tokenizer
from xtrain_jax.models.tokenizer import Tokenizer
from xtrain_jax.training import Options, Settings, init_state, language_model
from xtrain_jax.training.data.record_set import RecordSet, RolloutPrompt
from xtrain_jax.training.objectives import grpo
from xtrain_jax.training.placement import put, shardings_of
from xtrain_jax.training.rollouts import rolled_out
from xtrain_jax.training.task import Programs, Task, compiled

STEPS = 3
REPEATED_PROMPTS = 2  # in a micro-batch, which then has about as many tokens as our whole update


def _repeating_loss(config: xt.ModelConfig, params: xt.Params, batch: Any) -> tuple[jax.Array, jax.Array]:
    """Under plain causal attention, and with the head on the completions alone."""
    prompts, completions = jnp.asarray(batch.prompts), jnp.asarray(batch.completions)
    rows = jnp.concatenate([jnp.repeat(prompts[:, None], completions.shape[1], 1), completions], 2)
    x = xt.hidden_states(config, params, rows)[:, :, prompts.shape[1] - 1 : -1]
    log_probs = -xt.linear_cross_entropy(x, params.embedding, completions, reduction="none")
    losses = xt.grpo_loss(log_probs, xt.group_advantages(batch.rewards.sum(2)))
    return jnp.sum(losses.sum((1, 2)) * batch.token_share), jnp.sum(completions[..., 0] >= 0)


def _task(work: GrpoWork) -> tuple[Task, xt.ModelConfig, Settings]:
    config, tokenizer = xt.ModelConfig(**work.model), Tokenizer(word_tokenizer(work), "numbers")
    settings = Settings(
        objective="grpo",
        reward=[reward],
        steps=1000,
        learning_rate=1e-6,
        batch_size=work.prompts,
        seq_len=work.prompt_tokens + work.completion_tokens,
        group_size=work.samples,
        max_completion_tokens=work.completion_tokens,
    )
    records = [RolloutPrompt(ids.astype(np.uint32), "", {}, "") for ids in work.prompt_ids()]
    data = RecordSet("grpo", work.prompt_tokens, tokenizer, records, records, [], [], has_chats=False)
    model = language_model.Model(config, tokenizer)
    bare = language_model.bare_task(model, settings)
    return grpo.completed(bare, model, settings, data, work.prompts, 1), config, settings


def _with_random_samples(batch: Any, vocab: int) -> Any:
    rng, shape = np.random.default_rng(1), batch.completions.shape
    return batch._replace(
        completions=rng.integers(vocab, size=shape, dtype=np.int32),
        rewards=rng.random(batch.rewards.shape, np.float32),
        token_share=np.full_like(batch.token_share, 1 / shape[-1]),
    )


def stages(shape: turns.StepShape) -> Iterator[dict]:
    work, form, placement = GrpoWork.of(shape), shape.model["form"], Options(devices=1).placement()
    (task, config, settings), parts = _task(work), 1
    if form == "repeated":
        task = dataclasses.replace(task, loss=functools.partial(_repeating_loss, config))
        parts = work.prompts // REPEATED_PROMPTS
    programs = Programs(task, placement, parts)
    make = on_jax.random_start(config, settings, functools.partial(init_state, task.optimizer))
    yield {}

    update, rows = compiled(programs.lower_step()), shardings_of(programs.batch)
    yield {}

    state, fixed = put(make()[0], shardings_of(programs.state)), task.batch(1)
    fixed = put(_with_random_samples(fixed, config.vocab_size), rows)

    def steps(count: int) -> Any:
        nonlocal state
        for number in range(1, count + 1):
            batch = (
                put(rolled_out(task, placement, state, task.batch(number), ()), rows)
                if form == "step"
                else fixed
            )
            state, results = update(state, batch)
        return jax.block_until_ready(results)[0]

    result = dict(grad_norm=float(steps(1).grad_norm), gib=on_jax.gibibytes(update))
    yield result

    steps(1)
    begun = time.perf_counter()
    steps(STEPS)
    yield result | dict(us=(time.perf_counter() - begun) / STEPS * 1e6)


if __name__ == "__main__":
    turns.serve(stages)
