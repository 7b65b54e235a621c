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
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import target
from pallas_kernels.attention import decode_plan
from pallas_kernels.attention.decode_cache import CacheRow, filled_and_next, saturated
from pallas_kernels.attention.decode_plan import DecodePlan
from pallas_kernels.attention.decode_softmax import (
    Cascade,
    DecodeSoftmax,
    PartialAttention,
    WarpSums,
    as_operand,
    broadcast_column,
    lse_terms,
)
from pallas_kernels.attention.mods import Mods, for_kernel
from pallas_kernels.attention.tiles import width_for
from pallas_kernels.primitives import barriers, indexed, layouts, masked
from pallas_kernels.primitives.decode_mma import HEADS, QUERIES, ROWS, SCORES
from pallas_kernels.primitives.dsmem import DsmemBuffer
from pallas_kernels.primitives.indexing import fori_loop, iota
from pallas_kernels.primitives.layouts import WARPS, Ref

MAX_HEAD_DIM = 256
MAX_GRID_ROWS = 65535  # and key heads: CUDA's limit on a grid's outer axes
_MERGED = layouts.row_layout(16, 2)  # of `[HEADS, dim]`
_TERM_COLUMNS = 32  # One vector for each lane: all that a block sends of a row's log-sum-exp.


class _DecodeInputs(NamedTuple):
    """`cascades` is that of `decode_plan`, and `q` as a matrix."""

    q: Ref
    new: Sequence[Ref]
    lengths: Ref
    pages: Ref | None
    cascades: tuple[Ref, Ref] | None
    sinks: Ref | None
    operands: Sequence[Ref]


def _scratch_types(plan: DecodePlan, dim: int, terms: int) -> list[Any]:
    # A cascade's later rows read `HEADS` rows from their own on, and ignore the surplus.
    rows = plan.warpgroups * ROWS + HEADS
    # Four spare columns spread the warps' stores over the banks.
    outputs_smem = plgpu.SMEM((rows, dim + 4), jnp.float32)
    return [
        PartialAttention(outputs_smem, [plgpu.SMEM((rows,), jnp.float32)] * terms),
        barriers.emulation_scratch(arrivals=plan.warpgroups),
        DsmemBuffer.scratch_type(plan.splits - 1, (HEADS, dim + terms * _TERM_COLUMNS)),
    ]


