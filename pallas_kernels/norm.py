"""RMSNorm and, when `centred`, LayerNorm, of the rows of a 2-D array.

A team of warpgroups has a whole row on chip, so it is read from memory once. The backward pass recomputes
the row's moments from that read, and sums the weights' gradients as it goes. A row too wide for a team is
read twice: a first kernel measures each segment, and the same body then runs on the merged moments.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels import blocks
from pallas_kernels.blocks import Ref
from pallas_kernels.leaves import wide
from pallas_kernels.stream import Readers, hold, load_weights, stream
from pallas_kernels.walk import Block, Walk, plan, vector_length

type Moments = dict[str, jax.Array]
type Rows = Mapping[str, jax.Array]


def deviation(x: jax.Array, moments: Moments) -> jax.Array:
    return x - moments["centre"] if "centre" in moments else x


def measure(
    x: Callable[[], jax.Array],
    means: Callable[..., Moments],
    centred: bool,
    scaled: Callable[[], jax.Array] | None = None,
) -> Moments:
    """The `means` over a row that a norm needs, in two rounds so that a large centre cancels nothing.

    For a cotangent `scaled` by the weight, also its parts along the two directions that a norm removes.
    """
    moments = means(centre=x()) if centred else {}
    d = deviation(x(), moments)
    terms = {"variance": d * d}
    if scaled:
        g = scaled()
        terms |= {"stretch": g * d, "drift": g} if centred else {"stretch": g * d}
    return moments | means(**terms)


def normalise(x: jax.Array, moments: Moments, eps: float, weights: Sequence[jax.Array]) -> jax.Array:
    weight, *bias = weights
    return sum(bias, deviation(x, moments) * lax.rsqrt(moments["variance"] + eps) * weight)


def _input(readers: Readers, rows: Rows) -> jax.Array:
    x = readers["x"]()
    if "residual" not in rows:
        return x
    # Rounded as the sum that is returned, so that the backward pass sees what the forward pass saw.
    return (x + readers["residual"]()).astype(jnp.result_type(*rows.values())).astype(x.dtype)


def _measure_block(
    block: Block, readers: Readers, rows: Rows, weights: Sequence[jax.Array], centred: bool
) -> Moments:
    walk = block.walk
    count = walk.width if walk.segments == 1 else jnp.asarray(block.inside(1), walk.dtype)

    def means(**terms: jax.Array) -> Moments:
        if centred and "variance" in terms:  # Padding is zero, but its deviation is not.
            terms["variance"] = block.mask(1, terms["variance"])
        sums = block.row_sums(list(terms.values()))
        return {name: total * (1 / count) for name, total in zip(terms, sums, strict=True)}

    scaled = (lambda: readers["cotangent"]() * weights[0]) if "cotangent" in rows else None
    return measure(functools.partial(_input, readers, rows), means, centred, scaled)


def _measure_wide(walk: Walk, rows: Rows, weights: Sequence[jax.Array], centred: bool) -> Moments:
    """The moments of each row as `[rows, 1]`, if no team can hold a row."""
    if walk.segments <= 1:
        return {}
    names = ["variance"] + ["centre"] * centred
    if "cotangent" in rows:
        names += ["stretch"] + ["drift"] * centred

    def body(block: Block, inputs: Any, moments_gmem: dict[str, Ref]) -> None:
        rows_gmem, weights_gmem = inputs
        readers, held = hold(block, rows_gmem), load_weights(block, weights_gmem)
        for name, mean in _measure_block(block, readers, rows, held, centred).items():
            blocks.store(moments_gmem[name].at[block.column], (block.row, 0), mean, walk.layout)

    kinds = dict.fromkeys(names, jax.ShapeDtypeStruct((walk.segments, walk.rows, 1), walk.dtype))
    moments = walk.run(body, (rows, [weight[None] for weight in weights]), kinds, name="norm_measure")

    edges = np.minimum(np.arange(walk.segments + 1) * walk.shape[1], walk.width)
    shares = jnp.asarray(np.diff(edges)[:, None, None] / walk.width, walk.dtype)
    if centred:  # Each segment was measured about its own centre, which is `shift` from the row's.
        shift = moments["centre"] - (shares * moments["centre"]).sum(0, keepdims=True)
        moments["variance"] += shift * shift
        if "drift" in moments:
            moments["stretch"] += shift * moments["drift"]
    return {name: (shares * mean).sum(0) for name, mean in moments.items()}


def _plan(arrays: Sequence[Any], weights: Sequence[jax.Array], row_registers: int) -> Walk:
    """64 bytes of each array to a thread, unless a row needs more."""
    shape, dtype = arrays[0].shape, wide(*(x.dtype for x in (*arrays, *weights)))
    registers = 16 * dtype.itemsize // max(x.dtype.itemsize for x in arrays)
    vector = vector_length(arrays, shape[1])
    return plan(shape, vector, dtype, registers=min(registers, 32), row_registers=row_registers)


def forward(
    x: jax.Array,
    weights: Sequence[jax.Array],
    residual: jax.Array | None = None,
    *,
    eps: float,
    centred: bool,
    dtype: jnp.dtype,
) -> Sequence[jax.Array]:
    """The norm of `x` under a weight and any bias. With a `residual`: that of their sum, and the sum."""
    rows, outputs = {"x": x}, [jax.ShapeDtypeStruct(x.shape, dtype)]
    if residual is not None:
        rows["residual"] = residual
        outputs.append(jax.ShapeDtypeStruct(x.shape, jnp.result_type(x, residual)))
    walk = _plan([x, *outputs], weights, row_registers=64)

    def body(block: Block, inputs: Any, outputs_gmem: Sequence[Ref]) -> None:
        rows_gmem, weights_gmem, known_gmem = inputs
        # Weights come after the sums and in pieces, which leaves registers for more programs at a time.
        # A small block has them to spare, and its weights' latency then overlaps that of its rows.
        small = walk.tiles[1] <= 2
        early = small and load_weights(block, weights_gmem)
        readers = hold(block, rows_gmem)
        x = _input(readers, rows)
        if residual is not None:
            block.store(outputs_gmem[1], x)
        known = jax.tree.map(block.broadcast, known_gmem)
        moments = known or _measure_block(block, readers, rows, [], centred)
        for piece, columns in [(block, slice(None))] if small else block.pieces():
            own = {name: moment[:, columns] for name, moment in moments.items()}
            y = normalise(x[:, columns], own, eps, early or load_weights(piece, weights_gmem))
            piece.store(outputs_gmem[0], y)

    inputs = rows, [weight[None] for weight in weights], _measure_wide(walk, rows, [], centred)
    return walk.run(body, inputs, outputs, name="norm")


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
    measured = {"x": x, "cotangent": cotangent}
    rows = measured if passed is None else measured | {"passed": passed}
    walk = _plan([x, cotangent], [weight], row_registers=32)
    known = _measure_wide(walk, measured, [weight], centred)

    def body(
        block: Block, readers: Readers, weights: Any, known: Moments, dx_gmem: Ref
    ) -> Sequence[jax.Array]:
        moments = known or _measure_block(block, readers, rows, weights, centred)
        scale = block.mask(0, lax.rsqrt(moments["variance"] + eps))  # With no eps, padding has 1 / 0.
        unit, dy = deviation(readers["x"](), moments) * scale, readers["cotangent"]()
        dx = (dy * weights[0] - moments.get("drift", 0) - unit * (moments["stretch"] * scale)) * scale
        block.store(dx_gmem, dx if passed is None else dx + readers["passed"]())
        return (dy * unit, dy)[:sums]

    dx, totals = stream(walk, body, rows, [weight], known, x, sums=sums, name="norm_backward")
    return dx, *totals
