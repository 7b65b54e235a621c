"""Passes that end in fp8 rows. They are bound by memory.

A warpgroup holds whole rows in registers, rounded to 16 bits, until it knows their largest magnitudes. So
whatever makes the rows, such as a norm, SwiGLU or its gradient, writes only their codes.
"""

import functools
from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import target
from pallas_kernels.formulas import activations
from pallas_kernels.formulas.fp8_scaling import E4M3, E5M2, Fp8Rows, scale_for
from pallas_kernels.formulas.norm import normalise
from pallas_kernels.primitives import l2_prefetch, layouts, masked
from pallas_kernels.primitives.indexing import spread
from pallas_kernels.primitives.layouts import WARPGROUP_SIZE, Layout, Ref
from pallas_kernels.rowwise.tiler import RowTile, plan

type Piece = Sequence[Callable[[], jax.Array]]  # for some columns, what reads them from each operand
type Make = Callable[[Sequence[Piece], Layout], Iterable[Sequence[jax.Array]]]

VECTOR = 8
LOADS = 9  # of a thread: enough bytes in flight, and registers for several warpgroups on a multiprocessor
AHEAD_BYTES = 10 * 2**20  # how far ahead rows are prefetched: about what the running warpgroups hold
WIDEST = 32768  # the most values of a row that one warpgroup's registers hold


