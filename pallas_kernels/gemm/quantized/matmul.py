"""GEMMs with int4 or int8 weights, or their transpose, on the main loop: single and grouped.

Codes, scales and activations all come by TMA. Each consumer unpacks its codes straight into the registers of
`wgmma`'s A operand, so the result is computed transposed. The kernel is bound by the tensor cores, except
with a few rows of float32.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels import target
from pallas_kernels.formulas import int_packing, split_float
from pallas_kernels.formulas.int_packing import QUANT_BLOCK, PackedInts
from pallas_kernels.gemm.dense.matmul import Accuracy
from pallas_kernels.gemm.epilogues.transposed import TransposedStore
from pallas_kernels.gemm.grouped.matmul import ALIGNED
from pallas_kernels.gemm.grouped.scheduler import RaggedMScheduler, all_tiles
from pallas_kernels.gemm.protocols import Fill
from pallas_kernels.gemm.quantized import heuristics
from pallas_kernels.gemm.quantized.heuristics import QuantizedPlan, QuantizedShape
from pallas_kernels.gemm.sm90 import k_loops
from pallas_kernels.gemm.sm90.mainloop import MainLoop
from pallas_kernels.gemm.tile_config import TileConfig
from pallas_kernels.gemm.tile_scheduler import TileScheduler, WorkTile
from pallas_kernels.primitives import barriers, dequantize, ldmatrix, tma, wgmma
from pallas_kernels.primitives.indexing import divide
from pallas_kernels.primitives.layouts import Ref
from pallas_kernels.primitives.wgmma import Tile

MIN_GROUP = 16


@dataclasses.dataclass(frozen=True)
class _BoxLoader:
    """Copies a `box` of an array, whose corner is `corner(tile, step)` along the first two axes.

    If the array is `stacked`, those follow an axis which the work tile's `batch` indexes.
    """

    arrays: jax.Array
    stacked: bool
    box: tuple[int, int]
    corner: Callable[[jax.Array, jax.Array], tuple[Any, Any]]

    def stage_type(self, config: TileConfig) -> Any:
        box = *[1] * self.stacked, *self.box, *self.arrays.shape[2 + self.stacked :]
        return plgpu.SMEM((config.stages, *box), self.arrays.dtype)

    def arrivals(self, config: TileConfig) -> int:
        return 1

    def fetch(self, gmem: Ref, config: TileConfig, work: WorkTile, step: jax.Array) -> Fill:
        matrix = [pl.ds(work.batch, 1)] * self.stacked
        window = gmem.at[*matrix, *map(pl.ds, self.corner(work.m, step), self.box)]
        return lambda stage, barrier: plgpu.copy_gmem_to_smem(window, stage, barrier)


@dataclasses.dataclass(frozen=True)
class _ActivationLoader:
    """Copies `depth` swizzled tiles of each split-float term of the activations, as `tma.cut` gives them."""

    arrays: Sequence[jax.Array]
    depth: int

    def stage_type(self, config: TileConfig) -> Any:
        shape = (config.stages, len(self.arrays), self.depth, config.n, QUANT_BLOCK)
        return plgpu.SMEM(shape, self.arrays[0].dtype, transforms=wgmma.SWIZZLED)

    def arrivals(self, config: TileConfig) -> int:
        return len(self.arrays) * tma.arrivals(self.depth)

    def fetch(self, gmem: Any, config: TileConfig, work: WorkTile, step: jax.Array) -> Fill:
        row, first = work.n * config.n, step * self.depth
        rows = pl.ds(row if work.row is None else work.row, config.n)

        def fill(stage: Ref, barrier: Ref) -> None:
            for term, term_gmem in enumerate(gmem):
                for window, tiles_smem in tma.copies(term_gmem, [rows], first, stage.at[term]):
                    plgpu.copy_gmem_to_smem(window, tiles_smem, barrier)

        return fill


def _two_terms(x: jax.Array) -> Sequence[jax.Array]:
    high = x.astype(jnp.bfloat16)
    return high, (x - high.astype(jnp.float32)).astype(jnp.bfloat16)


def block_scales(
    scales_smem: Ref, at: tuple[Any, Any], groups: int, dtype: DTypeLike, columns: int, n_axis: int
) -> jax.Array:
    """`[64, columns]`: the scales of integers that are unpacked as `dtype`, with n along `n_axis`.

    `at` is the first of the block's `groups`, and its block of n.
    """
    shape = QUANT_BLOCK, columns

    def of_group(i: int) -> jax.Array:
        row = scales_smem.at[at[0] + i, pl.ds(at[1] * QUANT_BLOCK, QUANT_BLOCK)]
        values = plgpu.load(row, layout=plgpu.Layout.WGMMA.reduce(1 - n_axis), optimized=False)
        return lax.broadcast_in_dim(values * (1 / int_packing.unit(dtype)), shape, (n_axis,))

    scales = of_group(0)
    for i in range(1, groups):
        along_k = plgpu.broadcasted_iota(jnp.int32, shape, 1 - n_axis, layout=plgpu.Layout.WGMMA)
        scales = jnp.where(along_k >= i * QUANT_BLOCK // groups, of_group(i), scales)
    return scales


@dataclasses.dataclass(frozen=True)
class _ConsumerStage:
    """One consumer's view of one stage. `block` counts its own blocks of 64 inputs."""

    gemm: "QuantizedGemm"
    plan: QuantizedPlan
    stages: Sequence[Ref]  # the codes, the activations and the scales
    consumer_index: jax.Array

    def _input(self, block: int) -> jax.Array:
        return divide(self.consumer_index, self.plan.k_slices)[1] * self.plan.k_blocks + block

    def _block(self, block: int) -> tuple[jax.Array, jax.Array]:
        return self.gemm.oriented(self._input(block), divide(self.consumer_index, self.plan.k_slices)[0])

    def integers(self, block: int) -> jax.Array:
        block_smem = self.stages[0].at[self._block(block)]
        return dequantize.wgmma_operand(block_smem, self.gemm.element, transposed=self.gemm.transposed)

    def scales(self, block: int, columns: int) -> jax.Array:
        """The scales of `integers(block)`, as `[outputs, columns]`."""
        weights, (k, n) = self.gemm.weights, self._block(block)
        at, groups, n_axis = (weights.group_of(k), n), weights.groups_in(1), int(self.gemm.transposed)
        return block_scales(self.stages[2], at, groups, self.gemm.element, columns, n_axis)

    def split_scales(self, block: int) -> Sequence[jax.Array]:
        """The scales of `integers(block)`, each as a sum of two bfloat16 values."""
        weights, (k, n) = self.gemm.weights, self._block(block)
        if not self.gemm.transposed:
            return _two_terms(self.scales(block, QUANT_BLOCK))
        # Each thread needs 16 of a group's scales, but has to split only two.
        window = pl.ds(weights.group_of(k), weights.groups_in(1)), pl.ds(n * QUANT_BLOCK, QUANT_BLOCK)
        scales = ldmatrix.row_per_warp(self.stages[2].at[window]) * (1 / int_packing.unit(jnp.bfloat16))
        return [ldmatrix.broadcast_warp_rows(term) for term in _two_terms(scales)]

    def rows(self, block: int, term: int) -> Tile:
        return Tile(self.stages[1].at[term, pl.ds(self._input(block), 1)], k_minor=True)


