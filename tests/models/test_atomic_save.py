"""A save that is killed or fails at any file-system operation leaves the old model or the new one."""

import contextlib
import dataclasses
import itertools
import os
import shutil
from unittest import mock

import jax
import jax.numpy as jnp
import pytest

import xtrain_jax as xt
from tests.support.killed_saves import NEW, OLD, TWO_SHARDS, intercepted, killed, tree, without_links
from xtrain_jax.models.hf import atomic, shards
from xtrain_jax.models.hf.files import ModelFolder, write_files

file_systems = pytest.mark.parametrize(
    "file_system", [contextlib.nullcontext, without_links], ids=["links", "no links"]
)


def summary(config, params, tokenizer):
    return config, [x.tobytes() for x in jax.tree.leaves(params)], tokenizer.files()


def loaded(folder):
    return summary(*xt.load_pretrained(folder, dtype=jnp.float32), xt.load_tokenizer(folder))


def assert_switches_once(seen, old, new):
    assert [state for state, _ in itertools.groupby(seen)] == [old, new]


def retry_on_a_full_disk(folder):
    full = mock.patch.object(shards, "write_files", side_effect=OSError("No space left on device"))
    with full, pytest.raises(OSError, match="No space"):
        xt.save_pretrained(folder, *NEW, shard_bytes=TWO_SHARDS)


@file_systems
@pytest.mark.parametrize("sharded", ["old", "new"])
def test_a_killed_save_and_a_failed_retry_leave_one_whole_model(tmp_path, file_system, sharded):
    """The folder is a run's, whose own export must never be taken for the model that is being replaced."""
    old, new = ({"shard_bytes": TWO_SHARDS} if which == sharded else {} for which in ("old", "new"))
    xt.save_pretrained(folder := tmp_path / "run", *OLD, **old)
    others = {"run.json": b"{}", "model/config.json": b"{}", "model-notes.txt": b"mine"}
    write_files(folder, others)
    with file_system():
        copies = killed(folder, lambda: xt.save_pretrained(folder, *NEW, **new))
        assert len(copies) > 20
        seen = [loaded(copy) for copy in copies]
        assert_switches_once(seen, summary(*OLD), summary(*NEW))
        for copy, before in zip(copies, seen, strict=True):
            retry_on_a_full_disk(copy)
            after = tree(copy)
            assert loaded(copy) == before and others.items() <= after.items()
            assert ".saving" not in after and not any((copy / name).is_symlink() for name in after)


FIRST = {"config.json": b"1", "both": b"1", "first": b"1"}
SECOND = {"config.json": b"2", "both": b"2", "inner/second": b"2"}
NAMES = [*FIRST | SECOND]


def replace(folder, files):
    with atomic.replacing(folder, lambda _: ModelFolder(folder).find(*NAMES)) as staging:
        write_files(staging, files)


def ours(folder):
    return {name: (ModelFolder(folder) / name).read_bytes() for name in ModelFolder(folder).find(*NAMES)}


def theirs(folder):
    """What a program that knows nothing of `.saving` reads."""
    return {name: (folder / name).read_bytes() for name in NAMES if (folder / name).is_file()}


@file_systems
@pytest.mark.parametrize("old", [FIRST, {}], ids=["replacing", "first save"])
def test_other_programs_never_see_a_mixture_and_recovery_may_be_killed_too(tmp_path, file_system, old):
    (folder := tmp_path / "model").mkdir()
    write_files(folder, old)
    with file_system():
        copies = killed(folder, lambda: replace(folder, SECOND))
        assert_switches_once(map(ours, copies), old, SECOND)
        for copy in copies:
            wanted = ours(copy)
            for state in killed(copy, lambda copy=copy: (atomic._finish(copy), copy.mkdir(exist_ok=True))):
                assert ours(state) == wanted
                is_refused = file_system is without_links and "config.json" not in theirs(state)
                assert is_refused or theirs(state) == wanted
            assert theirs(copy) == wanted


