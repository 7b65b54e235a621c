"""A tiny base model's folder as others publish one, with many settings that we do not use."""

import json

import numpy as np
import tokenizers

import xtrain_jax as xt
from tests.support.textbook import random_params
from xtrain_jax import training
from xtrain_jax.models.tokenizer import byte_tokenizer

BOS, EOS, START, END = range(256, 260)
CONFIG = xt.ModelConfig(vocab_size=264, width=32, layers=1, heads=2, kv_heads=1, head_dim=16, mlp_width=32)
TEMPLATE = (
    "{% for m in messages %}<start>{{ m.role }}:{{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<start>assistant:{% endif %}"
)
PING = [{"role": "user", "content": "Ping"}]
UNMODELLED = dict(bos_token_id=BOS, eos_token_id=EOS, pad_token_id=BOS, use_cache=False, licence={"of": "é"})
GENERATION = dict(eos_token_id=EOS, pad_token_id=BOS, do_sample=True, temperature=0.6, top_k=1)
TOKENIZER_SETTINGS = dict(
    tokenizer_class="PreTrainedTokenizerFast",
    bos_token="<bos>",
    eos_token={"__type": "AddedToken", "content": "<eos>", "normalized": False, "special": True},
    additional_special_tokens=["<start>", "<end>"],
    padding_side="left",
    model_max_length=777,
    clean_up_tokenization_spaces=False,
)


def read(path):
    return json.loads(path.read_text())


def update(path, **changes):
    path.write_text(json.dumps((read(path) if path.exists() else {}) | changes))


def write_source(folder):
    xt.save_pretrained(folder, CONFIG, random_params(CONFIG, scale=0.1, dtype=np.float32))
    settings = {key: x for key, x in read(folder / "config.json").items() if key != "xtrain_jax"}
    (folder / "config.json").write_text(json.dumps(settings | UNMODELLED))
    update(folder / "generation_config.json", **GENERATION)

    backend = byte_tokenizer().backend
    backend.add_special_tokens(["<bos>", "<eos>", "<start>", "<end>"])
    backend.post_processor = tokenizers.processors.TemplateProcessing("<bos> $A", None, [("<bos>", BOS)])
    backend.enable_truncation(500, direction="left")
    backend.save(str(folder / "tokenizer.json"))
    backend.model.save(str(folder))  # vocab.json and merges.txt
    update(folder / "tokenizer_config.json", **TOKENIZER_SETTINGS)
    update(folder / "special_tokens_map.json", pad_token="<bos>")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("With tools.")
    return folder


def tune_on_chats(folder, source):
    """The export of `source` after it has learnt to answer PING with "Pong"."""
    record = {"messages": [*PING, {"role": "assistant", "content": "Pong"}]}
    (data := folder / "chats.jsonl").write_text((json.dumps(record) + "\n") * 100)
    model, settings = training.open_model(str(source), seq_len=32, batch_size=2, steps=80, learning_rate=1e-2)
    corpus = training.load_corpus([data], model.tokenizer, seq_len=32, cache=folder / "cache")
    options = training.Options(devices=1)
    task = training.make_task(model, settings, corpus, options)
    state = training.train(task, folder / "run", options)
    training.export(folder / "tuned", model, settings, corpus, task, state)
    return folder / "tuned"
