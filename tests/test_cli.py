"""The `xtrain` command, as a user meets it."""

import json
from pathlib import Path

import jax
import pytest
from typer.testing import CliRunner

from xtrain_jax import cli
from xtrain_jax.ops import repeatable

QUICK = "--steps 6 --eval-every 4 --batch-size 2 --seq-len 64"


def xtrain(command):
    return CliRunner().invoke(cli.app, command, catch_exceptions=False)


def metrics(folder):
    """The lines of a run's metrics, timings aside."""
    lines = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [{name: x for name, x in line.items() if name != "tokens_per_second"} for line in lines]


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def no_compiling(monkeypatch):
    monkeypatch.setattr(repeatable, "compile_for", lambda *_, **__: pytest.fail("it went on to compile"))


def test_a_run_logs_every_step_prints_a_sample_and_repeats_to_the_bit():
    first, second = (
        xtrain(f"train {QUICK} --sample-bytes 40"),
        xtrain(f"train {QUICK} --sample-bytes 40 --out b"),
    )
    assert (first.exit_code, second.exit_code) == (0, 0)
    lines = metrics(*Path("runs").iterdir())
    assert [line["step"] for line in lines] == [1, 2, 3, 4, 5, 6]
    assert [line["step"] for line in lines if "held_out_loss" in line] == [4, 6]
    assert lines[-1]["loss"] < lines[0]["loss"] - 0.5
    assert f"held-out loss {lines[-1]['held_out_loss']:.3f}" in first.stdout
    assert "tokens/s" in first.stdout

    assert metrics("b") == lines
    assert first.stdout.split("Sample:\n")[1] == second.stdout.split("Sample:\n")[1] != "\n"


def test_markup_and_escape_codes_in_a_sample_are_not_obeyed(monkeypatch):
    state = cli.step.abstract_arguments(*cli.preset("tiny"))[0]
    monkeypatch.setattr(cli.loop, "train", lambda *_: state)
    monkeypatch.setattr(cli, "sample", lambda *_, **__: list("[/b] :smile: é\n\x1b[2J".encode() + b"\xff"))
    assert xtrain("train").stdout.endswith("Sample:\n[/b] :smile: é\n\ufffd[2J\ufffd\n")


def test_diverging_stops_the_run_and_keeps_its_finite_lines():
    result = xtrain(f"train {QUICK} --learning-rate 1e30 --implementation xla --out run")
    assert result.exit_code == 1
    assert f"diverged at step {len(metrics('run')) + 1}:" in result.stderr


@pytest.mark.parametrize(
    ("options", "content", "message"),
    [
        ("missing.txt", b"", "cannot read missing.txt: No such file"),
        (".", b"", "cannot read .: Is a directory"),
        ("a.txt", b"", "a.txt is empty"),
        ("a.txt", b"\xef\xbb\xbf \r\n", "a.txt is empty"),
        (
            "a.txt",
            b"short\n" * 200,
            "a.txt is too short: its held-out tenth has 120 bytes, and one sequence needs 129",
        ),
        ("a.txt", b"fine\n" * 9000 + b"caf\xe9\n", "a.txt, line 9001, is not utf-8"),
        ("a.txt", "wide".encode("utf-16-le"), "a.txt holds NUL characters"),
        ("a.txt --encoding utf-16", b"text", "is not utf-16"),
        ("a.txt --encoding klingon", b"text", "got 'klingon'"),
        ("--steps 0", b"", "steps must be a whole number of at least 1; got 0"),
        ("--batch-size -2", b"", "batch_size must be a whole number of at least 1; got -2"),
        ("--seq-len 0", b"", "seq_len must be"),
        ("--eval-every 0", b"", "eval_every must be"),
        ("--learning-rate nan", b"", "learning_rate must be a finite number above 0; got nan"),
        ("--seed -1", b"", "seed must be from 0"),
        ("--seed 4294967296", b"", "seed must be from 0"),
        ("--sample-bytes -1", b"", "sample_bytes must be at least 0"),
        ("--model gpt", b"", "model must be one of tiny, small, smol-135m"),
        ("--implementation fast", b"", "implementation must be one of"),
        ("--out a.txt", b"mine", "a.txt is in use"),
        ("--out .", b"mine", ". is in use"),
        ("--out a.txt/run", b"mine", "cannot write to a.txt/run: Not a directory"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_gets_one_line_and_leaves_no_trace(no_compiling, options, content, message):
    Path("a.txt").write_bytes(content)
    result = xtrain(f"train {options}")
    assert result.exit_code == 1
    assert message in result.stderr
    assert result.output.count("\n") == 1
    assert {path.name: path.read_bytes() for path in Path().iterdir()} == {"a.txt": content}


def test_a_run_in_progress_keeps_its_folder_and_one_that_never_stepped_gives_it_up(no_compiling):
    with cli.folder.metrics_log(Path("run")):
        assert "run is in use" in xtrain("train --out run").stderr
        assert Path("run/metrics.jsonl").exists()
    assert not Path("run").exists()


def test_demanding_kernels_without_a_gpu_gets_one_line():
    with jax.default_device("cpu"):
        result = xtrain("train --implementation pallas --out run")
    assert (result.exit_code, result.stderr.count("\n")) == (1, 1)
    assert "no NVIDIA GPU" in result.stderr
    assert not Path("run").exists()


def test_explain_lists_the_step_without_training(no_compiling):
    result = xtrain("train --explain --implementation xla")
    products = [line for line in result.stdout.splitlines() if line.startswith("matmul")]
    assert products
    assert all('implementation("xla") is set' in line for line in products)
    assert not any(Path().iterdir())


def test_info_names_the_version_the_device_and_the_routes(no_compiling):
    text = xtrain("info").stdout
    assert f"JAX {jax.__version__}" in text
    assert jax.devices()[0].device_kind in text
    assert {"matmul", "attention", "rms_norm"} <= {line.split()[0] for line in text.splitlines()}
