"""Unpacks int4 and int8 codes from shared memory into tensor-core operands."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.typing import DTypeLike
from jaxlib.mlir.dialects import arith, llvm

from pallas_kernels import target
from pallas_kernels.formulas.int_packing import QUANT_BLOCK, planes, unit, unpack
from pallas_kernels.primitives import ptx
from pallas_kernels.primitives.layouts import Ref

_MATRIX_BYTES = 128


_PLANE_BYTES = 16 * _MATRIX_BYTES


def to_floats(words: Sequence[ir.Value], dtype: DTypeLike, *, mixed: bool = False) -> list[ir.Value]:
    """From one 32-bit word of each plane, a pair of floats for each of the four nibbles, in `unit`s.

    A byte with zeros above it is a float: that many of the smallest subnormal. So one multiply-add scales it
    and takes off the codes' offset, exactly. Integer instructions run at half the rate, and are kept few:
    if int4 is `mixed`, a byte's high nibble comes with a sixteenth of the low one's integer still in it.
    """
    i32, kind = ir.IntegerType.get_signless(32), "bf16x2" if dtype == jnp.bfloat16 else "f16x2"
    pair = ir.VectorType.get((2,), mgpu.utils.dtype_to_ir_type(dtype))

    def instruction(text: str, *operands: ir.Value) -> ir.Value:
        return llvm.inline_asm(i32, list(operands), text, "=r" + ",r" * len(operands))

    def floats(code: ir.Value, zero: int, worth: int = 1) -> ir.Value:
        constants = np.repeat([2.0 ** (jnp.finfo(dtype).maxexp - 1), -zero * unit(dtype)], 2) / worth
        factor, offset = (mgpu.c(int(both), i32) for both in constants.astype(dtype).view(np.int32))
        return mgpu.utils.bitcast(instruction(f"fma.rn.{kind} $0, $1, $2, $3;", code, factor, offset), pair)

    def byte(word: ir.Value, i: int) -> ir.Value:
        return instruction(f"prmt.b32 $0, $1, 0, {0x4240 + 0x101 * i};", word)

    def nibble(word: ir.Value, worth: int) -> ir.Value:
        return floats(arith.andi(word, mgpu.c(0xF000F * worth, i32)), 8 * worth, worth)

    if len(words) == 2:
        (low, high), four = words, mgpu.c(4, i32)
        nibbles = (low, arith.shli(high, four)), (arith.shrui(low, four), high)
        # The table 0xe4 takes the first operand's bits where the mask is set, and else the second's.
        whole = [instruction("lop3.b32 $0, $1, $2, 0x0f0f0f0f, 0xe4;", *both) for both in nibbles]
        return [floats(byte(word, i), 128) for i in (0, 1) for word in whole]
    if mixed:
        return [
            x for b in (byte(words[0], 0), byte(words[0], 1)) for x in (nibble(b, 1), floats(b, 0x88, 16))
        ]
    return [nibble(half, worth) for half in (words[0], byte(words[0], 1)) for worth in (1, 16)]


def operand(block_smem: Ref, dtype: DTypeLike, *, transposed: bool) -> jax.Array:
    """One block's integers as `[n, k]`, or if `transposed` as `[k, n]`: `unit`s in `Layout.WGMMA`."""
    if target.current().interpreted:
        integers = unpack(block_smem[...][None, None]).astype(dtype) * unit(dtype)
        return integers if transposed else integers.T
    shape = (QUANT_BLOCK, QUANT_BLOCK)

    @ptx.inline(
        arg_types=(ptx.read_only(),),
        return_type=plgpu.ShapeDtypeStruct(shape, jnp.dtype(dtype), plgpu.Layout.WGMMA),
    )
    def read(_: Any, memref: ir.Value) -> mgpu.FragmentedArray:
        i32, layout = ir.IntegerType.get_signless(32), mgpu.WGMMA_LAYOUT

        # Each warp takes a row of the operand's squares, and each lane points to one row of one matrix.
        address, thread = ptx.shared_address(memref), mgpu.utils.thread_idx()
        by_square, by_warp = (4, 1) if transposed else (1, 4)
        for low, mask, size in (0, 7, 16), (3, 3, by_square * _MATRIX_BYTES), (5, 3, by_warp * _MATRIX_BYTES):
            field = arith.andi(arith.shrui(thread, mgpu.c(low, i32)), mgpu.c(mask, i32))
            address = arith.addi(address, arith.muli(field, mgpu.c(size, i32)))

        starts = (mgpu.c(i * _PLANE_BYTES, i32) for i in range(planes(block_smem)))
        loaded = [ptx.load_matrices(arith.addi(address, start), transposed=transposed) for start in starts]
        registers = np.empty(layout.registers_shape(shape), object)
        squares = [to_floats(words, dtype) for words in zip(*loaded, strict=True)]
        for register in np.ndindex(registers.shape):
            row, column = layout.tiling.untile_indices(register)
            k_half, n_half = (i // 8 % 2 for i in ((row, column) if transposed else (column, row)))
            registers[register] = squares[column // 16][2 * k_half + n_half]
        return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=None)

    return read(block_smem)
