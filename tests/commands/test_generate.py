"""`xtrain generate`, on a byte model that is built to recite one text."""

import dataclasses
import itertools
import json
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
from xtrain_jax.generation import paged_cache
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


def xtrain(*arguments, charset="utf-8", typed=None):
    return CliRunner(charset=charset).invoke(
        app, ["generate", "--max-tokens", "40", *map(str, arguments)], typed, catch_exceptions=False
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


def test_a_stop_string_is_not_shown(run):
    assert xtrain(run, ">", "--stop", "d]é", "--stop", "rx").stdout == ">[re\n"


def test_the_model_s_generation_config_gives_the_defaults(run, tmp_path):
    path = shutil.copytree(run, tmp_path / "a") / "model/generation_config.json"
    path.write_text(json.dumps(dict(do_sample=False, temperature=0.6, stop_strings="]", eos_token_id=0)))
    result = xtrain(tmp_path / "a", ">")
    assert (
        result.stdout == ">[red\n" and "temperature 0.0, stop_strings [']'] from generation" in result.stderr
    )
    assert xtrain(tmp_path / "a", ">", "--stop", "e").stdout == ">[r\n"
    path.write_text(json.dumps(dict(top_p=7)))
    assert "The model's generation_config.json: top_p must be" in xtrain(tmp_path / "a", ">").stderr


def test_a_conversation_keeps_its_cache_and_drops_what_does_not_fit(run):
    typed = "a\r\n\nb\n" + "x" * 13 + "\ncdef\n"
    result = xtrain(run / "model", "--chat", "--max-tokens", 2, typed=typed)
    assert result.stdout == "[r\n" * 3
    _, first, second, refused, last = result.stderr.splitlines()
    assert "0 of 2 prompt tokens were cached" in first and "1 of 5 prompt tokens were cached" in second
    assert "The prompt has 14 tokens" in refused and "the 2 oldest messages were dropped" in last


FILES = {
    "a.txt": "\ufeff>\r\n\r\n007 e\r\n",
    "a.jsonl": '{"prompt": ">", "id": 1}\n{"prompt": "007 e", "id": 2}\n',
    "a.json": '[">", "007 e"]',
    "a.csv": "id,text\n1,>\n2,007 e\n",
}


def results(text):
    return [json.loads(line) for line in text.splitlines()]


@pytest.mark.parametrize("name", FILES)
def test_a_file_of_prompts_gives_json_lines_in_order(run, tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name].encode())
    found = results(xtrain(run, "--prompts", tmp_path / name).stdout)
    assert [x["completion"] for x in found] == ["[red]é日🙂\x1b!", "d]é日🙂\x1b!"]
    assert [(x["index"], x["prompt_tokens"], x["finish_reason"]) for x in found] == [
        (0, 1, "stop_token"),
        (1, 5, "stop_token"),
    ]


def test_results_are_never_overwritten_and_resume_to_the_same_file(run, tmp_path):
    (prompts := tmp_path / "a.txt").write_text("a\nb\nc\n")
    out = tmp_path / "out.jsonl"
    command = run, "--prompts", prompts, "--out", out, "--samples", 2, "--seed", 1, "--log-probs"
    assert xtrain(*command).exit_code == 0
    whole = out.read_bytes()
    assert len({x["completion"] for x in results(whole)}) == 6
    assert all(len(x["log_probs"]) == x["completion_tokens"] for x in results(whole))
    assert "Add --resume" in xtrain(*command).stderr and out.read_bytes() == whole

    lines = whole.splitlines(keepends=True)
    out.write_bytes(lines[5] + lines[4] + lines[1] + lines[0][:20])  # as after a kill
    assert "3 completions" in xtrain(*command, "--resume").stderr and out.read_bytes() == whole
    prompts.write_text("other\n")
    assert (
        "is no result of these prompts" in xtrain(*command, "--resume").stderr and out.read_bytes() == whole
    )


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.txt", b"\n \n", "a.txt has no prompts"),
        ("a.txt", b"a\n\ncaf\xe9\n", "line 3, is not utf-8"),
        ("a.txt", b"a\n" + b"x" * 13, "line 2: The prompt has 13 tokens"),
        ("a.jsonl", b'{"ask": "a"}', "Name one with --field"),
        ("a.jsonl", b'{"prompt": "a", "system": "b"}', "Add --chat"),
    ],
)
def test_a_bad_file_of_prompts_is_refused_before_any_work(run, tmp_path, name, contents, message):
    (tmp_path / name).write_bytes(contents)
    result = xtrain(run, "--prompts", tmp_path / name, "--out", tmp_path / "out.jsonl")
    assert result.exit_code == 1 and message in result.stderr and not (tmp_path / "out.jsonl").exists()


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
        ([], "Give a prompt, --prompts FILE, or --chat"),
        (["a", "--prompts", "a.txt"], "not both"),
        (["a", "--out", "a.jsonl"], "--out is for a file of prompts"),
        (["--prompts", "absent.txt"], "cannot read absent.txt"),
        (["--prompts", "a.txt", "--samples", 2, "--temperature", 0], "all --samples would be the same"),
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
    monkeypatch.setattr("xtrain_jax.commands.model_options.load_pretrained", mock.Mock(side_effect=error))
    result = xtrain(run, "a")
    assert (result.exit_code, result.stderr.count("\n")) == (1, 1)
    assert "ran out of memory" in result.stderr and "9 bytes" in result.stderr


def test_an_fp8_cache_reaches_generate(run, tmp_path, monkeypatch):
    dtypes, original = [], paged_cache.PagedCache.write

    def write(cache, parts, contents):
        dtypes.append(contents[0][0].dtype.name)
        return original(cache, parts, contents)

    monkeypatch.setattr(paged_cache.PagedCache, "write", write)
    (prompts := tmp_path / "prompts.txt").write_text("a>\n")
    assert xtrain(run, "--prompts", prompts, "--fp8-cache", "--temperature", 0).exit_code == 0
    assert dtypes == ["float8_e4m3fn"]
