"""Runs that the first release stored are found by the same command, and say what has changed.

`saved/format_1/stopped` holds what that release's `xtrain train` wrote for `RUNS`, up to step 2 of 4. Only
the run of "chats" keeps its checkpoint. Never write them again.
"""

import json
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tests.support import tokenizer_cases
from tests.support.corpora import chat, write
from xtrain_jax import cli
from xtrain_jax.models.tokenizer import byte_tokenizer
from xtrain_jax.training import loop

SAVED = Path(__file__).parents[1] / "saved/format_1"
COMMON = "--steps 4 --save-every 2 --batch-size 2 --seq-len 48 --devices 1 --sample-tokens 0 --cache cache"
ALL_CHANGED = "Its tokens or labels, its held-out rows and the order of its data have changed."
ROWS_CHANGED = "Its labels are unchanged, but its held-out rows and the order of its data have changed."
# The rest of each command, the folder that it was given, and what is said.
RUNS = {
    "chats": ("chats.jsonl --model plain --tokenizer bytes", "plain-2d1e8a86", ALL_CHANGED),
    "one document": ("long.txt", "tiny-e82e757a", None),
    "documents": ("set", "tiny-cfb2c997", ROWS_CHANGED),
    "a file named twice": ("set set/a.jsonl", "tiny-e1f4d248", ALL_CHANGED),
    "a template": ("chats.jsonl --tokenizer templated", "tiny-3d4f44ff", ROWS_CHANGED),
    "a document cut in parts": ("long.txt --tokenizer marked", "tiny-ac44edfe", ALL_CHANGED),
    "listed tokens": ("set/b.txt --tokenizer listed", "tiny-77b9793f", "its data is unchanged."),
}
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}/{{ m.content }} </s>{% endfor %}"
    "{{ '<s>assistant/' if add_generation_prompt }}"
)


def write_inputs(folder):
    files = {
        "chats.jsonl": [chat("a" * (i % 7 + 1), "sea" * (i % 3 + 1)) for i in range(40)],
        "long.txt": "".join(f"a sea {i}\n" for i in range(4000)),
        "set/a.jsonl": [{"text": f"{i} times 7 is {7 * i}."} for i in range(100)],
        "set/b.txt": "a sea\n" * 50,
    }
    write(folder, files)
    shutil.copytree(SAVED / "plain", folder / "plain")
    byte_tokenizer().save(folder / "bytes")
    for name, case in dict(marked="plain", templated="plain", listed="listed").items():
        tokenizer_cases.write_case(folder / name, case)
    write(folder, {"templated/chat_template.jinja": TEMPLATE})


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    write_inputs(tmp_path)
    shutil.copytree(SAVED / "stopped", tmp_path / "runs")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def no_steps(monkeypatch):
    """The command ends once it has claimed a folder, with the name of that as its error."""

    def stop(folder, steps):
        raise ValueError(f"claimed {folder.name}")

    monkeypatch.setattr(loop.folders, "resume_step", stop)


def xtrain(options):
    return CliRunner().invoke(cli.app, f"train {options} {COMMON}", catch_exceptions=False)


@pytest.mark.parametrize("run", RUNS)
def test_the_same_command_finds_its_run_and_says_once_what_has_changed(no_steps, run):
    options, name, said = RUNS[run]
    *notes, last = xtrain(options).stderr.splitlines()
    assert last == f"Error: claimed {name}"
    assert [note.startswith(f"runs/{name} ") and note.endswith(said) for note in notes] == [True] * bool(said)
    for out in ("", f"--out runs/{name}"):
        assert xtrain(f"{options} {out}").stderr.splitlines() == [last]


def test_two_commands_that_now_give_the_same_data_keep_their_own_runs(no_steps):
    for options, name, _ in 2 * [RUNS["documents"], RUNS["a file named twice"]]:
        assert xtrain(options).stderr.endswith(f"claimed {name}\n")


@pytest.mark.parametrize("run", ["chats", "documents"])
def test_other_data_is_not_taken_for_a_runs_own(no_steps, run):
    options, name, _ = RUNS[run]
    for path in map(Path, ("chats.jsonl", "set/b.txt")):
        path.write_text(path.read_text().replace("sea", "see", 1))
    assert name not in xtrain(options).stderr
    assert "holds another run: data was" in xtrain(f"{options} --out runs/{name}").stderr


def test_a_run_goes_on_from_its_checkpoint():
    options, name, said = RUNS["chats"]
    before = (path := Path("runs", name, "metrics.jsonl")).read_text()
    result = xtrain(options)
    assert "Resuming after step 2 of 4" in result.stdout and said in result.stderr
    assert path.read_text().startswith(before)
    assert [json.loads(line)["step"] for line in path.read_text().splitlines()] == [1, 2, 3, 4]
