"""Where a model's files are: in a folder, in the folder of a training run, or on the Hugging Face hub."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

type Source = str | os.PathLike[str]

RUN_EXPORT = "model"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def first_line(error: BaseException) -> str:
    """Another library's message, cut down to fit inside one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")


def is_run(folder: Source) -> bool:
    return not Path(folder, "config.json").exists() and Path(folder, RUN_EXPORT).is_dir()


def locate(source: Source, names: Sequence[str]) -> Path:
    """The folder of `source`. For a name on the hub, those of `names` that exist are downloaded first."""
    path = Path(source).expanduser()
    if path.is_dir():
        return path / RUN_EXPORT if is_run(path) else path
    if path.exists():
        raise NotADirectoryError(f"{source} is a file. Name the folder that holds the model's files.")
    if not isinstance(source, str) or not _HUB_NAME.fullmatch(source):
        raise FileNotFoundError(f"There is no folder {source}. Name a folder, or OWNER/NAME on the hub.")
    return _download(source, names)


def _download(name: str, names: Sequence[str]) -> Path:
    import huggingface_hub
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        """Shows only on a terminal, and only while there is something to wait for."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | dict(delay=1, leave=False, disable=None))

    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=list(names), tqdm_class=Bar))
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
