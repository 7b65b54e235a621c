"""Products of registers, in which each warp of a warpgroup works alone on its own 64 of the inputs.

The order of a sum is free, so the operands may be in either of two layouts, as long as it is the same one.
In the interpreter the product is a plain one.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, math, vector

from pallas_kernels import target
from pallas_kernels.primitives import layouts, ptx
from pallas_kernels.primitives.layouts import WARPS, Layout
from pallas_kernels.primitives.registers import assemble, by_offset, words

K_CHUNK = 256  # the inputs of one product

# ptxas moves no load past a barrier, and no arithmetic above a loop, which it cannot know to be idle.
_HOLD = """{ .reg .pred rarely; .reg .u32 now;
again: bar.warp.sync -1; mov.u32 now, %clock; setp.eq.u32 rarely, now, 0; @rarely bra again; }"""


# Of `[rows or outputs, inputs]`, with two of every eight inputs to a thread, or else 16 in a run.
IN_ORDER = layouts.tiled_layout(((8, K_CHUNK), (8, 64), (8, 8), (2,)), (-6,), (-3, -2))
ADJACENT = layouts.tiled_layout(((8, K_CHUNK), (8, 64), (16,)), (-4,), (-3, -2))
SUMS = layouts.tiled_layout(((WARPS, 8, 8), (2, 8), (1,)), (-6,), (-2, -5))  # of `[warp, rows, outputs]`


def zeros(rows: int, outputs: int) -> jax.Array:
    return plgpu.layout_cast(jnp.zeros((WARPS, rows, outputs), jnp.float32), SUMS)


def hold_loads() -> None:
    """Keeps the loads so far above this point. To save registers, ptxas would put each next to its use."""
    if not target.current().interpreted:
        ptx.inline()(lambda _: ptx.statement(_HOLD, "~{memory}"))()


def _by_row(value: mgpu.FragmentedArray) -> dict[int, list[ir.Value]]:
    rows = {}
    for (row, _), register in by_offset(value).items():
        rows.setdefault(row, []).extend(words(register))
    return rows


def mma(
    sums: list[ir.Value],
    a: Sequence[Sequence[ir.Value]],
    b: Sequence[ir.Value],
    dtype: Any,
    inputs: range = range(64),
) -> list[ir.Value]:
    """Adds the products of a thread's registers for two `outputs` and one `row`: 16 by 8 in the warp."""
    f32, kind = ir.F32Type.get(), "bf16" if dtype == jnp.bfloat16 else "f16"
    instruction = (
        f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 "
        "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
    )
    for k in range(inputs.start // 8, inputs.stop // 8, 2):
        operands = [a[0][k], a[1][k], a[0][k + 1], a[1][k + 1], b[k], b[k + 1], *sums]
        constraints = ",".join(["=f"] * 4 + ["r"] * 6 + ["f"] * 4)
        result = llvm.inline_asm(
            llvm.StructType.get_literal([f32] * 4), operands, instruction, constraints, has_side_effects=True
        )
        sums = [llvm.extractvalue(f32, result, [i]) for i in range(4)]
    return sums


def shuffle(value: ir.Value, lane: ir.Value) -> ir.Value:
    """The 32-bit `value` of another lane."""
    constraints = "=f,f,r" if value.type == ir.F32Type.get() else "=r,r,r"
    instruction = "shfl.sync.idx.b32 $0, $1, $2, 31, -1;"
    return llvm.inline_asm(value.type, [value, lane], instruction, constraints, has_side_effects=True)


def exchanged(word: ir.Value) -> ir.Value:
    """Lane `4g + t` takes the word of lane `8t + g`.

    Only eight adjacent lanes can load a whole line together, but a product sums over four adjacent lanes.
    """
    i32, thread = ir.IntegerType.get_signless(32), mgpu.utils.thread_idx()
    t, g = arith.andi(thread, mgpu.c(3, i32)), arith.andi(arith.shrui(thread, mgpu.c(2, i32)), mgpu.c(7, i32))
    return shuffle(word, arith.addi(arith.muli(t, mgpu.c(8, i32)), g))


def _single(value: ir.Value) -> ir.Value:
    return vector.from_elements(ir.VectorType.get((1,), value.type), [value])


def _shares(x: jax.Array) -> jax.Array:
    return x.astype(jnp.float32).reshape(len(x), WARPS, -1)


def _unmixed(sums: list[ir.Value]) -> list[ir.Value]:
    """`mma`'s results, less the sixteenth of the first output's that the second's came with."""
    share = mgpu.c(-1 / 16, sums[0].type)
    return [*sums[:2], *(math.fma(sums[i], share, sums[i + 2]) for i in (0, 1))]


def _each_square(sums: mgpu.FragmentedArray, update: Callable[..., list[ir.Value]]) -> mgpu.FragmentedArray:
    """Maps `update(four, row, outputs)` over a thread's shares of 16 outputs by 8 rows, in `mma`'s order."""
    total = {at[1:]: vector.extract(register, [], [0]) for at, register in by_offset(sums).items()}
    for row, first in itertools.product(range(0, sums.shape[1], 8), range(0, sums.shape[2], 16)):
        corners = [(row + i, first + n) for n in (0, 8) for i in (0, 1)]
        total.update(
            zip(corners, update([total[at] for at in corners], row, (first, first + 8)), strict=True)
        )
    return assemble(sums.shape, SUMS, lambda _, *at: _single(total[at]))


def multiply(
    sums: jax.Array,
    w: jax.Array,
    x: jax.Array,
    order: Layout,
    scales: Sequence[jax.Array] = (),
    *,
    one_row: bool = False,
) -> jax.Array:
    """`sums` plus each warp's share of `x·wᵀ`. The outputs are a multiple of 16, and the rows of 8.

    Args:
      scales: for each of as many equal runs of a warp's inputs, what its sums are multiplied by.
      one_row: whether only the first row's sums are wanted.
    """
    runs = [range(64)[i * 64 // len(scales) : (i + 1) * 64 // len(scales)] for i in range(len(scales))]
    if target.current().interpreted:
        each = (
            jnp.einsum(
                "rwk,nwk->wrn", *(_shares(a)[..., run.start : run.stop] for a in (x, w)), precision="highest"
            )
            for run in runs or [range(64)]
        )
        return sum(map(jnp.multiply, each, scales or [1]), sums)
    xs = [x] * max(len(runs), 1)
    if order is ADJACENT and len(runs) > 1:  # There every instruction takes some of each 16 inputs.
        k = plgpu.broadcasted_iota(jnp.int32, x.shape, 1, layout=order)
        xs, runs = [jnp.where(k & 64 - len(run) == run.start, x, 0) for run in runs], [range(64)] * len(runs)

    @ptx.inline(
        arg_types=(SUMS, order, [order] * len(xs), [SUMS] * len(scales)),
        return_type=plgpu.ShapeDtypeStruct(sums.shape, sums.dtype, SUMS),
    )
    def issue(_: Any, sums: Any, w: Any, xs: Any, scales: Any) -> mgpu.FragmentedArray:
        outputs, rows, factors = _by_row(w), list(map(_by_row, xs)), list(map(by_offset, scales))

        def add(total: list[ir.Value], row: int, pair: Sequence[int]) -> list[ir.Value]:
            a = [outputs[n] for n in pair]
            if not runs:
                return mma(total, a, rows[0][row], x.dtype)
            for run, b, factor in zip(runs, rows, factors, strict=True):
                products = mma([mgpu.c(0, total[0].type)] * 4, a, b[row], x.dtype, run)
                each = [vector.extract(factor[0, row, n], [], [0]) for n in pair for _ in (0, 1)]
                total = list(map(math.fma, products, each, total))
            return [total[0], total[0], total[2], total[2]] if one_row else total

        return _each_square(sums, add)

    return issue(
        plgpu.layout_cast(sums, SUMS),
        plgpu.layout_cast(w, order),
        [plgpu.layout_cast(each, order) for each in xs],
        list(scales),
    )


def unmixed(sums: jax.Array) -> jax.Array:
    """The sums for weights that `codes.to_floats` left `mixed`, which it does not in the interpreter."""
    if target.current().interpreted:
        return sums
    kind = plgpu.ShapeDtypeStruct(sums.shape, sums.dtype, SUMS)
    separate = ptx.inline(arg_types=(SUMS,), return_type=kind)
    return separate(lambda _, value: _each_square(value, lambda four, *_: _unmixed(four)))(sums)


def squares(x: jax.Array, outputs: int, order: Layout) -> jax.Array:
    """Each warp's share of each row's sum of squares, repeated for every output, in `SUMS`."""
    shape = (WARPS, len(x), outputs)
    if target.current().interpreted:
        return jnp.broadcast_to(jnp.square(_shares(x)).sum(2).T[..., None], shape)

    @ptx.inline(arg_types=(order,), return_type=plgpu.ShapeDtypeStruct(shape, jnp.dtype("float32"), SUMS))
    def diagonal(_: Any, value: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        """Of `x·xᵀ`. Row `2t + i` meets itself in lane `4 (2t + i) + t`."""
        i32, f32, total = ir.IntegerType.get_signless(32), ir.F32Type.get(), {}
        first = arith.muli(arith.andi(mgpu.utils.thread_idx(), mgpu.c(3, i32)), mgpu.c(9, i32))
        for row, own in _by_row(value).items():
            products = mma([mgpu.c(0, f32)] * 4, [own] * 2, own, x.dtype)
            for i in 0, 1:
                total[row + i] = shuffle(products[i], arith.addi(first, mgpu.c(4 * i, i32)))
        return assemble(shape, SUMS, lambda *at: _single(total[at[1]]))

    return diagonal(plgpu.layout_cast(x, order))
