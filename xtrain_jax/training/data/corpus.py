"""A corpus: sources that are tokenised once into a cache, and from then on memory-mapped."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from xtrain_jax.caching.store import default_cache
from xtrain_jax.models.tokenizer import Tokenizer
from xtrain_jax.training.data import formats, sources, templates
from xtrain_jax.training.data.cache import digest as digest_of
from xtrain_jax.training.data.pool import Pool, PoolLoader, PoolSource
from xtrain_jax.training.data.reading import Progress, help_topics
from xtrain_jax.training.data.sources import DataSource, Selection, SourceLike

HELP_TOPICS = "Python's help topics"


def _has_file(selection: Selection, suffixes: Sequence[str]) -> bool:
    return any(formats.suffix(path) in suffixes for path in selection.files)


def _has_text(selection: Selection) -> bool:
    return any(formats.suffix(path) not in (*formats.TABLES, *formats.SHARDS) for path in selection.files)


# What each option is for, and whether a source has any such thing.
_USES: dict[str, tuple[str, Callable[[Selection], bool]]] = {
    "subset": ("a data set whose card declares configurations", lambda x: x.has_subsets),
    "split": ("a data set's folder or name", lambda x: x.split is not None),
    "field": ("records that have that field", lambda x: _has_file(x, formats.RECORDS)),
    "encoding": ("text, JSON and CSV", _has_text),
    "delimiter": ("CSV", lambda x: _has_file(x, list(formats.DELIMITERS))),
    "token_dtype": (".bin files", lambda x: _has_file(x, [".bin"])),
}

type _Scope = tuple[str, list[Selection]]  # an option, and the sources that it was given for


@dataclasses.dataclass(frozen=True)
class Corpus:
    """Made by `load_corpus`.

    Attributes:
      source: where the data came from, for messages.
      tokenizer: with the chat template that wrote the chats, if there are any.
      pools: the tokens to train on: all in one, or if the sources have weights, one for each.
      weights: of the pools.
      evaluation: the tokens of `eval_data`, if that was given.
    """

    source: str
    seq_len: int
    tokenizer: Tokenizer
    pools: list[Pool]
    weights: list[float]
    evaluation: list[Pool]

    @property
    def tokens(self) -> int:
        """With the padding between chats."""
        return sum(pool.tokens for pool in self.pools)

    @property
    def documents(self) -> int:
        return sum(pool.documents for pool in self.pools)

    @property
    def has_chats(self) -> bool:
        return any(pool.has_chats for pool in self.pools)

    @property
    def selections(self) -> list[Selection]:
        return [part.selection for pool in (*self.pools, *self.evaluation) for part in pool.parts]

    @property
    def largest_id(self) -> int:
        return max(pool.largest_id for pool in (*self.pools, *self.evaluation))

    @property
    def digest(self) -> str:
        """Of the tokens to train on, their labels and their weights."""
        digests = [pool.digest for pool in self.pools]
        return digests[0] if len(digests) == 1 else digest_of([digests, self.weights])[:16]


def name_of(selection: Selection) -> str:
    return HELP_TOPICS if selection.source.path == help_topics() else os.fspath(selection.source.path)


def _names(selections: Sequence[Selection]) -> str:
    more = len(selections) - 3
    return ", ".join([*map(name_of, selections[:3]), *[f"and {more:,} more"] * (more > 0)])


def _unused(option: str, use: str, selections: Sequence[Selection]) -> ValueError:
    among = f"in {_names(selections)}" if selections else "here, as each source has its own"
    return ValueError(
        f"--{option.replace('_', '-')} applies to nothing {among}: it is for {use}. Leave it out."
    )


def _select(
    training: Sequence[SourceLike], evaluation: Sequence[SourceLike], shared: dict[str, Any], cache: Path
) -> tuple[list[Selection], list[Selection], list[_Scope]]:
    """The files to train on and to evaluate on. A source gets each `shared` option that it does not set."""
    selected: dict[bool, list[Selection]] = {False: [], True: []}
    own_scopes: list[_Scope] = []
    shared_scopes: dict[str, list[Selection]] = {x: [] for x, value in shared.items() if value is not None}
    for held_out, given in ((False, training), (True, evaluation)):
        for source in map(sources.parse, given):
            if held_out and source.weight:
                raise ValueError("A weight is for a source to train on. Leave it out of --eval-data.")
            own = [option for option in shared if getattr(source, option) is not None]
            inherited = {x: shared[x] for x in shared_scopes if x not in own + ["split"] * held_out}
            selection = sources.select(dataclasses.replace(source, **inherited), cache, held_out=held_out)
            selected[held_out].append(selection)
            own_scopes += [(option, [selection]) for option in own]
            for option in inherited:
                shared_scopes[option].append(selection)
    scopes = [*own_scopes, *shared_scopes.items()]
    for option, selections in scopes:
        use, applies = _USES[option]
        if not any(map(applies, selections)):
            raise _unused(option, use, selections)
    sources.drop_other_splits(selected[False])
    sources.drop_repeats(selected[True], selected[False])
    return selected[False], selected[True], scopes


@dataclasses.dataclass(frozen=True)
class OpenSources:
    """The files to read, and how. `tokenizer` has the chosen `chat_template`, and `original` its own."""

    training: list[Selection]
    evaluation: list[Selection]
    scopes: list[_Scope]
    original: Tokenizer
    tokenizer: Tokenizer
    chat_template: str | None
    template_options: Mapping[str, Any]
    cache: Path

    def loader(self, seq_len: int, progress: Progress) -> PoolLoader:
        return PoolLoader(self.tokenizer, self.template_options, seq_len, self.cache, progress)

    def tokenizer_for(self, has_chats: bool) -> Tokenizer:
        """The one to export. With no chats, the options for them are refused."""
        if not has_chats and (self.chat_template or self.template_options):
            raise _unused(
                "chat_template" if self.chat_template else "template_option", "chats", self.training
            )
        return self.tokenizer if has_chats else self.original


def open_sources(
    paths: Sequence[SourceLike],
    tokenizer: Tokenizer,
    eval_data: Sequence[SourceLike] = (),
    chat_template: str | None = None,
    template_options: Mapping[str, Any] | None = None,
    cache: str | os.PathLike[str] | None = None,
    **shared: str | None,
) -> OpenSources:
    """The arguments are `load_corpus`'s."""
    folder = default_cache() if cache is None else Path(cache).expanduser()
    options, with_template = template_options or {}, templates.with_chat_template(tokenizer, chat_template)
    templates.check_options(with_template, options)
    for name, given in dict(paths=paths, eval_data=eval_data).items():
        if isinstance(given, str | os.PathLike | DataSource):
            raise TypeError(f"{name} must be a list of sources; got {given!r}. Put it in one.")
    if unknown := shared.keys() - _USES.keys():
        raise TypeError(f"There is no option {min(unknown)}. The options are those of load_corpus.")
    selected = _select(paths, eval_data, dict.fromkeys(_USES) | shared, folder)
    return OpenSources(*selected, tokenizer, with_template, chat_template, options, folder)


