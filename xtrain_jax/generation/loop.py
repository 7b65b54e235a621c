"""Generating: prompts are read into free pages of the cache, and a loop on the device continues them."""

import contextlib
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from xtrain_jax.generation import prefill as prefilling
from xtrain_jax.generation.budget import MemoryBudget
from xtrain_jax.generation.cache import widest_dtype
from xtrain_jax.generation.decoder import Decoder, stride
from xtrain_jax.generation.options import (
    check_options,
    check_prompts,
    checked_budgets,
    checked_key_data,
    checked_stop_strings,
)
from xtrain_jax.generation.paged_cache import PagedCache
from xtrain_jax.generation.prefixes import PromptCache, queued
from xtrain_jax.generation.reader import PromptReader
from xtrain_jax.generation.requests import Completion, Endings, SampleRequest, seeds
from xtrain_jax.generation.sampler import Penalties, Sampler
from xtrain_jax.generation.scheduler import SHARED_STEPS, Scheduler
from xtrain_jax.generation.sizes import MAX_ROWS, MAX_STEPS, default_memory, step_slots
from xtrain_jax.generation.weights import for_decoding
from xtrain_jax.models.config import ModelConfig, checked_ids
from xtrain_jax.models.params import Params
from xtrain_jax.models.tokenizer import Tokenizer
from xtrain_jax.weights.fp8 import without_codes

STREAM_STEPS = 4  # between visits to the host, when streaming or looking for stop strings


