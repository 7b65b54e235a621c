"""Digests that are the same in every process: of static values, and of our own source."""

import contextlib
import dataclasses
import enum
import functools
import hashlib
import sys
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend import core

_OURS = ("pallas_kernels", "xtrain_jax")
_VERSIONED = (*_OURS, "builtins", "jax", "jaxlib", "ml_dtypes", "numpy")  # A key names their code.
_PLAIN = (types.NoneType, bool, int, float, str, bytes, range, np.generic)
_ROOT = Path(__file__).parents[2]


class NoDigestError(Exception):
    """Something holds code or state that may differ in another process, under the same name."""


def _name(definition: Any) -> str:
    name = f"{definition.__module__}.{definition.__qualname__}"
    if name.partition(".")[0] not in _VERSIONED or "<" in name:  # as in <locals>
        raise NoDigestError(name)
    return name


def _parts(x: Any) -> tuple[str, list[Any]]:
    """What `x` is apart from the values that it holds, and those."""
    match x:
        case enum.Enum():
            return x.name, []
        case _ if isinstance(x, _PLAIN) or (isinstance(x, np.dtype) and x.kind != "O"):
            return repr(x), []
        case type():
            return _name(x), []
        case types.FunctionType() if getattr(sys.modules.get(x.__module__), x.__qualname__, None) is x:
            return _name(x), []
        case core.Primitive() if getattr(jax.lax, f"{x.name}_p", None) is x:
            return x.name, []
        case tuple() | list():
            return "", [*x]
        case frozenset():
            return repr(sorted(map(digest, x))), []
        case Mapping():
            return "", [*x.items()]
        case jax.tree_util.PyTreeDef():
            return "", [x.node_data(), *x.children()]
        case jax.ShapeDtypeStruct() if x.sharding is None:
            return "", [x.shape, x.dtype, x.weak_type]
        case _ if dataclasses.is_dataclass(x):
            return "", [getattr(x, field.name) for field in dataclasses.fields(x)]
    raise NoDigestError(type(x).__qualname__)


def digest(value: Any) -> str:
    """Of plain values, containers, dataclasses, pytree structures and `lax`'s primitives.

    Classes and functions count by name, so only ours and JAX's are taken, and no closure.

    Raises:
      NoDigestError: for anything else.
    """
    seen: dict[int, tuple[Any, str]] = {}  # An expression shares its inputs. Held, an object keeps its id.

    def visit(x: Any) -> str:
        if id(x) not in seen:
            own, held = _parts(x)
            text = repr([_name(type(x)), own, *map(visit, held)])
            seen[id(x)] = x, hashlib.sha256(text.encode()).hexdigest()
        return seen[id(x)][1]

    try:
        return visit(value)
    except RecursionError:
        raise NoDigestError("a value that is nested too deeply") from None


def _change_times() -> dict[Path, int]:
    """They are compared only with themselves, as a file server has a clock of its own."""
    with contextlib.suppress(OSError):
        return {x: x.stat().st_ctime_ns for package in _OURS for x in (_ROOT / package).rglob("[!.]*.py")}
    return {}


_AT_IMPORT = _change_times()


@functools.cache
def _source() -> str:
    return digest([hashlib.sha256(path.read_bytes()).digest() for path in sorted(_AT_IMPORT)])


def source_digest() -> str:
    """Of both packages, so that no change can be forgotten.

    Raises:
      NoDigestError: if a file has changed since the import, and so may not be the code that runs.
    """
    with contextlib.suppress(OSError):
        found = _source()
        if _AT_IMPORT and all(path.stat().st_ctime_ns == time for path, time in _AT_IMPORT.items()):
            return found
    raise NoDigestError("the source")
