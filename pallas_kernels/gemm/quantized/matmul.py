"""Products with int4 or int8 weights on the main loop, in either orientation.

Codes, scales and activations all come by TMA. Each consumer unpacks its codes straight into the registers
that tensor cores take their first operand from, so the product is formed transposed. It is bound by the
tensor cores, except with a few rows of float32. A few rows of 16 bits take the thin kernels instead.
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
from pallas_kernels.gemm.quantized import heuristics
from pallas_kernels.gemm.quantized.heuristics import QuantizedPlan, QuantizedShape
from pallas_kernels.gemm.sm90.mainloop import MainLoop
from pallas_kernels.gemm.tile_config import TileConfig
from pallas_kernels.gemm.tile_scheduler import TileScheduler, WorkTile
from pallas_kernels.primitives import barriers, dequantize, ldmatrix, tma, wgmma
from pallas_kernels.primitives.layouts import Ref
from pallas_kernels.primitives.wgmma import Tile

SMALLEST_GROUP = 16


@dataclasses.dataclass(frozen=True)
class _BoxLoader:
    """Copies a `box` of an array, whose corner is `corner(tile, step)` along the first two axes.

    If the array is `stacked`, those follow an axis from which the job's `batch` picks.
    """

    arrays: jax.Array
    stacked: bool
    box: tuple[int, int]
    corner: Callable[[jax.Array, jax.Array], tuple[Any, Any]]

    def stage_type(self, tiling: TileConfig) -> Any:
        return plgpu.SMEM(
            (tiling.stages, *[1] * self.stacked, *self.box, *self.arrays.shape[2 + self.stacked :]),
            self.arrays.dtype,
        )

    def arrivals(self, tiling: TileConfig) -> int:
        return 1

    def fetch(
        self, gmem: Ref, tiling: TileConfig, work: WorkTile, step: jax.Array
    ) -> Callable[[Ref, Ref], None]:
        window = gmem.at[
            *[pl.ds(work.batch, 1)] * self.stacked, *map(pl.ds, self.corner(work.m, step), self.box)
        ]
        return lambda stage, barrier: plgpu.copy_gmem_to_smem(window, stage, barrier)


@dataclasses.dataclass(frozen=True)
class _RowsLoader:
    """Copies `depth` panels of each part of the activations, which `row_panels` has cut."""

    arrays: Sequence[jax.Array]
    depth: int

    def stage_type(self, tiling: TileConfig) -> Any:
        shape = (tiling.stages, len(self.arrays), self.depth, tiling.n, QUANT_BLOCK)
        return plgpu.SMEM(shape, self.arrays[0].dtype, transforms=wgmma.SWIZZLED)

    def arrivals(self, tiling: TileConfig) -> int:
        return len(self.arrays) * tma.arrivals(self.depth)

    def fetch(
        self, gmem: Any, tiling: TileConfig, work: WorkTile, step: jax.Array
    ) -> Callable[[Ref, Ref], None]:
        rows, first = pl.ds(getattr(work, "row", work.n * tiling.n), tiling.n), step * self.depth

        def fill(stage: Ref, barrier: Ref) -> None:
            for part, part_gmem in enumerate(gmem):
                for window, panels_smem in tma.copies(part_gmem, [rows], first, stage.at[part]):
                    plgpu.copy_gmem_to_smem(window, panels_smem, barrier)

        return fill


def _two_parts(x: jax.Array) -> Sequence[jax.Array]:
    high = x.astype(jnp.bfloat16)
    return high, (x - high.astype(jnp.float32)).astype(jnp.bfloat16)


@dataclasses.dataclass(frozen=True)
class _Share:
    """One consumer's view of one stage."""

    product: "QuantizedGemm"
    plan: QuantizedPlan
    stages: Sequence[Ref]
    member: jax.Array

    def _input(self, panel: int) -> jax.Array:
        return self.plan.place(self.member)[1] * self.plan.panels + panel

    def _block(self, panel: int) -> tuple[jax.Array, jax.Array]:
        return self.product.oriented(self._input(panel), self.plan.place(self.member)[0])

    def integers(self, panel: int) -> jax.Array:
        block_smem = self.stages[0].at[self._block(panel)]
        return dequantize.operand(block_smem, self.product.element, transposed=self.product.transposed)

    def scales(self, panel: int, columns: int) -> jax.Array:
        """Those of `integers(panel)`, as `[outputs, columns]`."""
        weights, (k, n) = self.product.weights, self._block(panel)
        shape, n_axis = (QUANT_BLOCK, columns), int(self.product.transposed)

        def of_group(i: int) -> jax.Array:
            line = self.stages[2].at[weights.group_of(k) + i, pl.ds(n * QUANT_BLOCK, QUANT_BLOCK)]
            values = plgpu.load(line, layout=plgpu.Layout.WGMMA.reduce(1 - n_axis), optimized=False)
            return lax.broadcast_in_dim(
                values * (1 / int_packing.unit(self.product.element)), shape, (n_axis,)
            )

        scales, count = of_group(0), weights.groups_in(1)
        for i in range(1, count):
            along_k = plgpu.broadcasted_iota(jnp.int32, shape, 1 - n_axis, layout=plgpu.Layout.WGMMA)
            scales = jnp.where(along_k >= i * QUANT_BLOCK // count, of_group(i), scales)
        return scales

    def split_scales(self, panel: int) -> Sequence[jax.Array]:
        """Those of `integers(panel)`, as a sum of two in bfloat16."""
        weights, (k, n) = self.product.weights, self._block(panel)
        if not self.product.transposed or target.current().interpreted:
            return _two_parts(self.scales(panel, QUANT_BLOCK))
        # Each thread needs 16 of a line's scales, but has to split only two.
        lines = self.stages[2].at[
            pl.ds(weights.group_of(k), weights.groups_in(1)), pl.ds(n * QUANT_BLOCK, QUANT_BLOCK)
        ]
        scales = ldmatrix.line_for_each_warp(lines) * (1 / int_packing.unit(jnp.bfloat16))
        return [ldmatrix.down_the_rows(part) for part in _two_parts(scales)]

    def rows(self, panel: int, part: int) -> Tile:
        return Tile(self.stages[1].at[part, pl.ds(self._input(panel), 1)], k_minor=True)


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
    def _most_parts(self) -> int:
        """The bfloat16 parts of a float32 that the result can show."""
        if self.x.dtype == self.out_dtype != jnp.float32:
            return 1
        asked = {Accuracy.BF16: 1, Accuracy.BF16_X3: 2, Accuracy.TF32: 2}.get(self.accuracy, 3)
        return min(asked, 3 if self.out_dtype == jnp.float32 else 2)

    @property
    def element(self) -> DTypeLike:
        return jnp.float16 if self.x.dtype == self.out_dtype == jnp.float16 else jnp.bfloat16

    @property
    def _x_parts(self) -> int:
        return min(split_float.EXACT[self.x.dtype.name], self._most_parts)

    @property
    def shape(self) -> QuantizedShape:
        down, across, bits, _ = self.weights.codes.shape[-4:]
        sides, groups = self.oriented(down, across), self.weights.groups_in(1)
        return QuantizedShape(
            len(self.x), *sides, bits, groups, self._x_parts, self._most_parts, self.transposed
        )

    def _scale_sums(self, acc: jax.Array, share: _Share) -> jax.Array:
        """Multiplies by the integers and scales each group's sum: exact, and cheap for few rows."""
        panels, shape = share.plan.panels, (QUANT_BLOCK, share.plan.rows)
        length = panels // self.weights.groups_in(panels)
        total, group, scales = wgmma.settle(acc), wgmma.zeros(shape), share.scales(0, shape[1])
        for panel in range(panels):
            starts_group, last = panel > 0 and panel % length == 0, (group, scales)
            if starts_group:
                group, scales = wgmma.zeros(shape), share.scales(panel, shape[1])
            integers = share.integers(panel)
            group = wgmma.multiply(group, *((integers, share.rows(panel, j)) for _, j in self.shape.terms))
            if starts_group:
                total += wgmma.settle(last[0], pending=1) * last[1]
        return plgpu.layout_cast(total + wgmma.settle(group) * scales, wgmma.IN_FLIGHT)

    def _scale_weights(self, acc: jax.Array, share: _Share) -> jax.Array:
        """Multiplies by the scaled weights, which costs the same however many rows there are."""
        for panel in range(share.plan.panels):
            pieces = self._scaled(share, panel)
            acc = wgmma.multiply(acc, *((pieces[i], share.rows(panel, j)) for i, j in self.shape.terms))
        # Were register operands left in flight between steps, ptxas 13 would read the last sums too early.
        wgmma.wait(0)
        return acc

    def _scaled(self, share: _Share, panel: int) -> list[jax.Array]:
        """The weights' parts."""
        integers = share.integers(panel)
        if self._most_parts > 1 or self.element == jnp.float16:
            return self._split(
                integers.astype(jnp.float32) * share.scales(panel, QUANT_BLOCK), self._most_parts
            )
        # A packed multiply and a fused multiply-add do the same in half the instructions.
        high, low = share.split_scales(panel)
        return [integers * high + integers * low]

    def _split(self, x: jax.Array, count: int) -> list[jax.Array]:
        return split_float.bfloat16_parts(x, count) if count > 1 else [x.astype(self.element)]

    def _loaders(self, plan: QuantizedPlan) -> tuple[_BoxLoader, _RowsLoader, _BoxLoader]:
        weights, (down, across) = self.weights, self.oriented(plan.depth, plan.teams)

        def corner(tile: jax.Array, step: jax.Array) -> tuple[jax.Array, jax.Array]:
            return self.oriented(step * plan.depth, tile * plan.teams)

        def scales_corner(tile: jax.Array, step: jax.Array) -> tuple[Any, Any]:
            k, n = corner(tile, step)
            return weights.group_of(k), n * QUANT_BLOCK

        stacked = weights.scales.ndim == 3
        return (
            _BoxLoader(weights.codes, stacked, (down, across), corner),
            _RowsLoader(self._split(tma.cut(self.x), self._x_parts), plan.depth),
            _BoxLoader(
                weights.scales, stacked, (weights.groups_in(down), across * QUANT_BLOCK), scales_corner
            ),
        )

    def on_main_loop(
        self, plan: QuantizedPlan, store: TransposedStore, schedule: TileScheduler | None = None
    ) -> jax.Array:
        """What `store` writes. With stacked weights, the `schedule` gives each job its `batch` and `row`."""
        weights = self.weights.regrouped(self.oriented(plan.depth, plan.teams)[0])
        product, shape = dataclasses.replace(self, weights=weights), self.shape
        by_sums = plan.scales_sums(shape)
        method = product._scale_sums if by_sums else product._scale_weights

        def multiply(acc: jax.Array, stages: Sequence[Ref], member: jax.Array) -> jax.Array:
            if weights.scales.ndim == 3:
                stages = [stages[0].at[0], stages[1], stages[2].at[0]]
            acc = method(acc, _Share(product, plan, stages, member))
            barriers.fence_proxy_async()  # Codes and scales came by plain loads, which TMA must not overtake.
            return acc

        name = f"gemm_int{shape.bits}_x{len(shape.terms)}_{plan.rows}x{plan.teams * QUANT_BLOCK}"
        plugs = store.tiling, product._loaders(plan), multiply, store
        promote = shape.exact and not by_sums
        return MainLoop(name, plan.problem(shape), *plugs, promote, synchronous=True, schedule=schedule).run()

    def run(self, plan: QuantizedPlan) -> jax.Array:
        # The interpreter cannot write to another block's shared memory, so there XLA adds the splits.
        tiling = plan.tiling(self.shape, joined=not target.current().interpreted)
        store = TransposedStore((len(self.x), self.outputs), self.out_dtype, plan, tiling)
        return store.total(self.on_main_loop(plan, store))


def matmul(
    x: jax.Array,
    weights: PackedInts,
    outputs: int,
    *,
    transposed: bool,
    out_dtype: DTypeLike,
    accuracy: Accuracy,
) -> jax.Array:
    """`[rows, outputs]` from 16- or 32-bit `x`. Groups must be multiples of `SMALLEST_GROUP`."""
    product = QuantizedGemm(x, weights.regrouped(1), outputs, transposed, out_dtype, accuracy)
    return product.run(heuristics.choose(product.shape, target.current().num_sms))
