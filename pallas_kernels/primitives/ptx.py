"""Inline PTX and its operands. Every block of it in the package goes through `asm`."""

import re
from collections.abc import Sequence
from typing import Any

from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from pallas_kernels.primitives.layouts import WARPGROUP_SIZE

EVICT_FIRST = ".cs"  # the cache hint for data that is used once
SCALAR = plgpu.Layout.WG_SPLAT(())  # the layout in which inline code takes and returns one number
ELECT_ONE = ".reg .pred one; elect.sync _|one, -1;"  # `one` is then true in one lane of the warp.
# Instructions that threads execute together. LLVM may move or duplicate volatile code across divergent
# branches, unless it is marked convergent.
_CONVERGENT = re.compile(r"\.sync\b|\.aligned\b|\bbar\.|\bbarrier\.|\bmbarrier\.")


def int32(value: int) -> ir.Value:
    return mgpu.c(value, ir.IntegerType.get_signless(32))


def shared_address(memref: ir.Value) -> ir.Value:
    """Where a ref starts in shared memory, in 32 bits."""
    return llvm.ptrtoint(ir.IntegerType.get_signless(32), mgpu.utils.memref_ptr(memref))


def asm(
    results: Sequence[ir.Type], text: str, constraints: str, *operands: ir.Value, pure: bool = False
) -> list[ir.Value]:
    """Inline PTX whose `results` are `$0` onwards. It is volatile unless it is `pure`."""
    kind = results[0] if results else ir.Type.parse("!llvm.void")
    if len(results) > 1:
        kind = llvm.StructType.get_literal(list(results))
    effects: Any = dict(has_side_effects=not pure, convergent=bool(_CONVERGENT.search(text)))
    value: Any = llvm.inline_asm(kind, operands, text, constraints, **effects)
    if len(results) > 1:
        return [llvm.extractvalue(result, value, [i]) for i, result in enumerate(results)]
    return [value] if results else []


def statement(instruction: str, constraints: str = "", *operands: ir.Value) -> None:
    """Volatile inline PTX with no results."""
    asm((), instruction, constraints, *operands)


def _words(kind: ir.Type) -> tuple[ir.VectorType, str, str]:
    """The registers that hold a vector of 1 to 16 bytes, its type in PTX, and their constraint letter."""
    bits = mgpu.bitwidth(kind)
    word, count = min(bits, 32), max(bits // 32, 1)
    suffix = f".v{count}.b32" if count > 1 else f".b{word}"
    return ir.VectorType.get((count,), ir.IntegerType.get_signless(word)), suffix, "r" if word == 32 else "h"


def load(kind: ir.VectorType, address: ir.Value, predicate: ir.Value, hint: str = "") -> ir.Value:
    """The vector at `address` where `predicate` holds, and zeros elsewhere. `hint` is a cache operator."""
    words, suffix, letter = _words(kind)
    (count,) = words.shape
    register = ir.IntegerType.get_signless(32 if letter == "r" else 16)
    targets = ", ".join(f"${i}" for i in range(count))
    values = asm(
        [register] * count,
        f"@${count + 1} ld.global{hint}{suffix} {{{targets}}}, [${count}];",
        ",".join([f"={letter}"] * count + ["l", "b", *map(str, range(count))]),
        *(address, predicate, *[mgpu.c(0, register)] * count),
    )
    if register != words.element_type:
        values = [arith.trunci(words.element_type, value) for value in values]
    return vector.bitcast(kind, vector.from_elements(words, values))


def store(value: ir.Value, address: ir.Value, predicate: ir.Value, hint: str = "") -> None:
    """Writes the vector `value` to `address` where `predicate` holds."""
    words, suffix, letter = _words(value.type)
    (count,) = words.shape
    packed = vector.bitcast(words, value)
    values = [vector.extract(packed, [], [i]) for i in range(count)]
    if mgpu.bitwidth(words) == 8:
        values = [arith.extui(ir.IntegerType.get_signless(16), values[0])]
    sources = ", ".join(f"${i + 2}" for i in range(count))
    constraints = ",".join(["l", "b"] + [letter] * count)
    statement(f"@$1 st.global{hint}{suffix} [$0], {{{sources}}};", constraints, address, predicate, *values)


def load_matrices(
    address: ir.Value, offset: int | None = None, *, transposed: bool = False
) -> list[ir.Value]:
    """A thread's word of each of four 8×8 matrices in shared memory. Each lane's `address` names one row."""
    i32, place = ir.IntegerType.get_signless(32), "$4" if offset is None else f"$4+{offset}"
    text = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16 {{$0, $1, $2, $3}}, [{place}];"
    return asm([i32] * 4, text, "=r,=r,=r,=r,r", address)


def read_only(transforms: tuple[Any, ...] = ()) -> plgpu.RefType:
    """The type of a ref that inline code only reads, which JAX 0.12 must be told and 0.11 cannot be."""
    options = {"write": False} if hasattr(plgpu.RefType, "write") else {}
    return plgpu.RefType(transforms, **options)


# Its annotations say that the decorated function is called as it is written, which it is not.
inline: Any = plgpu.inline_mgpu


def on_scalars(text: str, *args: Any) -> None:
    """Runs instructions on int32 scalars and on the addresses of slices of refs, as `$0` onwards."""

    @inline(arg_types=[plgpu.RefType() if hasattr(x, "transforms") else SCALAR for x in args])
    def instructions(_: Any, *args: Any) -> None:
        values = [mgpu.utils.memref_ptr(x) if isinstance(x, ir.Value) else x.registers.item() for x in args]
        constraints = ",".join("l" if isinstance(x, ir.Value) else "r" for x in args)
        statement(f"{{ {text} }}", constraints, *values)

    instructions(*args)


def listed(first: int, count: int) -> str:
    """Adjacent operands, as a PTX vector."""
    return "{" + ", ".join(f"${i}" for i in range(first, first + count)) + "}"


def warpgroup_thread() -> ir.Value:
    """For inline code: the thread's index in its warpgroup."""
    return arith.remui(mgpu.thread_idx(), int32(WARPGROUP_SIZE))
