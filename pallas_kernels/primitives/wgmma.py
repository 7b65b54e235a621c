"""Hopper's asynchronous warpgroup MMA, on operand tiles in shared memory.

A tile is a stack of subtiles, each 128 bytes wide and swizzled. TMA fills a subtile from a plain 2-D box,
which it clips to any array. `plgpu.wgmma` accepts only tiles cut into 8×64 blocks, and TMA can fill those
only from arrays that divide likewise, so the instruction is issued from inline Mosaic instead. In the
interpreter it is a plain matmul of the same subtiles, whose reads the race detector sees.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.typing import DTypeLike

from pallas_kernels import target
from pallas_kernels.primitives import ptx
from pallas_kernels.primitives.layouts import Ref
from pallas_kernels.primitives.ptx import inline

SWIZZLE_BYTES = 128
SWIZZLED = (plgpu.SwizzleTransform(SWIZZLE_BYTES),)  # pyright: ignore[reportAbstractUsage]

# The accumulator's layout while wgmmas are in flight: `Layout.WGMMA`, one float to a register.
IN_FLIGHT = plgpu.Layout.TILED(plgpu.Tiling(((64, 8), (16, 8), (8, 8), (2,), (1,))), (-8,), (-4, -3), -1)
# Where the same registers are once the two axes have swapped.
TRANSPOSED = plgpu.Layout.TILED(plgpu.Tiling(((8, 64), (8, 16), (2, 8), (1,))), (-6,), (-2, -5), -1)


def subtile_width(dtype: DTypeLike) -> int:
    return SWIZZLE_BYTES // jnp.dtype(dtype).itemsize


class Tile(NamedTuple):
    """Subtiles `[count, rows, width]`. If `k_minor` there is one, and its rows run along k."""

    subtiles: Ref
    k_minor: bool

    def read(self) -> jax.Array:
        """The tile as `[extent, k]`, for the interpreter."""
        subtiles = self.subtiles[...].astype(jnp.float32)
        return jnp.concatenate(subtiles if self.k_minor else subtiles.mT)


def _atoms(subtiles: ir.Value, k_minor: bool) -> ir.Value:
    """Subtiles as the `[extent, k]` grid of 8-row atoms that Mosaic's `wgmma` describes to the hardware."""
    atoms = mgpu.memref_unfold(subtiles, 1, (None, 8))
    return mgpu.memref_transpose(atoms, (1, 0, 2, 3) if k_minor else (0, 1, 3, 2))


def _registers(acc: jax.Array, layout: Any) -> plgpu.ShapeDtypeStruct:
    return plgpu.ShapeDtypeStruct(acc.shape, acc.dtype, layout)


def zeros(shape: tuple[int, int]) -> jax.Array:
    """A fresh float32 accumulator."""
    if target.current().interpreted:
        return jnp.zeros(shape, jnp.float32)

    @inline(return_type=plgpu.ShapeDtypeStruct(shape, jnp.dtype("float32"), IN_FLIGHT))
    def allocate(_: Any) -> mgpu.FragmentedArray:
        return mgpu.WGMMAAccumulator.zero(*shape)._value

    return allocate()


def multiply(acc: jax.Array, *pairs: tuple[Tile | jax.Array, Tile]) -> jax.Array:
    """Starts `acc + Σ a·bᵀ` over the pairs, as one group of wgmmas. Only `wait` may read the result.

    An `a` may also be one subtile's width of registers, in `Layout.WGMMA` or for 8 bits `Layout.WGMMA_8BIT`.
    """
    if target.current().interpreted:
        for a, b in pairs:
            left = a.read() if isinstance(a, Tile) else a.astype(jnp.float32)
            acc += jnp.matmul(left, b.read().T, precision="highest")
        plgpu.commit_smem()  # These were plain loads, which TMA must not overtake when it refills the tiles.
        return acc

    subtiles = ptx.read_only(SWIZZLED)
    refs = [(a.subtiles if isinstance(a, Tile) else a, b.subtiles) for a, b in pairs]
    held = plgpu.Layout.WGMMA_8BIT if pairs[0][1].subtiles.dtype.itemsize == 1 else plgpu.Layout.WGMMA
    ref_types = [(subtiles if isinstance(a, Tile) else held, subtiles) for a, _ in pairs]

    @inline(arg_types=(IN_FLIGHT, ref_types), return_type=_registers(acc, IN_FLIGHT))
    def issue(_: Any, registers: mgpu.FragmentedArray, memrefs: Any) -> mgpu.FragmentedArray:
        total = mgpu.WGMMAAccumulator.from_registers(registers, sync=False)
        ptx.statement("wgmma.fence.sync.aligned;")
        for (a, b), (a_memref, b_memref) in zip(pairs, memrefs, strict=True):
            b_atoms = mgpu.memref_transpose(_atoms(b_memref, b.k_minor), (1, 0, 3, 2))
            left = _atoms(a_memref, a.k_minor) if isinstance(a, Tile) else a_memref
            total = mgpu.wgmma(total, left, b_atoms, swizzle=SWIZZLE_BYTES)
        ptx.statement("wgmma.commit_group.sync.aligned;")
        return total.value

    return issue(acc, refs)


def wait_group(pending: int) -> None:
    """Waits until at most `pending` groups of wgmmas still read their tiles."""
    if not target.current().interpreted:
        plgpu.wgmma_wait(pending)


def wait(acc: jax.Array, pending: int = 0) -> jax.Array:
    """Waits for all but the last `pending` groups of wgmmas, and gives `acc` in `Layout.WGMMA`."""
    if target.current().interpreted:
        return acc

    @inline(arg_types=(IN_FLIGHT,), return_type=_registers(acc, plgpu.Layout.WGMMA))
    def read(_: Any, registers: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        ptx.statement(f"wgmma.wait_group.sync.aligned {pending};")
        # To the compiler the registers were ready all along: the barrier keeps their readers below the wait.
        return mgpu.optimization_barrier(registers).to_layout(mgpu.WGMMA_LAYOUT)

    return read(acc)


def rescaled(acc: jax.Array, factor: float) -> jax.Array:
    """Waits for all wgmmas, and gives the accumulator times `factor`, ready for more."""
    return resumed(wait(acc) * factor)


def resumed(sums: jax.Array) -> jax.Array:
    """An accumulator that starts from `sums`."""
    if target.current().interpreted:
        return sums

    @inline(arg_types=(plgpu.Layout.WGMMA,), return_type=_registers(sums, IN_FLIGHT))
    def resume(_: Any, registers: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        return mgpu.WGMMAAccumulator.from_registers(registers)._value

    return resume(sums)
