"""Arrays that some blocks of a launch write while others wait to read them, with no counter and no fence.

Such an array starts `blank`: every element is a NaN that no rounding to bfloat16 gives. A reader repeats its
loads until none is blank, so each element is its own flag, and it arrives in one trip through the L2 cache.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, vector

from pallas_kernels import target
from pallas_kernels.primitives import layouts, masked, ptx
from pallas_kernels.primitives.layouts import Layout, Ref
from pallas_kernels.primitives.ptx import READ, SCALAR, inline

BLANK = 0xFFFF
SLEEP = 0


class Polled(NamedTuple):
    """The ref of a bfloat16 array that started `blank`, and that earlier blocks of this launch fill."""

    ref: Ref


def blank(shape: tuple[int, ...]) -> jax.Array:
    return lax.bitcast_convert_type(jnp.full(shape, BLANK, jnp.uint16), jnp.bfloat16)


def clear(ref: Ref, part: jax.Array, parts: int) -> None:
    """Makes part `part` of `parts` of a matrix blank, for a later launch."""
    layout = layouts.row_layout(layouts.WARPGROUP_SIZE, 8)
    shape = ref.shape[0], pl.cdiv(ref.shape[1], parts * 1024) * 1024
    bits = plgpu.layout_cast(jnp.full(shape, -1, jnp.int16), layout)
    masked.store(ref, (0, part), lax.bitcast_convert_type(bits, jnp.bfloat16), layout)


def _poll(kind: ir.VectorType, places: Sequence[tuple[ir.Value, ir.Value]], pause) -> list[ir.Value]:
    """For inline code: the vector at each address once none has a blank, or zeros if it is not inside."""
    packed, suffix, letter = ptx.access(kind)
    count = packed.shape[0]
    total = count * len(places)
    loads = "".join(
        f"@${total + 2 * i + 1} ld.relaxed.gpu.global{suffix} {ptx.listed(i * count, count)}, [${total + 2 * i}];"
        for i in range(len(places))
    )
    word = "${0}" if letter == "r" else "{{${0}, ${0}}}"
    largest = "".join(f"mov.b32 word, {word.format(i)}; max.u16x2 most, most, word;" for i in range(total))
    text = (
        "{ .reg .pred early; .reg .b32 most, word; .reg .b16 low, high;"
        f"AGAIN: {loads} mov.b32 most, 0; {largest} mov.b32 {{low, high}}, most; max.u16 low, low, high;"
        f"setp.eq.u16 early, low, {BLANK}; vote.sync.any.pred early, early, -1;"
        f"@!early bra.uni DONE; mov.u32 most, %clock; PAUSE: mov.u32 word, %clock; sub.u32 word, word, most;"
        f"setp.lt.u32 early, word, ${total + 2 * len(places)}; @early bra.uni PAUSE; bra.uni AGAIN; DONE: }}"
    )
    constraints = ",".join([f"={letter}"] * total + ["l,b"] * len(places) + ["r"] + [*map(str, range(total))])
    values = ptx.asm(text, constraints, *itertools.chain(*places), pause, *[mgpu.c(0, packed.element_type)] * total)
    return [vector.bitcast(kind, ptx.from_elements(each)) for each in itertools.batched(values, count)]


def load(source: Any, index: masked.Index, shape: tuple[int, ...], layout: Layout, **options: Any) -> jax.Array:
    """`masked.load`, which waits for the block if its `source` is `Polled`."""
    if not isinstance(source, Polled):
        return masked.load(source, index, shape, layout, **options)
    ref = source.ref
    if target.current().interpreted:
        return masked.load(ref, index, shape, layout)

    @inline(READ, SCALAR, SCALAR, returns=ptx.array(shape, ref.dtype, layout))
    def read(memref: ir.Value, index: Sequence[ir.Value], pause) -> Iterator[ir.Value]:
        width, locate = masked._addressing(ref, memref, index, shape, layout)
        registers = list(masked._pieces(shape, layout, width))
        pieces = _poll(ptx.vector_type(width, ref.dtype), [locate(at) for each in registers for at in each], pause)
        return (mgpu.utils.vector_concat(list(each)) for each in itertools.batched(pieces, len(registers[0])))

    return read(ref, [*map(jnp.int32, index)], jnp.int32(SLEEP))
