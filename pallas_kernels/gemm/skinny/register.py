"""The kernel for small weights, which is bound by one trip to memory.

Each warp loads its share straight into registers, with no descriptor to fetch first and no ring to set up.
The order of a sum is free, so a thread takes 16 adjacent inputs: one 16-byte load of stored codes.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith

from pallas_kernels import target
from pallas_kernels.formulas import int_packing
from pallas_kernels.formulas.int_packing import QUANT_BLOCK, PackedInts
from pallas_kernels.gemm.skinny.heuristics import SkinnyPlan
from pallas_kernels.gemm.skinny.problem import Dense, Matrix, Operand, Site, SkinnyGemm
from pallas_kernels.gemm.skinny.reduce import Totals
from pallas_kernels.primitives import dequantize, l2_prefetch, layouts, masked, ptx, registers
from pallas_kernels.primitives.indexing import divide
from pallas_kernels.primitives.layouts import WARPS, Layout, Ref
from pallas_kernels.primitives.mma_sync import ADJACENT, K_CHUNK, SUMS

# Of `[blocks of k, 1, squares of n, 256]`: a warp to a block, and a lane to a row of a square's matrix.
STORED = layouts.tiled_layout(((WARPS, 1, 1, 256), (64,), (8,)), (-6,), (-2, -3))


class Inputs(NamedTuple):
    """The refs of a `Product`'s arrays. `norm` is `[1, k]`."""

    x: Ref
    norm: Ref
    matrices: Sequence[Any]
    ahead: Any


def load_codes(
    codes_gmem: Ref, width: int, tile: jax.Array, slab: jax.Array, layout: Layout
) -> list[jax.Array]:
    """Each plane of a slab of a tile."""
    count, shape = QUANT_BLOCK // width, (WARPS, 1, width // 16, 256)
    block, piece = divide(tile, count)
    return [
        masked.load(codes_gmem, (slab, block, plane * count + piece, 0), shape, layout)
        for plane in range(int_packing.planes(codes_gmem))
    ]


