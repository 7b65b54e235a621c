"""A model's weights, with layout and prefetch hints for decoding."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.formulas.dtypes import accumulation_dtype
from xtrain_jax.dispatch import routing
from xtrain_jax.models.config import ModelConfig
from xtrain_jax.models.params import MATRICES, ROUTER, Layer, Params, map_weights
from xtrain_jax.weights.prefetched import Queued

# A larger matrix fills the GPU with wide tiles, and a second copy of it would matter.
MAX_TRANSPOSED_BYTES = 16 << 20
_PRE_NORMS = "attention_norm", "mlp_norm"

_transposed = jax.jit(lambda matrices: jax.tree.map(lambda w: Queued(w.T, transposed=True), matrices))


def _is_small(w: Any) -> bool:
    return isinstance(w, jax.Array) and w.dtype == jnp.bfloat16 and w.nbytes <= MAX_TRANSPOSED_BYTES


def _with_small_matrices_transposed(params: Params, room: float) -> Params:
    def matrices(layer: Layer) -> dict[str, Any]:
        return layer.matrices | ({ROUTER: layer.experts.router} if layer.experts else {})

    small = [{name: w for name, w in matrices(layer).items() if _is_small(w)} for layer in params.layers]
    if not 0 < sum(w.nbytes for w in jax.tree.leaves(small)) <= room:
        return params
    copies = _transposed(small)
    return map_weights(lambda layer, name, w: copies[layer].get(name, w), params, (*MATRICES, ROUTER))


@functools.partial(jax.jit, static_argnums=0)
def _gains(offset: float, weights: Any) -> Any:
    """Skinny GEMMs multiply their 16-bit input by the gain of the norm before them, in that dtype."""

    def gain(path: Any, w: jax.Array) -> jax.Array:
        total = w.astype(accumulation_dtype(w.dtype)) + offset
        return total.astype(w.dtype) if path[-1].key in _PRE_NORMS else total

    return jax.tree.map_with_path(gain, weights)


def _with_offset_added(config: ModelConfig, params: Params) -> tuple[ModelConfig, Params]:
    """Otherwise every norm of every step would take a launch to add it."""
    if not config.norm_offset:
        return config, params

    def norms(part: Layer | Params) -> dict[str, Any]:
        return {name: w for name, w in vars(part).items() if name.endswith("_norm")}

    own, *others = _gains(config.norm_offset, [norms(part) for part in (params, *params.layers)])
    layers = tuple(dataclasses.replace(layer, **x) for layer, x in zip(params.layers, others, strict=True))
    return dataclasses.replace(config, norm_offset=0.0), dataclasses.replace(params, layers=layers, **own)


def for_decoding(config: ModelConfig, params: Params, room: float) -> tuple[ModelConfig, Params]:
    """The same model as skinny GEMMs read it fastest, if they will. Copies may take `room` bytes."""
    setting, target = routing.current_request()
    if setting == "xla" or target is None or not target.is_hopper:
        return config, params
    return _with_offset_added(config, _with_small_matrices_transposed(params, room))


def with_prefetch_hints(params: Params) -> Params:
    """With each plain matrix set to prefetch the next, and the last the first. For use under `jit`.

    Quantised GEMMs are bound by dequantisation, so prefetching would only slow them.
    """
    in_order = (w for layer in params.layers for w in layer.matrices.values())
    matrices = [Queued(w) if isinstance(w, jax.Array) else w for w in in_order]
    linked = (
        dataclasses.replace(w, following=after.matrix)
        if isinstance(w, Queued) and isinstance(after, Queued)
        else w
        for w, after in zip(matrices, [*matrices[1:], matrices[0]], strict=True)
    )
    return map_weights(lambda *_: next(linked), params)