@dataclasses.dataclass(frozen=True)
class _DecodeBlock:
    softmax: DecodeSoftmax
    caches_gmem: Sequence[Ref]
    gmem: _DecodeInputs
    outputs_gmem: tuple[Ref, Ref | None]
    warps_smem: PartialAttention
    written: Ref | None
    dsmem: DsmemBuffer | None

    def _row(self, index: jax.Array) -> CacheRow:
        slots = filled_and_next(self.gmem.lengths[index], self.softmax.capacity, ring=self.softmax.ring)
        return CacheRow(self.caches_gmem, self.gmem.pages, (index, lax.axis_index("kv_head")), *slots)

    def _token(self, row: CacheRow) -> tuple[Any, ...]:
        """A row's queries, its key and value as the cache will hold them, and the page for those."""
        shape = HEADS, self.softmax.dim
        q = masked.load(self.gmem.q.at[row.head], (lax.axis_index("heads"), 0), shape, _MERGED)
        new = (masked.load(ref.at[row.head], (0, 0), shape, _MERGED, broadcast=True) for ref in self.gmem.new)
        return q, *(saturated(x, row.dtype) for x in new), row.page(row.place)

    def _share(self, sums: WarpSums) -> None:
        """Puts each warp's result in shared memory, for the first warpgroup to merge."""
        part, rows = self.softmax.normalized(sums), pl.ds(self.softmax.plan.warpgroup() * ROWS, ROWS)
        self.warps_smem.output[rows, : self.softmax.dim] = part.output
        for term_smem, term in zip(self.warps_smem.lse, part.lse, strict=True):
            term_smem[rows] = term
        barriers.sync_threads(self.written)

    def _warp_parts(self, first_head: Any = 0) -> list[PartialAttention]:
        smem, dim = self.warps_smem, self.softmax.dim

        def part(rows: Any) -> PartialAttention:
            output = plgpu.load(smem.output.at[rows, :dim], layout=_MERGED, optimized=False)
            lse = (plgpu.load(x.at[rows], layout=_MERGED.reduce(1), optimized=False) for x in smem.lse)
            return PartialAttention(output, [broadcast_column(x, dim, _MERGED) for x in lse])

        return [
            part(pl.ds(i * HEADS + first_head, HEADS)) for i in range(self.softmax.plan.warpgroups * WARPS)
        ]

    def _send(self) -> None:
        assert self.dsmem
        output, lse = self.softmax.merge(self._warp_parts())
        value = jnp.concatenate([output, *(term[:, :_TERM_COLUMNS] for term in lse)], 1)
        self.dsmem.send(value, _MERGED, slot=self.softmax.plan.split() - 1, axis="split")

    def _received(self, value: jax.Array) -> PartialAttention:
        starts = range(dim := self.softmax.dim, value.shape[1], _TERM_COLUMNS)
        terms = ([value[:, i : i + _TERM_COLUMNS]] * (dim // _TERM_COLUMNS) for i in starts)
        return PartialAttention(value[:, :dim], [jnp.concatenate(term, 1) for term in terms])

    def _finish(self, row: CacheRow, token: tuple[Any, ...], first_head: Any = 0) -> None:
        """Merges the new token, the warps, the sink and the other blocks, and stores the results."""
        (q, k, v, page), (out_gmem, lse_gmem) = token, self.outputs_gmem
        softmax, heads = self.softmax, lax.axis_index("heads")
        here = softmax.mods_at((heads * HEADS, row.place), lambda row, _: (row, 0), _MERGED)
        product = broadcast_column(
            (q.astype(jnp.float32) * k.astype(jnp.float32)).sum(1), softmax.dim, _MERGED
        )
        own = here.dropped(here.masked(0, v.astype(jnp.float32))), [softmax.scores(here, product)]
        parts = [PartialAttention(*own), *self._warp_parts(first_head)]
        if self.gmem.sinks is not None:
            sink = masked.load(self.gmem.sinks.at[row.head], (heads, 0), q.shape, _MERGED, broadcast=True)
            parts.append(PartialAttention(0, [sink * softmax.to_base]))
        merged = softmax.merge(parts)
        if self.dsmem:
            merged = softmax.merge([merged, *map(self._received, self.dsmem.receive(_MERGED))])
        output = merged.output * (1 / (1 - softmax.mods.dropout))
        masked.store(out_gmem.at[row.head], (heads, 0), output.astype(q.dtype), _MERGED)
        if lse_gmem is not None:
            masked.store(lse_gmem.at[row.head], (heads, 0), softmax.natural_lse(merged), _MERGED)
        pl.when(heads == 0)(lambda: row.store(page, (k, v), _MERGED))

    def one_row(self) -> None:
        softmax, dsmem = self.softmax, self.dsmem
        if dsmem:
            dsmem.init()
        token = self._token(row := self._row(lax.axis_index("row")))
        queries = masked.load(self.gmem.q.at[row.head], (lax.axis_index("heads"), 0), token[0].shape, QUERIES)
        first = 0 if softmax.window is None else jnp.maximum(row.length + 1 - softmax.window, 0)
        self._share(softmax.over(row, as_operand(queries, row.dtype), first))
        if dsmem:
            dsmem.wait_for_init()

        @pl.when(softmax.plan.warpgroup() == 0)
        def _() -> None:
            finish = functools.partial(self._finish, row, token)
            return lax.cond(softmax.plan.split() > 0, self._send, finish) if dsmem else finish()

    def cascade(self, runs_gmem: Ref, q_gmem: Ref) -> None:
        """The block of a cascade's first row takes all its rows in turn. Their own blocks do nothing."""
        softmax, index, (_, kv_heads, group, _) = self.softmax, lax.axis_index("row"), self.gmem.q.shape
        count, shared = runs_gmem[index, 0], runs_gmem[index, 1]

        def query(head: Any, column: Any, first: Any) -> tuple[Any, Any]:
            return (first + head // group * kv_heads) * group + head % group, column

        first = index * kv_heads + lax.axis_index("kv_head")
        queries = indexed.gather(q_gmem, (HEADS, softmax.dim), QUERIES, query, first)
        queries = as_operand(queries, self.caches_gmem[0].dtype)
        head = iota((ROWS,), 0, SCORES.reduce(1)) & HEADS - 1

        def attend(i: jax.Array, sums: WarpSums) -> WarpSums:
            cascade = Cascade((head >= i * group) & (head < (i + 1) * group), shared)
            return softmax.over(self._row(index + i), queries, jnp.where(i > 0, shared, 0), sums, cascade)

        def finish(i: jax.Array, _: None) -> None:
            self._finish(row := self._row(index + i), self._token(row), i * group)

        self._share(fori_loop(0, count, attend, softmax.empty()))
        pl.when(softmax.plan.warpgroup() == 0)(lambda: fori_loop(0, count, finish, None))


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
    (batch, kv_heads, group, _), v_dim = q.shape, new[1].shape[-1]
    grid, dim = (batch, kv_heads, pl.cdiv(group, HEADS)), width_for(q, new[1])
    page, cascades = None if pages is None else caches[0].shape[2], None
    plan = decode_plan.choose(math.prod(grid), capacity, dim, page)
    is_plain = window is None and mods == Mods() and not q.shape[-1] % 16 and q.size < 2**31
    if pages is not None and is_plain and (most := decode_plan.cascade_rows(math.prod(grid), group)) > 1:
        filled, _ = filled_and_next(lengths, capacity, ring=ring)
        cascades = decode_plan.cascades(pages, filled, caches[0].shape[2], most), lax.collapse(q, 0, 3)
    refs = [target.ref_to(cache) for cache in caches]

    def body(gmem: _DecodeInputs, *rest: Any) -> None:
        softmax = DecodeSoftmax(plan, dim, capacity, scale, window, ring, mods, gmem.q, gmem.operands)
        block = _DecodeBlock(softmax, refs, gmem, *rest)
        return block.cascade(*gmem.cascades) if gmem.cascades else block.one_row()

    lse_type = jax.ShapeDtypeStruct((*q.shape[:3], 1), jnp.float32)
    if sinks is not None:
        sinks = jnp.broadcast_to(sinks, (batch, kv_heads * group)).reshape(lse_type.shape)
    [(output, lse)] = target.launch(
        body,
        name="decode_attention",
        auto_barriers=False,
        approx_math=True,
        out_type=[(jax.ShapeDtypeStruct((*q.shape[:3], v_dim), q.dtype), lse_type if return_lse else None)],
        scratch_types=_scratch_types(plan, dim, lse_terms(mods)),
        grid=grid,
        grid_names=("row", "kv_head", "heads"),
        num_threads=plan.warpgroups,
        thread_name="warpgroup",
        **({"cluster": (plan.splits,), "cluster_names": ("split",)} if plan.splits > 1 else {}),
    )(_DecodeInputs(q, new, lengths, pages, cascades, sinks, for_kernel(operands)))
    return (output, *map(target.value_of, refs), lse)[: 3 + return_lse]
