"""Inline code, which is PTX and MLIR within a Pallas kernel, and the registers and addresses it works on.

Every block of it in the package is a function under `inline`, and all of its PTX goes through `asm`.
"""

import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.typing import DTypeLike
from jaxlib.mlir.dialects import arith, llvm, vector

from pallas_kernels import target
from pallas_kernels.primitives.layouts import WARPGROUP_SIZE, Layout

type Block = mgpu.FragmentedArray  # how inline code sees an array: as one thread's vector registers

EVICT_FIRST = ".cs"  # the cache hint for data that is used once
ELECT_ONE = ".reg .pred one; elect.sync _|one, -1;"  # `one` is then true in one lane of the warp.
# Instructions that threads execute together. LLVM may move or duplicate volatile code across divergent
# branches, unless it is marked convergent.
_CONVERGENT = re.compile(r"\.sync\b|\.aligned\b|\bbar\.|\bbarrier\.|\bmbarrier\.")
_RESULT_TYPES = {"=h": "i16", "=r": "i32", "=f": "f32"}


def read_only(transforms: tuple[Any, ...] = ()) -> plgpu.RefType:
    """The type of a ref that inline code only reads, which JAX 0.12 must be told and 0.11 cannot be."""
    options = {"write": False} if hasattr(plgpu.RefType, "write") else {}
    return plgpu.RefType(transforms, **options)


READ, WRITE = read_only(), plgpu.RefType()
SCALAR = plgpu.Layout.WG_SPLAT(())  # the layout in which inline code takes and returns one number


def array(shape: tuple[int, ...], dtype: DTypeLike, layout: Layout) -> plgpu.ShapeDtypeStruct:
    """The type of a result of inline code."""
    return plgpu.ShapeDtypeStruct(shape, jnp.dtype(dtype), layout)


def _result(kind: Any, value: Any) -> Block:
    is_signed = mgpu.utils.is_signed(kind.dtype)
    if isinstance(value, mgpu.FragmentedArray):
        return value
    if kind.layout is SCALAR:
        return mgpu.FragmentedArray.splat(value, (), is_signed=is_signed)
    layout = kind.layout.to_mgpu()
    shape = layout.registers_shape(kind.shape)
    if callable(value):
        value = itertools.starmap(value, map(layout.tiling.untile_indices, np.ndindex(shape)))
    registers = np.fromiter(value, object).reshape(shape)
    return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=is_signed)


def inline(*arg_types: Any, returns: Any = None) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Makes a function of MLIR values callable from a kernel, as `plgpu.inline_mgpu` does.

    Args:
      arg_types: for all the leaves of each argument, a ref's type or an array's layout. The function gets
        a ref as a memref, a `SCALAR` as a value, and any other array as a `Block`.
      returns: a pytree of `array`s. For each, the function gives a `SCALAR`'s value, a `Block`, the thread's
        registers in order, or a function that gives each register from its key in `by_offset`.
    """

    def call(function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        types = jax.tree.broadcast(arg_types, args)

        def lower(_: Any, *values: Any) -> Any:
            values = jax.tree.map(lambda kind, x: x.registers.item() if kind is SCALAR else x, types, values)
            return jax.tree.map(_result, returns, function(*values))

        return plgpu.inline_mgpu(arg_types=types, return_type=returns)(lower)(*args)

    return lambda function: lambda *args: call(function, args)


def asm(text: str, constraints: str = "", *operands: ir.Value, pure: bool = False) -> list[ir.Value]:
    """Inline PTX, and a result for each constraint with an "=". It is volatile unless it is `pure`."""
    results = [ir.Type.parse(_RESULT_TYPES[each]) for each in re.findall("=.", constraints)]
    kind = results[0] if results else ir.Type.parse("!llvm.void")
    if len(results) > 1:
        kind = llvm.StructType.get_literal(results)
    effects: Any = dict(has_side_effects=not pure, convergent=bool(_CONVERGENT.search(text)))
    value: Any = llvm.inline_asm(kind, operands, text, constraints, **effects)
    if len(results) > 1:
        return [llvm.extractvalue(result, value, [i]) for i, result in enumerate(results)]
    return [value] if results else []


def execute(text: str, constraints: str = "") -> None:
    """From a kernel: runs instructions that have no operands. The interpreter skips them."""

    @inline()
    def instructions() -> None:
        asm(text, constraints)

    if not target.current().interpreted:
        instructions()


def on_scalars(text: str, *args: Any) -> None:
    """From a kernel: runs instructions on int32 scalars and the addresses of ref slices, as `$0` onwards."""
    is_ref = [hasattr(x, "transforms") for x in args]

    @inline(*(WRITE if each else SCALAR for each in is_ref))
    def instructions(*values: ir.Value) -> None:
        operands = (pointer(x) if each else x for x, each in zip(values, is_ref, strict=True))
        asm(f"{{ {text} }}", ",".join("l" if each else "r" for each in is_ref), *operands)

    instructions(*args)


def listed(first: int, count: int) -> str:
    """Adjacent operands, as a PTX vector."""
    return "{" + ", ".join(f"${i}" for i in range(first, first + count)) + "}"


integer = ir.IntegerType.get_signless


def int32(value: int) -> ir.Value:
    return mgpu.c(value, integer(32))


def int64(value: int) -> ir.Value:
    return mgpu.c(value, integer(64))


def vector_type(length: int, dtype: DTypeLike) -> ir.VectorType:
    return ir.VectorType.get((length,), mgpu.utils.dtype_to_ir_type(dtype))


def warpgroup_thread() -> ir.Value:
    """The thread's index in its warpgroup."""
    return arith.remui(mgpu.thread_idx(), int32(WARPGROUP_SIZE))


