"""For inline code: takes a `FragmentedArray` apart into a thread's registers, and builds one from them."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import vector

from pallas_kernels.primitives import ptx
from pallas_kernels.primitives.layouts import WARPGROUP_SIZE, Layout


def fragments(
    registers: Sequence[ir.Value], shape: tuple[int, ...], layout: Layout, dtype: Any = jnp.float32
) -> mgpu.FragmentedArray:
    """A block of a thread's `registers`. Only integers need their `dtype`, which says if they are signed."""
    tiled = layout.to_mgpu()
    array = np.fromiter(registers, object).reshape(tiled.registers_shape(shape))
    return mgpu.FragmentedArray(_registers=array, _layout=tiled, _is_signed=mgpu.utils.is_signed(dtype))


def scalar(value: ir.Value, dtype: Any = jnp.int32) -> mgpu.FragmentedArray:
    """What inline code returns in the layout `ptx.SCALAR`."""
    return mgpu.FragmentedArray.splat(value, (), is_signed=mgpu.utils.is_signed(dtype))


def elements(register: ir.Value) -> list[ir.Value]:
    """The scalars of a vector register."""
    return [vector.extract(register, [], [i]) for i in range(ir.VectorType(register.type).shape[0])]


def from_elements(each: Sequence[ir.Value]) -> ir.Value:
    return vector.from_elements(ir.VectorType.get((len(each),), each[0].type), each)


def interleave(even: ir.Value, odd: ir.Value) -> ir.Value:
    """The elements of two vectors, interleaved."""
    (length,) = ir.VectorType(even.type).shape
    return vector.shuffle(even, odd, [i + side for i in range(length) for side in (0, length)])


type Registers = dict[tuple[int, ...], ir.Value]


def by_offset(value: mgpu.FragmentedArray) -> Registers:
    """Each register, by how far its first element lies from the thread's first."""
    assert isinstance(value.layout, mgpu.TiledLayout)
    return {value.layout.tiling.untile_indices(i): r for i, r in np.ndenumerate(value.registers)}


def assemble(
    shape: tuple[int, ...], layout: Layout, register: Callable[..., Any], dtype: Any = jnp.float32
) -> mgpu.FragmentedArray:
    """The inverse of `by_offset`: `register(*offsets)` gives each register."""
    tiled = layout.to_mgpu()
    offsets = map(tiled.tiling.untile_indices, np.ndindex(tiled.registers_shape(shape)))
    return fragments([register(*at) for at in offsets], shape, layout, dtype)


def words(register: ir.Value) -> list[ir.Value]:
    """The bits of a vector register, 32 at a time."""
    count = mgpu.bitwidth(register.type) // 32
    packed = vector.bitcast(ir.VectorType.get((count,), ir.IntegerType.get_signless(32)), register)
    return elements(packed)


def from_words(each: list[ir.Value], dtype: Any) -> ir.Value:
    packed = from_elements(each)
    count = 4 * len(each) // jnp.dtype(dtype).itemsize
    return vector.bitcast(ir.VectorType.get((count,), mgpu.utils.dtype_to_ir_type(dtype)), packed)


def float_block(
    shape: tuple[int, int], text: str, constraints: Sequence[str], *operands: ir.Value
) -> mgpu.FragmentedArray:
    """For inline code: instructions whose results, `$0` onwards, are a float32 block in `Layout.WGMMA`."""
    count = math.prod(shape) // WARPGROUP_SIZE
    floats = ptx.asm([ir.F32Type.get()] * count, text, ",".join([*["=f"] * count, *constraints]), *operands)
    return fragments(
        [from_elements(pair) for pair in itertools.batched(floats, 2)], shape, plgpu.Layout.WGMMA
    )
