"""RMSNorm and, when `centred`, LayerNorm, of the rows of a 2-D array.

A team of warpgroups holds a row in registers, so it is read once. The backward pass recomputes the row's
moments from the same read, and sums the weights' gradients as it goes. A row too wide for that is read
twice: a first kernel measures each segment of it, and the same body then runs on the merged statistics.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels import blocks
from pallas_kernels.blocks import Ref
from pallas_kernels.walk import Block, Walk, accumulator, plan, vector_length

type Mean = Callable[[str, jax.Array], jax.Array]


def deviation(x: jax.Array, mean: Mean, centred: bool) -> jax.Array:
    return x - mean("centre", x) if centred else x


def inverse_scale(deviation: jax.Array, mean: Mean, eps: float) -> jax.Array:
    return lax.rsqrt(mean("variance", deviation * deviation) + eps)


def affine(x: jax.Array, weight: jax.Array, bias: jax.Array | None = None) -> jax.Array:
    return x * weight if bias is None else x * weight + bias


def _slopes(deviation: jax.Array, scaled: jax.Array, mean: Mean, centred: bool) -> tuple[Any, jax.Array]:
    """How much of the `scaled` cotangent lies along the two directions that a norm removes."""
    return mean("drift", scaled) if centred else 0.0, mean("stretch", scaled * deviation)


class _Rows(NamedTuple):
    """The inputs of either pass, as arrays or as refs. `known` holds the means of rows too wide to hold."""

    x: Any
    weight: Any
    bias: Any = None
    residual: Any = None
    cotangent: Any = None
    passed: Any = None
    known: Any = None


def _input(block: Block, refs: _Rows) -> jax.Array:
    x = block.load(refs.x)
    if refs.residual is None:
        return x
    # Rounded as the sum that is returned, so that the backward pass sees what the forward pass saw.
    return (x + block.load(refs.residual)).astype(jnp.result_type(refs.x, refs.residual)).astype(x.dtype)


def _weight(block: Block, ref: Ref) -> jax.Array:
    return block.broadcast(ref).astype(block.walk.dtype)


def _mean(block: Block, refs: _Rows) -> Mean:
    if refs.known:
        return lambda name, _: block.broadcast(refs.known[name])
    return lambda _, value: block.row_sum(value) / block.walk.width


def _deviation(block: Block, x: jax.Array, mean: Mean, centred: bool) -> jax.Array:
    return block.mask(1, deviation(x, mean, centred), 0) if centred else x


def _measured(walk: Walk, arrays: _Rows, centred: bool) -> _Rows:
    """`arrays`, with each row's means worked out beforehand if no team can hold the row."""
    if walk.segments <= 1:
        return arrays
    names = ["variance"] + ["centre"] * centred
    if arrays.cotangent is not None:
        names += ["stretch"] + ["drift"] * centred

    def measure(block: Block, refs: _Rows, means_gmem: dict[str, Ref]) -> None:
        def mean(name: str, value: jax.Array) -> jax.Array:
            result = block.row_sum(value) / jnp.asarray(block.inside(1), walk.dtype)
            blocks.store(means_gmem[name].at[block.column], (block.row, 0), result, walk.layout)
            return result

        x = _deviation(block, _input(block, refs), mean, centred)
        mean("variance", x * x)
        if refs.cotangent is not None:
            _slopes(x, block.load(refs.cotangent) * _weight(block, refs.weight), mean, centred)

    kind = jax.ShapeDtypeStruct((walk.segments, walk.rows, 1), walk.dtype)
    means = walk.run(measure, arrays, dict.fromkeys(names, kind), name="norm_measure")

    edges = np.minimum(np.arange(walk.segments + 1) * walk.shape[1], walk.width)
    shares = jnp.asarray(np.diff(edges)[:, None, None] / walk.width, walk.dtype)
    if centred:  # Each segment was measured about its own centre, which is `shift` from the row's.
        shift = means["centre"] - (shares * means["centre"]).sum(0, keepdims=True)
        means["variance"] += shift * shift
        if "drift" in means:
            means["stretch"] += shift * means["drift"]
    return arrays._replace(known={name: (shares * mean).sum(0) for name, mean in means.items()})


def forward(
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None = None,
    residual: jax.Array | None = None,
    *,
    eps: float,
    centred: bool,
    dtype: jnp.dtype,
) -> Sequence[jax.Array]:
    """The norm of `x`. With a `residual`, the norm of their sum, and the sum."""
    arrays = _Rows(x, weight[None], None if bias is None else bias[None], residual)
    outputs = [jax.ShapeDtypeStruct(x.shape, dtype)]
    if residual is not None:
        outputs.append(jax.ShapeDtypeStruct(x.shape, jnp.result_type(x, residual)))
    vector, wide = vector_length([x, *outputs], x.shape[1]), accumulator(*jax.tree.leaves(arrays), *outputs)
    walk = plan(x.shape, vector, wide, registers=32, row_registers=64)

    def body(block: Block, refs: _Rows, outputs_gmem: Sequence[Ref]) -> None:
        x, mean = _input(block, refs), _mean(block, refs)
        block.prefetch(refs.x, refs.residual)
        weights = functools.cache(
            lambda: [_weight(block, ref) for ref in (refs.weight, refs.bias) if ref is not None]
        )
        if walk.tiles[1] <= 2:  # With registers to spare, the weights' latency can overlap the row's.
            weights()
        if residual is not None:
            block.store(outputs_gmem[1], x)
        x = _deviation(block, x, mean, centred)
        scale = inverse_scale(x, mean, eps)
        block.store(outputs_gmem[0], affine(x * scale, *weights()))

    return walk.run(body, _measured(walk, arrays, centred), outputs, name="norm")


def backward(
    x: jax.Array,
    weight: jax.Array,
    cotangent: jax.Array,
    passed: jax.Array | None = None,
    *,
    eps: float,
    centred: bool,
    sums: int,
) -> Sequence[jax.Array]:
    """The gradient of `x`, plus `passed`; then the first `sums` of the weight's and the bias's, unrounded."""
    arrays = _Rows(x, weight[None], cotangent=cotangent, passed=passed)
    vector, wide = vector_length([x, cotangent], x.shape[1]), accumulator(*jax.tree.leaves(arrays))
    walk = plan(x.shape, vector, wide, registers=32, row_registers=32)

    def body(block: Block, refs: _Rows, dx_gmem: Ref) -> Sequence[jax.Array]:
        x, dy, mean = block.load(refs.x), block.load(refs.cotangent), _mean(block, refs)
        extra = 0.0 if passed is None else block.load(refs.passed)
        block.prefetch(refs.x, refs.cotangent, refs.passed)
        x = _deviation(block, x, mean, centred)
        scale = block.mask(0, inverse_scale(x, mean, eps), 0)  # With no eps, a row of padding has 1 / 0.
        terms = (dy * (x * scale), dy)[:sums]
        scaled = dy * _weight(block, refs.weight)
        drift, stretch = _slopes(x, scaled, mean, centred)
        block.store(dx_gmem, (scaled - drift - x * (stretch * scale * scale)) * scale + extra)
        return terms

    dx, totals = walk.run_and_sum(body, _measured(walk, arrays, centred), x, count=sums, name="norm_backward")
    return dx, *totals
