"""Where a model's files are: in a folder, in the folder of a training run, or on the Hugging Face hub."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

type Source = str | os.PathLike[str]

RUN_EXPORT, RUN_MANIFEST = "model", "run.json"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@\w[\w./+-]*)?")


def first_line(error: BaseException) -> str:
    """Another library's message, cut down to fit inside one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")


def is_run(folder: Source) -> bool:
    folder = Path(folder).expanduser()
    return not (folder / "config.json").exists() and (folder / RUN_EXPORT).is_dir()


def locate(source: Source, names: Sequence[str]) -> Path:
    """The folder of `source`. For a name on the hub, those of `names` that exist are downloaded first."""
    path = Path(source).expanduser()
    if is_run(path):
        return path / RUN_EXPORT
    if (path / RUN_MANIFEST).is_file() and not any(
        (path / name).exists() for name in ("config.json", *names)
    ):
        raise FileNotFoundError(
            f"{source} holds a run that has not exported its model. Repeat its command to finish it, "
            "or with its last checkpoint's step as --steps to export that."
        )
    if path.is_dir():
        return path
    if path.exists():
        raise NotADirectoryError(f"{source} is a file. Name the folder that holds the model's files.")
    if not isinstance(source, str) or not _HUB_NAME.fullmatch(source):
        raise FileNotFoundError(
            f"There is no folder {source}. Name a folder, or OWNER/NAME or OWNER/NAME@REVISION on the hub."
        )
    return _download(source, names)


def pinned(source: Source) -> str:
    """`OWNER/NAME@COMMIT` for a name on the hub, offline from the hub's cache. A folder is unchanged."""
    if Path(source).expanduser().exists():
        return os.fspath(source)
    commit = locate(source, ()).name  # The cache names a snapshot's folder after its commit.
    return f"{os.fspath(source).partition('@')[0]}@{commit}"


def _download(name: str, names: Sequence[str]) -> Path:
    import huggingface_hub
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        """Shows only on a terminal, and only while there is something to wait for."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | dict(delay=1, leave=False, disable=None))

    patterns = ["config.json", *names]  # If none matched, the library would print a warning beside our error.
    repository, _, revision = name.partition("@")
    try:
        return Path(
            huggingface_hub.snapshot_download(
                repository, revision=revision or None, allow_patterns=patterns, tqdm_class=Bar
            )
        )
    except Exception as error:  # Its HTTP client's errors share no narrower base with its own.
        raise OSError(
            f"There is no folder {name}, and the Hugging Face hub did not give that model "
            f"({first_line(error)}). Check the name and the connection; a gated model needs `hf auth login`."
        ) from error


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    """The object in a JSON file. A missing file is refused, or if `optional` reads as empty."""
    if not path.is_file():
        if optional:
            return {}
        raise FileNotFoundError(f"{path} is missing. Name a model in the Hugging Face format.")
    try:
        contents = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON ({error}). Mend it, or download it again.") from None
    if not isinstance(contents, dict):
        raise ValueError(f"{path} must hold a JSON object; got {contents!r:.40}. Download it again.")
    return contents


def write_json(path: Path, contents: dict[str, Any]) -> None:
    path.write_text(json.dumps(contents, indent=2) + "\n", encoding="utf-8")
