"""A mixture of experts as grouped GEMMs, forward and backward, for 16-bit operands.

A slot is one of a token's choices. Slots are sorted by expert, and each expert's are padded to whole tiles,
so that the intermediates are stored and loaded with no masks. The tokens' own rows are never copied into
that order: the GEMMs gather them as they load, and the padding comes as zeros. The only residuals are the
pre-activations `z`.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.formulas.activations import Activation
from pallas_kernels.gemm.epilogues.elementwise import ElementwiseEpilogue, Fragment, Subtile, in_strips
from pallas_kernels.gemm.epilogues.store import StoreEpilogue
from pallas_kernels.gemm.grouped import matmul, scheduler
from pallas_kernels.gemm.grouped.matmul import ALIGNED, GatherLoader, RowsLoader, RowsStore
from pallas_kernels.gemm.grouped.scheduler import RaggedKScheduler, RaggedMScheduler
from pallas_kernels.gemm.protocols import Fill
from pallas_kernels.gemm.sm90.heuristics import Costs
from pallas_kernels.gemm.sm90.loaders import TmaLoader
from pallas_kernels.gemm.tile_config import Problem, TileConfig
from pallas_kernels.layers import epilogues
from pallas_kernels.primitives.block_map import map_elements
from pallas_kernels.primitives.indexing import broadcast_rows, padded
from pallas_kernels.primitives.layouts import SWIZZLE_COLUMNS, WGMMA, Ref


class Matrices(NamedTuple):
    """`first` is the gate's matrices, if there is a gate, and `up`'s. `biases` are for both, or none."""

    first: Sequence[jax.Array]
    down: jax.Array
    biases: Sequence[jax.Array] = ()

    def aligned(self) -> "Matrices":
        first = tuple(padded(w, ALIGNED, SWIZZLE_COLUMNS) for w in self.first)
        biases = tuple(padded(bias, SWIZZLE_COLUMNS) for bias in self.biases)
        return Matrices(first, padded(self.down, SWIZZLE_COLUMNS, ALIGNED), biases)


def residual_shape(slots: int, experts: int, width: int, parts: int) -> tuple[int, int, int]:
    """Of the pre-activations that `forward` keeps, for experts that are `width` wide inside."""
    height = scheduler.tile_rows(slots, experts)
    return scheduler.max_row_tiles(slots, experts, height) * height, parts, width + -width % SWIZZLE_COLUMNS


class _SortedSlots:
    """The padded order of the slots of `ids`, in which an id of `experts` has no place."""

    def __init__(self, ids: jax.Array, experts: int) -> None:
        count, height = ids.size, scheduler.tile_rows(ids.size, experts)
        order, offsets = scheduler.sort(ids.ravel(), experts)
        tiles = scheduler.row_tiles(offsets, count, height)
        row = lax.iota(jnp.int32, len(tiles.row)) * height
        within = lax.broadcasted_iota(jnp.int32, (1, height), 1)
        sorted_at, place = tiles.row[:, None] + within, row[:, None] + within

        self.ids, self.experts = ids, experts
        # Padding has slots of its own past the last, so that no two rows have the same.
        self.slots = jnp.where(sorted_at < tiles.end[:, None], order[sorted_at], count + place).ravel()
        self.tokens = lax.div(self.slots, jnp.int32(ids.shape[1]))
        nowhere = jnp.full(count, place.size, jnp.int32)
        self.places = nowhere.at[self.slots].set(place.ravel(), unique_indices=True)
        self.tiles = tiles._replace(row=row, end=row + height)
        self.spans = scheduler.tiles_before(offsets, height) * height, jnp.diff(offsets)

    def ragged_m(self, depth: int, width: int, costs: Costs, *, gathers: bool = False) -> RaggedMScheduler:
        problem = Problem(1, len(self.slots), width, pl.cdiv(depth, SWIZZLE_COLUMNS))
        config = scheduler.ragged_m(problem, self.experts, costs, self.ids.size, gathers=gathers)
        return RaggedMScheduler(problem, config, self.tiles, groups=self.experts)

    def ragged_k(self, m: int, n: int, cluster: tuple[int, int]) -> RaggedKScheduler:
        problem = Problem(self.experts, m, n, pl.cdiv(self.ids.size, self.experts * SWIZZLE_COLUMNS))
        config = scheduler.ragged_k(problem, Costs(), cluster)
        return RaggedKScheduler(problem, config, self.spans, rows=len(self.slots))

    def by_slot(self, rows: jax.Array, k: int | slice = slice(None)) -> jax.Array:
        """What the padded `rows` hold for choice `k` of each token, or zeros."""
        return rows.at[self.places.reshape(self.ids.shape)[:, k]].get(mode="fill", fill_value=0)

    def combine(self, rows: jax.Array, weights: jax.Array | None = None) -> jax.Array:
        """For each token, the float32 sum of its slots' weighted `rows`, in the order of its choices."""
        terms = (self.by_slot(rows, k).astype(jnp.float32) for k in range(self.ids.shape[1]))
        if weights is not None:
            terms = (term * weights[:, k, None] for k, term in enumerate(terms))
        return sum(terms, jnp.float32(0)).astype(rows.dtype)

    def sums_by_expert(self, rows: jax.Array) -> jax.Array:
        """For each expert, the float32 sum of its padded `rows`. The tiles past the last hold anything."""
        tiles = len(self.tiles.row)
        is_used = lax.iota(jnp.int32, tiles) < self.tiles.count
        sums = jnp.where(is_used[:, None], rows.reshape(tiles, -1, rows.shape[1]).sum(1, jnp.float32), 0)
        is_own = self.tiles.group[None] == lax.iota(jnp.int32, self.experts)[:, None]
        return jnp.where(is_own[..., None], sums[None], 0).sum(1)