@dataclasses.dataclass(frozen=True)
class QuantizedGemm:
    """`x @ weights`, or `x @ weights.T` if `transposed`, cut to its first `outputs` columns."""

    x: jax.Array
    weights: PackedInts
    outputs: int
    transposed: bool
    out_dtype: DTypeLike
    accuracy: Accuracy = Accuracy.FLOAT32

    def oriented[T](self, along_inputs: T, along_outputs: T) -> tuple[T, T]:
        """The pair in the order k, n."""
        return (along_outputs, along_inputs) if self.transposed else (along_inputs, along_outputs)

    @property
    def _max_terms(self) -> int:
        """The bfloat16 terms of a float32 that the result can show."""
        if self.x.dtype == self.out_dtype != jnp.float32:
            return 1
        asked = {Accuracy.BF16: 1, Accuracy.BF16_X3: 2, Accuracy.TF32: 2}.get(self.accuracy, 3)
        return min(asked, 3 if self.out_dtype == jnp.float32 else 2)

    @property
    def element(self) -> DTypeLike:
        """The dtype of the `wgmma` operands."""
        return jnp.float16 if self.x.dtype == self.out_dtype == jnp.float16 else jnp.bfloat16

    @property
    def _x_terms(self) -> int:
        return min(split_float.BF16_TERMS[self.x.dtype.name], self._max_terms)

    @property
    def shape(self) -> QuantizedShape:
        k_blocks, n_blocks, bits, _ = self.weights.codes.shape[-4:]
        sides, groups = self.oriented(k_blocks, n_blocks), self.weights.groups_in(1)
        terms = self._x_terms, self._max_terms
        return QuantizedShape(len(self.x), *sides, bits, groups, *terms, self.transposed)

    def _scale_sums(self, acc: jax.Array, stage: _ConsumerStage) -> jax.Array:
        """Multiplies by the integers and scales each group's sum: exact, and cheap for few rows."""
        blocks, shape = stage.plan.k_blocks, (QUANT_BLOCK, stage.plan.rows)
        length = blocks // self.weights.groups_in(blocks)
        total, group, scales = wgmma.wait(acc), wgmma.zeros(shape), stage.scales(0, shape[1])
        for block in range(blocks):
            starts_group, last = block > 0 and block % length == 0, (group, scales)
            if starts_group:
                group, scales = wgmma.zeros(shape), stage.scales(block, shape[1])
            integers = stage.integers(block)
            group = wgmma.multiply(group, *((integers, stage.rows(block, j)) for _, j in self.shape.pairs))
            if starts_group:  # The last group is scaled while this one's `wgmma` runs.
                total += wgmma.wait(last[0], pending=1) * last[1]
        return plgpu.layout_cast(total + wgmma.wait(group) * scales, wgmma.IN_FLIGHT)

    def _scale_weights(self, acc: jax.Array, stage: _ConsumerStage) -> jax.Array:
        """Multiplies by the scaled weights, which costs the same however many rows there are."""
        for block in range(stage.plan.k_blocks):
            scaled = self._scaled(stage, block)
            acc = wgmma.multiply(acc, *((scaled[i], stage.rows(block, j)) for i, j in self.shape.pairs))
        # Were register operands left in flight between steps, ptxas 13 would read the last sums too early.
        wgmma.wait_group(0)
        return acc

    def _scaled(self, stage: _ConsumerStage, block: int) -> list[jax.Array]:
        """The scaled weights' split-float terms."""
        integers = stage.integers(block)
        if self._max_terms > 1 or self.element == jnp.float16:
            scaled = integers.astype(jnp.float32) * stage.scales(block, QUANT_BLOCK)
            return self._split(scaled, self._max_terms)
        # A packed multiply and a fused multiply-add do the same in half the instructions.
        high, low = stage.split_scales(block)
        return [integers * high + integers * low]

    def _split(self, x: jax.Array, count: int) -> list[jax.Array]:
        return split_float.bfloat16_terms(x, count) if count > 1 else [x.astype(self.element)]

    def _loaders(self, plan: QuantizedPlan) -> tuple[_BoxLoader, _ActivationLoader, _BoxLoader]:
        weights, (box_k, box_n) = self.weights, self.oriented(plan.depth, plan.warpgroups_n)

        def corner(tile: jax.Array, step: jax.Array) -> tuple[jax.Array, jax.Array]:
            return self.oriented(step * plan.depth, tile * plan.warpgroups_n)

        def scales_corner(tile: jax.Array, step: jax.Array) -> tuple[Any, Any]:
            k, n = corner(tile, step)
            return weights.group_of(k), n * QUANT_BLOCK

        stacked, scales_box = weights.scales.ndim == 3, (weights.groups_in(box_k), box_n * QUANT_BLOCK)
        return (
            _BoxLoader(weights.codes, stacked, (box_k, box_n), corner),
            _ActivationLoader(self._split(tma.cut(self.x), self._x_terms), plan.depth),
            _BoxLoader(weights.scales, stacked, scales_box, scales_corner),
        )

    def on_main_loop(self, plan: QuantizedPlan, scheduler: TileScheduler, *out_shape: int) -> jax.Array:
        """With stacked weights, `scheduler` gives each tile its `batch` and `row`."""
        weights = self.weights.regrouped(self.oriented(plan.depth, plan.warpgroups_n)[0])
        gemm, shape = dataclasses.replace(self, weights=weights), self.shape
        by_sums = plan.scales_sums(shape)
        method = gemm._scale_sums if by_sums else gemm._scale_weights

        def multiply(acc: jax.Array, stages: Sequence[Ref], consumer_index: jax.Array) -> jax.Array:
            if weights.scales.ndim == 3:
                stages = [stages[0].at[0], stages[1], stages[2].at[0]]
            acc = method(acc, _ConsumerStage(gemm, plan, stages, consumer_index))
            barriers.fence_proxy_async()  # Codes and scales came by plain loads, which TMA must not overtake.
            return acc

        name = f"gemm_int{shape.bits}_x{len(shape.pairs)}_{plan.rows}x{plan.warpgroups_n * QUANT_BLOCK}"
        store = TransposedStore(jax.ShapeDtypeStruct(out_shape, self.out_dtype), plan.k_slices)
        k_loop = k_loops.promoted if shape.exact and not by_sums else k_loops.synchronous
        loaders = gemm._loaders(plan)
        return MainLoop(name, scheduler, loaders, multiply, store, k_loop=k_loop, multicast=False).run()

    def run(self, plan: QuantizedPlan) -> jax.Array:
        scheduler = TileScheduler(plan.problem(self.shape), plan.config(self.shape))
        return self.on_main_loop(plan, scheduler, 1, len(self.x), self.outputs)[0]


