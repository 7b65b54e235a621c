"""Imports tokamax, a peer of several suites, outside the kind of program that it expects."""

import importlib
import importlib.util
import sys
from types import ModuleType
from unittest import mock

INSTALLED = importlib.util.find_spec("tokamax") is not None


def library() -> ModuleType:
    if importlib.util.find_spec("xprof") is None:  # the viewer of its profiles, which no kernel uses
        for part in ("", ".convert", ".cli", ".cli.tools", ".cli.internal", ".profile_data"):
            sys.modules.setdefault(f"xprof{part}", mock.MagicMock(__spec__=mock.Mock()))
    importlib.import_module("absl.flags").FLAGS.mark_as_parsed()
    return importlib.import_module("tokamax")