@file_systems
@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_an_error_in_any_one_operation_leaves_the_old_files_or_the_new(tmp_path, file_system, error):
    seen = []
    for failing in itertools.count():
        (folder := tmp_path / str(failing)).mkdir()
        write_files(folder, FIRST)
        operation = mock.Mock(side_effect=itertools.chain([None] * failing, [error], itertools.repeat(None)))
        with file_system(), contextlib.suppress(error), intercepted(before=operation):
            replace(folder, SECOND)
            assert theirs(folder) == SECOND
        seen.append(ours(folder))
        if operation.call_count <= failing:
            break
    assert FIRST in seen and all(files in (FIRST, SECOND) for files in seen)


@file_systems
def test_a_tokenizer_alone_is_replaced_atomically(tmp_path, file_system):
    xt.save_pretrained(folder := tmp_path / "model", *OLD)
    with file_system():
        copies = killed(folder, lambda: NEW[2].save(folder))
    assert_switches_once(map(loaded, copies), summary(*OLD), summary(*OLD[:2], NEW[2]))


def publish_as_release_0_1(folder, reverse):
    """Its steps once the new model was whole in `.saving`. It moved files in the order of their listing."""
    (folder / "config.json").unlink()
    for path in sorted(folder.iterdir(), reverse=reverse):
        if path.name not in (".saving", "generation_config.json"):
            path.unlink()
    staged = sorted((folder / ".saving").iterdir(), reverse=reverse)
    for path in sorted(staged, key=lambda path: path.name == "config.json"):
        path.replace(folder / path.name)
    (folder / ".saving").rmdir()


@pytest.mark.parametrize(("template", "reverse"), [(None, True), ("new", False)])
def test_a_folder_that_release_0_1_left_half_saved_loads_as_the_new_model(tmp_path, template, reverse):
    xt.save_pretrained(folder := tmp_path / "model", *OLD, shard_bytes=TWO_SHARDS if template else 1 << 20)
    shutil.rmtree(folder / "additional_chat_templates")
    os.utime(folder / "chat_template.jinja", (0, 0))
    new = *NEW[:2], dataclasses.replace(NEW[2], chat_template=template)
    xt.save_pretrained(folder / ".saving", *new, shard_bytes=1 << 20 if template else TWO_SHARDS)

    uncommitted = shutil.copytree(folder, tmp_path / "uncommitted")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (uncommitted / name).unlink()
    for copy in killed(uncommitted, lambda: atomic._finish(uncommitted)):
        assert not atomic.pending(copy) and xt.load_pretrained(copy)[0] == OLD[0]

    for copy in killed(folder, lambda: publish_as_release_0_1(folder, reverse)):
        assert loaded(copy) == summary(*new)
        retry_on_a_full_disk(copy)
        assert loaded(copy) == summary(*new) and not (copy / ".saving").exists()


def test_a_run_whose_first_export_was_killed_is_told_how_to_export(tmp_path):
    (tmp_path / "model/.saving/new").mkdir(parents=True)
    (tmp_path / "run.json").write_text("{}")
    with pytest.raises(FileNotFoundError, match="a run that has not exported its model"):
        xt.load_pretrained(tmp_path)


def test_saving_over_links_leaves_their_targets_alone(tmp_path):
    """As in a snapshot of the hub's cache."""
    xt.save_pretrained(blobs := tmp_path / "blobs", *OLD[:2])
    before = tree(blobs)
    (folder := tmp_path / "snapshot").mkdir()
    for name in before:
        (folder / name).symlink_to(f"../blobs/{name}")
    copies = killed(folder, lambda: xt.save_pretrained(folder, *NEW[:2]))
    assert_switches_once((xt.load_pretrained(copy)[0] for copy in copies), OLD[0], NEW[0])
    assert tree(blobs) == before


def test_a_url_is_refused_rather_than_taken_for_a_local_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for save in (lambda folder: xt.save_pretrained(folder, *OLD), OLD[2].save):
        with pytest.raises(ValueError, match="got a gs:// URL"):
            save("gs://bucket/model")
    assert not list(tmp_path.iterdir())
