"""A warpgroup's GEMM on `ldmatrix` and `mma.sync`, which every GPU from sm_80 has.

A tile in shared memory is `[subtiles, rows, 64]` of 16 bits. The 16-byte chunks of a row are swizzled by its
number modulo 8, here and in `cp_async.copy_tile`, so the refs have no transform. With the four warps one
above another, an accumulator is in `Layout.WGMMA`, and can be the left operand of the next GEMM.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.typing import DTypeLike
from jaxlib.mlir.dialects import arith

from pallas_kernels import target
from pallas_kernels.primitives import layouts, masked, ptx
from pallas_kernels.primitives.indexing import divide
from pallas_kernels.primitives.layouts import SWIZZLE_COLUMNS, WARPS, WGMMA, Layout, Ref
from pallas_kernels.primitives.ldmatrix import swizzled
from pallas_kernels.primitives.mma_sync import mma
from pallas_kernels.primitives.ptx import READ, SCALAR, WRITE, Block, inline
from pallas_kernels.primitives.warp import thread_offset
from pallas_kernels.primitives.wgmma import SWIZZLE_BYTES

ATOM = 16  # the rows and the columns of one `ldmatrix.x4`

type Fragments = Callable[[int, int], Sequence[ir.Value]]  # a thread's words of the atom at an extent and a k


def buffers(count: Sequence[int], rows: int, columns: int, dtype: DTypeLike) -> Any:
    """Shared memory for `count` tiles."""
    return plgpu.SMEM((*count, columns // SWIZZLE_COLUMNS, rows, SWIZZLE_COLUMNS), dtype)


class MmaTile(NamedTuple):
    """A tile, as `[extent, k]` if `k_minor` and else `[k, extent]`.

    With `parts`, it is only number `part` of so many equal runs of the tile's columns.
    """

    tile: Ref
    k_minor: bool
    part: jax.Array | int = 0
    parts: int = 1

    @property
    def columns(self) -> int:
        return self.tile.shape[0] * SWIZZLE_COLUMNS // self.parts

    @property
    def shape(self) -> tuple[int, int]:
        rows = self.tile.shape[1]
        return (rows, self.columns) if self.k_minor else (self.columns, rows)

    def windows(self) -> list[Ref]:
        """For the interpreter: its columns of each subtile."""
        width = min(self.columns, SWIZZLE_COLUMNS)
        starts = (jnp.int32(self.part * self.columns + i) for i in range(0, self.columns, width))
        places = (divide(start, SWIZZLE_COLUMNS) for start in starts)
        return [self.tile.at[subtile, :, pl.ds(column, width)] for subtile, column in places]

    def read(self) -> jax.Array:
        """For the interpreter: `[extent, k]`."""
        whole = jnp.concatenate([window[...] for window in self.windows()], axis=1)
        return whole if self.k_minor else whole.T


class WarpGrid(NamedTuple):
    """How the four warps share a result, whose atoms they take in turn along each axis."""

    down: int
    across: int

    @staticmethod
    def for_shape(rows: int, columns: int) -> "WarpGrid":
        """The one whose warps load least, which is the one that makes their shares most nearly square."""
        grids = [WarpGrid(down, WARPS // down) for down in (4, 2, 1)]
        fitting = (x for x in grids if rows % (ATOM * x.down) == columns % (ATOM * x.across) == 0)
        return min(fitting, key=lambda x: rows // x.down + columns // x.across)

    @property
    def layout(self) -> Layout:
        tiles = (ATOM * self.down, ATOM * self.across), (ATOM, ATOM), (8, 8), (2,)
        return WGMMA if self.across == 1 else layouts.tiled_layout(tiles, (-7, -6), (-3, -2))

    def zeros(self, rows: int, columns: int) -> jax.Array:
        return plgpu.layout_cast(jnp.zeros((rows, columns), jnp.float32), self.layout)


STACKED = WarpGrid(WARPS, 1)


def _addresses(x: MmaTile, memref: ir.Value, part: ir.Value, own: ir.Value) -> Callable[..., tuple[Any, str]]:
    """For a row and a column that add to this thread's `own` bytes: a register, and PTX that sets `at`.

    The swizzle is in the PTX because LLVM would compute every address before the loop, and spill them.
    """
    stride = 2 * ir.MemRefType(memref.type).get_strides_and_offset()[0][0]
    first, size = arith.muli(part, ptx.int32(2 * x.columns)), ptx.int32(SWIZZLE_BYTES)
    own = arith.xori(swizzled(own, SWIZZLE_BYTES), arith.remui(first, size))
    start = arith.addi(ptx.shared_address(memref), arith.muli(arith.divui(first, size), ptx.int32(stride)))
    address = arith.addi(start, own)

    def locate(row: int, column: int, operand: int) -> tuple[ir.Value, str]:
        subtile, column = divmod(column, SWIZZLE_COLUMNS)
        offset = subtile * stride + row * SWIZZLE_BYTES
        return address, f".reg .b32 at; xor.b32 at, ${operand}, {2 * column}; add.u32 at, at, {offset};"

    return locate


def _fragments(x: MmaTile, given: Sequence[ir.Value], grid: WarpGrid, is_left: bool) -> Fragments:
    """`given` are its memref and its part. The words come in the order in which `mma` takes them."""
    along, deep = (8 * SWIZZLE_BYTES, 16) if x.k_minor else (16, 8 * SWIZZLE_BYTES)  # bytes to eight more
    bits = grid.across.bit_length() - 1
    halves, warps = ((along, deep), (5 + bits, 2 - bits)) if is_left else ((deep, along), (5, bits))
    own = thread_offset((0, 3, SWIZZLE_BYTES), (3, 1, halves[0]), (4, 1, halves[1]), (*warps, 2 * along))
    locate = _addresses(x, given[0], given[1], own)
    instruction = f"ldmatrix.sync.aligned.m8n8.x4{'' if x.k_minor else '.trans'}.shared.b16"

    @functools.cache
    def load(extent: int, k: int) -> Sequence[ir.Value]:
        address, text = locate(*((extent, k) if x.k_minor else (k, extent)), 4)
        return ptx.asm(f"{{ {text} {instruction} {ptx.listed(0, 4)}, [at]; }}", "=r,=r,=r,=r,r", address)

    return load


def _held(block: Block) -> Fragments:
    own = ptx.by_offset(block)
    return lambda row, k: [ptx.words(own[row + i, k + j])[0] for j in (0, 8) for i in (0, 8)]


def multiply(
    a: MmaTile | jax.Array, b: MmaTile, acc: jax.Array | None = None, grid: WarpGrid = STACKED
) -> jax.Array:
    """`acc + a·bᵀ` in float32, in `grid`'s layout. An `a` in registers needs the default grid."""
    if target.current().interpreted:
        left = a.read() if isinstance(a, MmaTile) else a
        result = lax.dot(left.astype(jnp.float32), b.read().T.astype(jnp.float32), precision="highest")
        return result if acc is None else acc + result

    (rows, depth), columns, layout = a.shape, b.shape[0], grid.layout
    left, types = ((a.tile, jnp.int32(a.part)), (READ, SCALAR)) if isinstance(a, MmaTile) else (a, WGMMA)

    @inline(types, (READ, SCALAR), layout, returns=ptx.array((rows, columns), jnp.float32, layout))
    def issue(left: Any, right: Any, acc: Block | None) -> Callable[..., ir.Value]:
        of_a = _fragments(a, left, grid, True) if isinstance(a, MmaTile) else _held(left)
        of_b = _fragments(b, right, grid, False)
        given, sums = {} if acc is None else ptx.by_offset(acc), {}
        steps = range(0, depth, ATOM), range(0, columns, ATOM * grid.across), range(0, rows, ATOM * grid.down)
        for k, n, m in itertools.product(*steps):
            x, y = of_a(m, k), of_b(n, k)
            for j, words in ((n, y[:2]), (n + 8, y[2:])):
                start = sums[m, j] if k else ptx.elements(given[m, j], given[m + 8, j]) if given else None
                sums[m, j] = mma(start, (x[::2], x[1::2]), words, b.tile.dtype, range(ATOM))
        return lambda m, n: ptx.from_elements(sums[m - m % ATOM, n][m % ATOM // 4 :][:2])

    return issue(left, (b.tile, jnp.int32(b.part)), acc)


def write(tile_smem: Ref, value: jax.Array, part: jax.Array | int = 0) -> None:
    """Stores `value`, in `Layout.WGMMA`, as that `part` of the tile's columns."""
    place = MmaTile(tile_smem, True, part, tile_smem.shape[0] * SWIZZLE_COLUMNS // value.shape[1])
    if target.current().interpreted:
        for window, piece in zip(windows := place.windows(), jnp.split(value, len(windows), 1), strict=True):
            window[...] = piece
        return

    @inline(WRITE, SCALAR, WGMMA)
    def store(memref: ir.Value, part: ir.Value, block: Block) -> None:
        own = thread_offset((0, 2, 4), (2, 3, SWIZZLE_BYTES), (5, 2, ATOM * SWIZZLE_BYTES))
        locate = _addresses(place, memref, part, own)
        for (row, column), pair in ptx.by_offset(block).items():
            address, text = locate(row, column, 0)
            ptx.asm(f"{{ {text} st.shared.b32 [at], $1; }}", "r,r", address, *ptx.words(pair))

    store(tile_smem, jnp.int32(part), value)


def store(
    gmem: Ref, value: jax.Array, row: jax.Array, column: jax.Array, end: jax.Array, grid: WarpGrid
) -> None:
    """Writes a result from `row` to at most `end`, and from a `column` that is a multiple of its width."""
    (height, width), count = value.shape, jnp.minimum(end - row, len(value))
    if target.current().interpreted:  # A slice has a static size, so there is one for each bit of the count.
        for size in (2**i for i in range(min(height, gmem.shape[0]).bit_length())):
            first = count & -2 * size
            place = gmem.at[pl.ds(row + first, size)], (0, column // width)
            rows = lax.dynamic_slice_in_dim(value, first, size)
            pl.when(count & size > 0)(functools.partial(masked.store, *place, rows, None))
        return

    @inline(WRITE, SCALAR, grid.layout)
    def write(memref: ir.Value, scalars: Sequence[ir.Value], block: Block) -> None:
        count, *index = scalars
        top = arith.index_castui(ptx.integer(32), next(iter(block.layout.thread_idxs(value.shape)))[0])
        places = masked.vectors(window, memref, index, value.shape, grid.layout)
        for ((down, _), pair), (address, inside) in zip(ptx.by_offset(block).items(), places, strict=True):
            is_own = arith.cmpi(arith.CmpIPredicate.sgt, arith.subi(count, top), ptx.int32(down))
            ptx.store(pair, address, arith.andi(inside, is_own))

    window = gmem.at[pl.ds(row, height)]
    write(window, (count, jnp.int32(0), divide(column, width)[0]), value)
