"""Which files a source stands for: a file, a folder of documents, or a split of a data set."""

import collections
import dataclasses
import hashlib
import itertools
import math
import os
import re
import stat
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any

from xtrain_jax.training.data import formats, hub, records, splits

# What describes a data set, and is none of its data. The datasets library leaves what `map` and `shuffle`
# make beside a saved data set, in cache-*.arrow.
_DESCRIPTIONS = re.compile(
    r"(readme|licen[cs]e|notice|changelog)(\.\w+)?|(dataset_\w+|state|config)\.json"
    r"|cache-[0-9a-f]{16}\w*\.arrow"
)


@dataclasses.dataclass(frozen=True)
class DataSource:
    """A file, a folder or `OWNER/NAME[@REVISION]` on the hub. Its options prevail over `load_corpus`'s.

    Attributes:
      weight: its share of the sequences, relative to the other sources'.
      subset: the configuration of a data set that has several.
      split: of a data set; by default `train`, or for evaluation, `validation` or else `test`.
      field: where a record has its text or its messages, or as `"PROMPT,REPLY"`, a prompt and its reply.
      encoding: of text, JSON and CSV; by default UTF-8.
      delimiter: between the cells of CSV; by default a comma, or in a .tsv file a tab.
      token_dtype: of the ids in a .bin file, such as `"uint16"`.
    """

    path: str | os.PathLike[str]
    weight: float | None = None
    subset: str | None = None
    split: str | None = None
    field: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    token_dtype: str | None = None

    def __post_init__(self) -> None:
        if not (self.weight is None or (isinstance(self.weight, int | float) and 0 < self.weight < math.inf)):
            raise ValueError(f"The weight of {self.path} must be a number above 0; got {self.weight!r}.")
        if self.delimiter is not None:
            formats.check_delimiter(self.delimiter)


OPTIONS = tuple(field.name for field in dataclasses.fields(DataSource))[1:]

type _Reasons = dict[str, str | None]  # by a file's name, why it is passed over, or None if it is read
type SourceLike = DataSource | str | os.PathLike[str]


def parse(source: SourceLike) -> DataSource:
    """A path may be followed by options.

    >>> parse("chats.jsonl::weight=3::field=dialog") == DataSource("chats.jsonl", weight=3, field="dialog")
    True
    """
    if isinstance(source, DataSource):
        return source
    if os.path.exists(source):
        return DataSource(source)
    path, *given = os.fspath(source).split("::")
    options: dict[str, Any] = {}
    for option in given:
        name, _, value = option.partition("=")
        if (name := name.replace("-", "_")) not in OPTIONS or not value:
            raise ValueError(
                f"{path} has the option {option!r}. Give NAME=VALUE for one of {', '.join(OPTIONS)}."
            )
        is_number = name == "weight" and re.fullmatch(r"(\d+\.?\d*|\.\d+)(e-?\d+)?", value)
        options[name] = float(value) if is_number else value
    return DataSource(path, **options)


@dataclasses.dataclass
class Selection:
    """The files of a source.

    Attributes:
      passed_over: the names of other files, by the reason.
      split: the split that the files make up, if the source is a data set.
      has_subsets: whether a data set's card declares configurations.
      revision: `OWNER/NAME@COMMIT`, for a data set on the hub.
    """

    source: DataSource
    files: list[Path]
    passed_over: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    split: str | None = None
    has_subsets: bool = False
    revision: str | None = None


def names_under(folder: Path) -> Iterator[str]:
    def refuse(error: OSError) -> None:
        raise error

    for parent, folders, names in folder.walk(on_error=refuse):
        is_run = {"run.json", "metrics.jsonl"} <= set(names)  # its own output is no text to train on
        folders[:] = [] if is_run else sorted(name for name in folders if not name.startswith("."))
        for name in [] if is_run else sorted(names):
            if not name.startswith("."):
                yield (parent / name).relative_to(folder).as_posix()


def _split_of(name: str) -> str | None:
    """The name of a Markdown file, such as testing.md, tells its subject."""
    return splits.of(os.path.dirname(name) if formats.suffix(name) in formats.PROSE else name)


def _is_data_set(content: list[str]) -> bool:
    """Not if most files are text in no split, unless one is Parquet, Arrow or a training split's data."""
    documents = 0
    for name in content:
        suffix, split = formats.suffix(name), _split_of(name)
        if suffix in formats.TABLES or (split == "train" and suffix not in formats.TEXT):
            return True
        documents += suffix in formats.TEXT and not split
    return 2 * documents <= len(content)


def _documents(names: list[str], held_out: bool) -> _Reasons:
    """A stray table or package.json among documents is no data."""
    reasons: _Reasons = {}
    for name in names:
        suffix, split = formats.suffix(name), _split_of(name)
        if suffix in formats.JSON_LINES:
            reasons[name] = f"the {split} split" if split and not held_out else None
        else:
            reasons[name] = None if suffix in formats.TEXT else "not text, in a folder of documents"
    return reasons


def _splits_by_name(content: list[str], asked: str | None, held_out: bool) -> dict[str, list[str]]:
    """The files that name no split are the training split, unless others name that."""
    by_split = collections.defaultdict(list)
    for name in content:
        split = _split_of(name)
        is_asked = asked and splits.has_word(name, asked) and (held_out or split in (None, "train"))
        by_split[asked if is_asked else split].append(name)
    if unnamed := by_split.pop(None, None):
        by_split.setdefault("train", unnamed)
    return by_split


