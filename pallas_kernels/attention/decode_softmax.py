"""Decode attention's online softmax, which each warp runs on its own slots, and the merging of its parts."""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention.decode_cache import FP8, CacheRow, saturated
from pallas_kernels.attention.decode_plan import DecodePlan
from pallas_kernels.attention.mods import BlockMods, Mods
from pallas_kernels.attention.softmax import LOG2_E
from pallas_kernels.primitives import barriers, decode_mma
from pallas_kernels.primitives.block_map import Index
from pallas_kernels.primitives.decode_mma import HEADS, OUTPUTS, ROWS, SCORES, for_outputs
from pallas_kernels.primitives.indexing import broadcast_along, fori_loop, iota
from pallas_kernels.primitives.layouts import Layout, Ref

_EMPTY_MAX = float(jnp.finfo(jnp.float32).min)  # The maximum of no scores. A difference of two is not NaN.


class PartialAttention(NamedTuple):
    """Attention over some slots: its output and its log-sum-exp, or their refs.

    That is one term in base 2. But a score function may give huge scores, beside which the logarithm of their
    count would be lost. Then it is the maximum as it stands, and the rest in base 2.
    """

    output: Any
    lse: Sequence[Any]


class WarpSums(NamedTuple):
    """For each warp and head: the largest score so far, the sum of the weights, and that of the values."""

    row_max: jax.Array
    total: jax.Array
    output: jax.Array


class Cascade(NamedTuple):
    """A block's query heads see the slots of their own row, and of another's the first `shared`."""

    is_own: jax.Array
    shared: jax.Array


def lse_terms(mods: Mods) -> int:
    return 1 if mods.score is None else 2


def broadcast_column(column: jax.Array, width: int, layout: Layout) -> jax.Array:
    return broadcast_along(plgpu.layout_cast(column, layout.reduce(1)), (len(column), width), 0, layout)


def as_operand(queries: jax.Array, cache_dtype: Any) -> jax.Array:
    """One instruction widens fp8 to float16, but none to bfloat16."""
    return saturated(queries, jnp.float16) if cache_dtype == FP8 else queries


