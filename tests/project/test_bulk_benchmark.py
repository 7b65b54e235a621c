"""The bulk suite's processes, on a tiny model."""

import dataclasses
import json
import os
import subprocess
import sys

import pytest

from benchmarks.harness import report
from benchmarks.suites import bulk

TINY = bulk.BulkWorkload("tiny", [40, 9], [5, 3], n=2, fp8_cache=True)


@pytest.fixture(autouse=True)
def one_layer(monkeypatch):
    preset = bulk.PRESETS["tiny"]
    model = dataclasses.replace(preset.model, layers=1)
    monkeypatch.setitem(bulk.PRESETS, "tiny", preset._replace(model=model))
    monkeypatch.delenv("RELEASED_CHECKOUT", raising=False)


def test_a_folder_that_is_no_checkout_is_refused_before_any_work(monkeypatch, tmp_path):
    monkeypatch.setenv("RELEASED_CHECKOUT", str(tmp_path))
    with pytest.raises(SystemExit, match="has no xtrain_jax"):
        bulk.row("", TINY)


def test_a_contestant_that_overruns_or_cannot_start_fails_its_row(monkeypatch, tmp_path):
    monkeypatch.setenv("TRANSFORMERS_PYTHON", str(tmp_path / "python"))
    row = bulk.row("", TINY, ["ours", "transformers"], timeout=0.01)
    assert not row["correct"]
    assert "timed out" in row["failure"] and "transformers: [Errno 2]" in row["failure"]


@pytest.mark.slow
def test_the_driver_holds_no_device():
    code = (
        "from benchmarks.suites import bulk; from jax._src import xla_bridge;"
        "bulk.row('', bulk.RAGGED, ()); assert not xla_bridge.backends_are_initialized()"
    )
    subprocess.run([sys.executable, "-c", code], cwd=bulk.ROOT, check=True)


@pytest.mark.transformers
def test_every_target_has_a_figure(monkeypatch):
    version = "from importlib.metadata import version; print(version('transformers'))"
    if subprocess.check_output([os.environ["TRANSFORMERS_PYTHON"], "-c", version]).startswith(b"4."):
        pytest.skip("The peer is transformers 5.")
    monkeypatch.setenv("RELEASED_CHECKOUT", str(bulk.ROOT))
    # Left to itself, transformers takes most of the host's memory.
    monkeypatch.setattr(bulk, "PEERS", {"transformers": dict(num_blocks=16, max_batch_tokens=64)})
    row = json.loads(json.dumps(bulk.row("", TINY)))
    assert row["correct"], row
    assert set(row["us"]) == {"ours", bulk.RELEASED, "transformers"}
    run = dict(suite="bulk", rows=[row] * len(bulk.WORKLOADS), limits=dict(copy_tb_s=1))
    assert report.NOT_MEASURED not in report.targets([run]) + report.tables(run)
