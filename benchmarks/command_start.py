"""How long the commands take by the wall clock, with their cache "cold" and then "warm"."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import xtrain_jax as xt
from xtrain_jax.models.params import Params
from xtrain_jax.models.tokenizer import byte_tokenizer

PROMPT = "Why is the sky blue by day, and red at the end of it?"
CACHES = "cold", "warm"


def _seconds(folder: str, *arguments: str) -> float:
    """Until the command's last line, which leaves out only Python's exit. Its cache is in `folder`."""
    environment = {name: x for name, x in os.environ.items() if "COMPILATION_CACHE" not in name}
    start = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-u", "-m", "xtrain_jax.cli", *arguments],
        env=environment | {"XDG_CACHE_HOME": folder},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        lines = [(line, time.perf_counter()) for line in process.stdout or ()]
    if process.returncode:
        raise RuntimeError(f"xtrain {arguments[0]} failed:\n{''.join(line for line, _ in lines)}")
    return lines[-1][1] - start


def train(*options: str) -> dict[str, float]:
    """A whole run on the built-in text."""
    with tempfile.TemporaryDirectory() as folder:
        return {cache: _seconds(folder, "train", *options, f"--out={folder}/{cache}") for cache in CACHES}


def first_token(config: xt.ModelConfig, weights: Callable[[xt.ModelConfig], Params]) -> dict[str, float]:
    """With random weights, whose files are in the system's cache."""
    with tempfile.TemporaryDirectory() as folder:
        xt.save_pretrained(model := f"{folder}/model", config, weights(config), byte_tokenizer())
        return {cache: _seconds(folder, "generate", model, PROMPT, "--max-tokens=1") for cache in CACHES}