@dataclasses.dataclass(frozen=True)
class DecodeSoftmax:
    """In a kernel, for `q` of `[batch, kv_heads, group, ·]`. `dim` is rounded up to 64, 128 or 256."""

    plan: DecodePlan
    dim: int
    capacity: int
    scale: float
    window: int | None
    ring: bool
    mods: Mods
    q_gmem: Ref
    operands_gmem: Sequence[Ref]

    def mods_at(self, corner: tuple[Any, Any], place: Any, layout: Layout) -> BlockMods:
        """`place(row, column)` counts an element's head in the group, and its slot, from `corner`."""
        batch, kv_heads, group, _ = self.q_gmem.shape
        head = Index(lax.axis_index("kv_head") * group + corner[0], kv_heads * group)
        indices = Index(lax.axis_index("row"), batch), head, Index(corner[1], 2**31)

        def on_grid(row: Any, column: Any, batch: Any, head: Any, first: Any) -> tuple[Any, ...]:
            own, slot = place(row, column)
            return batch, head + own, jnp.int32(0), first + slot

        return BlockMods(self.mods, self.operands_gmem, 1, self.capacity, on_grid, indices, layout)

    @property
    def to_base(self) -> float:
        """Brings a score to the base of a log-sum-exp's first term."""
        return LOG2_E ** (2 - lse_terms(self.mods))

    def scores(self, here: BlockMods, products: jax.Array) -> jax.Array:
        """From `q·k`, in that base. They are −∞ where the mask function says."""
        return here.masked(-jnp.inf, here.modified(products * (self.scale * self.to_base)))

    def _weight(self, score: jax.Array, row_max: jax.Array, *rest: Any) -> jax.Array:
        return jnp.exp2(sum(rest, (score - row_max) * LOG2_E ** (lse_terms(self.mods) - 1)))

    def _lse(self, row_max: jax.Array, total: jax.Array) -> Sequence[jax.Array]:
        if lse_terms(self.mods) == 2:
            return row_max, jnp.log2(total)
        return (row_max + jnp.log2(jnp.maximum(total, 1)),)

    def natural_lse(self, part: PartialAttention) -> jax.Array:
        first, *rest = part.lse
        return first + rest[0] / LOG2_E if rest else jnp.where(first > _EMPTY_MAX, first / LOG2_E, -jnp.inf)

    def normalized(self, sums: WarpSums) -> PartialAttention:
        factor = 1 / jnp.maximum(sums.total, 1)  # The largest score gives 1, so only an empty sum changes.
        return PartialAttention(sums.output * for_outputs(factor, self.dim), self._lse(*sums[:2]))

    def merge(self, parts: Sequence[PartialAttention]) -> PartialAttention:
        row_max = functools.reduce(jnp.maximum, (part.lse[0] for part in parts))
        weights = [self._weight(part.lse[0], row_max, *part.lse[1:]) for part in parts]
        total = functools.reduce(operator.add, weights)
        output = functools.reduce(operator.add, map(operator.mul, weights, (part.output for part in parts)))
        return PartialAttention(output / jnp.maximum(total, 1), self._lse(row_max, total))

    def _slot(self, row: Any, column: Any) -> Any:
        """Of a score, within its step. Each warp has eight rows."""
        return (row >> 3) * self.plan.slots + column

    def _is_seen(self, base: Any, ones: jax.Array) -> jax.Array:
        """Whether the mask function shows each score's slot to any head of the block."""
        group = self.q_gmem.shape[2]

        def seen_by(i: int) -> jax.Array:
            corner = jnp.minimum(lax.axis_index("heads") * HEADS + i, group - 1), base
            return self.mods_at(corner, lambda *at: (0, self._slot(*at)), SCORES).masked(0, ones)

        return functools.reduce(operator.add, map(seen_by, range(min(group, HEADS)))) > 0

    def _visible(self, row: CacheRow, first: Any, base: Any) -> jax.Array:
        slot = self._slot(*(iota((ROWS, self.plan.slots), axis, SCORES) for axis in (0, 1)))
        visible = slot < row.length - base
        visible = visible if self.window is None else visible & (slot >= first - base)
        return visible & (slot != row.place - base) if self.ring else visible

    def empty(self) -> WarpSums:
        zeros = plgpu.layout_cast(jnp.zeros(ROWS, jnp.float32), SCORES.reduce(1))
        output = plgpu.layout_cast(jnp.zeros((ROWS, self.dim), jnp.float32), OUTPUTS)
        return WarpSums(zeros + _EMPTY_MAX, zeros, output)

    def over(
        self,
        row: CacheRow,
        queries: jax.Array,
        first: Any,
        sums: WarpSums | None = None,
        cascade: Cascade | None = None,
    ) -> WarpSums:
        """`sums` after this warp's share of a row's filled slots from `first` on, less the one at `place`."""
        plan, dim = self.plan, self.dim
        warpgroup = plan.split() * plan.warpgroups + plan.warpgroup()
        in_registers = decode_mma.keys_layout(plan.slots), decode_mma.values_layout(plan.slots)

        def attend(block: Any, page: Any, rows: Any, sums: WarpSums | None) -> WarpSums:
            keys, values = row.load(page, block, (plan.block, dim), in_registers, rows)
            barriers.end_basic_block()  # The values are then in flight while the scores are computed.
            base = block * plan.block
            visible, corner = self._visible(row, first, base), (lax.axis_index("heads") * HEADS, base)
            here = self.mods_at(corner, lambda *at: (at[0] & HEADS - 1, self._slot(*at)), SCORES)
            scores = jnp.where(visible, self.scores(here, decode_mma.scores(queries, keys)), -jnp.inf)
            if cascade is not None:
                sees = cascade.is_own | (base < cascade.shared)
                scores = jnp.where(broadcast_column(sees, plan.slots, SCORES), scores, -jnp.inf)
            if self.mods.mask is not None:  # The heads share the values, which are cleared for all or none.
                visible &= self._is_seen(base, jnp.ones_like(scores))
            row_max = jnp.maximum(scores.max(1), sums.row_max if sums else _EMPTY_MAX)
            weights = self._weight(scores, broadcast_column(row_max, plan.slots, SCORES))
            total, weights = weights.sum(1), here.dropped(weights).astype(queries.dtype)
            is_cleared = rows is not None and not (self.window or self.ring or self.mods.mask)  # by the load
            output = decode_mma.weighted_values(weights, values, None if is_cleared else visible)
            if cascade is not None:  # A weight of 0 would not hide another row's NaN.
                output = jnp.where(for_outputs(total, dim) > 0, output, 0)
            if sums is None:
                return WarpSums(row_max, total, output)
            rescale = self._weight(sums.row_max, row_max)
            total += rescale * sums.total
            return WarpSums(row_max, total, output + for_outputs(rescale, dim) * sums.output)

        if row.pages_gmem is None and self.capacity <= plan.span:  # The loads need not wait for the length.
            return attend(warpgroup, None, None, None)
        start = lax.div(jnp.int32(first), jnp.int32(plan.block)) + warpgroup

        def step(i: jax.Array, state: tuple[Any, WarpSums]) -> tuple[Any, WarpSums]:
            (page, sums), block = state, start + i * (plan.span // plan.block)
            following = row.page(block * plan.block + plan.span)
            return following, attend(block, page, row.length - block * plan.block, sums)

        steps = lax.div(row.length - start * plan.block + plan.span - 1, jnp.int32(plan.span))
        return fori_loop(0, steps, step, (row.page(start * plan.block), sums or self.empty()))[1]
