"""RMSNorm and, when `subtract_mean`, LayerNorm, of the rows of a 2-D array.

A team of warpgroups has a whole row on chip, so it is read from memory once. The backward pass recomputes
the row's moments from that read, and sums the weights' gradients as it goes. A row too wide for a team is
read twice: a first kernel measures each segment, and the same body then runs on the merged moments.

Each pass is a function that finishes a block from its moments. The forward pass runs it in a program for
each block, and the backward pass in a `stream`, which keeps the sums. A few rows are spread out instead.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import target
from pallas_kernels.formulas.dtypes import accumulation_dtype
from pallas_kernels.formulas.norm import Moments, deviation, normalise, row_moments
from pallas_kernels.primitives import l2_prefetch, masked
from pallas_kernels.primitives.layouts import Ref
from pallas_kernels.rowwise.persistent import Readers, load_weights, stream, sum_rows
from pallas_kernels.rowwise.tiler import RowTile, RowTiler, plan, vector_length

type Rows = Mapping[str, jax.Array]
type Weights = Sequence[jax.Array]
type Finish = Callable[[RowTile, Readers, Weights, Moments, Any], Sequence[jax.Array]]

_BYTES_AHEAD = 48 * 1024  # for each multiprocessor. From about twice that, rows are evicted before their use.


def _readers(values: Rows) -> Readers:
    return {key: functools.partial(values.__getitem__, key) for key in values}


def _hold(block: RowTile, rows_gmem: Mapping[str, Ref]) -> Readers:
    return _readers(jax.tree.map(block.load, rows_gmem))


def _input(readers: Readers, rows: Rows) -> jax.Array:
    x = readers["x"]()
    if "residual" not in readers:
        return x
    # Rounded as the sum that is returned, so that the backward pass sees what the forward pass saw.
    return (x + readers["residual"]()).astype(jnp.result_type(*rows.values())).astype(x.dtype)


def _measure_block(
    block: RowTile, readers: Readers, rows: Rows, weights: Weights, subtract_mean: bool
) -> Moments:
    walk = block.walk
    count = walk.width if walk.segments == 1 else jnp.asarray(block.inside(1), walk.dtype)

    def means(**terms: jax.Array) -> Moments:
        if subtract_mean and "variance" in terms:  # Padding is zero, but its deviation is not.
            terms["variance"] = block.mask(1, terms["variance"])
        sums = block.row_sums(list(terms.values()))
        return {name: total * (1 / count) for name, total in zip(terms, sums, strict=True)}

    scaled = (lambda: readers["cotangent"]() * weights[0]) if "cotangent" in rows else None
    return row_moments(functools.partial(_input, readers, rows), means, subtract_mean, scaled)


def _measure_once(
    block: RowTile, rows_gmem: Mapping[str, Ref], rows: Rows, weights_gmem: Sequence[Ref], subtract_mean: bool
) -> Moments:
    """`_measure_block`, of a block that is read for nothing else."""
    weights = load_weights(block, weights_gmem if "cotangent" in rows else [])
    readers = _hold(block, {key: ref for key, ref in rows_gmem.items() if key != "passed"})
    return _measure_block(block, readers, rows, weights, subtract_mean)


def _measure_wide(walk: RowTiler, rows: Rows, weights: Weights, subtract_mean: bool) -> Moments:
    """The moments of each row as `[rows, 1]`, if no team can hold a row."""
    if walk.segments <= 1:
        return {}
    names = ["variance"] + ["mean"] * subtract_mean
    if "cotangent" in rows:
        names += ["mean_g_x"] + ["mean_g"] * subtract_mean

    def body(block: RowTile, inputs: Any, moments_gmem: dict[str, Ref]) -> None:
        rows_gmem, weights_gmem = inputs
        for name, mean in _measure_once(block, rows_gmem, rows, weights_gmem, subtract_mean).items():
            masked.store(moments_gmem[name].at[block.column], (block.row, 0), mean, walk.layout)

    kinds = dict.fromkeys(names, jax.ShapeDtypeStruct((walk.segments, walk.rows, 1), walk.dtype))
    moments = walk.run(body, (rows, [weight[None] for weight in weights]), kinds, name="norm_measure")

    edges = np.minimum(np.arange(walk.segments + 1) * walk.shape[1], walk.width)
    shares = jnp.asarray(np.diff(edges)[:, None, None] / walk.width, walk.dtype)
    if subtract_mean:  # Each segment was measured about its own centre, which is `shift` from the row's.
        shift = moments["mean"] - (shares * moments["mean"]).sum(0, keepdims=True)
        moments["variance"] += shift * shift
        if "mean_g" in moments:
            moments["mean_g_x"] += shift * moments["mean_g"]
    return {name: (shares * mean).sum(0) for name, mean in moments.items()}


def _plan(
    arrays: Sequence[Any], weights: Weights, row_registers: int, *, held: bool, thin: bool = True
) -> RowTiler:
    """64 bytes of each array to a thread, unless a row needs more.

    Weights that are not `held` in registers are read with each block, so a warp's must be adjacent too.
    """
    shape, dtype = arrays[0].shape, accumulation_dtype(*(x.dtype for x in (*arrays, *weights)))
    registers = 16 * dtype.itemsize // max(x.dtype.itemsize for x in arrays)
    vector = vector_length(arrays if held else [*arrays, *weights], shape[1])
    return plan(shape, vector, dtype, registers=min(registers, 32), row_registers=row_registers, thin=thin)


def _plan_few(arrays: Sequence[Any], weights: Weights) -> RowTiler | None:
    """Small teams and many pieces, if there is a multiprocessor for each piece."""
    walk = _plan(arrays, weights, row_registers=32, held=False, thin=False)
    walk = dataclasses.replace(walk, tiles=(1, walk.tiles[1]))
    return walk if walk.segments == 1 and walk.row_blocks * walk.pieces <= target.current().num_sms else None


def _spread(
    walk: RowTiler,
    finish: Finish,
    rows: Rows,
    weights: Weights,
    outputs: Any,
    subtract_mean: bool,
    sums: int,
    name: str,
) -> tuple[Any, Sequence[jax.Array]]:
    """`stream`, for a few rows. Several programs measure each row, and each finishes one piece of it.

    The time is then that of moving a program's bytes through its one multiprocessor.
    """

    def body(block: RowTile, inputs: Any, results: Any) -> None:
        (rows_gmem, weights_gmem), (outputs_gmem, terms_gmem) = inputs, results
        piece = block.piece(block.part)
        own = _hold(piece, rows_gmem), load_weights(piece, weights_gmem)
        moments = _measure_once(block, rows_gmem, rows, weights_gmem, subtract_mean)
        moments = {name: moment[:, : piece.walk.shape[1]] for name, moment in moments.items()}
        for ref, term in zip(terms_gmem, finish(piece, *own, moments, outputs_gmem), strict=True):
            piece.store(ref, term)

    kinds = outputs, [jax.ShapeDtypeStruct((walk.rows, walk.width), walk.dtype)] * sums
    results, terms = walk.run(body, (rows, [w[None] for w in weights]), kinds, parts=walk.pieces, name=name)
    return results, sum_rows(terms)


def _pass_over(
    walk: RowTiler, finish: Finish, rows: Rows, weights: Weights, outputs: Any, subtract_mean: bool
) -> Any:
    """A program for each block. It asks for a later program's rows, which then need not wait for memory."""
    spans = {key: walk.shape[0] * walk.width * x.dtype.itemsize for key, x in rows.items()}
    ahead = pl.cdiv(target.current().num_sms * _BYTES_AHEAD, max(1, sum(spans.values())))
    # Weights are read after the sums and in pieces, which leaves registers for more programs at a time.
    # Small inputs have registers to spare, and the weights' latency then overlaps that of the rows.
    early = walk.row_blocks <= ahead and walk.tiles[1] * walk.vector <= 16

    def body(block: RowTile, inputs: Any, outputs_gmem: Any) -> None:
        rows_gmem, weights_gmem, known_gmem = inputs
        held = early and load_weights(block, weights_gmem)
        readers = _hold(block, rows_gmem)
        if walk.row_blocks > ahead and walk.segments == 1:
            for key, x_gmem in rows_gmem.items():
                l2_prefetch.prefetch(x_gmem, block.row + ahead, spans[key])
        if "residual" in rows:  # The sum goes out at once, and takes the addends' place in the registers.
            total = _input(readers, rows)
            block.store(outputs_gmem[1], total)
            readers, outputs_gmem = _readers({"x": total}), outputs_gmem[:1]
        known = jax.tree.map(block.broadcast, known_gmem)
        moments = known or _measure_block(block, readers, rows, [], subtract_mean)
        if held:
            finish(block, readers, held, moments, outputs_gmem)
            return
        whole = {key: read() for key, read in readers.items()}, moments
        for number in range(walk.pieces):
            piece, width = block.piece(number), walk.shape[1] // walk.pieces
            columns = operator.itemgetter(np.s_[:, number * width : (number + 1) * width])
            values, own = jax.tree.map(columns, whole)
            finish(piece, _readers(values), load_weights(piece, weights_gmem), own, outputs_gmem)

    inputs = rows, [weight[None] for weight in weights], _measure_wide(walk, rows, [], subtract_mean)
    return walk.run(body, inputs, outputs, name="norm")


