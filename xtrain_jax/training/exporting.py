"""Writes a trained model for others to load."""

import dataclasses

import jax

from xtrain_jax.models.hf.files import Source
from xtrain_jax.models.hf.pretrained import save_pretrained
from xtrain_jax.training.data.corpus import Corpus
from xtrain_jax.training.data.encoding import with_chat_template
from xtrain_jax.training.language_model import Model, whole_model
from xtrain_jax.training.placement import to_host
from xtrain_jax.training.settings import Settings
from xtrain_jax.training.step import State
from xtrain_jax.training.task import Task


def export(
    folder: Source, model: Model, settings: Settings, corpus: Corpus, task: Task, state: State
) -> None:
    """Writes the trained model in the Hugging Face format, adapters merged. Every process must call it."""
    params = whole_model(settings, to_host(state.params), *task.frozen)
    if jax.process_index() == 0:
        config, tokenizer = model.config, model.tokenizer
        if corpus.has_chats:  # A base model's stop tokens seldom include the end of a turn.
            tokenizer = with_chat_template(tokenizer)
            stop_tokens = dict.fromkeys((*config.stop_tokens, *tokenizer.end_of_turn_ids()))
            config = dataclasses.replace(config, stop_tokens=tuple(stop_tokens))
        save_pretrained(folder, config, params, tokenizer)
