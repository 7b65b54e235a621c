"""Damaged checkpoints are found and set aside, and good ones never are."""

import dataclasses
import errno
import hashlib
import json
import shutil
from unittest import mock

import chex
import jax
import pytest

from tests.support.small_task import PLAIN, contents, lines, saved
from xtrain_jax.training import Options, checkpoints, checksums, folder, train

TASK = dataclasses.replace(PLAIN, held_out=())
OPTIONS = Options(devices=1, save_every=5)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    path = tmp_path_factory.mktemp("original")
    return path, jax.device_get(train(TASK, path, OPTIONS))


@pytest.fixture
def run(original, tmp_path):
    """A finished run, with the checkpoints of steps 5 and 10."""
    return shutil.copytree(original[0], tmp_path / "run")


def flip_a_bit(path):
    data = bytearray(path.read_bytes() or b"\0")
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def truncate(path):
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 2] if data else b"\0")


def damage(run, step):
    flip_a_bit(max(run.glob(f"checkpoints/{step}/ocdbt.process_0/d/*"), key=lambda path: path.stat().st_size))


def test_the_checksums_are_the_sha256_of_every_other_file(run):
    files = contents(checkpoint := run / "checkpoints/10")
    listed = json.loads(files.pop(checkpoint / "checksums.0.json"))
    assert listed == {str(p.relative_to(checkpoint)): hashlib.sha256(x).hexdigest() for p, x in files.items()}


@pytest.mark.parametrize(
    "spoil", [flip_a_bit, truncate, lambda path: path.unlink()], ids=["flip", "cut", "lose"]
)
def test_damage_to_any_file_is_found(run, spoil):
    files = contents(checkpoint := run / "checkpoints/10")
    (checkpoint / ".DS_Store").write_text("A file that is added is no damage.")
    assert len(files) > 8
    for path, data in files.items():
        assert not checkpoints.is_damaged(checkpoint)
        spoil(path)
        assert checkpoints.is_damaged(checkpoint), path
        path.write_bytes(data)


@pytest.mark.parametrize(("damaged", "start"), [([10], 5), ([5, 10], 0)], ids=["the latest", "all"])
def test_the_run_goes_on_from_before_the_damage_to_the_same_bits(run, original, capsys, damaged, start):
    for step in damaged:
        damage(run, step)
    started = mock.Mock()
    chex.assert_trees_all_equal(jax.device_get(train(TASK, run, OPTIONS, started=started)), original[1])
    started.assert_called_once_with(start)
    assert (lines(run), saved(run)) == (lines(original[0]), [5, 10])
    (line,) = capsys.readouterr().err.splitlines()
    assert f"goes on from step {start}." in line
    for step in damaged:
        assert str(path := run / f"checkpoints/{step}.damaged") in line
        assert checkpoints.is_damaged(path)
        assert path.is_dir()


def test_a_checkpoint_that_was_set_aside_is_kept_when_its_successor_is_damaged_too(run):
    shutil.copytree(run / "checkpoints/5", run / "checkpoints/10.damaged")
    damage(run, 10)
    assert folder.resume_step(run, 10) == 5
    assert {path.name for path in (run / "checkpoints").iterdir()} == {"5", "10.damaged", "10.damaged2"}


@pytest.mark.parametrize("loss", ["damaged", "deleted", "damaged with no finish recorded"])
def test_an_export_is_never_replaced_by_an_earlier_step(run, loss):
    (run / "model").mkdir()
    damage(run, 10)
    if loss == "deleted":
        shutil.rmtree(run / "checkpoints")
    if loss == "damaged with no finish recorded":
        manifest = json.loads((run / "run.json").read_text())
        del manifest["finished"]
        (run / "run.json").write_text(json.dumps(manifest))
        folder.resume_step(run, 10)
    before = contents(run)
    with pytest.raises(
        ValueError, match="model is the model of step 10, so steps must be at least that; got 5"
    ):
        train(dataclasses.replace(TASK, steps=5), run, OPTIONS)
    assert contents(run) == before


def test_a_run_that_lost_all_its_checkpoints_keeps_its_folder(run):
    damage(run, 5)
    damage(run, 10)
    with pytest.raises(KeyboardInterrupt):
        train(TASK, run, OPTIONS, started=mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(ValueError, match="holds another run"):
        train(dataclasses.replace(TASK, identity={"data": "curves"}), run, OPTIONS)


@pytest.mark.parametrize("number", [errno.EIO, errno.ESTALE, errno.EACCES], ids=errno.errorcode.get)
def test_a_read_error_sets_nothing_aside(run, monkeypatch, number):
    before = contents(run)
    monkeypatch.setattr(hashlib, "file_digest", mock.Mock(side_effect=OSError(number, "for now")))
    with pytest.raises(ValueError, match=r"cannot read the checkpoint .*/10: .* Run the same command again"):
        train(TASK, run, OPTIONS)
    assert contents(run) == before


def test_a_checkpoint_gets_its_name_only_with_its_checksums(run, monkeypatch):
    monkeypatch.setattr(checksums, "write", mock.Mock(side_effect=OSError(errno.ENOSPC, "full")))
    with pytest.raises(OSError, match=r"cannot save step 11 .*No space .* step 10 is intact"):
        train(dataclasses.replace(TASK, steps=11), run, OPTIONS)
    assert saved(run) == [10]
