"""How long `xtrain generate` takes from its start to its first token, with a model of random weights."""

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


def _run(folder: str) -> float:
    """Seconds until the report on standard error, which follows the one token at once."""
    command = [
        sys.executable,
        "-m",
        "xtrain_jax.cli",
        "generate",
        f"{folder}/model",
        PROMPT,
        "--max-tokens=1",
    ]
    environment = os.environ | {
        "JAX_COMPILATION_CACHE_DIR": f"{folder}/cache",
        "JAX_ENABLE_COMPILATION_CACHE": "true",
    }
    start, lines = time.perf_counter(), []
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as process:
        for line in process.stderr or ():
            if line.startswith("1 token in"):
                return time.perf_counter() - start
            lines.append(line)
    raise RuntimeError(f"xtrain generate gave no token:\n{''.join(lines)}")


def seconds(config: xt.ModelConfig, weights: Callable[[xt.ModelConfig], Params]) -> dict[str, float]:
    """With JAX's compilation cache "cold", and then "warm". The weights' files are in the system's cache."""
    with tempfile.TemporaryDirectory() as folder:
        xt.save_pretrained(f"{folder}/model", config, weights(config), byte_tokenizer())
        return {cache: _run(folder) for cache in ("cold", "warm")}
