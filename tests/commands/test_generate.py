"""`xtrain generate`, on a byte model that is built to recite one text."""

import dataclasses
import itertools
import re
import shutil
from unittest import mock

import jax
import numpy as np
import pytest
from typer.testing import CliRunner

import xtrain_jax as xt
from tests.support.textbook import random_params
from xtrain_jax.cli import app
from xtrain_jax.models.tokenizer import byte_tokenizer

RECITAL = ">[red]é日🙂\x1b!\0".encode()  # No byte comes twice, and the last is the stop token.
SHOWN = "[red]é日🙂\ufffd!"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Each byte's favourite successor is the next in RECITAL, but for a padding row beyond the tokenizer."""
    sizes = dict(vocab_size=260, width=32, layers=1, heads=1, kv_heads=1, head_dim=2, mlp_width=2)
    config = xt.ModelConfig(**sizes, tied_head=False, context=12, stop_tokens=(0,))
    params = jax.tree.map(np.zeros_like, random_params(config, dtype=np.float32))
    params.final_norm[:], params.head[259] = 1, 20
    for axis, (byte, successor) in enumerate(itertools.pairwise(RECITAL)):
        params.embedding[byte, axis], params.head[successor, axis] = 1, 10
    template = "{% for message in messages %}{{ message.content }}{% endfor %}>"
    folder = tmp_path_factory.mktemp("a run")
    xt.save_pretrained(
        folder / "model", config, params, dataclasses.replace(byte_tokenizer(), chat_template=template)
    )
    return folder


def xtrain(*arguments, charset="utf-8"):
    return CliRunner(charset=charset).invoke(
        app, ["generate", "--max-tokens", "40", *map(str, arguments)], catch_exceptions=False
    )


def test_a_run_continues_its_prompt_as_plain_whole_characters_and_reports_the_rate(run):
    result = xtrain(run, "a>", "--seed", 7)
    assert result.stdout == f"a>{SHOWN}\n"
    assert re.fullmatch(r"17 tokens: the first in [\d.]+ s, then [\d,.]+ tokens/s; seed 7\n", result.stderr)


def test_chat_applies_the_template_and_prints_only_the_reply(run):
    assert xtrain(run, "hi", "--chat", "--system", "be").stdout == f"{SHOWN}\n"


def test_chat_stops_at_the_template_s_end_of_turn(run, tmp_path):
    template = "{% for m in messages %}{{ m.content }}{{ '\x1b' if m.role == 'assistant' }}{% endfor %}>"
    dataclasses.replace(byte_tokenizer(), chat_template=template).save(
        shutil.copytree(run, tmp_path / "a") / "model"
    )
    assert xtrain(tmp_path / "a", "hi", "--chat").stdout == "[red]é日🙂\n"


def test_a_terminal_that_lacks_a_character_gets_a_question_mark(run):
    assert xtrain(run, ">", charset="latin-1").stdout == ">[red]é???!\n"


def test_the_report_says_why_the_text_was_cut_short(run):
    result = xtrain(run, ">", "--max-tokens", 1)
    assert result.stdout == ">[\n" and result.stderr.endswith("--max-tokens was reached\n")
    result = xtrain(run / "model", "a>", "--temperature", 0, "--bits", 4)
    assert result.stdout == "a>[red]é日\ufffd\n" and result.stderr.endswith("the context of 12 is full\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([""], "The prompt is empty"),
        (["", "--chat"], "The prompt is empty"),
        (["x" * 13], "The prompt has 13 tokens, but the model's context is 12"),
        (["a\udcff"], "not valid Unicode at character 1"),
        (["a", "--bits", 3], "--bits must be 4 or 8; got 3"),
        (["a", "--max-tokens", 0], "--max-tokens must be at least 1"),
        (["a", "--temperature", -1], "temperature must be"),
        (["a", "--top-p", 2], "top_p must be"),
        (["a", "--dtype", "int8"], "--dtype must be one of"),
        (["a", "--seed", -1], "--seed must be"),
        (["a", "--system", "b"], "Add --chat"),
    ],
)
def test_bad_input_gets_one_line(run, arguments, message):
    result = xtrain(run, *arguments)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert message in result.stderr


def test_a_folder_with_no_model_gets_one_line(tmp_path):
    result = xtrain(tmp_path, "a")
    assert result.exit_code == 1 and f"{tmp_path / 'config.json'} is missing" in result.stderr


def test_an_unfinished_run_is_told_how_to_export(tmp_path):
    (tmp_path / "run.json").write_text("{}")
    result = xtrain(tmp_path, "a")
    assert result.exit_code == 1 and "a run that has not exported its model" in result.stderr


def test_a_model_too_large_for_the_device_gets_one_line(run, monkeypatch):
    error = jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 9 bytes.\nBuffers:")
    monkeypatch.setattr("xtrain_jax.commands.generate.load_pretrained", mock.Mock(side_effect=error))
    result = xtrain(run, "a")
    assert (result.exit_code, result.stderr.count("\n")) == (1, 1)
    assert "ran out of memory" in result.stderr and "9 bytes" in result.stderr
