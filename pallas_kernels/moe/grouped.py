"""A mixture of SwiGLU experts as grouped GEMMs, forward and backward, for 16-bit operands.

A slot is one of a token's choices. Slots are sorted by expert, and each expert's are padded to whole tiles,
so that the intermediates are stored and loaded with no masks. The tokens' own rows are never copied into
that order: the GEMMs gather them as they load, and the padding comes as zeros. The only residuals are the
outputs of the gate and up projections.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.formulas.activations import swiglu, swiglu_gradients
from pallas_kernels.gemm.epilogues.elementwise import (
    SUBTILE,
    ElementwiseEpilogue,
    Fragment,
    Subtile,
    in_strips,
)
from pallas_kernels.gemm.epilogues.store import StoreEpilogue
from pallas_kernels.gemm.grouped import heuristics, matmul, scheduler
from pallas_kernels.gemm.grouped.gather_loader import GatherLoader
from pallas_kernels.gemm.grouped.matmul import ALIGNED, RowsLoader, RowsStore
from pallas_kernels.gemm.grouped.scheduler import RaggedKScheduler, RaggedMScheduler
from pallas_kernels.gemm.sm90.heuristics import Costs
from pallas_kernels.gemm.sm90.loaders import TmaLoader
from pallas_kernels.gemm.tile_config import Problem, TileConfig
from pallas_kernels.layers import gated_mlp
from pallas_kernels.primitives.indexing import broadcast_rows, padded
from pallas_kernels.primitives.layouts import Ref


class Matrices(NamedTuple):
    gate: jax.Array
    up: jax.Array
    down: jax.Array

    def aligned(self) -> "Matrices":
        gate, up = (padded(w, ALIGNED, SUBTILE) for w in self[:2])
        return Matrices(gate, up, padded(self.down, SUBTILE, ALIGNED))


def _padded_rows(slots: int, experts: int) -> int:
    height = heuristics.tile_rows(slots, experts)
    return scheduler.max_row_tiles(slots, experts, height) * height


def residual_shape(slots: int, experts: int, width: int) -> tuple[int, int, int]:
    """Of the gate and `up` that `forward` keeps, for experts that are `width` wide inside."""
    return _padded_rows(slots, experts), 2, width + -width % SUBTILE


class _SortedSlots:
    """The padded order of the slots of `ids`, in which an id of `experts` has no place."""

    def __init__(self, ids: jax.Array, experts: int) -> None:
        count, height = ids.size, heuristics.tile_rows(ids.size, experts)
        order, offsets = scheduler.sort(ids.ravel(), experts)
        tiles = scheduler.row_tiles(offsets, count, height)
        row = lax.iota(jnp.int32, len(tiles.row)) * height
        within = lax.broadcasted_iota(jnp.int32, (1, height), 1)
        sorted_at, place = tiles.row[:, None] + within, row[:, None] + within

        self.ids, self.experts = ids, experts
        # Padding has slots of its own past the last, so that no two rows have the same.
        self.slots = jnp.where(sorted_at < tiles.end[:, None], order[sorted_at], count + place).ravel()
        self.tokens = lax.div(self.slots, jnp.int32(ids.shape[1]))
        self.places = (
            jnp.full(count, place.size, jnp.int32).at[self.slots].set(place.ravel(), unique_indices=True)
        )
        self.tiles = tiles._replace(row=row, end=row + height)
        self.spans = scheduler.tiles_before(offsets, height) * height, jnp.diff(offsets)

    def ragged_m(self, depth: int, width: int, costs: Costs, *, gathers: bool = False) -> RaggedMScheduler:
        problem = Problem(1, len(self.slots), width, pl.cdiv(depth, SUBTILE))
        tiling = heuristics.ragged_m(problem, self.experts, costs, self.ids.size, gathers=gathers)
        return RaggedMScheduler(self.tiles, self.experts, problem, tiling)

    def ragged_k(self, m: int, n: int, cluster: tuple[int, int]) -> RaggedKScheduler:
        problem = Problem(self.experts, m, n, pl.cdiv(self.ids.size, self.experts * SUBTILE))
        return RaggedKScheduler(
            self.spans, len(self.slots), problem, heuristics.ragged_k(problem, Costs(), cluster)
        )

    def by_slot(self, rows: jax.Array, k: int | slice = slice(None)) -> jax.Array:
        """What the padded `rows` hold for choice `k` of each token, or zeros."""
        return rows.at[self.places.reshape(self.ids.shape)[:, k]].get(mode="fill", fill_value=0)

    def combine(self, rows: jax.Array, weights: jax.Array | None) -> jax.Array:
        """For each token, the float32 sum of its slots' weighted `rows`, in the order of its choices."""
        terms = (self.by_slot(rows, k).astype(jnp.float32) for k in range(self.ids.shape[1]))
        if weights is not None:
            terms = (term * weights[:, k, None] for k, term in enumerate(terms))
        return sum(terms, jnp.float32(0)).astype(rows.dtype)


