"""KL(teacher ‖ student) of two heads, and the student's gradients, for one chunk of tokens.

The logits' gradient is `q − p`, so neither head's epilogue can make it: each needs the sum of its whole row.
Each GEMM instead stores its logits less their tile's maximum, in float16, which is most exact where the
probability is. One pass, which memory bounds, then reads both, sums the divergence, and writes the gradient
over the student's logits. The cross-entropy's two GEMMs do the rest.

The rows' sums are of the logits as they were rounded. So both distributions sum to 1, and where they are
alike the roundings reach the divergence only in second order.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import target
from pallas_kernels.cross_entropy.head import CHUNK_BYTES, FusedHead, Wanted
from pallas_kernels.cross_entropy.logits import LogitTransform
from pallas_kernels.gemm.epilogues import store
from pallas_kernels.gemm.epilogues.elementwise import SUBTILE
from pallas_kernels.gemm.protocols import Epilogue, EpilogueContext
from pallas_kernels.gemm.sm90.heuristics import Costs
from pallas_kernels.gemm.tile_config import Problem, TileConfig
from pallas_kernels.primitives import layouts, masked
from pallas_kernels.primitives.indexing import broadcast_along, broadcast_rows, divide, fori_loop, iota
from pallas_kernels.primitives.layouts import WARP_SIZE, WGMMA, Ref

TILE = 256  # the classes that share a maximum
LOWEST = float(jnp.finfo(jnp.float16).min)
MIN_ROWS = 1024  # With fewer, a GEMM is bound by reading its table.
LAYOUT, BLOCK = layouts.row_layout(WARP_SIZE, TILE // WARP_SIZE), (8, TILE)  # of the pass
SPAN = 9  # the tiles of a row that one warpgroup of the pass takes


def _as(x: jax.Array, dtype: Any) -> jax.Array:
    return lax.bitcast_convert_type(x, dtype)


@dataclasses.dataclass(frozen=True)
class _RelativeLogitsEpilogue(Epilogue):
    """Writes the logits, each tile's maxima, and each subtile's sums of exponentials, with padded rows."""

    vocab: int
    transform: LogitTransform
    arrays: None = None

    def out_type(self, problem: Problem, config: TileConfig) -> list[jax.ShapeDtypeStruct]:
        *_, down, tiles = config.grid(problem)
        shapes = ((tiles * n, down * config.cluster[0] * config.m) for n in (1, TILE // SUBTILE))
        logits = jax.ShapeDtypeStruct((1, problem.m, tiles * TILE), jnp.bfloat16)
        return [logits, *(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes)]

    def scratch_type(self, config: TileConfig) -> Any:
        return store.slots_type(config, jnp.bfloat16)

    def fragments(self, ctx: EpilogueContext, acc: jax.Array, preloaded: None) -> list[Any]:
        classes = self.vocab - ctx.work.n * TILE

        def mask(logits: jax.Array) -> jax.Array:
            return jnp.where(iota(logits.shape, 1, WGMMA) < classes, logits, jnp.float32("-inf"))

        logits = lax.cond(classes < TILE, mask, lambda logits: logits, self.transform.logits(acc, None))
        tile_max = logits.max(1)
        relative = (logits - broadcast_rows(tile_max, logits)).astype(jnp.float16)
        return [(relative[:, i : i + SUBTILE], None if i else tile_max) for i in range(0, TILE, SUBTILE)]

    def store(self, ctx: EpilogueContext, i: int, fragment: Any) -> None:
        """The exponentials are taken here, where they run beside the next tile's k steps."""
        (subtile, tile_max), (logits_gmem, max_gmem, sums_gmem) = fragment, ctx.out_gmem
        rows, at = pl.ds(ctx.row_block * SUBTILE, SUBTILE), (ctx.row_block, ctx.column_block(i))
        subtile = lax.optimization_barrier(
            subtile
        )  # Or the work on it is hoisted out of the loop, and spills.
        subtile_smem = store.stage_subtile(ctx.own_smem, i, _as(subtile, jnp.bfloat16))
        store.send_subtile(subtile_smem, logits_gmem, ctx.work.batch, at)
        sums_gmem[at[1], rows] = jnp.exp(subtile.astype(jnp.float32)).sum(1)
        if tile_max is not None:
            max_gmem[ctx.work.n, rows] = tile_max


class LogSoftmax(NamedTuple):
    """A class's log-probability is its entry in `relative` plus its tile's in `offsets`.

    Attributes:
      relative: `[rows, tiles · TILE]`, the bits of float16 in an array that the gradient can overwrite.
      offsets: `[tiles, rows]`.
    """

    relative: Any
    offsets: Any
    lse: Any

    @classmethod
    def of(cls, head: FusedHead, x: jax.Array) -> "LogSoftmax":
        gemm, epilogue = head.gemm(x), _RelativeLogitsEpilogue(head.vocab, head.transform)
        relative, tile_max, sums = gemm.run("kl_logits", gemm.plan(Costs(fragment_width=TILE)), epilogue)
        below = tile_max - (row_max := tile_max.max(0))[None]
        log_sum = jnp.log((sums.reshape(len(below), -1, len(row_max)).sum(1) * jnp.exp(below)).sum(0))
        return cls(relative[0], (below - log_sum[None])[:, : len(x)], (row_max + log_sum)[: len(x)])


