"""Recognises the runs of version 0.1, which read data by other rules.

Such a run recorded only a digest of its tokens. So that no run with other data is taken for it, its files are
read once more by those rules. That happens only where all else in its identity agrees.
"""

import functools
import hashlib
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from xtrain_jax.models import chat
from xtrain_jax.models.hf import tokenizer_files, tokenizer_settings
from xtrain_jax.models.tokenizer import Tokenizer
from xtrain_jax.training import identity
from xtrain_jax.training.data import formats, sources, storage
from xtrain_jax.training.data.corpus import Corpus
from xtrain_jax.training.data.labels import TODAY
from xtrain_jax.training.data.reading import text_parts
from xtrain_jax.training.data.storage import DOCUMENT_START, NO_LOSS

_CHUNK_LENGTH = 1 << 14
_CUTS = (re.compile(r".*\w(?=\s)", re.DOTALL), re.compile(r".*\S(?=\s)", re.DOTALL))
_PLAIN = "{% for m in messages %}{{ m.role + ':\\n' + m.content + (eos_token or '') + '\\n' }}{% endfor %}"
_MAY_DIFFER = ("tokenizer", "model.stop_tokens", identity.DATA)

type _Encoded = tuple[
    np.ndarray, list[int] | None
]  # flagged ids, and for a chat the labels that its digest left out.


def _tokenizer(now: Tokenizer) -> Tokenizer:
    """The settings added no tokens, and prevailed over special_tokens_map.json."""
    if tokenizer_files.TOKENIZER not in (files := now.source_files):
        return now
    older, newer = (
        files.get(name, {}) for name in (tokenizer_files.SPECIAL_TOKENS, tokenizer_files.SETTINGS)
    )
    roles = tokenizer_settings.special_tokens(older) | tokenizer_settings.special_tokens(newer)
    return Tokenizer(tokenizer_files.plain_backend(files), now.origin, roles, now.chat_template)


def _chunks(parts: Iterable[str]) -> Iterator[str]:
    """A long text was cut between words, and each chunk tokenised alone."""
    held = ""
    for block in map("".join, itertools.batched(itertools.chain.from_iterable(parts), _CHUNK_LENGTH)):
        if held and block.strip():
            cut = next((match.end() for pattern in _CUTS if (match := pattern.match(held))), 0)
            cut = cut if cut > len(held) - _CHUNK_LENGTH else len(held)
            yield held[:cut]
            held = held[cut:]
        held += block
    yield from [held] * bool(held)


def _text(tokenizer: Tokenizer, parts: Iterable[str]) -> Iterator[_Encoded]:
    opening, flag = tokenizer.affixes[0], DOCUMENT_START
    for chunk in _chunks(parts):
        ids = np.array(opening + tokenizer.encode(chunk, add_special_tokens=False), np.uint32)
        ids[:1] |= flag
        yield ids, None
        opening, flag = [], 0
    if not flag and tokenizer.eos_id is not None:
        yield np.array([tokenizer.eos_id], np.uint32), None


def _chat(tokenizer: Tokenizer, messages: list[dict[str, Any]]) -> _Encoded:
    """The labels were each reply's content, found between NULs, and the end of its turn."""
    marked = [
        m | {"content": re.sub(r"(?s)^(\s*)(.*?)(\s*)\Z", "\\1\0\\2\0\\3", m["content"], count=1)}
        if m["role"] == "assistant"
        else m
        for m in messages
    ]
    variables = {**tokenizer.special_tokens, "add_generation_prompt": False, "strftime_now": TODAY.strftime}
    parts = chat.render(tokenizer.chat_template or _PLAIN, "", marked, **variables).text.split("\0")
    encoding = tokenizer.backend.encode(text := "".join(parts), add_special_tokens=False)
    ids, (starts, ends) = np.array(encoding.ids, np.uint32), np.array(encoding.offsets).T
    result, turn_ends, bounds = ids | NO_LOSS, [], list(itertools.accumulate(map(len, parts)))
    for start, end in zip(bounds[:-1:2], bounds[1::2], strict=True):
        after = int(np.searchsorted(starts, end))
        result[np.searchsorted(ends, start, "right") : after + 1] &= NO_LOSS - 1
        visible = (i for i in range(after, len(ids)) if text[starts[i] : ends[i]].strip())
        if (last := next(visible, None)) is not None and ids[last] in tokenizer.special.by_id:
            turn_ends += range(after + 1, last + 1)
    result[0] |= DOCUMENT_START
    return result, turn_ends


