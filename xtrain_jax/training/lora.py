"""LoRA: a low-rank change to each matrix of each layer, trained while the model itself stays frozen.

Experts and their routers get no adapters.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from xtrain_jax.models.params import MATRICES, STACKS, Params, map_weights
from xtrain_jax.models.quantization import GROUP_SIZES
from xtrain_jax.models.weights import Adapted
from xtrain_jax.ops import repeatable
from xtrain_jax.weights.quantized import quantize


class Factors(NamedTuple):
    a: Float[Array, "k rank"]
    b: Float[Array, "rank n"]


type Adapters = tuple[dict[str, Factors], ...]


def quantized(base: Params, bits: int) -> Params:
    """`base` with its matrices quantised, to the same bits each time, since a resumed run does it again.

    That rules out `quantize_params`, which runs the model to choose its rounding.
    """

    @functools.cache
    def program(shape: tuple[int, ...], dtype: Any) -> jax.stages.Compiled:
        like = jax.ShapeDtypeStruct(shape, dtype)
        matrix = functools.partial(quantize, bits=bits, group_size=GROUP_SIZES[bits])
        return repeatable.compile_for(matrix if like.ndim == 2 else functools.partial(lax.map, matrix), like)

    return map_weights(lambda layer, name, w: program(w.shape, w.dtype)(w), base, MATRICES + STACKS)


def init_adapters(base: Params, rank: int, key: PRNGKeyArray) -> Adapters:
    """`a` is uniform within `±1 / sqrt(k)` and `b` is zero, so the model starts as `base`."""
    keys = iter(jax.random.split(key, len(MATRICES) * len(base.layers)))

    def factors(k: int, n: int) -> Factors:
        a = jax.random.uniform(next(keys), (k, rank), jnp.float32, -(k**-0.5), k**-0.5)
        return Factors(a, jnp.zeros((rank, n), jnp.float32))

    return tuple({name: factors(*w.shape) for name, w in layer.matrices.items()} for layer in base.layers)


def adapted(base: Params, adapters: Adapters, alpha: float) -> Params:
    """The model with each matrix as `base + alpha / rank · a @ b`, still in its parts."""

    def one(layer: int, name: str, w: Any) -> Adapted:
        a, b = adapters[layer][name]
        return Adapted(w, a, b, alpha / len(b))

    return map_weights(one, base)
