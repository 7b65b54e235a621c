"""How commands print errors and a model's text."""

import contextlib
import unicodedata
from collections.abc import Iterator

import typer

from xtrain_jax.training.display import print_to_stderr


@contextlib.contextmanager
def one_line_errors() -> Iterator[None]:
    try:
        yield
    except (ValueError, FloatingPointError, OSError, MemoryError) as error:
        print_to_stderr(f"Error: {str(error) or type(error).__name__}")
        raise typer.Exit(1) from None


def printable(text: str) -> str:
    """`text` without the control characters that a terminal would obey."""
    return "".join("\ufffd" if unicodedata.category(c) == "Cc" and c not in "\n\t" else c for c in text)
