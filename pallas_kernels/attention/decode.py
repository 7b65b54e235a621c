"""Attention of one new token a row over a KV cache, to which it adds that token's key and value in place.

It is bound by the cache's bytes, or for a short cache by the latency of one load. A cluster takes one row's
key head and splits its slots among all its warps, which load them straight into registers and each run an
online softmax. The warps' results are merged in shared memory, and the blocks' through DSMEM (cluster
split-K), always in the same order.

A paged cache is read through each row's page table. Adjacent rows whose first pages are the same go to one
block, as further query heads, which reads those pages once for them all (cascade attention).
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
from pallas_kernels.attention import decode_plan
from pallas_kernels.attention.decode_plan import DecodePlan
from pallas_kernels.attention.mods import BlockMods, Mods, for_kernel
from pallas_kernels.attention.softmax import LOG2_E
from pallas_kernels.primitives import barriers, decode_mma, indexed, layouts, masked, mma_sync
from pallas_kernels.primitives.block_map import Index
from pallas_kernels.primitives.decode_mma import HEADS, OUTPUTS, ROWS, SCORES, for_outputs
from pallas_kernels.primitives.dsmem import DsmemBuffer
from pallas_kernels.primitives.indexing import broadcast_along, divide, fori_loop, iota
from pallas_kernels.primitives.layouts import WARPS, Layout, Ref

FP8 = jnp.float8_e4m3fn  # of a cache, with no scale
HINT = ""
MAX_HEAD_DIM = 256
MAX_GRID_ROWS = 65535  # and key heads: CUDA's limit on a grid's outer axes
_MERGED = layouts.row_layout(16, 2)  # of `[HEADS, dim]`
_TERM_COLUMNS = 32  # One vector for each lane: all that a block sends of a row's log-sum-exp.
_EMPTY_MAX = float(jnp.finfo(jnp.float32).min)  # The maximum of no scores. A difference of two is not NaN.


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


def saturated(x: jax.Array, dtype: Any) -> jax.Array:
    """`x` in `dtype`, whose largest number stands for any beyond it."""
    if x.dtype == dtype:
        return x
    largest = float(jnp.finfo(dtype).max)
    return jnp.clip(x.astype(jnp.float32), -largest, largest).astype(dtype)


class _DecodeInputs(NamedTuple):
    """`cascades` is that of `decode_plan`, and `q` as a matrix."""

    q: Ref
    new: Sequence[Ref]
    lengths: Ref
    pages: Ref | None
    cascades: tuple[Ref, Ref] | None
    sinks: Ref | None
    operands: Sequence[Ref]


class _Row(NamedTuple):
    """A row of the batch has `length` slots filled, and its token takes the one at `place`."""

    index: jax.Array
    length: jax.Array
    place: jax.Array


class _Cascade(NamedTuple):
    """The block's query heads see their own row's slots, and of the others' the first `shared`."""

    is_own: jax.Array
    shared: jax.Array


