"""The cache gives what tokenising anew would give, whatever has changed or been damaged."""

import dataclasses
import os
from unittest import mock

import pytest

from tests.support.corpora import BYTES, bpe, chat, ids, texts, with_template, write
from xtrain_jax.training import load_corpus
from xtrain_jax.training.data import cache


@pytest.fixture
def load(tmp_path):
    """Gives a file's corpus, and whether it had to be tokenised."""
    write(tmp_path, {"a.txt": "first\n", "a.jsonl": [chat("a", "b") | {"q": "é", "r": "s"}] * 3})

    def load(name="a.txt", tokenizer=BYTES, seq_len=64, **options):
        paths, progress = [tmp_path / name] * bool(name), mock.Mock()
        corpus = load_corpus(
            paths, tokenizer, seq_len=seq_len, cache=tmp_path / "cache", progress=progress, **options
        )
        return corpus, progress.called

    return load


def test_the_cache_is_used_until_the_source_changes(tmp_path, load):
    first, tokenised = load()
    assert (tokenised, load(seq_len=3)[1]) == (True, False)
    before = (path := tmp_path / "a.txt").stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # The file system's clock is coarse.
        path.write_text("other\n")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    second, _ = load()
    assert (texts(first), texts(second)) == (["first\n"], ["other\n"])
    assert first.digest != second.digest
    assert len(list(tmp_path.glob("cache/*.tokens"))) == 1


def test_all_that_decides_the_tokens_is_in_the_key(load):
    template = "{{ bos_token }}{{ mood }}{% for m in messages %}{{ m.content }}{% endfor %}"
    words = with_template(template)
    variants = [
        dict(tokenizer=bpe()),
        dict(tokenizer=bpe(), seq_len=24),
        dict(tokenizer=bpe(), chat_template="raw"),
        dict(tokenizer=words),
        dict(tokenizer=words, template_options={"mood": "x"}),
        dict(tokenizer=dataclasses.replace(words, special_tokens={"bos_token": "</s>"})),
        dict(field="q"),
        dict(field="r"),
        {},
    ]
    for is_cold in (True, False):
        results = [load("a.jsonl", **variant) for variant in variants]
        assert len({corpus.digest for corpus, _ in results}) == len(variants)
        assert {tokenised for _, tokenised in results} == {is_cold}


def test_a_change_to_our_own_code_makes_the_entry_again(tmp_path, load, monkeypatch):
    monkeypatch.setattr(cache, "encoder_version", cache.encoder_version.__wrapped__)
    monkeypatch.setattr(cache, "_PACKAGE", write(tmp_path / "code", {"training/data/labels.py": "1"}))
    assert (load()[1], load()[1]) == (True, False)
    write(tmp_path / "code", {"training/data/labels.py": "2"})
    assert load()[1]


def test_damage_anywhere_in_an_entry_is_noticed_and_mended(tmp_path, load):
    want = ids(load()[0])
    (path,) = tmp_path.glob("cache/*.tokens")
    whole = path.read_bytes()
    flipped = (
        whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :]
        for i in [*range(0, len(whole), 9), *range(-12, -1)]
    )
    for damaged in (b"", whole[:4], whole[:-1], whole + b"\0", bytes(len(whole)), b"\xff" * 99, *flipped):
        path.write_bytes(damaged)
        path.with_suffix(".partial").write_bytes(b"left by a killed run")
        corpus, tokenised = load()
        assert (ids(corpus), tokenised) == (want, True)


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", ""])
def test_a_warm_cache_is_only_read(tmp_path, load, monkeypatch, name):
    def state():
        return {path: path.stat().st_ctime_ns for path in (tmp_path / "cache", *tmp_path.glob("cache/*"))}

    want, before = load(name)[0].digest, state()
    monkeypatch.setattr(cache, "file_lock", mock.Mock(side_effect=OSError(30, "Read-only file system")))
    assert (load(name)[0].digest, state()) == (want, before)
    with pytest.raises(ValueError, match=r"Read-only file system\. Give --cache another folder"):
        load(name, bpe())
