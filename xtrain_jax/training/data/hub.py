"""Data sets on the Hugging Face hub, and folders with a data set's card, which the datasets library reads."""

import contextlib
import hashlib
import json
import os
import re
import tempfile
from pathlib import Path
from typing import NamedTuple

from xtrain_jax.models.hf.files import first_line
from xtrain_jax.training.data import formats

_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@\w[\w./+-]*)?")
_DECLARES_CONFIGS = re.compile(rb"\W*---\s(?:(?!\n---).)*^configs:", re.DOTALL | re.MULTILINE)


class Listing(NamedTuple):
    """The names of a data set's files.

    Attributes:
      splits: the names in each split of one configuration, if a card declares them.
      revision: `OWNER/NAME@COMMIT`, for a data set on the hub.
    """

    names: list[str]
    splits: dict[str, list[str]] | None
    revision: str | None = None


def is_name(text: str) -> bool:
    """A mistyped path to a file is not looked for on the hub."""
    return bool(_NAME.fullmatch(text)) and formats.suffix(text) not in formats.SUFFIXES


def _declared_files(source: str, subset: str | None, commit: str | None = None) -> dict[str, list[str]]:
    import datasets

    was_shown = datasets.is_progress_bar_enabled()
    datasets.disable_progress_bars()
    try:
        with tempfile.TemporaryDirectory() as scratch:  # Nothing is prepared, but it makes a lock there.
            builder = datasets.load_dataset_builder(source, subset, revision=commit, cache_dir=scratch)
    except Exception as error:  # It raises errors of many kinds, of which the first lines list the choices.
        cause = " ".join(str(error).partition("Example of usage")[0].split())[:600].rstrip(".")
        raise ValueError(
            f"cannot read the data set {source}: {cause}. --subset names a configuration."
        ) from None
    finally:
        if was_shown:
            datasets.enable_progress_bars()
    return {str(split): list(files) for split, files in (builder.config.data_files or {}).items()}


def list_folder(folder: Path, names: list[str], subset: str | None) -> Listing:
    if "README.md" not in names or not _DECLARES_CONFIGS.match((folder / "README.md").read_bytes()):
        return Listing(names, None)
    declared = _declared_files(root := str(folder.resolve()), subset)
    return Listing(names, {split: [os.path.relpath(x, root) for x in own] for split, own in declared.items()})


def list_repository(name: str, subset: str | None, cache: Path) -> Listing:
    """The listing is kept in `cache`, for when the hub cannot be reached."""
    import huggingface_hub

    kept = cache / f"{hashlib.sha256(repr((name, subset)).encode()).hexdigest()[:32]}.listing"
    repository, _, revision = name.partition("@")
    try:
        info = huggingface_hub.dataset_info(repository, revision=revision or None, timeout=60)
    except Exception as error:  # Its HTTP client's errors share no narrower base with its own.
        with contextlib.suppress(OSError, ValueError, TypeError):
            return Listing(*json.loads(kept.read_bytes()))
        raise ValueError(
            f"There is no file or folder {name}, and the Hugging Face hub did not give that data set "
            f"({first_line(error)}). Check the name and the connection; a gated one needs `hf auth login`."
        ) from None
    names = sorted((file.rfilename for file in info.siblings or ()), key=lambda x: (Path(x).parts[:-1], x))
    splits = None
    if info.card_data and info.card_data.get("configs"):
        declared = _declared_files(f"hf://datasets/{repository}", subset, info.sha)
        splits = {x: [url.partition(f"@{info.sha}/")[2] for url in urls] for x, urls in declared.items()}
    visible = [name for name in names if "/." not in f"/{name}"]
    listing = Listing(visible, splits, f"{repository}@{info.sha}")
    with contextlib.suppress(OSError):  # The cache may be read-only.
        cache.mkdir(parents=True, exist_ok=True)
        kept.write_text(json.dumps(listing))
    return listing


def download(revision: str, names: list[str]) -> Path:
    """The folder, in the hub's own cache, that then holds these files. Those that it has need no network."""
    import huggingface_hub

    repository, _, commit = revision.partition("@")
    try:
        paths = [
            huggingface_hub.hf_hub_download(repository, x, repo_type="dataset", revision=commit)
            for x in names
        ]
    except Exception as error:
        raise ValueError(
            f"cannot download {repository} ({first_line(error)}). Check the connection."
        ) from None
    return Path(paths[0].removesuffix(names[0])) if names else Path()
