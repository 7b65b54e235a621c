"""Kernels that quantise rows to fp8, with a scale for each row. Memory bounds them.

A warpgroup holds whole rows in registers, rounded to 16 bits, until it knows their amax. So a producer that
is fused in, such as a norm, an activation or its gradient, writes only the codes, unless it is to
`keep` the 16-bit rows as well.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import target
from pallas_kernels.formulas.activations import Activation
from pallas_kernels.formulas.fp8_scaling import E4M3, E5M2, Fp8Rows, scale_for
from pallas_kernels.formulas.norm import normalise
from pallas_kernels.primitives import layouts, masked, tma
from pallas_kernels.primitives.block_map import map_elements
from pallas_kernels.primitives.indexing import broadcast_along
from pallas_kernels.primitives.layouts import WARPGROUP_SIZE, Layout, Ref
from pallas_kernels.rowwise.tiler import RowTile, choose_tiler

type SubtileReaders = Sequence[Callable[[], jax.Array]]  # for each operand, what loads some of its columns
type RowProducer = Callable[[Sequence[SubtileReaders], Layout], Iterable[Sequence[jax.Array]]]

VECTOR = 8
LOADS = 9  # of a thread: enough bytes in flight, and registers for several warpgroups on an SM
PREFETCH_BYTES = 10 * 2**20  # the prefetch distance: about what the running warpgroups hold
MAX_WIDTH = 32768  # the most values of a row that one warpgroup's registers hold


class RowsAndCodes(NamedTuple):
    """16-bit rows, with what `quantize` makes of them."""

    values: jax.Array
    rounded: Fp8Rows


def values_of(x: jax.Array | RowsAndCodes) -> jax.Array:
    return x.values if isinstance(x, RowsAndCodes) else x


def _threads_per_row(width: int, operands: int) -> int:
    """Of the counts that keep to `LOADS`, the one with the least padding, and then the smallest."""
    vectors = width // VECTOR

    def cost(threads: int) -> tuple[int, int]:
        return max(pl.cdiv(vectors, threads), LOADS // operands), -vectors % threads

    return min((8, 16, 32, 64, 128), key=cost)


def _split_columns(matrix: jax.Array | Ref, width: int) -> list[Ref]:
    starts = range(0, matrix.shape[1], width)
    return [(matrix if isinstance(matrix, jax.Array) else matrix.at)[:, i : i + width] for i in starts]


def _quantize(
    name: str,
    producer: RowProducer,
    matrices: Sequence[jax.Array],
    *,
    width: int,
    outputs: int = 1,
    keep: bool = False,
) -> Any:
    """Quantises the `outputs` float32 results of `producer`, concatenated, which it gives by subtiles.

    Its operands are each `width` columns of the `matrices`. A matrix of one row stands for every row.
    It gives `Fp8Rows`, or with `keep`, `RowsAndCodes`.
    """
    rows, dtype = len(matrices[0]), matrices[0].dtype
    if outputs * width > MAX_WIDTH:
        parts = [functools.partial(jnp.asarray, x) for each in matrices for x in _split_columns(each, width)]
        (results,) = producer([parts], None)
        values = jnp.concatenate(results, 1).astype(dtype)
        return RowsAndCodes(values, Fp8Rows.of(values)) if keep else Fp8Rows.of(values)

    operands = sum(matrix.shape[1] // width for matrix in matrices if len(matrix) == rows)
    threads = _threads_per_row(width, operands)
    layout, subtile = layouts.row_layout(threads, VECTOR), (WARPGROUP_SIZE // threads, threads * VECTOR)
    distance = pl.cdiv(PREFETCH_BYTES, subtile[0] * operands * width * dtype.itemsize)
    load = functools.partial(masked.load, shape=subtile, layout=layout, broadcast=True)

    def body(matrices_gmem: Sequence[Ref], codes_gmem: Ref, scales_gmem: Ref, *kept_gmem: Ref) -> None:
        row = lax.axis_index("rows")
        # A long row takes so many registers that too few rows are in flight to keep the memory busy.
        for ref in matrices_gmem if operands > 1 else ():
            tma.prefetch_bulk(ref, row + distance, subtile[0] * ref.shape[1] * dtype.itemsize)
        parts_gmem = [part for ref in matrices_gmem for part in _split_columns(ref, width)]
        indices = [(row, jnp.int32(i)) for i in range(pl.cdiv(width, subtile[1]))]
        held, amax = [], []
        subtiles = [[functools.partial(load, ref, at) for ref in parts_gmem] for at in indices]
        for at, results in zip(indices, producer(subtiles, layout), strict=True):
            # Without the barrier, their float32 values would be what is held. (Mosaic's barrier would
            # scramble an array with several vectors to a thread, which a subtile never has.)
            held.append(lax.optimization_barrier([y.astype(dtype) for y in results]))
            for kept in kept_gmem:
                for ref, y in zip(_split_columns(kept, width), held[-1], strict=True):
                    masked.store(ref, at, y, layout)
            amax = [functools.reduce(jnp.maximum, [*amax, *map(abs, results)])]

        # What is held may have overflowed float16, and the cast to fp8 would clip that infinity unseen.
        scales = scale_for(amax[0].max(1).astype(dtype if dtype == jnp.float16 else jnp.float32))
        inverses = broadcast_along(1 / scales, subtile, 0, layout)
        for at, results in zip(indices, held, strict=True):
            for ref, y in zip(_split_columns(codes_gmem, width), results, strict=True):
                masked.store(ref, at, (_float32(y) * inverses).astype(E4M3), layout)
        masked.store(scales_gmem, (row, 0), broadcast_along(scales, subtile, 0, layout), layout)

    codes_type = jax.ShapeDtypeStruct((rows, outputs * width), E4M3)
    kept_types = [codes_type.update(dtype=dtype)] * keep
    codes, scales, *kept = target.launch(
        body,
        name=name,
        approx_math=True,
        out_type=[codes_type, jax.ShapeDtypeStruct((rows, 1), jnp.float32), *kept_types],
        grid=(pl.cdiv(rows, subtile[0]),),
        grid_names=("rows",),
    )(matrices)
    rounded = Fp8Rows(codes, scales[:, 0])
    return RowsAndCodes(kept[0], rounded) if keep else rounded


def _float32(x: jax.Array) -> jax.Array:
    return x.astype(jnp.float32)


def _elementwise(function: Callable[..., Sequence[jax.Array]]) -> RowProducer:
    """Of a `function` of scalars."""

    def producer(subtiles: Sequence[SubtileReaders], layout: Layout) -> Iterable[Sequence[jax.Array]]:
        for subtile in subtiles:
            blocks = [_float32(read()) for read in subtile]
            yield map_elements(function, blocks, layout) if layout else jax.vmap(jax.vmap(function))(*blocks)

    return producer


@jax.jit
def quantize(x: jax.Array | Fp8Rows | RowsAndCodes) -> Fp8Rows:
    """`Fp8Rows.of(x)`, for 16-bit rows."""
    if isinstance(x, Fp8Rows):
        return x
    if isinstance(x, RowsAndCodes):
        return x.rounded

    def producer(subtiles: Sequence[SubtileReaders], _: Layout) -> Iterable[Sequence[jax.Array]]:
        return ([_float32(read())] for (read,) in subtiles)

    return _quantize("fp8_rows", producer, [x], width=x.shape[1])


@functools.partial(jax.jit, static_argnums=2, static_argnames="keep")
def rms_norm(x: jax.Array, weight: jax.Array, eps: float, *, keep: bool = False) -> Any:
    def producer(subtiles: Sequence[SubtileReaders], layout: Layout) -> Iterable[Sequence[jax.Array]]:
        held = [read() for read, _ in subtiles]
        squares = functools.reduce(jnp.add, (_float32(part) * _float32(part) for part in held))
        variance = squares.sum(1) * (1 / x.shape[1])
        moments = {
            "variance": broadcast_along(variance, squares.shape, 0, layout) if layout else variance[:, None]
        }
        for part, (_, read_weight) in zip(held, subtiles, strict=True):
            # Without the barrier, the float32 values that were squared would be what is held.
            values = _float32(lax.optimization_barrier(part))
            yield [normalise(values, moments, eps, [_float32(read_weight())])]

    return _quantize("fp8_norm", producer, [x, weight[None]], width=x.shape[1], keep=keep)


@functools.partial(jax.jit, static_argnums=0, static_argnames="keep")
def activate(activation: Activation, z: jax.Array, *, keep: bool = False) -> Any:
    """`z` holds the activation's parts side by side."""
    producer, width = _elementwise(activation.forward), z.shape[1] // activation.parts
    return _quantize("fp8_activation", producer, [z], width=width, keep=keep)


def activation_gradient(
    activation: Activation, z: jax.Array, dhidden: jax.Array, *, keep: bool = False
) -> Any:
    producer, width = _elementwise(lambda *args: activation.backward(*args)[:-1]), dhidden.shape[1]
    name, parts = "fp8_activation_gradient", activation.parts
    return _quantize(name, producer, [z, dhidden], width=width, outputs=parts, keep=keep)


def to_e5m2(x: jax.Array, scales: jax.Array) -> jax.Array:
    """The e5m2 codes of rows of any length, under `scales` that are known already."""

    def body(tile: RowTile, inputs: Sequence[Ref], codes_gmem: Ref) -> None:
        tile.store(codes_gmem, tile.load(inputs[0]) * tile.broadcast(inputs[1]))

    tiler = choose_tiler(x.shape, VECTOR, jnp.dtype("float32"), registers=32)
    return tiler.run(body, (x, 1 / scales[:, None]), jax.ShapeDtypeStruct(x.shape, E5M2), name="fp8_e5m2")
