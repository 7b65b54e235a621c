"""RMSNorm and, with `subtract_mean`, LayerNorm, of the rows of a 2-D array. Memory bounds them.

Up to four warpgroups hold a whole row on chip, so it is read from memory once. The backward pass recomputes
the row's moments from that read, and sums the weights' gradients as it goes. A wider row is read twice: a
first kernel takes the moments of each segment, and the same body then runs on the merged moments.

Each pass is an epilogue that finishes a tile from its moments. The forward pass runs it in a program for
each tile, and the backward pass in a persistent kernel. With few rows, both split each row over SMs.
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
from pallas_kernels.primitives import masked, tma
from pallas_kernels.primitives.layouts import Ref, vector_length
from pallas_kernels.rowwise import persistent
from pallas_kernels.rowwise.persistent import Readers
from pallas_kernels.rowwise.tiler import RowTile, RowTiler, choose_tiler

type NormEpilogue = Callable[[RowTile, Readers, Sequence[jax.Array], Moments, Any], Sequence[jax.Array]]

_PREFETCH_BYTES = 48 * 1024  # for each SM. From about twice that, rows are evicted before their use.


def _readers(tiles: Mapping[str, jax.Array]) -> Readers:
    return {key: functools.partial(tiles.__getitem__, key) for key in tiles}


def _load(tile: RowTile, rows_gmem: Mapping[str, Ref]) -> Readers:
    return _readers(jax.tree.map(tile.load, rows_gmem))


@dataclasses.dataclass(frozen=True)
class _NormInputs:
    """`rows` has `x`, forward any `residual`, backward the `cotangent`, and any `addend` to the result."""

    rows: Mapping[str, jax.Array]
    weights: Sequence[jax.Array]
    subtract_mean: bool

    def read_x(self, readers: Readers) -> jax.Array:
        x = readers["x"]()
        if "residual" not in readers:
            return x
        # Rounded as the sum that is returned, so that the backward pass sees what the forward pass saw.
        return (x + readers["residual"]()).astype(jnp.result_type(*self.rows.values())).astype(x.dtype)

    def moments(self, tile: RowTile, readers: Readers, weights: Sequence[jax.Array]) -> Moments:
        """The moments of the tile's segment of each row. Only the backward pass needs `weights`."""
        tiler = tile.tiler
        count = tiler.width if tiler.segments == 1 else jnp.asarray(tile.in_bounds(1), tiler.dtype)

        def means(**terms: jax.Array) -> Moments:
            if self.subtract_mean and "variance" in terms:  # Padding is zero, but its deviation is not.
                terms["variance"] = tile.mask(1, terms["variance"])
            sums = tile.row_sums(list(terms.values()))
            return {name: total * (1 / count) for name, total in zip(terms, sums, strict=True)}

        read_g = (lambda: readers["cotangent"]() * weights[0]) if "cotangent" in self.rows else None
        return row_moments(functools.partial(self.read_x, readers), means, self.subtract_mean, read_g)

    def load_moments(
        self, tile: RowTile, rows_gmem: Mapping[str, Ref], weights_gmem: Sequence[Ref]
    ) -> Moments:
        """The `moments` of a tile that is read for nothing else."""
        weights = tile.load_weights(weights_gmem if "cotangent" in self.rows else [])
        return self.moments(tile, _load(tile, _without_addend(rows_gmem)), weights)

    def wide_moments(self, tiler: RowTiler) -> Moments:
        """The moments of each row as `[rows, 1]`, by a kernel of their own, if a row has several segments."""
        if tiler.segments <= 1:
            return {}
        names, weights = ["variance"] + ["mean"] * self.subtract_mean, []
        if "cotangent" in self.rows:
            names += ["mean_g_x"] + ["mean_g"] * self.subtract_mean
            weights = [weight[None] for weight in self.weights]

        def body(tile: RowTile, inputs: Any, moments_gmem: dict[str, Ref]) -> None:
            for name, moment in self.load_moments(tile, *inputs).items():
                masked.store(moments_gmem[name].at[tile.column], (tile.row, 0), moment, tiler.layout)

        out_types = dict.fromkeys(names, jax.ShapeDtypeStruct((tiler.segments, tiler.rows, 1), tiler.dtype))
        inputs = _without_addend(self.rows), weights
        moments = tiler.run(body, inputs, out_types, name="norm_moments")

        edges = np.minimum(np.arange(tiler.segments + 1) * tiler.shape[1], tiler.width)
        fractions = jnp.asarray(np.diff(edges)[:, None, None] / tiler.width, tiler.dtype)
        if self.subtract_mean:  # Each segment's moments are about its own mean, `shift` from the row's.
            shift = moments["mean"] - (fractions * moments["mean"]).sum(0, keepdims=True)
            moments["variance"] += shift * shift
            if "mean_g" in moments:
                moments["mean_g_x"] += shift * moments["mean_g"]
        return {name: (fractions * moment).sum(0) for name, moment in moments.items()}