class _GateUpLoader(TmaLoader):
    """Alternates subtiles of the gate's and `up`'s matrices, so that they meet in one accumulator."""

    def fetch(self, gmem: Any, config: TileConfig, work: Any, step: jax.Array) -> Fill:
        def fill(stage: Ref, barrier: Ref) -> None:
            for subtile in range(count := self.arrivals(config)):
                column = work.n * (count // 2) + subtile // 2
                window = self.window(gmem[subtile % 2], config, work, step, column)
                plgpu.copy_gmem_to_smem(window, stage.at[0, subtile], barrier)

        return fill


class _ConcatenatedLoader(TmaLoader):
    """The gate's matrices and then `up`'s, as one operand along k."""

    def fetch(self, gmem: Any, config: TileConfig, work: Any, step: jax.Array) -> Fill:
        half, fetch = gmem[0].shape[2] // SWIZZLE_COLUMNS, super().fetch
        gate, up = fetch(gmem[:1], config, work, step), fetch(gmem[1:], config, work, step - half)
        return lambda *into: lax.cond(step < half, lambda: gate(*into), lambda: up(*into))


def _finish_backward(activation: Activation, fragment: Fragment) -> None:
    """The accumulator is the hidden values' gradient before routing weights, so it gives the weight's."""
    weights = fragment.rows("weights")

    def gradients(dhidden: jax.Array, *z: jax.Array) -> list[jax.Array]:
        weight = broadcast_rows(weights, dhidden)
        *dz, hidden = map_elements(activation.backward, [*z, dhidden * weight], WGMMA)
        return [*dz, hidden * weight, (hidden * dhidden).sum(1)]

    *dz, hidden, dweights = in_strips(gradients, fragment.acc, *fragment.inputs)
    for part, gradient in enumerate(dz):
        fragment.write(gradient, Subtile("dz", fragment.column, part))
    fragment.write(hidden, Subtile("hidden", fragment.column))
    fragment.write_rows("dweights", dweights)


def _project(name: str, order: _SortedSlots, rows: jax.Array, matrices: TmaLoader, width: int) -> jax.Array:
    tiles, store = order.ragged_m(rows.shape[1], width, Costs()), RowsStore(rows.dtype, whole=True)
    return matmul.run(name, tiles, RowsLoader("m", True, [rows]), matrices, store)


def forward(
    x: jax.Array,
    ids: jax.Array,
    weights: jax.Array,
    matrices: Matrices,
    activation: Activation,
    *,
    keep: bool,
) -> tuple[jax.Array, ...]:
    """The result and, to `keep`, what `backward` needs. No axis is empty, and unused slots weigh 0."""
    dtype, columns, x, w = x.dtype, x.shape[1], padded(x, ALIGNED), matrices.aligned()
    (experts, f, d), order, parts = w.down.shape, _SortedSlots(ids, len(w.down)), activation.parts
    outputs = {"hidden": jax.ShapeDtypeStruct((len(order.slots), f), dtype)}
    if keep:
        outputs["z"] = jax.ShapeDtypeStruct(residual_shape(ids.size, experts, f, parts), dtype)

    finish = functools.partial(epilogues.finish_activation, activation)
    bias = jnp.stack(w.biases, 1).reshape(-1, f) if w.biases else None
    epilogue = ElementwiseEpilogue(dtype, finish, {"bias": bias}, outputs, width=parts)
    first = (_GateUpLoader if parts == 2 else TmaLoader)("n", False, w.first)
    tiles = order.ragged_m(d, parts * f, epilogue.costs, gathers=True)
    out = matmul.run("experts_activation", tiles, GatherLoader("m", True, (x, order.tokens)), first, epilogue)
    results = _project("experts_down", order, out["hidden"], TmaLoader("n", False, [w.down]), d)
    return order.combine(results, weights)[:, :columns], *([out["z"]] if keep else [])


def backward(
    x: jax.Array,
    ids: jax.Array,
    weights: jax.Array,
    matrices: Matrices,
    activation: Activation,
    z: jax.Array,
    dy: jax.Array,
) -> tuple[jax.Array, ...]:
    """The gradients of `x`, the weights, each stack of matrices and any biases."""
    likes, dtype, w = (x, weights, *jax.tree.leaves(matrices)), x.dtype, matrices.aligned()
    x, dy = (padded(rows, ALIGNED) for rows in (x, dy))
    (_, f, d), order, (rows, parts, _) = w.down.shape, _SortedSlots(ids, len(w.down)), z.shape

    inputs = {"z": z, "weights": weights.ravel().at[order.slots].get(mode="fill", fill_value=0)}
    outputs = {
        "hidden": jax.ShapeDtypeStruct((rows, f), dtype),
        "dz": jax.ShapeDtypeStruct(z.shape, dtype),
        "dweights": jax.ShapeDtypeStruct((f // SWIZZLE_COLUMNS, rows), jnp.float32),
    }
    finish = functools.partial(_finish_backward, activation)
    epilogue = ElementwiseEpilogue(
        dtype, finish, inputs, outputs, reads=lambda n: [Subtile("z", n, i) for i in range(parts)]
    )
    tiles = order.ragged_m(d, f, epilogue.costs, gathers=True)
    # Beside the next accumulator this epilogue would spill, and a narrower tile costs more than the wait.
    tiles = dataclasses.replace(tiles, config=dataclasses.replace(tiles.config, deferred=False))
    loaders = GatherLoader("m", True, (dy, order.tokens)), TmaLoader("n", True, [w.down])
    out = matmul.run("experts_activation_gradient", tiles, *loaders, epilogue)
    dz = out["dz"].reshape(rows, parts * f)
    first = (_ConcatenatedLoader if parts == 2 else TmaLoader)("n", True, w.first)
    dx = order.combine(_project("experts_dx", order, dz, first, d))

    tokens = GatherLoader("m", False, (x, order.tokens))
    each_part = (RowsLoader("n", False, [dz], skip=part * f) for part in range(parts))
    tiles, store = order.ragged_k(d, f, (2, 1)), StoreEpilogue(dtype)
    dfirst = [matmul.run("experts_dgate_up", tiles, tokens, part, store) for part in each_part]
    loaders = RowsLoader("m", False, [out["hidden"]]), GatherLoader("n", False, (dy, order.tokens))
    ddown = matmul.run("experts_ddown", order.ragged_k(f, d, (1, 2)), *loaders, store)

    dbiases = jnp.split(order.sums_by_expert(dz).astype(dtype), parts, 1) if w.biases else ()
    gradients = dx, order.by_slot(out["dweights"].sum(0)), *dfirst, ddown, *dbiases
    return tuple(g[tuple(map(slice, like.shape))] for g, like in zip(gradients, likes, strict=True))
