"""Arrays that some blocks of a launch write while others wait to read them, with no counter and no fence.

Such an array starts `blank`: every element is a NaN that no rounding to bfloat16 gives. A reader repeats its
loads until none is blank, so each element is its own flag, and it arrives in one trip through the L2 cache.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import vector

from pallas_kernels import target
from pallas_kernels.primitives import layouts, masked, ptx
from pallas_kernels.primitives.layouts import WARPGROUP_SIZE, Layout, Ref
from pallas_kernels.primitives.ptx import READ, SCALAR, inline

BLANK = 0xFFFF  # The largest 16-bit pattern, so one maximum finds any.
MAX_POLLS = 1 << 22  # About a second's worth. The kernel then fails, where it might otherwise hang.


class Polled(NamedTuple):
    """The ref of a bfloat16 matrix that started `blank`, and that earlier blocks of this launch fill."""

    ref: Ref


def blank(shape: tuple[int, ...]) -> jax.Array:
    return lax.bitcast_convert_type(jnp.full(shape, BLANK, jnp.uint16), jnp.bfloat16)


def clear(ref: Ref, part: jax.Array, parts: int) -> None:
    """Makes part `part` of `parts` of a matrix blank, for a later launch."""
    layout, unit = layouts.row_layout(WARPGROUP_SIZE, 8), 8 * WARPGROUP_SIZE
    shape = ref.shape[0], pl.cdiv(ref.shape[1], parts * unit) * unit
    bits = plgpu.layout_cast(jnp.full(shape, -1, jnp.int16), layout)
    masked.store(ref, (0, part), lax.bitcast_convert_type(bits, jnp.bfloat16), layout)


def _poll(kind: ir.VectorType, places: Sequence[tuple[ir.Value, ir.Value]]) -> list[ir.Value]:
    """For inline code: the vector at each address once the warp's have no blank, or zeros where masked."""
    packed, suffix, letter = ptx.access(kind)
    count = packed.shape[0]
    total = count * len(places)
    loads = "".join(
        f"@${at + 1} ld.relaxed.gpu.global{suffix} {ptx.listed(i * count, count)}, [${at}];"
        for i, at in enumerate(range(total, total + 2 * len(places), 2))
    )
    words = (f"${i}" if letter == "r" else f"{{${i}, ${i}}}" for i in range(total))
    largest = "".join(f"mov.b32 word, {word}; max.u16x2 most, most, word;" for word in words)
    text = (
        "{ .reg .pred early, again; .reg .b32 most, word, polls; .reg .b16 low, high; mov.b32 polls, 0;"
        f"AGAIN: {loads} mov.b32 most, 0; {largest} mov.b32 {{low, high}}, most; max.u16 low, low, high;"
        f"setp.eq.u16 early, low, {BLANK}; vote.sync.any.pred early, early, -1; add.u32 polls, polls, 1;"
        f"setp.lt.and.u32 again, polls, {MAX_POLLS}, early; @again bra.uni AGAIN; @early trap; }}"
    )
    constraints = ",".join([f"={letter}"] * total + ["l,b"] * len(places) + [*map(str, range(total))])
    values = ptx.asm(text, constraints, *itertools.chain(*places), *[mgpu.c(0, packed.element_type)] * total)
    return [vector.bitcast(kind, ptx.from_elements(each)) for each in itertools.batched(values, count)]


def load(
    source: Ref | Polled,
    index: masked.Index,
    shape: tuple[int, ...],
    layout: Layout,
    *,
    broadcast: bool = False,
) -> jax.Array:
    """`masked.load`, which waits for the block if its `source` is `Polled`. That is never broadcast."""
    if not isinstance(source, Polled):
        return masked.load(source, index, shape, layout, broadcast=broadcast)
    ref = source.ref
    if target.current().interpreted:
        return masked.load(ref, index, shape, layout)

    @inline(READ, SCALAR, returns=ptx.array(shape, ref.dtype, layout))
    def read(memref: ir.Value, index: Sequence[ir.Value]) -> Iterator[ir.Value]:
        width, locate = masked.addressing(ref, memref, index, shape, layout)
        registers = list(masked.pieces_of(shape, layout, width))
        pieces = _poll(ptx.vector_type(width, ref.dtype), [locate(at) for each in registers for at in each])
        return (mgpu.utils.vector_concat(list(each)) for each in itertools.batched(pieces, len(registers[0])))

    return read(ref, [*map(jnp.int32, index)])
