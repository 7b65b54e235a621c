"""`mma.sync` on operands in registers. Each warp of a warpgroup sums over its own 64 of a K chunk.

The order of a sum is free, so the operands may be in either of two layouts, as long as both are in the same
one. The interpreter also keeps each warp's sums apart, so that it runs the reduction across warps.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, math

from pallas_kernels import target
from pallas_kernels.primitives import layouts, ptx
from pallas_kernels.primitives.indexing import iota
from pallas_kernels.primitives.layouts import WARPS, WGMMA, Layout
from pallas_kernels.primitives.ptx import Block, inline
from pallas_kernels.primitives.warp import shuffle, thread_offset

WARP_K = 64
K_CHUNK = WARPS * WARP_K  # the extent along K of one `multiply`

# For operands `[m or n, K_CHUNK]`. A thread holds two of every eight along K, or else 16 adjacent ones.
IN_ORDER = layouts.tiled_layout(((8, K_CHUNK), (8, 64), (8, 8), (2,)), (-6,), (-3, -2))
ADJACENT = layouts.tiled_layout(((8, K_CHUNK), (8, 64), (16,)), (-4,), (-3, -2))
ONE_ROW = layouts.tiled_layout(((1, K_CHUNK), (64,), (16,), (2,)), (-4,), (-2, -3))  # for `spread`
SUMS = layouts.tiled_layout(((WARPS, 8, 8), (2, 8), (1,)), (-6,), (-2, -5))  # for `[warp, m, n]`


def zeros(rows: int, outputs: int) -> jax.Array:
    return plgpu.layout_cast(jnp.zeros((WARPS, rows, outputs), jnp.float32), SUMS)


def transpose_lanes(word: ir.Value) -> ir.Value:
    """For inline code: lane `4g + t` takes the word of lane `8t + g`.

    Only eight adjacent lanes can load a whole cache line together, but `mma` sums over four adjacent lanes.
    """
    return shuffle(word, thread_offset((0, 2, 8), (2, 3, 1)))


def mma(
    sums: list[ir.Value] | None, a: Sequence[Sequence[ir.Value]], b: Sequence[ir.Value], dtype: Any, ks: range
) -> list[ir.Value]:
    """For inline code: a thread's four `sums` (or zeros) of a 16×8 tile, plus `a·bᵀ` over `ks`.

    `a` has the thread's words for two rows, and `b` for one.
    """
    kind = "bf16" if dtype == jnp.bfloat16 else "f16"
    instruction = (
        f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 "
        "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
    )
    sums = sums or [mgpu.c(0, ir.F32Type.get())] * 4
    for k in range(ks.start // 8, ks.stop // 8, 2):
        operands = a[0][k], a[1][k], a[0][k + 1], a[1][k + 1], b[k], b[k + 1]
        sums = ptx.asm(instruction, "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f", *operands, *sums)
    return sums


def _words_by_row(value: Block) -> dict[int, list[ir.Value]]:
    rows = {}
    for (row, _), register in ptx.by_offset(value).items():
        rows.setdefault(row, []).extend(ptx.words(register))
    return rows


def _by_warp(x: jax.Array) -> jax.Array:
    return x.astype(jnp.float32).reshape(len(x), WARPS, WARP_K)


def _map_tiles(sums: Block, update: Callable[..., list[ir.Value]]) -> Callable[..., ir.Value]:
    """Maps `update(four, row, outputs)` over a thread's part of each tile of 8 rows by 16 outputs."""
    total = {at[1:]: ptx.elements(register)[0] for at, register in ptx.by_offset(sums).items()}
    for row, first in itertools.product(range(0, sums.shape[1], 8), range(0, sums.shape[2], 16)):
        corners = [(row + i, first + n) for n in (0, 8) for i in (0, 1)]  # in `mma`'s order
        four = update([total[at] for at in corners], row, (first, first + 8))
        total.update(zip(corners, four, strict=True))
    return lambda _, *at: ptx.from_elements([total[at]])


def multiply(
    sums: jax.Array,
    w: jax.Array,
    x: jax.Array,
    order: Layout,
    scales: Sequence[jax.Array] = (),
    *,
    one_row: bool = False,
) -> jax.Array:
    """`sums` plus each warp's part of `x·wᵀ`. `w` has a multiple of 16 rows, and `x` of 8.

    Args:
      scales: a factor for the sums of each quantisation group. The groups divide a warp's K equally.
      one_row: whether only the first row's sums are wanted.
    """
    size = WARP_K // max(len(scales), 1)
    groups = [range(start, start + size) for start in range(0, WARP_K, size)]
    xs = [x] * len(groups)
    if order is ADJACENT and size < WARP_K:  # Every instruction then spans all groups, so `x` is masked.
        k = iota(x.shape, 1, order)
        xs = [jnp.where(k & WARP_K - size == ks.start, x, 0) for ks in groups]
        groups = [range(WARP_K)] * len(xs)
    if target.current().interpreted:
        for each, ks, scale in zip(xs, groups, scales or [1], strict=True):
            operands = (_by_warp(a)[..., ks.start : ks.stop] for a in (each, w))
            sums += jnp.einsum("mwk,nwk->wmn", *operands, precision="highest") * scale
        return sums

    @inline(SUMS, order, order, SUMS, returns=ptx.array(sums.shape, jnp.float32, SUMS))
    def issue(sums: Block, w: Block, xs: list[Block], scales: Sequence[Block]) -> Callable[..., ir.Value]:
        outputs, rows = _words_by_row(w), list(map(_words_by_row, xs))
        factors = list(map(ptx.by_offset, scales))

        def add(total: list[ir.Value], row: int, pair: Sequence[int]) -> list[ir.Value]:
            a = [outputs[n] for n in pair]
            if not scales:
                return mma(total, a, rows[0][row], x.dtype, groups[0])
            for ks, b, factor in zip(groups, rows, factors, strict=True):
                unscaled = mma(None, a, b[row], x.dtype, ks)
                each = [ptx.elements(factor[0, row, n])[0] for n in pair for _ in (0, 1)]
                total = list(map(math.fma, unscaled, each, total))
            return [total[0], total[0], total[2], total[2]] if one_row else total

        return _map_tiles(sums, add)

    sums, w = plgpu.layout_cast(sums, SUMS), plgpu.layout_cast(w, order)
    return issue(sums, w, [plgpu.layout_cast(each, order) for each in xs], scales)


