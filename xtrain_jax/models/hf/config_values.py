"""Typed values from a config.json, with messages that name the key."""

import json
from typing import Any

type ConfigJson = dict[str, Any]

_KINDS = {int: "a whole number above 0", float: "a number above 0", bool: "true or false", dict: "an object"}
_REQUIRED = object()


def get(settings: ConfigJson, name: str, kind: type, default: Any = _REQUIRED) -> Any:
    value = settings.get(name)
    if value is None and default is not _REQUIRED:
        return default
    if kind is float and type(value) is int:
        value = float(value)
    if type(value) is not kind or (kind in (int, float) and not value > 0):  # pyright: ignore
        got = json.dumps(value) if name in settings else "nothing"
        raise ValueError(f"{name} must be {_KINDS[kind]}; got {got}. Fix the file, or download it again.")
    return value


def unsupported(name: str, value: Any, supported: str) -> ValueError:
    return ValueError(
        f"{name} is {json.dumps(value):.80}, which is not supported. Use a model with {supported}."
    )