def forward(
    x: jax.Array,
    weights: Weights,
    residual: jax.Array | None = None,
    *,
    eps: float,
    subtract_mean: bool,
    dtype: jnp.dtype,
) -> Sequence[jax.Array]:
    """The norm of `x` under a weight and any bias. With a `residual`: that of their sum, and the sum."""
    rows, outputs = {"x": x}, [jax.ShapeDtypeStruct(x.shape, dtype)]
    if residual is not None:
        rows["residual"] = residual
        outputs.append(jax.ShapeDtypeStruct(x.shape, jnp.result_type(x, residual)))

    def finish(
        block: RowTile, readers: Readers, weights: Weights, moments: Moments, outputs_gmem: Any
    ) -> tuple[()]:
        x = _input(readers, rows)
        for ref, value in zip(outputs_gmem, (normalise(x, moments, eps, weights), x), strict=False):
            block.store(ref, value)
        return ()

    if walk := _plan_few([x, *outputs], weights):
        return _spread(walk, finish, rows, weights, outputs, subtract_mean, 0, "norm")[0]
    walk = _plan([x, *outputs], weights, row_registers=64, held=False)
    return _pass_over(walk, finish, rows, weights, outputs, subtract_mean)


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

    def finish(
        block: RowTile, readers: Readers, weights: Weights, known: Moments, dx_gmem: Ref
    ) -> Sequence[jax.Array]:
        moments = known or _measure_block(block, readers, rows, weights, centred)
        scale = block.mask(0, lax.rsqrt(moments["variance"] + eps))  # With no eps, padding has 1 / 0.
        unit, dy = deviation(readers["x"](), moments) * scale, readers["cotangent"]()
        dx = (dy * weights[0] - moments.get("mean_g", 0) - unit * (moments["mean_g_x"] * scale)) * scale
        block.store(dx_gmem, dx if passed is None else dx + readers["passed"]())
        return (dy * unit, dy)[:sums]

    if walk := _plan_few([x, cotangent], [weight]):
        dx, totals = _spread(walk, finish, rows, [weight], x, centred, sums, "norm_backward")
    else:
        walk = _plan([x, cotangent], [weight], row_registers=32, held=True)
        known = _measure_wide(walk, measured, [weight], centred)
        dx, totals = stream(walk, finish, rows, [weight], known, x, sums=sums, name="norm_backward")
    return dx, *totals