@dataclasses.dataclass(frozen=True)
class _DecodeKernel:
    plan: DecodePlan
    dim: int  # rounded up to a multiple of 64
    capacity: int
    scale: float
    window: int | None
    mods: Mods
    ring: bool

    def _split(self) -> Any:
        return lax.axis_index("split") if self.plan.splits > 1 else 0

    def _warpgroup(self) -> Any:
        """With only one, a constant lets addresses and counters stay in uniform registers."""
        return lax.axis_index("warpgroup") if self.plan.warpgroups > 1 else 0

    def _row(self, gmem: _DecodeInputs, index: jax.Array) -> _Row:
        return _Row(index, *filled_and_next(gmem.lengths[index], self.capacity, ring=self.ring))

    def _mods_at(self, gmem: _DecodeInputs, corner: tuple[Any, Any], place: Any, layout: Layout) -> BlockMods:
        """`place(row, column)` counts an element's head in the group, and its slot, from `corner`."""
        batch, kv_heads, group, _ = gmem.q.shape
        head = Index(lax.axis_index("kv_head") * group + corner[0], kv_heads * group)
        indices = Index(lax.axis_index("row"), batch), head, Index(corner[1], 2**31)

        def on_grid(row: Any, column: Any, batch: Any, head: Any, first: Any) -> tuple[Any, ...]:
            own, slot = place(row, column)
            return batch, head + own, jnp.int32(0), first + slot

        return BlockMods(self.mods, gmem.operands, 1, self.capacity, on_grid, indices, layout)

    def _slot(self, row: Any, column: Any) -> Any:
        """Of a score, within its step. Each warp has eight rows."""
        return (row >> 3) * self.plan.slots + column

    def _is_seen(self, gmem: _DecodeInputs, first: Any, ones: jax.Array) -> jax.Array:
        """Whether the mask function shows each score's slot to any head of the block."""
        group = gmem.q.shape[2]

        def seen_by(i: int) -> jax.Array:
            corner = jnp.minimum(lax.axis_index("heads") * HEADS + i, group - 1), first
            return self._mods_at(gmem, corner, lambda *at: (0, self._slot(*at)), SCORES).masked(0, ones)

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

    def _page(self, gmem: _DecodeInputs, caches: Sequence[Ref], row: _Row, slot: Any) -> jax.Array | None:
        """The page table's entry for a slot."""
        if gmem.pages is None:
            return None
        column = lax.div(slot, jnp.int32(caches[0].shape[2]))
        return gmem.pages[row.index, jnp.minimum(column, gmem.pages.shape[1] - 1)]

    def _holding(self, cache: Ref, row: _Row, page: jax.Array | None, i: Any, size: int) -> tuple[Ref, Any]:
        """The matrix with a row's block number `i` of `size` slots, and the block's number in that."""
        if page is None:
            return cache.at[row.index, lax.axis_index("kv_head")], i
        page = jnp.clip(page, 0, cache.shape[1] - 1)
        return cache.at[lax.axis_index("kv_head"), page], divide(i, cache.shape[2] // size)[1]

    def _empty(self) -> tuple[jax.Array, ...]:
        zeros = plgpu.layout_cast(jnp.zeros(ROWS, jnp.float32), SCORES.reduce(1))
        return zeros + _EMPTY_MAX, zeros, plgpu.layout_cast(jnp.zeros((ROWS, self.dim), jnp.float32), OUTPUTS)

    def _online_softmax(
        self,
        gmem: _DecodeInputs,
        caches: Sequence[Ref],
        queries: jax.Array,
        row: _Row,
        first: Any,
        carry: tuple[jax.Array, ...] = (),
        cascade: _Cascade | None = None,
    ) -> tuple[jax.Array, ...]:
        """Each warp's maximum, total and output, after a row's filled slots from `first` on, less `place`."""
        plan, dim = self.plan, self.dim
        warpgroup = self._split() * plan.warpgroups + self._warpgroup()
        in_registers = decode_mma.keys_layout(plan.slots), decode_mma.values_layout(plan.slots)

        def attend(block: Any, page: Any, rows: Any, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            places = (self._holding(cache, row, page, block, plan.block) for cache in caches)
            keys, values = (
                masked.load(
                    ref, (i, 0), (plan.block, dim), layout, rows=rows, hint=HINT if rows is not None else ""
                )
                for (ref, i), layout in zip(places, in_registers, strict=True)
            )
            mma_sync.hold_loads()  # The values are then in flight while the scores are computed.
            slot, base = (
                self._slot(*(iota((ROWS, plan.slots), i, SCORES) for i in (0, 1))),
                block * plan.block,
            )
            visible = slot < row.length - base
            visible = visible if self.window is None else visible & (slot >= first - base)
            visible = visible & (slot != row.place - base) if self.ring else visible
            corner = lax.axis_index("heads") * HEADS, block * plan.block
            here = self._mods_at(gmem, corner, lambda *at: (at[0] & HEADS - 1, self._slot(*at)), SCORES)
            scores = self._scores(here, decode_mma.scores(queries, keys))
            scores = jnp.where(visible, scores, -jnp.inf)
            if cascade is not None:
                sees = cascade.is_own | (block * plan.block < cascade.shared)
                scores = jnp.where(_broadcast(sees, plan.slots, SCORES), scores, -jnp.inf)
            if self.mods.mask is not None:  # The heads share the values, which are cleared for all or none.
                visible &= self._is_seen(gmem, corner[1], jnp.ones_like(scores))
            row_max = jnp.maximum(scores.max(1), carry[0] if carry else _EMPTY_MAX)
            weights = self._weight(scores, _broadcast(row_max, plan.slots, SCORES))
            total, weights = weights.sum(1), here.dropped(weights).astype(queries.dtype)
            is_cleared = rows is not None and not (self.window or self.ring or self.mods.mask)  # by the load
            output = decode_mma.weighted_values(weights, values, None if is_cleared else visible)
            if cascade is not None:  # A weight of 0 would not hide another row's NaN.
                output = jnp.where(for_outputs(total, dim) > 0, output, 0)
            if not carry:
                return row_max, total, output
            rescale = self._weight(carry[0], row_max)
            return row_max, total + rescale * carry[1], output + for_outputs(rescale, dim) * carry[2]

        if gmem.pages is None and self.capacity <= plan.span:  # The loads then need not wait for the length.
            return attend(warpgroup, None, None, ())
        start = lax.div(jnp.int32(first), jnp.int32(plan.block)) + warpgroup

        def step(i: jax.Array, state: tuple[Any, ...]) -> tuple[Any, ...]:
            block = start + i * (plan.span // plan.block)
            following = self._page(gmem, caches, row, block * plan.block + plan.span)
            return following, attend(block, state[0], row.length - block * plan.block, state[1])

        steps = lax.div(row.length - start * plan.block + plan.span - 1, jnp.int32(plan.span))
        state = self._page(gmem, caches, row, start * plan.block), carry or self._empty()
        return fori_loop(0, steps, step, state)[1]

    def _share(self, smem: _PartialAttention, written: Ref, *sums: jax.Array) -> None:
        """Puts each warp's result in shared memory, for the first warpgroup to merge."""
        (row_max, total, output), rows = sums, pl.ds(self._warpgroup() * ROWS, ROWS)
        factor = 1 / jnp.maximum(total, 1)  # The largest score alone gives 1, so only an empty sum changes.
        smem.output[rows, : self.dim] = output * for_outputs(factor, self.dim)
        for term_smem, term in zip(smem.lse, self._lse(row_max, total), strict=True):
            term_smem[rows] = term
        barriers.sync_threads(written)

    def _warp_parts(self, smem: _PartialAttention, first_head: Any = 0) -> list[_PartialAttention]:
        def part(rows: Any) -> _PartialAttention:
            output = plgpu.load(smem.output.at[rows, : self.dim], layout=_MERGED, optimized=False)
            lse = (plgpu.load(x.at[rows], layout=_MERGED.reduce(1), optimized=False) for x in smem.lse)
            return _PartialAttention(output, [_broadcast(x, self.dim, _MERGED) for x in lse])

        return [part(pl.ds(i * HEADS + first_head, HEADS)) for i in range(self.plan.warpgroups * WARPS)]

    def _send(self, smem: _PartialAttention, dsmem: DsmemBuffer) -> None:
        output, lse = self._merge(self._warp_parts(smem))
        value = jnp.concatenate([output, *(term[:, :_TERM_COLUMNS] for term in lse)], 1)
        dsmem.send(value, _MERGED, slot=self._split() - 1, axis="split")

    def _received(self, value: jax.Array) -> _PartialAttention:
        starts = range(self.dim, value.shape[1], _TERM_COLUMNS)
        terms = ([value[:, i : i + _TERM_COLUMNS]] * (self.dim // _TERM_COLUMNS) for i in starts)
        return _PartialAttention(value[:, : self.dim], [jnp.concatenate(term, 1) for term in terms])

    def _token(self, gmem: _DecodeInputs, caches: Sequence[Ref], row: _Row) -> tuple[Any, ...]:
        """A row's queries, its key and value as the cache will hold them, and the page for those."""
        head, shape = (row.index, lax.axis_index("kv_head")), (HEADS, self.dim)
        q = masked.load(gmem.q.at[head], (lax.axis_index("heads"), 0), shape, _MERGED)
        new = (masked.load(ref.at[head], (0, 0), shape, _MERGED, broadcast=True) for ref in gmem.new)
        return q, *(saturated(x, caches[0].dtype) for x in new), self._page(gmem, caches, row, row.place)

    def _finish(
        self,
        gmem: _DecodeInputs,
        caches: Sequence[Ref],
        outputs: Any,
        row: _Row,
        token: tuple[Any, ...],
        warps: Sequence[_PartialAttention],
        dsmem: DsmemBuffer | None = None,
    ) -> None:
        """Merges the new token, the warps, the sink and the other blocks, and stores the results."""
        (q, k, v, page), (out_gmem, lse_gmem) = token, outputs
        head, heads = (row.index, lax.axis_index("kv_head")), lax.axis_index("heads")
        here = self._mods_at(gmem, (heads * HEADS, row.place), lambda row, _: (row, 0), _MERGED)
        product = _broadcast((q.astype(jnp.float32) * k.astype(jnp.float32)).sum(1), self.dim, _MERGED)
        own = here.dropped(here.masked(0, v.astype(jnp.float32))), [self._scores(here, product)]
        parts = [_PartialAttention(*own), *warps]
        if gmem.sinks is not None:
            sink = masked.load(gmem.sinks.at[head], (heads, 0), q.shape, _MERGED, broadcast=True)
            parts.append(_PartialAttention(0, [sink * LOG2_E ** (2 - self._terms)]))
        merged = self._merge(parts)
        if dsmem:
            merged = self._merge([merged, *map(self._received, dsmem.receive(_MERGED))])
        output = merged.output * (1 / (1 - self.mods.dropout))
        masked.store(out_gmem.at[head], (heads, 0), output.astype(q.dtype), _MERGED)
        if lse_gmem is not None:
            first, *rest = merged.lse
            lse = (
                first + rest[0] / LOG2_E if rest else jnp.where(first > _EMPTY_MAX, first / LOG2_E, -jnp.inf)
            )
            masked.store(lse_gmem.at[head], (heads, 0), lse, _MERGED)

        @pl.when(heads == 0 if page is None else (heads == 0) & (page >= 0) & (page < caches[0].shape[1]))
        def _() -> None:
            for cache, new in zip(caches, (k, v), strict=True):
                ref, place = self._holding(cache, row, page, row.place, 1)
                masked.store(ref.at[pl.ds(place, 1)], (0, 0), new, _MERGED)

    def _operand(self, queries: jax.Array, caches: Sequence[Ref]) -> jax.Array:
        """One instruction widens fp8 to float16, but none to bfloat16."""
        return saturated(queries, jnp.float16) if caches[0].dtype == FP8 else queries

    def one_row(self, caches: Sequence[Ref], gmem: _DecodeInputs, outputs: Any, *scratch: Any) -> None:
        warps_smem, written, dsmem = scratch
        if dsmem:
            dsmem.init()
        row = self._row(gmem, lax.axis_index("row"))
        token, q_gmem = self._token(gmem, caches, row), gmem.q.at[row.index, lax.axis_index("kv_head")]
        queries = masked.load(q_gmem, (lax.axis_index("heads"), 0), (HEADS, self.dim), decode_mma.QUERIES)
        first = 0 if self.window is None else jnp.maximum(row.length + 1 - self.window, 0)
        sums = self._online_softmax(gmem, caches, self._operand(queries, caches), row, first)
        self._share(warps_smem, written, *sums)
        if dsmem:
            dsmem.wait_for_init()

        def finish() -> None:
            self._finish(gmem, caches, outputs, row, token, self._warp_parts(warps_smem), dsmem)

        @pl.when(lax.axis_index("warpgroup") == 0)
        def _() -> None:
            return (
                lax.cond(self._split() > 0, lambda: self._send(warps_smem, dsmem), finish)
                if dsmem
                else finish()
            )

    def cascade(self, caches: Sequence[Ref], gmem: _DecodeInputs, outputs: Any, *scratch: Any) -> None:
        """The block of a cascade's first row takes all its rows in turn. Their own blocks do nothing."""
        assert gmem.cascades is not None
        (runs_gmem, q_gmem), (warps_smem, written, _), (_, kv_heads, group, _) = (
            gmem.cascades,
            scratch,
            gmem.q.shape,
        )
        index = lax.axis_index("row")
        count, shared = runs_gmem[index, 0], runs_gmem[index, 1]

        def query(head: Any, column: Any, first: Any) -> tuple[Any, Any]:
            return (first + head // group * kv_heads) * group + head % group, column

        first = index * kv_heads + lax.axis_index("kv_head")
        queries = indexed.gather(q_gmem, (HEADS, self.dim), decode_mma.QUERIES, query, first)
        queries, head = self._operand(queries, caches), iota((ROWS,), 0, SCORES.reduce(1)) & HEADS - 1

        def attend(i: jax.Array, sums: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            cascade = _Cascade((head >= i * group) & (head < (i + 1) * group), shared)
            row, first = self._row(gmem, index + i), jnp.where(i > 0, shared, 0)
            return self._online_softmax(gmem, caches, queries, row, first, sums, cascade)

        def finish(i: jax.Array, _: None) -> None:
            row = self._row(gmem, index + i)
            token = self._token(gmem, caches, row)
            self._finish(gmem, caches, outputs, row, token, self._warp_parts(warps_smem, i * group))

        self._share(warps_smem, written, *fori_loop(0, count, attend, self._empty()))
        fori_loop(0, jnp.where(lax.axis_index("warpgroup") == 0, count, 0), finish, None)

    def scratch_types(self) -> list[Any]:
        # A cascade's later rows read `HEADS` rows from their own on, and ignore the surplus.
        rows, others = self.plan.warpgroups * ROWS + HEADS, self.plan.splits - 1
        # Four spare columns spread the warps' stores over the banks.
        outputs_smem = plgpu.SMEM((rows, self.dim + 4), jnp.float32)
        return [
            _PartialAttention(outputs_smem, [plgpu.SMEM((rows,), jnp.float32)] * self._terms),
            barriers.emulation_scratch(arrivals=self.plan.warpgroups),
            DsmemBuffer.scratch_type(others, (HEADS, self.dim + self._terms * _TERM_COLUMNS)),
        ]


def decode_attention(
    q: jax.Array,
    new: tuple[jax.Array, jax.Array],
    caches: tuple[jax.Array, jax.Array],
    lengths: jax.Array,
    pages: jax.Array | None = None,
    sinks: jax.Array | None = None,
    operands: Sequence[jax.Array] = (),
    *,
    capacity: int,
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
      caches: the keys and the values, each `[batch, kv_heads, slots, dim]` or with `pages`
        `[kv_heads, pages, slots, dim]`. They are of `q`'s type or `FP8`.
      lengths: int32, the tokens that each row has had. In a `ring`, they may be more than its slots.
      pages: int32 `[batch, width]`, each row's pages. Their slots are a multiple of `MIN_PAGE`.
      sinks: float32, `[batch or 1, heads]`.
      capacity: how many of a row's slots are used.
    """
    (batch, kv_heads, group, dim), v_dim = q.shape, new[1].shape[-1]
    grid, dim = (batch, kv_heads, pl.cdiv(group, HEADS)), pl.cdiv(max(dim, v_dim), 64) * 64
    page, cascades = None if pages is None else caches[0].shape[2], None
    plan = decode_plan.choose(math.prod(grid), capacity, dim, page)
    kernel = _DecodeKernel(plan, dim, capacity, scale, window, mods, ring)
    is_plain = window is None and mods == Mods() and not q.shape[-1] % 16 and q.size < 2**31
    if pages is not None and is_plain and (most := decode_plan.cascade_rows(math.prod(grid), group)) > 1:
        filled, _ = filled_and_next(lengths, capacity, ring=ring)
        cascades = decode_plan.cascades(pages, filled, caches[0].shape[2], most), lax.collapse(q, 0, 3)
    refs = [target.ref_to(cache) for cache in caches]
    lse_type = jax.ShapeDtypeStruct((*q.shape[:3], 1), jnp.float32)
    if sinks is not None:
        sinks = jnp.broadcast_to(sinks, (batch, kv_heads * group)).reshape(lse_type.shape)
    [(output, lse)] = target.launch(
        functools.partial(kernel.cascade if cascades else kernel.one_row, refs),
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
    )(_DecodeInputs(q, new, lengths, pages, cascades, sinks, for_kernel(operands)))
    return (output, *map(target.value_of, refs), lse)[: 3 + return_lse]
