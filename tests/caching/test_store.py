import os
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest

from xtrain_jax.caching import store as stores
from xtrain_jax.caching.store import ProgramStore


@pytest.fixture
def store(tmp_path):
    return ProgramStore(tmp_path / "programs")


def test_another_process_reads_what_was_put(store):
    store.put("a/../key", b"program")
    assert ProgramStore(store.folder).get("a/../key") == b"program"
    assert store.get("other") is None


@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:-1], lambda x: b"q" + x[1:]])
def test_a_damaged_entry_is_a_miss_and_is_replaced(store, damage):
    store.put("key", b"program")
    [path] = store.folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert store.get("key") is None
    store.put("key", b"program")
    assert store.get("key") == b"program"


def test_a_folder_that_cannot_be_made_only_misses(store):
    store.folder.write_text("a file")
    store.put("key", b"program")
    assert store.get("key") is None
    assert store.folder.read_text() == "a file"


def test_a_folder_that_cannot_be_searched_only_misses(tmp_path):
    """A name that is too long fails as another user's home does, and for root too."""
    store = ProgramStore(tmp_path / ("x" * 300))
    store.put("key", b"program")
    assert store.get("key") is None


def test_a_write_that_fails_leaves_nothing(store, monkeypatch):
    def full_disk(*_):
        raise OSError

    monkeypatch.setattr(os, "replace", full_disk)
    store.put("key", b"program")
    assert list(store.folder.iterdir()) == []


def test_readers_see_whole_entries_while_others_write(store):
    values = [bytes([i]) * 300_000 for i in range(4)]
    store.put("key", values[0])

    def write_and_read(value):
        store.put("key", value)
        return store.get("key")

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, values * 10)) <= set(values)


def test_the_entries_used_longest_ago_go_first_and_other_files_stay(store, monkeypatch):
    monkeypatch.setattr(stores, "MAX_BYTES", 3500)
    for age, key in enumerate("abc"):
        store.put(key, bytes(1000))
        os.utime(store._path(key), (age, age))
    (mine := store.folder / "notes.txt").write_bytes(bytes(5000))
    store.get("a")
    store.put("d", bytes(1000))
    assert [key for key in "abcd" if store.get(key)] == ["a", "c", "d"]
    assert mine.exists()


def test_a_file_of_another_user_is_not_read(store, monkeypatch):
    store.put("key", b"program")
    monkeypatch.setattr(os, "getuid", lambda owner=os.getuid(): owner + 1)  # noqa: B008
    assert store._path("key").exists() and store.get("key") is None


def test_another_installation_has_entries_of_its_own(store, monkeypatch):
    store.put("key", b"program")
    assert f"jaxlib-{jax.lib.__version__}" in stores._installation()
    monkeypatch.setattr(stores, "_installation", lambda: "another")
    assert store.get("key") is None


def test_a_run_of_several_processes_neither_reads_nor_writes(store, monkeypatch):
    store.put("key", b"program")
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    store.put("other", b"program")
    assert store.get("key") is None
    assert len(list(store.folder.iterdir())) == 1
