"""Products of registers, in which each warp of a warpgroup works alone on its own 64 of the inputs.

The order of a sum is free, so both operands give a thread 16 adjacent inputs, which it can load as they lie
in memory. In the interpreter the product is a plain one.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from pallas_kernels import blocks, ptx, target
from pallas_kernels.blocks import Layout

WARPS = 4
SLAB = 256  # the inputs of one product

# ptxas moves no load past a barrier, and no arithmetic above a loop, which it cannot know to be idle.
_HOLD = """{ .reg .pred rarely; .reg .u32 now;
again: bar.warp.sync -1; mov.u32 now, %clock; setp.eq.u32 rarely, now, 0; @rarely bra again; }"""

type Registers = dict[tuple[int, ...], ir.Value]


def layout(tiles: Any, warps: tuple[int, ...], lanes: tuple[int, ...]) -> Layout:
    """With the vector along the last axis."""
    tiled = mgpu.TiledLayout(plgpu.Tiling(tiles), warps, lanes, -1, _check_canonical=False).canonicalize()
    return plgpu.Layout.TILED(tiled.tiling, tiled.warp_dims, tiled.lane_dims, tiled.vector_dim)


def operand_layout(adjacent: int = 1) -> Layout:
    """Of `[rows or outputs, inputs]`, where a thread's outputs come in runs of `adjacent`."""
    return layout(((8 * adjacent, SLAB), (adjacent, 64), (16,)), (-4,), (-5, -2))


def sums_layout(adjacent: int = 1) -> Layout:
    """Of `[warp, rows, outputs]`, likewise."""
    return layout(((WARPS, 8, 8 * adjacent), (2, adjacent), (1,)), (-6,), (-4, -5))


OPERAND, SUMS = operand_layout(), sums_layout()


def registers(value: mgpu.FragmentedArray) -> Registers:
    """Each register, by how far its first element lies from the thread's first."""
    assert isinstance(value.layout, mgpu.TiledLayout)
    return {value.layout.tiling.untile_indices(i): r for i, r in np.ndenumerate(value.registers)}


def assemble(shape: tuple[int, ...], layout: Layout, register: Callable[..., Any]) -> mgpu.FragmentedArray:
    """The inverse of `registers`, for floats."""
    tiled = layout.to_mgpu()
    array = np.empty(tiled.registers_shape(shape), object)
    for i in np.ndindex(array.shape):
        array[i] = register(*tiled.tiling.untile_indices(i))
    return mgpu.FragmentedArray(_registers=array, _layout=tiled, _is_signed=None)


def words(register: ir.Value) -> list[ir.Value]:
    count = mgpu.bitwidth(register.type) // 32
    packed = vector.bitcast(ir.VectorType.get((count,), ir.IntegerType.get_signless(32)), register)
    return [vector.extract(packed, [], [i]) for i in range(count)]


def from_words(each: list[ir.Value], dtype: Any) -> ir.Value:
    packed = vector.from_elements(ir.VectorType.get((len(each),), each[0].type), each)
    count = 4 * len(each) // jnp.dtype(dtype).itemsize
    return vector.bitcast(ir.VectorType.get((count,), mgpu.utils.dtype_to_ir_type(dtype)), packed)


def zeros(rows: int, outputs: int, adjacent: int = 1) -> jax.Array:
    return plgpu.layout_cast(jnp.zeros((WARPS, rows, outputs), jnp.float32), sums_layout(adjacent))


def hold_loads() -> None:
    """Keeps the loads so far above this point. To save registers, ptxas would put each next to its use."""
    if not target.current().interpreted:
        blocks.inline()(lambda _: ptx.statement(_HOLD, "~{memory}"))()


def _mma(sums: list[ir.Value], outputs: Sequence[ir.Value], row: ir.Value) -> list[ir.Value]:
    """Adds the products of a thread's registers for two `outputs` and one `row`: 16 by 8 in the warp."""
    f32, kind = ir.F32Type.get(), str(ir.VectorType(row.type).element_type)
    instruction = (
        f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 "
        "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
    )
    a, b = [words(output) for output in outputs], words(row)
    for k in range(0, 8, 2):
        operands = [a[0][k], a[1][k], a[0][k + 1], a[1][k + 1], b[k], b[k + 1], *sums]
        constraints = ",".join(["=f"] * 4 + ["r"] * 6 + ["f"] * 4)
        result = llvm.inline_asm(
            llvm.StructType.get_literal([f32] * 4), operands, instruction, constraints, has_side_effects=True
        )
        sums = [llvm.extractvalue(f32, result, [i]) for i in range(4)]
    return sums


def _single(value: ir.Value) -> ir.Value:
    return vector.from_elements(ir.VectorType.get((1,), value.type), [value])


def _shares(x: jax.Array) -> jax.Array:
    return x.astype(jnp.float32).reshape(len(x), WARPS, -1)


def multiply(sums: jax.Array, w: jax.Array, x: jax.Array, adjacent: int = 1) -> jax.Array:
    """`sums` plus each warp's share of `x·wᵀ`. The outputs are a multiple of 16, and the rows of 8."""
    if target.current().interpreted:
        return sums + jnp.einsum("rwk,nwk->wrn", _shares(x), _shares(w), precision="highest")
    layouts = sums_layout(adjacent), operand_layout(adjacent), OPERAND

    @blocks.inline(arg_types=layouts, return_type=plgpu.ShapeDtypeStruct(sums.shape, sums.dtype, layouts[0]))
    def issue(_: Any, *values: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        total = {at[1:]: vector.extract(r, [], [0]) for at, r in registers(values[0]).items()}
        a, b = ({at[0]: r for at, r in registers(value).items()} for value in values[1:])
        for pair, row in itertools.product(itertools.batched(a, 2), b):
            corners = [(row + i, n) for n in pair for i in (0, 1)]
            added = _mma([total[at] for at in corners], [a[n] for n in pair], b[row])
            total.update(zip(corners, added, strict=True))
        return assemble(sums.shape, layouts[0], lambda _, *at: _single(total[at]))

    return issue(*map(plgpu.layout_cast, (sums, w, x), layouts))


def squares(x: jax.Array, outputs: int) -> jax.Array:
    """Each warp's share of each row's sum of squares, repeated for every output, in `SUMS`."""
    shape = (WARPS, len(x), outputs)
    if target.current().interpreted:
        return jnp.broadcast_to(jnp.square(_shares(x)).sum(2).T[..., None], shape)

    @blocks.inline(
        arg_types=(OPERAND,), return_type=plgpu.ShapeDtypeStruct(shape, jnp.dtype("float32"), SUMS)
    )
    def diagonal(_: Any, value: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        """Of `x·xᵀ`. Row `2t + i` meets itself in lane `4 (2t + i) + t`."""
        i32, f32, total = ir.IntegerType.get_signless(32), ir.F32Type.get(), {}
        first = arith.muli(arith.andi(mgpu.utils.thread_idx(), mgpu.c(3, i32)), mgpu.c(9, i32))
        for (row, _), register in registers(value).items():
            products = _mma([mgpu.c(0, f32)] * 4, [register] * 2, register)
            for i in 0, 1:
                operands = [products[i], arith.addi(first, mgpu.c(4 * i, i32))]
                shuffle = "shfl.sync.idx.b32 $0, $1, $2, 31, -1;"
                total[row + i] = llvm.inline_asm(f32, operands, shuffle, "=f,f,r", has_side_effects=True)
        return assemble(shape, SUMS, lambda *at: _single(total[at[1]]))

    return diagonal(plgpu.layout_cast(x, OPERAND))