def matmul(
    x: jax.Array, w: PackedInts, outputs: int, *, transposed: bool, out_dtype: DTypeLike, accuracy: Accuracy
) -> jax.Array:
    """`[rows, outputs]` from 16- or 32-bit `x`. Groups must be multiples of `MIN_GROUP`."""
    gemm = QuantizedGemm(x, w.regrouped(1), outputs, transposed, out_dtype, accuracy)
    return gemm.run(heuristics.choose(gemm.shape, target.current().num_sms))


class _TransposedGroupScheduler(RaggedMScheduler):
    """The GEMM is computed transposed. Rows of no group take a matrix past the last, which reads as zeros."""

    @property
    def tiles_n(self) -> int:
        return self.config.grid(self.problem)[-2]

    def work(self, gmem: Any, index: jax.Array) -> WorkTile:
        work = super().work(gmem, index)
        return work._replace(m=work.n, batch=jnp.where(work.first > 0, jnp.int32(self.groups), work.batch))


def grouped(x: jax.Array, w: PackedInts, outputs: int, offsets: jax.Array, *, transposed: bool) -> jax.Array:
    """The grouped GEMM of 16-bit `x` and a stack of weights, in the dtype of `x`."""
    count, width = len(w.codes), pl.cdiv(outputs, ALIGNED) * ALIGNED
    gemm = QuantizedGemm(x, w.regrouped(1), outputs, transposed, x.dtype)
    plan = heuristics.choose_grouped(gemm.shape, count)
    # The raster spans all columns, so the tiles of a group run together and read its weights once.
    config = dataclasses.replace(plan.config(gemm.shape), raster_width=outputs)
    problem, tiles = plan.problem(gemm.shape), all_tiles(offsets, len(x), plan.rows)
    scheduler = _TransposedGroupScheduler(problem, config, tiles, groups=count)
    return gemm.on_main_loop(plan, scheduler, len(x), width)[:, :outputs]
