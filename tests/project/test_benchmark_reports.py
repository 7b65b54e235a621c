"""What the tables, the targets and the chart make of a run's rows."""

import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.harness import chart, report, run
from benchmarks.harness.case import Case
from benchmarks.suites import attention, train_step


def run_of(suite, *rows):
    return dict(suite=suite, limits={}, rows=[dict(correct=True, flops=0, bytes=0) | row for row in rows])


def verdict(run, claim):
    (line,) = (line for line in report.targets([run]).splitlines() if claim in line)
    return [cell.strip() for cell in line.split("|")[-3:-1]]


@pytest.mark.parametrize("absent", [None, attention.FLEX, *attention.CUDNN_ROWS])
def test_packed_attention_has_a_ratio_only_with_all_its_peers(absent):
    us = {"ours": 10, "cudnn": 200, attention.FLEX: 20} | dict.fromkeys(attention.CUDNN_ROWS, 15)
    us.pop(absent, None)
    packed = run_of("attention", dict(group=attention.DOCUMENTS, name="packed", us=us))
    assert verdict(packed, "packed documents") == (["", "not measured"] if absent else ["1.500", "met"])
    assert report.tables(packed).endswith("| not measured |" if absent else "| 1.50× |")
    bar = chart.worst_case(report.reported(packed)["rows"])
    assert bar == ((0, "not measured") if absent else (1.5, "1.50× cuDNN packed"))


def test_a_bar_is_the_worst_case_over_its_fastest_peer():
    times = {"ours": 1, "XLA": 3}, {"ours": 2, "XLA": 5, "PyTorch": 4, "our own model": 1}
    rows = [dict(correct=True, us=us) for us in times]
    assert chart.worst_case(rows) == (2, "2.00× PyTorch")
    assert chart.worst_case([*rows, dict(correct=False)]) == (0, "failed")


def test_float32_is_judged_by_the_wall_clock():
    row = dict(group="", name="float32 1024³, normal data", us=dict(ours=1, cuBLAS=4))
    for wall_us, line in (dict(ours=5, cuBLAS=6), "1.20× |"), ({}, "4.00× |"):
        assert report.tables(run_of("matmul_float32", row | dict(wall_us=wall_us))).endswith(line)


def test_a_case_is_checked_and_timed_by_the_wall_clock(monkeypatch):
    monkeypatch.setattr(run, "QUEUE_SECONDS", 0.002)
    contestants = {"ours": lambda x: x + x, "peer": lambda x: 2 * x}
    row = run._job(Case("", lambda: (jnp.arange(4.0),), contestants, 0, wall_clock=True))()
    assert row["correct"], row
    assert row["us"].keys() == contestants.keys() and min(row["us"].values()) > 0
    assert not row["profile"] and not row["wall_us"]


@pytest.fixture
def steps(monkeypatch):
    """Runs the suite on the results that the test leaves in `results`."""

    def result(us, gib, **checked):
        return dict(us=us, gib=gib, loss=10.0, **checked)

    jax = dict(gradients=[np.ones(3)])
    results = {
        "plain JAX": result(150, 40, **jax),
        "ours": result(100, 20, **jax),
        "torch.compile": result(140, 30),
        train_step.CHUNKED: result(135, 22),
        train_step.SPLIT: result(125, 10, **jax),
        "ours in fp8": result(72, 25, **jax),
        "torch.compile in fp8": result(130, 30),
    }
    monkeypatch.setattr(train_step, "compete", lambda entries: {key: results[key[1]] for key in entries})
    return results, lambda: run_of("train_step", *train_step.rows())


def test_a_step_is_judged_by_the_fastest_and_the_leanest_peer(steps):
    measured = steps[1]()
    assert verdict(measured, "Training step, smol-135m") == ["1.350", "**missed**"]
    assert verdict(measured, "Training step, qwen3-0.6b") == ["1.350", "met"]
    assert verdict(measured, "fp8 step, qwen3-0.6b") == ["1.875", "met"]
    assert verdict(measured, "fp8 step, llama-1b") == ["1.875", "**missed**"]
    assert verdict(measured, "four micro-batches") == ["0.800", "**missed**"]
    assert verdict(measured, "the leanest peer's memory") == ["1.100", "**missed**"]
    assert verdict(measured, "the leanest bfloat16 peer's memory") == ["0.880", "**missed**"]
    assert "not measured" not in report.tables(measured)


@pytest.mark.parametrize(
    ("who", "wrong", "group"),
    [
        (train_step.CHUNKED, dict(loss=10.2), train_step.STEP),
        (train_step.SPLIT, dict(gradients=[np.full(3, 1.1)]), train_step.SPLIT_STEP),
    ],
)
def test_a_wrong_contestant_spoils_its_rows(steps, who, wrong, group):
    results, measure = steps
    results[who] |= wrong
    assert {row["group"] for row in measure()["rows"] if not row["correct"]} == {group}
