"""Two models that differ in every file, and the folders that a kill leaves while one replaces the other."""

import contextlib
import dataclasses
import errno
import io
import os
import shutil
from unittest import mock

import numpy as np

import xtrain_jax as xt
from tests.support.textbook import random_params
from xtrain_jax.models.tokenizer import byte_tokenizer

_SIZES = dict(vocab_size=256, width=4, layers=1, heads=1, kv_heads=1, head_dim=4, mlp_width=4)
_OPERATIONS = ("mkdir", "rmdir", "unlink", "rename", "replace", "link", "symlink", "chmod", "fsync")


def _model(seed, template, files):
    config = xt.ModelConfig(**_SIZES, rope_theta=10.0**seed, stop_tokens=(seed,))
    tokenizer = dataclasses.replace(byte_tokenizer(), chat_template=template, source_files=files)
    tokenizer.backend.add_tokens([f"<{seed}>"])
    return config, random_params(config, seed=seed, dtype=np.float32), tokenizer


# The shapes are equal, so a mixture would load.
OLD = _model(
    1, "old", {"special_tokens_map.json": {"eos_token": "a"}, "additional_chat_templates/a.jinja": b"a"}
)
NEW = _model(2, None, {"tokenizer_config.json": {"padding_side": "left"}})
TWO_SHARDS = 4096


@contextlib.contextmanager
def intercepted(before=lambda: None, after=lambda: None):
    """Calls `before` and `after` around each file-system operation, but for those that they make."""
    busy = False

    def wrapped(operation):
        def call(*args, **options):
            nonlocal busy
            if busy:
                return operation(*args, **options)
            busy = True
            try:
                before()
                result = operation(*args, **options)
                after()
                return result
            finally:
                busy = False

        return call

    with contextlib.ExitStack() as stack:
        for module, name in [(io, "open"), *((os, name) for name in _OPERATIONS)]:
            stack.enter_context(mock.patch.object(module, name, wrapped(getattr(module, name))))
        yield


def without_links():
    refuse = mock.Mock(side_effect=OSError(errno.EOPNOTSUPP, "Operation not supported"))
    return mock.patch.multiple(os, link=refuse, symlink=refuse)


def tree(folder):
    """Every path under a folder, with its link's target or its bytes."""
    return {
        path.relative_to(folder).as_posix(): (
            path.readlink() if path.is_symlink() else path.is_file() and path.read_bytes()
        )
        for path in folder.rglob("*")
    }


def killed(folder, save):
    """A copy of `folder` as it is after each operation of `save()` that changes it."""
    copies, states = [], []

    def copy():
        if (state := tree(folder)) not in states:
            states.append(state)
            copies.append(shutil.copytree(folder, folder.with_name(f"{folder.name}.{len(copies)}"), True))

    with intercepted(after=copy):
        save()
    return copies
