"""Text as tokens, one for each byte of its UTF-8, and the batches that are cut from them."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Int32, UInt8

from xtrain_jax.ops.linear_cross_entropy import IGNORE_INDEX
from xtrain_jax.training.settings import Settings

BYTE_VALUES = 256
HELD_OUT_PART = 10  # one byte in so many
HELD_OUT_BATCHES = 16  # at most, so that measuring stays quick however long the text


class Corpus(NamedTuple):
    """`source` names where the text came from, for messages."""

    source: str
    training: UInt8[np.ndarray, " bytes"]
    held_out: UInt8[np.ndarray, " held_out_bytes"]


class Batch(NamedTuple):
    """Each label is the token that follows its place in `tokens`."""

    tokens: Int32[np.ndarray, "batch seq"]
    labels: Int32[np.ndarray, "batch seq"]


def read_text(path: str | os.PathLike[str], *, encoding: str = "utf-8") -> str:
    """A file's text without a byte-order mark, each line ending in `\\n`, the last one too."""
    try:
        text = Path(path).read_text(encoding=encoding).removeprefix("\ufeff")
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}. Name a text file.") from None
    except LookupError:
        raise ValueError(f"encoding must name a text encoding, such as utf-8; got {encoding!r}.") from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise ValueError(
            f"{path}, line {line}, is not {encoding} ({error.reason}). Name its encoding with --encoding."
        ) from None
    except UnicodeError as error:
        raise ValueError(f"{path} is not {encoding} ({error}). Name its encoding with --encoding.") from None
    if not text.strip():
        raise ValueError(f"{path} is empty. Name a file with text in it.")
    if "\0" in text:
        raise ValueError(
            f"{path} holds NUL characters, so it is not {encoding} text. Name its encoding with --encoding."
        )
    return text if text.endswith("\n") else text + "\n"


def corpus_of(source: str, texts: Sequence[str]) -> Corpus:
    """The texts joined, with the last tenth of each held out."""
    documents = [np.frombuffer(text.encode(), np.uint8) for text in texts]
    parts = [np.split(tokens, [len(tokens) - len(tokens) // HELD_OUT_PART]) for tokens in documents]
    return Corpus(source, *map(np.concatenate, zip(*parts, strict=True)))


def load_corpus(paths: Sequence[str | os.PathLike[str]], *, encoding: str = "utf-8") -> Corpus:
    """The text of `paths`, or if there are none, the help topics that come with Python."""
    if paths:
        return corpus_of(", ".join(map(str, paths)), [read_text(path, encoding=encoding) for path in paths])
    from pydoc_data.topics import topics  # half a megabyte, so only when needed

    return corpus_of("Python's help topics", ["\n".join(topics.values())])


def check_length(corpus: Corpus, settings: Settings) -> None:
    if len(corpus.held_out) <= settings.seq_len:
        raise ValueError(
            f"{corpus.source} is too short: its held-out tenth has {len(corpus.held_out):,} bytes, and one "
            f"sequence needs {settings.seq_len + 1:,}. Give more text or a lower --seq-len."
        )


def _windows(tokens: np.ndarray, starts: np.ndarray, seq_len: int) -> Batch:
    windows = tokens[starts[:, None] + np.arange(seq_len + 1)].astype(np.int32)
    return Batch(windows[:, :-1], windows[:, 1:])


def training_batch(corpus: Corpus, settings: Settings, step: int) -> Batch:
    """Sequences from random places, which depend on the seed and the step alone."""
    random = np.random.default_rng([settings.seed, step])
    starts = random.integers(len(corpus.training) - settings.seq_len, size=settings.batch_size)
    return _windows(corpus.training, starts, settings.seq_len)


def held_out_batches(corpus: Corpus, settings: Settings) -> list[Batch]:
    """Separate sequences, spread evenly over the held-out text. Ignored rows fill the last batch."""
    size, available = settings.batch_size, (len(corpus.held_out) - 1) // settings.seq_len
    count = min(available, HELD_OUT_BATCHES * size)
    starts = np.arange(count) * available // count * settings.seq_len
    tokens, labels = _windows(corpus.held_out, starts, settings.seq_len)
    filling = ((0, -count % size), (0, 0))
    tokens, labels = np.pad(tokens, filling), np.pad(labels, filling, constant_values=IGNORE_INDEX)
    return [Batch(tokens[row : row + size], labels[row : row + size]) for row in range(0, count, size)]


def decode(tokens: Sequence[int]) -> str:
    """The text of byte tokens, with U+FFFD for bytes that are not UTF-8."""
    return bytes(tokens).decode(errors="replace")