def _requests(
    config: ModelConfig,
    prompts: list[np.ndarray],
    budgets: list[int],
    n: int,
    keys: np.ndarray,
    window: int | None,
) -> list[SampleRequest]:
    slides = window is not None and window <= (config.context or window) and not config.learnt_positions
    requests = []
    for i, seed in enumerate(seeds(keys, prompts, n)):
        prompt, budget = prompts[i // n], budgets[i // n]
        room = budget if slides or config.context is None else config.context + 1 - len(prompt)
        requests.append(
            SampleRequest(i, prompt, min(budget, room), "context" if room < budget else "max_tokens", seed)
        )
    return requests


def _sampler(
    temperature: float, top_k: int | None, top_p: float | None, min_p: float | None, penalties: Penalties
) -> Sampler:
    """With None for each option that would change nothing, so that it costs nothing."""
    penalized = None if penalties == (1, 0, 0) else penalties
    sampler = Sampler(temperature, None if top_p == 1 else top_p, min_p or None, penalized, top_k)
    return jax.tree.map(np.float32, sampler if temperature else Sampler(penalties=penalized))


def _mesh_of(params: Params) -> contextlib.AbstractContextManager[Any]:
    """With Explicit axes, the arrays that a program makes must be on the mesh of its weights."""
    mesh = getattr(getattr(params.embedding, "sharding", None), "mesh", None)
    is_needed = mesh is not None and mesh.explicit_axes and jax.sharding.get_abstract_mesh().empty
    return jax.set_mesh(mesh) if is_needed else contextlib.nullcontext()


def _run(
    scheduler: Scheduler,
    reader: PromptReader,
    decoder: Decoder,
    endings: Endings,
    on_tokens: Callable[[dict[int, list[int]]], object] | None,
    on_finish: Callable[[SampleRequest], object] | None,
    cache: PromptCache | None,
) -> None:
    pages, most = decoder.cache, SHARED_STEPS if decoder.cache.is_shared else MAX_STEPS
    usual = max(STREAM_STEPS, stride()) if on_tokens or endings.stop_strings else most
    steps, first = 1 if on_tokens else usual, scheduler.waiting[0]

    def update_prompt_cache() -> None:
        if cache is not None and first in scheduler.running:
            cache._update(pages, first)

    while scheduler.has_work:
        with _mesh_of(decoder.params):  # The callbacks run as their caller does.
            admitted = scheduler.admit(steps)
            reader.read(admitted, scheduler.held)
            scheduler.keep_prefixes()
            update_prompt_cache()
            drawn = decoder.advance(scheduler.batch, scheduler.rows, steps, scheduler.fewest(bool(on_finish)))
            new = {request.index: endings.extend(request, *results) for request, results in drawn.items()}
            update_prompt_cache()
        if new and on_tokens is not None:
            on_tokens(new)
            steps = usual
        for request in drawn:
            if request.finish_reason is not None and on_finish is not None:
                on_finish(request)


def generate(
    config: ModelConfig,
    params: Params,
    prompts: Sequence[Sequence[int]],
    *,
    max_tokens: int | Sequence[int],
    n: int = 1,
    temperature: float = 1.0,
    key: PRNGKeyArray | Sequence[PRNGKeyArray] | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    repetition_penalty: float = 1.0,
    presence_penalty: float = 0.0,
    frequency_penalty: float = 0.0,
    stop_tokens: Collection[int] | None = None,
    stop_strings: str | Sequence[str] = (),
    tokenizer: Tokenizer | None = None,
    vocab_size: int | None = None,
    window: int | None = None,
    details: bool = False,
    on_tokens: Callable[[list[list[int]]], object] | None = None,
    on_finish: Callable[[int, Completion], object] | None = None,
    cache: PromptCache | None = None,
    fp8_cache: bool = False,
    max_rows: int = MAX_ROWS,
    max_memory: float | None = None,
    prefill: bool = True,
) -> list[Any]:
    """For each prompt, a list of the new token ids. There may be any number of prompts, of any lengths.

    A result ends at a stop token or a stop string, which it includes, after `max_tokens`, or when
    `config.context` is full. Its draws depend on its key and its prompt, and not on the other prompts.

    Args:
      max_tokens: one number, or one for each prompt.
      n: the samples of each prompt, which share its prefill. Sample `j` of prompt `i` is result `i * n + j`.
      temperature: divides the logits. 0 takes the likeliest token, and anything else needs `key`.
      key: one random key, or one for each prompt. With one, a prompt's repeats are further samples of it.
      top_k: draw from this many of the likeliest tokens.
      top_p: draw from the fewest of the likeliest tokens whose probabilities add up to more than this.
      min_p: draw from the tokens that are at least this share as likely as the likeliest.
      repetition_penalty: divides the positive logits, and multiplies the negative ones, of the ids in the
        prompt or drawn so far, as in transformers.
      presence_penalty: is taken from the logit of each id drawn so far.
      frequency_penalty: is taken from an id's logit for each time that it was drawn.
      stop_tokens: by default `config.stop_tokens`.
      stop_strings: a result ends once its text has one of these. They need `tokenizer`.
      tokenizer: gives each `Completion` its text.
      vocab_size: only ids below it are drawn, for a model whose tables have more rows than its tokenizer.
      window: attention sees only this many of the latest tokens. If that fits the context, a result may
        go on past the context's end, unless the model's positions are learnt.
      details: each result is a `Completion`, with log-probabilities, in place of its ids.
      on_tokens: for streaming. It is called every few steps with a list of the newest ids for each result.
      on_finish: is called with each result's number and `Completion` as it ends, in any order.
      cache: keeps the cache of the one prompt for the next call.
      fp8_cache: keys and values are rounded to `float8_e4m3fn`, which halves their memory and its traffic.
      max_rows: the most results that are decoded at once.
      max_memory: the bytes that the cache, and any transposed weights, may take. By default, most of what is
        free. A prompt that would not fit with all its `max_tokens` raises `MemoryError` before any work.
      prefill: False reads the prompts a token at a time, which is slower but compiles one program fewer.
    """
    penalties = Penalties(repetition_penalty, presence_penalty, frequency_penalty)
    check_options(
        max_tokens=max_tokens,
        temperature=temperature,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        presence_penalty=presence_penalty,
        frequency_penalty=frequency_penalty,
        max_memory=max_memory,
        **dict(n=n, top_k=top_k, vocab_size=vocab_size, window=window, max_rows=max_rows),
    )
    max_rows, window = int(max_rows), window and int(window)  # NumPy's integers have no `bit_length`.
    texts, params = check_prompts(config, prompts), without_codes(params)
    budgets, keys = checked_budgets(max_tokens, len(texts)), checked_key_data(key, temperature, len(texts))
    ends = config.stop_tokens
    if stop_tokens is not None:
        ends = checked_ids("stop_tokens", stop_tokens, config.vocab_size).ravel().tolist()
    endings = Endings(set(ends), checked_stop_strings(stop_strings, tokenizer), tokenizer, details)
    if not isinstance(cache, PromptCache | None):
        raise ValueError(f"cache must be an xt.PromptCache(), or left out; got {cache!r:.80}.")
    if cache is not None and len(texts) != 1:
        raise ValueError(f"cache keeps one prompt; got {len(texts)}. Give each its own call and PromptCache.")

    requests = _requests(config, texts, budgets, n, keys, window)
    stream = on_tokens and (lambda new: on_tokens([new.get(i, []) for i in range(len(requests))]))
    finish = on_finish and (lambda request: on_finish(request.index, endings.completion(request)))
    if wanted := [request for request in requests if request.budget]:
        saved = {} if cache is None else cache._recall((config, window, fp8_cache), params, texts[0][:-1])
        queue = queued(wanted, next(iter(saved), None), prefill)
        like = jnp.asarray(params.embedding, widest_dtype(params))
        pages = PagedCache(config, like, window, fp8_cache, is_shared=len(queue) > 1)
        budget = MemoryBudget(
            queue, pages, max_rows, max_memory or default_memory(like), step_slots(config, like, fp8_cache)
        )
        scheduler = Scheduler(queue, pages, budget, prefill)
        read = functools.partial(prefilling.prefill, config, window, fp8_cache, params)
        stops = np.isin(np.arange(config.vocab_size)[:vocab_size], list(ends))
        sampler, stops = jax.device_put((_sampler(temperature, top_k, top_p, min_p, penalties), stops))
        model = for_decoding(config, params, budget.spare)
        decoder = Decoder(model[0], window, details, model[1], sampler, stops, pages, not prefill)
        _run(scheduler, PromptReader(pages, read, saved), decoder, endings, stream, finish, cache)
    for request in requests:
        if not request.budget and finish is not None:
            finish(request)
    return [endings.completion(request) if details else request.tokens for request in requests]
