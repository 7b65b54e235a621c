"""A run's folder, which no other run may write to."""

import contextlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path

from xtrain_jax.training.loop import Record

METRICS = "metrics.jsonl"


@contextlib.contextmanager
def metrics_log(folder: Path) -> Iterator[Callable[[Record], None]]:
    """Claims `folder`, which must be new or empty, and gives a function that adds a line to its metrics.

    A run that ends before its first step gives up the claim, so the same command can be tried again.
    """
    path, is_new = folder / METRICS, not folder.exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise FileExistsError
        file = path.open("x", encoding="utf-8", buffering=1)  # "x": of two runs that race here, one wins
    except FileExistsError:
        raise ValueError(
            f"{folder} is in use, and a run never overwrites anything. Give --out a new or empty folder."
        ) from None
    except OSError as error:
        raise ValueError(f"cannot write to {folder}: {error.strerror}. Give --out another folder.") from None

    def write(record: Record) -> None:
        print(json.dumps({name: x for name, x in record._asdict().items() if x is not None}), file=file)

    try:
        with file:
            yield write
    finally:
        with contextlib.suppress(OSError):  # the folder may have been moved, or added to
            if path.stat().st_size == 0:
                path.unlink()
                if is_new:
                    folder.rmdir()
