"""Small tokenizers, chat templates and records, and a corpus's contents as text."""

import dataclasses
import functools
import json
import re

import numpy as np
import tokenizers

from xtrain_jax.models.tokenizer import Tokenizer, byte_tokenizer
from xtrain_jax.training import Settings, describe_corpus
from xtrain_jax.training.data.corpus import load_corpus
from xtrain_jax.training.data.storage import DOCUMENT_START, NO_LOSS, PADDING

BYTES = byte_tokenizer()
# Reasoning is kept only after the last question, and the prompt closes it if thinking is off.
TEMPLATE = r"""
{%- if tools %}<s>tools:{{ tools | tojson }}</s>{% endif %}
{%- set last = namespace(question=0) %}
{%- for m in messages if m.role == 'user' %}{% set last.question = m %}{% endfor %}
{%- set state = namespace(is_latest=false) %}
{%- for m in messages %}
    {{- '<s>' + m.role + '\n' }}
    {%- if m is sameas last.question %}{% set state.is_latest = true %}{% endif %}
    {%- set thought, _, content = m.content.rpartition('</think>') %}
    {%- set thought = m.reasoning_content or thought.removeprefix('<think>') %}
    {%- if m.role == 'assistant' and state.is_latest and (thought or enable_thinking is false) %}
        {{- '<think>' + thought + '</think>' }}
    {%- endif %}
    {{- content | trim }}
    {%- for call in m.tool_calls %}CALL {{ call.function | tojson }}{% endfor %}
    {{- '</s>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<s>assistant\n' + ('<think></think>' if enable_thinking is false else '') }}
{%- endif %}"""
CALL = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Brest"}}}
CALL_TEXT = 'CALL {"name": "tide", "arguments": {"port": "Brest"}}'
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "High water"}}]


def user(content):
    return {"role": "user", "content": content}


def reply(content, **more):
    return {"role": "assistant", "content": content, **more}


def chat(*contents):
    return {"messages": [(user, reply)[i % 2](content) for i, content in enumerate(contents)]}


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


@functools.cache
def prose():
    from pydoc_data.topics import topics

    return "\n".join(topics.values())[:100_000].strip() + "\n"


@functools.cache
def bpe():
    """Byte-level BPE that begins a text with <s>, whose id is 0. </s>, whose id is 1, ends one."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    options = dict(special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([prose()], tokenizers.trainers.BpeTrainer(vocab_size=600, **options))
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return Tokenizer(backend, "bpe", {"bos_token": "<s>", "eos_token": "</s>"}, TEMPLATE)


def with_template(template, **changes):
    return dataclasses.replace(bpe(), chat_template=template, **changes)


@functools.cache
def numbers(count):
    """A tokenizer whose ids are numbers, so that each token of a text can say where it is."""
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(count)}, "0"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return Tokenizer(backend, "numbers")


def counting(start, stop):
    return " ".join(map(str, range(start, stop)))


def write(folder, files):
    """Each content is bytes, text, or records for JSON Lines."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        content = lines(content) if isinstance(content, list) else content
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def load(folder, content, name="a.jsonl", tokenizer=BYTES, seq_len=512, **options):
    """Writes a file and gives its corpus."""
    path = write(folder, {name: content}) / name
    return load_corpus([path], tokenizer, seq_len=seq_len, cache=folder / ".cache", **options)


def documents(pool):
    words = pool.read(0, pool.tokens)
    words = np.split(words, np.flatnonzero(words >= DOCUMENT_START)[1:])
    return [np.trim_zeros(own ^ PADDING, "b") ^ PADDING for own in words]


def ids(corpus):
    return [i for own in documents(corpus.pools[0]) for i in (own % NO_LOSS).tolist()]


def texts(corpus, pool=None):
    decode = functools.partial(corpus.tokenizer.decode, skip_special_tokens=False)
    return [decode(own % NO_LOSS) for own in documents(pool or corpus.pools[0])]


def learnt(corpus):
    """For each document, the text of each run of labels."""
    decode = functools.partial(corpus.tokenizer.decode, skip_special_tokens=False)
    return [
        [decode(own[slice(*run.span())]) for run in re.finditer(b"\x01+", (own < NO_LOSS).tobytes())]
        for own in documents(corpus.pools[0])
    ]


def said(corpus, steps=1, batch_size=1):
    """What a run would print. With the same data for evaluation, no corpus is too short."""
    if corpus.tokens <= 2 * corpus.seq_len:
        corpus = dataclasses.replace(corpus, evaluation=corpus.evaluation or corpus.pools)
    settings = Settings(steps=steps, batch_size=batch_size, seq_len=corpus.seq_len, learning_rate=1)
    return describe_corpus(corpus, settings)
