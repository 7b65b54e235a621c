"""A model's weights, arranged for steps of a few tokens."""

import dataclasses
from collections.abc import Iterable

import jax
import jax.numpy as jnp

from pallas_kernels.gemm.skinny.heuristics import MAX_ROWS
from xtrain_jax.dispatch import routing
from xtrain_jax.models.params import Params
from xtrain_jax.weights.prefetched import Queued
from xtrain_jax.weights.protocol import Weight

# A larger matrix fills the card with wide tiles, and a second copy of it would matter.
MAX_TRANSPOSED_BYTES = 16 << 20


def _matrices(params: Params) -> list[Weight]:
    """In the order in which a step reads them."""
    return [w for layer in params.layers for w in layer.matrices.values()]


def _with_matrices(params: Params, matrices: Iterable[Weight]) -> Params:
    each = iter(matrices)
    layers = (
        dataclasses.replace(old, **{name: next(each) for name in old.matrices}) for old in params.layers
    )
    return dataclasses.replace(params, layers=tuple(layers))


@jax.jit
def _transposed(matrices: dict[int, jax.Array]) -> dict[int, Queued]:
    return {i: Queued(w.T, transposed=True) for i, w in matrices.items()}


def with_small_ones_transposed(params: Params, rows: int) -> Params:
    """With transposed copies of the small matrices, where skinny GEMMs will read them."""
    (setting, target), matrices = routing.current_request(), dict(enumerate(_matrices(params)))
    if setting == "xla" or target is None or not target.is_hopper or rows > MAX_ROWS:
        return params
    plain = {i: w for i, w in matrices.items() if isinstance(w, jax.Array) and w.dtype == jnp.bfloat16}
    small = {i: w for i, w in plain.items() if w.nbytes <= MAX_TRANSPOSED_BYTES}
    return _with_matrices(params, (matrices | _transposed(small)).values()) if small else params


def with_prefetch_hints(params: Params) -> Params:
    """With each plain matrix set to prefetch the next, and the last the first. For use under `jit`.

    Quantised ones are bound by their unpacking, and would only lose by it.
    """
    matrices = [Queued(w) if isinstance(w, jax.Array) else w for w in _matrices(params)]
    linked = (
        dataclasses.replace(w, following=after.matrix)
        if isinstance(w, Queued) and isinstance(after, Queued)
        else w
        for w, after in zip(matrices, [*matrices[1:], matrices[0]], strict=True)
    )
    return _with_matrices(params, linked)
