"""Making weights and changing their form: initialising, quantising and LoRA."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import xtrain_jax as xt
from benchmarks.every_function.models import Llama
from benchmarks.every_function.pair import CallPair, Pairs

PAIRS = Pairs()
GROUP, RANK = 64, 16


class ScaledIntegers(NamedTuple):
    """A quantised matrix in JAX's own dtypes."""

    integers: jax.Array
    scales: jax.Array

    @classmethod
    def of(cls, w: xt.QuantizedArray):
        return cls(w.integers().astype(f"int{w.bits}"), w.scales)

    def dequantize(self, dtype=jnp.float32):
        groups = self.integers.astype(jnp.float32).reshape(len(self.scales), GROUP, -1)
        return (groups * self.scales[:, None]).reshape(self.integers.shape).astype(dtype)


def _plain_quantize(w, bits=4):
    """The best of the same 24 scales for each group, each refined by least squares."""
    groups, limit = w.astype(jnp.float32).reshape(-1, GROUP, w.shape[1]), 2 ** (bits - 1)
    low, high = groups.min(1, keepdims=True), groups.max(1, keepdims=True)

    def nearest(scales):
        return jnp.clip(jnp.round(groups / scales), -limit, limit - 1)

    def candidate(reach):
        integers = nearest(-jnp.where(high > -low, high, low) / reach)
        scales = (groups * integers).sum(1, keepdims=True) / (integers**2).sum(1, keepdims=True)
        return ((groups - scales * integers) ** 2).sum(1, keepdims=True), scales

    errors, scales = jax.vmap(candidate)(
        np.float32([limit, *(limit - 1) * 2.4 ** np.linspace(0, 1, 23) ** 2])
    )
    best = jnp.take_along_axis(scales, errors.argmin(0)[None], 0)[0]
    return ScaledIntegers(nearest(best).astype(f"int{bits}").reshape(w.shape), best[:, 0])


def _map_matrices(function, params, *others):
    """`params` with `function` of each matrix. Each of `others` has a dictionary for each layer."""

    def changed(layer, *own):
        new = {name: function(w, *(x[name] for x in own)) for name, w in layer.matrices.items()}
        return dataclasses.replace(layer, **new)

    return dataclasses.replace(params, layers=tuple(map(changed, params.layers, *others)))


@PAIRS.add("matmul, int4")
def _int4_matmul(s):
    w = xt.quantize(s.matrix(2 * s.width))
    args = s.rows(), w, ScaledIntegers.of(w)
    return CallPair(lambda x, w, _: xt.matmul(x, w), lambda x, _, w: x @ w.dequantize(x.dtype), args, 1)


@PAIRS.add("quantize")
def _quantize(s):
    """Where two scales nearly tie, either may be chosen."""
    args = (s.matrix(2 * s.width),)
    return CallPair(xt.quantize, _plain_quantize, args, 0, lambda w: w.dequantize(), is_16_bit=True)


@PAIRS.add("quantize_params, int8")
def _quantize_params(s):
    """Without calibration, of which JAX has no plain form."""
    model = Llama(s)
    return CallPair(
        functools.partial(xt.quantize_params, model.config, bits=8, group_size=GROUP, head_bits=None),
        functools.partial(_map_matrices, functools.partial(_plain_quantize, bits=8)),
        (model.params,),
        0,
        functools.partial(_map_matrices, lambda w: w.dequantize()),
        is_16_bit=True,
    )


@PAIRS.add("dequantize_params")
def _dequantize_params(s):
    params = _map_matrices(xt.quantize, (model := Llama(s)).params)
    return CallPair(
        lambda params, _: xt.dequantize_params(model.config, params),
        lambda _, params: _map_matrices(lambda w: w.dequantize(s.dtype), params),
        (params, _map_matrices(ScaledIntegers.of, params)),
        0,
    )


@PAIRS.add("init_params")
def _init_params(s):
    """The two use their keys in another order, so each array's root mean square is compared."""
    model = Llama(s)

    def plain(key):
        leaves, tree = jax.tree.flatten_with_path(model.params)

        def draw(key, name, shape):
            scale = 0.02 / (2 * model.config.layers) ** 0.5 if name in ("out", "down") else 0.02
            return scale * jax.random.normal(key, shape) if len(shape) > 1 else jnp.ones(shape)

        keys = jax.random.split(key, len(leaves))
        return tree.unflatten(
            draw(k, path[-1].name, x.shape) for k, (path, x) in zip(keys, leaves, strict=True)
        )

    def sizes(params):
        return [np.sqrt(np.square(x).mean()) for x in jax.tree.leaves(params)]

    ours = functools.partial(xt.init_params, model.config)
    return CallPair(ours, plain, (jax.random.key(0),), 0, sizes, is_16_bit=True)


@PAIRS.add("init_adapters")
def _init_adapters(s):
    def factors(key, k, n):
        a = jax.random.uniform(key, (k, RANK), minval=-(k**-0.5), maxval=k**-0.5)
        return xt.Factors(a, jnp.zeros((RANK, n)), 2.0)

    def plain(params, key):
        keys = iter(jax.random.split(key, sum(len(x.matrices) for x in params.layers)))
        return [
            {name: factors(next(keys), *w.shape) for name, w in x.matrices.items()} for x in params.layers
        ]

    return CallPair(xt.init_adapters, plain, (Llama(s).params, jax.random.key(0)), 0)


@dataclasses.dataclass(frozen=True)
class LowRank:
    """A matrix with its LoRA factors, as far as the plain Llama uses one."""

    base: Any
    factors: xt.Factors

    def astype(self, _):
        return self

    def __rmatmul__(self, x):
        a, b = (w.astype(x.dtype) for w in (self.factors.a, self.factors.b))
        return x @ self.base + self.factors.scale * (x @ a) @ b

    def merged(self):
        return (self.base + self.factors.scale * self.factors.a @ self.factors.b).astype(self.base.dtype)


def _adapters(s, params):
    def factors(k, n):
        return xt.Factors(s.wide(k, RANK), s.wide(RANK, n), k**-0.5)

    return tuple({name: factors(*w.shape) for name, w in x.matrices.items()} for x in params.layers)


@PAIRS.add("add_adapters")
def _add_adapters(s):
    def ours(adapters, params, tokens):
        return xt.hidden_states(model.config, xt.add_adapters(params, adapters), tokens)

    def plain(adapters, params, tokens):
        return model.hidden_states(_map_matrices(LowRank, params, adapters), tokens)

    model = Llama(s)
    return CallPair(ours, plain, (_adapters(s, model.params), model.params, model.tokens), 1)


@PAIRS.add("merge_adapters")
def _merge_adapters(s):
    def plain(params, adapters):
        return _map_matrices(lambda *parts: LowRank(*parts).merged(), params, adapters)

    params = Llama(s).params
    return CallPair(xt.merge_adapters, plain, (params, _adapters(s, params)), 0)