def _pass(
    transform: LogitTransform, student: LogSoftmax, teacher: LogSoftmax, piece: jax.Array, factors: Any
) -> tuple[jax.Array, jax.Array]:
    """The divergence of the rows that `teacher` has, and the student's `relative` with their gradient.

    The student's arrays, and the `factors` of `q` and `p`, have an axis of pieces in front of their rows'.
    """
    tiles, rows = teacher.offsets.shape
    spans = pl.cdiv(tiles, SPAN)
    relative_gmem = target.ref_to(student.relative)

    def body(piece_gmem: Ref, logits_gmem: Ref, offsets_gmem: Any, vectors_gmem: Any, sums_gmem: Ref) -> None:
        (block, span), piece = divide(lax.axis_index("block"), spans), piece_gmem[0]

        def by_row(ref: Ref) -> jax.Array:
            return masked.load(ref, (block, 0), BLOCK, LAYOUT, broadcast=True)

        def log_probs(ref: Ref, offsets: Ref, tile: jax.Array) -> jax.Array:
            relative = _as(masked.load(ref, (block, tile), BLOCK, LAYOUT), jnp.float16)
            return jnp.maximum(relative.astype(jnp.float32), LOWEST) + by_row(offsets)

        vectors = [by_row(ref.at[piece]) for ref in vectors_gmem]

        def one_tile(i: jax.Array, terms: jax.Array) -> jax.Array:
            tile = span * SPAN + i
            log_q = log_probs(relative_gmem.at[piece], offsets_gmem[0].at[tile, piece], tile)
            log_p = log_probs(logits_gmem, offsets_gmem[1].at[tile], tile)
            p = jnp.exp(log_p)
            if vectors:
                lse, of_q, of_p = vectors
                gradient = transform.through_cap(of_q * jnp.exp(log_q) - of_p * p, log_q + lse)
                masked.store(relative_gmem.at[piece], (block, tile), gradient.astype(jnp.bfloat16), LAYOUT)
            return terms + p * (log_p - log_q)

        zeros = plgpu.layout_cast(jnp.zeros(BLOCK, jnp.float32), LAYOUT)
        terms = fori_loop(0, jnp.minimum(SPAN, tiles - span * SPAN), one_tile, zeros)
        masked.store(sums_gmem.at[span], (block, 0), broadcast_along(terms.sum(1), BLOCK, 0, LAYOUT), LAYOUT)

    offsets, vectors = (student.offsets, teacher.offsets), [student.lse, *factors] if factors else []
    sums = target.launch(
        body,
        name="kl_pass",
        approx_math=True,
        auto_barriers=False,  # No thread reads what another writes.
        out_type=jax.ShapeDtypeStruct((spans, rows, 1), jnp.float32),
        grid=(pl.cdiv(rows, BLOCK[0]) * spans,),
        grid_names=("block",),
    )(piece[None], teacher.relative, *jax.tree.map(lambda x: x[..., None], (offsets, vectors)))
    return sums.sum((0, 2)), target.value_of(relative_gmem)


@dataclasses.dataclass(frozen=True)
class FusedDivergence:
    """A token's scores are its divergence, and the student's and the teacher's log-sum-exp."""

    heads: Sequence[FusedHead]  # the student's, and the teacher's

    def chunk_tokens(self, tokens: int) -> int:
        fitting = int(CHUNK_BYTES / 4 / self.heads[0].vocab) // 256 * 256
        return max(min(self.heads[0].chunk_tokens(tokens), fitting), MIN_ROWS)

    def _compared(self, xs: Sequence[jax.Array], factors: Any) -> tuple[tuple[jax.Array, ...], jax.Array]:
        """The teacher's logits are made for half of a long chunk at a time, which saves memory."""
        (x, teacher_x), rows = xs, len(xs[0])
        pieces = 2 if rows >= 2 * MIN_ROWS and rows % 2 == 0 else 1
        relative, offsets, lse = LogSoftmax.of(self.heads[0], x)
        offsets, by_piece, factors = jax.tree.map(
            lambda y: y.reshape(*y.shape[:-1], pieces, -1), (offsets, lse, factors)
        )

        def one_piece(relative: jax.Array, given: Any) -> tuple[jax.Array, Any]:
            student, teacher = LogSoftmax(relative, offsets, by_piece), LogSoftmax.of(self.heads[1], given[1])
            kl, relative = _pass(self.heads[0].transform, student, teacher, given[0], factors)
            return relative, (kl, teacher.lse)

        relative, teacher_x = (y.reshape(pieces, rows // pieces, -1) for y in (relative, teacher_x))
        d_logits, (kl, teacher_lse) = lax.scan(
            one_piece, relative, (jnp.arange(pieces, dtype="int32"), teacher_x)
        )
        return (kl.ravel(), lse, teacher_lse.ravel()), d_logits.reshape(1, rows, -1)

    def scores(self, xs: Sequence[jax.Array]) -> tuple[jax.Array, ...]:
        return self._compared(xs, None)[0]

    def gradients(
        self,
        xs: Sequence[jax.Array],
        cotangents: Sequence[jax.Array],
        accs: Sequence[Any],
        wanted: Sequence[Wanted],
    ) -> tuple[tuple[jax.Array, ...], Sequence[Any], Sequence[Any]]:
        """The scores, and each head's `dx` and its table's next accumulator. The teacher's are None."""
        d_kl, d_lse, _ = (self.heads[0].transform.scaled(d.astype(jnp.float32)) for d in cotangents)
        scores, d_products = self._compared(xs, (d_kl + d_lse, d_kl))
        dx, acc = self.heads[0].products_gradients(d_products, None, xs[0], accs[0], wanted[0].x)
        return scores, [dx, None], [acc, None]