def _choose(source: DataSource, listing: hub.Listing, held_out: bool) -> tuple[_Reasons, str | None]:
    """What becomes of each file, and the split that is read, if the files are a data set."""
    known = [name for name in listing.names if formats.suffix(name) in formats.SUFFIXES]
    content = [name for name in known if not _DESCRIPTIONS.fullmatch(Path(name).name.lower())]
    reasons: _Reasons = dict.fromkeys(listing.names, "of no known format")
    if (by_split := listing.splits) is None:
        if not content:
            raise ValueError(
                f"{source.path} has no file that ends in {', '.join(formats.SUFFIXES)}, other than a README "
                "or the like. Name the files themselves."
            )
        if not _is_data_set(content):
            return reasons | _documents(known, held_out), None
        by_split = splits.as_saved(content) or _splits_by_name(content, source.split, held_out)
    split = splits.choose(source.path, list(by_split), source.split, held_out)
    reasons |= dict.fromkeys(known, "about the data set") | dict.fromkeys(content, "in no split that is read")
    for other, names in by_split.items():
        reasons |= dict.fromkeys(names, f"the {other} split")
    # A card's patterns may overlap, as `*.jsonl` and `test.jsonl` do.
    for_evaluation = {x for name, own in by_split.items() if not splits.is_for_training(name) for x in own}
    return reasons | dict.fromkeys(x for x in by_split[split] if held_out or x not in for_evaluation), split


def select(source: DataSource, cache: Path, *, held_out: bool = False) -> Selection:
    """With `held_out`, a data set gives its split for evaluation."""
    path = Path(source.path).expanduser()
    try:
        if path.is_dir():
            listing = hub.list_folder(path, list(names_under(path)), source.subset)
        elif not path.exists() and hub.is_name(os.fspath(source.path)):
            listing = hub.list_repository(os.fspath(source.path), source.subset, cache)
        else:
            return Selection(source, [_regular(path)])
        reasons, split = _choose(source, listing, held_out)
        if split and (path.parent / "dataset_dict.json").is_file():  # One saved split is named itself.
            split = path.name
        by_reason = collections.defaultdict(list)
        for name, reason in reasons.items():
            by_reason[reason].append(name)
        chosen = by_reason.pop(None, [])
        if unknown := [name for name in chosen if formats.suffix(name) not in formats.SUFFIXES]:
            raise ValueError(f"{source.path} has its data in {unknown[0]}, a format that cannot be read.")
        folder = path if listing.revision is None else hub.download(listing.revision, chosen)
        files = [_regular(folder / name) for name in chosen]
    except OSError as error:
        raise ValueError(f"cannot read {error.filename}: {error.strerror}. Name a file of data.") from None
    return Selection(source, files, dict(by_reason), split, listing.splits is not None, listing.revision)


def drop_other_splits(training: Sequence[Selection]) -> None:
    """A shell's `data/*` names every split. So beside a training split's file, the others' need a weight."""
    named = [x for x in training if x.files == [Path(x.source.path).expanduser()]]
    paths = [x.files[0].absolute() for x in named]
    parent = os.path.commonpath([path.parent for path in paths]) if paths else ""
    found = [_split_of(path.relative_to(parent).as_posix()) for path in paths]
    for selection, split in zip(named, found, strict=True):
        if "train" in found and split not in (None, "train") and not selection.source.weight:
            selection.passed_over[f"the {split} split"] = [selection.files.pop().name]


def _regular(path: Path) -> Path:
    if not stat.S_ISREG(path.stat().st_mode):
        raise ValueError(f"{path} is not a regular file. Save its data to one, and name that.")
    formats.check_uncompressed(path)
    return path


def _contents(size: int | None) -> Callable[[Path], Hashable]:
    def key(path: Path) -> bytes:
        with path.open("rb") as file:
            return file.read(size) if size else hashlib.file_digest(file, "sha256").digest()

    return key


def _same_field(a: str | None, b: str | None) -> bool:
    """With no field, a record is read in whichever of the usual forms it has."""
    return a == b or (not (a and b) and tuple((a or b or "").split(",")) in records.FORMS)


def drop_repeats(evaluation: Sequence[Selection], training: Sequence[Selection]) -> None:
    """Passes over each file that has come before, by any name or as a copy.

    Another field of it may still be read, but no field of a file for evaluation is trained on.
    """
    selections, held_out = [*evaluation, *training], set(map(id, evaluation))

    def covers(first: Selection, later: Selection) -> bool:
        would_leak = id(first) in held_out and id(later) not in held_out
        return would_leak or _same_field(first.source.field, later.source.field)

    groups = [[(selection, i) for selection in selections for i in range(len(selection.files))]]
    for key in (os.path.getsize, _contents(256), _contents(None)):  # Few files are read far.
        finer = collections.defaultdict(list)
        for number, group in enumerate(groups):
            for selection, i in group:
                finer[number, key(selection.files[i])].append((selection, i))
        groups = [group for group in finer.values() if len(group) > 1]
    repeats = {
        (id(selection), i)
        for group in groups
        for place, (selection, i) in enumerate(group)
        if any(covers(first, selection) for first, _ in itertools.islice(group, place))
    }
    for selection in selections:
        files, selection.files = selection.files, []
        for i, path in enumerate(files):
            if (id(selection), i) in repeats:
                selection.passed_over.setdefault("the same as a file that is read", []).append(path.name)
            else:
                selection.files.append(path)