def _threads(width: int, operands: int) -> int:
    """How many share a row: of those that keep to `LOADS`, with the least padding, and then the fewest."""
    vectors = width // VECTOR

    def cost(threads: int) -> tuple[int, int]:
        return max(pl.cdiv(vectors, threads), LOADS // operands), -vectors % threads

    return min((8, 16, 32, 64, 128), key=cost)


def _side_by_side(matrix: jax.Array | Ref, width: int) -> list[Ref]:
    starts = range(0, matrix.shape[1], width)
    return [(matrix if isinstance(matrix, jax.Array) else matrix.at)[:, i : i + width] for i in starts]


def _produce(name: str, make: Make, matrices: Sequence[jax.Array], *, width: int, made: int = 1) -> Fp8Rows:
    """The `made` float32 results of `make`, side by side, which it gives piece by piece.

    Its operands are each `width` columns of the `matrices`. A matrix of one row stands for every row.
    """
    rows, dtype = len(matrices[0]), matrices[0].dtype
    if made * width > WIDEST:
        parts = [functools.partial(jnp.asarray, x) for each in matrices for x in _side_by_side(each, width)]
        (results,) = make([parts], None)
        return Fp8Rows.of(jnp.concatenate(results, 1).astype(dtype))

    operands = sum(matrix.shape[1] // width for matrix in matrices if len(matrix) == rows)
    threads = _threads(width, operands)
    layout, piece = layouts.row_layout(threads, VECTOR), (WARPGROUP_SIZE // threads, threads * VECTOR)
    ahead = pl.cdiv(AHEAD_BYTES, piece[0] * operands * width * dtype.itemsize)
    load = functools.partial(masked.load, shape=piece, layout=layout, broadcast=True)

    def body(matrices_gmem: Sequence[Ref], codes_gmem: Ref, scales_gmem: Ref) -> None:
        row = lax.axis_index("rows")
        # A long row takes so many registers that too few rows are in flight to keep the memory busy.
        for ref in matrices_gmem if operands > 1 else ():
            l2_prefetch.prefetch(ref, row + ahead, piece[0] * ref.shape[1] * dtype.itemsize)
        parts_gmem = [part for ref in matrices_gmem for part in _side_by_side(ref, width)]
        places = [(row, jnp.int32(i)) for i in range(pl.cdiv(width, piece[1]))]
        held, peaks = [], []
        for results in make(
            [[functools.partial(load, ref, at) for ref in parts_gmem] for at in places], layout
        ):
            # Without the barrier, their float32 values would be what is held. (Mosaic's barrier would
            # scramble an array with several vectors to a thread, which a piece never has.)
            held.append(lax.optimization_barrier([y.astype(dtype) for y in results]))
            peaks = [functools.reduce(jnp.maximum, [*peaks, *map(abs, results)])]

        # What is held may have overflowed float16, and the cast to fp8 would clip that infinity unseen.
        scales = scale_for(peaks[0].max(1).astype(dtype if dtype == jnp.float16 else jnp.float32))
        inverses = spread(1 / scales, piece, 0, layout)
        for at, results in zip(places, held, strict=True):
            for ref, y in zip(_side_by_side(codes_gmem, width), results, strict=True):
                masked.store(ref, at, (_wide(y) * inverses).astype(E4M3), layout)
        masked.store(scales_gmem, (row, 0), spread(scales, piece, 0, layout), layout)

    codes, scales = target.launch(
        body,
        name=name,
        approx_math=True,
        out_type=[
            jax.ShapeDtypeStruct((rows, made * width), E4M3),
            jax.ShapeDtypeStruct((rows, 1), jnp.float32),
        ],
        grid=(pl.cdiv(rows, piece[0]),),
        grid_names=("rows",),
    )(matrices)
    return Fp8Rows(codes, scales[:, 0])


def _wide(x: jax.Array) -> jax.Array:
    return x.astype(jnp.float32)


def _elementwise(function: Callable[..., Sequence[jax.Array]]) -> Make:
    return lambda pieces, _: (function(*(_wide(read()) for read in piece)) for piece in pieces)


@jax.jit
def quantized(x: jax.Array | Fp8Rows) -> Fp8Rows:
    """`Rows.of(x)`, for 16-bit rows."""
    if isinstance(x, Fp8Rows):
        return x
    return _produce("fp8_rows", _elementwise(lambda x: [x]), [x], width=x.shape[1])


@functools.partial(jax.jit, static_argnums=2)
def rms_normed(x: jax.Array, weight: jax.Array, eps: float) -> Fp8Rows:
    def make(pieces: Sequence[Piece], layout: Layout) -> Iterable[Sequence[jax.Array]]:
        held = [read() for read, _ in pieces]
        squares = functools.reduce(jnp.add, (_wide(part) * _wide(part) for part in held))
        variance = squares.sum(1) * (1 / x.shape[1])
        moments = {"variance": spread(variance, squares.shape, 0, layout) if layout else variance[:, None]}
        for part, (_, read_weight) in zip(held, pieces, strict=True):
            # Without the barrier, the float32 values that were squared would be what is held.
            yield [normalise(_wide(lax.optimization_barrier(part)), moments, eps, [_wide(read_weight())])]

    return _produce("fp8_norm", make, [x, weight[None]], width=x.shape[1])


@jax.jit
def swiglu(gate_up: jax.Array) -> Fp8Rows:
    make = _elementwise(lambda gate, up: [activations.swiglu(gate, up)])
    return _produce("fp8_swiglu", make, [gate_up], width=gate_up.shape[1] // 2)


def swiglu_gradient(gate_up: jax.Array, dhidden: jax.Array) -> Fp8Rows:
    make = _elementwise(activations.swiglu_gradients)
    return _produce("fp8_dswiglu", make, [gate_up, dhidden], width=dhidden.shape[1], made=2)


def wide_ranging(x: jax.Array, scales: jax.Array) -> jax.Array:
    """The e5m2 codes of rows of any length, under `scales` that are known already."""

    def body(block: RowTile, inputs: Sequence[Ref], codes_gmem: Ref) -> None:
        block.store(codes_gmem, block.load(inputs[0]) * block.broadcast(inputs[1]))

    walk = plan(x.shape, VECTOR, jnp.dtype("float32"), registers=32)
    return walk.run(body, (x, 1 / scales[:, None]), jax.ShapeDtypeStruct(x.shape, E5M2), name="fp8_e5m2")
