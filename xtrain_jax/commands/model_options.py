"""The options that choose a model and how it runs, which `xtrain generate` and `xtrain eval` share."""

import contextlib
from collections.abc import Iterator
from typing import Annotated

import jax.numpy as jnp
from typer import Argument, Option

from xtrain_jax.caching.api import cache_programs
from xtrain_jax.commands.output import one_line_errors
from xtrain_jax.dispatch import routing
from xtrain_jax.generation.quantizing import quantize_params
from xtrain_jax.models.config import ModelConfig
from xtrain_jax.models.hf.files import Source
from xtrain_jax.models.hf.pretrained import load_pretrained
from xtrain_jax.models.params import Params, compute_dtype
from xtrain_jax.training import memory

DTYPES = ("bfloat16", "float16", "float32")

ModelName = Annotated[
    str, Argument(help="OWNER/NAME[@REVISION] on the hub, or the folder of a model or a run.")
]
Bits = Annotated[int | None, Option(help="Quantise the weights to 4 or 8 bits.")]
Dtype = Annotated[str | None, Option(help=f"{', '.join(DTYPES)}.  [default: bfloat16, or on a CPU float32]")]
Implementation = Annotated[str, Option(help="How ops run: auto, pallas, xla or interpret.")]


@contextlib.contextmanager
def running(
    model: str, bits: int | None, dtype: str | None, implementation: str, *, length_option: str
) -> Iterator[None]:
    """Around a whole command. It checks the options, and gives any error one line."""
    advice = f"Stop other programs on it, lower {length_option}, or use a smaller or a quantised model."
    out_of_memory = memory.running_out(f"The device ran out of memory for {model}", advice)
    with one_line_errors(), out_of_memory, routing.implementation(implementation):  # pyright: ignore[reportArgumentType]
        if bits not in (None, 4, 8):
            raise ValueError(f"--bits must be 4 or 8; got {bits}.")
        if dtype not in (None, *DTYPES):
            raise ValueError(f"--dtype must be one of {', '.join(DTYPES)}; got {dtype}.")
        with cache_programs():
            yield


def load_model(source: Source, bits: int | None, dtype: str | None) -> tuple[ModelConfig, Params]:
    config, params = load_pretrained(source, dtype=jnp.dtype(dtype or compute_dtype()))
    return config, params if bits is None else quantize_params(config, params, bits=bits)