def _without_addend[T](rows: Mapping[str, T]) -> dict[str, T]:
    return {key: x for key, x in rows.items() if key != "addend"}


def _tiler(
    arrays: Sequence[Any], weights: Sequence[jax.Array], *, hold_weights: bool = False, **options: Any
) -> RowTiler:
    """64 bytes of each array to a thread, unless a row needs more.

    Weights that are not held in registers are read with each tile, so their loads must coalesce too.
    """
    shape, dtype = arrays[0].shape, accumulation_dtype(*(x.dtype for x in (*arrays, *weights)))
    registers = 16 * dtype.itemsize // max(x.dtype.itemsize for x in arrays)
    vector = vector_length(arrays if hold_weights else [*arrays, *weights], shape[1])
    return choose_tiler(shape, vector, dtype, registers=min(registers, 32), **options)


def _split_row_tiler(arrays: Sequence[Any], weights: Sequence[jax.Array]) -> RowTiler | None:
    """Few warpgroups to a row and many subtiles, if there is an SM for each subtile."""
    tiler = dataclasses.replace(_tiler(arrays, weights, row_registers=32, fill_gpu=False), rows_per_thread=1)
    fits = tiler.segments == 1 and tiler.row_tiles * tiler.vectors_per_thread <= target.current().num_sms
    return tiler if fits else None


def _run_split_rows(
    tiler: RowTiler, epilogue: NormEpilogue, norm: _NormInputs, outputs: Any, *, sums: int, name: str
) -> tuple[Any, Sequence[jax.Array]]:
    """`persistent.run` for a few rows. Several programs take a row's moments, and each finishes a subtile.

    The time is then that of moving a program's bytes through its one SM.
    """

    def body(tile: RowTile, inputs: Any, results: Any) -> None:
        (rows_gmem, weights_gmem), (outputs_gmem, terms_gmem) = inputs, results
        subtile = tile.subtile(tile.split)
        readers, weights = _load(subtile, rows_gmem), subtile.load_weights(weights_gmem)
        moments = norm.load_moments(tile, rows_gmem, weights_gmem)
        moments = {name: moment[:, : subtile.tiler.shape[1]] for name, moment in moments.items()}
        terms = epilogue(subtile, readers, weights, moments, outputs_gmem)
        for ref, term in zip(terms_gmem, terms, strict=True):
            subtile.store(ref, term)

    inputs = norm.rows, [weight[None] for weight in norm.weights]
    out_types = outputs, [jax.ShapeDtypeStruct((tiler.rows, tiler.width), tiler.dtype)] * sums
    results, terms = tiler.run(body, inputs, out_types, splits=tiler.vectors_per_thread, name=name)
    return results, persistent.sum_rows(terms)


