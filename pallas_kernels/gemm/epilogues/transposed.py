"""The epilogue of a product that is computed transposed, and whose sum may be shared out.

Consumers that took different inputs add their sums through shared memory, and the blocks of a cluster
through the first one's. Both happen in a fixed order. The total is then stored with its axes swapped.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels import target
from pallas_kernels.formulas.int_packing import QUANT_BLOCK
from pallas_kernels.gemm.epilogues import store
from pallas_kernels.gemm.protocols import Epilogue
from pallas_kernels.gemm.quantized.heuristics import QuantizedPlan
from pallas_kernels.gemm.tile_config import OUT_ROWS, Problem, TileConfig
from pallas_kernels.gemm.tile_scheduler import CLUSTER_AXIS, WorkTile
from pallas_kernels.primitives import masked, ptx, wgmma
from pallas_kernels.primitives.layouts import Ref

# Where the elements of an accumulator are, once its two axes have swapped names.
_SWAPPED = plgpu.Layout.TILED(plgpu.Tiling(((8, 64), (8, 16), (2, 8), (1,))), (-6,), (-2, -5), -1)
_SUM_TILES = (plgpu.TilingTransform((8, 8)), plgpu.SwizzleTransform(32))  # pyright: ignore[reportAbstractUsage]


def _transposed(acc: jax.Array) -> jax.Array:
    """`acc.T` in the layout `_SWAPPED`. Nothing moves."""
    if target.current().interpreted:
        return acc.T
    shape = acc.shape[::-1]

    @ptx.inline(arg_types=(wgmma.IN_FLIGHT,), return_type=plgpu.ShapeDtypeStruct(shape, acc.dtype, _SWAPPED))
    def rename(_: Any, value: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        source, layout = value.layout, _SWAPPED.to_mgpu()
        assert isinstance(source, mgpu.TiledLayout) and isinstance(layout, mgpu.TiledLayout)
        registers = np.empty(layout.registers_shape(shape), object)
        for i in np.ndindex(registers.shape):
            registers[i] = value.registers[source.tiling.tile_indices(layout.tiling.untile_indices(i)[::-1])]
        return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=None)

    return rename(plgpu.layout_cast(acc, wgmma.IN_FLIGHT))


def _add(total: jax.Array, sums_smem: Ref, first: jax.Array, count: int) -> jax.Array:
    for i in range(count):
        total += plgpu.load(sums_smem.at[first + i], layout=plgpu.Layout.WGMMA, optimized=False)
    return total


def _meet(barrier: Ref) -> None:
    plgpu.barrier_arrive(barrier)
    plgpu.barrier_wait(barrier)


class _Scratch(NamedTuple):
    panels: Any = None  # on their way to TMA
    consumers: Any = None  # their sums, and the barriers for when those are written and read
    cluster: Any = None  # the other blocks' sums, and the barrier for their arrival


@dataclasses.dataclass(frozen=True)
class TransposedStore(Epilogue):
    """Writes `[1, *shape]` in `dtype`, or if the splits are not joined, each one's sum in float32."""

    shape: tuple[int, int]
    dtype: DTypeLike
    plan: QuantizedPlan
    tiling: TileConfig
    arrays: None = None

    @property
    def _copies(self) -> int:
        return 1 if self.tiling.joined else self.tiling.splits

    @property
    def _staged(self) -> bool:
        """Narrow tiles are not worth it, and a warp's float32 results fill whole sectors as they are."""
        return self.plan.rows >= OUT_ROWS and jnp.dtype(self.dtype).itemsize == 2 and self._copies == 1

    def out_type(self, problem: Problem) -> jax.ShapeDtypeStruct:
        dtype = self.dtype if self._copies == 1 else jnp.float32
        return jax.ShapeDtypeStruct((self._copies, *self.shape), dtype)

    def scratch_type(self) -> _Scratch:
        t, teams = self.tiling, self.plan.teams

        def sums(count: int, barrier: plgpu.Barrier) -> Any:
            return plgpu.SMEM((count, *t.accumulator), jnp.float32, transforms=_SUM_TILES), barrier

        panels = plgpu.SMEM(
            (teams, t.out_slots, OUT_ROWS, QUANT_BLOCK), self.dtype, transforms=wgmma.SWIZZLED
        )
        met, senders = plgpu.Barrier(num_arrivals=t.consumers, num_barriers=2), (t.splits - 1) * teams
        return _Scratch(
            panels if self._staged else None,
            sums(t.consumers - teams, met) if self.plan.ways > 1 else None,
            sums(senders, plgpu.Barrier(num_arrivals=senders)) if t.joined else None,
        )

    def pieces(self, begun: None, acc: jax.Array, work: WorkTile, member: jax.Array) -> list[jax.Array]:
        return [acc]

    def store(
        self,
        gmem: None,
        out_gmem: Ref,
        smem: _Scratch,
        work: WorkTile,
        member: jax.Array,
        i: int,
        piece: jax.Array,
    ) -> None:
        (team, way), others = self.plan.place(member), self.plan.ways - 1
        if not others:
            return self._join(out_gmem, smem, work, team, piece)
        sums_smem, met = smem.consumers
        first = team * others
        pl.when(way > 0)(lambda: sums_smem.__setitem__(first + way - 1, piece))
        _meet(met.at[0])
        pl.when(way == 0)(
            lambda: self._join(out_gmem, smem, work, team, _add(piece, sums_smem, first, others))
        )
        return _meet(met.at[1])  # The next tile's sums may not overwrite these before they are read.

    def _join(self, out_gmem: Ref, smem: _Scratch, work: WorkTile, team: jax.Array, total: jax.Array) -> None:
        if not self.tiling.joined:
            return self._write(out_gmem, smem, work, team, total)
        (sums_smem, arrived), others = smem.cluster, self.tiling.splits - 1
        first = team * others

        def send() -> None:
            slot, leader = sums_smem.at[first + work.split - 1], jnp.int32(0)
            plgpu.async_store_smem(
                total, slot, arrived, cluster_idx=leader, cluster_dim=CLUSTER_AXIS, optimized=False
            )

        def receive() -> None:
            plgpu.barrier_wait(arrived)
            self._write(out_gmem, smem, work, team, _add(total, sums_smem, first, others))

        return lax.cond(work.split > 0, send, receive)

    def _write(
        self, out_gmem: Ref, smem: _Scratch, work: WorkTile, team: jax.Array, total: jax.Array
    ) -> None:
        matrix, column = work.split * (self._copies > 1), work.m * self.plan.teams + team
        if not self._staged:
            block = _transposed(total).astype(out_gmem.dtype)
            masked.store(out_gmem.at[matrix], (work.n, column), block, _SWAPPED)
            return
        for i in range(self.plan.rows // OUT_ROWS):
            panel = total[:, i * OUT_ROWS : (i + 1) * OUT_ROWS].astype(self.dtype)
            self.send(out_gmem, smem.panels.at[team], work, column, i, panel)

    def send(
        self, out_gmem: Ref, slots_smem: Ref, work: Any, column: jax.Array, i: int, panel: jax.Array
    ) -> None:
        at = (work.n * (self.plan.rows // OUT_ROWS) + i, column)
        store.store_panel(out_gmem, slots_smem, jnp.int32(0), at, i, panel, transposed=True)

    def total(self, out: jax.Array) -> jax.Array:
        return sum(out[1:], out[0]).astype(self.dtype)
