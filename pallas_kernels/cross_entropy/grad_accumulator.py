"""A float32 sum of several products that ends as bfloat16, in no more memory than the float32 takes.

The sum lies in two bfloat16 arrays of its own shape, each thread's floats where that thread can move them
16 bytes at a time. The first product is stored, and later ones are added in L2, so no thread waits for
memory. The last reads the sum and rounds it into the first array. No pass clears it or casts it.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import vector

from pallas_kernels import target
from pallas_kernels.gemm.dense.gemm import DenseGemm
from pallas_kernels.gemm.epilogues.elementwise import SUBTILE
from pallas_kernels.gemm.epilogues.store import Store, store_panel
from pallas_kernels.gemm.protocols import Epilogue
from pallas_kernels.gemm.sm90 import heuristics
from pallas_kernels.gemm.tile_config import Problem, TileConfig
from pallas_kernels.gemm.tile_scheduler import WorkTile
from pallas_kernels.primitives import masked, ptx
from pallas_kernels.primitives.layouts import Ref
from pallas_kernels.primitives.masked import Index
from pallas_kernels.primitives.ptx import inline

WIDTH = 32  # divides the arrays' rows, since floats change places within that many columns
WGMMA, SPREAD = plgpu.Layout.WGMMA, plgpu.Layout.WGMMA_UPCAST_4X  # the same rows to a thread; 2 and 8 columns


class RunningTotal(NamedTuple):
    """Two arrays `[1, m, n]`, and how many products have been added and are still to be."""

    halves: tuple[Any, ...]
    counts: jax.Array

    @classmethod
    def empty(cls, m: int, n: int, *, products: int) -> "RunningTotal":
        """For two or more `products`."""
        halves = tuple(lax.empty((1, m, n + -n % WIDTH), jnp.bfloat16) for _ in range(2))
        return cls(halves, jnp.int32([0, products]))

    def plus(self, product: DenseGemm) -> "RunningTotal":
        """In place. Any rows and columns of `product` beyond the total's are dropped."""
        tiling = product.plan(heuristics.Costs(piece=SUBTILE))
        tiling = dataclasses.replace(tiling, deferred=False)  # No registers are left to hold float32 in.
        refs = RunningTotal(tuple(map(target.ref_to, self.halves)), self.counts)
        product.run("loss_table", tiling, _Add(tiling, refs))
        return RunningTotal(tuple(map(target.value_of, refs.halves)), self.counts + jnp.int32([1, -1]))

    @property
    def result(self) -> jax.Array:
        """Once the last product is in."""
        return self.halves[0][0]


def _places(
    halves: Sequence[Ref], memrefs: Sequence[ir.Value], at: Any, registers: np.ndarray, shape: tuple[int, ...]
) -> Iterator[tuple[np.ndarray, ir.Value, ir.Value]]:
    """A view of each two `registers` that move together, their address, and whether it is in the array."""
    groups = registers.reshape(-1, len(halves), 2, 2)  # 32 columns, half, register, row
    for half, (ref, memref) in enumerate(zip(halves, memrefs, strict=True)):
        for i, (address, inside) in enumerate(masked.vectors(ref, memref, at, shape, SPREAD)):
            yield groups[i // 2, half, :, i % 2], address, inside


def _read(halves: Sequence[Ref], at: Index, shape: tuple[int, ...]) -> jax.Array:
    """Block `at` of the sum. In the interpreter each array has 16 bits of every float."""
    if target.current().interpreted:
        bits = jnp.stack([masked.load(half, at, shape, WGMMA) for half in halves], -1)
        return lax.bitcast_convert_type(bits, jnp.float32)

    @inline(
        arg_types=([ptx.read_only()] * 2, [ptx.SCALAR] * 2),
        return_type=plgpu.ShapeDtypeStruct(shape, jnp.dtype("float32"), WGMMA),
    )
    def read(_: Any, memrefs: Any, at: Any) -> mgpu.FragmentedArray:
        registers = np.empty(mgpu.WGMMA_LAYOUT.registers_shape(shape), object)
        for pair, address, inside in _places(halves, memrefs, at, registers, shape):
            floats = ptx.load(ir.VectorType.get((4,), ir.F32Type.get()), address, inside)
            pair[0], pair[1] = (mgpu.utils.vector_slice(floats, slice(i, i + 2)) for i in (0, 2))
        return mgpu.FragmentedArray(_registers=registers, _layout=mgpu.WGMMA_LAYOUT, _is_signed=None)

    return read(list(halves), list(at))


def _write(halves: Sequence[Ref], at: Index, block: jax.Array, *, add: bool) -> None:
    """Sets block `at` of the sum, or adds to it. Each float has one writer, so the order is fixed."""
    if target.current().interpreted:
        bits = lax.bitcast_convert_type(
            block + _read(halves, at, block.shape) if add else block, jnp.bfloat16
        )
        for i, half in enumerate(halves):
            masked.store(half, at, bits[..., i], WGMMA)
        return

    @inline(arg_types=([plgpu.RefType()] * 2, [ptx.SCALAR] * 2, WGMMA))
    def write(_: Any, memrefs: Any, at: Any, value: mgpu.FragmentedArray) -> None:
        instruction = f"@$1 {'red.global.add' if add else 'st.global'}.v4.f32 [$0], {{$2, $3, $4, $5}};"
        for pair, *place in _places(halves, memrefs, at, value.registers, block.shape):
            floats = (vector.extract(register, [], [i]) for register in pair for i in (0, 1))
            ptx.statement(instruction, "l,b,f,f,f,f", *place, *floats)

    write(list(halves), list(at), block)


@dataclasses.dataclass(frozen=True)
class _Add(Epilogue):
    tiling: TileConfig
    arrays: RunningTotal

    def out_type(self, problem: Problem) -> None:
        return None

    def scratch_type(self) -> Any:
        return Store(jnp.bfloat16, self.tiling).scratch_type()

    def begin(self, gmem: RunningTotal, work: WorkTile, member: jax.Array) -> tuple[jax.Array, jax.Array]:
        return gmem.counts[0] == 0, gmem.counts[1] == 1

    def pieces(self, begun: Any, acc: jax.Array, work: WorkTile, member: jax.Array) -> list[Any]:
        return [(acc, *begun)]

    def store(
        self, gmem: Any, out_gmem: None, smem: Ref, work: WorkTile, member: jax.Array, i: int, piece: Any
    ) -> None:
        (acc, is_first, is_last), halves = piece, [half.at[0] for half in gmem.halves]
        down = work.m * self.tiling.consumers + member
        at = down, work.n
        pl.when(is_first)(lambda: _write(halves, at, acc, add=False))
        pl.when(~is_first & ~is_last)(lambda: _write(halves, at, acc, add=True))

        @pl.when(is_last)
        def _() -> None:
            # All of the block is read before any is overwritten: a panel's store aligns the warps.
            total, panels = (
                (acc + _read(halves, at, acc.shape)).astype(jnp.bfloat16),
                self.tiling.n // SUBTILE,
            )
            for j in range(panels):
                panel = total[:, j * SUBTILE : (j + 1) * SUBTILE]
                store_panel(
                    gmem.halves[0], smem.at[member], work.batch, (down, work.n * panels + j), j, panel
                )
