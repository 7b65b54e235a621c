"""Attention of one new token a row over a KV cache, to which it adds that token's key and value in place.

It is bound by the cache's bytes, or for a short cache by the latency of one load. A cluster takes one row's
key head and splits its slots among all its warps, which load them straight into registers and each run an
online softmax. The warps' results are merged in shared memory, and the blocks' through DSMEM (cluster
split-K), always in the same order.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import target
from pallas_kernels.attention.mods import BlockMods, Mods, for_kernel
from pallas_kernels.attention.softmax import LOG2_E
from pallas_kernels.primitives import barriers, decode_mma, layouts, masked, mma_sync
from pallas_kernels.primitives.block_map import Index
from pallas_kernels.primitives.decode_mma import HEADS, OUTPUTS, ROWS, SCORES
from pallas_kernels.primitives.dsmem import DsmemBuffer
from pallas_kernels.primitives.indexing import broadcast_along, iota
from pallas_kernels.primitives.layouts import WARPS, Layout, Ref

MAX_HEAD_DIM = 256
MAX_GRID_ROWS = 65535  # and key heads: CUDA's limit on a grid's outer axes
_MERGED = layouts.row_layout(16, 2)  # of `[HEADS, dim]`
_TERM_COLUMNS = 32  # One vector for each lane: all that a block sends of a row's log-sum-exp.
_EMPTY_MAX = float(jnp.finfo(jnp.float32).min)  # The maximum of no scores. A difference of two is not NaN.
_CLUSTER_SIZES = (8, 4, 3, 2, 1)


class DecodePlan(NamedTuple):
    """`splits` blocks of `warpgroups` share a key head, and each warp takes `slots` at a step."""

    splits: int
    warpgroups: int
    slots: int

    @property
    def span(self) -> int:
        """The slots that a cluster covers in a step."""
        return self.splits * self.warpgroups * WARPS * self.slots


class _PartialAttention(NamedTuple):
    """Attention over some slots: its output and its log-sum-exp, or their refs.

    That is one term in base 2. But a score function may give huge scores, beside which the logarithm of their
    count would be lost. Then it is the maximum as it stands, and the rest in base 2.
    """

    output: Any
    lse: Sequence[Any]


def _broadcast(column: jax.Array, width: int, layout: Layout) -> jax.Array:
    return broadcast_along(plgpu.layout_cast(column, layout.reduce(1)), (len(column), width), 0, layout)


def filled_and_next(lengths: jax.Array, capacity: int, *, ring: bool) -> tuple[jax.Array, jax.Array]:
    """How many slots hold a token after `lengths` of them, and the slot that the next one takes."""
    if not ring:
        return (clipped := jnp.clip(lengths, 0, capacity - 1)), clipped
    return jnp.clip(lengths, 0, capacity), lax.rem(jnp.maximum(lengths, 0), jnp.int32(capacity))


class _DecodeInputs(NamedTuple):
    q: Ref
    new: Sequence[Ref]
    lengths: Ref
    sinks: Ref | None
    operands: Sequence[Ref]


@dataclasses.dataclass(frozen=True)
class _DecodeKernel:
    plan: DecodePlan
    dim: int  # rounded up to a multiple of 64
    scale: float
    window: int | None
    mods: Mods
    ring: bool

    def _split(self) -> Any:
        return lax.axis_index("split") if self.plan.splits > 1 else 0

    def _mods_at(
        self, gmem: _DecodeInputs, capacity: int, corner: tuple[Any, Any], place: Any, layout: Layout
    ) -> BlockMods:
        """`place(row, column)` counts an element's head in the group, and its slot, from `corner`."""
        batch, kv_heads, group, _ = gmem.q.shape
        head = Index(lax.axis_index("kv_head") * group + corner[0], kv_heads * group)
        indices = Index(lax.axis_index("row"), batch), head, Index(corner[1], 2**31)

        def on_grid(row: Any, column: Any, batch: Any, head: Any, first: Any) -> tuple[Any, ...]:
            own, slot = place(row, column)
            return batch, head + own, jnp.int32(0), first + slot

        return BlockMods(self.mods, gmem.operands, 1, capacity, on_grid, indices, layout)

    def _slot(self, row: Any, column: Any) -> Any:
        """Of a score, within its step. Each warp has eight rows."""
        return (row >> 3) * self.plan.slots + column

    def _is_seen(self, gmem: _DecodeInputs, capacity: int, first: Any, ones: jax.Array) -> jax.Array:
        """Whether the mask function shows each score's slot to any head of the block."""
        group = gmem.q.shape[2]

        def seen_by(i: int) -> jax.Array:
            corner = jnp.minimum(lax.axis_index("heads") * HEADS + i, group - 1), first
            return self._mods_at(gmem, capacity, corner, lambda *at: (0, self._slot(*at)), SCORES).masked(
                0, ones
            )

        return functools.reduce(operator.add, map(seen_by, range(min(group, HEADS)))) > 0

    @property
    def _terms(self) -> int:
        """Of a log-sum-exp."""
        return 1 if self.mods.score is None else 2

    def _scores(self, here: BlockMods, products: jax.Array) -> jax.Array:
        """From `q·k`, in the base of a log-sum-exp's first term. They are −∞ where the mask function says."""
        return here.masked(-jnp.inf, here.modified(products * (self.scale * LOG2_E ** (2 - self._terms))))

    def _weight(self, score: jax.Array, row_max: jax.Array, *rest: Any) -> jax.Array:
        return jnp.exp2(sum(rest, (score - row_max) * LOG2_E ** (self._terms - 1)))

    def _lse(self, row_max: jax.Array, total: jax.Array) -> Sequence[jax.Array]:
        if self._terms == 2:
            return row_max, jnp.log2(total)
        return (row_max + jnp.log2(jnp.maximum(total, 1)),)

    def _merge(self, parts: Sequence[_PartialAttention]) -> _PartialAttention:
        row_max = functools.reduce(jnp.maximum, (part.lse[0] for part in parts))
        weights = [self._weight(part.lse[0], row_max, *part.lse[1:]) for part in parts]
        total = functools.reduce(operator.add, weights)
        output = functools.reduce(operator.add, map(operator.mul, weights, (part.output for part in parts)))
        return _PartialAttention(output / jnp.maximum(total, 1), self._lse(row_max, total))

    def _online_softmax(
        self, gmem: _DecodeInputs, q_gmem: Ref, caches: Sequence[Ref], length: jax.Array, place: jax.Array
    ) -> _PartialAttention:
        """Each warp's result over `length` slots less the one at `place`, as `[ROWS, dim]` and `[ROWS]`."""
        (keys_gmem, values_gmem), plan, capacity, dim = caches, self.plan, caches[0].shape[0], self.dim
        shape = WARPS * plan.slots, dim
        warpgroup = self._split() * plan.warpgroups + lax.axis_index("warpgroup")
        first = 0 if self.window is None else jnp.maximum(length + 1 - self.window, 0)
        queries = masked.load(q_gmem, (lax.axis_index("heads"), 0), (HEADS, dim), decode_mma.QUERIES)

        def attend(step: Any, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            block = step * plan.splits * plan.warpgroups + warpgroup
            keys = masked.load(keys_gmem, (block, 0), shape, decode_mma.keys_layout(plan.slots))
            values = masked.load(values_gmem, (block, 0), shape, decode_mma.values_layout(plan.slots))
            mma_sync.hold_loads()  # The values are then in flight while the scores are computed.
            row, column = (iota((ROWS, plan.slots), axis, SCORES) for axis in (0, 1))
            slot = block * shape[0] + (row >> 3) * plan.slots + column
            visible = slot < length if self.window is None else (slot < length) & (slot >= first)
            visible = visible & (slot != place) if self.ring else visible
            corner = lax.axis_index("heads") * HEADS, block * shape[0]
            here = self._mods_at(
                gmem, capacity, corner, lambda *at: (at[0] & HEADS - 1, self._slot(*at)), SCORES
            )
            scores = jnp.where(visible, self._scores(here, decode_mma.scores(queries, keys)), -jnp.inf)
            if self.mods.mask is not None:  # The heads share the values, which are cleared for all or none.
                visible &= self._is_seen(gmem, capacity, corner[1], jnp.ones_like(scores))
            row_max = jnp.maximum(scores.max(1), carry[0] if carry else _EMPTY_MAX)
            weights = self._weight(scores, _broadcast(row_max, plan.slots, SCORES))
            total = weights.sum(1)
            output = decode_mma.weighted_values(here.dropped(weights).astype(values.dtype), values, visible)
            if not carry:
                return row_max, total, output
            rescale = self._weight(carry[0], row_max)
            return row_max, total + rescale * carry[1], output + _broadcast(rescale, dim, OUTPUTS) * carry[2]

        if capacity <= plan.span:  # The loads then need not wait for `length` to arrive.
            row_max, total, output = attend(0, ())
        else:
            zeros = plgpu.layout_cast(jnp.zeros(ROWS, jnp.float32), SCORES.reduce(1))
            start = lax.div(jnp.int32(first), jnp.int32(plan.span))
            left = length - warpgroup * shape[0]
            stop = lax.div(left + plan.span - 1, jnp.int32(plan.span))
            empty = zeros + _EMPTY_MAX, zeros, _broadcast(zeros, dim, OUTPUTS)
            row_max, total, output = lax.fori_loop(start, stop, attend, empty)
        factor = 1 / jnp.maximum(total, 1)  # The largest score alone gives 1, so only an empty sum changes.
        return _PartialAttention(output * _broadcast(factor, dim, OUTPUTS), self._lse(row_max, total))

    def _warp_parts(self, smem: _PartialAttention) -> list[_PartialAttention]:
        def part(rows: Any) -> _PartialAttention:
            output = plgpu.load(smem.output.at[rows, : self.dim], layout=_MERGED, optimized=False)
            lse = (plgpu.load(x.at[rows], layout=_MERGED.reduce(1), optimized=False) for x in smem.lse)
            return _PartialAttention(output, [_broadcast(x, self.dim, _MERGED) for x in lse])

        return [part(pl.ds(i * HEADS, HEADS)) for i in range(self.plan.warpgroups * WARPS)]

    def body(self, caches: Sequence[Ref], gmem: _DecodeInputs, outputs: Any, *scratch: Any) -> None:
        (q_gmem, new, lengths_gmem, sinks_gmem), (out_gmem, lse_gmem) = gmem[:4], outputs
        warps_smem, written, dsmem = scratch
        head, heads = (lax.axis_index("row"), lax.axis_index("kv_head")), lax.axis_index("heads")
        caches, shape = [cache.at[head] for cache in caches], (HEADS, self.dim)
        if dsmem:
            dsmem.init()
        length, place = filled_and_next(lengths_gmem[head[0]], caches[0].shape[0], ring=self.ring)
        q = masked.load(q_gmem.at[head], (heads, 0), shape, _MERGED)
        k, v = (masked.load(ref.at[head], (0, 0), shape, _MERGED, broadcast=True) for ref in new)
        part = self._online_softmax(gmem, q_gmem.at[head], caches, length, place)
        rows = pl.ds(lax.axis_index("warpgroup") * ROWS, ROWS)
        warps_smem.output[rows, : self.dim] = part.output
        for term_smem, term in zip(warps_smem.lse, part.lse, strict=True):
            term_smem[rows] = term
        barriers.sync_threads(written)  # The first warpgroup reads what every warp wrote.
        if dsmem:
            dsmem.wait_for_init()

        def send() -> None:
            output, lse = self._merge(self._warp_parts(warps_smem))
            value = jnp.concatenate([output, *(term[:, :_TERM_COLUMNS] for term in lse)], 1)
            dsmem.send(value, _MERGED, slot=self._split() - 1, axis="split")

        def received(value: jax.Array) -> _PartialAttention:
            starts = range(self.dim, value.shape[1], _TERM_COLUMNS)
            terms = ([value[:, i : i + _TERM_COLUMNS]] * (self.dim // _TERM_COLUMNS) for i in starts)
            return _PartialAttention(value[:, : self.dim], [jnp.concatenate(term, 1) for term in terms])

        def finish() -> None:
            corner = heads * HEADS, place
            here = self._mods_at(gmem, caches[0].shape[0], corner, lambda row, _: (row, 0), _MERGED)
            product = _broadcast((q.astype(jnp.float32) * k.astype(jnp.float32)).sum(1), self.dim, _MERGED)
            own = here.dropped(here.masked(0, v.astype(jnp.float32))), [self._scores(here, product)]
            parts = [_PartialAttention(*own), *self._warp_parts(warps_smem)]
            if sinks_gmem is not None:
                sink = masked.load(sinks_gmem.at[head], (heads, 0), shape, _MERGED, broadcast=True)
                parts.append(_PartialAttention(0, [sink * LOG2_E ** (2 - self._terms)]))
            merged = self._merge(parts)
            if dsmem:
                merged = self._merge([merged, *map(received, dsmem.receive(_MERGED))])
            output = merged.output * (1 / (1 - self.mods.dropout))
            masked.store(out_gmem.at[head], (heads, 0), output.astype(q.dtype), _MERGED)
            if lse_gmem is not None:
                first, *rest = merged.lse
                lse = (
                    first + rest[0] / LOG2_E
                    if rest
                    else jnp.where(first > _EMPTY_MAX, first / LOG2_E, -jnp.inf)
                )
                masked.store(lse_gmem.at[head], (heads, 0), lse, _MERGED)

            @pl.when(heads == 0)
            def _() -> None:
                for cache, token in zip(caches, (k, v), strict=True):
                    masked.store(cache.at[pl.ds(place, 1)], (0, 0), token, _MERGED)

        @pl.when(lax.axis_index("warpgroup") == 0)
        def _() -> None:
            return lax.cond(self._split() > 0, send, finish) if dsmem else finish()

    def scratch_types(self) -> list[Any]:
        rows, others = self.plan.warpgroups * ROWS, self.plan.splits - 1
        # Four spare columns spread the warps' stores over the banks.
        outputs_smem = plgpu.SMEM((rows, self.dim + 4), jnp.float32)
        return [
            _PartialAttention(outputs_smem, [plgpu.SMEM((rows,), jnp.float32)] * self._terms),
            barriers.emulation_scratch(arrivals=self.plan.warpgroups),
            DsmemBuffer.scratch_type(others, (HEADS, self.dim + self._terms * _TERM_COLUMNS)),
        ]


def choose(clusters: int, capacity: int, dim: int) -> DecodePlan:
    """As many blocks as fill the GPU, with as few warps as cover the cache in one step."""
    num_sms = target.current().num_sms
    # With 16 slots two blocks fit an SM, which matters only if there are so many.
    slots = 32 if dim == 64 and clusters <= num_sms else 16
    wanted = pl.cdiv(capacity, WARPS * slots)

    def fits(splits: int) -> bool:
        """Clusters of more than two leave some SMs idle."""
        room = num_sms if splits == 2 else num_sms * 3 // 4
        return splits == 1 or (splits <= wanted and clusters * splits <= room)

    splits = next(filter(fits, _CLUSTER_SIZES))
    return DecodePlan(splits, min(pl.cdiv(wanted, splits), 2), slots)


def decode_attention(
    q: jax.Array,
    new: tuple[jax.Array, jax.Array],
    caches: tuple[jax.Array, jax.Array],
    lengths: jax.Array,
    sinks: jax.Array | None = None,
    operands: Sequence[jax.Array] = (),
    *,
    scale: float,
    window: int | None,
    mods: Mods = Mods(),
    return_lse: bool = False,
    ring: bool = False,
) -> tuple[jax.Array, ...]:
    """The output, the keys and the values, and if asked the log-sum-exp. Values may differ in `dim`.

    Args:
      q: `[batch, kv_heads, group, dim]`, of a 16-bit type, with `dim` up to `MAX_HEAD_DIM`.
      new: the token's key and value, each `[batch, kv_heads, 1, dim]`.
      caches: the keys and the values, each `[batch, kv_heads, capacity, dim]`.
      lengths: int32, the tokens that each row has had. In a `ring`, they may be more than its slots.
      sinks: float32, `[batch or 1, heads]`.
    """
    (batch, kv_heads, group, dim), v_dim = q.shape, new[1].shape[-1]
    grid, dim = (batch, kv_heads, pl.cdiv(group, HEADS)), pl.cdiv(max(dim, v_dim), 64) * 64
    plan = choose(math.prod(grid), caches[0].shape[2], dim)
    kernel = _DecodeKernel(plan, dim, scale, window, mods, ring)
    refs = [target.ref_to(cache) for cache in caches]
    lse_type = jax.ShapeDtypeStruct((*q.shape[:3], 1), jnp.float32)
    if sinks is not None:
        sinks = jnp.broadcast_to(sinks, (batch, kv_heads * group)).reshape(lse_type.shape)
    [(output, lse)] = target.launch(
        functools.partial(kernel.body, refs),
        name="decode_attention",
        auto_barriers=False,
        approx_math=True,
        out_type=[(jax.ShapeDtypeStruct((*q.shape[:3], v_dim), q.dtype), lse_type if return_lse else None)],
        scratch_types=kernel.scratch_types(),
        grid=grid,
        grid_names=("row", "kv_head", "heads"),
        num_threads=plan.warpgroups,
        thread_name="warpgroup",
        **({"cluster": (plan.splits,), "cluster_names": ("split",)} if plan.splits > 1 else {}),
    )(_DecodeInputs(q, new, lengths, sinks, for_kernel(operands)))
    return (output, *map(target.value_of, refs), lse)[: 3 + return_lse]
