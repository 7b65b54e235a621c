"""What a chain is made of: skinny GEMMs, and functions of whole rows such as norms.

A link runs as one or two stages, each of which is a range of the chain's blocks.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.gemm.skinny import heuristics, register
from pallas_kernels.gemm.skinny.heuristics import SkinnyPlan
from pallas_kernels.gemm.skinny.problem import SkinnyGemm, SkinnyTile, Store
from pallas_kernels.gemm.skinny.reduce import SkinnyReduction
from pallas_kernels.gemm.skinny.register import SkinnyRefs
from pallas_kernels.primitives import barriers, layouts, masked, polling
from pallas_kernels.primitives.indexing import divide
from pallas_kernels.primitives.layouts import WARPGROUP_SIZE, Ref
from pallas_kernels.primitives.mma_sync import K_CHUNK
from pallas_kernels.primitives.polling import Polled

type Link = GemmLink | RowLink
type Stage = Callable[[LinkContext, jax.Array], None]  # takes the block's number within the stage

WARPGROUPS, BLOCKS_PER_SM = 2, 2
MAX_REGISTERS = 104  # for operands. A thread has 128 in all.
ROWS, WIDTH = 8, 16
TERMS = 2  # of bfloat16, in which a float32 sum passes through the workspace
ROW_LAYOUT = layouts.row_layout(WARPGROUP_SIZE, 2)


class LinkContext(NamedTuple):
    """What a link's stages see.

    Attributes:
      gmem: the refs of its `operands`. Those that earlier links write are `Polled`.
      outputs: each of these refs takes its result.
      spare_gmem: its `spare_columns` of the workspace.
    """

    gmem: Any
    outputs: Sequence[Any]
    spare_gmem: Ref | None
    smem: Any
    warpgroup: jax.Array


@dataclasses.dataclass(frozen=True)
class GemmLink:
    """A block takes a tile of `WIDTH`, all of whose weights it holds in registers.

    If the epilogue needs a greater `width`, the sums pass through the workspace to a second stage for it.
    """

    gemm: SkinnyGemm
    width: int

    @property
    def plan(self) -> SkinnyPlan:
        depth = pl.cdiv(self.gemm.shape.k, K_CHUNK * WARPGROUPS)
        return SkinnyPlan(ROWS, WIDTH, depth, WARPGROUPS, register_direct=True)

    @property
    def fits(self) -> bool:
        shape = self.gemm.shape
        registers = self.plan.depth * heuristics.chunk_registers(shape, WIDTH)
        return shape.rows <= ROWS and heuristics.is_small(shape) and registers <= MAX_REGISTERS

    @property
    def operands(self) -> Any:
        return SkinnyRefs.of(self.gemm)._replace(prefetch=None), self.gemm.extras

    @property
    def out_type(self) -> Any:
        return self.gemm.out_type

    @property
    def bytes(self) -> float:
        return self.gemm.shape.bytes

    @property
    def spare_columns(self) -> int:
        return self.gemm.shape.accumulators * TERMS * self.gemm.n if self.width > WIDTH else 0

    def scratch_type(self) -> SkinnyReduction:
        return SkinnyReduction.scratch_type(self.plan, self.gemm.shape.accumulators)

    def stages(self) -> list[tuple[int, Stage]]:
        """Each with its number of blocks. A greater `width` divides `n`."""
        wide = [(self.gemm.n // self.width, self._finish_wide)] if self.spare_columns else []
        return [(pl.cdiv(self.gemm.n, WIDTH), self._multiply), *wide]

    def _begin_epilogue(self, ctx: LinkContext, tile: SkinnyTile) -> Store:
        store = self.gemm.begin_epilogue(tile, ctx.gmem[0].scales, ctx.gmem[1])

        def store_each(*sums: jax.Array) -> None:
            for out_gmem in ctx.outputs:
                store(out_gmem, *sums)

        return store_each

    def _store_terms(self, ctx: LinkContext, tile: SkinnyTile, *sums: jax.Array) -> None:
        """Stores each sum as two bfloat16 terms. Those of one wide tile lie side by side in the workspace."""
        per_tile = self.width // WIDTH
        (wide, within), highs = divide(tile.n, per_tile), [y.astype(jnp.bfloat16) for y in sums]
        lows = (y - high.astype(y.dtype) for y, high in zip(sums, highs, strict=True))
        for i, term in enumerate([*highs, *(jnp.where(jnp.abs(low) < jnp.inf, low, 0) for low in lows)]):
            tile.store(ctx.spare_gmem, (wide * TERMS * len(sums) + i) * per_tile + within, term)

    def _multiply(self, ctx: LinkContext, n: jax.Array) -> None:
        gemm, plan, zero = self.gemm, self.plan, jnp.int32(0)
        tile = SkinnyTile(plan, zero, n)
        step = register.RegisterStep.load(gemm, plan, ctx.gmem[0], n, ctx.warpgroup)
        finish = (
            functools.partial(self._store_terms, ctx, tile)
            if self.spare_columns
            else self._begin_epilogue(ctx, tile)
        )
        x = step.load_input(ctx.gmem[0].x)
        if not isinstance(ctx.gmem[0].x, Polled):  # The weights' loads must stay first, as a poll ensures.
            barriers.end_basic_block()
        acc = register.row_sums(gemm, step.accumulate(gemm.zeros(plan), x))
        ctx.smem.reduce(plan, ctx.warpgroup, zero, acc, finish)

    def _finish_wide(self, ctx: LinkContext, n: jax.Array) -> None:
        plan, count = dataclasses.replace(self.plan, width=self.width), self.gemm.shape.accumulators

        @pl.when(ctx.warpgroup == 0)
        def _() -> None:
            finish = self._begin_epilogue(ctx, SkinnyTile(plan, jnp.int32(0), n))
            columns = TERMS * count * plan.width
            passed = polling.load(Polled(ctx.spare_gmem), (0, n), (ROWS, columns), plan.layout)
            terms = [passed[:, i : i + plan.width].astype(jnp.float32) for i in range(0, columns, plan.width)]
            finish(*map(jnp.add, terms[:count], terms[count:]))


@dataclasses.dataclass(frozen=True)
class RowLink:
    """A block takes a row, of which `function` gets each of the `operands` in float32 and `ROW_LAYOUT`.

    The last has the result's type. One of a single row serves every row. Rows are padded with zeros.
    """

    operands: Sequence[jax.Array]
    function: Callable[..., jax.Array]

    bytes = spare_columns = 0

    @property
    def out_type(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.operands[-1].shape, self.operands[-1].dtype)

    @property
    def fits(self) -> bool:
        rows, columns = self.out_type.shape
        return rows <= ROWS and len(self.operands) * columns <= MAX_REGISTERS * WARPGROUP_SIZE

    def scratch_type(self) -> None:
        return None

    def stages(self) -> list[tuple[int, Stage]]:
        return [(self.out_type.shape[0], self._apply)]

    def _apply(self, ctx: LinkContext, row: jax.Array) -> None:
        shape = 1, pl.cdiv(self.out_type.shape[1], 2 * WARPGROUP_SIZE) * 2 * WARPGROUP_SIZE

        @pl.when(ctx.warpgroup == 0)
        def _() -> None:
            indices = ((row * (len(x) > 1), 0) for x in self.operands)
            rows = [polling.load(*each, shape, ROW_LAYOUT) for each in zip(ctx.gmem, indices, strict=True)]
            y = self.function(*(x.astype(jnp.float32) for x in rows)).astype(self.out_type.dtype)
            for out_gmem in ctx.outputs:
                masked.store(out_gmem, (row, 0), y, ROW_LAYOUT)