def _read(tokenizer: Tokenizer, source: sources.DataSource) -> Iterator[_Encoded]:
    files, field = [root := Path(source.path).expanduser()], source.field or "text"
    if root.is_dir():
        suffixes = (*formats.TEXT, *formats.JSON_LINES)
        files = [root / name for name in sources.names_under(root) if name.lower().endswith(suffixes)]
    for path in files:
        with path.open("rb") as raw:
            if path.suffix.lower() not in (*formats.JSON_LINES, ".json"):
                yield from _text(tokenizer, text_parts(path, raw, source.encoding))
                continue
            for record, _ in formats.read_records(path, raw, source.encoding or "utf-8", ()):
                yield from (
                    _text(tokenizer, [record[field]])
                    if field in record
                    else [_chat(tokenizer, record["messages"])]
                )


def _data(tokenizer: Tokenizer, corpus: Corpus) -> tuple[str, bool]:
    """The entry that was recorded for these sources, and whether their tokens and labels are as now."""
    recorded, actual, count, has_chats = hashlib.sha256(), hashlib.sha256(), 0, False
    dtype = storage.stored_dtype(tokenizer.vocab_size)
    for part in corpus.pools[0].parts:
        for run, turn_ends in _read(tokenizer, part.selection.source):
            room = -count % corpus.seq_len
            padding = np.full(room if turn_ends is not None and len(run) > room else 0, NO_LOSS, np.uint32)
            recorded.update(storage.stored(np.concatenate([padding, run]), dtype).data)
            run[turn_ends or []] &= NO_LOSS - 1
            actual.update(storage.stored(np.concatenate([padding, run]), dtype).data)
            count, has_chats = count + len(padding) + len(run), has_chats or turn_ends is not None
    padding = np.full((-count % corpus.seq_len + 1) * has_chats, NO_LOSS, np.uint32)
    recorded.update(storage.stored(padding, dtype).data)
    entry = f"{count + len(padding):,} tokens, digest {recorded.hexdigest()[:16]}"
    return entry, actual.hexdigest()[:16] == corpus.digest


def migrating(entries: identity.Identity, tokenizer: Tokenizer, corpus: Corpus) -> identity.MigratingIdentity:
    """The identity of a run on `corpus` with the model's `tokenizer`, which knows that run's earlier one."""

    @functools.cache
    def changes(data: str, vocabulary: str, stops: tuple[int, ...]) -> str | None:
        old = _tokenizer(tokenizer)
        # Only a fresh model takes its stop token from the tokenizer.
        old_stops = entries["model.stop_tokens"] if entries["pretrained weights"] else {old.eos_id} - {None}
        if (vocabulary, stops) != (identity.of_tokenizer(old), tuple(old_stops)):
            return None
        entry, is_same = f"{corpus.tokens:,} tokens, digest {corpus.digest}", True
        if data != entry or any(part.selection.passed_over for part in corpus.pools[0].parts):
            try:
                entry, is_same = _data(old, corpus)
            except (OSError, ValueError, LookupError, TypeError):  # That version could not read these files.
                return None
        if data != entry:
            return None
        if is_same and entries[identity.DATA] == entry:
            return "Its tokenizer now has the tokens that its settings list; its data is unchanged."
        labels = "Its labels are unchanged, but its" if is_same else "Its tokens or labels, its"
        return f"{labels} held-out rows and the order of its data have changed."

    def migrate(recorded: identity.Identity) -> str | None:
        rest = {**recorded, **{name: entries[name] for name in _MAY_DIFFER}}
        if corpus.evaluation or len(corpus.pools) > 1 or identity.differences(rest, entries):
            return None
        return changes(recorded[identity.DATA], recorded["tokenizer"], tuple(recorded["model.stop_tokens"]))

    return identity.MigratingIdentity(entries, migrate)
