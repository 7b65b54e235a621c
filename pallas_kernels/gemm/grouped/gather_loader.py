"""An operand that takes each row of a tile from a place of its own, which Hopper's TMA cannot.

It is copied with `cp.async`, 16 bytes to a lane and eight lanes to a panel's row. One warp issues those too
slowly to keep up with the tensor cores, so each of the producer's four takes a quarter of every stage.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, vector

from pallas_kernels import target
from pallas_kernels.gemm.grouped.scheduler import STEP, Job
from pallas_kernels.gemm.sm90.loaders import PanelLoader
from pallas_kernels.gemm.sm90.mainloop import MainLoop
from pallas_kernels.gemm.tile_config import TileConfig
from pallas_kernels.primitives import mma_sync, ptx
from pallas_kernels.primitives.indexing import repeat
from pallas_kernels.primitives.layouts import WARP_SIZE, Ref
from pallas_kernels.primitives.ptx import inline
from pallas_kernels.primitives.wgmma import PANEL_BYTES, SWIZZLED

WARPS = 4
CHUNK_BYTES = 16
CHUNKS = PANEL_BYTES // CHUNK_BYTES  # to a row, and also the rows after which the swizzle repeats
TEAMS = WARP_SIZE // CHUNKS  # of lanes, which copy adjacent rows
NO_ROW = -1


def _lane() -> ir.Value:
    return arith.andi(mgpu.thread_idx(), ptx.int32(WARP_SIZE - 1))


def _sources(rows_gmem: Ref | None, first: jax.Array, end: jax.Array) -> jax.Array:
    """For each lane, `rows[first + lane]` or that position itself, and `NO_ROW` from `end` on.

    It is typed as one scalar, since a warp's code may have no arrays.
    """
    if target.current().interpreted:
        positions = first + jnp.arange(WARP_SIZE, dtype=jnp.int32)
        return jnp.where(
            positions < end, positions if rows_gmem is None else rows_gmem[...][positions], NO_ROW
        )
    refs = [] if rows_gmem is None else [rows_gmem]
    result = plgpu.ShapeDtypeStruct((), first.dtype, ptx.SCALAR)

    @inline(arg_types=(ptx.SCALAR, ptx.SCALAR, *[ptx.read_only()] * len(refs)), return_type=result)
    def read(_: Any, first: Any, end: Any, *memrefs: ir.Value) -> mgpu.FragmentedArray:
        row = arith.addi(first.registers.item(), _lane())
        inside = arith.cmpi(arith.CmpIPredicate.slt, row, end.registers.item())
        for memref in memrefs:
            address = mgpu.utils.getelementptr(mgpu.utils.memref_ptr(memref), [row], row.type)
            row = vector.extract(ptx.load(ir.VectorType.get((1,), row.type), address, inside), [], [0])
        return mgpu.FragmentedArray.splat(arith.select(inside, row, ptx.int32(NO_ROW)), (), is_signed=True)

    return read(first, end, *refs)


def _copy(x_gmem: Ref, sources: jax.Array, column: jax.Array, first: jax.Array, panels_smem: Ref) -> None:
    """Starts to fill a quarter of the panels' rows, from `first` on, with `x[sources, column:]` or zeros."""
    panels, height, width = panels_smem.shape
    count = height // WARPS
    if target.current().interpreted:
        at = sources[:count, None], column + jnp.arange(panels * width, dtype=jnp.int32)[None]
        block = x_gmem[...].at[at].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        panels_smem[:, pl.ds(first, count)] = block.reshape(count, panels, width).swapaxes(0, 1)
        return

    @inline(arg_types=(ptx.read_only(), plgpu.RefType(SWIZZLED), *[ptx.SCALAR] * 3))
    def copy(_: Any, x: ir.Value, smem: ir.Value, *scalars: Any) -> None:
        sources, column, first = (scalar.registers.item() for scalar in scalars)
        i64, element = ir.IntegerType.get_signless(64), ir.MemRefType(x.type).element_type
        team, chunk = arith.divui(_lane(), ptx.int32(CHUNKS)), arith.remui(_lane(), ptx.int32(CHUNKS))
        own = arith.addi(column, arith.muli(chunk, ptx.int32(width // CHUNKS)))
        origin = mgpu.utils.getelementptr(mgpu.utils.memref_ptr(x), [own], element)
        ends = (ptx.int32(x_gmem.shape[1] - panel * width) for panel in range(panels))
        beyond = [arith.cmpi(arith.CmpIPredicate.sge, own, end) for end in ends]

        place = arith.addi(arith.muli(arith.addi(first, team), ptx.int32(CHUNKS)), arith.xori(chunk, team))
        base = arith.addi(ptx.shared_address(smem), arith.muli(place, ptx.int32(CHUNK_BYTES)))
        for i in range(0, count, TEAMS):
            row = mma_sync.shuffle(sources, arith.addi(team, ptx.int32(i)))
            missing = arith.cmpi(arith.CmpIPredicate.uge, row, ptx.int32(x_gmem.shape[0]))
            offset = arith.muli(arith.extui(i64, row), mgpu.c(x_gmem.shape[1], i64))
            source = mgpu.utils.getelementptr(origin, [offset], element)
            swizzled = arith.xori(base, ptx.int32(i % CHUNKS * CHUNK_BYTES))
            for panel in range(panels):
                operands = f"[$0 + {(panel * height + i) * PANEL_BYTES}], [$1 + {panel * PANEL_BYTES}]"
                instruction = f"cp.async.cg.shared.global {operands}, {CHUNK_BYTES}, $2;"
                ptx.statement(instruction, "r,l,b", swizzled, source, arith.ori(missing, beyond[panel]))

    copy(x_gmem, panels_smem, sources, column, first)


def wait(pending: int) -> None:
    """Ends a group of this warp's copies. On return, tensor cores may read all but the last `pending`."""
    if target.current().interpreted:
        return plgpu.commit_smem()
    instructions = f"cp.async.commit_group; cp.async.wait_group {pending}; fence.proxy.async.shared::cta;"
    return inline()(lambda _: ptx.statement(instructions))()


@dataclasses.dataclass(frozen=True)
class Gather(PanelLoader):
    """The operand `x[rows]` from a job's `row` to its `end`, and zeros after that or where `x` has no row.

    `arrays` are `x`, whose rows are multiples of 16 bytes, and int32 `rows` or None for all in order.
    """

    arrays: tuple[jax.Array, jax.Array | None]

    def arrivals(self, tiling: TileConfig) -> int:
        return WARPS

    def quarter(self, gmem: Any, tiling: TileConfig, job: Job, step: jax.Array, i: jax.Array) -> Any:
        """Looks up the rows of quarter number `i`. What it returns, given the stage, starts their copies."""
        (x_gmem, rows_gmem), (panels, height, _) = gmem, self._panels(tiling)
        if self.k_minor:
            row, column = job.row, step * STEP
        else:
            row, column = job.row + step * STEP, getattr(job, self.side) * panels * STEP
        first = i * (height // WARPS)
        sources = _sources(rows_gmem, row + first, job.end)
        return lambda stage: _copy(x_gmem, sources, column, first, stage.at[0])


class GatheringLoop(MainLoop):
    """For two loaders, of which one is a `Gather`, and a tiling with `producer_warps=WARPS`."""

    def _produce(self, ring: Any, jobs_gmem: Any, operands_gmem: Any, producer: Any) -> None:
        """A warp announces its part of a stage only after starting the next, so its copies never run dry."""
        t, loaders = self.tiling, list[Any](self.loaders)
        own, other = (0, 1) if isinstance(loaders[0], Gather) else (1, 0)

        def announce(slot: jax.Array, pending: int) -> None:
            wait(pending)
            pl.when(slot >= 0)(lambda: plgpu.barrier_arrive(ring.filled.at[slot]))

        def fill_stage(job: Any, step: jax.Array, last: jax.Array) -> jax.Array:
            slot, step = ring.after(last), job.first + step
            gather = loaders[own].quarter(operands_gmem[own], t, job, step, producer)
            filled = ring.claim(slot)

            @pl.when((slot & WARPS - 1) == producer)
            def _() -> None:
                fill = loaders[other].fetch(operands_gmem[other], t, job, step)
                fill(ring.smem[other].at[slot], filled)

            gather(ring.smem[own].at[slot])
            announce(last, pending=1)
            return slot

        def fill_tile(job: Any, last: jax.Array) -> jax.Array:
            return repeat(0, job.steps, functools.partial(fill_stage, job), last)

        announce(self._each_work(jobs_gmem, fill_tile, jnp.int32(-1)), pending=0)
        ring.close()  # As in `MainLoop`, for a neighbour that has yet to arrive.
