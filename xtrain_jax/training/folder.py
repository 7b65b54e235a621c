"""A run's folder, which no other run may write to."""

import contextlib
import fcntl
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from xtrain_jax.models.hf.files import RUN_EXPORT, RUN_MANIFEST
from xtrain_jax.training import checkpoints

MANIFEST, METRICS, CHECKPOINTS, MODEL = RUN_MANIFEST, "metrics.jsonl", "checkpoints", RUN_EXPORT
_NEW_MANIFEST = "run.json.partial"
_ELSEWHERE = "give --out a new or empty folder"


def last_saved_step(folder: Path) -> int:
    return max(checkpoints.saved_steps(folder / CHECKPOINTS), default=0)


def _read_manifest(folder: Path) -> dict[str, Any] | None:
    """None if no run has begun here. Anything that a run did not write is refused."""
    with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["written_by"] == "xtrain-jax":
            return manifest
    for path in sorted(folder.iterdir()):
        if path.name != _NEW_MANIFEST and (path.name != METRICS or path.stat().st_size):
            raise ValueError(
                f"{folder} holds {path.name} and is no run's folder. Nothing is overwritten: {_ELSEWHERE}."
            )
    return None


def _check_same_run(folder: Path, manifest: dict[str, Any], identity: Mapping[str, Any]) -> None:
    """What the manifest lacks is not compared, so that a later version may record more."""
    checkpoints.check_format(manifest["format"], folder / MANIFEST)
    differences = [
        f"{name} was {json.dumps(was)} and is now {json.dumps(identity.get(name))}"
        for name, was in manifest["identity"].items()
        if was != identity.get(name)
    ]
    if differences:
        shown = [*differences[:3], *[f"and {len(differences) - 3} more"] * (len(differences) > 3)]
        raise ValueError(
            f"{folder} holds another run: {'; '.join(shown)}. "
            f"Repeat its command to resume it, or {_ELSEWHERE}."
        )


def _write_manifest(folder: Path, identity: Mapping[str, Any]) -> None:
    manifest = {"written_by": "xtrain-jax", "format": checkpoints.FORMAT, "identity": identity}
    with (folder / _NEW_MANIFEST).open("w", encoding="utf-8") as file:
        print(json.dumps(manifest, indent=2), file=file, flush=True)
        os.fsync(file.fileno())
    (folder / _NEW_MANIFEST).replace(folder / MANIFEST)


def _lock(folder: Path) -> BinaryIO:
    """The metrics file, locked. The lock goes when the process does, however it ends."""
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / METRICS).exists():
        _read_manifest(folder)
    file = (folder / METRICS).open("a+b", buffering=0)
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise ValueError(f"another process is training in {folder}. Stop it, or {_ELSEWHERE}.") from None
    return file


def _has_begun(folder: Path) -> bool:
    return bool((folder / METRICS).stat().st_size or last_saved_step(folder))


def rewind(metrics: BinaryIO, step: int) -> None:
    """Drops the lines after `step`'s, which are about to be written again."""
    end = 0
    with open(metrics.name, "rb") as lines, contextlib.suppress(ValueError):  # The last may be cut short.
        for line in lines:
            if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                break
            end += len(line)
    metrics.truncate(end)


@contextlib.contextmanager
def claim(folder: Path, identity: Mapping[str, Any]) -> Iterator[BinaryIO]:
    """Holds `folder`, which is new, empty or this very run's, and gives its metrics file to append to.

    A run that ends before its first step gives up the claim, so that a changed command can be tried.
    """
    checkpoints.check_path(folder)
    identity, is_new = json.loads(json.dumps(dict(identity))), not folder.exists()
    with contextlib.ExitStack() as stack:
        try:
            metrics = stack.enter_context(_lock(folder))
            if (manifest := _read_manifest(folder)) and _has_begun(folder):
                _check_same_run(folder, manifest, identity)
            else:
                stack.callback(_give_up_if_unused, folder, is_new)
                _write_manifest(folder, identity)
        except OSError as error:
            cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
            raise ValueError(f"cannot write to {folder}: {cause}. Give --out another folder.") from None
        yield metrics


def _give_up_if_unused(folder: Path, is_new: bool) -> None:
    with contextlib.suppress(OSError):  # The folder may have been moved, or added to.
        if not _has_begun(folder):
            for name in (_NEW_MANIFEST, MANIFEST, METRICS):
                (folder / name).unlink(missing_ok=True)
            if is_new:
                folder.rmdir()
