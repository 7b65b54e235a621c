"""The product `x · tableᵀ`, whose epilogue exponentiates the logits so that they are never stored.

It is bound by the tensor cores. A tile leaves its rows' sums and largest logits, in which each row's label
and the columns past the vocabulary take no part.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.blocks import Ref
from pallas_kernels.gemm import planning, tensor_core
from pallas_kernels.gemm.dense import Operand
from pallas_kernels.gemm.epilogue import Store, vector, whole_tiles
from pallas_kernels.gemm.fused_epilogue import by_row
from pallas_kernels.gemm.loaders import TmaLoader
from pallas_kernels.gemm.mainloop import Epilogue, MainLoop
from pallas_kernels.gemm.schedule import Bands, Work
from pallas_kernels.gemm.tiling import Problem, Tiling

LEAST = float(jnp.finfo(jnp.float32).min)


def main_loop(name, a, b, problem, tiling, epilogue, **options):
    left, right = (
        TmaLoader(side, x.k_minor, jnp.bfloat16, 1, [x.array]) for side, x in zip("mn", (a, b), strict=True)
    )

    def multiply(acc, stages, member):
        return tensor_core.multiply(
            acc, (left.tile(stages[0], 0, member, tiling.consumers), right.tile(stages[1], 0))
        )

    return MainLoop(name, problem, tiling, [left, right], multiply, epilogue, **options).run()


class Tiles(NamedTuple):
    """What the tiles leave. Rows and tiles may be padded, with anything.

    Attributes:
      sums, peaks: float32 `[tiles, rows]`.
      powers: bfloat16 `[1, rows, vocab]`, its rows padded with zeros to whole panels.
    """

    sums: jax.Array
    peaks: jax.Array
    powers: jax.Array | None


@dataclasses.dataclass(frozen=True)
class _Exponentiate(Epilogue):
    """`arrays` are the labels, the shifts and `Tiles` of refs. With no shifts, each tile uses its peaks."""

    tiling: Tiling
    vocab: int
    arrays: tuple[jax.Array, jax.Array | None, Tiles]

    @property
    def _store(self) -> Store:
        return Store(jnp.bfloat16, self.tiling)

    def out_type(self, problem: Problem) -> None:
        return None

    def scratch_type(self) -> Any:
        return self._store.scratch_type()

    def _block(self, work: Work, member: jax.Array) -> tuple[jax.Array, int]:
        return work.m * self.tiling.consumers + member, self.tiling.accumulator[0]

    def begin(self, gmem: Any, work: Work, member: jax.Array) -> Any:
        return jax.tree.map(lambda ref: vector(ref, *self._block(work, member), 0), gmem[:2])

    def masked(self, acc: jax.Array, labels: jax.Array, work: Work) -> jax.Array:
        first = work.n * self.tiling.n
        columns = plgpu.broadcasted_iota(jnp.int32, acc.shape, 1, layout=plgpu.Layout.WGMMA)
        counts = columns != by_row(labels - first, acc)
        if self.vocab % self.tiling.n:
            counts &= columns < self.vocab - first
        return jnp.where(counts, acc, jnp.float32(-jnp.inf))

    def pieces(self, begun: Any, acc: jax.Array, work: Work, member: jax.Array) -> list[Any]:
        labels, shifts = begun
        logits = self.masked(acc, labels, work)
        peaks = jnp.maximum(logits.max(1), LEAST)
        powers = jnp.exp(logits - by_row(peaks if shifts is None else shifts, acc))
        panels = [None] if shifts is None else self._store.pieces(([], []), powers, work, member)
        return [(panel, () if i else (powers.sum(1), peaks)) for i, panel in enumerate(panels)]

    def store(
        self, gmem: Any, out_gmem: None, smem: Ref, work: Work, member: jax.Array, i: int, piece: Any
    ) -> None:
        (panel, statistics), (block, rows) = piece, self._block(work, member)
        for ref, values in zip(gmem[2], statistics, strict=False):
            ref[work.n, pl.ds(block * rows, rows)] = values
        if panel is not None:
            self._store.store(None, gmem[2].powers, smem, work, member, i, panel)


@dataclasses.dataclass(frozen=True)
class _AllOrNone(Bands):
    """Every tile if `arrays[0]` is 1, and none if it is 0."""

    def count(self, gmem: Any) -> Any:
        return gmem[0] * self.most


@dataclasses.dataclass(frozen=True)
class Powers:
    """The kernel for `rows` tokens at a time. `table` is `[vocab, d]` if `k_minor`, and may be padded."""

    rows: int
    d: int
    vocab: int
    k_minor: bool

    @property
    def problem(self) -> Problem:
        return Problem(1, self.rows, self.vocab, pl.cdiv(self.d, 64))

    @property
    def tiling(self) -> Tiling:
        return planning.choose(self.problem, planning.Costs(piece=64))

    def blank(self, *, with_powers: bool) -> Tiles:
        t = self.tiling
        *_, down, across = t.grid(self.problem)
        statistics = [lax.empty((across, down * t.m * t.cluster[0]), jnp.float32) for _ in range(2)]
        shape = (1, self.rows, self.vocab + -self.vocab % 64)
        return Tiles(*statistics, lax.empty(shape, jnp.bfloat16) if with_powers else None)

    def epilogue(self, *args):
        return _Exponentiate(self.tiling, self.vocab, args)

    def fill(
        self,
        tiles: Tiles,
        x: jax.Array,
        table: jax.Array,
        labels: jax.Array,
        shifts: jax.Array | None,
        needed: jax.Array,
    ) -> Tiles:
        """`tiles` overwritten for `exp(logits − shifts)`. Unless `needed`, the kernel ends at once."""
        refs = jax.tree.map(jax.new_ref, tiles)
        epilogue = self.epilogue(*jax.tree.map(whole_tiles, (labels, shifts)), refs)
        schedule = _AllOrNone(self.problem, self.tiling, needed.astype(jnp.int32)[None])
        name = "loss_sums" if shifts is None else "loss_powers"
        operands = Operand(x[None], True), Operand(table[None], self.k_minor)
        main_loop(name, *operands, self.problem, self.tiling, epilogue, schedule=schedule, approx_math=True)
        return jax.tree.map(jax.freeze, refs)
