"""A data set's splits, and the words in a path that name them by the convention of the hub."""

import re
from collections.abc import Sequence

# Those that are never trained on come first, so that train/test.jsonl is a test file.
WORDS = {
    "validation": "validation|valid|val|dev",
    "test": "test|testing|eval|evaluation",
    "train": "train|training",
}
# The files of the datasets library's `save_to_disk` and `push_to_hub`, with the split's whole name.
_SAVED = re.compile(r"(\w+)/data-\d{5}-of-\d{5}\.arrow|data/(\w+)-\d{5}-of-\d{5}[^/]*")


def as_saved(names: Sequence[str]) -> dict[str, list[str]]:
    """The files of each split, if all are named as the datasets library saves them, and otherwise none."""
    by_split: dict[str, list[str]] = {}
    for name in names:
        if not (match := _SAVED.fullmatch(name)):
            return {}
        by_split.setdefault(match[1] or match[2], []).append(name)
    return by_split


def has_word(name: str, words: str) -> bool:
    return re.search(rf"(?<![a-z])({words})(?![a-z])", name, re.IGNORECASE) is not None


def of(name: str) -> str | None:
    """The kind of split that a path or a split's name tells.

    >>> of("data/fineweb_val_000.bin"), of("train_sft"), of("contest.jsonl")
    ('validation', 'train', None)
    """
    return next((kind for kind, words in WORDS.items() if has_word(name, words)), None)


def is_for_training(split: str) -> bool:
    return of(split) in (None, "train")


def choose(source: object, names: Sequence[str], asked: str | None, held_out: bool) -> str:
    """The split to train on, or with `held_out` to evaluate on."""
    usable = [name for name in names if held_out or is_for_training(name)]
    if asked in usable:
        return asked
    if not held_out and (not usable or (asked and not is_for_training(asked))):
        raise ValueError(
            f"The {asked or names[0]} split of {source} is never trained on. Give it as --eval-data, "
            "or name its files themselves."
        )
    if asked is None:
        for kind in ("validation", "test", None) if held_out else ("train", None):
            fitting = [name for name in usable if kind in (None, of(name))]
            if kind in fitting or len(fitting) == 1:
                return kind if kind in fitting else fitting[0]
    problem = f"has no split {asked}" if asked else "has several splits"
    raise ValueError(
        f"{source} {problem}. Name one of {', '.join(usable)}, as in {source}::split={usable[0]}."
    )