def integers(planes: Sequence[jax.Array], dtype: Any, *, mixed: bool = False) -> jax.Array:
    """`[outputs, SLAB]`, as `codes.to_floats` gives them."""
    if target.current().interpreted:
        return int_packing.unpack_planes(planes).T.astype(dtype) * int_packing.unit(dtype)
    kind = plgpu.ShapeDtypeStruct((16 * planes[0].shape[2], K_CHUNK), dtype, ADJACENT)

    @ptx.inline(arg_types=([STORED] * len(planes),), return_type=kind)
    def unpack(_: Any, values: list[mgpu.FragmentedArray]) -> mgpu.FragmentedArray:
        squares = zip(*(map(registers.words, value.registers.flat) for value in values), strict=True)
        floats = [
            [dequantize.to_floats(w, dtype, mixed=mixed) for w in zip(*square, strict=True)]
            for square in squares
        ]

        def row(n: int, _: int) -> ir.Value:
            pairs = [nibbles[2 * half + n // 8 % 2] for half in (0, 1) for nibbles in floats[n // 16]]
            return registers.from_words([registers.words(pair)[0] for pair in pairs], dtype)

        return registers.assemble(kind.shape, ADJACENT, row)

    return unpack(list(planes))


def gather(
    ref: Ref,
    shape: tuple[int, ...],
    layout: Layout,
    place: Callable[..., Any],
    *scalars: Any,
    repeated: int | None = None,
) -> Any:
    """`ref[place(*index, *scalars)]` for each index of `shape`, and zeros beyond its edges.

    The elements of a thread's vector must lie side by side, in whole vectors of a row. If `place` ignores the
    axis `repeated`, a thread loads only once along it. Offsets are 32 bits wide, as these weights are small.
    """
    rows, columns = ref.shape
    if target.current().interpreted:
        return ref[...].at[place(*jnp.indices(shape), *scalars)].get(mode="fill", fill_value=0)

    @ptx.inline(
        arg_types=(ptx.read_only(), *[ptx.SCALAR] * len(scalars)),
        return_type=plgpu.ShapeDtypeStruct(shape, ref.dtype, layout),
    )
    def read(_: Any, memref: ir.Value, *scalars: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        i32, element, tiled = (
            ir.IntegerType.get_signless(32),
            ir.MemRefType(memref.type).element_type,
            layout.to_mgpu(),
        )
        own = [arith.index_castui(i32, i) for i in next(iter(tiled.thread_idxs(shape)))]
        piece = ir.VectorType.get((min(tiled.vector_length, 16 // ref.dtype.itemsize),), element)

        def unsigned(value: Any) -> mgpu.FragmentedArray:
            return mgpu.FragmentedArray.splat(value, (), is_signed=False)

        @functools.cache
        def fetch(*offsets: int) -> ir.Value:
            index = (unsigned(i) + offset for i, offset in zip(own, offsets, strict=True))
            row, column = place(*index, *(unsigned(each.registers.item()) for each in scalars))
            inside, at = ((row < rows) & (column < columns)).registers.item(), row * columns + column
            first = mgpu.utils.getelementptr(mgpu.utils.memref_ptr(memref), [at.registers.item()], element)
            starts = range(0, tiled.vector_length, piece.shape[0])
            return mgpu.utils.vector_concat(
                [ptx.load(piece, mgpu.utils.getelementptr(first, [i], element), inside) for i in starts]
            )

        return registers.assemble(
            shape, layout, lambda *at: fetch(*(offset * (axis != repeated) for axis, offset in enumerate(at)))
        )

    return read(ref, *scalars)


def _scales(plan: SkinnyPlan, scales_gmem: Ref, group: int, tile: jax.Array, k: jax.Array) -> jax.Array:
    """For each warp's sums, those at its first input plus `k`."""

    def place(warp: Any, _: Any, column: Any, tile: Any, k: Any) -> Any:
        return (k + warp * QUANT_BLOCK) // group, tile * plan.width + column

    return gather(scales_gmem, (WARPS, plan.rows, plan.width), SUMS, place, tile, k, repeated=1)


def _operand(plan: SkinnyPlan, w_gmem: Matrix, tile: jax.Array, slab: jax.Array, dtype: Any) -> Operand:
    if isinstance(w_gmem, Dense):
        return Operand(masked.load(w_gmem.array, (tile, slab), (plan.width, K_CHUNK), ADJACENT))
    planes, group = load_codes(w_gmem.codes, plan.width, tile, slab, STORED), w_gmem.group
    runs = range(0, QUANT_BLOCK, math.gcd(group or QUANT_BLOCK, QUANT_BLOCK))
    scales = [_scales(plan, w_gmem.scales, group, tile, slab * K_CHUNK + k) for k in runs] if group else []
    return Operand(integers(planes, dtype), scales)


def _index(axis: str) -> jax.Array:
    """Masked, so that the compiler knows its range and can fold each address into a base and a constant."""
    return lax.axis_index(axis) & pl.next_power_of_2(lax.axis_size(axis)) - 1


def launch(name: str, product: SkinnyGemm, plan: SkinnyPlan, sums_of: Callable[..., Any]) -> Any:
    """Gives each tile to a team of warpgroups, adds up their sums, and runs the epilogue.

    `sums_of(inputs, site, way)` may start its loads, and returns what gives the sums. The epilogue starts its
    own in between.
    """

    def body(inputs: Inputs, extras_gmem: Any, out_gmem: Any, totals: Totals) -> None:
        member, zero = _index("member"), jnp.int32(0)
        team, way = divide(member, plan.ways) if plan.teams > 1 else (zero, member)
        site = Site(plan, zero, _index("block") * plan.teams + team)
        sums = sums_of(inputs, site, way)
        scales = [w.scales if isinstance(w, PackedInts) else None for w in inputs.matrices]
        store = product.begin(site, scales, extras_gmem)
        totals.add_up(plan, member, zero, sums(), lambda *ys: store(out_gmem[0], *ys))

    kernel = target.launch(
        body,
        name=name,
        auto_barriers=False,
        approx_math=True,
        out_type=[[product.out_type]],
        scratch_types=[Totals.scratch_type(plan, product.shape.sums)],
        grid=(pl.cdiv(product.n, plan.width * plan.teams),),
        grid_names=("block",),
        num_threads=plan.teams * plan.ways,
        thread_name="member",
    )
    norm = None if product.norm is None else product.norm[None]
    return kernel(Inputs(product.x, norm, list(product.matrices), product.ahead), product.extras)[0][0]


def run(name: str, product: SkinnyGemm, plan: SkinnyPlan) -> Any:
    """A block to a tile. Dense weights must be `k_minor`."""
    count, turns = pl.cdiv(product.n, plan.width), plan.steps(product.x.shape[1])

    def sums_of(gmem: Inputs, site: Site, way: jax.Array) -> list[jax.Array]:
        places = list(zip(gmem.matrices, product.tiles_at(site), strict=True))

        def load(slab: jax.Array) -> tuple[jax.Array, Any, list[Operand]]:
            block = (0, slab), (plan.rows, K_CHUNK), ADJACENT
            x = masked.load(gmem.x, *block)
            norm = None if gmem.norm is None else masked.load(gmem.norm, *block, broadcast=True)
            return x, norm, [_operand(plan, w, tile, slab, x.dtype) for w, tile in places]

        def take_turn(turn: Any, sums: list[jax.Array]) -> list[jax.Array]:
            loaded = [load(way + (turn * plan.depth + i) * plan.ways) for i in range(plan.depth)]
            if turns == 1:
                l2_prefetch.start(gmem.ahead, site.tile, count)
            for each in loaded:
                sums = product.add(sums, *each, ADJACENT)
            return sums

        if turns == 1:
            return take_turn(0, product.zeros(plan))
        sums = lax.fori_loop(jnp.int32(0), jnp.int32(turns), take_turn, product.zeros(plan))
        l2_prefetch.start(gmem.ahead, site.tile, count)
        return sums

    return launch(name, product, plan, lambda *args: functools.partial(sums_of, *args))
