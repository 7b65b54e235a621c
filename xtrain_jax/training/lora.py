"""LoRA: a low-rank change to each matrix of each layer, trained while the model itself stays frozen.

Experts and their routers get no adapters.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from xtrain_jax.models.params import MATRICES, Params
from xtrain_jax.models.quantization import GROUP_SIZES
from xtrain_jax.models.weights import Adapted
from xtrain_jax.ops import repeatable
from xtrain_jax.weights.quantized import QuantizedArray, quantize


class Factors(NamedTuple):
    a: Float[Array, "k rank"]
    b: Float[Array, "rank n"]


type Adapters = tuple[dict[str, Factors], ...]


def quantized(base: Params, bits: int) -> Params:
    """`base` with its matrices quantised, to the same bits each time, since a resumed run does it again.

    That rules out `quantize_params`, which runs the model to choose its rounding.
    """

    @functools.cache
    def program(like: jax.ShapeDtypeStruct) -> jax.stages.Compiled:
        matrix = functools.partial(quantize, bits=bits, group_size=GROUP_SIZES[bits])
        return repeatable.compile_for(matrix if like.ndim == 2 else functools.partial(lax.map, matrix), like)

    def one(w: Any) -> QuantizedArray:
        return program(jax.ShapeDtypeStruct(w.shape, w.dtype))(w)

    layers = (
        dataclasses.replace(
            layer,
            experts=layer.experts and layer.experts.map_stacks(one),
            **{name: one(w) for name, w in layer.matrices.items()},
        )
        for layer in base.layers
    )
    return dataclasses.replace(base, layers=tuple(layers))


def init_adapters(base: Params, rank: int, key: PRNGKeyArray) -> Adapters:
    """`a` is uniform within `±1 / sqrt(k)` and `b` is zero, so the model starts as `base`."""
    keys = iter(jax.random.split(key, len(MATRICES) * len(base.layers)))

    def factors(k: int, n: int) -> Factors:
        a = jax.random.uniform(next(keys), (k, rank), jnp.float32, -(k**-0.5), k**-0.5)
        return Factors(a, jnp.zeros((rank, n), jnp.float32))

    return tuple({name: factors(*w.shape) for name, w in layer.matrices.items()} for layer in base.layers)


def adapted(base: Params, adapters: Adapters, alpha: float) -> Params:
    """The model with each matrix as `base + alpha / rank · a @ b`, still in its parts."""
    layers = (
        dataclasses.replace(
            layer,
            **{name: Adapted(getattr(layer, name), a, b, alpha / len(b)) for name, (a, b) in own.items()},
        )
        for layer, own in zip(base.layers, adapters, strict=True)
    )
    return dataclasses.replace(base, layers=tuple(layers))