def pointer(memref: ir.Value, offset: ir.Value | None = None) -> ir.Value:
    """Where a ref starts, or else its element number `offset`."""
    start, element = mgpu.utils.memref_ptr(memref), ir.MemRefType(memref.type).element_type
    return start if offset is None else mgpu.utils.getelementptr(start, [offset], element)


def shared_address(memref: ir.Value) -> ir.Value:
    """Where a ref starts in shared memory, in 32 bits."""
    return llvm.ptrtoint(integer(32), pointer(memref))


def elements(*registers: ir.Value) -> list[ir.Value]:
    """The scalars of vector registers."""
    return [vector.extract(r, [], [i]) for r in registers for i in range(ir.VectorType(r.type).shape[0])]


def from_elements(each: Sequence[ir.Value]) -> ir.Value:
    return vector.from_elements(ir.VectorType.get((len(each),), each[0].type), each)


def vectors(each: Iterable[ir.Value], length: int) -> list[ir.Value]:
    """Scalars, `length` to a register."""
    return [from_elements(group) for group in itertools.batched(each, length)]


def words(register: ir.Value) -> list[ir.Value]:
    """The bits of a vector register, 32 at a time."""
    return elements(vector.bitcast(vector_type(mgpu.bitwidth(register.type) // 32, jnp.int32), register))


def from_words(each: Sequence[ir.Value], dtype: DTypeLike) -> ir.Value:
    return vector.bitcast(vector_type(4 * len(each) // jnp.dtype(dtype).itemsize, dtype), from_elements(each))


def interleave(even: ir.Value, odd: ir.Value) -> ir.Value:
    """The elements of two vectors, interleaved."""
    (length,) = ir.VectorType(even.type).shape
    return vector.shuffle(even, odd, [i + side for i in range(length) for side in (0, length)])


def by_offset(block: Block) -> dict[tuple[int, ...], ir.Value]:
    """Each register, by how far its first element lies from the thread's first."""
    assert isinstance(block.layout, mgpu.TiledLayout)
    return {block.layout.tiling.untile_indices(i): r for i, r in np.ndenumerate(block.registers)}


def access(kind: ir.Type) -> tuple[ir.VectorType, str, str]:
    """The registers that hold a vector of 1 to 16 bytes, its type in PTX, and their constraint letter."""
    bits = mgpu.bitwidth(kind)
    word, count = min(bits, 32), max(bits // 32, 1)
    suffix = f".v{count}.b32" if count > 1 else f".b{word}"
    return ir.VectorType.get((count,), integer(word)), suffix, "r" if word == 32 else "h"


def load(kind: ir.VectorType, address: ir.Value, predicate: ir.Value, hint: str = "") -> ir.Value:
    """The vector at `address` where `predicate` holds, and zeros elsewhere. `hint` is a cache operator."""
    packed, suffix, letter = access(kind)
    (count,), register = packed.shape, integer(32 if letter == "r" else 16)
    values = asm(
        f"@${count + 1} ld.global{hint}{suffix} {listed(0, count)}, [${count}];",
        ",".join([f"={letter}"] * count + ["l", "b", *map(str, range(count))]),
        *(address, predicate, *[mgpu.c(0, register)] * count),
    )
    if register != packed.element_type:
        values = [arith.trunci(packed.element_type, value) for value in values]
    return vector.bitcast(kind, from_elements(values))


def store(value: ir.Value, address: ir.Value, predicate: ir.Value, hint: str = "") -> None:
    """Writes the vector `value` to `address` where `predicate` holds."""
    packed, suffix, letter = access(value.type)
    values = elements(vector.bitcast(packed, value))
    if mgpu.bitwidth(packed) == 8:
        values = [arith.extui(integer(16), values[0])]
    text = f"@$1 st.global{hint}{suffix} [$0], {listed(2, len(values))};"
    asm(text, "l,b" + f",{letter}" * len(values), address, predicate, *values)


def load_matrices(
    address: ir.Value, offset: int | None = None, *, transposed: bool = False
) -> list[ir.Value]:
    """A thread's word of each of four 8×8 matrices in shared memory. Each lane's `address` names one row."""
    place = "$4" if offset is None else f"$4+{offset}"
    text = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16 {{$0, $1, $2, $3}}, [{place}];"
    return asm(text, "=r,=r,=r,=r,r", address)