def _run_tiles(tiler: RowTiler, epilogue: NormEpilogue, norm: _NormInputs, outputs: Any) -> Any:
    """A program for each tile. It prefetches a later program's rows into the L2 cache."""
    tile_bytes = {key: tiler.shape[0] * tiler.width * x.dtype.itemsize for key, x in norm.rows.items()}
    distance = pl.cdiv(target.current().num_sms * _PREFETCH_BYTES, max(1, sum(tile_bytes.values())))
    # Weights are read after the reduction and by subtiles, which leaves registers for a higher occupancy.
    # Small inputs have registers to spare, and the weights' latency then overlaps that of the rows.
    weights_first = tiler.row_tiles <= distance and tiler.vectors_per_thread * tiler.vector <= 16

    def body(tile: RowTile, inputs: Any, outputs_gmem: Any) -> None:
        rows_gmem, weights_gmem, moments_gmem = inputs
        weights = weights_first and tile.load_weights(weights_gmem)
        readers = _load(tile, rows_gmem)
        if tiler.row_tiles > distance and tiler.segments == 1:
            for key, x_gmem in rows_gmem.items():
                tma.prefetch_bulk(x_gmem, tile.row + distance, tile_bytes[key])
        if "residual" in readers:  # The sum is stored at once, and replaces its addends in the registers.
            total = norm.read_x(readers)
            tile.store(outputs_gmem[1], total)
            readers, outputs_gmem = _readers({"x": total}), outputs_gmem[:1]
        moments = jax.tree.map(tile.broadcast, moments_gmem) or norm.moments(tile, readers, [])
        if weights:
            epilogue(tile, readers, weights, moments, outputs_gmem)
            return
        whole = {key: read() for key, read in readers.items()}, moments
        for number in range(tiler.vectors_per_thread):
            subtile, width = tile.subtile(number), tiler.shape[1] // tiler.vectors_per_thread
            columns = operator.itemgetter(np.s_[:, number * width : (number + 1) * width])
            values, moments = jax.tree.map(columns, whole)
            epilogue(subtile, _readers(values), subtile.load_weights(weights_gmem), moments, outputs_gmem)

    inputs = norm.rows, [weight[None] for weight in norm.weights], norm.wide_moments(tiler)
    return tiler.run(body, inputs, outputs, name="norm")


def forward(
    x: jax.Array,
    weights: Sequence[jax.Array],
    residual: jax.Array | None = None,
    *,
    addend: jax.Array | None = None,
    eps: float,
    subtract_mean: bool,
    dtype: jnp.dtype,
) -> Sequence[jax.Array]:
    """The norm of `x` under a weight and any bias, plus any `addend`.

    With a `residual` in place of that: the norm of their sum, and the sum.
    """
    rows, outputs = {"x": x}, [jax.ShapeDtypeStruct(x.shape, dtype)]
    if addend is not None:
        rows["addend"] = addend
    if residual is not None:
        rows["residual"] = residual
        outputs.append(jax.ShapeDtypeStruct(x.shape, jnp.result_type(x, residual)))
    norm = _NormInputs(rows, weights, subtract_mean)

    def epilogue(tile: RowTile, readers: Readers, weights: Any, moments: Moments, out_gmem: Any) -> tuple[()]:
        x = norm.read_x(readers)
        y = normalise(x, moments, eps, weights)
        for ref, value in zip(out_gmem, (y if addend is None else y + readers["addend"](), x), strict=False):
            tile.store(ref, value)
        return ()

    if tiler := _split_row_tiler([x, *outputs], weights):
        return _run_split_rows(tiler, epilogue, norm, outputs, sums=0, name="norm")[0]
    return _run_tiles(_tiler([x, *outputs], weights, row_registers=64), epilogue, norm, outputs)


def backward(
    x: jax.Array,
    weight: jax.Array,
    cotangent: jax.Array,
    addend: jax.Array | None = None,
    *,
    eps: float,
    subtract_mean: bool,
    sums: int,
) -> Sequence[jax.Array]:
    """`dx + addend`, and then the first `sums` of the weight's and the bias's gradients, unrounded."""
    rows = {"x": x, "cotangent": cotangent}
    if addend is not None:
        rows["addend"] = addend
    norm, name = _NormInputs(rows, [weight], subtract_mean), "norm_backward"

    def epilogue(tile: RowTile, readers: Readers, weights: Any, known: Moments, dx_gmem: Ref) -> Any:
        moments = known or norm.moments(tile, readers, weights)
        rstd = tile.mask(0, lax.rsqrt(moments["variance"] + eps))  # With no eps, padding has 1 / 0.
        x_hat, dy = deviation(readers["x"](), moments) * rstd, readers["cotangent"]()
        dx = (dy * weights[0] - moments.get("mean_g", 0) - x_hat * (moments["mean_g_x"] * rstd)) * rstd
        tile.store(dx_gmem, dx if addend is None else dx + readers["addend"]())
        return (dy * x_hat, dy)[:sums]

    if tiler := _split_row_tiler([x, cotangent], [weight]):
        dx, dweights = _run_split_rows(tiler, epilogue, norm, x, sums=sums, name=name)
    else:
        tiler = _tiler([x, cotangent], [weight], row_registers=32, hold_weights=True)
        known = norm.wide_moments(tiler)
        dx, dweights = persistent.run(tiler, epilogue, rows, [weight], known, x, sums=sums, name=name)
    return dx, *dweights