def spread(row: jax.Array) -> jax.Array:
    """A K chunk in `ONE_ROW` as eight rows in `ADJACENT` that add up to it.

    Row `i` has pair `i` of every eight. Until it is spread, it takes an eighth of the registers.
    """
    if target.current().interpreted:
        return jnp.where(jnp.arange(K_CHUNK)[None] // 2 % 8 == jnp.arange(8)[:, None], row, 0)

    @inline(ONE_ROW, returns=ptx.array((8, K_CHUNK), row.dtype, ADJACENT))
    def select(value: Block) -> list[ir.Value]:
        (word,), own = ptx.words(value.registers.item()), thread_offset((2, 3, 1))
        is_own = (arith.cmpi(arith.CmpIPredicate.eq, own, ptx.int32(i)) for i in range(8))
        return [ptx.from_words([arith.select(each, word, ptx.int32(0)) for each in is_own], row.dtype)]

    return select(row)


def sum_of_rows(sums: jax.Array) -> jax.Array:
    """The total of a warp's eight rows, in each of them."""
    return plgpu.layout_cast(jax.lax.broadcast_in_dim(sums.sum(1), sums.shape, (0, 2)), SUMS)


def unmix(sums: jax.Array) -> jax.Array:
    """Corrects the sums of weights that were unpacked `mixed`: output `n + 8` has a 16th of output `n`."""
    if target.current().interpreted:
        halves = sums.reshape(*sums.shape[:2], -1, 2, 8)
        return halves.at[..., 1, :].subtract(halves[..., 0, :] / 16).reshape(sums.shape)

    def subtract(four: list[ir.Value], *_: Any) -> list[ir.Value]:
        factor = mgpu.c(-1 / 16, four[0].type)
        return [*four[:2], *(math.fma(four[i], factor, four[i + 2]) for i in (0, 1))]

    correct = inline(SUMS, returns=ptx.array(sums.shape, jnp.float32, SUMS))
    return correct(lambda value: _map_tiles(value, subtract))(sums)


def sum_of_squares(x: jax.Array, outputs: int, order: Layout) -> jax.Array:
    """Each warp's part of each row's sum of squares, repeated for every output, in `SUMS`."""
    shape = (WARPS, len(x), outputs)
    if target.current().interpreted:
        return jnp.broadcast_to(jnp.square(_by_warp(x)).sum(2).T[..., None], shape)

    @inline(order, returns=ptx.array(shape, jnp.float32, SUMS))
    def diagonal(value: Block) -> Callable[..., ir.Value]:
        """The diagonal of `x·xᵀ`, whose element `2t + i` is in lane `4 (2t + i) + t`."""
        first, total = thread_offset((0, 2, 9)), {}
        for row, own in _words_by_row(value).items():
            gram = mma(None, [own] * 2, own, x.dtype, range(WARP_K))
            for i in 0, 1:
                total[row + i] = shuffle(gram[i], arith.addi(first, ptx.int32(4 * i)))
        return lambda *at: ptx.from_elements([total[at[1]]])

    return diagonal(plgpu.layout_cast(x, order))


def warp_gram(x: jax.Array) -> jax.Array:
    """`x·xᵀ` of each warp's 16 rows of `x[64, 64]`, as float32 `[64, 16]`. Both are in `Layout.WGMMA`."""
    shape = len(x), 16
    if target.current().interpreted:
        rows = x.astype(jnp.float32).reshape(WARPS, 16, -1)
        return jnp.matmul(rows, rows.mT, precision="highest").reshape(shape)

    @inline(WGMMA, returns=ptx.array(shape, jnp.float32, WGMMA))
    def issue(value: Block) -> Callable[..., ir.Value]:
        total, rows = {}, _words_by_row(value)
        for column in 0, 8:
            four = mma(None, [rows[0], rows[8]], rows[column], x.dtype, range(WARP_K))
            total[0, column], total[8, column] = ptx.vectors(four, 2)
        return lambda *at: total[at]

    return issue(x)


def gram_diagonal(gram: jax.Array) -> jax.Array:
    """Each row's sum of squares, from a sum of `warp_gram`s."""
    row, column = (iota(gram.shape, axis, WGMMA) for axis in (0, 1))
    return jnp.where(row & 15 == column, gram, 0).sum(1)