def _check_part(part: PoolSource, seq_len: int) -> None:
    (selection, counts), name = part, name_of(part.selection)
    lost, kept = counts["lost characters"], counts["kept characters"]
    if lost > kept:
        raise ValueError(
            f"{name} would lose {lost / (lost + kept):.0%} of its labels: {counts['dropped']:,} of its "
            f"{counts['chats']:,} chats have no reply within {seq_len:,} tokens, and {counts['shortened']:,} "
            "have only some. Give a larger --seq-len."
        )
    if counts["unlabelled"] and not counts["tokens"]:
        raise ValueError(f"{name} has no reply to learn. Give some a weight of 1.")
    if selection.source.weight and not selection.files:
        raise ValueError(f"{name} has a weight, but its files are read as another source. Name them once.")


def _check_pools(pools: Sequence[Pool], scopes: Sequence[_Scope], seq_len: int) -> None:
    parts = [part for pool in pools for part in pool.parts]
    for part in parts:
        _check_part(part, seq_len)
    for pool in pools:
        if not pool.tokens:
            name = name_of(pool.parts[0].selection)
            if any(selection.files for selection, _ in pool.parts):
                raise ValueError(f"{name} is empty. Name a file with text in it.")
            raise ValueError(f"{name} has only files of --eval-data. Leave that out, and a part is held out.")
    with_field = {id(selection) for selection, counts in parts if counts["field"] or not selection.files}
    for option, selections in scopes:
        if option == "field" and with_field.isdisjoint(map(id, selections)):
            raise _unused(option, _USES[option][0], selections)


def load_corpus(
    paths: Sequence[SourceLike],
    tokenizer: Tokenizer,
    *,
    seq_len: int,
    eval_data: Sequence[SourceLike] = (),
    subset: str | None = None,
    split: str | None = None,
    field: str | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    token_dtype: str | None = None,
    chat_template: str | None = None,
    template_options: Mapping[str, Any] | None = None,
    cache: str | os.PathLike[str] | None = None,
    progress: Progress = lambda done, total: None,
) -> Corpus:
    """The tokens of files, folders and data sets, or if there are none, of Python's help topics.

    The options from `subset` to `token_dtype` are as in `DataSource`, for each source that has none of its
    own. `split` is not for `eval_data`. An option that applies to nothing is refused.

    Args:
      eval_data: sources for the held-out loss, in place of a part of the others.
      chat_template: the name of one of the tokenizer's templates, `"plain"`, `"raw"` or a Jinja file.
      template_options: variables for the template, such as `{"enable_thinking": False}`.
      cache: a folder, by default `~/.cache/xtrain`.
      progress: is given the bytes read and their total, while there is tokenising to do.
    """
    shared: dict[str, Any] = dict(subset=subset, split=split, field=field)
    shared |= dict(encoding=encoding, delimiter=delimiter, token_dtype=token_dtype)
    opened = open_sources(
        paths or [help_topics()], tokenizer, eval_data, chat_template, template_options, cache, **shared
    )
    loader, training = opened.loader(seq_len, progress), opened.training
    evaluation = [loader.load(opened.evaluation)] if opened.evaluation else []
    groups = [[x] for x in training] if any(x.source.weight for x in training) else [training]
    pools = [loader.load(group) for group in groups]
    _check_pools(evaluation + pools, opened.scopes, seq_len)
    words = opened.tokenizer_for(any(pool.has_chats for pool in evaluation + pools))
    weights = [float(group[0].source.weight or 1) for group in groups]
    return Corpus(_names(training), seq_len, words, pools, weights, evaluation)