class _GateUpLoader(TmaLoader):
    """Alternates subtiles of the gate's and `up`'s matrices, so that they meet in one accumulator."""

    def fetch(self, gmem: Any, tiling: TileConfig, work: Any, step: jax.Array) -> Callable[[Ref, Ref], None]:
        def fill(stage: Ref, barrier: Ref) -> None:
            for subtile in range(count := self.arrivals(tiling)):
                window = self.window(
                    gmem[subtile % 2], tiling, work, step, work.n * (count // 2) + subtile // 2
                )
                plgpu.copy_gmem_to_smem(window, stage.at[0, subtile], barrier)

        return fill


class _ConcatenatedLoader(TmaLoader):
    """The gate's matrices and then `up`'s, as one operand along k."""

    def fetch(self, gmem: Any, tiling: TileConfig, work: Any, step: jax.Array) -> Callable[[Ref, Ref], None]:
        half, fetch = gmem[0].shape[2] // SUBTILE, super().fetch
        gate, up = fetch(gmem[:1], tiling, work, step), fetch(gmem[1:], tiling, work, step - half)
        return lambda *into: lax.cond(step < half, lambda: gate(*into), lambda: up(*into))


def _finish_backward(fragment: Fragment) -> None:
    """The accumulator is the hidden values' gradient before routing weights, so it gives the weight's."""
    weights = fragment.rows("weights")

    def gradients(dhidden: jax.Array, gate: jax.Array, up: jax.Array) -> list[jax.Array]:
        hidden, weight = swiglu(gate, up), broadcast_rows(weights, gate)
        return [*swiglu_gradients(gate, up, dhidden * weight), hidden * weight, (hidden * dhidden).sum(1)]

    dgate, dup, hidden, dweights = in_strips(gradients, fragment.acc, *fragment.inputs)
    fragment.write(dgate, Subtile("dgate_up", fragment.column, 0))
    fragment.write(dup, Subtile("dgate_up", fragment.column, 1))
    fragment.write(hidden, Subtile("hidden", fragment.column))
    fragment.write_rows("dweights", dweights)


def _project(name: str, order: _SortedSlots, rows: jax.Array, matrices: TmaLoader, width: int) -> jax.Array:
    scheduler = order.ragged_m(rows.shape[1], width, Costs())
    store = RowsStore(rows.dtype, scheduler.tiling, whole=True)
    return matmul.run(name, scheduler, RowsLoader("m", True, rows.dtype, 1, [rows]), matrices, store)


def forward(
    x: jax.Array, ids: jax.Array, weights: jax.Array, matrices: Matrices, *, keep: bool
) -> tuple[jax.Array, ...]:
    """The result and, to `keep`, what `backward` needs. No axis is empty, and unused slots weigh 0."""
    dtype, columns, x, w = x.dtype, x.shape[1], padded(x, ALIGNED), matrices.aligned()
    (experts, d, f), order = w.gate.shape, _SortedSlots(ids, len(w.gate))
    outputs = {"hidden": jax.ShapeDtypeStruct((len(order.slots), f), dtype)}
    if keep:
        outputs["gate_up"] = jax.ShapeDtypeStruct(residual_shape(ids.size, experts, f), dtype)

    scheduler = order.ragged_m(d, 2 * f, Costs(fragment_width=2 * SUBTILE, slots=2), gathers=True)
    out = matmul.run(
        "experts_swiglu",
        scheduler,
        GatherLoader("m", True, dtype, 1, (x, order.tokens)),
        _GateUpLoader("n", False, dtype, 1, w[:2]),
        ElementwiseEpilogue(scheduler.tiling, dtype, gated_mlp.finish_forward, {}, outputs, width=2),
    )
    results = _project("experts_down", order, out["hidden"], TmaLoader("n", False, dtype, 1, [w.down]), d)
    return order.combine(results, weights)[:, :columns], *([out["gate_up"]] if keep else [])


def backward(
    x: jax.Array, ids: jax.Array, weights: jax.Array, matrices: Matrices, gate_up: jax.Array, dy: jax.Array
) -> tuple[jax.Array, ...]:
    """The gradients of `x`, the weights and the three matrices."""
    likes, dtype, w = (x, weights, *matrices), x.dtype, matrices.aligned()
    x, dy = (padded(rows, ALIGNED) for rows in (x, dy))
    (_, d, f), order, rows = w.gate.shape, _SortedSlots(ids, len(w.gate)), len(gate_up)

    scheduler = order.ragged_m(d, f, Costs(fragment_width=SUBTILE, slots=2), gathers=True)
    # Beside the next accumulator this epilogue would spill, and a narrower tile costs more than the wait.
    scheduler = dataclasses.replace(scheduler, tiling=dataclasses.replace(scheduler.tiling, deferred=False))
    inputs = {"gate_up": gate_up, "weights": weights.ravel().at[order.slots].get(mode="fill", fill_value=0)}
    outputs = {
        "hidden": jax.ShapeDtypeStruct((rows, f), dtype),
        "dgate_up": jax.ShapeDtypeStruct(gate_up.shape, dtype),
        "dweights": jax.ShapeDtypeStruct((f // SUBTILE, rows), jnp.float32),
    }
    out = matmul.run(
        "experts_swiglu_gradient",
        scheduler,
        GatherLoader("m", True, dtype, 1, (dy, order.tokens)),
        TmaLoader("n", True, dtype, 1, [w.down]),
        ElementwiseEpilogue(
            scheduler.tiling, dtype, _finish_backward, inputs, outputs, reads=gated_mlp.reads_backward
        ),
    )
    dgate_up = out["dgate_up"].reshape(rows, 2 * f)
    dx = order.combine(
        _project("experts_dx", order, dgate_up, _ConcatenatedLoader("n", True, dtype, 1, w[:2]), d), None
    )

    def summed(name: str, scheduler: RaggedKScheduler, a: Any, b: Any) -> jax.Array:
        return matmul.run(name, scheduler, a, b, StoreEpilogue(dtype, scheduler.tiling))

    tokens = GatherLoader("m", False, dtype, 1, (x, order.tokens))
    halves = (RowsLoader("n", False, dtype, 1, [dgate_up], skip=skip) for skip in (0, f))
    dgate, dup = (summed("experts_dgate_up", order.ragged_k(d, f, (2, 1)), tokens, half) for half in halves)
    hidden = RowsLoader("m", False, dtype, 1, [out["hidden"]])
    cotangents = GatherLoader("n", False, dtype, 1, (dy, order.tokens))
    ddown = summed("experts_ddown", order.ragged_k(f, d, (1, 2)), hidden, cotangents)

    gradients = dx, order.by_slot(out["dweights"].sum(0)), dgate, dup, ddown
    return tuple(g[tuple(map(slice, like.shape))] for g, like in zip(gradients, likes, strict=True))
