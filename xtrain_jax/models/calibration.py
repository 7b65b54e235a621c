"""Quantising a model a layer at a time, as it reads some text.

Each layer reads two residual streams, as halves of one batch: the exact model's, and that of the model as
quantised so far. A matrix is rounded as it meets its inputs, and aims to give the exact model's output from
the quantised model's input. So it makes up for some of the error of those before it.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Integer

from xtrain_jax.models.config import Mixer, ModelConfig
from xtrain_jax.models.gptq import quantize_for_inputs
from xtrain_jax.models.layer import run_layer
from xtrain_jax.models.params import Layer, Params
from xtrain_jax.models.quantization import quantize_each
from xtrain_jax.models.transformer import Documents, input_embeddings
from xtrain_jax.models.weights import CalibrationObserver
from xtrain_jax.ops.matmul import matmul
from xtrain_jax.weights.protocol import Matrix, dense

_einsum = functools.partial(jnp.einsum, precision="highest")


def _halves(x: jax.Array) -> jax.Array:
    """`[2, tokens, size]` in float32: the exact model's rows, and then the quantised model's."""
    return x.reshape(2, -1, x.shape[-1]).astype(jnp.float32)


def _round_and_multiply(result: Any, streams: Any, x: jax.Array, w: jax.Array) -> jax.Array:
    """Quantises `w` into the refs of `result`. Multiplies the halves of `x` by `w` and by that.

    A matrix that adds straight to the streams has them in the ref `streams`, and aims to close their gap.
    """
    inputs, (exact, own) = x.reshape(2, -1, x.shape[-1]), _halves(x)
    wanted, weighted, pull = matmul(inputs[0], w), own, 0
    if streams is not None:
        before = streams[...]
        # The next norm divides by a token's size, which for a few tokens is thousands of times the usual.
        sizes = jnp.square(before[0] + wanted.astype(jnp.float32)).mean(1, keepdims=True)
        weighted = own / jnp.maximum(sizes, 1e-9 * sizes.mean())
        pull = _einsum("tk,tn->kn", weighted, before[0] - before[1])
    pull += _einsum("tk,tj,jn->kn", weighted, exact - own, w.astype(jnp.float32))
    gram = _einsum("tk,tj->kj", weighted, own)
    rounded = quantize_for_inputs(
        w, gram, pull, tokens=len(own), bits=result.bits, group_size=result.group_size
    )
    result.codes[...], result.scales[...] = rounded.codes, rounded.scales
    y = jnp.stack([wanted, matmul(inputs[1], rounded.dequantize(w.dtype))])
    if streams is not None:
        streams[...] += _halves(y)
    return y.reshape(*x.shape[:-1], y.shape[-1])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Intercepted(Matrix):
    """A matrix whose products are `multiply(x, base)`."""

    base: Float[Array, "k n"]
    multiply: Callable[[jax.Array, jax.Array], jax.Array] = jax.tree.static()

    def applied_to(self, x: jax.Array, matmul: Callable[..., jax.Array]) -> jax.Array:
        return self.multiply(x, self.base)


@functools.partial(jax.jit, static_argnames=("config", "mixer", "bits", "group_size"))
def quantize_layer(
    config: ModelConfig,
    mixer: Mixer,
    layer: Layer,
    x: Float[Array, "2*rows seq width"],
    *,
    bits: int,
    group_size: int | None,
) -> tuple[Layer, jax.Array]:
    """The layer quantised, and both streams after it."""
    options: Any = dict(bits=bits, group_size=group_size)
    streams = jax.new_ref(_halves(x))
    adds = {"out": layer.attention_post_norm is None}
    adds["down"] = adds["out"] and layer.mlp_post_norm is None and layer.experts is None

    matrices, results = {}, {}
    for name, w in layer.matrices.items():
        like = jax.eval_shape(functools.partial(quantize_each, **options), w)
        results[name] = jax.tree.map(lambda x: jax.new_ref(jnp.zeros(x.shape, x.dtype)), like)
        multiply = functools.partial(_round_and_multiply, results[name], streams if adds.get(name) else None)
        matrices[name] = _Intercepted(dense(w, x.dtype), multiply)
    reading = dataclasses.replace(layer, **matrices)
    gram = jax.new_ref(jnp.zeros((config.width, config.width), jnp.float32))
    if experts := layer.experts:
        router = CalibrationObserver(experts.router, gram)  # pyright: ignore[reportArgumentType]
        reading = dataclasses.replace(reading, experts=dataclasses.replace(experts, router=router))
    (x, _), _, _ = run_layer(config, mixer, False, reading, (x, None), Documents(None), None)
    if experts:  # Their gate and up read what the router reads. An expert's inputs to its down are too few.
        tokens = x[..., 0].size // 2
        gate, up = (
            quantize_for_inputs(w, gram[...], tokens=tokens, **options) for w in (experts.gate, experts.up)
        )
        experts = dataclasses.replace(experts, gate=gate, up=up, down=quantize_each(experts.down, **options))
    return dataclasses.replace(layer, **jax.tree.map(jax.freeze, results), experts=experts), x


def calibrated_layers(
    config: ModelConfig,
    params: Params,
    tokens: Integer[Array, "rows seq"],
    formats: Sequence[Mapping[str, Any]],
) -> tuple[Layer, ...]:
    """Those of `params`, which are plain arrays. Each one's format is the options of `quantize_layer`."""
    x, layers = jnp.tile(input_embeddings(config, params, tokens, Documents(None)), (2, 1, 1)), []
    for mixer, layer, options in zip(config.layer_mixers, params.layers, formats, strict=True):
        layer, x = quantize_layer(config, mixer, layer, x, **options)
        layers.append(layer)
    return tuple(layers)
