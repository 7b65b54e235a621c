"""The kernel for one row of activations and weights in small groups, whose scales would otherwise bound it.

A product instruction takes eight rows. Here they are eight runs of the one row, each within a group, so that
every sum that comes out has a scale of its own, and no thread loads or applies one twice. Each warpgroup
loads all its codes at once, straight into registers.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import target
from pallas_kernels.formulas import int_packing
from pallas_kernels.formulas.int_packing import QUANT_BLOCK
from pallas_kernels.gemm.skinny import register as skinny_register
from pallas_kernels.gemm.skinny.heuristics import SkinnyPlan, SkinnyShape
from pallas_kernels.gemm.skinny.problem import Site, SkinnyGemm
from pallas_kernels.primitives import layouts, mma_sync, ptx
from pallas_kernels.primitives import registers as primitives_registers
from pallas_kernels.primitives.layouts import WARPS, Ref
from pallas_kernels.primitives.mma_sync import ADJACENT, K_CHUNK, SUMS

RUN = 32  # Row `r` is run `r % 2` of each warp's 64 inputs, in slab `r // 2` of a stretch.
SLABS = 4
STRETCH = SLABS * K_CHUNK
MOST_SQUARES = 4  # of 16 outputs and one plane, over a stretch: each takes 20 of a thread's registers
WARPGROUPS = 4

# As `direct.STORED`, but with adjacent lanes on adjacent bytes.
_IN_LINES = layouts.tiled_layout(((WARPS, 1, 1, 256), (64,), (8,)), (-6,), (-3, -2))


def choose(shape: SkinnyShape, cores: int, widths: tuple[int, ...]) -> SkinnyPlan | None:
    """The narrowest tiles that take one wave of blocks, if their weights fit the registers."""
    if shape.rows > 1 or shape.jobs or not shape.group or shape.group % RUN or shape.k % 16:
        return None
    stretches = pl.cdiv(shape.k, STRETCH)
    depth = pl.cdiv(stretches, WARPGROUPS)
    ways = pl.cdiv(stretches, depth)
    for width in sorted(widths):
        teams = pl.cdiv(shape.n, width * cores)
        if teams * ways <= WARPGROUPS and depth * shape.matrices * width * shape.bits <= 64 * MOST_SQUARES:
            return SkinnyPlan(8, width, depth, ways, teams)
    return None


def _runs(row_gmem: Ref, stretch: jax.Array) -> jax.Array:
    """`[8, SLAB]` of a stretch of `[1, k]`, each row with zeros but for its runs."""

    def place(row: Any, k: Any, stretch: Any) -> Any:
        # The other runs come from a second row, which is not there.
        return (row ^ k // RUN) & 1, stretch * STRETCH + row // 2 * K_CHUNK + k

    return skinny_register.gather(row_gmem, (8, K_CHUNK), ADJACENT, place, stretch)


def _scales(scales_gmem: Ref, group: int, width: int, tile: jax.Array, stretch: jax.Array) -> jax.Array:
    def place(warp: Any, row: Any, column: Any, tile: Any, stretch: Any) -> Any:
        run = (stretch * SLABS + row // 2) * (K_CHUNK // RUN) + warp * (QUANT_BLOCK // RUN) + (row & 1)
        return run // (group // RUN), tile * width + column

    return skinny_register.gather(scales_gmem, (WARPS, 8, width), SUMS, place, tile, stretch)


def _by_square(plane: jax.Array) -> jax.Array:
    """From `_IN_LINES` to `direct.STORED`."""
    if target.current().interpreted:
        return plane
    kind = plgpu.ShapeDtypeStruct(plane.shape, plane.dtype, skinny_register.STORED)

    @ptx.inline(arg_types=(_IN_LINES,), return_type=kind)
    def exchange(_: Any, value: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        registers = value.registers.copy()
        for at, register in np.ndenumerate(value.registers):
            words = map(mma_sync.exchanged, primitives_registers.words(register))
            registers[at] = primitives_registers.from_words(list(words), plane.dtype)
        return mgpu.FragmentedArray(
            _registers=registers, _layout=skinny_register.STORED.to_mgpu(), _is_signed=False
        )

    return exchange(plane)


def _over_rows(sums: jax.Array) -> jax.Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(sums.sum(1), sums.shape, (0, 2)), SUMS)


def _stretch(
    product: SkinnyGemm, plan: SkinnyPlan, gmem: skinny_register.Inputs, site: Site, stretch: jax.Array
) -> Callable[[], list[Any]]:
    """Starts the loads of a stretch, and returns what gives its sums."""
    (x_gmem, norm_gmem, matrices_gmem, _), dtype = gmem, product.x.dtype
    x, norm = _runs(x_gmem, stretch), None if norm_gmem is None else _runs(norm_gmem, stretch)
    slabs = range(min(SLABS, pl.cdiv(x_gmem.shape[1], K_CHUNK)))
    places = list(zip(matrices_gmem, product.tiles_at(site), strict=True))
    stored = [
        [skinny_register.load_codes(w.codes, plan.width, tile, stretch * SLABS + i, _IN_LINES) for i in slabs]
        for w, tile in places
    ]
    squares = [] if norm is None else [mma_sync.squares(x, plan.width, ADJACENT)]
    rows = x if norm is None else (x * norm).astype(dtype)
    scales = [_scales(w.scales, w.group, plan.width, tile, stretch) for w, tile in places]

    def multiply() -> list[jax.Array]:
        sums, zeros = [], mma_sync.zeros(8, plan.width)
        slab_of_row = plgpu.broadcasted_iota(jnp.int32, zeros.shape, 1, layout=SUMS) >> 1
        for w, planes_by_slab, scale in zip(matrices_gmem, stored, scales, strict=True):
            kept, mixed = zeros, int_packing.planes(w.codes) == 1
            for i, planes in enumerate(planes_by_slab):
                integers = skinny_register.integers([*map(_by_square, planes)], dtype, mixed=mixed)
                kept = jnp.where(slab_of_row == i, mma_sync.multiply(zeros, integers, rows, ADJACENT), kept)
            sums.append((mma_sync.unmixed(kept) if mixed else kept) * scale)
        return sums + squares

    return multiply


def run(name: str, product: SkinnyGemm, plan: SkinnyPlan) -> Any:
    """`plan.depth` counts stretches. Nothing is fetched ahead, which was measured to gain nothing here."""

    def sums_of(gmem: skinny_register.Inputs, site: Site, way: jax.Array) -> Callable[[], list[jax.Array]]:
        pending = [_stretch(product, plan, gmem, site, way * plan.depth + i) for i in range(plan.depth)]

        def sums() -> list[jax.Array]:
            by_matrix = zip(*(multiply() for multiply in pending), strict=True)
            return [_over_rows(functools.reduce(jnp.add, each)) for each in by_matrix]

        return sums

    return skinny_register.launch(name, dataclasses.replace(product, ahead=None), plan, sums_of)
